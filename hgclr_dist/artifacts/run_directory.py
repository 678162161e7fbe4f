"""A run's directory and its manifest."""

import uuid
from contextlib import suppress
from typing import Annotated, Any

import yaml
from pydantic import Field

from hgclr_dist.artifacts.checkpoint import Checkpoint, TrainerState, list_checkpoints
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.manifest import ManifestFormat, StoredModel
from hgclr_dist.artifacts.migrations import migrate_run
from hgclr_dist.artifacts.model_metadata import is_model
from hgclr_dist.config.schema import Config, flatten_dict
from hgclr_dist.errors import CorruptFileError, UserError
from hgclr_dist.storage.lock import LOCK_NAME
from hgclr_dist.storage.path import TEMPORARY_SUFFIX, StoragePath

RUN_FORMAT = ManifestFormat("run.json", "hgclr run", 3)
DATASET_CHANGED = "the dataset's documents or labels differ"
MUTABLE_ON_RESUME = {
    "max_epochs",
    "max_steps",
    "patience",
    "eval_every",
    "micro_batch_size",
    "checkpoint_every",
    "checkpoint_minutes",
}

ResumeSignature = dict[str, Any]
"""The dataset's fingerprint, and by their dotted names the settings that must not change when a run resumes."""


def build_resume_signature(config: Config, dataset: Dataset) -> ResumeSignature:
    """Return the signature of a run with these settings and this dataset."""
    settings = config.to_redacted_dict()
    train = {name: value for name, value in settings["train"].items() if name not in MUTABLE_ON_RESUME}
    sections = {"model": settings["model"], "method": settings["method"], "train": train}
    return {"dataset": dataset.fingerprint, "init_from": settings["init_from"]} | flatten_dict(sections)


class RunManifest(StoredModel):
    """The content of run.json."""

    id: Annotated[str, Field(alias="id")]
    resume_signature: Annotated[ResumeSignature, Field(alias="identity")]
    """Empty while the run's source is being prepared."""
    defaults: Annotated[dict[str, Any], Field(alias="defaults")] = Field(default_factory=dict)
    """Values for the settings that had other defaults in the release that started the run."""
    implicit_max_epochs: Annotated[int | None, Field(alias="implicit_max_epochs")] = None
    """An epoch limit that this release also applied to an explicit `max_steps`."""


class RunDirectory:
    """The files of a run."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self.manifest_file = path / RUN_FORMAT.file_name
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.report_file = path / "report.html"
        self.diagnostics_file = path / "insights.json"
        self.model_directory = path / "model"
        self.checkpoint_root = path / "checkpoints"
        self.dataset_directory = path / "prepared"

    def read_manifest(self) -> RunManifest:
        """Return the run's manifest."""
        return RUN_FORMAT.read(
            self.manifest_file, lambda version, fields: RunManifest.model_validate(migrate_run(version, fields))
        )

    def write_manifest(self, resume_signature: ResumeSignature) -> None:
        """Mark the directory as a new run."""
        RUN_FORMAT.write(self.path, RunManifest(id=uuid.uuid4().hex, resume_signature=resume_signature).model_dump())

    def write_config(self, config: Config) -> None:
        """Write all settings as a recipe, without credentials."""
        content = yaml.safe_dump(config.to_redacted_dict(), sort_keys=False, allow_unicode=True)
        self.config_file.write_atomically(content.encode())

    def read_state(self) -> TrainerState:
        """Return the state in the newest readable checkpoint, or the initial state."""
        for directory in list_checkpoints(self.checkpoint_root):
            with suppress(CorruptFileError):
                return Checkpoint.open(directory).state
        return TrainerState()

    def has_results(self) -> bool:
        """Return whether the run has a model or a checkpoint."""
        return is_model(self.model_directory) or bool(list_checkpoints(self.checkpoint_root))

    def validate_usable(self) -> None:
        """Raise `UserError` if the path contains something other than a run."""
        names = [path.name for path in self.path.list_directory()]
        has_files = any(name != LOCK_NAME and not name.endswith(TEMPORARY_SUFFIX) for name in names)
        if self.path.is_file() or (has_files and not self.manifest_file.is_file()):
            raise UserError(f"{self.path} already exists and is not a run. Choose another --out.")

    def validate_signature(self, stored: ResumeSignature, requested: ResumeSignature) -> None:
        """Raise `UserError` with the differences between two signatures, if there are any."""
        differences = [
            DATASET_CHANGED if name == "dataset" else f"{name} was {stored.get(name)}, not {requested.get(name)}"
            for name in stored | requested
            if stored.get(name) != requested.get(name)
        ]
        if differences:
            raise self.build_mismatch_error(differences)

    def build_mismatch_error(self, differences: list[str]) -> UserError:
        """Return the error for a command that does not match the stored run."""
        return UserError(
            f"{self.path} contains a different run: {'; '.join(differences)}. Revert that, or choose another --out."
        )
