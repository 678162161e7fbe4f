import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers
from safetensors import safe_open

from hgclr_dist import Classifier, UserError, train
from hgclr_dist.artifacts.checkpoint import load_checkpoint
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.data.batch import pack_sequences
from hgclr_dist.encoder.backends import REFERENCE, Backends
from hgclr_dist.inference import classifier as classifier_module
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.resolved_run import ResolvedRun
from tests.support import samples

DOCUMENTS = list(samples.generate_documents(60, seed=5))
TEXTS = [document["text"] for document in DOCUMENTS]
CPU = torch.device("cpu")
SECOND_GPU = torch.device("cuda", 1)


@pytest.fixture
def classifier(trained_run):
    return Classifier.load(trained_run, "cpu")


@pytest.fixture
def mock_gpus(monkeypatch):
    """Two mock GPUs whose tensors stay on the CPU. `current_device` is what `torch.cuda.device` has selected."""
    state = SimpleNamespace(current_device=torch.device("cuda", 0))

    @contextmanager
    def set_current_device(device):
        previous_device = state.current_device
        state.current_device = device
        try:
            yield
        finally:
            state.current_device = previous_device

    monkeypatch.setattr(torch.cuda, "device", set_current_device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (7, 0))
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda model, _device: model)
    monkeypatch.setattr(classifier_module, "select_device", torch.device)
    monkeypatch.setattr(classifier_module, "to_device", lambda values, _device: torch.from_numpy(values))
    return state


@pytest.mark.parametrize("model_type", samples.MODEL_TYPES)
def test_exported_model_in_transformers_reproduces_training_logits(config, source, encoders, model_type):
    config = config.with_overrides(data=source, model={"encoder": encoders[model_type]}, train={"max_steps": 12})
    model_directory = train(config).model
    run_directory = RunDirectory(StoragePath(config.out))
    dataset = Dataset.open(run_directory.dataset_directory)
    model, _ = build_model(ResolvedRun.from_config(config, run_directory, dataset), dataset, CPU)
    _, tensors = load_checkpoint(run_directory.checkpoint_root, print)
    model.eval().load_state_dict(tensors["weights"])

    texts = [*TEXTS[:12], "", "word1 " * 200]
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    rows = pa.array(hf_tokenizer(texts, truncation=True).input_ids, pa.list_(pa.int32()))
    input_ids, lengths = pack_sequences(rows, 80)
    with torch.no_grad():
        cls_states = model.encoder(model.encoder.word_embeddings(input_ids), lengths)
        expected = model.classifier(model.encoder.head_transform(cls_states))
        actual = hf_model(**hf_tokenizer(texts, truncation=True, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
    np.testing.assert_allclose(Classifier.load(model_directory, "cpu").compute_logits(rows), expected, atol=5e-5)
    with safe_open(f"{model_directory}/model.safetensors", "pt") as file:
        assert set(file.keys()) == set(hf_model.state_dict())


def test_predict_returns_complete_paths_in_input_order(classifier):
    predictions = classifier.predict(iter(TEXTS))
    actual = [[" > ".join(path) for path in prediction.labels] for prediction in predictions]
    assert actual == [document["labels"] for document in DOCUMENTS]
    assert all(prediction.vector is None for prediction in predictions)
    assert classifier.predict([]) == []


def test_predict_scores_are_probabilities_of_last_labels(classifier):
    taxonomy = classifier.metadata.taxonomy
    name_paths = [taxonomy.get_name_path(label) for label in range(len(taxonomy))]
    logits = torch.from_numpy(classifier.compute_logits(classifier.tokenizer.encode(TEXTS)))
    for prediction, probabilities in zip(classifier.predict(TEXTS), logits.sigmoid().tolist(), strict=True):
        [path] = prediction.labels
        assert prediction.scores == pytest.approx([probabilities[name_paths.index(path)]], abs=1e-6)
        assert prediction.scores[0] > 0.5


def test_predict_vectors_match_transformers_across_batches(classifier, trained_run, monkeypatch):
    monkeypatch.setitem(classifier_module.TOKENS_PER_BATCH, "cpu", 100)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(trained_run / "model")
    inputs = hf_tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = classifier.hf_model.base_model(**inputs).last_hidden_state[:, 0]
    actual = [prediction.vector for prediction in classifier.predict(TEXTS, True)]
    np.testing.assert_allclose(actual, expected, atol=5e-5)


def test_predict_multiple_paths_sorts_by_probability_and_uses_stored_threshold(config, tmp_path):
    source = samples.write_corpus(tmp_path / "source", max_path_count=2)
    config = config.with_overrides(data=source, method={"swap_weight": None}, train={"max_epochs": 15})
    classifier = Classifier.load(train(config).model)
    texts = ["key0 word1 key4 key0 word2 key4"]
    assert sorted(classifier.predict(texts)[0].labels) == [["animal", "cat"], ["plant", "rose"]]

    classifier.metadata = classifier.metadata.model_copy(update={"threshold": -100.0})
    [prediction] = classifier.predict(texts)
    assert len(prediction.labels) == len(samples.PATHS)
    assert prediction.scores == sorted(prediction.scores, reverse=True)


@pytest.mark.parametrize("texts", ["one text", {"text": "one text"}, ["valid", None]])
def test_predict_invalid_texts_raises_user_error(classifier, texts):
    with pytest.raises(UserError, match="texts must be a"):
        classifier.predict(texts)


def test_predict_dataframe_reads_training_columns(config):
    rows = [{"title": "word1", "words": row["text"], "labels": row["labels"]} for row in DOCUMENTS]
    config = config.with_overrides(source={"text": ["words"]}, train={"max_steps": 2})
    classifier = Classifier.load(train(config, rows).model)
    frame = pd.DataFrame(rows)
    expected = classifier.predict(frame["words"])
    assert classifier.predict(frame) == expected
    assert classifier.predict(frame.rename(columns={"words": "text"}).drop(columns="title")) == expected


def test_metadata_includes_title_column_that_first_document_lacks(config):
    rows = [DOCUMENTS[0], *(document | {"title": "word1"} for document in DOCUMENTS[1:])]
    result = train(config.with_overrides(train={"max_steps": 1}), rows)
    assert Classifier.load(result.model).metadata.source.text == ["title", "text"]


def test_stream_infinite_input_yields_predictions(classifier, monkeypatch):
    monkeypatch.setattr(classifier_module, "DOCUMENTS_PER_BLOCK", len(TEXTS))
    predictions = itertools.islice(classifier.stream(itertools.cycle(TEXTS)), 2 * len(TEXTS))
    assert list(predictions) == 2 * classifier.predict(TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "gpu"}, "device must be auto, cpu, cuda or cuda:N, got 'gpu'"),
        ({"device": "cuda:99"}, "device is cuda:99, but"),
        ({"precision": "fp16"}, "precision must be auto, fp32 or bf16, got 'fp16'"),
        ({"min_confidence": 1}, r"min_confidence must be in \[0, 1\), got 1"),
        ({}, "no trained model"),
    ],
)
def test_load_invalid_argument_raises_before_reading_model(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        Classifier.load(tmp_path / "missing", **arguments)


def test_load_applies_precision_and_min_confidence(trained_run):
    classifier = Classifier.load(trained_run, CPU, "bf16", 1 - 1e-12)
    assert classifier.encoder.activation_dtype == torch.bfloat16
    assert classifier.predict(TEXTS[:1])[0].labels == []


def test_load_failing_backend_is_disabled_and_reported_on_stderr(trained_run, monkeypatch, capsys):
    monkeypatch.setattr(classifier_module, "select_backends", lambda *_: Backends(attention="triton"))
    compute_embeddings = Classifier.compute_embeddings

    def fail_unless_reference(classifier, rows):
        if classifier.encoder.backends != REFERENCE:
            raise RuntimeError("no kernel image")
        return compute_embeddings(classifier, rows)

    monkeypatch.setattr(Classifier, "compute_embeddings", fail_unless_reference)
    assert Classifier.load(trained_run, "cpu").encoder.backends == REFERENCE
    output = capsys.readouterr()
    assert "no kernel image" in output.err
    assert not output.out


def test_load_second_gpu_is_current_during_verification_and_forward(trained_run, mock_gpus, monkeypatch):
    current_devices = []

    def verify_backends(requested, *_):
        current_devices.append(mock_gpus.current_device)
        return requested

    monkeypatch.setattr(classifier_module, "verify_backends", verify_backends)
    classifier = Classifier.load(trained_run, "cuda:1")
    classifier.encoder.register_forward_hook(lambda *_: current_devices.append(mock_gpus.current_device))
    predictions = classifier.stream(TEXTS)
    next(predictions)
    assert classifier.device == SECOND_GPU
    assert current_devices == [SECOND_GPU, SECOND_GPU]
    assert mock_gpus.current_device.index == 0  # The suspended generator leaves the caller's device selected.


def test_predict_tokenized_on_gpu_launches_one_block_ahead(classifier, mock_gpus):
    expected = [prediction.labels for prediction in classifier.predict(TEXTS)]
    classifier.to(SECOND_GPU, torch.float32, REFERENCE)
    launches = []
    classifier.encoder.register_forward_hook(lambda *_: launches.append(mock_gpus.current_device))
    launch_counts = []
    actual = []
    for predictions in classifier.predict_tokenized(map(classifier.tokenizer.encode, np.split(np.array(TEXTS), 3))):
        launch_counts.append(len(launches))
        actual += [prediction.labels for prediction in predictions]
    assert launch_counts == [2, 3, 3]
    assert actual == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_predict_on_second_gpu_matches_first(trained_run):
    classifier = Classifier.load(trained_run, "cuda:1")
    first_classifier = Classifier.load(trained_run, "cuda:0")
    assert classifier.hf_model.device == SECOND_GPU
    assert classifier.encoder.backends == first_classifier.encoder.backends
    assert classifier.predict(TEXTS) == first_classifier.predict(TEXTS)
