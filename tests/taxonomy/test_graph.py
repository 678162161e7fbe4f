import pytest
from hypothesis import given
from hypothesis import strategies as st

from hgclr_dist import UserError
from hgclr_dist.artifacts.manifest import parse_taxonomy, serialize_taxonomy
from hgclr_dist.taxonomy.graph import MAX_LABELS, Taxonomy
from hgclr_dist.taxonomy.lookup import LabelLookup
from tests.support.strategies import SEEDED, dags


def find_ancestors(parents, label_id):
    return {label_id}.union(*(find_ancestors(parents, parent) for parent in parents[label_id]))


@SEEDED
@given(dags())
def test_label_in_dag_implies_exactly_its_ancestors(parents):
    taxonomy = Taxonomy.from_parents(parents, {label_id: label_id for label_id in parents})
    lookup = LabelLookup(taxonomy)
    assert parse_taxonomy(serialize_taxonomy(taxonomy)) == taxonomy
    for index, label in enumerate(taxonomy.labels):
        expected_names = find_ancestors(parents, label.id)
        assert set(taxonomy.get_names(taxonomy.add_ancestors([index]))) == expected_names
        paths = [taxonomy.get_names(path) for path in taxonomy.get_covering_paths(index)]
        assert {name for path in paths for name in path} == expected_names
        for path in paths:
            assert not parents[path[0]]
            assert lookup.resolve_label(tuple(path)) == index


@SEEDED
@given(st.lists(st.lists(st.text("ab/>,\\", min_size=1, max_size=3), min_size=1, max_size=3).map(tuple), min_size=1))
def test_from_paths_with_separators_in_names_gives_each_path_a_label(paths):
    taxonomy = Taxonomy.from_paths(dict.fromkeys(paths, 1))
    lookup = LabelLookup(taxonomy)
    assert len(taxonomy) == len({path[:depth] for path in paths for depth in range(1, len(path) + 1)})
    for path in paths:
        assert tuple(taxonomy.get_name_path(lookup.resolve_label(path))) == path


def test_resolve_label_with_ambiguous_name_requires_path():
    lookup = LabelLookup(Taxonomy.from_paths({("A", "Other"): 1, ("B", "Other"): 1}))
    assert lookup.resolve_label("a / other") != lookup.resolve_label("B > Other")
    with pytest.raises(UserError, match="could be 'A > Other' or 'B > Other'"):
        lookup.resolve_label("Other")


def test_from_parents_with_too_many_labels_reports_limit():
    names = {str(index): str(index) for index in range(MAX_LABELS + 1)}
    with pytest.raises(UserError, match="32,768"):
        Taxonomy.from_parents({label_id: [] for label_id in names}, names)
