"""Reads a source once into temporary files, and determines its taxonomy and its splits."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.shards import INT32_LIST
from hgclr_dist.config.schema import Config, Source
from hgclr_dist.data.external_sort import SpillFile
from hgclr_dist.data.hashing import compute_stable_hash, format_checksum
from hgclr_dist.data.label_parser import LABEL_CACHE_SIZE, LabelParser, LabelSet, deserialize_labels
from hgclr_dist.data.splits import HoldoutRule, SplitAssignment, assign_splits
from hgclr_dist.errors import UserError, redact_credentials
from hgclr_dist.sources.cell_values import replace_surrogates
from hgclr_dist.sources.reader import Document, DocumentReader, DocumentSource, batch_documents
from hgclr_dist.taxonomy.alignment import merge_labels
from hgclr_dist.taxonomy.graph import MAX_LABELS, NamePath, Taxonomy
from hgclr_dist.taxonomy.lookup import LabelLookup

MAX_PATH_SPELLINGS = 4 * MAX_LABELS  # No taxonomy within the size limit has more.

_TEXT_SCHEMA = pa.schema({"id": pa.string(), "text": pa.string(), "key": pa.uint64()})
_ANNOTATION_SCHEMA = pa.schema({"labels_json": pa.string(), "provided_split": pa.string(), "text_hash": pa.uint64()})

TextCallback = Callable[[list[str]], None]


@dataclass(frozen=True)
class SourceScan:
    """A source's documents, with one table for each block in both files. Passes over the labels read no texts."""

    texts: SpillFile
    annotations: SpillFile
    document_count: int
    provided_splits: set[str]
    """The splits that the source names. A document without one counts as train."""
    fingerprint: str
    """A checksum of the texts, which does not depend on their order."""


@dataclass(frozen=True)
class Corpus:
    """A source's documents with their labels and splits, before tokenization. `build_corpus` creates it."""

    reader: DocumentReader
    scan: SourceScan
    taxonomy: Taxonomy
    splits: SplitAssignment
    label_parser: LabelParser
    get_label_set: Callable[[str], LabelSet]
    """Resolves a value of the column `labels_json`."""

    def read_tables(self, trained_labels: Collection[int] = ()) -> Iterator[pa.Table]:
        """Yield blocks with the columns `id`, `text`, `key`, `labels` and `split`, in the source's order.

        Args:
            trained_labels: Labels that have training documents elsewhere, so that all of these can be held out.
        """
        promoted_hashes = self.splits.get_promoted_hashes(trained_labels)
        select_split = self.splits.rule.select_split
        for texts, annotations in zip(self.scan.texts.read_tables(), self.scan.annotations.read_tables(), strict=True):
            label_values, provided_splits, text_hashes = annotations.to_pydict().values()
            labels = pa.array([self.get_label_set(value).labels for value in label_values], INT32_LIST)
            splits = [
                provided_split if text_hash in promoted_hashes else select_split(provided_split, text_hash)
                for provided_split, text_hash in zip(provided_splits, text_hashes, strict=True)
            ]
            yield texts.append_column("labels", labels).append_column("split", pa.array(splits))

    def matches_dataset(self, dataset: Dataset) -> bool:
        """Return whether `dataset` was prepared from the same texts, labels and splits."""
        return (
            dataset.source_fingerprint == self.scan.fingerprint
            and dataset.taxonomy == self.taxonomy
            and dataset.label_fingerprint in (None, self.splits.label_fingerprint)
        )

    def describe_source(self) -> list[str]:
        """Return the dataset's notes on how the source was parsed."""
        reader = self.reader
        layout = reader.describe_layout()
        if self.label_parser.syntax and reader.columns and len(reader.columns.labels) == 1:
            layout += f"; {self.label_parser.syntax.describe()}"
        notes = [f"Read as: {layout}"]
        if reader.skipped_count:
            skip_file = redact_credentials(str(reader.config.skip_to))
            notes.append(f"Skipped: {reader.skipped_count:,} invalid rows, written to {skip_file}")
        return notes


def read_corpus(config: Config, documents: DocumentSource, stored_config: Source | None = None) -> Corpus:
    """Read `documents` with the source settings and the taxonomy of `config`, and `stored_config` as defaults."""
    reader = DocumentReader(documents, config.source, stored_config)
    return build_corpus(reader, reader.read_taxonomy(config.taxonomy))


def build_corpus(
    reader: DocumentReader,
    taxonomy: Taxonomy | None,
    *,
    allow_new_labels: bool = False,
    on_texts: TextCallback | None = None,
) -> Corpus:
    """Read and validate a whole source, so that an invalid row is reported before anything is written.

    Args:
        reader: The source.
        taxonomy: The known labels. Without them, the taxonomy is derived from the label paths.
        allow_new_labels: Extend `taxonomy` with the paths that it lacks, instead of rejecting them.
        on_texts: Called with each block of texts as it is read.

    Raises:
        UserError: The source is empty, or has an invalid row or label.
    """
    label_parser = LabelParser(reader.config, taxonomy, allow_new_labels=allow_new_labels)
    scan = scan_source(reader, label_parser, on_texts)
    if taxonomy is None or allow_new_labels:
        taxonomy = derive_taxonomy(scan, label_parser)
    lookup = LabelLookup(taxonomy)

    @lru_cache(LABEL_CACHE_SIZE)
    def get_label_set(labels_json: str) -> LabelSet:
        return label_parser.resolve_label_set(deserialize_labels(labels_json), lookup)

    def iter_annotations() -> Iterator[tuple[LabelSet, str, int]]:
        for table in scan.annotations.read_tables():
            label_values, provided_splits, text_hashes = table.to_pydict().values()
            yield from zip(map(get_label_set, label_values), provided_splits, text_hashes, strict=True)

    splits = assign_splits(iter_annotations(), HoldoutRule.from_config(reader.config, scan.provided_splits))
    return Corpus(reader, scan, taxonomy, splits, label_parser, get_label_set)


def scan_source(reader: DocumentReader, label_parser: LabelParser, on_texts: TextCallback | None = None) -> SourceScan:
    """Copy a source's documents to temporary files, and record their labels in `label_parser`."""
    text_file = SpillFile()
    annotation_file = SpillFile()
    document_count = 0
    checksum = 0
    provided_splits: set[str] = {file.split for file in reader.files if file.split}  # This includes empty files.
    serialize_labels = lru_cache(LABEL_CACHE_SIZE)(json.dumps)
    for block in batch_documents(reader.read_documents(label_parser.record_labels)):
        texts = [document.text for document in block]
        if on_texts:
            on_texts(texts)
        text_hashes = list(map(compute_stable_hash, texts))
        ids = list(map(_format_document_id, block, text_hashes))
        shuffle_keys = list(map(_compute_shuffle_key, block))
        label_values = [serialize_labels(document.labels) for document in block]
        splits = [document.split or "train" for document in block]
        text_file.write_table(pa.table([ids, texts, shuffle_keys], schema=_TEXT_SCHEMA))
        annotation_file.write_table(pa.table([label_values, splits, text_hashes], schema=_ANNOTATION_SCHEMA))
        document_count += len(block)
        checksum += sum(text_hashes)
        provided_splits.update(splits)
        label_parser.validate_limits()
    if not document_count and reader.skipped_count:
        skip_file = redact_credentials(str(reader.config.skip_to))
        raise UserError(f"{reader.name} contains no valid documents: see {skip_file}.")
    if not document_count:
        raise UserError(f"{reader.name} contains no documents.")
    return SourceScan(text_file, annotation_file, document_count, provided_splits, format_checksum(checksum))


def derive_taxonomy(scan: SourceScan, label_parser: LabelParser) -> Taxonomy:
    """Return the known taxonomy, if there is one, followed by the new labels in the documents' paths."""
    path_counts: Counter[NamePath] = Counter()
    for table in scan.annotations.read_tables():
        for labels_json, document_count in Counter(table["labels_json"].to_pylist()).items():
            new_paths = label_parser.find_new_paths(deserialize_labels(labels_json))
            path_counts.update(dict.fromkeys(new_paths, document_count))
        if len(path_counts) > MAX_PATH_SPELLINGS:
            break
    known_taxonomy = label_parser.known_taxonomy
    if known_taxonomy is None:
        if not path_counts:
            raise UserError("No document has a label, so there is nothing to learn.")
        return Taxonomy.from_paths(path_counts)
    if not path_counts:
        return known_taxonomy
    return merge_labels(known_taxonomy, Taxonomy.from_paths(path_counts), allow_moves=False)


def _format_document_id(document: Document, text_hash: int) -> str:
    return f"#{text_hash:016x}" if document.id is None else replace_surrogates(str(document.id))


def _compute_shuffle_key(document: Document) -> int:
    """Return the hash by which a document is sorted into shards."""
    document_id = document.row_number if document.id is None else document.id
    return compute_stable_hash(f"{str(document_id)!a} {document.text}")
