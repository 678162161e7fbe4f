"""Records the operator calls and kernel launches of a step, without running the kernels. It needs no GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

ALLOCATIONS = ("empty", "new_empty", "_unsafe_view")
GATHERS = ("aten.index_select.", "aten.embedding.", "aten.index.", "aten.gather.")


class Call(NamedTuple):
    """An operator call or a kernel launch."""

    name: str
    arguments: str
    """The arguments as text, with each tensor replaced by its dtype, shape and strides."""
    byte_count: int
    """The sizes of the tensors that it reads and writes, or 0 if it launches nothing."""


def _format_arguments(arguments: Any) -> str:
    return repr(tree_map_only(Tensor, lambda tensor: (tensor.dtype, tensor.shape, tensor.stride()), arguments))


def _count_bytes(*values: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = str(operator)
        result = operator(*arguments, **keywords or {})
        if operator.namespace == "profiler":
            return result
        byte_count = _count_bytes(result, result if name.startswith(GATHERS) else (arguments, keywords))
        if operator._schema.is_mutable:
            byte_count = _count_bytes(arguments, keywords)
        if operator.is_view or name.split(".")[1].startswith(ALLOCATIONS):
            byte_count = 0
        # A collective's arguments include objects whose description has their address.
        leaves = [leaf for leaf in tree_leaves((arguments, keywords)) if not isinstance(leaf, torch.ScriptObject)]
        self.calls.append(Call(name, _format_arguments(leaves), byte_count))
        return result


@contextmanager
def record_calls() -> Iterator[list[Call]]:
    """Yield a list that receives every call, including reads by `tolist` and `numpy`.

    Triton kernels are not executed, so their outputs stay uninitialized.
    """
    calls: list[Call] = []

    def record_launch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        # An attention kernel gets a view of the keys, and reads the values that follow them too.
        tensors = {value.untyped_storage().data_ptr(): value for value in arguments if isinstance(value, Tensor)}
        byte_count = sum(
            tensor.nbytes if tensor.is_contiguous() else tensor.untyped_storage().nbytes()
            for tensor in tensors.values()
        )
        calls.append(Call(f"triton.{kernel.fn.__name__}", _format_arguments((arguments, keywords)), byte_count))

    def wrap_read(name: str) -> Any:
        read = getattr(Tensor, name)

        def record_read(tensor: Tensor) -> Any:
            calls.append(Call(name, _format_arguments(tensor), tensor.nbytes))
            return read(tensor)

        return record_read

    with ExitStack() as stack:
        for kernel_class in (triton.JITFunction, InterpretedFunction):
            stack.enter_context(mock.patch.object(kernel_class, "run", record_launch))
        for name in ("tolist", "numpy"):
            stack.enter_context(mock.patch.object(Tensor, name, wrap_read(name)))
        stack.enter_context(_OperatorRecorder(calls))
        yield calls
