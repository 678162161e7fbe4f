"""Tokenization and inference on a private Ray. Each command has its own process, which Ray's global state requires."""

import csv
import subprocess
import sys
from contextlib import suppress

import psutil

from hgclr_dist import Config, prepare
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.cli import app
from hgclr_dist.sources.reader import DOCUMENTS_PER_BLOCK
from hgclr_dist.storage.path import StoragePath
from tests.support import samples
from tests.support.processes import wait_until


def start_command(*arguments):
    command = [sys.executable, "-m", "hgclr_dist", *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_ids_and_labels(path):
    with path.open(newline="") as file:
        return [(row["id"], row["labels"]) for row in csv.DictReader(file)]


def test_prepare_on_ray_equals_local_dataset(tmp_path, encoders):
    source = samples.write_json_lines(tmp_path / "a.jsonl", samples.generate_documents(9000))
    expected = prepare(Config.load(data=source, out=tmp_path / "local", model={"encoder": encoders["bert"]}))
    flags = ["--out", tmp_path / "ray", "--model.encoder", encoders["bert"], "--cluster.address", "local"]
    assert start_command("prepare", source, *flags).communicate(timeout=300) == (expected.summary() + "\n", "")
    assert Dataset.open(StoragePath(str(tmp_path / "ray"))).fingerprint == expected.fingerprint


def test_predict_on_ray_after_kill_reuses_part_files(trained_run, tmp_path):
    source = samples.write_json_lines(tmp_path / "a.jsonl", samples.generate_documents(30_000))
    parts_directory = tmp_path / "ray.csv.parts"
    command = ["predict", trained_run, source, "--out", tmp_path / "ray.csv", "--cluster.workers", 2]
    killed_process = start_command(*command)
    wait_until(lambda: list(parts_directory.glob("*.part")) or killed_process.poll() is not None)
    assert killed_process.poll() is None, killed_process.communicate()
    for process in [killed_process, *killed_process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    killed_process.communicate()
    assert not (tmp_path / "ray.csv").exists()
    part_file = next(parts_directory.glob("*.part"))
    part_file.write_text(part_file.read_text().replace('"id": "0-', '"id": "reused-'))

    resumed_process = start_command(*command)
    stdout, stderr = resumed_process.communicate(timeout=300)
    assert (resumed_process.returncode, stdout) == (0, ""), stderr
    assert len(stderr.splitlines()) <= 1, stderr  # Ray prints its log level.
    assert not parts_directory.exists()
    rows = read_ids_and_labels(tmp_path / "ray.csv")
    assert sum(row_id.startswith("reused-") for row_id, _ in rows) == DOCUMENTS_PER_BLOCK
    app(["predict", str(trained_run), str(source), "--out", str(tmp_path / "local.csv")])
    expected = read_ids_and_labels(tmp_path / "local.csv")
    assert [(row_id.replace("reused-", "0-"), labels) for row_id, labels in rows] == expected
