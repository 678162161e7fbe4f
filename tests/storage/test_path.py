from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from hgclr_dist import UserError, train
from hgclr_dist.errors import StorageUnavailableError
from hgclr_dist.storage import retry
from hgclr_dist.storage.path import StoragePath


def test_train_with_credentials_in_url_reveals_them_nowhere(config, source, capfd):
    remote_source = StoragePath("memory://name:hunter2@host/source")
    for file in source.iterdir():
        (remote_source / file.name).upload(file)
    train(config.with_overrides(data=remote_source.url, train={"max_steps": 1}))
    with pytest.raises(UserError) as error:
        train(config.with_overrides(data="memory://name:hunter2@host/absent?signature=hunter2"))
    assert "hunter2" not in str([error.value, capfd.readouterr()])
    assert all(b"hunter2" not in file.read_bytes() for file in Path(config.out).rglob("*") if file.is_file())


def test_is_file_with_symbolic_link_is_true(tmp_path):
    (tmp_path / "target").write_text("content")
    (tmp_path / "link").symlink_to(tmp_path / "target")
    assert StoragePath(str(tmp_path / "link")).is_file()


def test_upload_with_failure_keeps_old_content(tmp_path):
    file = StoragePath(str(tmp_path / "file"))
    file.write_atomically(b"old")
    with pytest.raises(UserError, match="Cannot write"):
        file.upload(tmp_path / "absent")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.fixture
def call_remote(monkeypatch):
    """A function that calls a remote file system, which raises the listed errors before it responds."""
    monkeypatch.setattr(retry, "_connected_filesystems", set())
    monkeypatch.setattr(retry, "MAX_BACKOFF_SECONDS", 0)

    def call_after_errors(errors):
        def respond():
            if errors:
                raise errors.pop()
            return "response"

        return retry.call_with_retry(MemoryFileSystem(), respond, "read file")

    return call_after_errors


def test_retry_applies_only_after_first_response(call_remote):
    with pytest.raises(StorageUnavailableError, match="Cannot read file: reset"):
        call_remote([ConnectionError("reset")])
    call_remote([])
    assert call_remote([ConnectionError("reset")] * 3) == "response"


def test_retry_after_timeout_raises_last_error(call_remote, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0)
    call_remote([])
    with pytest.raises(StorageUnavailableError):
        call_remote([ConnectionError("reset")] * 3)


@pytest.mark.parametrize("error", [PermissionError("denied"), FileNotFoundError()])
def test_retry_with_permanent_error_fails_immediately(call_remote, error):
    call_remote([])
    with pytest.raises(UserError, match="Cannot read file"):
        call_remote([error])
