"""Paths on any fsspec file system."""

import glob
import io
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, override

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from hgclr_dist.errors import UserError, redact_credentials
from hgclr_dist.storage.retry import call_with_retry

TEMPORARY_SUFFIX = ".draft"
READ_BUFFER_BYTES = 2**16

type Operation[Result] = Callable[[AbstractFileSystem, str], Result]


@dataclass(frozen=True)
class StoragePath:
    """A local or remote file or directory. Its string form has no credentials."""

    url: str

    def __str__(self) -> str:
        return redact_credentials(self.url)

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        """The last component."""
        return self.url.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "StoragePath":
        """The absolute path of the containing directory."""
        return StoragePath(self.absolute().url.rstrip("/").rpartition("/")[0] or "/")

    @property
    def local_path(self) -> Path | None:
        """The absolute path, if it is on the local file system."""
        filesystem, path = self._resolve_filesystem()
        return Path(path) if isinstance(filesystem, LocalFileSystem) else None

    def absolute(self) -> "StoragePath":
        """Return a path that does not depend on the working directory."""
        return StoragePath(str(self.local_path or self.url))

    def _resolve_filesystem(self) -> tuple[AbstractFileSystem, str]:
        try:
            # Other processes write to a run, so a cached listing would be stale.
            return fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open {self}: {error}") from None

    def _call_with_retry[Result](self, verb: str, operation: Operation[Result]) -> Result:
        filesystem, path = self._resolve_filesystem()
        return call_with_retry(filesystem, lambda: operation(filesystem, path), f"{verb} {self}")

    def _get_type(self) -> str | None:
        def read_type(filesystem: AbstractFileSystem, path: str) -> str | None:
            if isinstance(filesystem, LocalFileSystem):
                path = os.path.realpath(path)
            with suppress(FileNotFoundError, NotADirectoryError):  # fsspec's isfile would also hide an outage.
                return filesystem.info(path)["type"]
            return None

        return self._call_with_retry("access", read_type)

    def is_file(self) -> bool:
        """Return whether this is an existing file, or a link to one."""
        return self._get_type() == "file"

    def get_version(self) -> str:
        """Return a hash of the file's metadata, which changes when the file is replaced."""
        return self._call_with_retry("access", lambda filesystem, path: filesystem.ukey(path))

    def list_directory(self) -> list["StoragePath"]:
        """Return the directory's entries, sorted by name. A missing directory has none."""

        def list_names(filesystem: AbstractFileSystem, path: str) -> list[str]:
            entries = filesystem.ls(path, detail=False)
            return sorted(StoragePath(entry).name for entry in entries if entry.rstrip("/") != path)

        if self._get_type() != "directory":
            return []
        return [self / name for name in self._call_with_retry("list", list_names)]

    def list_files_recursively(self) -> list["StoragePath"]:
        """Return the files at any depth, or this path if it is a file."""
        return self._list_paths(lambda filesystem, path: filesystem.find(path))

    def expand_glob(self) -> list["StoragePath"]:
        """Return the files that match this pattern, or none if it has no wildcard."""

        def find_files(filesystem: AbstractFileSystem, path: str) -> list[str]:
            return [name for name, info in filesystem.glob(path, detail=True).items() if info["type"] != "directory"]

        return self._list_paths(find_files) if glob.has_magic(self.url) else []

    def _list_paths(self, operation: Operation[list[str]]) -> list["StoragePath"]:
        _, path = self._resolve_filesystem()
        protocol = "" if self.local_path else self.url.rstrip("/").removesuffix(path)
        return [StoragePath(protocol + name) for name in sorted(self._call_with_retry("list", operation))]

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        return self._call_with_retry("read", lambda filesystem, path: filesystem.cat_file(path))

    def open(self) -> IO[bytes]:
        """Open the file for reading. A remote read continues at the same offset after a connection failure."""
        if self.local_path:
            return self._call_with_retry("read", lambda _, path: Path(path).open("rb"))
        return io.BufferedReader(_RetryingReader(self), READ_BUFFER_BYTES)

    def download(self, destination: Path) -> None:
        """Copy the file to the local file system."""
        self._call_with_retry("read", lambda filesystem, path: filesystem.get_file(path, str(destination)))

    def write_atomically(self, content: bytes) -> None:
        """Replace the file, so that a reader sees either the old content or all of the new."""
        self._replace_file(lambda filesystem, path: filesystem.pipe_file(path, content))

    def upload(self, source: Path) -> None:
        """Replace the file atomically with a copy of a local one."""
        self._replace_file(lambda filesystem, path: filesystem.put_file(str(source), path))

    def _replace_file(self, write: Operation[None]) -> None:
        def write_and_rename(filesystem: AbstractFileSystem, path: str) -> None:
            target = Path(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            for stale_path in target.parent.glob(f".{target.name}.*{TEMPORARY_SUFFIX}"):  # From a killed process.
                stale_path.unlink(missing_ok=True)
            temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
            try:
                write(filesystem, str(temporary_path))
                with temporary_path.open("rb") as file:
                    os.fsync(file.fileno())
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)

        # An object store's uploads are already atomic.
        self._call_with_retry("write", write_and_rename if self.local_path else write)

    def create_exclusively(self, content: bytes) -> bool:
        """Write a small file unless it exists, and return whether it was written."""

        def create_file(filesystem: AbstractFileSystem, path: str) -> bool:
            if isinstance(filesystem, LocalFileSystem):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                with filesystem.open(path, "xb") as file:
                    file.write(content)
                return True
            return False

        return self._call_with_retry("write", create_file)

    def validate_writable(self) -> None:
        """Raise `UserError` if this is a local path that cannot be created. Nothing is written."""
        if local_path := self.local_path:
            ancestor = next(path for path in (local_path, *local_path.parents) if path.exists())
            if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
                raise UserError(f"Cannot write {self}: {ancestor} is not a writable directory.")

    def remove(self) -> None:
        """Delete the file or directory, if it exists."""
        if path_type := self._get_type():
            is_directory = path_type == "directory"
            self._call_with_retry("remove", lambda filesystem, path: filesystem.rm(path, recursive=is_directory))


class _RetryingReader(io.RawIOBase):
    def __init__(self, path: StoragePath) -> None:
        self._path = path
        self._position = 0
        self._file = path._call_with_retry("read", lambda filesystem, name: filesystem.open(name, "rb"))

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        self._position = origin + offset
        return self._position

    @override
    def readinto(self, buffer: Any) -> int:
        def read_at_position(_filesystem: AbstractFileSystem, _path: str) -> bytes:
            self._file.seek(self._position)
            return self._file.read(len(buffer))

        content = self._path._call_with_retry("read", read_at_position)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
