"""WOS-46985, from the table in which it is distributed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from hgclr_dist.config.schema import Split
from hgclr_dist.sources.columns import normalize_column_name
from hgclr_dist.sources.corpora.importer import split_randomly
from hgclr_dist.sources.formats.rows import Row

_COLUMN_NAMES = frozenset({"y1", "y2", "domain", "area", "abstract"})


def has_wos_columns(row: Row) -> bool:
    """Return whether a row belongs to the Web of Science table."""
    return _COLUMN_NAMES.issubset(normalize_column_name(str(name)) for name in row.fields)


def convert_wos_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield rows with the standard labels and splits.

    Rows with the same Y1 and Y2 have the same label, which is named after their most frequent area.
    """
    table = [(row, _normalize_fields(row)) for row in rows]
    area_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row, cells in table:
        if not row.error:
            area_counts[cells["y1"], cells["y2"]][cells["area"]] += 1
    splits = _assign_splits(len(table))
    for index, (row, cells) in enumerate(table):
        if row.error:
            yield row
            continue
        [(area, _)] = area_counts[cells["y1"], cells["y2"]].most_common(1)
        fields = {"id": index + 1, "text": cells["abstract"], "labels": [[cells["domain"], area]]}
        yield row._replace(fields=fields, split=splits[index])


def _normalize_fields(row: Row) -> dict[str, str]:
    return {normalize_column_name(name): str(value).strip() for name, value in row.fields.items()}


def _assign_splits(row_count: int) -> dict[int, Split]:
    """Return each row's standard split: a fifth for test, and a fifth of the remainder for dev."""
    shuffled_indices = np.random.RandomState(7).permutation(row_count).tolist()
    remaining_indices, test_indices = split_randomly(shuffled_indices, math.ceil(row_count / 5))
    train_indices, dev_indices = split_randomly(remaining_indices, math.ceil(len(remaining_indices) / 5))
    indices_by_split: dict[Split, list[int]] = {"train": train_indices, "dev": dev_indices, "test": test_indices}
    return {index: split for split, indices in indices_by_split.items() for index in indices}
