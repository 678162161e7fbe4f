import pytest
import torch

from hgclr_kernels import select_tokens
from tests.kernels.comparison import DEVICE, DTYPES, assert_error_within_reference

THRESHOLD = 0.02


def build_inputs(token_count, label_count, width, dtype):
    """Return the inputs for three documents, of which the second has no label."""
    torch.manual_seed(label_count)
    embeddings = torch.randn(token_count, width).to(dtype)
    keys = (torch.randn(label_count, width) * 2 / width**0.5).to(dtype)
    targets = torch.rand(3, label_count) < 0.05
    targets[0, label_count // 2] = True
    targets[1] = False
    document_indices = (torch.arange(token_count) * 3 // token_count).int()
    seeds = torch.randint(-(2**31), 2**31, (token_count,), dtype=torch.int32)
    return [tensor.to(DEVICE) for tensor in (embeddings, keys, targets, document_indices, seeds)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("token_count", "label_count", "width", "temperature"),
    [(7, 1, 16, 1.0), (1, 103, 40, 1.0), (150, 103, 72, 0.5), (131, 141, 128, 1.0), (33, 5000, 24, 2.0)],
)
def test_select_tokens_matches_float64(token_count, label_count, width, temperature, dtype):
    embeddings, keys, targets, document_indices, seeds = build_inputs(token_count, label_count, width, dtype)
    arguments = targets, document_indices, seeds, THRESHOLD, temperature
    has_target = targets.any(1)[document_indices]
    has_finite_odds = has_target & (label_count > 1)
    _, exact_log_odds = select_tokens(embeddings.double(), keys.double(), *arguments, fused=False)
    exact_weights = (exact_log_odds.sigmoid() > THRESHOLD).double()
    # Rounding can flip a token that is near the threshold.
    is_decisive = (exact_log_odds - torch.tensor(THRESHOLD).logit()).abs() > 0.2
    grad_weights = torch.randn(token_count, device=DEVICE) * is_decisive

    def compute_results(dtype, fused):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (embeddings, keys)]
        weights, log_odds = select_tokens(*inputs, *arguments, fused=fused)
        assert torch.equal(weights[is_decisive].double(), exact_weights[is_decisive])
        assert not weights[~has_target].any()
        gradients = torch.autograd.grad((weights * grad_weights).sum(), inputs)
        return [log_odds.double().where(has_finite_odds, 0), *gradients]

    assert_error_within_reference(compute_results, dtype)
