from typing import NamedTuple

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import linear

from hgclr_dist.training.linear_probe import FixedLabels, LinearHead, fit_linear_probe

HIDDEN_SIZE = 48


class Clusters(NamedTuple):
    centers: torch.Tensor
    classes: torch.Tensor
    targets: torch.Tensor
    train_embeddings: torch.Tensor
    test_embeddings: torch.Tensor


def generate_clusters(label_count, documents_per_label):
    """Return Gaussian clusters whose mean is far from the origin."""
    torch.manual_seed(0)
    centers = torch.randn(label_count, HIDDEN_SIZE)
    classes = torch.arange(label_count * documents_per_label) % label_count
    embeddings = [5 + centers[classes] + torch.randn(len(classes), HIDDEN_SIZE) for _ in range(2)]
    return Clusters(centers, classes, classes[:, None] == torch.arange(label_count), *embeddings)


@pytest.mark.parametrize("label_count", [10, 141, 1000])
def test_probe_with_random_names_matches_logistic_regression(label_count):
    centers, classes, targets, train_embeddings, test_embeddings = generate_clusters(label_count, 4)
    head = fit_linear_probe(train_embeddings, targets, torch.randn_like(centers))
    accuracy = (linear(test_embeddings, *head).argmax(1) == classes).float().mean()
    mean = train_embeddings.mean(0)
    baseline = LogisticRegression(max_iter=30).fit(train_embeddings - mean, classes)
    assert accuracy > baseline.score(test_embeddings - mean, classes) - 0.05


def test_probe_for_label_without_documents_uses_its_name():
    centers, classes, targets, train_embeddings, test_embeddings = generate_clusters(30, 10)
    head = fit_linear_probe(train_embeddings[classes > 0], targets[classes > 0], centers)
    assert classes[(test_embeddings @ head.weight[0]).topk(5).indices].tolist() == [0] * 5


def test_probe_with_fixed_labels_fits_only_the_others():
    centers, classes, targets, train_embeddings, test_embeddings = generate_clusters(10, 20)
    is_fixed = torch.arange(10) < 7
    full_head = fit_linear_probe(train_embeddings, targets, centers)
    partial_head = LinearHead(full_head.weight * is_fixed[:, None], full_head.bias * is_fixed)
    head = fit_linear_probe(train_embeddings, targets, torch.randn_like(centers), FixedLabels(is_fixed, partial_head))
    assert torch.equal(head.weight[is_fixed], full_head.weight[is_fixed])
    assert torch.equal(head.bias[is_fixed], full_head.bias[is_fixed])
    assert (linear(test_embeddings, *head).argmax(1) == classes).float().mean() > 0.95


def test_probe_with_one_document_and_label_is_finite():
    head = fit_linear_probe(torch.ones(1, 8), torch.ones(1, 1, dtype=bool), torch.ones(1, 8))
    assert all(tensor.isfinite().all() for tensor in head)
