"""Computes insights.json, from which the report shows the kept tokens and a map of the labels."""

import copy
import itertools
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.model.positive_views import build_view_arrays
from hgclr_dist.model.token_selector import TokenSelector
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.transfer import PackedArrays
from hgclr_dist.training.export import copy_weights

EXAMPLE_COUNT = 8
MAX_EXAMPLE_TOKENS = 160


class SelectionExample(TypedDict):
    """A document's label paths, and each of its tokens' text with whether the positive view keeps it."""

    labels: list[list[str]]
    pieces: list[tuple[str, bool]]


class Diagnostics(TypedDict):
    """The content of insights.json."""

    documents: list[SelectionExample]
    map: list[list[float]]
    """Each label's coordinates on the first two principal components of the label states."""


class SelectorDiagnostics:
    """Runs an unsharded copy of the token selector. Create it before the engine, which may shard the original."""

    def __init__(self, token_selector: TokenSelector, method: MethodConfig) -> None:
        self._token_selector = copy.deepcopy(token_selector).eval()
        self._method = method

    @torch.no_grad()
    def compute_diagnostics(
        self, weights: Mapping[str, Tensor], classifier: Classifier, dataset: Dataset, split: str
    ) -> Diagnostics:
        """Describe the token selector in `weights`, with the word embeddings of `classifier`."""
        copy_weights(self._token_selector, "token_selector", weights)
        encoder = classifier.encoder
        context = encoder.create_context()
        name_embeddings = encoder.word_embeddings(self._token_selector.label_encoder.name_input_ids)
        label_keys = self._token_selector.compute_keys(name_embeddings, context)
        table = next(dataset.read_tables(split, range(EXAMPLE_COUNT)))
        return Diagnostics(
            documents=self._build_examples(table, label_keys, classifier, context),
            map=_project_to_plane(self._token_selector.label_encoder(name_embeddings, context)).tolist(),
        )

    def _build_examples(
        self, table: pa.Table, label_keys: Tensor, classifier: Classifier, context: ForwardContext
    ) -> list[SelectionExample]:
        taxonomy = classifier.metadata.taxonomy
        seeds = np.random.default_rng(0).integers(2**31, size=len(table), dtype=np.int32)
        batch = Batch.from_table(table, seeds, len(taxonomy), min(MAX_EXAMPLE_TOKENS, classifier.metadata.max_tokens))
        packed_arrays = PackedArrays.from_records(build_view_arrays(batch, self._method), pin_memory=False)
        [view_arrays] = packed_arrays.to(classifier.device).unpack()
        embeddings = classifier.encoder.word_embeddings(batch.input_ids.to(classifier.device)).to(label_keys.dtype)
        view = self._token_selector(embeddings, label_keys, view_arrays, self._method, fused=context.backends.fused)
        is_kept = view.weights.new_zeros(len(embeddings)).index_copy(0, view.token_indices.long(), view.weights) > 0

        examples = []
        lengths = batch.lengths.tolist()
        documents = zip(
            batch.input_ids.split(lengths), is_kept.split(lengths), table["labels"].to_pylist(), strict=True
        )
        for input_ids, kept_mask, label_set in documents:
            token_texts = _decode_tokens(classifier.tokenizer, input_ids[1:-1].tolist())  # Without the special tokens.
            paths = [taxonomy.get_name_path(label) for label in taxonomy.get_leaf_labels(label_set)]
            pieces = list(zip(token_texts, kept_mask[1:-1].tolist(), strict=True))
            examples.append(SelectionExample(labels=paths, pieces=pieces))
        return examples


def _decode_tokens(tokenizer: Tokenizer, input_ids: list[int]) -> list[str]:
    """Return the text that each token appends to the decoded prefix before it."""
    prefixes = [tokenizer.hf_tokenizer.decode(input_ids[:length]) for length in range(len(input_ids) + 1)]
    return [longer[len(shorter) :] for shorter, longer in itertools.pairwise(prefixes)]


def _project_to_plane(label_states: Tensor) -> Tensor:
    """Return [labels, 2] coordinates on the first two principal components."""
    label_states = label_states.float().cpu()
    centered = label_states - label_states.mean(0)
    components = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -2:]  # In ascending order of variance.
    return (centered @ components).flip(1)
