import csv
import gzip
import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from hgclr_dist import Classifier, UserError
from hgclr_dist.inference.prediction_writers import (
    predict_blocks,
    read_text_blocks,
    validate_output_path,
    write_predictions,
)
from hgclr_dist.sources.reader import DOCUMENTS_PER_BLOCK, DocumentReader
from hgclr_dist.storage.path import StoragePath
from tests.support import samples

TEXTS = [document["text"] for document in samples.generate_documents(8, seed=7)]
RECORD_BLOCKS = [
    [{"id": "007", "labels": [["animal", "cat"], ["stone"]], "scores": [0.9, 0.625]}],
    [{"id": "é", "labels": [], "scores": []}],
]
RECORDS = [record for records in RECORD_BLOCKS for record in records]


@pytest.fixture(scope="module")
def classifier(trained_run):
    return Classifier.load(trained_run)


def predict_file(classifier, path):
    return predict_blocks(classifier, read_text_blocks(DocumentReader(path, labeled=False)))


def write_output(record_blocks, path):
    write_predictions(record_blocks, StoragePath(str(path)))
    return path


def read_csv_rows(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_predict_blocks_preserves_ids_and_order(classifier):
    id_blocks = [["b", "a", "007"], [5, 4, 3, 2, 1]]
    text_blocks = [TEXTS[:3], TEXTS[3:]]
    actual = list(predict_blocks(classifier, zip(id_blocks, text_blocks, strict=True)))
    for records, ids, texts in zip(actual, id_blocks, text_blocks, strict=True):
        assert records == [
            {"id": document_id, "labels": prediction.labels, "scores": prediction.scores}
            for document_id, prediction in zip(ids, classifier.predict(pd.DataFrame({"text": texts})), strict=True)
        ]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_ids"),
    [
        ("input.csv", "id;text\n007;first\n +2;second\n", ["007", "+2"]),
        ("input.csv", "text\nfirst\n\nsecond\n", [1, 2]),
        ("input.jsonl", '{"text": "first"}\n\n{"text": "second"}\n', [1, 3]),
    ],
)
def test_read_text_blocks_id_defaults_to_line_or_row_number(tmp_path, file_name, content, expected_ids):
    (tmp_path / file_name).write_text(content)
    reader = DocumentReader(tmp_path / file_name, labeled=False)
    assert list(read_text_blocks(reader)) == [(expected_ids, ["first", "second"])]


def test_write_compressed_json_lines_round_trips(tmp_path):
    content = gzip.decompress(write_output(RECORD_BLOCKS, tmp_path / "output.jsonl.gz").read_bytes())
    assert list(map(json.loads, content.splitlines())) == RECORDS


def test_write_without_path_prints_json_lines(capsysbinary):
    write_predictions(RECORD_BLOCKS, None)
    assert list(map(json.loads, capsysbinary.readouterr().out.splitlines())) == RECORDS


def test_write_parquet_round_trips_with_string_ids(tmp_path):
    path = write_output([*RECORD_BLOCKS, [RECORDS[0] | {"id": 3}]], tmp_path / "output.parquet")
    assert pq.read_table(path).to_pylist() == [*RECORDS, RECORDS[0] | {"id": "3"}]


@pytest.mark.parametrize(("file_name", "delimiter"), [("output.csv", ","), ("output.tsv", "\t")])
def test_write_delimited_joins_paths_and_scores(tmp_path, file_name, delimiter):
    assert read_csv_rows(write_output(RECORD_BLOCKS, tmp_path / file_name), delimiter) == [
        ["id", "labels", "scores"],
        ["007", "animal > cat | stone", "0.9 | 0.625"],
        ["é", "", ""],
    ]


@pytest.mark.parametrize("cell", ["=1+1", "@SUM(A1)", " +2", "-3+A1", "\t1", "\N{FULLWIDTH EQUALS SIGN}1"])
def test_write_csv_escapes_formula(tmp_path, cell):
    path = write_output([[{"id": cell, "labels": [[cell]], "scores": [1.0]}]], tmp_path / "output.csv")
    assert read_csv_rows(path)[1] == [f"'{cell}", f"'{cell}", "1.0"]


@pytest.mark.parametrize("cell", ["-3", "a;=1"])
def test_write_csv_only_quotes_other_cells(tmp_path, cell):
    path = write_output([[RECORDS[1] | {"id": cell}]], tmp_path / "output.csv")
    assert path.read_text().splitlines()[1] == f'"{cell}","",""'


def test_write_invalid_row_in_later_block_leaves_no_file(classifier, tmp_path):
    input_path = tmp_path / "input.csv"
    row_count = DOCUMENTS_PER_BLOCK + 1
    input_path.write_text("id,text\n" + "1,word1\n" * row_count + "1,2,3\n")
    with pytest.raises(UserError, match=f"line {row_count + 2}"):
        write_output(predict_file(classifier, input_path), tmp_path / "output.csv")
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("existing.csv", "already exists"),
        ("output.xlsx", "End --out in"),
        ("existing.csv/output.csv", "not a writable directory"),
    ],
)
def test_validate_output_path_rejects_unusable_path(tmp_path, file_name, message):
    (tmp_path / "existing.csv").touch()
    with pytest.raises(UserError, match=message):
        validate_output_path(StoragePath(str(tmp_path / file_name)))
