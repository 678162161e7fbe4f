import json

import pytest

from hgclr_dist import UserError
from hgclr_dist.storage import lock
from hgclr_dist.storage.path import StoragePath

OTHER_LEASE = json.dumps({"token": "other", "space": "other machine", "pid": 1, "time": 0})


def test_lock_with_expired_lease_is_acquired(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    lock_file = tmp_path / lock.LOCK_NAME
    lock_file.write_text(OTHER_LEASE)
    with lock.LeaseLock(StoragePath(str(tmp_path))):
        assert lock_file.read_text() != OTHER_LEASE
    assert not lock_file.exists()


def test_lock_after_takeover_raises_and_keeps_new_lease(tmp_path):
    lock_file = tmp_path / lock.LOCK_NAME
    with lock.LeaseLock(StoragePath(str(tmp_path))) as lease_lock:
        lease_lock.validate_held(refresh=True)
        lock_file.write_text(OTHER_LEASE)
        with pytest.raises(UserError, match="Another run"):
            lease_lock.validate_held(refresh=True)
    assert lock_file.read_text() == OTHER_LEASE
