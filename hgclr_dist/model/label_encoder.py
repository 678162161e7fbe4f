"""Encodes each label from a learned embedding, its name and its position in the taxonomy."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.data.batch import pack_sequences
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.model.graph_encoders import build_graph_encoder
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_kernels import sum_rows

MAX_NAME_TOKENS = 64
EMBEDDING_INIT_STD = 0.02


class LabelEncoder(nn.Module):
    """Computes the label features F, and passes them through the graph encoder."""

    name_input_ids: Tensor
    """[name tokens]: all label names, concatenated, without special tokens."""
    name_label_indices: Tensor
    """[name tokens]: each token's label."""
    name_lengths: Tensor
    """[name tokens, 1]: the length of each token's name."""

    def __init__(
        self,
        taxonomy: Taxonomy,
        tokenized_names: pa.ListArray,
        hidden_size: int,
        method: MethodConfig,
        dropout_probability: float,
    ) -> None:
        super().__init__()
        input_ids, lengths = pack_sequences(tokenized_names, MAX_NAME_TOKENS)
        label_indices = np.repeat(np.arange(len(lengths)), lengths)
        self.register_buffer("name_input_ids", input_ids.int(), persistent=False)
        self.register_buffer("name_label_indices", torch.from_numpy(label_indices).int(), persistent=False)
        self.register_buffer("name_lengths", torch.from_numpy(lengths[label_indices, None]).float(), persistent=False)
        self.name_weight = 1.0 if method.names else 0.0
        self.label_embeddings = nn.Parameter(EMBEDDING_INIT_STD * torch.randn(len(taxonomy), hidden_size))
        self.graph_encoder = build_graph_encoder(taxonomy, hidden_size, method, dropout_probability)

    def forward(self, name_embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Return the [labels, hidden_size] label states L, from the word embeddings of `name_input_ids`."""
        label_count = len(self.label_embeddings)
        name_terms = name_embeddings / self.name_lengths
        name_means = sum_rows(name_terms, self.name_label_indices, label_count, fused=context.backends.fused)
        features = self.label_embeddings.add(name_means, alpha=self.name_weight)
        if isinstance(self.graph_encoder, nn.LayerNorm):
            return self.graph_encoder(features)
        return self.graph_encoder(features, context)
