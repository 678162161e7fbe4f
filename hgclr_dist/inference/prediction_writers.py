"""Streams a source's predictions, one block of documents at a time, to JSON Lines, CSV or Parquet."""

import csv
import io
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression

from hgclr_dist.errors import UserError
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.iterators import prefetch_in_thread
from hgclr_dist.sources.cell_values import DocumentId, replace_surrogates
from hgclr_dist.sources.formats.detection import FileFormat, detect_format
from hgclr_dist.sources.reader import Document, DocumentReader, batch_documents
from hgclr_dist.storage.path import StoragePath

PREDICTION_SCHEMA = pa.schema(
    {"id": pa.string(), "labels": pa.list_(pa.list_(pa.string())), "scores": pa.list_(pa.float64())}
)
TSV_SUFFIX = re.compile(r"\.(tsv|tab)\b[^/]*$")
FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*(?!-\d+$)[-=+@\uff1d\uff0b\uff0d\uff20]")  # The last four are full-width.


class PredictionRecord(TypedDict):
    """One row of the output."""

    id: DocumentId
    labels: list[list[str]]
    scores: list[float]


TextBlock = tuple[list[DocumentId], list[str]]
"""The ids and the texts of consecutive documents."""
RecordBlocks = Iterable[list[PredictionRecord]]


def read_text_blocks(reader: DocumentReader) -> Iterator[TextBlock]:
    """Yield the documents of a source in blocks."""
    for documents in batch_documents(reader.read_documents()):
        yield [_get_output_id(document) for document in documents], [document.text for document in documents]


def _get_output_id(document: Document) -> DocumentId:
    if document.id is not None:
        return document.id
    return document.line_number or document.row_number


def predict_blocks(classifier: Classifier, text_blocks: Iterable[TextBlock]) -> Iterator[list[PredictionRecord]]:
    """Yield the records of each block. Reading and tokenization run in a background thread."""
    tokenized_blocks = prefetch_in_thread((ids, classifier.tokenizer.encode(texts)) for ids, texts in text_blocks)
    id_blocks, token_blocks = itertools.tee(tokenized_blocks)
    prediction_blocks = classifier.predict_tokenized(rows for _, rows in token_blocks)
    for (ids, _), predictions in zip(id_blocks, prediction_blocks, strict=True):
        yield [
            {"id": document_id, "labels": prediction.labels, "scores": prediction.scores}
            for document_id, prediction in zip(ids, predictions, strict=True)
        ]


def validate_output_path(output_path: StoragePath) -> None:
    """Raise `UserError` if `output_path` exists, has an unsupported format or is not writable."""
    if output_path.is_file() or output_path.list_directory():
        raise UserError(f"{output_path} already exists, and is never overwritten. Choose another --out.")
    if detect_format(output_path) in (FileFormat.EXCEL, FileFormat.WEBDATASET):
        raise UserError(f"Cannot write the format of {output_path}. End --out in .jsonl, .csv, .tsv or .parquet.")
    output_path.validate_writable()


def write_predictions(record_blocks: RecordBlocks, output_path: StoragePath | None) -> None:
    """Write a file in the format and compression that its name indicates, or JSON Lines to standard output.

    The file is written atomically, so an invalid row or a killed process leaves no partial output.
    """
    if output_path is None:
        _write_json_lines(record_blocks, sys.stdout.buffer)
        return
    write_records = _select_writer(output_path)
    open_compressed = compr[infer_compression(output_path.name.lower())]
    with tempfile.NamedTemporaryFile(prefix="hgclr-") as temporary_file:
        temporary_path = Path(temporary_file.name)
        with temporary_path.open("wb") as raw_file, open_compressed(raw_file, mode="wb") as file:
            write_records(record_blocks, file)
        output_path.upload(temporary_path)


def _select_writer(output_path: StoragePath) -> Callable[[RecordBlocks, IO[bytes]], None]:
    match detect_format(output_path):
        case FileFormat.PARQUET:
            return _write_parquet
        case FileFormat.CSV:
            return partial(_write_delimited, delimiter="\t" if TSV_SUFFIX.search(output_path.name.lower()) else ",")
        case _:
            return _write_json_lines


def _write_json_lines(record_blocks: RecordBlocks, file: IO[bytes]) -> None:
    for records in record_blocks:
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        file.write(replace_surrogates(text).encode())


def _write_parquet(record_blocks: RecordBlocks, file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, PREDICTION_SCHEMA) as writer:
        for records in record_blocks:
            rows = [record | {"id": replace_surrogates(str(record["id"]))} for record in records]
            writer.write_table(pa.Table.from_pylist(rows, PREDICTION_SCHEMA))


def _write_delimited(record_blocks: RecordBlocks, file: IO[bytes], delimiter: str) -> None:
    def write_rows(rows: Iterable[list[str]]) -> None:
        buffer = io.StringIO()
        # Excel may split an unquoted cell at a semicolon, and evaluate a formula that starts after it.
        csv.writer(buffer, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
        file.write(replace_surrogates(buffer.getvalue()).encode())

    write_rows([PREDICTION_SCHEMA.names])
    for records in record_blocks:
        write_rows(map(_format_cells, records))


def _format_cells(record: PredictionRecord) -> list[str]:
    labels = " | ".join(" > ".join(path) for path in record["labels"])
    scores = " | ".join(map(str, record["scores"]))
    return [_escape_formula(cell) for cell in (str(record["id"]), labels, scores)]


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate, unless it is a negative integer."""
    return f"'{cell}" if FORMULA_PREFIX.match(cell) else cell
