import pytest

from hgclr_dist import Source, UserError
from hgclr_dist.sources.reader import DocumentReader
from tests.support.layouts import format_test_id, parse_source, write_file

TITLED_CSV = "Body,Title,notes,topic,kind\nb,t,n,A,B\nb2,,n2,A,B\n"
UNKNOWN_SPLIT_CSV = "text,label,split\nx,A,train\ny,A,holdout\n"


def read_splits(source, **reader_options):
    return [document.split for document in DocumentReader(source, **reader_options).read_documents()]


def test_text_by_default_joins_title_and_body(tmp_path):
    documents = parse_source(write_file(tmp_path, "a.csv", TITLED_CSV))
    assert [(document.text, document.paths) for document in documents] == [("t\nb", [("A",)]), ("b2", [("A",)])]


def test_configured_columns_replace_known_ones(tmp_path):
    path = write_file(tmp_path, "a.csv", TITLED_CSV)
    document = parse_source(path, text=["notes", "body"], labels=["topic", "kind"])[0]
    assert document.text == "n\nb"
    assert document.paths == [("A", "B")]


def test_headerless_columns_are_selected_by_number(tmp_path):
    path = write_file(tmp_path, "a.txt", "some words\tA##B\nmore\tA##C\n")
    document = parse_source(path, text=["1"], labels=["2"])[0]
    assert document.text == "some words"
    assert document.paths == [("A", "B")]


@pytest.mark.parametrize(
    ("settings", "stored_columns", "expected_text"),
    [({}, ["notes"], "n"), ({}, ["notes", "absent"], "t\nb"), ({"text": ["kind"]}, ["notes"], "B")],
)
def test_stored_columns_apply_if_present_and_not_overridden(tmp_path, settings, stored_columns, expected_text):
    path = write_file(tmp_path, "a.csv", TITLED_CSV)
    reader = DocumentReader(path, Source(**settings), Source(text=stored_columns))
    assert next(reader.read_documents()).text == expected_text


def test_configured_column_that_is_absent_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"--source\.text names a column that does not exist"):
        parse_source(write_file(tmp_path, "a.csv", TITLED_CSV), text=["body", "absent"])


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.jsonl", '{"words": "x", "labels": []}', "line 1: .* columns are: 'words', 'labels'. .* --source.text"),
        ("a.jsonl", '{"text": null, "labels": []}', "must be a string"),
        ("a.jsonl", '{"text": "x", "labels": [{"a": 1}]}', "A label must be"),
        ("a.csv", "My data\ntext;sort\nx;A\n", "columns are: 'text', 'sort'. .* --source.labels"),
        ("a.csv", "text,l1,l2,l3\nx,A,,C\n", "line 2: The label 'C' has an empty level above it"),
        ("a.csv", "text,Text,label\nx,y,A\n", "Two columns are named 'text'"),
        ("a.csv", "text,label,l1,l2\nx,7,A,B\n", "could be in 'label', or in one column per level starting at 'l1'"),
    ],
    ids=format_test_id,
)
def test_invalid_or_ambiguous_column_reports_cause(tmp_path, file_name, content, message):
    with pytest.raises(UserError, match=message):
        parse_source(write_file(tmp_path, file_name, content))


def test_split_column_with_unknown_value_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"line 3: The column 'split' .* got 'holdout'.* --source\.split ''"):
        read_splits(write_file(tmp_path, "a.csv", UNKNOWN_SPLIT_CSV))


def test_split_column_with_empty_cell_assigns_no_split():
    rows = [{"text": "x", "label": "A", "split": value} for value in (None, "", " ", float("nan"), " Validation")]
    assert read_splits(rows) == [None, None, None, None, "dev"]


def test_split_column_is_not_validated_when_unused(tmp_path):
    path = write_file(tmp_path, "a.csv", UNKNOWN_SPLIT_CSV)
    assert read_splits(path, config=Source(split="")) == [None, None]
    assert read_splits(path, labeled=False) == [None, None]
    write_file(tmp_path, "directory/test.csv", UNKNOWN_SPLIT_CSV)
    assert read_splits(tmp_path / "directory") == ["test", "test"]
