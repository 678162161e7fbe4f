import pytest
import torch
from torch.nn.functional import layer_norm, leaky_relu

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.errors import UserError
from hgclr_dist.model.graph_encoders import HEAD_COUNT, build_graph_encoder
from tests.model.small_model import LABEL_COUNT, TAXONOMY

HIDDEN_SIZE = 16


@pytest.mark.parametrize("graph", ["gcn", "gat"])
def test_sparse_graph_encoder_matches_dense_equations(graph):
    graph_encoder = build_graph_encoder(TAXONOMY, HIDDEN_SIZE, MethodConfig(graph=graph), 0.0)
    features = torch.randn(LABEL_COUNT, HIDDEN_SIZE)
    adjacency = torch.eye(LABEL_COUNT)
    for child, label in enumerate(TAXONOMY.labels):
        adjacency[child, list(label.parents)] = 1
        adjacency[list(label.parents), child] = 1
    degrees = adjacency.sum(0)
    head_outputs = []
    for head, values in enumerate(graph_encoder.value(features).chunk(HEAD_COUNT, 1)):
        weights = adjacency / torch.outer(degrees, degrees).sqrt()
        if graph == "gat":
            source_terms, target_terms = graph_encoder.attention[:, 0, head] @ values.T
            weights = (leaky_relu(target_terms[:, None] + source_terms, 0.2) + adjacency.log()).softmax(1)
        head_outputs.append(weights @ values)
    expected = layer_norm(torch.cat(head_outputs, 1).relu() + features, [HIDDEN_SIZE])
    torch.testing.assert_close(graph_encoder(features, ForwardContext()), expected)


@pytest.mark.parametrize(("setting", "learned_bias"), [("spatial", "edge_bias"), ("edges", "spatial_bias")])
def test_graphormer_with_one_bias_disabled_learns_only_the_other(setting, learned_bias):
    graphormer = build_graph_encoder(TAXONOMY, HIDDEN_SIZE, MethodConfig(**{setting: False}), 0.0)
    assert list(dict(graphormer.named_parameters(recurse=False))) == [learned_bias]


def test_build_graph_encoder_rejects_indivisible_hidden_size():
    with pytest.raises(UserError, match="hidden size, 20, must be a multiple"):
        build_graph_encoder(TAXONOMY, 20, MethodConfig(), 0.0)
