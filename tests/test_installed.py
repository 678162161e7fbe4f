"""The package, installed outside its checkout. The dependencies are this environment's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]


def run_command(directory, *command):
    environment = os.environ | {"PYTHONPATH": str(directory / "site")}
    result = subprocess.run(list(map(str, command)), cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_trains_with_shipped_recipe_and_predicts(tmp_path, source, encoders, origin):
    if origin == "wheel":
        run_command(tmp_path, *PIP, "wheel", "--no-deps", "--no-build-isolation", ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    run_command(tmp_path, *PIP, "install", "--no-deps", "--no-build-isolation", "--target", "site", package)
    code = "import hgclr_dist, hgclr_kernels; print(hgclr_dist.__file__, hgclr_kernels.__file__)"
    assert run_command(tmp_path, sys.executable, "-c", code).count(str(tmp_path / "site")) == 2

    flags = ["--model.encoder", encoders["bert"], "--model.max-tokens", 32, "--train.max-steps", 2]
    run_command(tmp_path, "site/bin/hgclr", "train", "nyt", "--data", source, "--out", "run", *flags)
    assert "Macro-F1" in (tmp_path / "run/report.html").read_text()
    prediction = json.loads(run_command(tmp_path, "site/bin/hgclr", "predict", "run", "--text", "key0"))
    assert prediction["labels"]
