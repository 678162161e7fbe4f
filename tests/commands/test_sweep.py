import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hgclr_dist import Config, UserError
from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.commands import sweep
from hgclr_dist.storage.path import StoragePath
from tests.support import samples


def run_sweep_command(command, config, *arguments):
    recipe_path = Path(f"{config.out}.yaml")
    recipe_path.write_text(yaml.safe_dump(config.get_explicit_settings()))
    command_line = [sys.executable, "-m", "hgclr_dist", command, recipe_path, *arguments]
    process = subprocess.run(command_line, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
    return process


def test_tune_extended_grid_reuses_trials_and_selects_best(config, tmp_path):
    train_settings = {"max_steps": 40, "learning_rate": 1e-9, "head_learning_rate": 1e-3}
    config = config.with_overrides(train=train_settings, cluster={"workers": 2})
    run_sweep_command("tune", config, "--grid", "train.learning_rate=1e-9")
    [first_trial] = (tmp_path / "run/trials").iterdir()
    original_metrics = (first_trial / "metrics.jsonl").read_bytes()
    process = run_sweep_command("tune", config, "--grid", "train.learning_rate=1e-9,3e-3")
    assert (first_trial / "metrics.jsonl").read_bytes() == original_metrics
    best_config = Config.load(tmp_path / "run/best.yaml")
    assert best_config.train == config.with_overrides(train={"learning_rate": 3e-3}).train
    assert best_config.method.model_fields_set == {"swap_weight"}
    assert len(process.stderr.splitlines()) == 3, process.stderr
    assert len(process.stdout.splitlines()) < 8, process.stdout
    for trial in (tmp_path / "run/trials").iterdir():
        scores = ModelMetadata.read(StoragePath(str(trial / "model"))).scores
        assert f"{100 * scores['macro_f1']:.2f}" in process.stdout


@pytest.mark.cluster
def test_ablate_random_masking_keeps_selector_fraction(config, tmp_path):
    method = {"view": "paper", "threshold": 0.3}
    config = config.with_overrides(train={"max_steps": 4}, method=method, cluster={"workers": 2})
    assert run_sweep_command("ablate", config, "--only", "random masking", "--seeds", "2").stdout.count("±") == 4
    [full_trial] = (tmp_path / "run/trials").glob("full*seed0")
    [random_trial] = (tmp_path / "run/trials").glob("random*seed0")
    kept_fraction = sum(record["kept"] for record in samples.read_records(full_trial)) / 4
    assert Config.load(random_trial / "config.yaml").method.keep_share == pytest.approx(kept_fraction, abs=1e-3)


def test_trial_configs_keep_explicitness_and_directory_names():
    config = Config.load(data="/data", out="/sweep", source={"dev_share": 0.1}, train={"seed": 4})
    trials = sweep.build_trial_configs(config, "no names", sweep.ABLATIONS["no names"], seed_count=2)
    assert [trial.out for trial in trials] == [f"/sweep/trials/no-names-2cf858-seed{seed}" for seed in (4, 5)]
    expected = {"source": {"dev_share": 0.1}, "model": {}, "method": {"names": False}, "train": {"seed": 5}}
    assert trials[1].get_explicit_settings().items() >= expected.items()


@pytest.mark.parametrize(
    ("grid", "message"),
    [({"method.temprature": [1]}, "Did you mean 'method.temperature'"), ({"train.seed": [1, "x"]}, "cannot be 'x'")],
)
def test_tune_invalid_grid_is_rejected_before_any_trial(config, tmp_path, grid, message):
    with pytest.raises(UserError, match=message):
        sweep.run_grid_search(config, grid)
    assert not (tmp_path / "run").exists()
