"""Manifests: the JSON files that identify a stored directory. A directory is valid only once it has one."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError

from hgclr_dist.errors import CorruptFileError, UserError
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.graph import Label, Taxonomy

Fields = dict[str, Any]


class StoredModel(BaseModel):
    """The schema of stored JSON. Every field has an alias, which is its stored key, so attributes can be renamed."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


def serialize_taxonomy(taxonomy: Taxonomy) -> list[Fields]:
    """Return a taxonomy's stored form, which dataset fingerprints also cover."""
    rows = []
    for label in taxonomy.labels:
        row: Fields = {"id": label.id, "name": label.name, "parents": list(label.parents)}
        if label.description:
            row["description"] = label.description
        rows.append(row)
    return rows


def parse_taxonomy(value: Taxonomy | list[Fields]) -> Taxonomy:
    """Return the taxonomy that `serialize_taxonomy` stored. A label's description is optional."""
    if isinstance(value, Taxonomy):
        return value
    return Taxonomy(
        tuple(Label(row["id"], row["name"], tuple(row["parents"]), row.get("description", "")) for row in value)
    )


StoredTaxonomy = Annotated[Taxonomy, PlainValidator(parse_taxonomy), PlainSerializer(serialize_taxonomy)]


@dataclass(frozen=True)
class ManifestFormat:
    """One type of manifest, with the version that this release writes."""

    file_name: str
    name: str
    version: int

    def write(self, directory: StoragePath, fields: Fields) -> None:
        """Replace a directory's manifest atomically."""
        content = json.dumps({"format": self.name, "version": self.version, **fields})
        (directory / self.file_name).write_atomically(content.encode())

    def read[Result](self, file: StoragePath, parse: Callable[[int, Fields], Result]) -> Result:
        """Return `parse(version, fields)` for a manifest of this or an earlier version.

        Raises:
            CorruptFileError: The file is not a valid manifest of this type.
            UserError: A later release wrote the file.
        """
        try:
            fields = json.loads(file.read_bytes())
            name = fields.pop("format")
            version = fields.pop("version")
            if name != self.name:
                raise CorruptFileError(f"{file} has the format {name!r}, not {self.name!r}.")
            if not 1 <= version <= self.version:
                raise UserError(
                    f"{file} has version {version}, and this release reads up to {self.version}. Upgrade hgclr-dist."
                )
            return parse(version, fields)
        except ValidationError as error:
            details = error.errors()[0]
            location = ".".join(map(str, details["loc"]))
            raise CorruptFileError(f"{file} is corrupt: {location}: {details['msg'].lower()}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CorruptFileError(f"{file} is corrupt, or does not have the format {self.name!r}.") from None
