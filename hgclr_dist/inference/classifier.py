"""Predicts labels with an exported model. Training evaluates its checkpoints through the same class."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from hgclr_dist.artifacts.model_metadata import ModelMetadata, find_model_directory
from hgclr_dist.config.schema import Precision, SpeedConfig
from hgclr_dist.data.batch import pack_sequences
from hgclr_dist.encoder.backends import Backends, Results, select_backends, verify_backends
from hgclr_dist.encoder.base import PackedEncoder
from hgclr_dist.encoder.loading import load_encoder
from hgclr_dist.errors import UserError
from hgclr_dist.inference.decoding import LabelDecoder, Logits, validate_min_confidence
from hgclr_dist.iterators import batch_by_size, limit_in_flight, prefetch_in_thread
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.cpu_tuning import apply_cpu_tuning
from hgclr_dist.runtime.device import select_device, select_dtype
from hgclr_dist.runtime.transfer import HostCopy, to_device
from hgclr_dist.sources.cell_values import parse_text
from hgclr_dist.sources.formats.dataframe import is_dataframe
from hgclr_dist.sources.reader import CHARACTERS_PER_BLOCK, DOCUMENTS_PER_BLOCK, DocumentReader
from hgclr_dist.storage.path import StoragePath

TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 65_536}  # A CPU is fastest while the activations fit in its caches.
DOCUMENTS_PER_GPU_BLOCK = 512  # A GPU is idle while the first block is tokenized and while the last is decoded.
PROBE_TEXTS = ["A short text.", "A text that is longer. " * 40]

Texts = Iterable[str] | Any
"""Strings, or a data frame."""
type TokenRows = pa.Array | pa.ChunkedArray
"""A list of token ids for each document."""


@dataclass(frozen=True)
class Prediction:
    """One document's predicted labels."""

    labels: list[list[str]]
    """Paths of names from the top level of the taxonomy, the most probable first."""
    scores: list[float]
    """The probability of each path's last label."""
    vector: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    """The document's embedding, if `vectors` was set."""


def _set_current_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches kernels on the current GPU, whichever device their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Classifier:
    """A trained model that predicts paths of labels for texts."""

    def __init__(
        self,
        hf_model: Any,
        encoder: PackedEncoder,
        tokenizer: Tokenizer,
        metadata: ModelMetadata,
        min_confidence: float = 0,
    ) -> None:
        """Wrap a Hugging Face model on the CPU, and the packed encoder that shares its weights."""
        self.hf_model = hf_model.eval()
        self.encoder = encoder.eval()
        self.tokenizer = tokenizer
        self.metadata = metadata
        self.decoder = LabelDecoder(metadata.taxonomy, metadata.path_ends, min_confidence)
        self.device = torch.device("cpu")

    @classmethod
    def load(
        cls, path: str | Path, device: str = "auto", precision: Precision = "auto", min_confidence: float = 0
    ) -> Self:
        """Load an exported model.

        Args:
            path: The path or fsspec URL of a run, or of its `model` directory.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            precision: The dtype of activations: `auto`, `fp32` or `bf16`.
            min_confidence: Each predicted path ends at its last label that has at least this probability.

        Raises:
            UserError: An argument is invalid, or `path` has no readable model.
        """
        torch_device = select_device(str(device))
        dtype = select_dtype(precision, torch_device)
        validate_min_confidence(min_confidence)
        directory = find_model_directory(StoragePath(str(path)))
        metadata = ModelMetadata.read(directory)
        local_directory = download_model(directory.url)
        tokenizer = Tokenizer(local_directory, metadata.max_tokens)
        hf_model, encoder = load_encoder(local_directory, str(directory), metadata.max_tokens)
        classifier = cls(hf_model, encoder, tokenizer, metadata, min_confidence)
        return classifier.to(torch_device, dtype, classifier._select_verified_backends(torch_device, dtype))

    def _select_verified_backends(self, device: torch.device, dtype: torch.dtype) -> Backends:
        """Return the fastest backends that agree with the reference, and report the others on standard error."""

        def compute_results(backends: Backends, *, with_dropout: bool) -> Results:  # Inference has no dropout.
            self.to(device, dtype, backends)
            return {"embeddings": self.compute_embeddings(self.tokenizer.encode(PROBE_TEXTS))}

        requested = select_backends(SpeedConfig(), device, dtype)
        with _set_current_device(device):
            return verify_backends(requested, compute_results, device, dtype, partial(print, file=sys.stderr))

    def to(self, device: torch.device, dtype: torch.dtype, backends: Backends) -> Self:
        """Move the weights to `device`, and set the dtype of activations and the operators' implementations."""
        self.hf_model.to(device)
        self.device = device
        self.encoder.activation_dtype = dtype
        self.encoder.backends = backends
        return self

    def predict(self, texts: Texts, vectors: bool = False) -> list[Prediction]:  # noqa: FBT001, FBT002 (public API)
        """Return a prediction for each text, in order.

        Args:
            texts: Strings, or a data frame with a text column.
            vectors: Include each document's embedding in its prediction.

        Raises:
            UserError: `texts` is not a collection of strings or a data frame.
        """
        return list(self.stream(texts, vectors))

    def stream(self, texts: Texts, vectors: bool = False) -> Iterator[Prediction]:  # noqa: FBT001, FBT002 (public API)
        """Yield the results of `predict` lazily, in constant memory."""
        block_size = DOCUMENTS_PER_GPU_BLOCK if self.device.type == "cuda" else DOCUMENTS_PER_BLOCK
        text_blocks = batch_by_size(self._read_texts(texts), block_size, len, CHARACTERS_PER_BLOCK)
        token_blocks = prefetch_in_thread(map(self.tokenizer.encode, text_blocks))
        for predictions in self.predict_tokenized(token_blocks, include_embeddings=vectors):
            yield from predictions

    def _read_texts(self, texts: Texts) -> Iterator[str]:
        """Yield the texts, normalized as the training documents were."""
        if isinstance(texts, str | Mapping):
            raise UserError(f"texts must be a list of strings or a data frame, got a {type(texts).__name__}.")
        if is_dataframe(texts):
            reader = DocumentReader(texts, stored_config=self.metadata.source, labeled=False)
            texts = (document.text for document in reader.read_documents())
        for text in texts:
            if not isinstance(text, str):
                raise UserError(f"Every item of texts must be a string, got {text!r:.40}.")
            yield parse_text([text], trim=self.metadata.source.trim)

    def predict_tokenized(
        self, token_blocks: Iterable[TokenRows], *, include_embeddings: bool = False
    ) -> Iterator[Iterator[Prediction]]:
        """Yield the predictions of each block. A GPU encodes the next block while the host decodes the current one."""
        launched_blocks = (self._launch_block(rows, include_embeddings=include_embeddings) for rows in token_blocks)
        lookahead = 1 if self.device.type == "cuda" else 0
        for logits_copy, embeddings_copy in limit_in_flight(launched_blocks, lookahead):
            logits = logits_copy.wait()
            predicted = self.decoder.decode(logits.numpy(), self.metadata.threshold)
            # Without the NumPy copy, the predictions would keep pinned memory allocated.
            embeddings = embeddings_copy.wait().numpy().copy() if embeddings_copy else [None] * len(logits)
            yield map(self._build_prediction, predicted, logits.sigmoid().numpy(), embeddings)

    @torch.no_grad()
    def _launch_block(self, rows: TokenRows, *, include_embeddings: bool) -> tuple[HostCopy, HostCopy | None]:
        """Enqueue the forward pass, and the copies of its logits and embeddings to the host."""
        embeddings = self.compute_embeddings(rows)
        logits_copy = HostCopy(self.encoder.apply_head(self.hf_model, embeddings))
        return logits_copy, HostCopy(embeddings) if include_embeddings else None

    def _build_prediction(
        self, predicted: NDArray[np.bool_], probabilities: NDArray[np.float32], embedding: NDArray[np.float32] | None
    ) -> Prediction:
        taxonomy = self.metadata.taxonomy
        leaves = taxonomy.get_leaf_labels(np.flatnonzero(predicted).tolist())
        leaves.sort(key=lambda label: -probabilities[label])
        paths = [path for label in leaves for path in taxonomy.get_covering_paths(label)]
        scores = [round(float(probabilities[path[-1]]), 6) for path in paths]
        return Prediction([taxonomy.get_names(path) for path in paths], scores, embedding)

    @torch.no_grad()
    def compute_logits(self, rows: TokenRows) -> Logits:
        """Return [documents, labels] logits, on the host."""
        return self.encoder.apply_head(self.hf_model, self.compute_embeddings(rows)).cpu().numpy()

    @torch.no_grad()
    def compute_embeddings(self, rows: TokenRows) -> Tensor:
        """Return the [documents, hidden_size] CLS states, on the device. Documents are batched by length."""
        token_counts = pc.list_value_length(rows).to_numpy()
        length_order = np.argsort(token_counts, kind="stable")
        batch_indices = np.cumsum(token_counts[length_order]) // TOKENS_PER_BATCH[self.device.type]
        batch_starts = np.flatnonzero(np.diff(batch_indices)) + 1
        embedding_table = self.encoder.word_embeddings.weight
        cls_states = []
        with _set_current_device(self.device), apply_cpu_tuning(self.device):
            for document_indices in np.split(length_order, batch_starts):
                input_ids, lengths = pack_sequences(rows.take(document_indices), self.metadata.max_tokens)
                cls_states.append(self.encoder(embedding_table, lengths, input_ids.numpy()))
            inverse_permutation = to_device(np.argsort(length_order), self.device)
        return torch.cat(cls_states).index_select(0, inverse_permutation)
