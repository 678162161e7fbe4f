"""Runs the documentation's commands and programs in reading order, with a tiny default encoder."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from docs import generate_settings
from hgclr_dist import Classifier, cli
from hgclr_dist.commands import run_setup
from hgclr_dist.data import prepare
from tests.support import samples
from tests.support.docs import PAGES, read_code_blocks, read_commands
from tests.support.layouts import serialize_delimited, serialize_workbook

TUTORIAL_PAGES = ["README.md", "docs/data.md", "docs/using.md", "docs/retraining.md"]


def test_tutorial_commands_and_programs_succeed(tmp_path, monkeypatch, encoders):
    monkeypatch.chdir(tmp_path)
    for module in (prepare, run_setup):
        monkeypatch.setattr(module, "DEFAULT_ENCODER", encoders["bert"])
    for seed, name in enumerate(["documents", "more"]):
        Path(f"{name}.csv").write_text(serialize_delimited(list(samples.generate_documents(150, seed))))
    variables = {}
    for page in TUTORIAL_PAGES:
        for command in read_commands(page):
            assert not cli.app(command, exit_on_error=False), command
        for program in read_code_blocks(page, "python"):
            exec(program, variables)
    classifier = Classifier.load("run")
    rows = classifier.tokenizer.encode(["A queue for packet switches"])
    np.testing.assert_allclose(variables["logits"], classifier.compute_logits(rows), atol=1e-3)
    assert f"{classifier.metadata.scores['macro_f1']:.2%}" in Path("run/model/README.md").read_text()


def write_wos_workbook(path):
    constant_columns = {"Y1": "0", "Y": "", "Domain": "CS", "keywords": ""}
    rows = [
        constant_columns | {"Y2": str(index % 2), "area": f"area {index % 2}", "Abstract": document["text"]}
        for index, document in enumerate(samples.generate_documents(40))
    ]
    path.write_bytes(serialize_workbook(abstracts=rows))


@pytest.mark.parametrize("page", ["docs/training.md", "docs/accuracy.md"])
def test_training_and_sweep_commands_with_two_steps_succeed(page, tmp_path, dataset, encoders):
    (tmp_path / "dataset").symlink_to(dataset.directory.url)
    write_wos_workbook(tmp_path / "Data.xlsx")
    train_flags = ["--model.encoder", encoders["bert"], "--model.max-tokens", "32", "--train.max-steps", "2"]
    sweep_flags = [*train_flags, "--cluster.workers", "2", "--seeds", "1"]
    extra_flags = {"train": train_flags, "tune": sweep_flags, "ablate": [*sweep_flags, "--only", "full"]}
    for command in read_commands(page):
        arguments = [sys.executable, "-m", "hgclr_dist", *command, *extra_flags.get(command[0], [])]
        result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        assert "macro" in result.stdout.lower()


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_parse_and_links_resolve(page):
    for command in read_commands(page):
        cli.app.parse_args(command, exit_on_error=False)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_settings_page_matches_schema():
    assert generate_settings.PAGE_PATH.read_text() == generate_settings.render_page()
