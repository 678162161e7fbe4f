import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from hgclr_dist.data.batch import Batch, encode_multi_hot
from hgclr_dist.model.label_name_sampler import LabelNameSampler
from hgclr_dist.model.swapped_views import MAX_VIEWS_PER_DOCUMENT, SwappedViewSampler
from tests.model.small_model import (
    CLS,
    LABEL_COUNT,
    NAME_TOKENS,
    SEP,
    TAXONOMY,
    list_synthetic_sequences,
    tokenize_names,
)

TOKEN_STRIDE = 1000
UNIFORM_FREQUENCIES = [1] * LABEL_COUNT


class Corpus:
    """Random documents. The text of document i counts upward from TOKEN_STRIDE * (i + 1)."""

    def __init__(self, seed, document_count, label_frequencies, max_tokens=60):
        rng = np.random.default_rng(seed)
        leaves = rng.choice(LABEL_COUNT, document_count, p=np.array(label_frequencies) / sum(label_frequencies))
        self.label_sets = [TAXONOMY.add_ancestors([leaf]) for leaf in leaves]
        self.text_lengths = rng.integers(max_tokens - 1, size=document_count)
        self.seeds = rng.integers(-(2**31), 2**31, document_count, np.int32)
        tokens = [
            [CLS, *range(TOKEN_STRIDE * number, TOKEN_STRIDE * number + length), SEP]
            for number, length in enumerate(self.text_lengths, start=1)
        ]
        self.table = pa.table({"tokens": tokens, "labels": self.label_sets})
        priors = (encode_multi_hot(self.table["labels"], LABEL_COUNT).sum(0) + 0.5) / (document_count + 1)
        name_sampler = LabelNameSampler(TAXONOMY, tokenize_names(), probability=0)
        self.sampler = SwappedViewSampler(TAXONOMY, name_sampler, priors, max_tokens)

    def sample_views(self, start=0, stop=None):
        batch = Batch.from_table(self.table[start:stop], self.seeds[start:stop], LABEL_COUNT, self.sampler.max_tokens)
        return list_synthetic_sequences(self.sampler.sample_batch(batch))


@pytest.mark.parametrize("max_tokens", [5, 6, 9, 60])
def test_swapped_view_is_passage_of_parent_with_name_once_or_twice(max_tokens):
    corpus = Corpus(max_tokens, 300, UNIFORM_FREQUENCIES, max_tokens)
    mention_counts = set()
    for tokens, labels in corpus.sample_views():
        label = labels[-1]
        assert labels == TAXONOMY.add_ancestors([label])
        assert len(tokens) <= max_tokens
        assert (tokens[0], tokens[-1]) == (CLS, SEP)

        name = NAME_TOKENS[label]
        inserted_tokens = [token for token in tokens[1:-1] if token < TOKEN_STRIDE]
        assert inserted_tokens in (name, name * 2)
        mention_counts.add(len(inserted_tokens) // len(name))

        if passage := [token for token in tokens if token >= TOKEN_STRIDE]:
            document_index = passage[0] // TOKEN_STRIDE - 1
            expected_length = min(math.ceil(corpus.text_lengths[document_index] * 0.2), max_tokens - len(name) - 2)
            assert passage == list(range(passage[0], passage[0] + expected_length))
            assert set(TAXONOMY.labels[label].parents[:1]) <= set(corpus.label_sets[document_index])
    assert mention_counts == {1, 2}


def test_sampler_gives_rare_and_unseen_labels_equal_view_counts():
    views = Corpus(0, 8000, [20, 20, 40, 2, 3, 10, 5, 0]).sample_views()
    view_counts = Counter(labels[-1] for _, labels in views)
    assert [view_counts[label] for label in range(LABEL_COUNT)] == pytest.approx([1000] * LABEL_COUNT, rel=0.12)


def test_sampler_limits_views_of_only_document_in_branch():
    corpus = Corpus(1, 2000, [1000, 0, 0, 0, 0, 0, 1, 0])
    rare_index = next(index for index, labels in enumerate(corpus.label_sets) if 6 in labels)
    assert len(corpus.sample_views(rare_index, rare_index + 1)) == MAX_VIEWS_PER_DOCUMENT


def test_sampler_gives_document_same_views_in_any_batch():
    corpus = Corpus(2, 40, UNIFORM_FREQUENCIES)
    assert corpus.sample_views() == [view for index in range(40) for view in corpus.sample_views(index, index + 1)]
