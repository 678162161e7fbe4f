import multiprocessing
import os
import signal
from collections import Counter

import pyarrow as pa
import pytest
import transformers
import webdataset

from hgclr_dist import Config, UserError, prepare, train
from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.data import prepare as prepare_module
from hgclr_dist.data.tokenization import tokenize_locally
from hgclr_dist.storage.lock import LOCK_NAME
from hgclr_dist.storage.path import StoragePath
from tests.support import samples


@pytest.fixture
def prepare_rows(tmp_path, encoders):
    def write_and_prepare(rows, name="first", **model_settings):
        source = samples.write_json_lines(tmp_path / f"{name}.jsonl", rows)
        model_settings["encoder"] = encoders["bert"]
        return prepare(Config.load(data=source, out=tmp_path / name, model=model_settings))

    return write_and_prepare


def read_rows_by_id(dataset):
    return {
        row["id"]: row | {"split": split}
        for split in dataset.splits
        for table in dataset.read_tables(split)
        for row in table.to_pylist()
    }


def test_prepare_with_several_partitions_stores_tokens_and_ancestors(prepare_rows, encoders, monkeypatch):
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_SHARD", 32)
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_PARTITION", 100)
    documents = list(samples.generate_documents(300, max_path_count=2))
    dataset = Dataset.open(prepare_rows(documents, max_tokens=12).directory)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(encoders["bert"])
    rows = read_rows_by_id(dataset)
    assert len(rows) == 300 == sum(map(dataset.count_documents, dataset.splits))
    assert {shard.document_count for shard in dataset.splits["train"][:-1]} == {32}
    for document in documents:
        row = rows[document["id"]]
        assert row["tokens"] == hf_tokenizer(document["text"], truncation=True, max_length=12).input_ids
        label_ids = {dataset.taxonomy.labels[label].id for label in row["labels"]}
        assert label_ids == {*document["labels"], *(label.split(" > ")[0] for label in document["labels"])}
    assert dataset.path_ends is None


def test_prepare_with_single_paths_records_path_ends(dataset):
    assert {tuple(dataset.taxonomy.get_name_path(label)) for label in dataset.path_ends} == set(samples.PATHS)


def test_fingerprints_match_release_0_3(prepare_rows, monkeypatch):
    """Runs store these hashes, so a change to the splits, the shuffle or a checksum would prevent resuming."""
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_PARTITION", 100)
    dataset = prepare_rows(samples.generate_documents(300))
    first_ids = [next(dataset.read_tables(split))["id"][0].as_py() for split in dataset.splits]
    assert (dataset.source_fingerprint, dataset.label_fingerprint) == ("85f4de2fb90d1a77", "b186637f4d69a8f2")
    assert first_ids == ["0-47", "0-92", "0-118"]


def test_shard_is_readable_by_webdataset(dataset):
    blocks = webdataset.WebDataset(str(dataset.directory / "dev-000000.tar"), shardshuffle=False)
    assert sum(len(pa.ipc.open_stream(block["arrow"]).read_all()) for block in blocks) == 41


def test_splits_with_added_and_reordered_documents_are_stable(prepare_rows):
    documents = list(samples.generate_documents(600))
    copies = [document | {"id": f"copy {document['id']}"} for document in documents[:100]]
    old_rows = read_rows_by_id(prepare_rows(documents[:400]))
    new_rows = read_rows_by_id(prepare_rows(documents[::-1] + copies, "second"))
    assert all(row["split"] == new_rows[row["id"]]["split"] for row in old_rows.values())
    assert all(new_rows[copy["id"]]["split"] == new_rows[copy["id"].removeprefix("copy ")]["split"] for copy in copies)
    split_sizes = Counter(row["split"] for row in old_rows.values())
    assert 20 < split_sizes["dev"] < 60
    assert 20 < split_sizes["test"] < 60


@pytest.mark.parametrize(("provided_split", "has_holdout"), [("dev", False), ("test", True)])
def test_splits_with_provided_split_do_not_add_to_it(prepare_rows, provided_split, has_holdout):
    documents = list(samples.generate_documents(200))
    dataset = prepare_rows([documents[0] | {"split": provided_split}, *documents[1:]])
    assert dataset.count_documents(provided_split) == 1
    assert (dataset.count_documents("train") < 199) == has_holdout


def test_splits_keep_only_document_of_label_in_train(prepare_rows):
    dataset = prepare_rows([{"text": f"word1 {index}", "labels": [f"rare > {index}"]} for index in range(50)])
    assert dataset.count_documents("train") == 50


@pytest.mark.parametrize("separator", ["/", "##", "--", "::", ">"])
def test_prepare_with_any_common_separator_gives_same_dataset(prepare_rows, separator):
    documents = list(samples.generate_documents(40))
    rewritten = [row | {"labels": [label.replace(" > ", separator) for label in row["labels"]]} for row in documents]
    assert prepare_rows(rewritten, "second").fingerprint == prepare_rows(documents).fingerprint


def test_prepare_with_source_sorted_by_label_shuffles_shards(prepare_rows, monkeypatch):
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_SHARD", 50)
    monkeypatch.setattr(prepare_module, "DOCUMENTS_PER_PARTITION", 100)
    dataset = prepare_rows(
        {"text": f"word{index // 300}", "split": "train" if index else "dev", "labels": [f"top{index // 300}"]}
        for index in range(900)
    )
    assert all(len(set(map(tuple, table["labels"].to_pylist()))) == 3 for table in dataset.read_tables("train"))


def test_summary_describes_source_and_statistics(tmp_path, encoders):
    lines = ["Body,Topic,split", "word1,A/B,train", "word1,A/B,test", "word2,A/C,dev"]
    lines += [f"word3 word{index} word5,A/D,train" for index in range(5)]
    source = tmp_path / "documents.csv"
    source.write_text("\n".join(lines))
    config = Config.load(data=source, out=tmp_path / "dataset", model={"encoder": encoders["bert"], "max_tokens": 5})
    assert prepare(config).summary().splitlines() == [
        "Read as: cells delimited by ',' in utf-8; text from 'Body'; labels from 'Topic'; split from 'split'; "
        "paths joined by '/'",
        "Documents: 6 train, 1 dev, 1 test; 1 texts occur in more than one split",
        "Labels by level: 1, 3; 1 have under 5 training documents, such as 'A > B'; 1 have none, such as 'A > C'",
        "Tokens: median 5, and 95% have at most 5; 62.5% of the documents reach 5 and are truncated there",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "word1", "labels": ["A"], "split": "test"}], "has test documents, but no `train` split"),
        ([{"text": "word1", "labels": []}], "No document has a label"),
        ([{"text": "word1", "labels": []}, {"text": "word2", "labels": ["A"], "split": "dev"}], "No training document"),
    ],
)
def test_prepare_without_training_labels_writes_nothing(prepare_rows, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepare_rows(rows)
    assert not (tmp_path / "first").exists()


def test_prepare_after_kill_replaces_unfinished_dataset(source, encoders, dataset, tmp_path):
    def prepare_until_killed(config):
        Dataset.publish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        prepare_module.DOCUMENTS_PER_SHARD = 20
        prepare(config)

    config = Config.load(data=source, out=tmp_path / "dataset", model={"encoder": encoders["bert"]})
    process = multiprocessing.get_context("fork").Process(target=prepare_until_killed, args=(config,))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(UserError, match="unfinished dataset"):
        train(config.with_overrides(data=config.out, out=tmp_path / "run"))
    assert prepare(config).fingerprint == dataset.fingerprint
    assert len(list((tmp_path / "dataset").iterdir())) == 4


def test_prepare_after_losing_lock_publishes_nothing(source, encoders, tmp_path):
    def lose_lock_and_tokenize(tokenizer, tables):
        (tmp_path / LOCK_NAME).write_text('{"token": "other"}')
        return tokenize_locally(tokenizer, tables)

    directory = StoragePath(str(tmp_path))
    config = Config.load(model={"encoder": encoders["bert"]})
    with pytest.raises(UserError, match="Another run is writing"):
        prepare_module.create_dataset(config, source, directory, lose_lock_and_tokenize)
    assert not is_dataset(directory)


def test_prepare_into_existing_dataset_is_rejected(prepare_rows):
    dataset = prepare_rows(samples.generate_documents(20))
    with pytest.raises(UserError, match=r"never overwritten.*--append"):
        prepare_rows(samples.generate_documents(30))
    assert Dataset.open(dataset.directory).model_dump() == dataset.model_dump()
