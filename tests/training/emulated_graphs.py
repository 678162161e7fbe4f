"""Emulates CUDA graphs on a CPU.

A capture records operator calls without running them, and a replay runs the same calls on the same memory with the same
scalar arguments. So every value that a real graph would make constant is constant here too.
"""

from contextlib import contextmanager, nullcontext

import torch
import torch.utils.flop_counter  # It inspects the flash operator on import, so it must come before the patch.
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hgclr_dist.training import cuda_graphs


def move_to_meta(tensor):
    return tensor.to("meta")


def allocate_on_cpu(meta_tensor):
    return torch.empty_strided(meta_tensor.shape, meta_tensor.stride(), dtype=meta_tensor.dtype)


class EmulatedGraph(TorchDispatchMode):
    capture_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        EmulatedGraph.capture_count += 1

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator.is_view or operator.namespace == "profiler" or "_unsafe_view" in str(operator):
            return operator(*arguments, **keywords)
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords))
        if operator._schema.is_mutable:
            self.calls.append((operator, aliases, None))
            return keywords.get("out", arguments[0]) if operator._schema.returns else None
        # Reading a value fails on the meta device, as it does in a capture.
        meta_arguments, meta_keywords = tree_map_only(torch.Tensor, move_to_meta, (arguments, keywords))
        outputs = tree_map_only(torch.Tensor, allocate_on_cpu, operator(*meta_arguments, **meta_keywords))
        self.calls.append((operator, aliases, tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, (arguments, keywords), outputs in self.calls:
            results = operator(*arguments, **keywords)
            if outputs is not None:
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if isinstance(output, torch.Tensor) and result is not None:
                        output.copy_(result)


def compute_masked_attention(query, key, value, offsets, *_, scale, window_size_left, **__):
    """Replace the flash operator. Like the original, this reads no offset on the host."""
    rows = torch.arange(len(query))
    sequence_indices = (rows[:, None] >= offsets).sum(1)
    mask = sequence_indices[:, None] == sequence_indices
    if window_size_left is not None:
        mask &= (rows[:, None] - rows).abs() <= window_size_left
    operands = (operand.transpose(0, 1) for operand in (query, key, value))
    return (scaled_dot_product_attention(*operands, mask, scale=scale).transpose(0, 1),)


def install_emulation(monkeypatch):
    @contextmanager
    def capture_graph(graph, *_, **__):
        with graph:
            yield

    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", compute_masked_attention)
