"""What an exported model needs besides its Hugging Face files."""

from typing import Annotated, Self

from pydantic import Field, PlainSerializer, SkipValidation

from hgclr_dist.artifacts.manifest import ManifestFormat, StoredModel, StoredTaxonomy
from hgclr_dist.artifacts.migrations import migrate_model
from hgclr_dist.artifacts.records import Scores
from hgclr_dist.config.schema import Source
from hgclr_dist.errors import UserError
from hgclr_dist.storage.path import StoragePath

MODEL_FORMAT = ManifestFormat("hgclr.json", "hgclr model", 2)

StoredScores = Annotated[Scores | None, SkipValidation, PlainSerializer(lambda scores: scores)]


class ModelMetadata(StoredModel):
    """The manifest of a model directory."""

    taxonomy: Annotated[StoredTaxonomy, Field(alias="taxonomy")]
    path_ends: Annotated[list[int] | None, Field(alias="path_ends")]
    """As in the training dataset. If it is set, the model predicts one path for each document."""
    max_tokens: Annotated[int, Field(alias="max_tokens")]
    tokenizer_fingerprint: Annotated[str, Field(alias="tokenizer")]
    source: Annotated[Source, Field(alias="source")]
    source_fingerprint: Annotated[str, Field(alias="source_fingerprint")]
    """With `source`, this identifies the held-out documents in the file that the model was trained on."""
    threshold: Annotated[float, Field(alias="threshold")] = 0.0
    """The logit above which a label is predicted, if documents can have several paths."""
    step: Annotated[int, Field(alias="step")] = 0
    scores: Annotated[StoredScores, Field(alias="scores")] = None
    """On the split that selected the model. Earlier releases stored fewer fields."""

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the metadata in a model directory."""
        file = directory / MODEL_FORMAT.file_name
        return MODEL_FORMAT.read(file, lambda version, fields: cls.model_validate(migrate_model(version, fields)))

    def write(self, directory: StoragePath) -> None:
        """Write the metadata, which completes a model directory."""
        MODEL_FORMAT.write(directory, self.model_dump())


def is_model(directory: StoragePath) -> bool:
    """Return whether `directory` contains a complete model."""
    return (directory / MODEL_FORMAT.file_name).is_file()


def find_model_directory(path: StoragePath) -> StoragePath:
    """Return the model directory, given that directory or its run's."""
    for directory in (path, path / "model"):
        if is_model(directory):
            return directory
    raise UserError(f"There is no trained model at {path}. Pass the directory that `hgclr train --out` wrote.")
