import io
import json
import shlex
import sys

import pytest
import torch
import yaml

from hgclr_dist.cli import main
from tests.support import samples


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch, source, dataset, trained_run, encoders):
    """Run a command line in an empty directory, and return its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    paths = {"source": source, "dataset": dataset.directory, "trained": trained_run, "bert": encoders["bert"]}

    def run_command(command_line):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(command_line.format(**paths)))
        return exit_info.value.code, *capfd.readouterr()

    return run_command


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_cli_prepare_train_evaluate_produces_reproducible_model(run_cli, tmp_path):
    assert "200 train" in run_cli("prepare {source} --out data --model.encoder {bert}")[1]
    (tmp_path / "one.yaml").write_text("train: {batch_size: 8, seed: 1, max_steps: 9}")
    (tmp_path / "two.yaml").write_text("train: {seed: 2, max_steps: 8}")
    status, stdout, stderr = run_cli("train one.yaml two.yaml --data data --out run --train.max-steps 3")
    assert status == 0
    assert len(stdout.splitlines()) == 1
    assert all(text in stderr for text in ("loss", "docs/s", "kept", "left", "Macro-F1", "stops early"))
    assert len(stderr.splitlines()) < 18
    settings = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert settings["train"].items() >= {"batch_size": 8, "seed": 2, "max_steps": 3}.items()
    assert settings["cluster"].items() >= {"device": "auto", "workers": None}.items()
    assert [record["step"] for record in samples.read_records(tmp_path / "run")] == [1, 2, 3]
    assert {"checkpoints", "model", "report.html"} < {file.name for file in (tmp_path / "run").iterdir()}
    assert json.loads(run_cli("evaluate run/model data --json")[1])["documents"] == 50
    assert "level 2" in run_cli("evaluate run {source} --split dev")[1]
    assert run_cli("train run/config.yaml --out copy")[0] == 0
    assert len({(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "copy")}) == 1


def test_predict_texts_file_and_stdin_give_same_output(run_cli, tmp_path, monkeypatch):
    texts = ["key0 word1 key0", "-key4 word2 key4"]
    expected = run_cli(f"predict {{trained}} --text '{texts[0]}' --text '{texts[1]}'")[1]
    rows = [json.loads(line) for line in expected.splitlines()]
    assert [(row["id"], row["labels"]) for row in rows] == [(1, [["animal", "cat"]]), (2, [["plant", "rose"]])]
    (tmp_path / "-a.txt").write_text("\n".join(texts))
    assert run_cli("predict {trained} -- -a.txt")[1] == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode())))
    assert run_cli("predict {trained} -")[1] == expected
    samples.write_json_lines(tmp_path / "a.jsonl", [{"id": "007", "text": texts[0]}, {"text": texts[1]}])
    assert run_cli("predict {trained} a.jsonl --out b.jsonl")[:2] == (0, "")
    assert (tmp_path / "b.jsonl").read_text() == expected.replace('"id": 1', '"id": "007"')


def test_compare_worse_model_exits_with_status_1(run_cli):
    untrained = "--train.max-steps 1 --train.no-head-start"
    assert run_cli(f"train --data {{dataset}} --out untrained {untrained}")[0] == 0
    status, stdout, _ = run_cli("compare {trained} untrained {dataset}")
    assert status == 1
    assert all(text in stdout for text in ("95% interval", "got worse", "labels are the same", "The new model fails."))
    status, stdout, _ = run_cli("compare untrained {trained} {dataset} --json")
    assert status == 0
    assert json.loads(stdout)["passed"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --data absent.jsonl --out run --model.encoder {bert}", "absent.jsonl does not exist"),
        ("train --data {source} --taxonomy absent.tsv --out run --model.encoder {bert}", "absent.tsv"),
        ("train --data {source} --taxonomy small.tsv --out run --model.encoder {bert}", "is not in the taxonomy"),
        ("prepare {source} --taxonomy cycle.tsv --out run", "has a cycle: "),
        ("prepare {dataset} --out run", "is already a prepared dataset"),
        ("train --data {dataset} --out run --train.batch-sise 3", "--train.batch-size"),
        ("train typo.yaml --data {dataset} --out run", "Did you mean 'train.batch_size'?"),
        ("train wso --data {dataset} --out run", "no recipe wso"),
        ("train --data {dataset} --out run --cluster.zero-stage 4", "zero_stage cannot be"),
        ("train --data {dataset} --out run --train.seed x", "seed"),
        ("train --data {dataset} --out run --model.encoder other", "prepared with the tokenizer of"),
        ("train --data {dataset} --out run --model.max-tokens 81", "at most 80 tokens"),
        ("train --data {dataset} --out run --taxonomy small.tsv", "has its own taxonomy"),
        ("train --data {dataset} --out run --cluster.device cuda", "no GPU"),
        ("train --data {dataset} --out run --cluster.min-workers 2", "needs --cluster.workers"),
        ("train wos --data {dataset} --out run --init-from {trained}", "--model.encoder is google-bert/"),
        ("train --data {dataset} --out other", "is not a run"),
        ("train --data {dataset} --out typo.yaml/run", "Cannot write"),
        ("train --data {dataset}", "--out"),
        ("train --data {dataset} --out runtime_resources/working_dir_files/job/run", "Ray deletes"),
        ("evaluate other {dataset}", "no trained model"),
        ("evaluate {trained} {dataset} --device gpu", "must be auto, cpu, cuda or cuda:N"),
        ("predict {trained}", "--text"),
        ("predict {trained} {dataset}", "contains no texts"),
        ("predict {trained} --text a --out typo.yaml", "never overwritten"),
        ("predict {trained} --text a --cluster.workers 2", "pass the documents as files"),
        ("predict {trained} {source} --out a.csv --cluster.workers 2 --device cuda:1", "Ray assigns"),
        ("tune --data {dataset} --out run --grid method.temperature", "--grid takes a setting and its values"),
        ("tune --data {dataset} --out run --seeds 0", "--seeds must be at least 1"),
        ("tune --data {dataset} --out other", "is not a sweep"),
        ("ablate --data {dataset} --out run --only flatt", "no ablation 'flatt'"),
        ("submit --address http://127.0.0.1:9 -- train --data data --out s3://bucket/run", "relative path data"),
    ],
)
def test_cli_user_error_prints_one_line_and_changes_nothing(run_cli, tmp_path, monkeypatch, command_line, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "small.tsv").write_text("Root\tanimal\n")
    (tmp_path / "cycle.tsv").write_text("Root\ta\na\tb\nb\ta\n")
    (tmp_path / "typo.yaml").write_text("train: {batch_sise: 3}")
    if "other" in command_line:
        samples.write_encoder(tmp_path / "other", "bert", [*samples.VOCABULARY, "more"])
    original_files = read_files(tmp_path)
    status, stdout, stderr = run_cli(command_line)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert len(stderr.splitlines()) == 1
    assert read_files(tmp_path) == original_files


@pytest.mark.parametrize(
    "command",
    ["predict {trained} --text hi", "predict {trained}", "prepare --out data", "train wos", "tune", "ablate wos"],
)
def test_cli_unknown_flag_is_not_taken_for_file(run_cli, command):
    status, _, stderr = run_cli(f"{command} --json")
    assert status == 2
    assert "Unknown option: --json" in stderr


@pytest.mark.parametrize(
    "command", ["predict {trained} --text a", "evaluate {trained} {dataset}", "compare {trained} {trained} {dataset}"]
)
def test_cli_device_index_reaches_device_selection(run_cli, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "last GPU is cuda:1" in run_cli(f"{command} --device cuda:2")[2]


def test_train_more_workers_than_gpus_is_rejected(run_cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    status, _, stderr = run_cli("train --data {dataset} --out run --cluster.workers 3")
    assert status == 2
    assert "3 workers need a GPU each, and this machine has 2" in stderr


def test_train_finished_run_is_not_overwritten(run_cli, trained_run):
    original_files = read_files(trained_run)
    assert "already finished" in run_cli("train {trained}/config.yaml")[2]
    status, _, stderr = run_cli("train {trained}/config.yaml --train.seed 5")
    assert status == 2
    assert "train.seed was 0, not 5" in stderr
    assert read_files(trained_run) == original_files


def test_train_markup_in_paths_stays_literal(run_cli, tmp_path):
    name = "<img src=x>[red]"
    samples.write_corpus(tmp_path / name)
    assert run_cli(f"train --data '{name}' --out '[bold]run' --model.encoder {{bert}} --train.max-steps 2")[0] == 0
    assert "[bold]run has already" in run_cli("train '[bold]run/config.yaml'")[2]
    assert "<img" not in (tmp_path / "[bold]run/report.html").read_text()
