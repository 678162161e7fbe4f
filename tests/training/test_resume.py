import errno
import os
import shutil
import signal
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
from fsspec.implementations.local import LocalFileSystem

from hgclr_dist import UserError, train
from hgclr_dist.commands.signal_handler import SignalHandler
from hgclr_dist.storage import lock
from hgclr_dist.training.events import StepCompleted
from tests.support import samples
from tests.support.processes import wait_until
from tests.support.workers import run_on_workers, train_under_torchrun
from tests.training.builders import load_newest_checkpoint

SCHEDULE = {"decay": False, "max_steps": 16, "eval_every": 4}


class RunState(NamedTuple):
    checkpoint_name: str
    tensor_files: dict[str, bytes]
    step_records: list[tuple[int, int, float]]


def read_run_state(run_directory):
    newest_checkpoint = max(Path(run_directory, "checkpoints").iterdir())
    files = [*newest_checkpoint.glob("*.safetensors"), Path(run_directory, "model/model.safetensors")]
    records = samples.read_records(Path(run_directory))
    step_records = [(record["step"], record["tokens"], record["loss"]) for record in records]
    return RunState(newest_checkpoint.name, {file.name: file.read_bytes() for file in files}, step_records)


def train_reference_run(config):
    """Train without interruption in another directory, and return the final state."""
    config = config.with_overrides(out=f"{config.out}-reference")
    train(config)
    return read_run_state(config.out)


def with_max_steps(config, max_steps):
    return config.with_overrides(train={"max_steps": max_steps})


def call_after_step(monkeypatch, step, callback):
    emit = SignalHandler.emit

    def emit_and_call(handler, event):
        emit(handler, event)
        if isinstance(event, StepCompleted) and event.record["step"] == step:
            callback()

    monkeypatch.setattr(SignalHandler, "emit", emit_and_call)


@pytest.fixture
def config(config):
    return config.with_overrides(train=SCHEDULE)


@pytest.fixture(scope="module")
def reference_state(base_config, tmp_path_factory):
    """The result of training with `config`."""
    return train_reference_run(base_config.with_overrides(out=tmp_path_factory.mktemp("run"), train=SCHEDULE))


@pytest.mark.parametrize("zero_stage", range(4))
def test_resume_on_two_workers_is_bit_identical(config, zero_stage):
    config = config.with_overrides(cluster={"zero_stage": zero_stage}, train={"max_steps": 8})
    reference_config = config.with_overrides(out=f"{config.out}-reference")
    for run_config in (reference_config, with_max_steps(config, 4), config):
        run_on_workers(2, train_under_torchrun, run_config)
    assert read_run_state(config.out) == read_run_state(reference_config.out)


def test_resume_with_changed_world_size_and_zero_stage_keeps_losses(config):
    config = config.with_overrides(model={"dropout": 0.0})
    for max_steps, world_size, zero_stage in [(4, 2, 1), (8, 3, 3), (12, 1, 0), (16, 3, 2)]:
        run_config = with_max_steps(config, max_steps).with_overrides(cluster={"zero_stage": zero_stage})
        run_on_workers(world_size, train_under_torchrun, run_config)
    expected = [pytest.approx(record, abs=2e-4) for record in train_reference_run(config).step_records]
    assert read_run_state(config.out).step_records == expected


@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_during_training_writes_resumable_checkpoint(config, monkeypatch, signal_number, exception_type):
    config = config.with_overrides(train={"decay": True})
    original_handler = signal.getsignal(signal_number)
    with monkeypatch.context() as patch, pytest.raises(exception_type):
        call_after_step(patch, 5, lambda: signal.raise_signal(signal_number))
        train(config)
    assert read_run_state(config.out).checkpoint_name == "step-000000006"
    assert signal.getsignal(signal_number) == original_handler
    train(config)
    assert read_run_state(config.out) == train_reference_run(config)


@pytest.mark.parametrize(
    ("settings", "previous_step"), [({"checkpoint_every": 7}, 14), ({"checkpoint_minutes": 1e-9}, 15)]
)
def test_periodic_checkpoints_retain_two_newest(config, settings, previous_step):
    train(config.with_overrides(train=settings))
    directories = sorted(Path(config.out, "checkpoints").iterdir())
    assert [directory.name for directory in directories] == [f"step-{previous_step:09d}", "step-000000016"]
    assert {file.suffix for file in directories[0].iterdir()} == {".safetensors", ".json"}


CORRUPTIONS = {
    "changed_byte": ("exp_avg.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?")),
    "missing_tensors": ("exp_avg.safetensors", Path.unlink),
    "edited_manifest": (
        "checkpoint.json",
        lambda file: file.write_text(file.read_text().replace('"step": 8', '"step": 9')),
    ),
    "unfinished_write": ("checkpoint.json", Path.unlink),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_with_corrupt_checkpoint_uses_previous(config, reference_state, capfd, corruption):
    train(with_max_steps(config, 8))
    file_name, corrupt_file = CORRUPTIONS[corruption]
    corrupt_file(Path(config.out, "checkpoints/step-000000008", file_name))
    train(config)
    stderr = capfd.readouterr().err
    assert "Resuming from step 4" in stderr
    assert (f"step-000000008/{file_name} is corrupt" in stderr) == (corruption != "unfinished_write")
    assert read_run_state(config.out) == reference_state


def test_checkpoint_write_on_full_disk_preserves_previous(config, reference_state, monkeypatch):
    pipe_file = LocalFileSystem.pipe_file

    def write_until_full(filesystem, path, content):
        if "step-000000008/.exp_avg" in path:
            pipe_file(filesystem, path, content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        pipe_file(filesystem, path, content)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*the same command resumes"):
        patch.setattr(LocalFileSystem, "pipe_file", write_until_full)
        train(config)
    checkpoint, _ = load_newest_checkpoint(config.out)
    assert checkpoint.state.step == 4
    train(config)
    assert read_run_state(config.out) == reference_state


def test_resume_with_changed_setting_or_source_is_rejected(config, source, tmp_path):
    config = config.with_overrides(data=shutil.copytree(source, tmp_path / "source"))
    train(with_max_steps(config, 4))
    with pytest.raises(UserError, match=r"method\.temperature was .*, not 0\.7; train\.batch_size was 16, not 8"):
        train(config.with_overrides(train={"batch_size": 8}, method={"temperature": 0.7}))
    train(config.with_overrides(train={"max_steps": 8, "micro_batch_size": 8}))
    assert read_run_state(config.out).checkpoint_name == "step-000000008"
    train_file = tmp_path / "source/train.jsonl"
    train_file.write_text(train_file.read_text().replace("animal > cat", "animal > dog", 1))
    with pytest.raises(UserError, match="documents or labels differ"):
        train(config)


def test_concurrent_run_in_same_directory_is_rejected(config, reference_state, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    errors = []

    def start_second_run():
        with pytest.raises(UserError, match="Another run is writing") as error:
            train(config)
        errors.append(error)

    call_after_step(monkeypatch, 2, start_second_run)
    train(config)
    assert len(errors) == 1
    assert read_run_state(config.out) == reference_state


def test_run_that_loses_its_lock_stops_at_next_step(config, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    lock_file = Path(config.out, lock.LOCK_NAME)
    heartbeat_ended = threading.Event()
    renew_lease = lock.LeaseLock._renew_lease

    def renew_lease_and_notify(lease_lock):
        renew_lease(lease_lock)
        heartbeat_ended.set()

    def overwrite_lease():
        """A renewal can race with one write, so `wait_until` repeats it."""
        lock_file.write_text('{"token": "other"}')
        return heartbeat_ended.is_set()

    monkeypatch.setattr(lock.LeaseLock, "_renew_lease", renew_lease_and_notify)
    call_after_step(monkeypatch, 2, lambda: wait_until(overwrite_lease))
    with pytest.raises(UserError, match="Another run is writing"):
        train(config)
    assert len(samples.read_records(Path(config.out))) == 2
