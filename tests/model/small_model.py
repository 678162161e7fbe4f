"""An `HgclrModel` for a DAG of eight labels, and a batch for it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from hgclr_dist.config.schema import ModelConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.encoder.loading import load_encoder
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.taxonomy.graph import Taxonomy

PARENTS = {"a": [], "b": [], "c": ["a"], "d": ["a"], "e": ["c"], "f": ["d", "b"], "g": ["e"], "h": []}
TAXONOMY = Taxonomy.from_parents(PARENTS, {label_id: label_id for label_id in PARENTS})
LABEL_COUNT = len(TAXONOMY)
NAME_TOKENS = [[5], [6, 7], [8, 5, 9], [10], [11], [12, 12], [13], [14]]
CLS = 2
SEP = 3
MAX_TOKENS = 64
DOCUMENT_LENGTHS = (9, 30, 2, 9, 17)


def tokenize_names(_texts=None, *, add_special_tokens=True):
    names = [[CLS, *name, SEP] if add_special_tokens else name for name in NAME_TOKENS]
    return pa.array(names, pa.list_(pa.int32()))


def build_small_model(directory, method, dropout_probability=0.0):
    """Return the Hugging Face model and the `HgclrModel`, which is in training mode."""
    torch.manual_seed(1)
    model_config = ModelConfig(dropout=dropout_probability, pooling="first")
    hf_model, encoder = load_encoder(Path(directory), "encoder", MAX_TOKENS, list(PARENTS), model_config)
    priors = torch.full((LABEL_COUNT,), 0.3)
    return hf_model, HgclrModel(encoder, TAXONOMY, tokenize_names, priors, method, dropout_probability).train()


def build_small_batch(leaf_labels=([7], [6, 2], [1], [0], [3])):
    """Return a batch of up to five documents, one for each element of `leaf_labels`."""
    document_count = len(leaf_labels)
    tokens = [torch.randint(4, 60, (length,)).tolist() for length in DOCUMENT_LENGTHS[:document_count]]
    table = pa.table({"tokens": tokens, "labels": [TAXONOMY.add_ancestors(labels) for labels in leaf_labels]})
    seeds = np.arange(-2, document_count - 2, dtype=np.int32) * 1_000_003
    return Batch.from_table(table, seeds, LABEL_COUNT, MAX_TOKENS)


def list_synthetic_sequences(batch):
    """Return the token ids and the label indices of each sequence of a `SyntheticBatch`."""
    sequences = np.split(batch.input_ids, batch.lengths.cumsum())[:-1]
    return [(ids.tolist(), np.flatnonzero(row).tolist()) for ids, row in zip(sequences, batch.targets, strict=True)]
