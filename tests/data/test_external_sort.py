import numpy as np
import pyarrow as pa

from hgclr_dist.data import external_sort


def test_sorter_with_several_flushes_returns_sorted_partitions(monkeypatch):
    monkeypatch.setattr(external_sort, "BUFFER_BYTES", 2000)
    keys = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)
    sorter = external_sort.HashPartitionedSorter(3)
    for block in np.split(keys, 10):
        sorter.add_table(pa.table({"key": block}))
    partitions = [partition["key"].to_pylist() for partition in sorter.read_partitions()]
    assert partitions == [sorted(key for key in keys.tolist() if key % 3 == index) for index in range(3)]
