"""Graph encoders, which propagate label features along the taxonomy: the Graphormer, and the ablations' GCN and GAT."""

from typing import override

import torch
from torch import Tensor, nn

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.errors import UserError
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_kernels import (
    TreeBias,
    add_and_normalize,
    apply_dropout,
    apply_linear,
    compute_tree_attention,
    gather_rows,
    sum_rows,
)

HEAD_COUNT = 8
BLOCK_PAIRS = 2**19  # The reference implementation computes this many pairs of labels at once, to stay in the cache.
GAT_NEGATIVE_SLOPE = 0.2


def _create_output_norm(hidden_size: int) -> nn.LayerNorm:
    # A bias would add one constant to all of a token's scores, and the selector's softmax is invariant to that.
    return nn.LayerNorm(hidden_size, bias=False)


def _create_attention_bias(size: int, *, is_learned: bool) -> Tensor:
    """Return zeros. A constant is not persistent, because checkpoints contain only parameters."""
    zeros = torch.zeros(size)
    return nn.Parameter(zeros) if is_learned else nn.Buffer(zeros, persistent=False)


class Graphormer(nn.Module):
    """One layer of attention between all labels, with biases for the distance and the edges between each pair."""

    ancestors: Tensor
    """[depth, labels]: each label's path from the top level, padded with -1."""
    edge_indices: Tensor
    """`ancestors`, flattened and padded with each label's own index, which keeps any one index from being frequent."""
    has_ancestor: Tensor
    """[depth, labels]."""

    def __init__(
        self,
        taxonomy: Taxonomy,
        hidden_size: int,
        dropout_probability: float,
        *,
        learn_spatial_bias: bool = True,
        learn_edge_bias: bool = True,
    ) -> None:
        super().__init__()
        label_count = len(taxonomy)
        depth = max(map(len, taxonomy.paths))
        padded_paths = [path + (-1,) * (depth - len(path)) for path in taxonomy.paths]
        ancestors = torch.tensor(padded_paths, dtype=torch.int32).T.contiguous()
        edge_indices = ancestors.where(ancestors >= 0, torch.arange(label_count, dtype=torch.int32))
        self.register_buffer("ancestors", ancestors, persistent=False)
        self.register_buffer("edge_indices", edge_indices.flatten(), persistent=False)
        self.register_buffer("has_ancestor", ancestors >= 0, persistent=False)
        self.dropout_probability = dropout_probability
        self.spatial_bias = _create_attention_bias(2 * depth + 1, is_learned=learn_spatial_bias)
        """One scalar for each distance."""
        self.edge_bias = _create_attention_bias(label_count, is_learned=learn_edge_bias)
        """One scalar for the edge above each label."""
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.norm = _create_output_norm(hidden_size)

    def forward(self, features: Tensor, context: ForwardContext) -> Tensor:
        """Return L = LayerNorm(softmax(scores) V + F) for the [labels, hidden_size] features F."""
        fused = context.backends.fused
        features = features.to(context.dtype)
        path_biases = gather_rows(self.edge_bias[:, None], self.edge_indices, fused=fused).view(self.ancestors.shape)
        attention_output = compute_tree_attention(
            apply_linear(features, [self.qkv.weight], fused=fused).unflatten(1, (3, HEAD_COUNT, -1)),
            TreeBias(self.ancestors, path_biases * self.has_ancestor, self.spatial_bias),
            dropout=context.draw_dropout(self.dropout_probability),
            block_pairs=BLOCK_PAIRS,
            fused=fused,
        )
        label_states, _ = add_and_normalize(attention_output, features, self.norm, fused=fused)
        return label_states


class GraphConvolution(nn.Module):
    """A GCN layer (Kipf and Welling 2017) over parents, children and self-loops, with a residual and a norm."""

    source_indices: Tensor
    """[edges]."""
    target_indices: Tensor
    """[edges]."""

    def __init__(self, taxonomy: Taxonomy, hidden_size: int, dropout_probability: float) -> None:
        super().__init__()
        upward_edges = [(child, parent) for child, label in enumerate(taxonomy.labels) for parent in label.parents]
        downward_edges = [(parent, child) for child, parent in upward_edges]
        self_loops = [(label, label) for label in range(len(taxonomy))]
        edges = torch.tensor(upward_edges + downward_edges + self_loops)
        self.register_buffer("source_indices", edges[:, 0].contiguous(), persistent=False)
        self.register_buffer("target_indices", edges[:, 1].contiguous(), persistent=False)
        self.dropout_probability = dropout_probability
        self.value = nn.Linear(hidden_size, hidden_size, bias=False)
        self.norm = _create_output_norm(hidden_size)

    def forward(self, features: Tensor, context: ForwardContext) -> Tensor:
        """Return label states for [labels, hidden_size] `features`."""
        fused = context.backends.fused
        values = self.value(features)
        edge_weights = self.compute_edge_weights(values.unflatten(1, (HEAD_COUNT, -1)), fused=fused)
        edge_weights = apply_dropout(edge_weights, context.draw_dropout(self.dropout_probability), fused=fused)
        source_values = gather_rows(values, self.source_indices, fused=fused).unflatten(1, (HEAD_COUNT, -1))
        messages = (source_values * edge_weights[..., None]).flatten(1)
        return self.norm(sum_rows(messages, self.target_indices, len(values), fused=fused).relu() + features)

    def compute_edge_weights(self, values: Tensor, *, fused: bool) -> Tensor:
        """Return [edges, heads] weights for [labels, heads, head size] values, or [edges, 1] if all heads agree."""
        degrees = sum_rows(values.new_ones(len(self.source_indices), 1), self.target_indices, len(values), fused=fused)
        return (degrees[self.source_indices] * degrees[self.target_indices]).rsqrt()


class GraphAttention(GraphConvolution):
    """A GAT layer (Veličković et al. 2018), in which attention replaces the fixed edge weights."""

    def __init__(self, taxonomy: Taxonomy, hidden_size: int, dropout_probability: float) -> None:
        super().__init__(taxonomy, hidden_size, dropout_probability)
        head_size = hidden_size // HEAD_COUNT
        self.attention = nn.Parameter(torch.randn(2, 1, HEAD_COUNT, head_size) * (HEAD_COUNT / hidden_size) ** 0.5)

    @override
    def compute_edge_weights(self, values: Tensor, *, fused: bool) -> Tensor:
        source_terms, target_terms = (values * self.attention).sum(3)  # [labels, heads] each
        source_scores = gather_rows(source_terms, self.source_indices, fused=fused)
        target_scores = gather_rows(target_terms, self.target_indices, fused=fused)
        scores = nn.functional.leaky_relu(source_scores + target_scores, GAT_NEGATIVE_SLOPE)  # [edges, heads]

        # A softmax over each label's incoming edges.
        indices = self.target_indices[:, None].expand_as(scores)
        maxima = torch.zeros_like(source_terms).scatter_reduce(0, indices, scores.detach(), "amax", include_self=False)
        exponentials = (scores - maxima[self.target_indices]).exp()
        sums = sum_rows(exponentials, self.target_indices, len(values), fused=fused)
        return exponentials / gather_rows(sums, self.target_indices, fused=fused)


def build_graph_encoder(
    taxonomy: Taxonomy, hidden_size: int, method: MethodConfig, dropout_probability: float
) -> nn.Module:
    """Return the module for `method.graph`. For `none` it is a LayerNorm, whose `forward` takes no context.

    Raises:
        UserError: `hidden_size` is not a multiple of the head count.
    """
    if hidden_size % HEAD_COUNT:
        raise UserError(
            f"The encoder's hidden size, {hidden_size}, must be a multiple of the graph encoder's {HEAD_COUNT} heads."
        )
    match method.graph:
        case "graphormer":
            return Graphormer(
                taxonomy,
                hidden_size,
                dropout_probability,
                learn_spatial_bias=method.spatial,
                learn_edge_bias=method.edges,
            )
        case "gcn":
            return GraphConvolution(taxonomy, hidden_size, dropout_probability)
        case "gat":
            return GraphAttention(taxonomy, hidden_size, dropout_probability)
        case "none":
            return _create_output_norm(hidden_size)
