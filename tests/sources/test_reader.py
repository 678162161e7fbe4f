import json

import pytest

from hgclr_dist import Config, Source, UserError
from hgclr_dist.sources.reader import DocumentReader
from tests.support.layouts import (
    DOCUMENTS,
    build_string_rows,
    parse_source,
    serialize_delimited,
    write_file,
    write_path_taxonomy,
)

STORED_CONFIG = Source(dev_share=0.3, test_share=0.2, trim=False, separator="##", delimiter=";")


@pytest.mark.parametrize("settings", [{"dev_share": 0.1}, {"test_share": 0.1}, {"trim": True}, {"separator": ""}])
def test_explicit_setting_overrides_stored_one_even_at_its_default(settings):
    config = Config.load(source=settings).with_overrides(out="run").source
    assert DocumentReader([], config, STORED_CONFIG).config.model_dump() == STORED_CONFIG.model_dump() | settings


@pytest.mark.parametrize("config", [None, Source(), Source(separator=None, delimiter=None)])
def test_unset_setting_inherits_stored_value(config):
    assert DocumentReader([], config, STORED_CONFIG).config.model_dump() == STORED_CONFIG.model_dump()


def test_row_number_counts_invalid_rows_but_not_empty_ones(tmp_path):
    """A document without an id is shuffled by its row number, so the numbering determines the dataset."""
    lines = ['{"text": "a", "label": "A"}', "", '{"text": null}', "invalid", '{"text": "b", "label": "A"}']
    path = write_file(tmp_path, "a.jsonl", "\n".join(lines))
    documents = DocumentReader(path, Source(skip_to=tmp_path / "skipped.jsonl")).read_documents()
    assert [(document.row_number, document.line_number) for document in documents] == [(1, 1), (3, 5)]


def test_skip_file_records_every_invalid_row(tmp_path):
    invalid_lines = ['b1,"open,A\n', "b2,one, two,NA\n", "b3,fine,Unheard of\n"]
    content = serialize_delimited(build_string_rows(DOCUMENTS)).replace("a4,", "".join(invalid_lines) + "a4,")
    path = write_file(tmp_path, "a.csv", content)
    skip_path = tmp_path / "skipped.jsonl"
    assert parse_source(path, write_path_taxonomy(tmp_path, DOCUMENTS), skip_to=skip_path) == DOCUMENTS

    records = [json.loads(line) for line in skip_path.read_text().splitlines()]
    assert [record["place"] for record in records] == ["line 6", "line 7", "line 8"]
    assert [record["row"] for record in records] == invalid_lines
    assert "'Unheard of' is not in the taxonomy" in records[2]["cause"]


def test_skip_file_that_is_another_file_is_not_overwritten(tmp_path):
    path = write_file(tmp_path, "a.csv", "text,label\nx,A\n")
    with pytest.raises(UserError, match="never overwritten"):
        DocumentReader(path, Source(skip_to=path))


@pytest.mark.parametrize(
    ("build_label", "message"),
    [(lambda index: f"A > {index}", "over 32,768 labels"), (lambda index: " > ".join("a" * 500), "limit is 64")],
    ids=["labels", "levels"],
)
def test_source_over_taxonomy_limit_is_rejected_before_its_end(build_label, message):
    rows = ({"text": "x", "label": build_label(index)} for index in range(100_000))
    with pytest.raises(UserError, match=message):
        parse_source(rows)
    assert next(rows)
