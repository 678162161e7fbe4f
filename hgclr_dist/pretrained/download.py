"""Finds or downloads Hugging Face model directories."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from hgclr_dist.errors import UserError, get_first_line
from hgclr_dist.storage.path import StoragePath

# Pickled weights and code are never loaded, so they are not downloaded.
MODEL_FILE_PATTERNS = [
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "sentencepiece.bpe.model",
]
MAX_SOCKET_TIMEOUT_SECONDS = 2**31 // 1000  # A larger HF_HUB_ETAG_TIMEOUT, meant as no limit, fails every request.


def download_model(name: str) -> Path:
    """Return a local directory for a Hugging Face name, a directory or an fsspec URL."""
    path = StoragePath(name)
    if path.local_path is None:
        files = [file for file in path.list_directory() if _is_model_file(file)]
        directory = _download_files(tuple((file, file.get_version()) for file in files))
    elif path.local_path.exists():
        directory = path.local_path
    else:
        directory = _download_from_hub(name)
    if not (directory / "config.json").is_file():
        raise UserError(f"{path} has no config.json, so it is not a Hugging Face model directory.")
    return directory


def _is_model_file(file: StoragePath) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in MODEL_FILE_PATTERNS)


@cache
def _download_files(versioned_files: tuple[tuple[StoragePath, str], ...]) -> Path:
    """Download each version of a remote directory once for the life of the process."""
    directory = Path(tempfile.mkdtemp(prefix="hgclr-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    for file, _ in versioned_files:
        file.download(directory / file.name)
    return directory


def _download_from_hub(name: str) -> Path:
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_SOCKET_TIMEOUT_SECONDS)
    try:
        if isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            with suppress(FileNotFoundError):  # An interrupted download leaves the cached snapshot incomplete.
                return Path(snapshot_download(name, allow_patterns=MODEL_FILE_PATTERNS, local_files_only=True))
        return Path(snapshot_download(name, allow_patterns=MODEL_FILE_PATTERNS))
    except Exception as error:  # The hub client's errors share no type.
        cause = get_first_line(error)
        raise UserError(f"The encoder {name!r} is not a local directory, and the download failed: {cause}") from None


def resolve_model_name(name: str) -> str:
    """Return a name that identifies the same model from any working directory."""
    local_path = StoragePath(name).local_path
    return str(local_path) if local_path and local_path.exists() else name


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return the content of a model's config.json."""
    try:
        return json.loads((directory / "config.json").read_bytes())
    except ValueError as error:
        raise UserError(f"{directory / 'config.json'} is not valid JSON: {error}") from None


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and its reports on newly initialized heads within the context."""
    from transformers.utils import logging

    original_verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(original_verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
