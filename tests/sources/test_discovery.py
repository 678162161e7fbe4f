import pytest

from hgclr_dist import UserError
from hgclr_dist.sources.reader import DocumentReader
from hgclr_dist.storage.path import StoragePath
from tests.support.layouts import (
    DOCUMENTS,
    SERIALIZERS_BY_FILE_NAME,
    build_string_rows,
    encode_content,
    parse_source,
    serialize_delimited,
    serialize_json_lines,
    serialize_parquet,
    serialize_workbook,
    write_file,
)


@pytest.mark.parametrize("source_name", ["files", "files/WOS_*.json", "directories", "a.xlsx", "a.csv"])
def test_split_is_detected_from_file_directory_sheet_or_column(tmp_path, source_name):
    rows_by_name = {name: [{"text": name, "label": "A"}] for name in ("test", "train", "val")}
    for name, rows in rows_by_name.items():
        write_file(tmp_path, f"files/WOS_{name.title()}.json", serialize_json_lines(rows))
        write_file(tmp_path, f"directories/{name}/part-0.parquet", serialize_parquet(rows))
    for ignored_name in ("files/wos_total.json", "files/train.csv", "files/notes.txt", "directories/train/_SUCCESS"):
        write_file(tmp_path, ignored_name, "other")
    write_file(tmp_path, "a.xlsx", serialize_workbook(**rows_by_name))
    split_rows = [row | {"Split": name.upper()} for name, [row] in rows_by_name.items()]
    write_file(tmp_path, "a.csv", serialize_delimited(split_rows))

    documents = DocumentReader(tmp_path / source_name).read_documents()
    assert [(document.text, document.split) for document in documents] == [
        ("test", "test"),
        ("train", "train"),
        ("val", "dev"),
    ]


@pytest.mark.parametrize("file_name", SERIALIZERS_BY_FILE_NAME)
def test_glob_in_object_store_reads_all_matches(file_name):
    directory = StoragePath(f"memory://glob-{file_name}")
    for index, documents in enumerate([DOCUMENTS[:3], DOCUMENTS[3:]]):
        content = SERIALIZERS_BY_FILE_NAME[file_name](build_string_rows(documents))
        (directory / f"{index}/{file_name}").write_atomically(encode_content(content))
    assert parse_source(f"{directory.url}/*/a.*") == DOCUMENTS


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["a.csv", "a.parquet"], "contains CSV and Parquet files"),
        (["train_test.csv"], "could belong to the split test or train"),
        (["taxonomy.csv", "~$a.xlsx"], "contains no file of documents"),
    ],
)
def test_directory_without_clear_document_files_is_rejected(tmp_path, file_names, message):
    for file_name in file_names:
        write_file(tmp_path, file_name, "")
    with pytest.raises(UserError, match=message):
        DocumentReader(tmp_path)


def test_directory_with_two_taxonomies_requires_explicit_choice(tmp_path):
    write_file(tmp_path, "a.csv", "text,label\nx,A\n")
    tsv_path = write_file(tmp_path, "taxonomy.tsv", "Root\tA\tB\n")
    reader = DocumentReader(tmp_path)
    assert len(reader.read_taxonomy(None)) == 2
    write_file(tmp_path, "wos.taxnomy", "Root\tA\n")
    with pytest.raises(UserError, match=r"taxonomy\.tsv and wos\.taxnomy.*--taxonomy"):
        reader.read_taxonomy(None)
    assert len(reader.read_taxonomy(str(tsv_path))) == 2
