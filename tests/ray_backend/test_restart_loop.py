"""`hgclr train` on a private Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hgclr_dist import prepare
from tests.support import samples, workers
from tests.support.processes import TrainingProcess, count_logged_steps, filter_running, read_weight_files, wait_until

UNBOUNDED_SCHEDULE = {"max_epochs": 1000, "eval_every": 10_000}


def assert_ray_is_private(training):
    sockets = [connection for process in training.list_descendants() for connection in process.net_connections()]
    endpoints = [endpoint for connection in sockets for endpoint in (connection.laddr, connection.raddr) if endpoint]
    assert sum(connection.status == "LISTEN" for connection in sockets) > 5
    assert {endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints} <= {"127.0.0.1", "::1"}
    [dashboard] = training.find_descendants("dashboard.py")  # This process would query the cloud metadata addresses.
    assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").is_file()
    assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_supervisor_modules_do_not_import_torch():
    modules = "hgclr_dist.ray_backend.supervisor, hgclr_dist.ray_backend.train_job"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_private_ray_after_worker_kill_and_sigint_equals_reference_run(config, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # One thread per worker, as in the reference run.
    schedule = UNBOUNDED_SCHEDULE | {"checkpoint_every": 10, "decay": False}
    config = config.with_overrides(train=schedule, cluster={"workers": 2})
    with TrainingProcess(config) as training:
        training.wait_until(lambda: count_logged_steps(config.out) > 25)
        assert_ray_is_private(training)
        training.find_descendants("RayTrainWorker")[-1].kill()
        training.wait_until(lambda: "Resuming from step" in training.read_log())
        processes = training.list_descendants()
        os.killpg(training.driver.pid, signal.SIGINT)
        assert training.driver.wait(60) == 130
        wait_until(lambda: not filter_running(processes), 10)
        assert "Stopping after a checkpoint" in training.read_log()
        assert len(training.read_log().splitlines()) < 20, training.read_log()

    config = config.with_overrides(train={"max_steps": count_logged_steps(config.out) + 1})
    reference_config = config.with_overrides(out=f"{config.out}-reference")
    workers.run_on_workers(2, workers.train_under_torchrun, config)
    workers.run_on_workers(2, workers.train_under_torchrun, reference_config)
    assert read_weight_files(config.out) == read_weight_files(reference_config.out)


@pytest.mark.cluster
def test_corrupt_shard_on_one_worker_ends_run_without_restart(config, tmp_path, monkeypatch):
    monkeypatch.setattr("hgclr_dist.data.prepare.DOCUMENTS_PER_SHARD", 20)
    prepare(config.with_overrides(data=samples.write_corpus(tmp_path / "source"), out=tmp_path / "data"))
    (tmp_path / "data/dev-000002.tar").write_bytes(b"")  # Only rank 1 evaluates these documents.
    with TrainingProcess(config.with_overrides(data=tmp_path / "data", cluster={"workers": 2})) as training:
        assert training.driver.wait(180) == 2
        log = training.read_log()
    assert "dev-000002.tar is corrupt" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert "Restarting" not in log


@pytest.mark.cluster
def test_repeated_worker_crash_ends_run_after_three_attempts(config):
    with TrainingProcess(config.with_overrides(train=UNBOUNDED_SCHEDULE, cluster={"address": "local"})) as training:
        for attempt_index in range(3):
            training.wait_until(lambda count=attempt_index: training.read_log().count("1 CPU worker") > count)
            training.find_descendants("RayTrainWorker")[0].kill()
        assert training.driver.wait(60) == 1
        assert "failed 3 times without progress" in training.read_log()
