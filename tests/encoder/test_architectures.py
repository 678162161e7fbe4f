from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, linear

from hgclr_dist.config.schema import ModelConfig
from hgclr_dist.encoder.loading import load_encoder
from tests.support.samples import MODEL_TYPES

POOLING_MODEL_TYPES = [model_type for model_type in MODEL_TYPES if model_type != "modernbert"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_encoder_packed_sequences_match_hugging_face(encoders, model_type):
    hf_model, encoder = load_encoder(Path(encoders[model_type]), model_type, 64, ["a"])
    lengths = np.array([40, 1, 7, 64, 7])
    input_ids = torch.randint(1, 60, (lengths.sum(),))
    sequences = input_ids.split(lengths.tolist())
    expected = torch.cat([hf_model.base_model(sequence[None]).last_hidden_state[:, 0] for sequence in sequences])
    torch.testing.assert_close(encoder(encoder.word_embeddings(input_ids), lengths), expected, atol=1e-5, rtol=0)
    looked_up = encoder(encoder.word_embeddings.weight, lengths, input_ids.numpy())
    torch.testing.assert_close(looked_up, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", POOLING_MODEL_TYPES)
def test_pooling_layer_initially_computes_normalized_mean(encoders, model_type):
    directory = Path(encoders[model_type])
    original_model, _ = load_encoder(directory, model_type, 64, ["a"])
    _, encoder = load_encoder(directory, model_type, 64, ["a"], ModelConfig())
    input_ids = torch.randint(1, 60, (30,), generator=torch.Generator().manual_seed(0))
    expected = layer_norm(original_model.base_model(input_ids[None]).last_hidden_state.mean(1), [64])
    torch.testing.assert_close(encoder(encoder.word_embeddings(input_ids), np.array([30])), expected, atol=0.2, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_write_linear_head_makes_hugging_face_head_linear(encoders, model_type):
    hf_model, encoder = load_encoder(Path(encoders[model_type]), model_type, 64, ["a", "b", "c"])
    weight = torch.randn(3, 64)
    bias = torch.randn(3)
    input_ids = torch.randint(1, 60, (9,))
    cls_states = encoder(encoder.word_embeddings(input_ids), np.array([9]))
    expected = linear(encoder.head_transform(cls_states), weight, bias)

    encoder.write_linear_head(hf_model, weight, bias)
    torch.testing.assert_close(hf_model(input_ids[None]).logits, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(encoder.apply_head(hf_model, cls_states), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(encoder.read_linear_head(hf_model), (weight, bias), atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("pooling", "pooling_names"),
    [("first", []), ("attention", ["query.weight", "query.bias", "key.weight", "key.bias"])],
)
def test_high_lr_parameters_are_word_embeddings_and_pooling_attention(encoders, pooling, pooling_names):
    _, encoder = load_encoder(Path(encoders["bert"]), "bert", 64, ["a"], ModelConfig(pooling=pooling))
    names = {parameter: name for name, parameter in encoder.named_parameters()}
    actual = [names[parameter] for parameter in encoder.get_high_lr_parameters()]
    assert actual == ["word_embeddings.weight", *(f"layers.2.{name}" for name in pooling_names)]
