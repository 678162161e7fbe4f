"""Fused operators for HGCLR and its encoders. Each has a Triton implementation and a PyTorch reference.

Triton is imported on first use. No operator adds atomically or reads a device value on the host, so results are
deterministic and the Triton implementations can be captured in a CUDA graph.
"""

from hgclr_kernels.arguments import Dropout, SequenceLayout, TreeBias, build_tile_table
from hgclr_kernels.operators import (
    AttentionBackend,
    add_and_normalize,
    apply_dropout,
    apply_gelu,
    apply_linear,
    apply_rotary,
    compute_attention,
    compute_nt_xent,
    compute_tree_attention,
    gather_rows,
    select_tokens,
    sum_rows,
)

__all__ = [
    "AttentionBackend",
    "Dropout",
    "SequenceLayout",
    "TreeBias",
    "add_and_normalize",
    "apply_dropout",
    "apply_gelu",
    "apply_linear",
    "apply_rotary",
    "build_tile_table",
    "compute_attention",
    "compute_nt_xent",
    "compute_tree_attention",
    "gather_rows",
    "select_tokens",
    "sum_rows",
]
