"""The workers' process group and its collectives. Without a group, this process is the only worker."""

import atexit
from datetime import timedelta
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor

COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def init_process_group(device: torch.device, store: dist.Store | None, rank: int, world_size: int) -> None:
    """Join the process group. Without `store`, torchrun's environment variables give the rendezvous."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():  # DeepSpeed keeps the first group that it sees, so a process has only one.
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def get_rank() -> int:
    """Return this worker's index."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of workers."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all workers in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def broadcast_object(value: Any) -> Any:
    """Return rank 0's `value` on every worker."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Return every worker's `value` on every worker."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


class _AllGather(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, rows: Tensor, row_counts: list[int]) -> Tensor:
        ctx.row_counts = row_counts
        padded = rows.new_zeros(max(row_counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        gathered = [torch.empty_like(padded) for _ in row_counts]
        dist.all_gather(gathered, padded)
        return torch.cat([tensor[:count] for tensor, count in zip(gathered, row_counts, strict=True)])

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sum_dtype = torch.promote_types(gradient.dtype, torch.float32)
        total = all_reduce_sum(gradient.to(sum_dtype, copy=True).contiguous())
        return total.split(ctx.row_counts)[get_rank()].to(gradient.dtype), None


def all_gather_with_grad(rows: Tensor, row_counts: list[int]) -> Tensor:
    """Concatenate all workers' rows, of which rank i has `row_counts[i]`. Gradients flow back from every worker."""
    return _AllGather.apply(rows, row_counts) if get_world_size() > 1 else rows
