"""Reads documents for every command: preparation, evaluation and inference."""

import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from hgclr_dist.config.schema import Source, Split
from hgclr_dist.errors import UserError
from hgclr_dist.iterators import batch_by_size
from hgclr_dist.sources.cell_values import DocumentId, RawLabels
from hgclr_dist.sources.columns import ColumnMapping, ColumnResolver
from hgclr_dist.sources.corpora.detection import detect_corpus
from hgclr_dist.sources.corpora.wos import convert_wos_rows, has_wos_columns
from hgclr_dist.sources.discovery import find_document_files, find_taxonomy_file
from hgclr_dist.sources.file_io import decode_stream
from hgclr_dist.sources.formats.dataframe import read_in_memory_rows
from hgclr_dist.sources.formats.detection import FileFormat, RowReader
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.sources.taxonomy_files.reader import read_taxonomy
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Taxonomy

DocumentSource = Any
"""A path, URL or glob, `-` for standard input, a data frame, or mappings such as {"text": ..., "labels": ...}."""

DOCUMENTS_PER_BLOCK = 2048
CHARACTERS_PER_BLOCK = 2**22

_INHERITED_SETTINGS = ("separator", "delimiter", "trim", "dev_share", "test_share")
_SKIP_FILE_PREFIX = b'{"file": '
_COLUMN_CACHE_SIZE = 256


class Document(NamedTuple):
    """A parsed row of a source."""

    id: DocumentId | None
    row_number: int
    """The position among the non-empty rows of its file, counted from 1."""
    text: str
    labels: RawLabels
    split: Split | None
    """The split that the source assigns, if any."""
    line_number: int | None
    """Set for formats that have one document per line."""


class _RowGroup(NamedTuple):
    """The rows of one file, or of a source that is not a list of files."""

    name: str
    split: Split | None
    rows: Iterator[Row]


def batch_documents(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Yield blocks that are limited both in documents and in characters."""
    return batch_by_size(documents, DOCUMENTS_PER_BLOCK, lambda document: len(document.text), CHARACTERS_PER_BLOCK)


def _inherit_settings(config: Source, stored_config: Source) -> Source:
    """Return `config` with the stored value of each inherited setting that the user did not set."""
    explicit_names = {name for name in config.model_fields_set if getattr(config, name) is not None}
    inherited = {name: getattr(stored_config, name) for name in _INHERITED_SETTINGS if name not in explicit_names}
    return config.model_copy(update=inherited)


def _validate_skip_file(path: StoragePath) -> None:
    """Raise `UserError` if `path` exists and is not the skip file of an earlier command."""
    if not path.is_file():
        return
    with path.open() as file:
        if not _SKIP_FILE_PREFIX.startswith(file.read(len(_SKIP_FILE_PREFIX))):
            raise UserError(f"{path} already exists, and is never overwritten. Choose another --source.skip-to.")


class DocumentReader:
    """Streams the documents of a source.

    Args:
        source: The documents.
        config: The user's settings.
        stored_config: The settings with which a dataset or a model was created. They apply unless `config` sets them.
        labeled: Whether to read labels and splits. Inference reads only ids and texts.

    Attributes:
        config: The user's settings, with the inherited ones filled in.
        path: The source's path, unless it is standard input or in memory.
        name: The source's name in messages.
        files: The source's files of documents.
        columns: The mapping with the most text columns so far. A JSON row may lack a title that others have.
        skipped_count: The number of invalid rows skipped so far.
    """

    def __init__(
        self,
        source: DocumentSource,
        config: Source | None = None,
        stored_config: Source | None = None,
        *,
        labeled: bool = True,
    ) -> None:
        config = config or Source()
        stored_config = stored_config or Source()
        self.config = _inherit_settings(config, stored_config)
        self.path = StoragePath(str(source)) if isinstance(source, str | Path) and source != "-" else None
        self.name = str(self.path or ("Standard input" if isinstance(source, str) else "The documents"))
        self.columns: ColumnMapping | None = None
        self.skipped_count = 0

        self._source = source
        self._labeled = labeled
        self._importer = detect_corpus(self.path) if self.path else None
        self.files = find_document_files(self.path) if self.path and not self._importer else []
        self._column_resolver = ColumnResolver(config, stored_config, labeled=labeled)
        self._row_reader = RowReader(self._column_resolver, config.encoding, allow_plain_text=not labeled)
        self._format_descriptions: set[str] = set()
        self._skip_path = StoragePath(config.skip_to) if config.skip_to else None
        if self._skip_path:
            _validate_skip_file(self._skip_path)

    def read_taxonomy(self, url: str | None) -> Taxonomy | None:
        """Return the taxonomy at `url`, or else the one that comes with the documents, if any."""
        if url:
            return read_taxonomy(StoragePath(url))
        if self._importer and self._importer.taxonomy:
            return self._importer.taxonomy
        path = find_taxonomy_file(self.path) if self.path else None
        return read_taxonomy(path) if path else None

    def read_documents(self, validate_labels: Callable[[RawLabels], object] | None = None) -> Iterator[Document]:
        """Yield the documents in the source's order.

        Args:
            validate_labels: Receives each document's labels, and raises `UserError` to make its row invalid.

        Raises:
            UserError: A file cannot be read, or a row is invalid and `config.skip_to` is not set.
        """
        resolve_columns = lru_cache(_COLUMN_CACHE_SIZE)(self._column_resolver.resolve_columns)
        with tempfile.NamedTemporaryFile(prefix="hgclr-") as skip_file:
            for group in self._iter_row_groups():
                for row_number, row in enumerate(self._drop_empty_rows(group.rows), 1):
                    try:
                        if row.error:
                            raise UserError(row.error)
                        columns = resolve_columns(tuple(map(str, row.fields)))
                        document = self._parse_document(row, row_number, columns, group.split)
                        if validate_labels:
                            validate_labels(document.labels)
                    except UserError as error:
                        self._handle_invalid_row(skip_file, group.name, row, error)
                        continue
                    if not self.columns or len(columns.text) > len(self.columns.text):
                        self.columns = columns
                    yield document
            if self._skip_path:
                skip_file.flush()
                self._skip_path.upload(Path(skip_file.name))

    def describe_layout(self) -> str:
        """Describe the formats and columns that were detected. The documents must have been read."""
        formats = ", ".join(sorted(self._format_descriptions | self._row_reader.format_descriptions))
        if len(self.files) > 1:
            formats += f" ({len(self.files):,} files)"
        return f"{formats}; {self.columns.describe()}" if self.columns else formats

    def _iter_row_groups(self) -> Iterator[_RowGroup]:
        if self._importer:
            self._format_descriptions.add(self._importer.name)
            yield _RowGroup(self.name, None, self._importer.read_rows())
        elif self.path:
            for path, split in self.files:
                yield _RowGroup(str(path), split, self._convert_if_wos(self._row_reader.read_file(path)))
        elif isinstance(self._source, str):
            stream = decode_stream(sys.stdin.buffer, self.config.encoding or "utf-8")
            _, rows = self._row_reader.read_text(stream, self.name, FileFormat.TEXT)
            yield _RowGroup(self.name, None, rows)
        else:
            self._format_descriptions.add("rows in memory")
            yield _RowGroup(self.name, None, self._convert_if_wos(read_in_memory_rows(self._source)))

    def _convert_if_wos(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Pass the Web of Science table through its importer, unless the user has selected columns."""
        if not self._labeled or self.config.text or self.config.labels:
            return rows
        first_row = next(rows, None)
        if first_row is None:
            return rows
        rows = itertools.chain([first_row], rows)
        if not has_wos_columns(first_row):
            return rows
        self._format_descriptions.add("the Web of Science table")
        return convert_wos_rows(rows)

    def _drop_empty_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        if not self.path:  # A caller that passes rows in memory matches the results to them by position.
            return rows
        return (row for row in rows if row.error or any(value is not None for value in row.fields.values()))

    def _parse_document(self, row: Row, row_number: int, columns: ColumnMapping, file_split: Split | None) -> Document:
        document_id = columns.extract_id(row.fields)
        text = columns.extract_text(row.fields, trim=self.config.trim)
        labels = columns.extract_labels(row.fields)
        split = file_split or row.split or columns.extract_split(row.fields)
        return Document(document_id, row_number, text, labels, split, row.line_number)

    def _handle_invalid_row(self, skip_file: IO[bytes], file_name: str, row: Row, error: UserError) -> None:
        if not self._skip_path:
            # If no row has been valid yet, the cause is more probably a setting than this row.
            advice = " To skip invalid rows, pass --source.skip-to FILE." if self.columns else ""
            raise UserError(f"{file_name}, {row.location}: {error}{advice}") from None
        self.skipped_count += 1
        content = row.raw_text or dict(row.fields)
        record = {"file": file_name, "place": row.location, "cause": str(error), "row": content}
        skip_file.write(json.dumps(record, default=str).encode() + b"\n")
