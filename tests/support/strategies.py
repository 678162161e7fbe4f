"""Hypothesis settings and strategies."""

from hypothesis import settings
from hypothesis import strategies as st

SEEDED = settings(derandomize=True, max_examples=60, deadline=None)


@st.composite
def dags(draw):
    """Draw a directed acyclic graph, as a mapping from each label's id to its parents' ids."""
    label_count = draw(st.integers(1, 9))
    label_ids = draw(st.permutations([f"n{index}" for index in range(label_count)]))
    parents = {label_ids[0]: []}
    for index in range(1, label_count):
        parents[label_ids[index]] = draw(st.lists(st.sampled_from(label_ids[:index]), max_size=2, unique=True))
    return parents
