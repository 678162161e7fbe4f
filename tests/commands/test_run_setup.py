import shutil
from pathlib import Path

import fsspec
import pytest
import yaml

from hgclr_dist import Config, UserError, train
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.commands.run_setup import set_up_run
from hgclr_dist.storage.path import StoragePath
from tests.support import samples

STORED_ROOT = Path(__file__).parents[1] / "stored"
STORED_RUN = RunDirectory(StoragePath("memory://stored/run"))


def set_up(config):
    return set_up_run(config, RunDirectory(StoragePath(config.out)))


@pytest.fixture
def stored_config():
    """Mount a run of release 0.2, which has three steps per epoch, and return its settings without limits."""
    filesystem = fsspec.filesystem("memory")
    filesystem.put(str(STORED_ROOT / "2"), "/stored", recursive=True)
    yield Config.load(STORED_RUN.config_file.url, train={"max_epochs": None, "max_steps": None})
    filesystem.rm("/stored", recursive=True)


def write_stored_limits(max_epochs, max_steps):
    settings = yaml.safe_load(STORED_RUN.config_file.read_bytes())
    settings["train"] |= {"max_epochs": max_epochs, "max_steps": max_steps}
    STORED_RUN.config_file.write_atomically(yaml.safe_dump(settings).encode())


def test_resume_unset_setting_takes_default_of_stored_release(stored_config):
    run = set_up(stored_config)
    assert run.config.method.swap_weight == 0
    STORED_RUN.write_config(run.config)
    assert set_up(Config.load(STORED_RUN.config_file.url)).resume_signature == run.resume_signature


@pytest.mark.parametrize("swap_weight", [1.0, None])
def test_resume_explicit_setting_is_compared_with_stored_signature(stored_config, swap_weight):
    with pytest.raises(UserError, match=f"method.swap_weight was 0, not {swap_weight}"):
        set_up(stored_config.with_overrides(method={"swap_weight": swap_weight}))
    assert set_up(stored_config).method.swap_weight == 0


@pytest.mark.parametrize(
    ("stored_limits", "requested_limits", "expected_steps"),
    [
        ((None, None), {}, 9),
        ((None, 600), {"max_steps": 600}, 9),
        ((None, 7), {"max_steps": 7}, 7),
        ((100, 600), {"max_steps": 600}, 300),
        ((100, None), {}, 300),
        ((None, 600), {"max_steps": 601}, 601),
        ((None, None), {"max_steps": 20}, 20),
        ((None, 600), {"max_steps": 600, "max_epochs": 50}, 150),
    ],
)
def test_resume_stored_run_keeps_schedule_until_limit_changes(
    stored_config, stored_limits, requested_limits, expected_steps
):
    write_stored_limits(*stored_limits)
    config = stored_config.with_overrides(train=requested_limits)
    run = set_up(config)
    assert run.schedule.total_steps == expected_steps
    STORED_RUN.write_config(run.config)
    assert set_up(config).schedule.total_steps == expected_steps


def test_resume_stored_run_without_limits_keeps_default_schedule(stored_config):
    """An explicit epoch limit would replace the shorter default of a warm start."""
    write_stored_limits(max_epochs=None, max_steps=None)
    assert set_up(stored_config).config.train.max_epochs is None


def test_resume_inherited_source_settings_are_written_to_config(config, tmp_path):
    documents_file = samples.write_json_lines(tmp_path / "documents.jsonl", samples.generate_documents(100))
    config = config.with_overrides(data=documents_file, train={"max_steps": 1})
    train(config.with_overrides(source={"dev_share": 0.3}))
    with pytest.raises(UserError, match="documents or labels differ"):
        set_up(config.with_overrides(source={"dev_share": 0.1}))
    train(config.with_overrides(train={"max_steps": 2}))
    written_config = Config.load(Path(config.out, "config.yaml"))
    assert written_config.source.dev_share == 0.3
    assert set_up(written_config).config == written_config


@pytest.mark.parametrize("encoder", [None, "", "{bert}", "{trained}/model"])
def test_init_from_unset_or_ancestral_encoder_uses_initial_model(config, trained_run, encoders, encoder):
    encoder = encoder and encoder.format(bert=encoders["bert"], trained=trained_run)
    run = set_up(config.with_overrides(init_from=trained_run, model={"encoder": encoder}))
    assert run.encoder_name == str(trained_run / "model")


def test_init_from_chain_accepts_only_its_own_encoders(config, trained_run, encoders, tmp_path):
    second_config = config.with_overrides(init_from=trained_run, out=tmp_path / "second", train={"max_steps": 1})
    train(second_config)
    config = config.with_overrides(init_from=second_config.out)
    for encoder in (encoders["bert"], trained_run / "model"):
        assert set_up(config.with_overrides(model={"encoder": encoder})).encoder_name == f"{second_config.out}/model"
    unrelated_encoder = {"encoder": encoders["roberta"]}
    with pytest.raises(UserError, match=f"--model.encoder is {encoders['roberta']}"):
        set_up(config.with_overrides(model=unrelated_encoder))
    resumed_run = set_up(second_config.with_overrides(model=unrelated_encoder))
    assert resumed_run.encoder_name == str(trained_run / "model")


def test_init_from_model_without_run_rejects_other_encoder(config, trained_run, tmp_path):
    model_directory = shutil.copytree(trained_run / "model", tmp_path / "copy/model")
    with pytest.raises(UserError, match=r"--model\.encoder ''"):
        set_up(config.with_overrides(init_from=model_directory))
