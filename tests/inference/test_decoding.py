import numpy as np
import pytest
from hypothesis import given

from hgclr_dist.inference.decoding import LabelDecoder
from hgclr_dist.taxonomy.graph import Taxonomy
from tests.support.strategies import SEEDED, dags

CHAIN_TAXONOMY = Taxonomy.from_paths({("a", "x", "deep"): 1, ("b",): 1})  # The order is a, b, x, deep.


def decode_random_logits(parents, path_ends, threshold=0):
    """Return the taxonomy, and each document's logits and predicted label indices."""
    taxonomy = Taxonomy.from_parents(parents, {label_id: label_id for label_id in parents})
    logits = np.random.default_rng(0).normal(size=(20, len(taxonomy))).astype(np.float32)
    predicted = LabelDecoder(taxonomy, path_ends).decode(logits, threshold)
    return taxonomy, zip(logits, [np.flatnonzero(row).tolist() for row in predicted], strict=True)


def decode_names(decoder, logits):
    predicted = decoder.decode(np.array(logits, np.float32))
    return [CHAIN_TAXONOMY.get_names(np.flatnonzero(row)) for row in predicted]


@SEEDED
@given(dags())
def test_decode_single_path_maximizes_sum_of_logits(parents):
    taxonomy, documents = decode_random_logits(parents, path_ends=[])
    paths = [taxonomy.add_ancestors([leaf]) for leaf in taxonomy.get_leaf_labels(range(len(taxonomy)))]
    for logits, labels in documents:
        assert labels == max(paths, key=lambda path: logits[path].sum())


@SEEDED
@given(dags())
def test_decode_multiple_paths_adds_ancestors_of_labels_above_threshold(parents):
    taxonomy, documents = decode_random_logits(parents, path_ends=None, threshold=0.5)
    for logits, labels in documents:
        assert labels == taxonomy.add_ancestors(np.flatnonzero(logits > 0.5))
        assert all(parent in labels for label in labels for parent in taxonomy.labels[label].parents)


@pytest.mark.parametrize(("path_ends", "expected"), [([], ["a", "x", "deep"]), ([2], ["a", "x"])])
def test_decode_single_path_ends_at_inner_label_only_if_training_path_did(path_ends, expected):
    assert decode_names(LabelDecoder(CHAIN_TAXONOMY, path_ends), [[3, -4, 2, -1]]) == [expected]


def test_decode_label_below_min_confidence_falls_back_to_ancestor():
    logits = [[3, -4, 2, 1], [3, -4, 2, 0.8], [3, -4, -1, -1], [-1, -4, 0, 2], [-1, -4, -1, -1]]
    actual = decode_names(LabelDecoder(CHAIN_TAXONOMY, [], min_confidence=0.7), logits)
    assert actual == [["a", "x", "deep"], ["a", "x"], ["a"], ["a", "x", "deep"], []]
