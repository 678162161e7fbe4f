"""Resolves the ids, names and paths by which files refer to labels."""

from collections import defaultdict
from collections.abc import Sequence

from hgclr_dist.errors import UserError, format_suggestion
from hgclr_dist.taxonomy.graph import NamePath, Taxonomy, normalize_name

SEPARATORS = ("->", ">>", ">", "##", "--", "/", "::")

LabelReference = str | NamePath
"""An id, a name, a path in one string, or a tuple of names."""

Scope = int | str
"""A parent's index, "top" for the top level, "id" for ids alone, or "any"."""


class UnknownLabelError(UserError):
    """A reference matches no label. The arguments are the reference and the taxonomy."""

    def __str__(self) -> str:  # The search for a similar label is slow, so it waits until the message is needed.
        reference, taxonomy = self.args
        choices = [*map(taxonomy.format_path, range(len(taxonomy))), *(label.id for label in taxonomy.labels)]
        return f"The label {reference!r} is not in the taxonomy.{format_suggestion(reference, choices)}"


def split_label_path(reference: LabelReference, separator: str | None) -> NamePath:
    """Return the non-empty names in a reference."""
    if isinstance(reference, tuple):
        return reference
    names = reference.split(separator) if separator else [reference]
    return tuple(filter(None, map(str.strip, names)))


class LabelLookup:
    """An index of a taxonomy's ids and names. An exact spelling takes precedence over a normalized one."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self.taxonomy = taxonomy
        self._exact: dict[tuple[Scope, str], set[int]] = defaultdict(set)
        self._normalized: dict[tuple[Scope, str], set[int]] = defaultdict(set)
        for index, label in enumerate(taxonomy.labels):
            self._exact["id", label.id].add(index)
            scopes: list[Scope] = ["any", *(label.parents or ["top"])]
            for scope in scopes:
                for spelling in (label.id, label.name):
                    self._exact[scope, spelling].add(index)
                    self._normalized[scope, normalize_name(spelling)].add(index)

    def find_by_name(self, scope: Scope, name: str) -> set[int]:
        """Return the labels in `scope` that have `name` as their name or id."""
        return self._exact.get((scope, name)) or self._normalized.get((scope, normalize_name(name)), set())

    def find_by_path(self, path: Sequence[str]) -> set[int]:
        """Return the labels at the end of a path of names."""
        matches = self.find_by_name("top", path[0]) if path else set()
        for name in path[1:]:
            matches = {child for parent in matches for child in self.find_by_name(parent, name)}
        return matches

    def find_candidates(self, reference: LabelReference, separator: str | None = None) -> set[int]:
        """Return the labels that have `reference` as their id, or else as their path, or else as their name."""
        if isinstance(reference, tuple):
            return self.find_by_path(reference)
        if matches := self.find_by_name("id", reference):
            return matches
        for candidate_separator in (separator, " > ", " / ", *SEPARATORS, "|", ";"):
            if candidate_separator and candidate_separator not in reference:
                continue
            if matches := self.find_by_path(split_label_path(reference, candidate_separator)):
                return matches
        return self.find_by_name("any", reference)

    def resolve_label(self, reference: LabelReference, separator: str | None = None) -> int:
        """Return the one label that `reference` names.

        Raises:
            UnknownLabelError: No label matches.
            UserError: Several labels match.
        """
        candidates = self.find_candidates(reference, separator)
        text = (" > ".join(reference) if isinstance(reference, tuple) else reference)[:200]
        if len(candidates) > 1:
            options = " or ".join(repr(self.taxonomy.format_path(label)) for label in sorted(candidates)[:3])
            raise UserError(f"The label {text!r} could be {options}. Use its full path.")
        if not candidates:
            raise UnknownLabelError(text, self.taxonomy)
        return min(candidates)
