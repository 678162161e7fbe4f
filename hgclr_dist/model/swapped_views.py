"""Swapped views: a passage of a document with a related label's name inserted, classified as that label.

They show each name in realistic context, even if its label has few documents.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from hgclr_dist.data.batch import Batch
from hgclr_dist.model.label_name_sampler import LabelNameSampler, SyntheticBatch
from hgclr_dist.runtime.ragged import Indices, Lengths, compute_offsets, compute_position_ids, concatenate_ranges
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_kernels.hashing import compute_uniform_noise

PASSAGE_FRACTION = 0.2  # Of a document's tokens.
SECOND_MENTION_PROBABILITY = 0.5
MAX_VIEWS_PER_DOCUMENT = 8
UNIFORMS_PER_VIEW = 6  # Two select the label, and four the passage and the name's positions in it.

Uniforms = NDArray[np.float64]
"""Random numbers that are uniform in (0, 1)."""


def _sample_integers(limits: Lengths, uniforms: Uniforms) -> Indices:
    """Return a uniform integer in [0, limit) for each of `limits`."""
    return (limits * uniforms).astype(np.int64)


class SwappedViewSampler:
    """Takes each label's passages from its first parent's documents.

    In expectation all labels get equally many views, and each document yields one.

    Args:
        taxonomy: The labels.
        name_sampler: Provides the labels' tokens and targets.
        label_priors: [labels]: the fraction of documents that have each label.
        max_tokens: The maximum length of a view.
    """

    def __init__(
        self, taxonomy: Taxonomy, name_sampler: LabelNameSampler, label_priors: NDArray[np.float32], max_tokens: int
    ) -> None:
        self.name_sampler = name_sampler
        self.max_tokens = max_tokens
        virtual_root = len(taxonomy)
        parents = [label.parents[0] if label.parents else virtual_root for label in taxonomy.labels]
        self._labels_by_parent = np.argsort(parents, kind="stable")
        self._child_counts = np.bincount(parents)  # [labels + 1]
        # The weights are integers, so that their cumulative sums are exact and do not depend on the batch.
        parent_priors = np.append(label_priors.astype(np.float64), 1)
        self._parent_weights = np.rint(self._child_counts / parent_priors).astype(np.int64)

    def sample_batch(self, batch: Batch) -> SyntheticBatch:
        """Return the swapped views of `batch`. Only a document's seed decides, so the world size has no effect."""
        document_indices, labels, uniforms = self._sample_labels(batch)
        start_uniforms, repeat_uniforms, *insertion_uniforms = uniforms
        names = self.name_sampler.build_batch(labels)

        # Each array has one element for each view. Starts index the documents' tokens followed by the names' tokens.
        text_lengths = np.maximum(batch.lengths[document_indices] - 2, 0)  # Without the two special tokens.
        capacities = self.max_tokens - names.lengths
        passage_lengths = np.minimum(np.ceil(text_lengths * PASSAGE_FRACTION).astype(np.int64), capacities)
        text_starts = compute_offsets(batch.lengths)[document_indices] + 1
        passage_starts = text_starts + _sample_integers(text_lengths - passage_lengths + 1, start_uniforms)
        cls_starts = len(batch.input_ids) + compute_offsets(names.lengths)
        name_starts = cls_starts + 1
        name_lengths = names.lengths - 2
        is_repeated = (repeat_uniforms < SECOND_MENTION_PROBABILITY) & (passage_lengths + name_lengths <= capacities)
        insertion_points = [_sample_integers(passage_lengths + 1, row) for row in insertion_uniforms]
        first_points, second_points = np.sort(insertion_points, axis=0)

        ones = np.ones_like(passage_lengths)
        segments = [  # (starts, lengths) of: [CLS] passage name passage name passage [SEP]
            (cls_starts, ones),
            (passage_starts, first_points),
            (name_starts, name_lengths),
            (passage_starts + first_points, second_points - first_points),
            (name_starts, np.where(is_repeated, name_lengths, 0)),
            (passage_starts + second_points, passage_lengths - second_points),
            (name_starts + name_lengths, ones),
        ]
        segment_starts, segment_lengths = np.array(segments).transpose(1, 2, 0)  # [views, segments] each
        token_indices = concatenate_ranges(segment_starts.ravel(), segment_lengths.ravel())
        input_ids = np.concatenate([batch.input_ids.numpy(), names.input_ids])[token_indices]
        return SyntheticBatch(input_ids, segment_lengths.sum(1), names.targets)

    def _sample_labels(self, batch: Batch) -> tuple[Indices, Indices, Uniforms]:
        """Return each view's document index and label, and the [4, views] uniforms that remain unused."""
        document_count, label_count = batch.host_targets.shape
        uniform_count = 1 + MAX_VIEWS_PER_DOCUMENT * UNIFORMS_PER_VIEW
        noise = compute_uniform_noise(torch.from_numpy(batch.seeds), uniform_count, torch.float64).numpy()

        # A document's candidate parents are its labels and the virtual root.
        is_candidate = np.hstack([batch.host_targets, np.ones((document_count, 1), bool)])
        candidate_documents, candidate_parents = np.nonzero(is_candidate)
        cumulative_weights = np.append(0, self._parent_weights[candidate_parents].cumsum())
        document_bounds = np.searchsorted(candidate_documents, np.arange(document_count + 1))
        document_weights = np.diff(cumulative_weights[document_bounds])

        # Truncation after adding a uniform rounds the expected view count stochastically.
        view_counts = np.minimum(document_weights / label_count + noise[:, 0], MAX_VIEWS_PER_DOCUMENT).astype(np.int64)
        document_indices = np.repeat(np.arange(document_count), view_counts)
        view_noise = noise[:, 1:].reshape(document_count, MAX_VIEWS_PER_DOCUMENT, UNIFORMS_PER_VIEW)
        uniforms = view_noise[document_indices, compute_position_ids(view_counts)].T

        # Sample a parent in proportion to its weight, and then one of its children uniformly.
        weight_offsets = compute_offsets(document_weights)[document_indices]
        sampled_weights = weight_offsets + _sample_integers(document_weights[document_indices], uniforms[0])
        parents = candidate_parents[np.searchsorted(cumulative_weights, sampled_weights, "right") - 1]
        child_indices = _sample_integers(self._child_counts[parents], uniforms[1])
        labels = self._labels_by_parent[compute_offsets(self._child_counts)[parents] + child_indices]
        return document_indices, labels, uniforms[2:]
