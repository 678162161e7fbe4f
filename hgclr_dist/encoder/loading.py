"""Loads a Hugging Face model, and verifies that its packed encoder computes the same states."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from hgclr_dist.config.schema import ModelConfig
from hgclr_dist.encoder.architectures import ENCODER_CLASSES
from hgclr_dist.encoder.base import PackedEncoder, has_pooling_layer
from hgclr_dist.errors import UserError
from hgclr_dist.pretrained.download import read_model_config, silence_transformers

ATTENTION_DROPOUT_FIELDS = ("attention_probs_dropout_prob", "attention_dropout")
DROPOUT_FIELDS = (*ATTENTION_DROPOUT_FIELDS, "hidden_dropout_prob", "dropout", "embedding_dropout", "mlp_dropout")


def get_encoder_class(directory: Path, name: str) -> type[PackedEncoder]:
    """Return the class that runs the model in `directory`. `name` identifies the model in error messages.

    Raises:
        UserError: The architecture is unsupported, or the weights are not in the safetensors format.
    """
    hf_config = read_model_config(directory)
    model_type = hf_config.get("model_type")
    if hf_config.get("position_embedding_type", "absolute") != "absolute" and model_type != "modernbert":
        model_type = f"{model_type} with {hf_config['position_embedding_type']} positions"
    if model_type not in ENCODER_CLASSES:
        supported_types = ", ".join(ENCODER_CLASSES)
        raise UserError(f"The encoder {name} is of type {model_type}, which is unsupported. Use {supported_types}.")
    if not any(directory.glob("model*.safetensors")):
        raise UserError(f"The encoder {name} has no model.safetensors. Pickled weights are never loaded: convert them.")
    return ENCODER_CLASSES[model_type]


def load_encoder(
    directory: Path,
    name: str,
    max_tokens: int,
    label_ids: list[str] | None = None,
    model_config: ModelConfig | None = None,
) -> tuple[Any, PackedEncoder]:
    """Return a Hugging Face classification model and the packed encoder that shares its parameters.

    Args:
        directory: A Hugging Face model directory.
        name: Identifies the model in error messages.
        max_tokens: The maximum length of a sequence.
        label_ids: For training, the labels of a new classification head. By default the stored head is loaded.
        model_config: For training, the dropout and pooling settings.

    Raises:
        UserError: The model is unsupported, or its weights are unreadable or do not match its config.json.
    """
    encoder_class = get_encoder_class(directory, name)
    with silence_transformers():
        hf_config = _build_hf_config(directory, label_ids, model_config)
        hf_model = _load_hf_model(directory, name, hf_config, has_new_head=label_ids is not None)
        if model_config and model_config.pooling == "attention" and not has_pooling_layer(hf_model):
            encoder_class.add_pooling_layer(hf_model)
        encoder = encoder_class(hf_model, max_tokens).eval()
        _verify_packed_states(hf_model, encoder, name)
    return hf_model, encoder


def _build_hf_config(directory: Path, label_ids: list[str] | None, model_config: ModelConfig | None) -> Any:
    import transformers

    hf_config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if label_ids is not None:
        hf_config.id2label = dict(enumerate(label_ids))
        hf_config.label2id = {label_id: index for index, label_id in enumerate(label_ids)}
        hf_config.problem_type = "multi_label_classification"
    if model_config:
        overrides = _get_dropout_overrides(model_config)
        hf_config.update({field: value for field, value in overrides.items() if hasattr(hf_config, field)})
    return hf_config


def _get_dropout_overrides(model_config: ModelConfig) -> dict[str, float]:
    if model_config.dropout is not None:
        return dict.fromkeys(DROPOUT_FIELDS, model_config.dropout)
    if not model_config.attention_dropout:
        return dict.fromkeys(ATTENTION_DROPOUT_FIELDS, 0.0)
    return {}


def _load_hf_model(directory: Path, name: str, hf_config: Any, *, has_new_head: bool) -> Any:
    """Load the weights. transformers initializes missing ones randomly, which only a new head may need."""
    import transformers
    from safetensors import SafetensorError

    try:
        hf_model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            directory,
            config=hf_config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot load the weights of {name}: {error}") from None
    unloaded_keys = sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])})
    if has_new_head:
        encoder_prefix = f"{hf_model.base_model_prefix}."
        unloaded_keys = [key for key in unloaded_keys if key.startswith(encoder_prefix) and ".pooler." not in key]
    if unloaded_keys:
        raise UserError(
            f"The weights of {name} do not match its config.json: {unloaded_keys[0]} is missing or has another shape."
        )
    return hf_model


@torch.no_grad()
def _verify_packed_states(hf_model: Any, encoder: PackedEncoder, name: str) -> None:
    """Reject a config.json with options that the packed layers do not implement, such as causal attention."""
    lengths = np.minimum([7, 3], encoder.max_tokens)
    input_ids = torch.arange(5, 5 + int(lengths.sum())) % encoder.word_embeddings.num_embeddings
    input_ids = input_ids.masked_fill(input_ids == (hf_model.config.pad_token_id or 0), 4)
    sequences = input_ids.split(lengths.tolist())
    expected = torch.cat([hf_model.base_model(sequence[None]).last_hidden_state[:, 0] for sequence in sequences])
    actual = encoder(encoder.word_embeddings(input_ids), lengths)
    if not torch.allclose(actual, expected, atol=1e-3, rtol=1e-3):
        raise UserError(
            f"The encoder {name} computes different states on packed sequences than in transformers, so its "
            "config.json has an unsupported option."
        )
