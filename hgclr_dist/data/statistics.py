"""Accumulates the statistics that a dataset's manifest records."""

from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hgclr_dist.config.schema import SPLITS
from hgclr_dist.data.external_sort import HashPartitionedSorter
from hgclr_dist.data.hashing import Hashes, hash_column, view_rows_as_bytes
from hgclr_dist.taxonomy.graph import Taxonomy

HASHES_PER_PARTITION = 2**19  # This many are compared in memory at once.
LENGTH_QUANTILES = (0.5, 0.95)


class DatasetStatistics(TypedDict):
    """The attributes of `Dataset` that summarize its documents."""

    truncated_count: int
    label_counts: list[int]
    path_ends: list[int] | None
    length_quantiles: list[int]
    cross_split_count: int


class StatisticsAccumulator:
    """Counts tokens, labels and duplicate texts in one pass over about `document_count` documents."""

    def __init__(self, taxonomy: Taxonomy, max_tokens: int, document_count: int) -> None:
        self._taxonomy = taxonomy
        self._length_counts = np.zeros(max_tokens + 1, np.int64)
        self._label_counts = np.zeros(len(taxonomy), np.int64)
        self._is_single_path = True
        self._path_ends: dict[bytes, int] = {}  # By label set.
        self._token_hash_sorter = HashPartitionedSorter(document_count // HASHES_PER_PARTITION + 1)

    def add_table(self, table: pa.Table, token_hashes: Hashes | None = None) -> None:
        """Count rows with the columns `tokens`, `labels` and `split`. `token_hashes` avoids hashing them again."""
        lengths = pc.list_value_length(table["tokens"]).to_numpy()
        self._length_counts += np.bincount(lengths, minlength=len(self._length_counts))
        if token_hashes is None:
            token_hashes = hash_column(table["tokens"])
        split_indices = pc.index_in(table["split"], pa.array(SPLITS)).cast(pa.int8())
        self._token_hash_sorter.add_table(pa.table({"key": token_hashes, "split": split_indices}))
        label_sets = table["labels"].filter(pc.equal(split_indices, SPLITS.index("train")))
        self._label_counts += np.bincount(pc.list_flatten(label_sets).to_numpy(), minlength=len(self._taxonomy))
        if self._is_single_path:
            self._record_path_ends(label_sets)

    def compute_statistics(self) -> DatasetStatistics:
        """Return the statistics of all rows that were added."""
        cumulative_fractions = self._length_counts.cumsum() / self._length_counts.sum()
        return {
            "truncated_count": int(self._length_counts[-1]),
            "label_counts": self._label_counts.tolist(),
            "path_ends": sorted(self._path_ends.values()) if self._is_single_path else None,
            "length_quantiles": np.searchsorted(cumulative_fractions, LENGTH_QUANTILES).tolist(),
            "cross_split_count": self._count_cross_split_texts(),
        }

    def _record_path_ends(self, label_sets: pa.ChunkedArray) -> None:
        for label_bytes in set(view_rows_as_bytes(label_sets).unique().to_pylist()) - self._path_ends.keys():
            leaves = self._taxonomy.get_leaf_labels(np.frombuffer(label_bytes, np.int32).tolist())
            if len(leaves) != 1:
                self._is_single_path = False
                return
            self._path_ends[label_bytes] = leaves[0]

    def _count_cross_split_texts(self) -> int:
        text_count = 0
        for partition in self._token_hash_sorter.read_partitions():
            split_counts = partition.group_by("key").aggregate([("split", "count_distinct")])["split_count_distinct"]
            text_count += int(np.count_nonzero(split_counts.to_numpy() > 1))
        return text_count
