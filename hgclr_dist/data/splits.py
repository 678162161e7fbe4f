"""Assigns documents to train, dev and test by the hash of their text, so that equal texts share a split."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from hgclr_dist.config.schema import SPLITS, Source
from hgclr_dist.data.hashing import format_checksum
from hgclr_dist.data.label_parser import LabelSet


@dataclass(frozen=True)
class HoldoutRule:
    """The fractions of a source's training documents that move to dev and to test."""

    dev_fraction: float
    test_fraction: float

    @classmethod
    def from_config(cls, config: Source, provided_splits: Collection[str]) -> Self:
        """Hold out only the splits that the source lacks, and nothing if it has a dev split."""
        if "dev" in provided_splits:
            return cls(0.0, 0.0)
        return cls(config.dev_share, 0.0 if "test" in provided_splits else config.test_share)

    def select_split(self, provided_split: str, text_hash: int) -> str:
        """Return a document's split, given the one in the source and the stable hash of its text."""
        if provided_split != "train":
            return provided_split
        quantile = text_hash / 2**64
        if quantile < self.dev_fraction:
            return "dev"
        return "test" if self.test_fraction and quantile >= 1 - self.test_fraction else "train"


@dataclass(frozen=True)
class SplitAssignment:
    """A holdout rule, and its effect on one source."""

    rule: HoldoutRule
    untrained_labels: dict[int, int]
    """For each label whose documents the rule holds out entirely, the lowest hash of their texts."""
    has_training_labels: bool
    """Whether any document that the source provides for training has a label."""
    label_fingerprint: str
    """A checksum of each text's labels and split."""

    def get_promoted_hashes(self, trained_labels: Collection[int]) -> set[int]:
        """Return the hashes of the texts that stay in train despite the rule, so that every label can be learned."""
        return {text_hash for label, text_hash in self.untrained_labels.items() if label not in trained_labels}


def assign_splits(documents: Iterable[tuple[LabelSet, str, int]], rule: HoldoutRule) -> SplitAssignment:
    """Apply `rule` to documents, each of which is its labels, its split in the source and the hash of its text."""
    trained_labels: set[int] = set()
    min_held_out_hashes: dict[int, int] = {}
    checksum = 0
    for label_set, provided_split, text_hash in documents:
        split = rule.select_split(provided_split, text_hash)
        checksum += text_hash * (label_set.checksum + SPLITS.index(split))
        if split == "train":
            trained_labels.update(label_set.leaves)
        elif provided_split == "train":
            for label in label_set.leaves:
                min_held_out_hashes[label] = min(text_hash, min_held_out_hashes.get(label, text_hash))
    return SplitAssignment(
        rule=rule,
        untrained_labels={label: min_held_out_hashes[label] for label in min_held_out_hashes.keys() - trained_labels},
        has_training_labels=bool(trained_labels or min_held_out_hashes),
        label_fingerprint=format_checksum(checksum),
    )
