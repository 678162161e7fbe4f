"""The datasets, runs and models of every released format must stay usable. Never regenerate the files in stored/.

Each expected.json has one prediction of the stored model, and the losses of the three steps after its checkpoint.
"""

import json
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch

from hgclr_dist import Classifier, Config, evaluate, prepare, train
from hgclr_dist.artifacts.checkpoint import write_checkpoint
from hgclr_dist.artifacts.migrations import migrate_tensor_name
from hgclr_dist.artifacts.records import read_step_records
from hgclr_dist.storage.path import StoragePath
from tests.support import samples
from tests.training.builders import build_model_and_loader, load_newest_checkpoint

FIXTURE_ROOT = Path(__file__).with_name("stored")
FIXTURE_NAMES = sorted(directory.name for directory in FIXTURE_ROOT.iterdir())
STORED_STEP = 40
# Float32 rounding differs between processors. Resetting Adam's state changes a loss of each fixture by over 1e-2.
LOSS_TOLERANCE = 1e-4


@pytest.fixture(params=FIXTURE_NAMES)
def stored(request):
    """A writable copy of one fixture, at the URL that its manifests contain."""
    filesystem = fsspec.filesystem("memory")
    filesystem.put(str(FIXTURE_ROOT / request.param), "/stored", recursive=True)
    yield StoragePath("memory://stored")
    filesystem.rm("/stored", recursive=True)


def read_expected(stored):
    return json.loads((stored / "expected.json").read_bytes())


def load_config(stored, **settings):
    return Config.load((stored / "run/config.yaml").url, cluster={"device": "cpu"}, **settings)


def read_version_1_weights(stored):
    file = stored / f"run/checkpoints/step-{STORED_STEP:09d}/weights.safetensors"
    return safetensors.torch.load(file.read_bytes())


def test_stored_model_reproduces_scores_and_prediction(stored):
    classifier = Classifier.load((stored / "run").url)
    assert evaluate(classifier, (stored / "dataset").url, "dev").items() >= classifier.metadata.scores.items()
    [prediction] = classifier.predict(["key0 word1 key0"])
    expected = read_expected(stored)
    assert prediction.labels == expected["labels"]
    assert prediction.scores == pytest.approx(expected["scores"], abs=1e-4)


def test_stored_run_resumes_to_recorded_losses(stored):
    """The first loss depends on the weights, and the next two also on Adam's state."""
    train(load_config(stored, train={"max_steps": STORED_STEP + 3}))
    losses = [record["loss"] for record in read_step_records(stored / "run/metrics.jsonl")]
    assert losses[STORED_STEP:] == pytest.approx(read_expected(stored)["next_losses"], abs=LOSS_TOLERANCE)


def test_stored_dataset_after_append_trains_warm_start(stored, tmp_path):
    documents = list(samples.generate_documents(30, seed=8))
    dataset = prepare(Config.load(out=(stored / "dataset").url), documents, append=True)
    assert "Appended: 30 documents, which replace 0" in dataset.summary()
    config = Config.load(
        data=dataset.directory.url,
        init_from=(stored / "run").url,
        out=tmp_path,
        train={"max_steps": 1},
        cluster={"device": "cpu"},
    )
    assert train(config).scores["micro_f1"] > 0.5


def test_version_1_tensor_names_map_one_to_one_onto_parameters(stored):
    config = load_config(stored)
    if "pooling" not in config.model.model_fields_set:  # Release 0.1 had no pooling layer.
        config = config.with_overrides(model={"pooling": "first"})
    model, _ = build_model_and_loader(config)
    migrated_names = [migrate_tensor_name(1, name) for name in read_version_1_weights(stored)]
    assert sorted(migrated_names) == sorted(model.state_dict())


@pytest.mark.parametrize("stored", ["0.3.0-swapped-views"], indirect=True)
@pytest.mark.parametrize("mismatch", ["Missing", "Unexpected"])
def test_resume_with_mismatched_tensor_name_fails(stored, mismatch):
    checkpoint, groups = load_newest_checkpoint(stored / "run")
    if mismatch == "Missing":
        del groups["weights"]["token_selector.key.weight"]
    else:
        groups["weights"]["guide.key.weight"] = torch.zeros(1)
    write_checkpoint(checkpoint.directory, checkpoint.state, checkpoint.resume_signature, groups)
    with pytest.raises(RuntimeError, match=rf"{mismatch} key.*\.key\.weight"):
        train(load_config(stored, train={"max_steps": STORED_STEP + 1}))


@pytest.mark.parametrize("stored", [name for name in FIXTURE_NAMES if name.startswith("0.3.0")], indirect=True)
def test_warm_start_from_stored_run_copies_token_selector(stored, tmp_path):
    settings = {"max_steps": 1, "learning_rate": 1e-12, "head_learning_rate": 1e-12}
    train(load_config(stored, init_from=(stored / "run").url, out=tmp_path, train=settings))
    _, groups = load_newest_checkpoint(tmp_path)
    actual = {name: weight for name, weight in groups["weights"].items() if name.startswith("token_selector.")}
    stored_weights = read_version_1_weights(stored)
    expected = {migrate_tensor_name(1, name): stored_weights[name] for name in stored_weights if "guide" in name}
    assert expected
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
