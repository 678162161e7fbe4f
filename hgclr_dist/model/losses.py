"""The classification losses and the contrastive loss."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from hgclr_kernels import compute_nt_xent


def compute_bce_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy of each row of [rows, labels] logits, for Boolean `targets`.

    It is averaged over the labels, which is the scale that the paper's lambda assumes.
    """
    return binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").mean(-1)


def compute_zlpr_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the ZLPR loss (Su et al. 2022) of each row of [rows, labels] logits, for Boolean `targets`.

    It is log(1 + sum of exp(s) over negative labels) + log(1 + sum of exp(-s) over positive labels). Its scale is
    nearly independent of the label count, so one `method.contrast_weight` suits any taxonomy.
    """
    negative_terms = logits.masked_fill(targets, -torch.inf)
    positive_terms = (-logits).masked_fill(~targets, -torch.inf)
    return pad(torch.stack([negative_terms, positive_terms]), (0, 1)).logsumexp(-1).sum(0)


CLASSIFICATION_LOSSES = {"bce": compute_bce_loss, "zlpr": compute_zlpr_loss}
"""By the value of `method.loss`."""


def compute_contrastive_loss(
    projections: Tensor, gathered_projections: Tensor, offset: int, temperature: float, *, fused: bool
) -> Tensor:
    """Return NT-Xent summed over one worker's projections, with those of all workers as negatives.

    Args:
        projections: [2 * local documents, hidden_size], from `HgclrModel.cast_projections`. It may be empty.
        gathered_projections: [2 * documents, hidden_size]: the `projections` of all workers, in rank order.
        offset: The index of the first row of `projections` in `gathered_projections`.
        temperature: The paper's tau.
        fused: Whether to use the Triton kernel.
    """
    if not len(projections):
        return gathered_projections.float().sum() * 0  # Every worker must run the all-gather's backward pass.
    return compute_nt_xent(projections, gathered_projections, offset, temperature, fused=fused).sum()
