"""Reads one worker's micro-batches for any training step."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.shards import SHARD_SCHEMA, read_shard
from hgclr_dist.config.schema import TrainConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.data.sampler import BatchSampler, Window
from hgclr_dist.runtime.ragged import Indices, ceil_div, get_partition_range

SAMPLE_BATCH_SIZE = 4


@dataclass(frozen=True)
class StepBatch:
    """One worker's part of a step's global batch."""

    step: int
    """Counted from 0."""
    micro_batches: list[Batch]
    """Every worker has the same number of them."""
    document_counts: list[int]
    """The number of documents on each rank."""


class BatchLoader:
    """Random access to the training batches. Its only state is caches, so checkpoints store nothing for it."""

    def __init__(self, dataset: Dataset, config: TrainConfig, max_tokens: int, rank: int, world_size: int) -> None:
        self.dataset = dataset
        self.max_tokens = max_tokens
        self.rank = rank
        self.world_size = world_size
        shard_sizes = [shard.document_count for shard in dataset.splits["train"]]
        self.sampler = BatchSampler(shard_sizes, config.batch_size, config.seed)
        max_local_batch_size = ceil_div(config.batch_size, world_size)
        self.micro_batch_count = ceil_div(max_local_batch_size, config.micro_batch_size or max_local_batch_size)
        max_local_partitions = self.sampler.partition_count // world_size + 2
        self._get_shard = lru_cache(2 * max_local_partitions)(self._read_shard)
        self._get_window = lru_cache(max_local_partitions)(self._read_window)

    def load_step(self, step: int) -> StepBatch:
        """Return this worker's micro-batches for a step, counted from 0."""
        document_count = self.sampler.count_documents(step)
        rank_indices = [get_partition_range(document_count, rank, self.world_size) for rank in range(self.world_size)]
        local_indices = rank_indices[self.rank]
        seeds = self.sampler.generate_seeds(step)
        micro_batches = []
        for micro_batch_index in range(self.micro_batch_count):
            rows = get_partition_range(len(local_indices), micro_batch_index, self.micro_batch_count)
            micro_batches.append(self._load_batch(step, local_indices[rows.start : rows.stop], seeds))
        return StepBatch(step, micro_batches, [len(indices) for indices in rank_indices])

    def load_sample_batch(self) -> Batch:
        """Return the first few documents of step 0, which are the same on every worker."""
        batch_indices = range(min(self.sampler.count_documents(0), SAMPLE_BATCH_SIZE))
        return self._load_batch(0, batch_indices, self.sampler.generate_seeds(0))

    def read_documents(self, step: int, batch_indices: range) -> pa.Table:
        """Return a range of the documents in a step's global batch."""
        tables = [
            self._get_window(window)[rows.start : rows.stop]
            for window, rows in self.sampler.locate_in_windows(step, batch_indices)
        ]
        return pa.concat_tables(tables) if tables else SHARD_SCHEMA.empty_table()

    def _load_batch(self, step: int, batch_indices: range, step_seeds: NDArray[np.int32]) -> Batch:
        table = self.read_documents(step, batch_indices)
        seeds = step_seeds[batch_indices.start : batch_indices.stop]
        return Batch.from_table(table, seeds, len(self.dataset.taxonomy), self.max_tokens)

    def _read_shard(self, epoch: int, shard_index: int) -> tuple[pa.Table, Indices]:
        """Return a shard's documents and their order in an epoch."""
        table = read_shard(self.dataset.directory, self.dataset.splits["train"][shard_index])
        return table, self.sampler.shuffle_rows(epoch, shard_index)

    def _read_window(self, window: Window) -> pa.Table:
        """Return a window's documents, balanced by length."""
        selections = []
        for shard_index, rows in self.sampler.locate_in_shards(window):
            shard_table, row_order = self._get_shard(window.epoch, shard_index)
            selections.append((shard_table, row_order[rows.start : rows.stop]))
        if len(selections) == 1:  # Most windows are within one shard, and their rows are copied only once.
            table, row_indices = selections[0]
        else:
            table = pa.concat_tables(shard_table.take(indices) for shard_table, indices in selections)
            row_indices = np.arange(len(table))
        lengths = pc.list_value_length(table["tokens"]).to_numpy()[row_indices]
        balanced_order = self.sampler.balance_by_length(window, np.minimum(lengths, self.max_tokens))
        return table.take(row_indices[balanced_order])
