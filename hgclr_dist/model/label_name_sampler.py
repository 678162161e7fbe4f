"""Samples label names as extra training documents, which gives labels with few documents a training signal."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hgclr_dist.data.batch import pack_sequences
from hgclr_dist.runtime.ragged import Lengths, compute_offsets, concatenate_ranges
from hgclr_dist.taxonomy.graph import Taxonomy

MAX_TEXT_TOKENS = 64


class SyntheticBatch(NamedTuple):
    """Generated sequences, on the host. They are classified, but have no positive view."""

    input_ids: NDArray[np.int64]
    """[tokens]."""
    lengths: Lengths
    targets: NDArray[np.bool_]
    """[sequences, labels]."""


class _RaggedArray:
    """Rows of unequal lengths. Taking a few is several times as fast as in Arrow, and every step does so."""

    def __init__(self, rows: pa.ListArray, max_length: int) -> None:
        values, self.lengths = pack_sequences(rows, max_length)
        self.values = values.numpy()
        self.offsets = compute_offsets(self.lengths)

    def take_rows(self, indices: NDArray[np.integer[Any]]) -> tuple[NDArray[np.int64], Lengths]:
        lengths = self.lengths[indices]
        return self.values[concatenate_ranges(self.offsets[indices], lengths)], lengths


class LabelNameSampler:
    """Samples labels uniformly. A label's text is the input, and the label with its ancestors is the target.

    Args:
        taxonomy: The labels.
        tokenized_texts: Each label's name and description, with special tokens.
        probability: The probability that a document adds a name to its batch.
    """

    def __init__(self, taxonomy: Taxonomy, tokenized_texts: pa.ListArray, probability: float) -> None:
        self.probability = probability
        self.label_count = len(taxonomy)
        self._texts = _RaggedArray(tokenized_texts, MAX_TEXT_TOKENS)
        ancestor_lists = pa.array(map(sorted, taxonomy.ancestor_sets), pa.list_(pa.int32()))
        self._ancestors = _RaggedArray(ancestor_lists, self.label_count)

    def sample_batch(self, document_seeds: NDArray[np.int32]) -> SyntheticBatch:
        """Return at most one name for each document. Only its seed decides, so the world size has no effect."""
        random_bits = document_seeds.view(np.uint32)
        return self.build_batch(random_bits[random_bits < self.probability * 2**32] % self.label_count)

    def build_batch(self, labels: NDArray[np.integer[Any]]) -> SyntheticBatch:
        """Return one sequence for each of `labels`."""
        input_ids, lengths = self._texts.take_rows(labels)
        ancestors, ancestor_counts = self._ancestors.take_rows(labels)
        targets = np.zeros((len(labels), self.label_count), bool)
        targets[np.arange(len(labels)).repeat(ancestor_counts), ancestors] = True
        return SyntheticBatch(input_ids, lengths, targets)
