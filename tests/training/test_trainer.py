import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from hgclr_dist import Classifier, UserError, evaluate, train
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.training import trainer
from tests.support import samples
from tests.support.workers import run_on_workers, train_under_torchrun
from tests.training.builders import load_newest_checkpoint


def read_losses(run_directory):
    return [record["loss"] for record in samples.read_records(Path(run_directory))]


def test_run_without_improvement_stops_early_and_keeps_best_model(config):
    result = train(config.with_overrides(train={"max_epochs": 100, "eval_every": 10, "patience": 3}))
    evaluations = samples.read_records(Path(config.out), "dev")
    best_evaluation = max(evaluations, key=lambda record: record["dev"]["macro_f1"])
    assert result.step == best_evaluation["step"] == evaluations[-4]["step"]
    assert [record["best"] for record in evaluations[-4:]] == [True, False, False, False]
    assert evaluate(Classifier.load(config.out), config.data, "dev") == result.scores
    assert best_evaluation["dev"].items() < result.scores.items()


def test_max_steps_beyond_default_epochs_is_reached_and_can_be_raised(config):
    config = config.with_overrides(train={"max_epochs": None, "batch_size": 100, "eval_every": 100})
    for max_steps, epoch in [(8, 4), (10, 5)]:
        train(config.with_overrides(train={"max_steps": max_steps}))
        records = samples.read_records(Path(config.out))
        assert [record["step"] for record in records] == list(range(1, max_steps + 1))
        assert records[-1]["epoch"] == epoch


def test_run_worker_restores_environment(config, monkeypatch):
    run_worker = trainer.run_worker
    environments = []

    def run_and_record_environment(*arguments):
        environments.append(dict(os.environ))
        run_worker(*arguments)
        environments.append(dict(os.environ))

    monkeypatch.setenv("RANK", "7")
    monkeypatch.setattr(trainer, "run_worker", run_and_record_environment)
    train(config.with_overrides(train={"max_steps": 1}))
    initial_environment, final_environment = environments
    assert final_environment == initial_environment


@pytest.mark.parametrize(("view", "model_type"), [("paper", "modernbert"), ("compact", "bert")])
def test_training_with_interpreted_kernels_matches_reference(config, tmp_path, capfd, view, model_type):
    """Dropout is on, and the run with kernels has static shapes."""
    encoder = samples.write_encoder(tmp_path / "encoder", model_type, num_hidden_layers=2, num_attention_heads=1)
    config = config.with_overrides(
        data=samples.write_corpus(tmp_path / "source", (40, 2, 0)),
        model={"encoder": encoder, "pooling": "first", "attention_dropout": True, "dropout": 0.1},
        train={"max_steps": 4, "batch_size": 3},
        method={"view": view},
    )
    train(config.with_overrides(out=tmp_path / "kernels", speed={"kernels": True, "precision": "fp32"}))
    train(config.with_overrides(out=tmp_path / "reference", speed={"kernels": False, "precision": "fp32"}))
    assert read_losses(tmp_path / "kernels") == pytest.approx(read_losses(tmp_path / "reference"), abs=1e-4)
    assert "Turned off" not in capfd.readouterr().err


def test_training_in_bf16_approximates_fp32(config, tmp_path):
    for precision in ("bf16", "fp32"):
        train(config.with_overrides(out=tmp_path / precision, train={"max_steps": 4}, speed={"precision": precision}))
    assert read_losses(tmp_path / "bf16") != read_losses(tmp_path / "fp32")
    assert read_losses(tmp_path / "bf16") == pytest.approx(read_losses(tmp_path / "fp32"), rel=0.02)


@pytest.mark.parametrize(("split_sizes", "zero_stage"), [((5, 2, 0), 1), ((17, 1, 0), 3), ((20, 0, 0), 2)])
def test_run_with_fewer_documents_than_workers_uses_each_once(config, tmp_path, split_sizes, zero_stage):
    train_size, dev_size, _ = split_sizes
    source = samples.write_corpus(tmp_path / "source", split_sizes)
    config = config.with_overrides(data=source, train={"max_epochs": 2}, cluster={"zero_stage": zero_stage})
    result, *other_results = run_on_workers(3, train_under_torchrun, config)
    assert other_results == [result, result]
    assert sum(record["documents"] for record in samples.read_records(Path(config.out))) == 2 * train_size
    assert result.scores == evaluate(Classifier.load(config.out), source, "dev" if dev_size else "train")


def test_run_that_predicts_no_label_prints_notice(config, tmp_path, capfd):
    source = tmp_path / "source"
    for split, labeled_count in (("train", 5), ("dev", 0)):
        documents = list(samples.generate_documents(300))
        for document in documents[labeled_count:]:
            document["labels"] = []
        samples.write_json_lines(source / f"{split}.jsonl", documents)
    train(config.with_overrides(data=source, train={"max_steps": 1, "warmup_steps": 1000}))
    assert "predicts no label" in capfd.readouterr().err


@pytest.mark.parametrize("zero_stage", [0, 1, 3])
def test_diverged_run_raises_and_keeps_finite_checkpoint(config, zero_stage):
    settings = {"learning_rate": 1e12, "head_learning_rate": 1e12, "checkpoint_every": 1, "max_steps": 12}
    config = config.with_overrides(train=settings, cluster={"zero_stage": zero_stage})
    with pytest.raises(UserError, match=r"not finite at step .* lower --train\.learning-rate"):
        run_on_workers(1, train_under_torchrun, config)
    _, groups = load_newest_checkpoint(config.out)
    assert all(tensor.isfinite().all() for tensors in groups.values() for tensor in tensors.values())


def test_out_of_memory_error_suggests_micro_batch_size(config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(HgclrModel, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(UserError, match=r"--train\.micro-batch-size 8"):
            train(config)
    assert train(config.with_overrides(train={"micro_batch_size": 8, "max_steps": 2})).step == 2


def test_corrupt_shard_stops_run_before_first_step(config, tmp_path):
    shard = Path(shutil.copytree(config.data, tmp_path / "data"), "train-000000.tar")
    shard.write_bytes(shard.read_bytes()[:-600])
    with pytest.raises(UserError, match=r"train-000000\.tar is corrupt"):
        train(config.with_overrides(data=shard.parent))
    assert not read_losses(config.out)


def test_diagnostics_have_token_texts_and_label_coordinates(config, source, dataset):
    train(config.with_overrides(train={"max_steps": 1}, method={"keep_share": 0.5}))
    diagnostics = json.loads(Path(config.out, "insights.json").read_text())
    dev_documents = map(json.loads, (source / "dev.jsonl").read_text().splitlines())
    labels_by_text = {document["text"]: document["labels"] for document in dev_documents}
    assert len(diagnostics["documents"]) == 8
    for example in diagnostics["documents"]:
        token_texts, kept_flags = zip(*example["pieces"], strict=True)
        assert [" > ".join(path) for path in example["labels"]] == labels_by_text["".join(token_texts)]
        assert sum(kept_flags) == pytest.approx(len(kept_flags) / 2, abs=1.5)
    coordinates = torch.tensor(diagnostics["map"])
    assert coordinates.shape == (len(dataset.taxonomy), 2)
    assert coordinates[:, 0].var() > coordinates[:, 1].var() > 0


def read_tensorboard_scalars(event_file, tag):
    from tensorboardX.proto.event_pb2 import Event

    content = event_file.read_bytes()
    scalars = []
    while content:  # A record is an 8-byte length, a 4-byte checksum, the data and another checksum.
        size = int.from_bytes(content[:8], "little")
        event = Event.FromString(content[12 : 12 + size])
        scalars += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
        content = content[16 + size :]
    return scalars


def test_tensorboard_and_wandb_receive_losses(config, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = train(config.with_overrides(train={"max_steps": 3}, tracking={"tensorboard": True, "wandb": "test"}))
    losses = read_losses(config.out)
    [event_file] = Path(config.out, "tensorboard").iterdir()
    assert read_tensorboard_scalars(event_file, "loss") == list(enumerate(map(pytest.approx, losses), start=1))
    assert read_tensorboard_scalars(event_file, "dev/macro_f1") == [(3, pytest.approx(result.scores["macro_f1"]))]
    [wandb_file] = Path(config.out, "wandb").glob("offline-*/*.wandb")
    assert all(json.dumps(loss).encode() in wandb_file.read_bytes() for loss in losses)
