from pathlib import Path
from types import SimpleNamespace

import pytest

from hgclr_dist import Config
from hgclr_dist.cli import app
from hgclr_dist.ray_backend.job_submission import submit_job

ADDRESS = "http://127.0.0.1:9"


class FakeJobClient:
    """Records the submitted recipe, and reports a finished job."""

    def submit_job(self, entrypoint, runtime_env):
        self.entrypoint = entrypoint
        self.package_names = [Path(directory).name for directory in runtime_env["py_modules"]]
        self.config = Config.load(Path(runtime_env["working_dir"], entrypoint.split()[-1]))
        return "job-1"

    def get_job_info(self, job_id):
        return self.job

    def get_job_logs(self, job_id):
        return "a log line\n"


@pytest.fixture
def client(monkeypatch):
    fake_client = FakeJobClient()
    monkeypatch.setattr("ray.job_submission.JobSubmissionClient", lambda address: fake_client)
    return fake_client


def test_submit_sends_only_explicit_settings(client, capsys):
    train_command = ["train", "--data", "/shared/data", "--out", "/shared/run", "--source.dev-share", "0.1"]
    assert app(["submit", "--address", ADDRESS, "--detach", "--", *train_command]) == 0
    assert capsys.readouterr().out == "job-1\n"
    expected = Config.load(data="/shared/data", out="/shared/run", source={"dev_share": 0.1})
    assert client.config.get_explicit_settings() == expected.get_explicit_settings()
    assert "/shared" not in client.entrypoint
    assert client.package_names == ["hgclr_dist", "hgclr_kernels"]


@pytest.mark.parametrize(
    ("job_status", "driver_exit_code", "expected_status"),
    [("SUCCEEDED", 0, 0), ("FAILED", 2, 2), ("FAILED", -9, 1), ("STOPPED", None, 1)],
)
def test_submit_followed_job_returns_its_exit_status(client, capsys, job_status, driver_exit_code, expected_status):
    from ray.job_submission import JobStatus

    client.job = SimpleNamespace(status=JobStatus(job_status), driver_exit_code=driver_exit_code, message="")
    assert submit_job(Config.load(data="/shared/data", out="/shared/run"), ADDRESS, detach=False) == expected_status
    assert capsys.readouterr().err.startswith("a log line\n")
