"""Builds the model that a run trains, and its exporter."""

from pathlib import Path

import torch

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.encoder.loading import load_encoder
from hgclr_dist.errors import redact_credentials
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.device import select_dtype
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.export import ModelExporter
from hgclr_dist.training.resolved_run import ResolvedRun

DEFAULT_DROPOUT_PROBABILITY = 0.1  # For the modules outside the encoder.


def build_model(run: ResolvedRun, dataset: Dataset, device: torch.device) -> tuple[HgclrModel, ModelExporter]:
    """Return the model in training mode on `device`, and its exporter. `train.seed` determines the new weights."""
    config = run.config
    encoder_directory = download_model(run.encoder_name)
    tokenizer = Tokenizer(encoder_directory, config.model.max_tokens)

    torch.manual_seed(config.train.seed)
    model_config = config.model
    if run.init_from:  # A warm start keeps the architecture of the initial model, so no pooling layer is added.
        model_config = model_config.model_copy(update={"pooling": "first"})
    label_ids = [label.id for label in dataset.taxonomy.labels]
    hf_model, encoder = load_encoder(
        encoder_directory, redact_credentials(run.encoder_name), tokenizer.max_tokens, label_ids, model_config
    )
    encoder.activation_dtype = select_dtype(config.speed.precision, device)
    label_priors = (torch.tensor(dataset.label_counts) + 0.5) / (dataset.count_documents("train") + 1)
    dropout_probability = DEFAULT_DROPOUT_PROBABILITY if model_config.dropout is None else model_config.dropout
    model = HgclrModel(encoder, dataset.taxonomy, tokenizer.encode, label_priors, run.method, dropout_probability)

    metadata = ModelMetadata(
        taxonomy=dataset.taxonomy,
        path_ends=dataset.path_ends,
        max_tokens=tokenizer.max_tokens,
        tokenizer_fingerprint=dataset.tokenizer_fingerprint,
        source=dataset.source,
        source_fingerprint=dataset.source_fingerprint,
    )
    exporter = ModelExporter(hf_model, type(encoder), tokenizer, metadata, _get_public_name(run.encoder_name))
    return model.to(device).train(), exporter


def _get_public_name(encoder_name: str) -> str:
    """Return a Hugging Face name unchanged, and only the last component of a path or a URL."""
    if "://" in encoder_name or Path(encoder_name).is_absolute():
        return StoragePath(redact_credentials(encoder_name)).name
    return encoder_name
