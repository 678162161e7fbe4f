"""Exports the model in training as a plain Hugging Face directory."""

import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hgclr_dist.artifacts.model_card import render_model_card
from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.artifacts.records import Scores
from hgclr_dist.encoder.base import PackedEncoder
from hgclr_dist.errors import UserError
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.pretrained.download import silence_transformers
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.storage.path import StoragePath


@torch.no_grad()
def copy_weights(module: nn.Module, prefix: str, weights: Mapping[str, Tensor]) -> None:
    """Overwrite the parameters of `module`, which is a copy of the submodule `prefix` of the model in training."""
    for name, parameter in module.named_parameters(prefix):
        parameter.copy_(weights[name])


class ModelExporter:
    """Holds a `Classifier` over a copy of the encoder, which stays unsharded at every ZeRO stage."""

    def __init__(
        self,
        hf_model: Any,
        encoder_class: type[PackedEncoder],
        tokenizer: Tokenizer,
        metadata: ModelMetadata,
        encoder_name: str,
    ) -> None:
        """`encoder_name` is the base model that the model card names."""
        export_model = copy.deepcopy(hf_model)
        export_encoder = encoder_class(export_model, metadata.max_tokens)
        self.classifier = Classifier(export_model, export_encoder, tokenizer, metadata)
        self._encoder_name = encoder_name

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy the encoder's weights, and write the linear classifier into the Hugging Face head."""
        encoder = self.classifier.encoder
        copy_weights(encoder, "encoder", weights)
        encoder.write_linear_head(self.classifier.hf_model, weights["classifier.weight"], weights["classifier.bias"])

    def save(self, directory: StoragePath, step: int, scores: Scores) -> None:
        """Write the model. The weights are one file that is replaced atomically, so `directory` stays loadable."""
        with tempfile.TemporaryDirectory(prefix="hgclr-") as temporary_directory:
            self._save_pretrained(temporary_directory)
            for file in sorted(Path(temporary_directory).iterdir()):
                (directory / file.name).upload(file)
        results = {"threshold": scores["threshold"], "step": step, "scores": scores}
        metadata = self.classifier.metadata.model_copy(update=results)
        (directory / "README.md").write_atomically(render_model_card(metadata, self._encoder_name).encode())
        metadata.write(directory)

    def _save_pretrained(self, directory: str) -> None:
        try:
            with silence_transformers():
                self.classifier.hf_model.save_pretrained(directory)
                self.classifier.tokenizer.hf_tokenizer.save_pretrained(directory)
        except Exception as error:  # safetensors and tokenizers report a full disk with their own exception types.
            raise UserError(
                f"Cannot write the model to {directory}: {error}. Free some space, or set TMPDIR."
            ) from None
