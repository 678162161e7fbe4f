"""A lock that allows one writer for each run or dataset."""

import json
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from hgclr_dist.errors import UserError
from hgclr_dist.storage.path import StoragePath

LOCK_NAME = "lock.json"
HEARTBEAT_SECONDS = 3.0
MAX_MISSED_HEARTBEATS = 6


class LeaseLock:
    """Locks a directory. Object stores have no locks, so the holder renews a lease by rewriting a small file."""

    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self._file = directory / LOCK_NAME
        self._token = uuid.uuid4().hex
        self._is_lost = False
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._renew_lease, daemon=True)

    def __enter__(self) -> Self:
        while not self._file.create_exclusively(self._build_lease()):
            if self._is_holder_alive():
                raise self._build_error()
            self._file.remove()
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(UserError):
            if self._is_owner():
                self._file.remove()

    def validate_held(self, *, refresh: bool = False) -> None:
        """Raise `UserError` if another process has taken the lock. With `refresh`, read the lock file to find out."""
        if self._is_lost or (refresh and not self._is_owner()):
            raise self._build_error()

    def _build_error(self) -> UserError:
        return UserError(f"Another run is writing to {self._directory}. Wait for it to end, or choose another --out.")

    def _build_lease(self) -> bytes:
        lease = {"token": self._token, "space": _get_pid_namespace_id(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(lease).encode()

    def _read_lease(self) -> bytes:
        return self._file.read_bytes() if self._file.is_file() else b""

    def _is_owner(self) -> bool:
        return self._token.encode() in self._read_lease()

    def _is_holder_alive(self) -> bool:
        lease = self._read_lease()
        with suppress(ValueError, KeyError):
            holder = json.loads(lease)
            is_visible = holder["space"] and holder["space"] == _get_pid_namespace_id()
            if is_visible and not Path(f"/proc/{holder['pid']}").exists():
                return False
        # Clocks differ between machines, so this waits for the file to change and ignores its timestamp.
        deadline = time.monotonic() + MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 6)
            new_lease = self._read_lease()
            if new_lease != lease:
                return bool(new_lease)
        return False

    def _renew_lease(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS) and not self._is_lost:
            with suppress(UserError):  # The holder's own writes report a full disk or an outage with more context.
                self._is_lost = not self._is_owner()
                if not self._is_lost:
                    self._file.write_atomically(self._build_lease())


def _get_pid_namespace_id() -> str | None:
    """Return an id for the set of processes that this one can see, or None if the system provides none."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot_id + str(Path("/proc/self/ns/pid").readlink())
    return None
