import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from hgclr_kernels import compute_nt_xent
from tests.kernels.comparison import DEVICE, DTYPES, assert_error_within_reference


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("row_count", "column_count", "offset", "width", "temperature"),
    [(2, 2, 0, 16, 1.0), (24, 24, 0, 72, 1.0), (6, 70, 62, 40, 0.05), (130, 390, 130, 128, 0.2)],
)
def test_nt_xent_matches_float64(row_count, column_count, offset, width, temperature, dtype):
    torch.manual_seed(column_count)
    columns = normalize(torch.randn(column_count, width, device=DEVICE), dim=1).to(dtype)
    rows = columns[offset : offset + row_count]
    grad_losses = torch.randn(row_count, device=DEVICE)

    def compute_results(dtype, fused):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (rows, columns)]
        losses = compute_nt_xent(*inputs, offset, temperature, fused=fused)
        gradients = torch.autograd.grad((losses * grad_losses).sum(), inputs)
        return [losses.double() + 1, *gradients]  # The loss of a single pair is 0, which has no relative error.

    assert_error_within_reference(compute_results, dtype)


def test_nt_xent_reference_equals_cross_entropy():
    projections = normalize(torch.randn(10, 8, dtype=torch.float64), dim=1)
    logits = (projections @ projections.T / 0.3).fill_diagonal_(-torch.inf)
    expected = cross_entropy(logits, torch.tensor([1, 0, 3, 2, 5, 4, 7, 6, 9, 8]), reduction="none")
    torch.testing.assert_close(compute_nt_xent(projections[4:], projections, 4, 0.3), expected[4:])
