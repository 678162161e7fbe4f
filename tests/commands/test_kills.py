"""Kills the driver or its workers at random times, half of them while a checkpoint is being written."""

import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from hgclr_dist import train
from tests.support import samples, workers
from tests.support.processes import TrainingProcess, count_logged_steps, filter_running, read_weight_files, wait_until


def is_writing_checkpoint(run_directory):
    with suppress(FileNotFoundError):  # The run deletes old checkpoints concurrently.
        return any(Path(run_directory).glob("checkpoints/*/.*.draft"))
    return False


def start_training(config):
    process = workers.CONTEXT.Process(target=train, args=(config,))
    process.start()
    return process


def train_and_kill(config, rng, *, during_write):
    target_step = count_logged_steps(config.out) + 2
    process = start_training(config)
    wait_until(lambda: count_logged_steps(config.out) >= target_step or not process.is_alive())
    time.sleep(rng.uniform(0, 0.05))
    while during_write and process.is_alive() and not is_writing_checkpoint(config.out):
        pass
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)


def test_train_killed_twenty_times_equals_reference_run(config):
    schedule = {"max_steps": 150, "max_epochs": 99, "checkpoint_every": 1, "eval_every": 5, "patience": 99}
    config = config.with_overrides(train=schedule)
    reference_config = config.with_overrides(out=f"{config.out}-reference", train={"checkpoint_every": None})
    rng = random.Random(0)
    for kill_index in range(20):
        train_and_kill(config, rng, during_write=kill_index % 2 == 1)
    for run_config in (config, reference_config):
        process = start_training(run_config)
        process.join()
        assert process.exitcode == 0
    assert read_weight_files(config.out) == read_weight_files(reference_config.out)
    assert [record["step"] for record in samples.read_records(Path(config.out))] == list(range(1, 151))
    assert not list(Path(config.out).rglob("*.draft"))


def kill_during_attempt(training, run_directory, rng, attempt_index, *, kill_driver):
    training.wait_until(lambda: training.read_log().count("2 CPU workers") > attempt_index)
    target_step = count_logged_steps(run_directory) + 6
    training.wait_until(lambda: count_logged_steps(run_directory) >= target_step)
    ray_workers = training.find_descendants("RayTrainWorker")
    process = training.driver if kill_driver else rng.choice(ray_workers)
    time.sleep(rng.uniform(0, 0.5))
    while rng.random() < 0.999 and not is_writing_checkpoint(run_directory):
        pass
    process.kill()


@pytest.mark.cluster
def test_ray_workers_and_driver_killed_twenty_times_equal_reference_run(config, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # One thread per worker, as in the reference run.
    schedule = {"max_epochs": 1000, "checkpoint_every": 2, "eval_every": 20, "patience": 1000, "decay": False}
    config = config.with_overrides(train=schedule, cluster={"workers": 2})
    rng = random.Random(0)
    for driver_index in range(5):
        with TrainingProcess(config) as training:
            for attempt_index in range(4):
                kill_during_attempt(training, config.out, rng, attempt_index, kill_driver=attempt_index == 3)
            wait_until(lambda: not training.find_descendants("RayTrainWorker"), 30)
            if driver_index == 0:  # Two of Ray's agents take a minute to detect that their head has died.
                wait_until(lambda: not filter_running(training.known_processes), 150)

    config = config.with_overrides(train={"max_steps": (count_logged_steps(config.out) // 20 + 2) * 20})
    with TrainingProcess(config) as training:
        assert training.driver.wait(180) == 0, training.read_log()
    reference_config = config.with_overrides(out=f"{config.out}-reference", train={"checkpoint_every": None})
    workers.run_on_workers(2, workers.train_under_torchrun, reference_config)
    assert read_weight_files(config.out) == read_weight_files(reference_config.out)
