import shutil

import pytest

from hgclr_dist import Classifier, Config, Source, UserError, evaluate, prepare, train
from tests.support import samples

DOCUMENTS = list(samples.generate_documents(80, seed=4))


@pytest.fixture(scope="module")
def classifier(trained_run):
    return Classifier.load(trained_run)


def prepare_dataset(documents, directory, encoder, **model_settings):
    prepare(Config.load(out=directory, model={"encoder": encoder, **model_settings}), documents)
    return directory


def test_evaluate_dataset_directory_and_file_reproduce_training_scores(config, source, tmp_path):
    result = train(config.with_overrides(train={"max_steps": 3}))
    classifier = Classifier.load(result.model)
    assert 0.1 < result.scores["micro_f1"] < 0.99
    assert evaluate(classifier, config.data, "dev") == result.scores
    assert evaluate(classifier, source, "dev") == result.scores
    file_without_split = shutil.copy(source / "dev.jsonl", tmp_path / "new.jsonl")
    assert evaluate(classifier, file_without_split) == result.scores | {"split": "all"}


def test_evaluate_training_file_scores_only_held_out_split(config, source):
    result = train(config.with_overrides(data=source / "train.jsonl", train={"max_steps": 2}))
    classifier = Classifier.load(result.model)
    scores = evaluate(classifier, source / "train.jsonl")
    assert scores["split"] == "test"
    assert scores == evaluate(classifier, f"{config.out}/prepared")


def test_evaluate_accepts_documented_keywords(classifier):
    rows = [{"words": document["text"], "labels": document["labels"], "split": "dev"} for document in DOCUMENTS]
    scores = evaluate(classifier=classifier, documents=rows, split="dev", source=Source(text=["words"]))
    assert (scores["split"], scores["documents"], scores["micro_f1"]) == ("dev", 80, 1)


def test_evaluate_multiple_paths_uses_stored_threshold(classifier):
    metadata = classifier.metadata.model_copy(update={"path_ends": None, "threshold": -100.0})
    scores = evaluate(Classifier(classifier.hf_model, classifier.encoder, classifier.tokenizer, metadata), DOCUMENTS)
    assert (scores["threshold"], scores["labels_per_document"]) == (-100, len(metadata.taxonomy))


def test_evaluate_dataset_with_other_taxonomy_matches_labels_by_id(classifier, encoders, tmp_path):
    plants = [document for document in DOCUMENTS if document["labels"][0].startswith("plant")]
    assert evaluate(classifier, prepare_dataset(plants, tmp_path, encoders["bert"]), "train")["micro_f1"] == 1


def test_evaluate_dataset_with_unknown_label_raises_user_error(classifier, encoders, tmp_path):
    documents = [document | {"labels": ["plant > kelp"]} for document in DOCUMENTS]
    with pytest.raises(UserError, match="'plant > kelp' is not in the taxonomy"):
        evaluate(classifier, prepare_dataset(documents, tmp_path, encoders["bert"]), "train")


def test_evaluate_dataset_truncated_below_model_limit_raises_user_error(classifier, encoders, tmp_path):
    with pytest.raises(UserError, match="truncated to 5 tokens"):
        evaluate(classifier, prepare_dataset(DOCUMENTS, tmp_path, encoders["bert"], max_tokens=5))


def test_evaluate_empty_split_raises_user_error(classifier):
    with pytest.raises(UserError, match="has no test documents"):
        evaluate(classifier, [document | {"split": "dev"} for document in DOCUMENTS])


def test_evaluate_invalid_split_raises_before_reading_documents(classifier, tmp_path):
    with pytest.raises(UserError, match="split must be train, dev or test, got 'validation'"):
        evaluate(classifier, tmp_path / "missing.jsonl", split="validation")
