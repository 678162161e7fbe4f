"""Appends documents to a dataset. No existing shard is modified, so a run that reads the dataset is unaffected."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.artifacts.shards import SHARD_SCHEMA, Shard, read_shard
from hgclr_dist.config.schema import SPLITS, Config
from hgclr_dist.data import prepare
from hgclr_dist.data.corpus import Corpus, build_corpus
from hgclr_dist.data.external_sort import SpillFile
from hgclr_dist.data.hashing import Hashes, compute_stable_hash, format_checksum, hash_column
from hgclr_dist.data.label_parser import LABEL_CACHE_SIZE
from hgclr_dist.data.statistics import StatisticsAccumulator
from hgclr_dist.data.tokenization import TokenizeFunction, tokenize_locally
from hgclr_dist.errors import UserError, redact_credentials
from hgclr_dist.iterators import prefetch_in_thread
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.ragged import Indices
from hgclr_dist.sources.reader import DocumentReader, DocumentSource
from hgclr_dist.storage.lock import LeaseLock
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.alignment import align_labels, merge_labels, remap_labels, reorder_labels
from hgclr_dist.taxonomy.graph import Taxonomy

OLD_ROWS_PER_NEW_ROW = 9  # Old rows are shuffled in with new ones, so that no range of steps has only new labels.
NO_SPLIT = -1


class RowHashes(NamedTuple):
    """The keys by which a new document can match an old one."""

    ids: Hashes
    tokens: Hashes
    rows: Hashes
    """Of the id, the tokens and the labels together."""


def _hash_rows(table: pa.Table) -> RowHashes:
    id_hashes = hash_column(table["id"])
    token_hashes = hash_column(table["tokens"])
    row_hashes = id_hashes + np.uint64(3) * token_hashes + np.uint64(5) * hash_column(table["labels"])
    return RowHashes(id_hashes, token_hashes, row_hashes)


class SplitIndex:
    """Maps each hash of a new document to the split of an old document with the same hash."""

    def __init__(self, new_hashes: list[Hashes]) -> None:
        self._hashes = np.unique(np.concatenate(new_hashes))
        self._split_indices = np.full(len(self._hashes), NO_SPLIT)

    def record_matches(self, old_hashes: Hashes, split: str) -> NDArray[np.bool_]:
        """Record `split` for the old documents' hashes, and return which of them a new document has."""
        indices = np.searchsorted(self._hashes, old_hashes) % len(self._hashes)
        is_match = self._hashes[indices] == old_hashes
        self._split_indices[indices[is_match]] = SPLITS.index(split)
        return is_match

    def get_split_indices(self, new_hashes: Hashes) -> Indices:
        """Return an index into `SPLITS`, or `NO_SPLIT`, for each new document."""
        return self._split_indices[np.searchsorted(self._hashes, new_hashes)]


class DocumentMatcher:
    """Matches old documents to new ones. Its memory use depends only on the number of new documents."""

    def __init__(self, new_tables: Iterable[pa.Table]) -> None:
        new_hashes = list(map(_hash_rows, new_tables))
        self._id_index = SplitIndex([hashes.ids for hashes in new_hashes])
        self._token_index = SplitIndex([hashes.tokens for hashes in new_hashes])
        self._row_index = SplitIndex([hashes.rows for hashes in new_hashes])

    def drop_replaced(self, old_table: pa.Table, split: str) -> tuple[pa.Table, Hashes]:
        """Record old documents, and return those that no new one replaces, with the hashes of their tokens."""
        hashes = _hash_rows(old_table)
        has_same_id = self._id_index.record_matches(hashes.ids, split)
        self._token_index.record_matches(hashes.tokens, split)
        is_identical = self._row_index.record_matches(hashes.rows, split)
        is_kept = is_identical | ~has_same_id
        kept_table = old_table if is_kept.all() else old_table.filter(is_kept)
        return kept_table, hashes.tokens[is_kept]

    def inherit_splits(self, new_table: pa.Table) -> pa.Table:
        """Give new documents the split of an old one with their id or else their tokens, and drop identical ones.

        All old documents must have passed through `drop_replaced`.
        """
        hashes = _hash_rows(new_table)
        id_splits = self._id_index.get_split_indices(hashes.ids)
        inherited = np.where(id_splits == NO_SPLIT, self._token_index.get_split_indices(hashes.tokens), id_splits)
        splits = np.where(inherited == NO_SPLIT, new_table["split"].to_numpy(), np.array(SPLITS)[inherited])
        is_new = self._row_index.get_split_indices(hashes.rows) == NO_SPLIT
        return new_table.drop_columns("split").append_column("split", pa.array(splits, pa.string())).filter(is_new)


@dataclass
class AppendPlan:
    """The shards that an append keeps, and the rows that it writes to new ones."""

    old_dataset: Dataset
    corpus: Corpus
    statistics: StatisticsAccumulator
    kept_shards: dict[str, list[Shard]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    pending_rows: SpillFile = field(default_factory=SpillFile)
    rewritten_count: int = 0
    """The number of old documents in `pending_rows`."""
    added_count: int = 0
    replaced_count: int = 0

    @property
    def has_changes(self) -> bool:
        """Whether the documents or the taxonomy differ from the old dataset's."""
        return bool(self.added_count or self.replaced_count) or self.corpus.taxonomy != self.old_dataset.taxonomy

    def add_old_rows(self, table: pa.Table, split: str) -> None:
        """Schedule old documents to be written again. Shards store no shuffle key, so it is derived from the id."""
        keys = pa.array(map(compute_stable_hash, table["id"].to_pylist()), pa.uint64(), size=len(table))
        self.pending_rows.write_table(_append_split_column(table.add_column(2, "key", keys), split))
        self.rewritten_count += len(table)


def append_documents(
    config: Config, documents: DocumentSource, directory: StoragePath, tokenize: TokenizeFunction = tokenize_locally
) -> Dataset:
    """Append `documents` to the dataset in `directory`, which this locks, and return the new version.

    A new document replaces an old one with the same id.

    Raises:
        UserError: The source is invalid, the tokenizer differs from the dataset's, or `directory` is in use.
    """
    if not is_dataset(directory):
        raise UserError(f"There is no dataset at {directory} to append to. Omit --append to create one.")
    with LeaseLock(directory) as lock:
        old_dataset = Dataset.open(directory)
        if config.model.max_tokens not in (None, old_dataset.max_tokens):
            raise UserError(f"{directory} keeps {old_dataset.max_tokens} tokens of each text. Omit --model.max-tokens.")
        corpus = _read_new_corpus(config, documents, old_dataset)
        plan = plan_append(old_dataset, corpus, _load_tokenizer(config, old_dataset), tokenize)
        if not plan.has_changes:
            notes = [*corpus.describe_source(), "Appended: nothing, since the dataset has all these documents"]
            return old_dataset.model_copy(update={"notes": notes})
        return publish_manifest(plan, rewrite_shards(plan), lock)


def plan_append(old_dataset: Dataset, corpus: Corpus, tokenizer: Tokenizer, tokenize: TokenizeFunction) -> AppendPlan:
    """Tokenize the new documents and compare them with every old shard. Only temporary files are written."""
    alignment = align_labels(old_dataset.taxonomy, corpus.taxonomy, allow_moves=False)
    trained_labels = {alignment[label] for label, count in enumerate(old_dataset.label_counts) if count}
    new_rows = SpillFile()
    for table in tokenize(tokenizer, corpus.read_tables(trained_labels)):
        new_rows.write_table(table)
    matcher = DocumentMatcher(new_rows.read_tables())
    max_document_count = sum(map(old_dataset.count_documents, SPLITS)) + corpus.scan.document_count
    statistics = StatisticsAccumulator(corpus.taxonomy, old_dataset.max_tokens, max_document_count)
    plan = AppendPlan(old_dataset, corpus, statistics)

    old_shards = prefetch_in_thread(_read_old_shards(old_dataset, corpus.taxonomy, alignment))
    for split, shard, old_table, is_relabeled in old_shards:
        kept_table, token_hashes = matcher.drop_replaced(old_table, split)
        statistics.add_table(_append_split_column(kept_table, split), token_hashes)
        plan.replaced_count += shard.document_count - len(kept_table)
        # Partial shards are rewritten too, or frequent appends would accumulate them.
        if len(kept_table) == prepare.DOCUMENTS_PER_SHARD and not is_relabeled:
            plan.kept_shards[split].append(shard)
        else:
            plan.add_old_rows(kept_table, split)

    for new_table in map(matcher.inherit_splits, new_rows.read_tables()):
        statistics.add_table(new_table)
        plan.pending_rows.write_table(new_table)
        plan.added_count += len(new_table)

    while plan.kept_shards["train"] and plan.rewritten_count < OLD_ROWS_PER_NEW_ROW * plan.added_count:
        plan.add_old_rows(read_shard(old_dataset.directory, plan.kept_shards["train"].pop()), "train")
    return plan


def rewrite_shards(plan: AppendPlan) -> dict[str, list[Shard]]:
    """Shuffle the pending rows into new shards, and return all shards of the new version."""
    old_dataset = plan.old_dataset
    sorter = prepare.build_shuffle_sorter(plan.rewritten_count + plan.added_count, old_dataset.max_tokens)
    for table in plan.pending_rows.read_tables():
        sorter.add_table(table)
    new_shards = prepare.write_shards(sorter, old_dataset.directory, f"-{old_dataset.fingerprint[:12]}")
    return {split: new_shards[split] + plan.kept_shards[split] for split in SPLITS}


def publish_manifest(plan: AppendPlan, shards: dict[str, list[Shard]], lock: LeaseLock) -> Dataset:
    """Archive the old manifest and replace it, provided that this process still holds `lock`."""
    old_dataset = plan.old_dataset
    corpus = plan.corpus
    old_fingerprints = old_dataset.source_fingerprint.split()
    union_fingerprint = format_checksum(int(old_fingerprints[-1], 16) + int(corpus.scan.fingerprint, 16))
    new_label_count = len(corpus.taxonomy) - len(old_dataset.taxonomy)
    note = f"Appended: {plan.added_count:,} documents, which replace {plan.replaced_count:,}"
    dataset = old_dataset.model_copy(
        update={
            "taxonomy": corpus.taxonomy,
            "splits": shards,
            "source_fingerprint": " ".join([*old_fingerprints, corpus.scan.fingerprint, union_fingerprint]),
            "label_fingerprint": None,
            "notes": [*corpus.describe_source(), f"{note}, and {new_label_count:,} labels"],
            **plan.statistics.compute_statistics(),
        }
    )
    lock.validate_held(refresh=True)
    old_dataset.archive()
    dataset.publish()
    return dataset


def _read_new_corpus(config: Config, documents: DocumentSource, old_dataset: Dataset) -> Corpus:
    """Read the new documents. Old labels keep their indices where possible, so that old shards remain valid."""
    reader = DocumentReader(documents, config.source, old_dataset.source)
    old_taxonomy = old_dataset.taxonomy
    provided_taxonomy = reader.read_taxonomy(config.taxonomy)
    if provided_taxonomy is None:
        return build_corpus(reader, old_taxonomy, allow_new_labels=True)
    merged_taxonomy = merge_labels(provided_taxonomy, old_taxonomy, allow_moves=False)
    alignment = align_labels(old_taxonomy, merged_taxonomy, allow_moves=False)
    old_labels = [alignment[label] for label in range(len(old_taxonomy))]
    return build_corpus(reader, reorder_labels(merged_taxonomy, old_labels))


def _load_tokenizer(config: Config, dataset: Dataset) -> Tokenizer:
    encoder_name = config.model.encoder or dataset.encoder
    tokenizer = Tokenizer(download_model(encoder_name), dataset.max_tokens)
    dataset.validate_tokenizer(tokenizer.fingerprint, dataset.max_tokens, redact_credentials(encoder_name))
    return tokenizer


def _read_old_shards(
    dataset: Dataset, taxonomy: Taxonomy, alignment: dict[int, int]
) -> Iterator[tuple[str, Shard, pa.Table, bool]]:
    """Yield each shard's split and entry, its documents with labels of `taxonomy`, and whether those changed."""

    @lru_cache(LABEL_CACHE_SIZE)
    def remap_label_set(label_set: tuple[int, ...]) -> list[int]:
        return remap_labels(label_set, dataset.taxonomy, taxonomy, alignment)

    has_moved_labels = any(
        alignment[index] != index or taxonomy.labels[index].parents != label.parents
        for index, label in enumerate(dataset.taxonomy.labels)
    )
    for split in SPLITS:
        for shard in dataset.splits[split]:
            table = read_shard(dataset.directory, shard)
            old_label_sets = table["labels"].to_pylist() if has_moved_labels else []
            new_label_sets = [remap_label_set(tuple(label_set)) for label_set in old_label_sets]
            is_relabeled = new_label_sets != old_label_sets
            if is_relabeled:
                table = pa.table([table["id"], table["tokens"], new_label_sets], schema=SHARD_SCHEMA)
            yield split, shard, table, is_relabeled


def _append_split_column(table: pa.Table, split: str) -> pa.Table:
    return table.append_column("split", pa.repeat(split, len(table)))
