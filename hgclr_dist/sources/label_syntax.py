"""Parses label strings. A separator joins the names of one path, and a delimiter divides several labels."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hgclr_dist.config.schema import Source
from hgclr_dist.errors import UserError
from hgclr_dist.sources.cell_values import RawLabels
from hgclr_dist.taxonomy.graph import NamePath, normalize_name
from hgclr_dist.taxonomy.lookup import SEPARATORS, LabelLookup, LabelReference, split_label_path

_LABEL_DELIMITERS = ("\n", "|", ";", ",")
_MAX_DELIMITERS_IN_LABEL = 8


@dataclass(frozen=True)
class LabelSyntax:
    """The syntax of labels that come without a taxonomy."""

    separator: str | None
    delimiter: str | None = None
    top_level_names: frozenset[str] = frozenset()
    """The normalized names with which cells begin."""
    complete_paths: frozenset[str] = frozenset()
    """The normalized paths with which cells end."""

    def parse_paths(self, labels: RawLabels) -> list[NamePath]:
        """Return the path of each of a document's labels."""
        references = self._split_cell(labels) if isinstance(labels, str) else labels
        return [path for reference in references if (path := split_label_path(reference, self.separator))]

    def describe(self) -> str:
        """Describe the syntax for a dataset's summary."""
        description = f"paths joined by {self.separator!r}" if self.separator else "names"
        return f"{description}, delimited by {self.delimiter!r}" if self.delimiter else description

    def _split_cell(self, cell: str) -> list[str]:
        if not self.delimiter:
            return [cell]
        segments = cell.split(self.delimiter)
        if self.delimiter != "," or not self.separator:
            return segments
        references = segments[:1]
        for segment in segments[1:]:
            if self._is_new_label(references[-1], segment):
                references.append(segment)
            else:
                references[-1] += "," + segment
        return references

    def _is_new_label(self, previous: str, segment: str) -> bool:
        """Return whether the comma before `segment` delimits two labels, rather than being part of a name."""
        if _get_top_level_name(segment, self.separator) in self.top_level_names:
            return True
        is_path = len(split_label_path(segment, self.separator)) > 1
        return is_path and (normalize_name(previous) in self.complete_paths or not segment[:1].isspace())


def detect_separator(references: Iterable[LabelReference]) -> str | None:
    """Return the first separator that half of the distinct strings contain, or that only extends other strings.

    An occasional slash is part of a name, as in `I/O`.
    """
    strings = {reference for reference in references if isinstance(reference, str)}
    for separator in SEPARATORS:
        paths = [string for string in strings if separator in string]
        is_frequent = 2 * len(paths) >= len(strings)
        extends_other_labels = all(path.partition(separator)[0].strip() in strings for path in paths)
        if paths and (is_frequent or extends_other_labels):
            spaced_separator = f" {separator} "
            return spaced_separator if all(spaced_separator in path for path in paths) else separator
    return " > " if any(" > " in string for string in strings) else None


def infer_label_syntax(sample: Collection[RawLabels], config: Source) -> LabelSyntax:
    """Infer the separator and the delimiter from the labels of some documents, unless `config` sets them.

    Raises:
        UserError: The role of a character is ambiguous.
    """
    cells = [labels for labels in sample if isinstance(labels, str)]
    list_items = [reference for labels in sample if not isinstance(labels, str) for reference in labels]
    separator = detect_separator([*cells, *list_items]) if config.separator is None else config.separator or None
    for delimiter in _get_candidate_delimiters(config):
        candidate = _DelimiterCandidate(delimiter, separator, cells, config)
        if delimiter == separator or not candidate.adjacent_pairs:
            continue
        for detect_syntax in _SYNTAX_DETECTORS:
            if syntax := detect_syntax(candidate):
                return syntax
    if not separator and config.separator is None and _are_mostly_pipe_separated(list_items):
        return LabelSyntax("|")
    return LabelSyntax(separator)


@dataclass(frozen=True)
class _DelimiterCandidate:
    """A possible delimiter, and the evidence that the sample's cells provide for it."""

    delimiter: str
    separator: str | None
    cells: list[str]
    config: Source

    def split_cell(self, cell: str) -> list[str]:
        return list(filter(str.strip, cell.split(self.delimiter)))

    @cached_property
    def segmented_cells(self) -> list[list[str]]:
        return list(filter(None, map(self.split_cell, self.cells)))

    @cached_property
    def adjacent_pairs(self) -> set[tuple[str, str]]:
        return {pair for segments in self.segmented_cells for pair in itertools.pairwise(segments)}

    @cached_property
    def syntax(self) -> LabelSyntax:
        """The syntax if this is the delimiter."""
        top_level_names = {_get_top_level_name(segments[0], self.separator) for segments in self.segmented_cells}
        complete_paths = {normalize_name(segments[-1]) for segments in self.segmented_cells}
        return LabelSyntax(self.separator, self.delimiter, frozenset(top_level_names), frozenset(complete_paths))

    @cached_property
    def label_boundaries(self) -> list[tuple[str, str]]:
        """The adjacent pairs that appear to be two labels."""
        return [(left, right) for left, right in self.adjacent_pairs if self._is_label_boundary(left, right)]

    def _is_label_boundary(self, left: str, right: str) -> bool:
        if not self.separator:
            return normalize_name(right) in self.syntax.top_level_names
        if self.separator not in right:
            return False
        if _get_top_level_name(right, self.separator) in self.syntax.top_level_names:
            return True
        return self.delimiter != "," and self.separator in left

    @property
    def min_boundary_count(self) -> int:
        """Names often contain commas, so one boundary could be a coincidence."""
        return 2 if self.delimiter == "," else 1


def _detect_configured_delimiter(candidate: _DelimiterCandidate) -> LabelSyntax | None:
    """Accept the delimiter that the user has set."""
    return candidate.syntax if candidate.config.delimiter else None


def _detect_delimited_paths(candidate: _DelimiterCandidate) -> LabelSyntax | None:
    """Accept a delimiter that is followed by new paths, as in `A > B; C > D`."""
    if not candidate.separator:
        return None
    distinct_boundaries = {
        (normalize_name(left), _get_top_level_name(right, candidate.separator))
        for left, right in candidate.label_boundaries
    }
    return candidate.syntax if len(distinct_boundaries) >= candidate.min_boundary_count else None


def _detect_delimited_names(candidate: _DelimiterCandidate) -> LabelSyntax | None:
    """Accept a delimiter that is mostly followed by names with which other cells begin, as in `A|B` and `B|A`."""
    boundary_count = len(candidate.label_boundaries)
    if candidate.separator or boundary_count < candidate.min_boundary_count:
        return None
    return candidate.syntax if 2 * boundary_count >= len(candidate.adjacent_pairs) else None


def _reject_ambiguous_delimiter(candidate: _DelimiterCandidate) -> None:
    """Raise `UserError` if there is evidence for a delimiter that was not enough for the detectors before this one."""
    if not candidate.label_boundaries:
        return
    boundary = min(candidate.label_boundaries)
    example = next(cell for cell in candidate.cells if boundary in itertools.pairwise(candidate.split_cell(cell)))
    delimiter = repr(candidate.delimiter)
    raise UserError(
        f"In labels such as {example[:80]!r}, {delimiter} could delimit two labels (--source.delimiter {delimiter}), "
        f"join a path (--source.separator {delimiter}) or be part of a name (--source.delimiter '')."
    )


def _detect_path_separator(candidate: _DelimiterCandidate) -> LabelSyntax | None:
    """Reinterpret a pipe, or a semicolon that half of the cells contain, as the separator, as in `A|B` and `A|C`."""
    if candidate.separator or candidate.config.separator is not None:
        return None
    path_count = sum(1 for segments in candidate.segmented_cells if len(segments) > 1)
    is_frequent = 2 * path_count >= len(candidate.segmented_cells)
    if candidate.delimiter == "|" or (candidate.delimiter == ";" and is_frequent):
        config = candidate.config.model_copy(update={"separator": candidate.delimiter})
        return infer_label_syntax(candidate.cells, config)
    return None


_SYNTAX_DETECTORS: tuple[Callable[[_DelimiterCandidate], LabelSyntax | None], ...] = (  # The first result applies.
    _detect_configured_delimiter,
    _detect_delimited_paths,
    _detect_delimited_names,
    _reject_ambiguous_delimiter,
    _detect_path_separator,
)


def _are_mostly_pipe_separated(references: Sequence[LabelReference]) -> bool:
    return 2 * sum(1 for reference in references if "|" in reference) > len(references)


def _get_top_level_name(reference: str, separator: str | None) -> str:
    path = split_label_path(reference, separator)
    return normalize_name(path[0]) if path else ""


def _get_candidate_delimiters(config: Source) -> Sequence[str]:
    if config.delimiter is None:
        return _LABEL_DELIMITERS
    return [config.delimiter] if config.delimiter else []


def resolve_labels(labels: RawLabels, lookup: LabelLookup, config: Source) -> list[int]:
    """Return the indices of a document's labels in a known taxonomy.

    Of several labels with the same name, a reference selects those whose parents the document also lists.

    Raises:
        UnknownLabelError: A reference matches no label.
        UserError: A reference is ambiguous.
    """
    references = _split_known_labels(labels, lookup, config) if isinstance(labels, str) else labels
    candidate_sets = [lookup.find_candidates(reference, config.separator) for reference in references]
    all_candidates = set[int]().union(*candidate_sets)
    known_labels = lookup.taxonomy.labels
    indices: list[int] = []
    for reference, candidates in zip(references, candidate_sets, strict=True):
        if len(candidates) > 1:
            matches = [index for index in candidates if all_candidates.issuperset(known_labels[index].parents)]
            if 0 < len(matches) <= references.count(reference):
                indices += matches
                continue
        indices.append(lookup.resolve_label(reference, config.separator))
    return indices


def _split_known_labels(cell: str, lookup: LabelLookup, config: Source) -> tuple[str, ...]:
    """Split a cell at delimiters, greedily taking the longest run of segments that is a label."""
    delimiters = _get_candidate_delimiters(config)
    if not delimiters or lookup.find_candidates(cell, config.separator):
        return (cell,)
    tokens = re.split(f"({'|'.join(map(re.escape, delimiters))})", cell)  # Segments alternate with delimiters.
    references = []
    start = 0
    while start < len(tokens):
        stop = min(start + 2 * _MAX_DELIMITERS_IN_LABEL + 1, len(tokens))
        while stop > start + 1 and not lookup.find_candidates("".join(tokens[start:stop]).strip(), config.separator):
            stop -= 2
        references.append("".join(tokens[start:stop]).strip())
        start = stop + 1
    return tuple(filter(None, references))
