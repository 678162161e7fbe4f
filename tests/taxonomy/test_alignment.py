from hgclr_dist.taxonomy.alignment import align_labels, diff_labels, remap_labels
from hgclr_dist.taxonomy.graph import Taxonomy

OLD = Taxonomy.from_paths(dict.fromkeys([("A", "Moved"), ("A", "Removed"), ("B",)], 1))
NEW = Taxonomy.from_paths(dict.fromkeys([("A",), ("B", "Moved"), ("Added",)], 1))


def test_align_labels_matches_moved_label_only_if_allowed():
    assert align_labels(OLD, NEW) == {0: 0, 1: 2, 2: 3}
    assert align_labels(OLD, NEW, allow_moves=False) == {0: 0, 1: 2}


def test_remap_labels_gives_new_ancestors_and_replaces_removed_label_by_parent():
    alignment = align_labels(OLD, NEW)
    assert NEW.get_names(remap_labels([0, 2], OLD, NEW, alignment)) == ["B", "Moved"]
    assert NEW.get_names(remap_labels([0, 3], OLD, NEW, alignment)) == ["A"]


def test_diff_labels_lists_each_change():
    assert diff_labels(OLD, NEW) == {
        "added": ["Added"],
        "removed": ["A > Removed"],
        "renamed": [],
        "moved": ["A > Moved to B > Moved"],
    }
