"""A small corpus with awkward values, and serializers for each layout and file format."""

import csv
import io
import json
import tarfile
from typing import NamedTuple

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from hgclr_dist import Source
from hgclr_dist.data.corpus import build_corpus
from hgclr_dist.sources.reader import DocumentReader


class ParsedDocument(NamedTuple):
    id: str
    text: str
    paths: list[tuple[str, ...]]
    """The names on the path of each leaf label, sorted."""


DOCUMENTS = [
    ParsedDocument("007", "Le café est fermé, déjà", [("Food", "Drinks, hot", "Coffee")]),
    ParsedDocument("1.10", 'She said "no"; twice\nand left', [("Talk", "Other")]),
    ParsedDocument("NA", "NA", [("NA",)]),
    ParsedDocument("a4", "tea\tand cake", [("Food", "Other")]),
    ParsedDocument("a5", '"Quoted" at the start', [("Talk", "I/O", "007")]),
    ParsedDocument("a6", "1.10", [("Talk", "1.10")]),
    ParsedDocument("a7", "no label at all", []),
]
MULTI_PATH_DOCUMENTS = [
    *DOCUMENTS,
    ParsedDocument("a8", "both", [("Food", "Other"), ("Talk", "Other")]),
    ParsedDocument("a9", "all three", [("Talk", "1.10"), ("Food", "Drinks, hot", "Coffee"), ("NA",)]),
]


def parse_source(source, taxonomy_path=None, **settings):
    """Return a source's documents as preparation would store them."""
    reader = DocumentReader(source, Source(**settings))
    corpus = build_corpus(reader, reader.read_taxonomy(taxonomy_path and str(taxonomy_path)))
    taxonomy = corpus.taxonomy
    documents = []
    for row in pa.concat_tables(corpus.read_tables()).to_pylist():
        paths = [tuple(taxonomy.get_name_path(label)) for label in taxonomy.get_leaf_labels(row["labels"])]
        documents.append(ParsedDocument(row["id"], row["text"], sorted(paths)))
    return documents


def sort_paths(documents):
    return [document._replace(paths=sorted(document.paths)) for document in documents]


def build_string_rows(documents, separator=" > ", delimiter="|"):
    """Return rows whose labels are one string."""
    return [
        {"id": document.id, "text": document.text, "labels": delimiter.join(map(separator.join, document.paths))}
        for document in documents
    ]


def build_list_rows(documents):
    """Return rows whose labels are lists of names."""
    return [
        {"id": document.id, "text": document.text, "labels": list(map(list, document.paths))} for document in documents
    ]


def build_level_rows(documents, level_columns=("l1", "l2", "l3")):
    """Return rows that have one column for each level of their first path."""
    rows = []
    for document in documents:
        path = document.paths[0] if document.paths else ()
        levels = dict.fromkeys(level_columns, "") | dict(zip(level_columns, path, strict=False))
        rows.append({"id": document.id, "text": document.text} | levels)
    return rows


def serialize_delimited(rows, delimiter=",", **dialect):
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerow(rows[0].keys())
    writer.writerows(row.values() for row in rows)
    return output.getvalue()


def serialize_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def serialize_parquet(rows):
    output = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), output)
    return output.getvalue()


def serialize_workbook(**rows_by_sheet):
    """Return an xlsx file that starts with a sheet of notes, and has a title above each header."""
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "Notes for the reader"
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for cells in [["An export"], [], rows[0].keys(), *(row.values() for row in rows)]:
            sheet.append([cell or None for cell in cells])
    output = io.BytesIO()
    workbook.save(output)
    return output.getvalue()


def serialize_tar(contents_by_name, mode="w"):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode=mode) as archive:
        for name, content in contents_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(encode_content(content))
            archive.addfile(member, io.BytesIO(encode_content(content)))
    return output.getvalue()


def serialize_webdataset(rows):
    members = {}
    for index, row in enumerate(rows):
        members[f"{index}.txt"] = row["text"]
        members[f"{index}.json"] = json.dumps(row | {"text": None})
    return serialize_tar(members)


SERIALIZERS_BY_FILE_NAME = {
    "a.csv": serialize_delimited,
    "a.tsv": lambda rows: serialize_delimited(rows, "\t"),
    "a.jsonl": serialize_json_lines,
    "a.json": lambda rows: json.dumps(rows, indent=1),
    "a.parquet": serialize_parquet,
    "a.xlsx": lambda rows: serialize_workbook(data=rows),
    "a.tar": serialize_webdataset,
}


def encode_content(content):
    return content.encode() if isinstance(content, str) else content


def write_file(directory, name, content):
    """Write a string or bytes, and return the file's path."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_content(content))
    return path


def write_path_taxonomy(directory, documents):
    """Write the documents' label paths as a taxonomy file, one per line."""
    lines = (" > ".join(path) + "\n" for document in documents for path in document.paths)
    return write_file(directory, "paths.txt", "".join(lines))


def format_test_id(value):
    """Name a parameterized test after its short strings only, not after the contents of files."""
    return value if isinstance(value, str) and len(value) < 50 else ""
