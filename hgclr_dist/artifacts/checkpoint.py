"""Checkpoints: unsharded tensors in safetensors files, which load at any world size and ZeRO stage."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Self

import safetensors.torch
from pydantic import Field
from torch import Tensor

from hgclr_dist.artifacts.manifest import Fields, ManifestFormat, StoredModel
from hgclr_dist.artifacts.migrations import migrate_checkpoint, migrate_tensor_name
from hgclr_dist.errors import CorruptFileError, UserError
from hgclr_dist.storage.path import StoragePath

CHECKPOINT_FORMAT = ManifestFormat("checkpoint.json", "hgclr checkpoint", 2)

TensorGroups = dict[str, dict[str, Tensor]]
"""The weights and each of Adam's moments, by parameter name."""


class TrainerState(StoredModel):
    """A run's position and its early-stopping state."""

    step: Annotated[int, Field(alias="step")] = 0
    """The number of completed steps."""
    best_step: Annotated[int, Field(alias="best_step")] = 0
    best_score: Annotated[float, Field(alias="best_score")] = -1.0
    evaluations_since_best: Annotated[int, Field(alias="stale")] = 0

    def with_step(self, step: int) -> Self:
        """Return the state after `step` completed steps."""
        return self.model_copy(update={"step": step})

    def with_evaluation(self, score: float) -> Self:
        """Return the state after an evaluation at the current step."""
        if score > self.best_score:
            return self.model_copy(update={"best_step": self.step, "best_score": score, "evaluations_since_best": 0})
        return self.model_copy(update={"evaluations_since_best": self.evaluations_since_best + 1})


def _compute_digest(fields: Fields) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Checkpoint(StoredModel):
    """A checkpoint's directory and its manifest."""

    directory: StoragePath = Field(exclude=True)
    version: int = Field(default=CHECKPOINT_FORMAT.version, exclude=True)
    state: Annotated[TrainerState, Field(alias="progress")]
    resume_signature: Annotated[dict[str, Any], Field(alias="identity")]
    checksums: Annotated[dict[str, str], Field(alias="files")]
    """The SHA-256 of each tensor group's file."""

    @classmethod
    def open(cls, directory: StoragePath) -> "Checkpoint":
        """Read and verify a checkpoint's manifest."""
        file = directory / CHECKPOINT_FORMAT.file_name

        def parse_fields(version: int, fields: Fields) -> Checkpoint:
            if fields.pop("sha256", None) != _compute_digest(fields):
                raise CorruptFileError(f"{file} is corrupt.")
            return cls.model_validate(
                migrate_checkpoint(version, fields) | {"directory": directory, "version": version}
            )

        return CHECKPOINT_FORMAT.read(file, parse_fields)

    def load_tensors(self) -> TensorGroups:
        """Verify and return the tensors, under their current names."""
        groups = {}
        for group_name, checksum in self.checksums.items():
            file = self.directory / f"{group_name}.safetensors"
            content = file.read_bytes() if file.is_file() else b""
            if hashlib.sha256(content).hexdigest() != checksum:
                raise CorruptFileError(f"{file} is corrupt or missing.")
            tensors = safetensors.torch.load(content)
            groups[group_name] = {migrate_tensor_name(self.version, name): tensors[name] for name in tensors}
        return groups


def get_checkpoint_directory(root: StoragePath, step: int) -> StoragePath:
    """Return the directory of the checkpoint after `step` steps."""
    return root / f"step-{step:09d}"


def write_checkpoint(
    directory: StoragePath, state: TrainerState, resume_signature: dict[str, Any], groups: TensorGroups
) -> None:
    """Write the tensor files and then the manifest. Each group is removed from `groups` to free its memory."""
    directory.remove()
    checksums = {}
    for group_name in list(groups):
        content = safetensors.torch.save(groups.pop(group_name))
        (directory / f"{group_name}.safetensors").write_atomically(content)
        checksums[group_name] = hashlib.sha256(content).hexdigest()
    checkpoint = Checkpoint(directory=directory, state=state, resume_signature=resume_signature, checksums=checksums)
    fields = checkpoint.model_dump()
    CHECKPOINT_FORMAT.write(directory, fields | {"sha256": _compute_digest(fields)})


def _list_directories(root: StoragePath) -> list[StoragePath]:
    return [path for path in root.list_directory() if re.fullmatch(r"step-\d{9}", path.name)]


def list_checkpoints(root: StoragePath) -> list[StoragePath]:
    """Return the directories of the completely written checkpoints, newest first."""
    return [path for path in reversed(_list_directories(root)) if (path / CHECKPOINT_FORMAT.file_name).is_file()]


def prune_checkpoints(root: StoragePath, retained: list[StoragePath | None]) -> None:
    """Delete all checkpoints except `retained`. Each manifest goes first, so a partial deletion is never loaded."""
    for directory in _list_directories(root):
        if directory not in retained:
            (directory / CHECKPOINT_FORMAT.file_name).remove()
            directory.remove()


def load_checkpoint(root: StoragePath, notify: Callable[[str], None]) -> tuple[Checkpoint, TensorGroups] | None:
    """Return the newest intact checkpoint, or None if there are no checkpoints. `notify` is told of corrupt ones."""
    directories = list_checkpoints(root)
    for directory in directories:
        try:
            checkpoint = Checkpoint.open(directory)
            return checkpoint, checkpoint.load_tensors()
        except CorruptFileError as error:
            notify(f"{error} Trying the previous checkpoint.")
    if directories:
        raise UserError(f"Every checkpoint in {root} is corrupt. Restore one from a copy, or choose another --out.")
    return None
