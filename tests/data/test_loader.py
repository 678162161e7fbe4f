import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.shards import SHARD_SCHEMA, write_shard
from hgclr_dist.config.schema import TrainConfig
from hgclr_dist.data.batch import pack_sequences
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.data.sampler import BatchSampler, Window
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Taxonomy


def write_indexed_dataset(shard_sizes):
    """Write a dataset in which every token of a document is that document's index."""
    directory = StoragePath("memory://indexed")
    shards = []
    start = 0
    for size in shard_sizes:
        tokens = [[index] * (2 + index * 7919 % 50) for index in range(start, start + size)]
        table = pa.table({"id": [""] * size, "tokens": tokens, "labels": [[0]] * size}, SHARD_SCHEMA)
        shards.append(write_shard(directory, f"{start}.tar", table))
        start += size
    taxonomy = Taxonomy.from_paths({("a",): 1})
    return Dataset.model_construct(directory=directory, taxonomy=taxonomy, splits={"train": shards})


def build_loaders(dataset, world_size=1, **train_settings):
    return [BatchLoader(dataset, TrainConfig(**train_settings), 64, rank, world_size) for rank in range(world_size)]


def list_documents(loaders, step):
    """Return the index and the seed of each document in a step's global batch."""
    documents = []
    for loader in loaders:
        for batch in loader.load_step(step).micro_batches:
            if batch.document_count:
                indices = batch.input_ids[np.cumsum(batch.lengths) - 1]
                documents += zip(indices.tolist(), batch.seeds.tolist(), strict=True)
    return documents


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=4), st.integers(3, 70), st.integers(1, 5), st.integers(1, 40))
def test_epoch_at_any_world_size_has_each_document_once(shard_sizes, batch_size, world_size, micro_batch_size):
    dataset = write_indexed_dataset(shard_sizes)
    single_loader = build_loaders(dataset, batch_size=batch_size)
    rank_loaders = build_loaders(dataset, world_size, batch_size=batch_size, micro_batch_size=micro_batch_size)
    steps_per_epoch = single_loader[0].sampler.steps_per_epoch
    second_epoch = range(steps_per_epoch, 2 * steps_per_epoch)
    batches = [list_documents(single_loader, step) for step in second_epoch]
    assert sorted(index for batch in batches for index, _ in batch) == list(range(sum(shard_sizes)))
    assert [list_documents(rank_loaders, step) for step in reversed(second_epoch)] == batches[::-1]


def test_order_differs_between_epochs_and_seeds():
    dataset = write_indexed_dataset([512, 512])

    def get_indices(step, seed):
        return {index for index, _ in list_documents(build_loaders(dataset, batch_size=32, seed=seed), step)}

    assert len(get_indices(0, seed=0) & get_indices(32, seed=0)) < 8
    assert len(get_indices(0, seed=0) & get_indices(0, seed=1)) < 8


@pytest.mark.parametrize("batch_size", [16, 32])  # The ranks divide one group, or have one each.
def test_token_counts_on_two_ranks_are_balanced(batch_size):
    loaders = build_loaders(write_indexed_dataset([512, 512]), 2, batch_size=batch_size)
    token_counts = np.array(
        [[len(loader.load_step(step).micro_batches[0].input_ids) for loader in loaders] for step in range(32)]
    )
    assert (token_counts.max(1) / token_counts.mean(1)).mean() < 1.04


def test_balance_by_length_with_evenly_spaced_lengths_gives_equal_groups():
    lengths = np.random.default_rng(0).permutation(64)
    order = BatchSampler([64], batch_size=4, seed=0).balance_by_length(Window(0, range(64), group_count=16), lengths)
    assert set(lengths[order].reshape(16, 4).sum(1)) == {126}


def test_order_and_seeds_match_release_0_3():
    loaders = build_loaders(write_indexed_dataset([100, 60, 90]), batch_size=35, seed=3)
    expected = [(146, 86455300), (33, 797738022), (19, -1282585901), (146, -1632140165)]
    assert [list_documents(loaders, step)[-1] for step in (0, 6, 7, 10)] == expected


def test_rank_without_documents_gets_dummy_sample():
    step_batch = build_loaders(write_indexed_dataset([5]), 2, batch_size=4)[1].load_step(1)
    [batch] = step_batch.micro_batches
    assert step_batch.document_counts == [1, 0]
    assert (batch.document_count, batch.lengths.tolist(), batch.targets.tolist()) == (0, [2], [[False]])


def test_pack_sequences_with_truncation_keeps_closing_token():
    sequences = pa.array([[1, 5, 6, 7, 2], [1, 2], [1, 8, 2]], pa.list_(pa.int32()))
    input_ids, lengths = pack_sequences(sequences, 3)
    assert (input_ids.tolist(), lengths.tolist()) == ([1, 5, 2, 1, 2, 1, 8, 2], [3, 2, 3])
