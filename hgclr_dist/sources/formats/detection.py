"""Selects the parser for a file, by its name and its first lines."""

import itertools
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import TextIO

from hgclr_dist.errors import UserError
from hgclr_dist.sources.file_io import (
    COMPRESSION_SUFFIX_PATTERN,
    READ_CHUNK_SIZE,
    decode_stream,
    detect_encoding,
    find_encoding_error,
    iter_lines,
    open_decompressed,
)
from hgclr_dist.sources.formats.delimited import CELL_DELIMITERS, detect_delimiter, parse_delimited
from hgclr_dist.sources.formats.excel import read_excel_rows
from hgclr_dist.sources.formats.header import HEADER_SEARCH_LINES, HeaderMatcher, apply_header
from hgclr_dist.sources.formats.json_objects import parse_json_lines, parse_json_stream
from hgclr_dist.sources.formats.parquet import read_parquet_rows
from hgclr_dist.sources.formats.rows import Row
from hgclr_dist.sources.formats.webdataset import read_webdataset_rows
from hgclr_dist.storage.path import StoragePath

UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".pt", ".docx", ".pdf")


class FileFormat(StrEnum):
    """The formats that a file's suffix identifies. The values appear in messages."""

    JSON = "JSON"
    PARQUET = "Parquet"
    CSV = "CSV"
    EXCEL = "Excel"
    WEBDATASET = "WebDataset"
    TEXT = "text"


_SUFFIX_PATTERNS = {
    FileFormat.JSON: "jsonl|json|ndjson",
    FileFormat.PARQUET: "parquet|pq",
    FileFormat.CSV: "csv|tsv|tab",
    FileFormat.EXCEL: "xlsx|xlsm",
    FileFormat.WEBDATASET: "tar|tgz",
    FileFormat.TEXT: "txt",
}


def detect_format(path: StoragePath) -> FileFormat | None:
    """Return the format that a file's suffix implies, ignoring a compression suffix and a URL's query."""
    name = path.name.lower().partition("?")[0]
    for file_format, suffix_pattern in _SUFFIX_PATTERNS.items():
        if re.search(rf"\.({suffix_pattern}){COMPRESSION_SUFFIX_PATTERN}", name):
            return file_format
    return None


class RowReader:
    """Reads rows from files of any format.

    Args:
        matcher: Recognizes the header of a table.
        encoding: The encoding of text files. By default it is detected for each file.
        allow_plain_text: Whether a .txt file without a header contains one text per line.

    Attributes:
        format_descriptions: The formats and encodings of the files read so far.
    """

    def __init__(self, matcher: HeaderMatcher, encoding: str | None = None, *, allow_plain_text: bool = False) -> None:
        self.format_descriptions: set[str] = set()
        self._matcher = matcher
        self._encoding = encoding
        self._allow_plain_text = allow_plain_text

    def read_file(self, path: StoragePath) -> Iterator[Row]:
        """Yield a file's rows. A file with an unknown suffix is read as text."""
        if path.name.lower().endswith(UNSUPPORTED_SUFFIXES):
            raise UserError(f"{path} has an unsupported format. Save it as CSV, xlsx, Parquet or JSON Lines.")
        match file_format := detect_format(path):
            case FileFormat.PARQUET:
                rows = read_parquet_rows(path)
            case FileFormat.EXCEL:
                rows = read_excel_rows(path, self._matcher)
            case FileFormat.WEBDATASET:
                rows = read_webdataset_rows(path)
            case _:
                return self._read_text_file(path, file_format)
        self.format_descriptions.add(str(file_format))
        return rows

    def read_text(self, stream: TextIO, file_name: str, file_format: FileFormat | None) -> tuple[str, Iterator[Row]]:
        """Detect a text stream's syntax from its first lines, and return a description of it and the rows."""
        prefix = _read_prefix(stream)
        first_line = prefix.strip()
        may_be_json = file_format != FileFormat.CSV

        is_array = may_be_json and bool(re.match(r"\[\s*(\{|\]?$)", first_line))
        if is_array or (first_line == "{" and file_format == FileFormat.JSON):
            chunks = itertools.chain([prefix], iter(lambda: stream.read(READ_CHUNK_SIZE), ""))
            return "JSON", parse_json_stream(chunks, is_array=is_array)

        lines = _restore_lines(prefix, stream, file_name)
        if file_format == FileFormat.JSON or (may_be_json and first_line.startswith("{")):
            return "JSON Lines", parse_json_lines(lines)
        if self._allow_plain_text and file_format == FileFormat.TEXT and not self._is_table(first_line):
            return "one text per line", _parse_plain_lines(lines)

        first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        delimiter = detect_delimiter(first_lines, self._matcher)
        records = parse_delimited(itertools.chain(first_lines, lines), delimiter)
        return f"cells delimited by {delimiter!r}", apply_header(records, self._matcher, file_name)

    def _read_text_file(self, path: StoragePath, file_format: FileFormat | None) -> Iterator[Row]:
        encoding = self._encoding or detect_encoding(path)
        with open_decompressed(path) as stream:
            description, rows = self.read_text(decode_stream(stream, encoding), str(path), file_format)
            self.format_descriptions.add(f"{description} in {encoding}")
            yield from rows

    def _is_table(self, first_line: str) -> bool:
        if self._matcher.is_headerless:
            return True
        return any(self._matcher.count_known_columns(first_line.split(delimiter)) > 1 for delimiter in CELL_DELIMITERS)


def _read_prefix(stream: TextIO) -> str:
    """Read any blank lines and the start of the next line. A JSON array may be one line of unlimited length."""
    prefix = ""
    while not prefix.strip() and (chunk := stream.readline(READ_CHUNK_SIZE)):
        prefix += chunk
    return prefix


def _restore_lines(prefix: str, stream: TextIO, file_name: str) -> Iterator[str]:
    """Return all lines of a stream from which `prefix` has already been read."""
    remaining_lines = iter_lines(stream, file_name, first_line_number=prefix.count("\n") + 1)
    *blank_lines, first_line = prefix.removesuffix("\n").split("\n")
    first_line += "\n" if prefix.endswith("\n") else next(remaining_lines, "")
    return itertools.chain(["\n"] * len(blank_lines), [first_line], remaining_lines)


def _parse_plain_lines(lines: Iterable[str]) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        if text := line.strip():
            yield Row(f"line {line_number}", {"text": text}, line, find_encoding_error(line), line_number=line_number)
