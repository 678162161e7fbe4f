import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from hgclr_dist import Classifier, Source, UserError, cli, compare, evaluate, train
from hgclr_dist.taxonomy.graph import Taxonomy
from tests.support import samples

DOCUMENTS = list(samples.generate_documents(80, seed=3))


@pytest.fixture(scope="module")
def degraded_model_directory(trained_run, tmp_path_factory):
    """A copy of the trained model that never predicts `animal > cat`."""
    directory = shutil.copytree(trained_run / "model", tmp_path_factory.mktemp("degraded") / "model")
    label_indices = json.loads((directory / "config.json").read_text())["label2id"]
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    weights["classifier.bias"][label_indices["animal > cat"]] = -100
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


@pytest.fixture(scope="module")
def accurate(trained_run):
    return Classifier.load(trained_run)


@pytest.fixture(scope="module")
def degraded(degraded_model_directory):
    return Classifier.load(degraded_model_directory)


def compute_changed_fraction(old, new, documents):
    texts = [document["text"] for document in documents]
    pairs = zip(old.predict(texts), new.predict(texts), strict=True)
    return np.mean([old_prediction.labels != new_prediction.labels for old_prediction, new_prediction in pairs])


def test_compare_identical_models_passes_without_differences(accurate, source):
    result = compare(accurate, accurate, source)
    assert (result["passed"], result["changed"], result["worse"]) == (True, 0, [])
    assert (result["split"], result["documents"]) == ("test", 50)
    assert result["micro_f1"]["interval"] == result["macro_f1"]["interval"] == [0, 0]


def test_compare_worse_model_fails_and_lists_regressions(accurate, degraded):
    result = compare(accurate, degraded, DOCUMENTS)
    assert not result["passed"]
    assert result["changed"] == compute_changed_fraction(accurate, degraded, DOCUMENTS) > 0
    for name, classifier in (("old", accurate), ("new", degraded)):
        scores = evaluate(classifier, DOCUMENTS)
        assert result[name].items() <= scores.items()
        assert result["macro_f1"][name] == pytest.approx(scores["macro_f1"])
    cat_count = sum(document["labels"] == ["animal > cat"] for document in DOCUMENTS)
    assert result["worse"][0] == {"label": ["animal", "cat"], "old": 1, "new": 0, "gold": cat_count}
    assert len(result["worse"]) > 1
    assert all(row["new"] < row["old"] for row in result["worse"])


def test_compare_better_model_passes(accurate, degraded, dataset):
    result = compare(degraded, accurate, dataset.directory.url)
    assert (result["passed"], result["worse"]) == (True, [])


def test_compare_max_drop_applies_to_lowest_interval_bound(accurate, degraded):
    result = compare(accurate, degraded, DOCUMENTS)
    largest_drop = -min(result[name]["interval"][0] for name in ("micro_f1", "macro_f1"))
    assert compare(accurate, degraded, DOCUMENTS, max_drop=largest_drop + 1e-6)["passed"]
    assert not compare(accurate, degraded, DOCUMENTS, max_drop=largest_drop - 1e-6)["passed"]


def test_compare_insignificant_drop_fails_only_with_max_drop(accurate, degraded):
    cats = [document for document in DOCUMENTS if document["labels"] == ["animal > cat"]]
    documents = [cats[0], *(document for document in DOCUMENTS if document not in cats)]
    result = compare(accurate, degraded, documents)
    assert result["micro_f1"]["difference"] < 0
    assert result["passed"]
    assert not compare(accurate, degraded, documents, max_drop=0)["passed"]


def test_compare_accepts_documented_keywords(accurate, degraded):
    rows = [{"words": document["text"], "labels": document["labels"], "split": "dev"} for document in DOCUMENTS]
    source = Source(text=["words"])
    result = compare(old=accurate, new=degraded, documents=rows, split="dev", max_drop=0.99, source=source)
    assert (result["passed"], result["split"], result["documents"]) == (True, "dev", 80)


def test_compare_different_taxonomies_scores_shared_labels(accurate, config):
    def replace_oak_with_kelp(documents):
        return [row | {"labels": [row["labels"][0].replace("plant > oak", "algae > kelp")]} for row in documents]

    training_documents = replace_oak_with_kelp(samples.generate_documents(250))
    new = Classifier.load(train(config.with_overrides(train={"max_epochs": 15}), training_documents).model)
    result = compare(accurate, new, replace_oak_with_kelp(DOCUMENTS))
    assert (result["documents"], result["labels"], result["old"]["labels"], result["new"]["labels"]) == (80, 8, 9, 10)
    assert result["taxonomy"] == {
        "added": ["algae", "algae > kelp"],
        "removed": ["plant > oak"],
        "renamed": [],
        "moved": [],
    }
    assert result["micro_f1"]["new"] > result["micro_f1"]["old"]
    assert result["changed"] == compute_changed_fraction(accurate, new, DOCUMENTS) > 0


def test_compare_disjoint_taxonomies_raises_user_error(accurate):
    metadata = accurate.metadata.model_copy(update={"taxonomy": Taxonomy.from_paths({("car",): 1}), "path_ends": []})
    unrelated = Classifier(accurate.hf_model, accurate.encoder, accurate.tokenizer, metadata)
    with pytest.raises(UserError, match="no label in common"):
        compare(accurate, unrelated, DOCUMENTS)


@pytest.mark.parametrize("arguments", [{"split": "validation"}, {"max_drop": 1}, {"max_drop": -0.01}])
def test_compare_invalid_argument_raises_before_reading_documents(accurate, tmp_path, arguments):
    [(name, value)] = arguments.items()
    with pytest.raises(UserError, match=f"{name} must be .*, got {value!r}"):
        compare(accurate, accurate, tmp_path / "missing.jsonl", **arguments)


@pytest.mark.parametrize(("flags", "expected_status"), [([], 1), (["--json"], 1), (["--max-drop", "0.99"], 0)])
def test_compare_command_worse_model_exits_with_1_unless_drop_is_allowed(
    trained_run, degraded_model_directory, source, flags, expected_status
):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["compare", str(trained_run), str(degraded_model_directory), str(source), *flags])
    assert exit_info.value.code == expected_status
