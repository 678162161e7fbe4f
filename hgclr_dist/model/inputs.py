"""Builds every index array of a forward pass on the host, so that the device needs one copy and no host value.

A batch has four groups of sequences: documents, label names, swapped views and positive views. The tokens of the first
three are known on the host. A positive view only has its rows reserved, since the model selects its tokens.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.encoder.layout import LayoutArrays, RowOrder, order_rows
from hgclr_dist.model.label_name_sampler import LabelNameSampler
from hgclr_dist.model.positive_views import ViewArrays, build_view_arrays, compute_view_lengths, is_compact
from hgclr_dist.model.swapped_views import SwappedViewSampler
from hgclr_dist.runtime.ragged import Lengths, compute_position_ids, pad_to, round_up
from hgclr_dist.runtime.transfer import PackedArrays

SYNTHETIC_CAPACITY_WITH_SWAPS = 3  # Sequences per document: at most one name, and twice the mean swapped view count.


class TokenArrays[Array](NamedTuple):
    """The tokens, and their mapping to the encoder's rows."""

    input_ids: Array
    """[tokens]: the documents, then the sampled label names, the swapped views, and filler."""
    position_ids: Array
    """[tokens]."""
    source_indices: Array
    """[rows + 1]: each encoder row's token. The model fills in the positive views' rows. The last row is discarded."""
    view_row_indices: Array
    """[view tokens]: each token's encoder row. Filler is written to the discarded row."""
    dropout_seed: Array
    """[1]."""


class LossArrays[Array](NamedTuple):
    """The inputs of the losses and of the optimizer. Sequences are in the encoder's order."""

    targets: Array
    """[sequences, labels]."""
    loss_weights: Array
    """[sequences]: 0 for filler and for a dummy sample."""
    pair_indices: Array
    """[2 * documents]: the sequence of each document, followed by that of its positive view."""
    view_mask: Array
    """[view tokens]: 1 for each token of a real document's positive view, and 0 for filler."""
    lr_multiplier: Array
    """[1]."""


class InputTensors(NamedTuple):
    """Views of the buffer of a `ModelInputs`."""

    tokens: TokenArrays[Tensor]
    view: ViewArrays[Tensor]
    layout: LayoutArrays[Tensor]
    loss: LossArrays[Tensor]


@dataclass(frozen=True)
class ModelInputs:
    """The inputs of one forward pass. All fields but `arrays` stay on the host."""

    arrays: PackedArrays
    """The fields of `InputTensors`, in one buffer."""
    sequence_lengths: Lengths
    """In the encoder's order, filler included."""
    document_lengths: Lengths
    document_count: int
    """0 for a dummy sample."""
    seed: int
    """The value of `TokenArrays.dropout_seed`."""

    @property
    def bucket(self) -> object:
        """With static shapes, inputs of one bucket cause the same kernel launches with the same scalar arguments."""
        return self.arrays.specs, self.document_count

    @property
    def row_count(self) -> int:
        """The number of rows that the encoder processes."""
        return int(self.sequence_lengths.sum())

    def to(self, device: torch.device) -> Self:
        """Return the same inputs with `arrays` on `device`."""
        return replace(self, arrays=self.arrays.to(device))

    def unpack_tensors(self) -> InputTensors:
        """Return the arrays by name, without a copy."""
        return InputTensors(*self.arrays.unpack())


class SequenceGroup(NamedTuple):
    """Sequences that have the same weight in the classification loss."""

    input_ids: NDArray[np.int64]
    """Empty for the positive views."""
    lengths: Lengths
    targets: NDArray[np.bool_]
    loss_weight: float


@dataclass(frozen=True)
class InputBuilder:
    """Converts batches to `ModelInputs`. It reads no parameter, so the loader thread can run it."""

    method: MethodConfig
    name_sampler: LabelNameSampler
    swap_sampler: SwappedViewSampler | None
    max_tokens: int
    static_shapes: bool = False
    """Pad the arrays to a few buckets, for CUDA graphs."""
    pin_memory: bool = False

    def build_inputs(self, batch: Batch, lr_multiplier: float = 1.0) -> ModelInputs:
        """Return the inputs for `batch`, on the host. `lr_multiplier` travels with them to the optimizer."""
        groups = self._build_groups(batch)
        lengths = np.concatenate([group.lengths for group in groups])
        order = order_rows(lengths, self._get_sequence_capacity(groups))
        view_arrays = self._build_view_arrays(batch, row_count=len(order.token_indices))
        seed = np.bitwise_xor.reduce(batch.seeds, keepdims=True)
        token_arrays = self._build_token_arrays(groups, order, view_arrays, seed)
        view_capacity = len(token_arrays.view_row_indices)
        loss_arrays = _build_loss_arrays(groups, order, view_capacity, lr_multiplier, is_dummy=not batch.document_count)
        arrays = PackedArrays.from_records(
            token_arrays, view_arrays, order.build_arrays(), loss_arrays, pin_memory=self.pin_memory
        )
        return ModelInputs(arrays, order.lengths, batch.lengths, batch.document_count, int(seed[0]))

    @property
    def _has_synthetic_sequences(self) -> bool:
        return self.method.name_share > 0 or self.swap_sampler is not None

    def _build_groups(self, batch: Batch) -> list[SequenceGroup]:
        """Return the documents first, and the positive views last."""
        input_ids = batch.input_ids.numpy()
        groups = [
            SequenceGroup(input_ids, batch.lengths, batch.host_targets, loss_weight=1.0),
            SequenceGroup(*self.name_sampler.sample_batch(batch.seeds), loss_weight=1.0),
        ]
        if self.swap_sampler:
            swapped_views = self.swap_sampler.sample_batch(batch)
            groups.append(SequenceGroup(*swapped_views, loss_weight=self.method.swap_weight or 0.0))
        view_lengths = compute_view_lengths(batch.lengths, self.method)
        view_targets = batch.host_targets[: len(view_lengths)]
        groups.append(SequenceGroup(input_ids[:0], view_lengths, view_targets, loss_weight=self.method.view_weight))
        return groups

    def _get_sequence_capacity(self, groups: list[SequenceGroup]) -> int | None:
        """For static shapes, round the sequence count up to a value that seldom varies between batches."""
        if not self.static_shapes:
            return None
        documents, *synthetic_groups, views = groups
        document_count = len(documents.lengths)
        synthetic_count = sum(len(group.lengths) for group in synthetic_groups)
        if self._has_synthetic_sequences:
            multiple = SYNTHETIC_CAPACITY_WITH_SWAPS * document_count if self.swap_sampler else document_count
            synthetic_count = round_up(max(synthetic_count, 1), multiple)
        return document_count + synthetic_count + len(views.lengths)

    def _build_view_arrays(self, batch: Batch, row_count: int) -> ViewArrays[NDArray[Any]]:
        if not self.static_shapes:
            return build_view_arrays(batch, self.method)
        # `row_count` bounds the documents' token count, and more tightly because their positive views take rows too.
        view_fraction = self.method.keep_share if is_compact(self.method) else 1.0
        if self.method.positives == "none":
            view_fraction = 0.0
        return build_view_arrays(batch, self.method, math.ceil(row_count / (1 + view_fraction)), self.max_tokens)

    def _build_token_arrays(
        self,
        groups: list[SequenceGroup],
        order: RowOrder,
        view_arrays: ViewArrays[NDArray[Any]],
        seed: NDArray[np.int32],
    ) -> TokenArrays[NDArray[Any]]:
        *known_groups, views = groups
        input_ids = np.concatenate([group.input_ids for group in known_groups])
        position_ids = compute_position_ids(np.concatenate([group.lengths for group in known_groups]))
        token_count = len(input_ids)
        row_count = len(order.token_indices)

        document_capacity = len(view_arrays.is_cls)
        token_capacity = token_count
        if self.static_shapes:
            token_capacity = row_count if self._has_synthetic_sequences else document_capacity
        view_capacity = len(view_arrays.slot_indices) if is_compact(self.method) else document_capacity
        if self.method.positives == "none":
            view_capacity = 0

        real_row_count = token_count + int(views.lengths.sum())
        token_row_indices = np.empty(real_row_count, np.int64)
        token_row_indices[order.token_indices[:real_row_count]] = np.arange(real_row_count)
        return TokenArrays(
            input_ids=np.resize(input_ids, token_capacity).astype(np.int32),
            position_ids=pad_to(position_ids, token_capacity, np.int32),
            source_indices=pad_to(order.token_indices % token_count, row_count + 1, np.int32),
            view_row_indices=pad_to(token_row_indices[token_count:], view_capacity, np.int64, fill_value=row_count),
            dropout_seed=seed,
        )


def _build_loss_arrays(
    groups: list[SequenceGroup], order: RowOrder, view_capacity: int, lr_multiplier: float, *, is_dummy: bool
) -> LossArrays[NDArray[Any]]:
    documents, *_, views = groups
    sequence_indices = order.sequence_indices
    targets = np.zeros((len(order.lengths), documents.targets.shape[1]), bool)
    targets[sequence_indices] = np.concatenate([group.targets for group in groups])
    loss_weights = np.zeros(len(order.lengths), np.float32)
    view_mask = np.zeros(view_capacity, np.float32)
    if not is_dummy:
        group_sizes = [len(group.lengths) for group in groups]
        loss_weights[sequence_indices] = np.repeat([group.loss_weight for group in groups], group_sizes)
        view_mask[: views.lengths.sum()] = 1
    view_count = len(views.lengths)
    first_view_index = len(sequence_indices) - view_count
    pair_indices = np.stack([sequence_indices[:view_count], sequence_indices[first_view_index:]], axis=1)
    return LossArrays(
        targets=targets,
        loss_weights=loss_weights,
        pair_indices=pair_indices.ravel().astype(np.int32),
        view_mask=view_mask,
        lr_multiplier=np.array([lr_multiplier], np.float32),
    )
