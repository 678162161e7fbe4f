"""Each command loads only the libraries that it needs. import-linter checks the layers."""

import subprocess
import sys


def list_loaded_modules(*commands):
    """Run `commands` in a new interpreter, and return the names of the modules that it then has."""
    code = f"import sys; from hgclr_dist.cli import app; [app(c) for c in {commands!r}]; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return set(result.stdout.split())


def test_predict_and_evaluate_load_neither_ray_nor_deepspeed(trained_run, source):
    model = str(trained_run)
    modules = list_loaded_modules(["predict", model, "--text", "key0"], ["evaluate", model, str(source)])
    assert "torch" in modules
    assert not modules & {"ray", "deepspeed"}


def test_help_loads_no_large_library():
    modules = list_loaded_modules(["train", "--help"])
    assert "hgclr_dist.cli" in modules
    assert not modules & {"torch", "numpy", "transformers", "fsspec"}
