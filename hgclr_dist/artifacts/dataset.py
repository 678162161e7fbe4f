"""A prepared dataset: shards, and the manifest that describes them."""

import hashlib
import json
from collections.abc import Iterator
from typing import Annotated, Self

import pyarrow as pa
from pydantic import Field

from hgclr_dist.artifacts.manifest import ManifestFormat, StoredModel, StoredTaxonomy, serialize_taxonomy
from hgclr_dist.artifacts.migrations import migrate_dataset
from hgclr_dist.artifacts.shards import Shard, read_shard
from hgclr_dist.config.schema import Source
from hgclr_dist.errors import UserError
from hgclr_dist.storage.path import StoragePath

DATASET_FORMAT = ManifestFormat("manifest.json", "hgclr dataset", 2)
RARE_DOCUMENT_COUNT = 5


def is_dataset(path: StoragePath) -> bool:
    """Return whether `path` is the directory of a complete dataset."""
    return not path.is_file() and (path / DATASET_FORMAT.file_name).is_file()


def _get_archived_manifest(directory: StoragePath, fingerprint: str) -> StoragePath:
    return directory / "earlier" / f"{fingerprint}.json"


class Dataset(StoredModel):
    """A dataset's directory and its manifest."""

    directory: StoragePath = Field(exclude=True)
    taxonomy: Annotated[StoredTaxonomy, Field(alias="taxonomy")]
    splits: Annotated[dict[str, list[Shard]], Field(alias="splits")]
    encoder: Annotated[str, Field(alias="encoder")]
    tokenizer_fingerprint: Annotated[str, Field(alias="tokenizer")]
    max_tokens: Annotated[int, Field(alias="max_tokens")]
    truncated_count: Annotated[int, Field(alias="cut")]
    """The number of documents that reached `max_tokens`."""
    label_counts: Annotated[list[int], Field(alias="label_counts")]
    """Each label's number of training documents."""
    path_ends: Annotated[list[int] | None, Field(alias="path_ends")]
    """The labels at which training paths end, if every training document has exactly one path."""
    source: Annotated[Source, Field(alias="source")]
    source_fingerprint: Annotated[str, Field(alias="source_fingerprint")]
    """A checksum of the source's texts. After appends, one for each source and each union, separated by spaces."""
    label_fingerprint: Annotated[str | None, Field(alias="labelling")]
    """A checksum of the source's labels and splits, if the dataset has one source."""
    length_quantiles: Annotated[list[int] | None, Field(alias="lengths")]
    """The median and the 95th percentile of the token counts."""
    cross_split_count: Annotated[int | None, Field(alias="shared")]
    """The number of texts that occur in more than one split."""
    notes: Annotated[list[str], Field(alias="notes")]
    """How the last source was read."""

    @classmethod
    def open(cls, directory: StoragePath, fingerprint: str | None = None) -> Self:
        """Read a dataset's manifest. With `fingerprint`, return that version if documents were appended later."""
        file = directory / DATASET_FORMAT.file_name
        if fingerprint and _get_archived_manifest(directory, fingerprint).is_file():
            file = _get_archived_manifest(directory, fingerprint)
        return DATASET_FORMAT.read(
            file,
            lambda version, fields: cls.model_validate(migrate_dataset(version, fields) | {"directory": directory}),
        )

    def publish(self) -> None:
        """Write the manifest, which makes this version visible."""
        DATASET_FORMAT.write(self.directory, self.model_dump())

    def archive(self) -> None:
        """Keep a copy of the published manifest, for the runs that started with it."""
        content = (self.directory / DATASET_FORMAT.file_name).read_bytes()
        _get_archived_manifest(self.directory, self.fingerprint).write_atomically(content)

    @property
    def fingerprint(self) -> str:
        """A hash of the shards and the taxonomy."""
        checksums = {split: [shard.sha256 for shard in shards] for split, shards in self.splits.items()}
        content = json.dumps([checksums, serialize_taxonomy(self.taxonomy)], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def validate_tokenizer(self, tokenizer_fingerprint: str, max_tokens: int, model_name: str) -> None:
        """Raise `UserError` unless the stored tokens are those that a model's own tokenizer would produce."""
        if tokenizer_fingerprint != self.tokenizer_fingerprint:
            raise UserError(
                f"{self.directory} was prepared with the tokenizer of {self.encoder}, and {model_name} has another. "
                "Pass the documents themselves, or prepare them again with the matching --model.encoder."
            )
        if max_tokens > self.max_tokens and self.truncated_count:
            raise UserError(
                f"{self.directory} was truncated to {self.max_tokens} tokens, and {model_name} reads {max_tokens}. "
                f"Prepare the documents again with --model.max-tokens {max_tokens}."
            )

    def count_documents(self, split: str) -> int:
        """Return the number of documents in a split."""
        return sum(shard.document_count for shard in self.splits[split])

    def read_tables(self, split: str, rows: range | None = None) -> Iterator[pa.Table]:
        """Yield a split's documents, or a range of them, one shard at a time."""
        rows = range(self.count_documents(split)) if rows is None else rows
        shard_start = 0
        for shard in self.splits[split]:
            start = max(rows.start - shard_start, 0)
            stop = min(rows.stop - shard_start, shard.document_count)
            if start < stop:
                yield read_shard(self.directory, shard).slice(start, stop - start)
            shard_start += shard.document_count

    def summary(self) -> str:
        """Describe the dataset in a few lines."""
        lines = [*self.notes, _describe_documents(self), _describe_labels(self), _describe_tokens(self)]
        if ids := [label.id for label in self.taxonomy.labels if len(label.parents) > 1]:
            lines.append(f"Labels with several parents, which imply them all: {len(ids)}, such as {ids[0]!r}")
        return "\n".join(lines)


def _describe_documents(dataset: Dataset) -> str:
    line = "Documents: " + ", ".join(f"{dataset.count_documents(split):,} {split}" for split in dataset.splits)
    if dataset.cross_split_count is not None:
        line += f"; {dataset.cross_split_count:,} texts occur in more than one split"
    return line


def _describe_labels(dataset: Dataset) -> str:
    level_sizes = dataset.taxonomy.count_labels_by_level()
    line = "Labels by level: " + ", ".join(f"{size:,}" for size in level_sizes)
    if len(level_sizes) == 1:
        line += " (no hierarchy was found: see --taxonomy and --source.separator)"
    rare_labels = [label for label, count in enumerate(dataset.label_counts) if 0 < count < RARE_DOCUMENT_COUNT]
    unused_labels = [label for label, count in enumerate(dataset.label_counts) if not count]
    for labels, amount in ((rare_labels, f"under {RARE_DOCUMENT_COUNT} training documents"), (unused_labels, "none")):
        line += f"; {len(labels):,} have {amount}"
        if labels:
            line += f", such as {dataset.taxonomy.format_path(labels[0])!r}"
    return line


def _describe_tokens(dataset: Dataset) -> str:
    line = "Tokens: "
    if dataset.length_quantiles:
        median, upper_quantile = dataset.length_quantiles
        line += f"median {median}, and 95% have at most {upper_quantile}; "
    truncated_fraction = dataset.truncated_count / sum(map(dataset.count_documents, dataset.splits))
    return line + f"{truncated_fraction:.1%} of the documents reach {dataset.max_tokens} and are truncated there"
