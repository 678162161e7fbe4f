import bz2
import csv
import gzip
import json
import lzma
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import hgclr_dist
from hgclr_dist import Config, UserError
from hgclr_dist.sources import file_io
from tests.support import samples
from tests.support.layouts import (
    DOCUMENTS,
    MULTI_PATH_DOCUMENTS,
    SERIALIZERS_BY_FILE_NAME,
    build_level_rows,
    build_list_rows,
    build_string_rows,
    format_test_id,
    parse_source,
    serialize_delimited,
    serialize_json_lines,
    serialize_parquet,
    serialize_webdataset,
    sort_paths,
    write_file,
)

STRING_ROWS = build_string_rows(DOCUMENTS)
LIST_ROWS = build_list_rows(DOCUMENTS)
CSV = serialize_delimited(STRING_ROWS)
TSV = serialize_delimited(STRING_ROWS, "\t")
LEVEL_CSV = serialize_delimited(build_level_rows(DOCUMENTS, ("Level 1", "Level 2", "Level 3")))
JSON_LINES = serialize_json_lines(LIST_ROWS)
HIAGM_JSON_LINES = JSON_LINES.replace('"text"', '"doc_token"').replace('"labels"', '"doc_label"')


@pytest.mark.parametrize("file_name", SERIALIZERS_BY_FILE_NAME)
def test_format_with_any_label_syntax_yields_same_documents(tmp_path, file_name):
    def parse_rows(rows):
        return parse_source(write_file(tmp_path, file_name, SERIALIZERS_BY_FILE_NAME[file_name](rows)))

    for separator, delimiter in [(" > ", "; "), ("##", ","), ("::", "|"), (" / ", ", ")]:
        rows = build_string_rows(MULTI_PATH_DOCUMENTS, separator, delimiter)
        assert parse_rows(rows) == sort_paths(MULTI_PATH_DOCUMENTS), (separator, delimiter)
    printed_list_rows = [row | {"labels": str(row["labels"])} for row in build_list_rows(MULTI_PATH_DOCUMENTS)]
    assert parse_rows(printed_list_rows) == sort_paths(MULTI_PATH_DOCUMENTS)
    assert parse_rows(build_level_rows(DOCUMENTS)) == DOCUMENTS
    assert parse_rows(build_level_rows(DOCUMENTS, ("Cat1", "Cat2", "Cat3"))) == DOCUMENTS
    assert parse_rows(build_string_rows(DOCUMENTS, separator="|")) == DOCUMENTS


@pytest.mark.parametrize("has_ids", [True, False])
def test_prepare_from_any_format_yields_same_fingerprint(tmp_path, encoders, has_ids):
    rows = [row | {"labels": "; ".join(row["labels"])} for row in samples.generate_documents(60, max_path_count=2)]
    serializers = dict(SERIALIZERS_BY_FILE_NAME)
    if not has_ids:
        rows = [{"text": row["text"], "labels": row["labels"]} for row in rows]
        del serializers["a.tar"]  # A WebDataset sample always has its key as its id.
    sources = [write_file(tmp_path, name, serialize(rows)) for name, serialize in serializers.items()]
    sources += [rows, pd.DataFrame(rows), pa.Table.from_pylist(rows)]
    config = Config.load(model={"encoder": encoders["bert"]})
    fingerprints = {
        hgclr_dist.prepare(config.with_overrides(out=tmp_path / str(index)), source).fingerprint
        for index, source in enumerate(sources)
    }
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        *(("a.csv", CSV.encode(encoding)) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(("a.csv", CSV.replace("\n", terminator)) for terminator in ("\r\n", "\r")),
        *(("a.csv", serialize_delimited(STRING_ROWS, delimiter)) for delimiter in ";\t|"),
        ("a.txt", TSV.encode("utf-16")),
        ("export", serialize_delimited(STRING_ROWS, quoting=csv.QUOTE_ALL)),
        ("a.csv", CSV.replace("at all,", "at all  ,")),
        ("a.csv", "sep=;\n" + serialize_delimited(STRING_ROWS, ";")),
        ("a.csv", "Reviews, by text\n,,\n\n" + CSV + ",,\n\n"),
        ("a.csv", CSV.replace("id,text,labels", " ID , Text ,LABELS,,")),
        ("a.csv", CSV.replace("\na7", "\n\nid,text,labels\na7").replace(",Talk > Other", ", talk >  Other ")),
        ("a.csv", LEVEL_CSV.replace("Other,\n", "Other\n")),
        ("a.tsv", TSV.replace('"""Quoted"" at the start"', '"Quoted" at the start')),
        ("A.CSV.GZ", gzip.compress(CSV.encode())),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.jsonl.xz", lzma.compress(JSON_LINES.encode())),
        ("a.jsonl.zst", pa.compress(JSON_LINES.encode(), "zstd", asbytes=True)),
        ("a.parquet.gz", gzip.compress(serialize_parquet(LIST_ROWS))),
        ("a.jsonl", ("\n" + JSON_LINES.replace("\n", "\r\n \n")).encode("utf-8-sig")),
        ("a.jsonl", JSON_LINES.replace('"text"', '"Text "').replace("[]}", "null}").encode("utf-16")),
        ("a.json", HIAGM_JSON_LINES.replace('"1.10"]', "1.10]")),
        ("a.json", json.dumps(LIST_ROWS).replace('"1.10"]', "1.10]")),
        ("a.json", "".join(json.dumps(row, indent=2) for row in LIST_ROWS)),
    ],
    ids=format_test_id,
)
def test_file_with_export_quirk_yields_same_documents(tmp_path, file_name, content):
    assert parse_source(write_file(tmp_path, file_name, content)) == DOCUMENTS


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.jsonl", JSON_LINES + '{"text": "trunc', "line 8: .* not a complete JSON object"),
        ("a.json", '[{"text": "x", "labels": []}, {"te', r"Cannot read .*a\.json"),
        ("a.csv", CSV + "a8,one, two,A\n", "line 10: The row has 4 cells, and the header has 3"),
        ("a.csv", CSV + "a8,trunc", "line 10: The row has 2 cells"),
        ("a.csv", CSV + 'a8,"open,A\na9,next,A\n', "line 10: A quoted cell"),
        ("a.csv", "", "contains no documents"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], r"Cannot read .*a\.csv\.gz"),
        ("a.xlsx", CSV, r"Cannot read .*a\.xlsx"),
        ("a.parquet", serialize_parquet(LIST_ROWS)[:-9], r"Cannot read .*a\.parquet"),
        ("a.tar", serialize_webdataset(LIST_ROWS)[:4096], "truncated"),
        ("a.pkl", "never opened", "unsupported format"),
    ],
    ids=format_test_id,
)
def test_malformed_file_reports_cause(tmp_path, file_name, content, message):
    with pytest.raises(UserError, match=message):
        parse_source(write_file(tmp_path, file_name, content))


def test_encoding_after_long_ascii_prefix_is_detected(tmp_path):
    content = "text,label\n" + "plain words,A\n" * 20_000 + "Größe ändern,A\n"
    assert parse_source(write_file(tmp_path, "a.csv", content.encode("cp1252")))[-1].text == "Größe ändern"


def test_utf8_file_with_one_invalid_byte_reports_its_line(tmp_path):
    content = ("text,label\n" + "déjà vu,A\n" * 50).encode() + b"d\xe9j,A\n"
    with pytest.raises(UserError, match=r"line 52: .*encoding"):
        parse_source(write_file(tmp_path, "a.csv", content))


def test_excel_number_format_is_applied_to_codes(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["text", "l1", "l2", "l3"])
    sheet.append([2024, 7, 1.1, 12])
    sheet["B2"].number_format = "000"
    sheet["C2"].number_format = "0.00"
    workbook.save(tmp_path / "a.xlsx")
    [document] = parse_source(tmp_path / "a.xlsx")
    assert document.text == "2024"
    assert document.paths == [("007", "1.10", "12")]


def test_excel_hidden_sheet_is_ignored(tmp_path):
    workbook = openpyxl.Workbook()
    hidden_sheet = workbook.create_sheet("Backup")
    hidden_sheet.sheet_state = "hidden"
    for sheet, text in [(workbook.active, "visible"), (hidden_sheet, "hidden")]:
        sheet.append(["text", "label"])
        sheet.append([text, "A"])
    workbook.save(tmp_path / "a.xlsx")
    assert [document.text for document in parse_source(tmp_path / "a.xlsx")] == ["visible"]


def test_zip_is_read_only_if_it_has_one_member(tmp_path):
    path = tmp_path / "a.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", CSV)
    assert parse_source(path) == DOCUMENTS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CSV)
    with pytest.raises(UserError, match="contains several files"):
        parse_source(path)


@pytest.mark.parametrize("file_name", ["a.csv", "a.jsonl", "a.json", "a.parquet", "a.tar"])
def test_document_over_length_limit_is_rejected(tmp_path, file_name):
    rows = [{"text": "a" * (file_io.MAX_DOCUMENT_CHARACTERS + 1), "label": "A"}]
    with pytest.raises(UserError, match="limit for a document is 10,000,000"):
        parse_source(write_file(tmp_path, file_name, SERIALIZERS_BY_FILE_NAME[file_name](rows)))


def test_line_over_length_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(file_io, "MAX_ROW_LENGTH", 100_000)
    with pytest.raises(UserError, match="line 2: The line is too long"):
        parse_source(write_file(tmp_path, "a.csv.gz", gzip.compress(b"text,label\n" + b"a" * 10**6)))
