from pathlib import Path

import pytest

from hgclr_dist import Config, UserError, prepare, train
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.data import prepare as prepare_module
from hgclr_dist.data.append import append_documents
from hgclr_dist.data.hashing import compute_stable_hash
from hgclr_dist.data.tokenization import tokenize_locally
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.storage.lock import LOCK_NAME
from hgclr_dist.taxonomy.lookup import LabelLookup
from tests.support import samples

OLD_ROWS = list(samples.generate_documents(600))
NEW_ROWS = list(samples.generate_documents(20, seed=1))
NEW_BRANCH_ROWS = [row | {"labels": ["algae > kelp"]} for row in samples.generate_documents(12, seed=2)]


@pytest.fixture
def dataset_config(tmp_path, encoders, monkeypatch):
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_SHARD", 32)
    return Config.load(out=tmp_path / "dataset", model={"encoder": encoders["bert"]})


def read_rows_by_id(dataset):
    """Return each document's split, tokens and label ids."""
    rows = {}
    for split in dataset.splits:
        for table in dataset.read_tables(split):
            for row in table.to_pylist():
                assert row["id"] not in rows
                label_ids = sorted(dataset.taxonomy.labels[label].id for label in row["labels"])
                rows[row["id"]] = {"split": split, "tokens": row["tokens"], "labels": label_ids}
    return rows


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def get_counts_by_label_id(dataset):
    return {label.id: count for label, count in zip(dataset.taxonomy.labels, dataset.label_counts, strict=True)}


def test_append_equals_full_preparation_and_tokenizes_only_new_documents(dataset_config, tmp_path, monkeypatch):
    expected = prepare(dataset_config.with_overrides(out=tmp_path / "full"), OLD_ROWS + NEW_ROWS + NEW_BRANCH_ROWS)
    old_dataset = prepare(dataset_config, OLD_ROWS)
    old_files = read_files(dataset_config.out)
    tokenized_texts = []
    original_encode = Tokenizer.encode

    def record_and_encode(tokenizer, texts):
        tokenized_texts.extend(texts)
        return original_encode(tokenizer, texts)

    monkeypatch.setattr(Tokenizer, "encode", record_and_encode)
    prepare(dataset_config, NEW_ROWS + NEW_BRANCH_ROWS, append=True)
    actual = Dataset.open(old_dataset.directory)
    assert len(tokenized_texts) == 32
    assert read_rows_by_id(actual) == read_rows_by_id(expected)
    assert get_counts_by_label_id(actual) == get_counts_by_label_id(expected)
    assert actual.length_quantiles == expected.length_quantiles
    assert actual.source_fingerprint.split()[-1] == expected.source_fingerprint
    assert len(set(old_dataset.splits["train"]) & set(actual.splits["train"])) > 5
    assert all(file.read_bytes() == content for file, content in old_files.items() if file.suffix == ".tar")


def test_append_with_new_branch_shuffles_it_among_old_documents(dataset_config):
    prepare(dataset_config, OLD_ROWS)
    dataset = prepare(dataset_config, NEW_BRANCH_ROWS, append=True)
    new_label = LabelLookup(dataset.taxonomy).resolve_label("kelp")
    shard_label_sets = [table["labels"].to_pylist() for table in dataset.read_tables("train")]
    assert max(sum(new_label in labels for labels in label_sets) for label_sets in shard_label_sets) < 8


@pytest.mark.parametrize("columns", [("id", "text", "labels"), ("text", "labels")])
def test_append_repeated_changes_nothing(dataset_config, columns):
    old_rows = [{column: row[column] for column in columns} for row in OLD_ROWS]
    new_rows = [{column: row[column] for column in columns} for row in NEW_ROWS]
    prepare(dataset_config, old_rows)
    assert len(read_rows_by_id(prepare(dataset_config, new_rows, append=True))) == 620
    files = read_files(dataset_config.out)
    assert "Appended: nothing" in prepare(dataset_config, new_rows + old_rows[:50], append=True).summary()
    assert read_files(dataset_config.out) == files


def test_append_with_repeated_ids_replaces_documents_and_keeps_splits(dataset_config):
    test_rows = [row | {"split": "test"} for row in OLD_ROWS[:40]]
    old_rows = read_rows_by_id(prepare(dataset_config, test_rows + OLD_ROWS[40:]))
    edits = [row | {"text": f"word1 {row['text']}", "labels": ["stone"]} for row in OLD_ROWS[:100]]
    copies = [row | {"id": f"copy {row['id']}"} for row in OLD_ROWS[:100]]
    dataset = prepare(dataset_config, edits + copies, append=True)
    new_rows = read_rows_by_id(dataset)
    assert len(new_rows) == 700
    assert "Appended: 200 documents, which replace 100, and 0 labels" in dataset.notes
    assert all(row["split"] == old_rows[row_id.removeprefix("copy ")]["split"] for row_id, row in new_rows.items())
    assert all(new_rows[row["id"]]["labels"] == ["stone"] for row in edits)


@pytest.mark.parametrize(("label", "expected_split"), [("stone", "dev"), ("algae > kelp", "train")])
def test_append_holds_out_only_document_of_label_only_if_label_is_trained(dataset_config, label, expected_split):
    texts = (row["text"] for row in samples.generate_documents(100, seed=3))
    dev_text = next(text for text in texts if compute_stable_hash(text) < 0.1 * 2**64)
    prepare(dataset_config, OLD_ROWS)
    dataset = prepare(dataset_config, [{"id": "new", "text": dev_text, "labels": [label]}], append=True)
    assert read_rows_by_id(dataset)["new"]["split"] == expected_split


def test_append_with_new_taxonomy_remaps_old_labels(dataset_config, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_SHARD", 1)  # Full shards are rewritten only for their labels.
    (tmp_path / "old.csv").write_text("id,parent,name\n1,,A\n2,,B\n3,1,C\n4,1,D\n")
    (tmp_path / "new.csv").write_text("id,parent,name\n1,,A\n2,,Bee\n3,2,C\n5,2,E\n")
    old_rows = [
        {"id": 3, "text": "word3", "label": 3, "split": "dev"},
        {"id": 4, "text": "word4", "label": 4, "split": "train"},
    ]
    new_rows = [{"id": 5, "text": "word5", "label": 5}]
    prepare(dataset_config.with_overrides(taxonomy=tmp_path / "old.csv"), old_rows)
    with pytest.raises(UserError, match="'5' is not in the taxonomy"):
        prepare(dataset_config, new_rows, append=True)
    dataset = prepare(dataset_config.with_overrides(taxonomy=tmp_path / "new.csv"), new_rows, append=True)
    label_ids = {row_id: row["labels"] for row_id, row in read_rows_by_id(dataset).items()}
    assert label_ids == {"3": ["2", "3"], "4": ["1", "4"], "5": ["2", "5"]}


def test_append_after_losing_lock_keeps_old_manifest(dataset_config):
    def lose_lock_and_tokenize(tokenizer, tables):
        Path(dataset_config.out, LOCK_NAME).write_text('{"token": "other"}')
        return tokenize_locally(tokenizer, tables)

    old_dataset = prepare(dataset_config, OLD_ROWS)
    with pytest.raises(UserError, match="Another run is writing"):
        append_documents(dataset_config, NEW_ROWS, old_dataset.directory, lose_lock_and_tokenize)
    assert Dataset.open(old_dataset.directory).fingerprint == old_dataset.fingerprint


def test_append_without_dataset_or_with_other_max_tokens_is_rejected(dataset_config):
    with pytest.raises(UserError, match="no dataset at"):
        prepare(dataset_config, NEW_ROWS, append=True)
    prepare(dataset_config, NEW_ROWS)
    with pytest.raises(UserError, match="keeps 80 tokens"):
        prepare(dataset_config.with_overrides(model={"max_tokens": 12}), OLD_ROWS, append=True)


def test_resume_after_append_uses_original_dataset(dataset_config, config, tmp_path, capfd):
    prepare(dataset_config, OLD_ROWS)
    config = config.with_overrides(data=dataset_config.out, train={"decay": False, "max_steps": 8})
    train(config.with_overrides(out=tmp_path / "reference"))
    train(config.with_overrides(train={"max_steps": 4}))
    prepare(dataset_config, NEW_BRANCH_ROWS + [row | {"labels": []} for row in OLD_ROWS[:99]], append=True)
    train(config)
    assert "has grown since this run" in capfd.readouterr().err
    expected_losses = [record["loss"] for record in samples.read_records(tmp_path / "reference")]
    assert [record["loss"] for record in samples.read_records(tmp_path / "run")] == expected_losses
