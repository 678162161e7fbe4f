"""Selects each step's documents as a pure function of the seed and the step, independent of the world size.

Each epoch permutes the shards, and the rows within each shard. The resulting sequence is divided into contiguous
partitions. A partition is read one window at a time, and each window is balanced into one group for each of its steps,
with nearly equal token counts. A batch consists of one group from every partition, so a worker opens only the shards
of its own partitions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hgclr_dist.runtime.ragged import Indices, ceil_div, get_partition_range

DOCUMENTS_PER_GROUP = 16
MAX_PARTITIONS = 64
STEPS_PER_WINDOW = 16

# Keys of the independent random streams. Stored runs resume with them, so they must not change.
_SHARD_ORDER_STREAM = 0
_ROW_ORDER_STREAM = 1
_GROUP_ORDER_STREAM = 2
_DOCUMENT_SEED_STREAM = 3


@dataclass(frozen=True)
class Window:
    """The documents that one partition contributes to `group_count` consecutive steps."""

    epoch: int
    positions: range
    """Indices into the epoch's shuffled sequence."""
    group_count: int


class BatchSampler:
    """Maps a step, counted from 0, to rows of the training shards."""

    def __init__(self, shard_sizes: Sequence[int], batch_size: int, seed: int) -> None:
        self.shard_sizes = np.array(shard_sizes)
        self.batch_size = batch_size
        self.seed = seed
        self.partition_count = min(max(batch_size // DOCUMENTS_PER_GROUP, 1), MAX_PARTITIONS)
        self.steps_per_epoch = ceil_div(sum(shard_sizes), batch_size)
        self._full_step_count, self._partial_batch_size = divmod(sum(shard_sizes), batch_size)

    def _create_rng(self, stream: int, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, *keys])

    def count_documents(self, step: int) -> int:
        """Return a step's global batch size. The last step of an epoch has the remaining documents."""
        is_full = step % self.steps_per_epoch < self._full_step_count
        return self.batch_size if is_full else self._partial_batch_size

    def locate_in_windows(self, step: int, batch_indices: range) -> Iterator[tuple[Window, range]]:
        """Yield the windows that contain part of a step's batch, each with a range of its balanced rows."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if step_in_epoch < self._full_step_count:
            group_index = step_in_epoch % STEPS_PER_WINDOW
            first_step = step_in_epoch - group_index
            group_count = min(STEPS_PER_WINDOW, self._full_step_count - first_step)
        else:  # The partial batch has its own windows.
            group_index = 0
            first_step = step_in_epoch
            group_count = 1
        document_count = self.count_documents(step)
        for partition_index in range(self.partition_count):
            group = get_partition_range(document_count, partition_index, self.partition_count)
            start = max(group.start, batch_indices.start)
            stop = min(group.stop, batch_indices.stop)
            if start < stop:
                position = self._compute_position(partition_index, first_step)
                window = Window(epoch, range(position, position + group_count * len(group)), group_count)
                row_offset = group_index * len(group) - group.start
                yield window, range(row_offset + start, row_offset + stop)

    def _compute_position(self, partition_index: int, step_in_epoch: int) -> int:
        """Return the index in the epoch's sequence that a partition has reached before a step."""
        full_group = get_partition_range(self.batch_size, partition_index, self.partition_count)
        partial_group = get_partition_range(self._partial_batch_size, partition_index, self.partition_count)
        partition_start = full_group.start * self._full_step_count + partial_group.start
        return partition_start + step_in_epoch * len(full_group)

    def locate_in_shards(self, window: Window) -> Iterator[tuple[int, range]]:
        """Yield the index of each shard that a window overlaps, with a range of its shuffled rows."""
        shard_order = self._create_rng(_SHARD_ORDER_STREAM, window.epoch).permutation(len(self.shard_sizes))
        shard_stops = np.cumsum(self.shard_sizes[shard_order])
        first, last = np.searchsorted(shard_stops, [window.positions[0], window.positions[-1]], side="right")
        for order_index in range(first, last + 1):
            shard_index = int(shard_order[order_index])
            shard_stop = int(shard_stops[order_index])
            shard_start = shard_stop - int(self.shard_sizes[shard_index])
            start = max(window.positions.start, shard_start)
            stop = min(window.positions.stop, shard_stop)
            yield shard_index, range(start - shard_start, stop - shard_start)

    def shuffle_rows(self, epoch: int, shard_index: int) -> Indices:
        """Return a permutation of a shard's rows."""
        return self._create_rng(_ROW_ORDER_STREAM, epoch, shard_index).permutation(int(self.shard_sizes[shard_index]))

    def balance_by_length(self, window: Window, lengths: NDArray[np.int32]) -> Indices:
        """Return a permutation of a window's rows in which consecutive groups have nearly equal token counts."""
        # Each group takes one document from each length tier. Reversing every other tier equalizes the sums.
        tiers = np.argsort(-lengths, kind="stable").reshape(-1, window.group_count)
        tiers[1::2] = tiers[1::2, ::-1].copy()
        # Long and short documents alternate within a group, in case several workers divide it.
        indices = np.arange(len(tiers))
        groups = tiers[np.where(indices % 2, len(tiers) - 1 - indices // 2, indices // 2)].T
        rng = self._create_rng(_GROUP_ORDER_STREAM, window.epoch, window.positions.start)
        return groups[rng.permutation(window.group_count)].ravel()

    def generate_seeds(self, step: int) -> NDArray[np.int32]:
        """Return a seed for each document in a step's batch."""
        rng = self._create_rng(_DOCUMENT_SEED_STREAM, step)
        return rng.integers(-(2**31), 2**31, self.count_documents(step), dtype=np.int32)
