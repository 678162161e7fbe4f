"""Replays training steps as CUDA graphs, with one capture for each bucket of input shapes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, override

import torch
from torch import Tensor
from torch.func import functional_call

from hgclr_dist.model.hgclr import HgclrModel, ModelOutput
from hgclr_dist.model.inputs import ModelInputs


def supports_graphs(device: torch.device) -> bool:
    """Return whether operators on `device` can be captured."""
    return device.type == "cuda"


class GraphCache[Captured]:
    """Holds each bucket's input buffer and graphs. All graphs share one memory pool, so steps must not overlap."""

    def __init__(self, device: torch.device, capture_bucket: Callable[[ModelInputs], Captured]) -> None:
        """`capture_bucket` receives a new bucket's inputs, whose device buffer is not filled yet."""
        self._device = device
        self._capture_bucket = capture_bucket
        self._entries: dict[object, tuple[Tensor, Captured]] = {}
        self._max_row_count = 0
        self._memory_pool: Any = None

    def load_inputs(self, inputs: ModelInputs) -> Captured:
        """Copy host inputs to their bucket's buffer, and return the bucket's graphs."""
        if inputs.row_count > self._max_row_count:
            # Smaller buckets reuse a larger one's memory, but a larger one captured later would add to theirs.
            self._entries.clear()
            self._max_row_count = inputs.row_count
            self._memory_pool = torch.cuda.graph_pool_handle()
        if inputs.bucket not in self._entries:
            buffer = torch.empty_like(inputs.arrays.buffer, device=self._device)
            static_inputs = replace(inputs, arrays=replace(inputs.arrays, buffer=buffer))
            self._entries[inputs.bucket] = (buffer, self._capture_bucket(static_inputs))
        buffer, captured = self._entries[inputs.bucket]
        buffer.copy_(inputs.arrays.buffer, non_blocking=True)
        return captured

    def capture_graph[Result](self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Record the kernels that `function` launches. Each replay overwrites the tensors that it returned."""
        graph = torch.cuda.CUDAGraph()
        # The loader thread pins buffers during the capture. The outer context restores the stream if the capture fails.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"),
        ):
            return graph, function()


class GraphedStep:
    """A whole step as one graph, including the optimizer. The step must have no collectives."""

    def __init__(self, device: torch.device, run_step: Callable[[ModelInputs], Tensor]) -> None:
        self._run_step = run_step
        self._cache = GraphCache(device, self._capture_step)

    def __call__(self, inputs: ModelInputs) -> Tensor:
        """Return the result of `run_step` for host inputs."""
        graph, totals = self._cache.load_inputs(inputs)
        graph.replay()
        return totals.clone()

    def _capture_step(self, inputs: ModelInputs) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        return self._cache.capture_graph(lambda: self._run_step(inputs))


@dataclass(frozen=True)
class _CapturedPasses:
    """Two graphs, and the static tensors that they read and write."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]
    grad_outputs: list[Tensor]
    gradients: list[Tensor]


class _ReplayPasses(torch.autograd.Function):
    """Passes the replayed gradients to autograd, so that ZeRO's hooks receive them as in an eager pass."""

    @staticmethod
    @override
    def forward(ctx: Any, passes: _CapturedPasses, *_parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        passes.forward_graph.replay()
        return tuple(output.clone() for output in passes.outputs)

    @staticmethod
    @override
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        torch._foreach_copy_(ctx.passes.grad_outputs, _get_differentiable_outputs(ModelOutput(*grad_outputs)))
        ctx.passes.backward_graph.replay()
        return None, *(gradient.detach() for gradient in ctx.passes.gradients)


def _get_differentiable_outputs(output: ModelOutput) -> list[Tensor]:
    return [output.classification_loss, output.projections]


class GraphedModel:
    """The model's forward and backward passes as two graphs. NT-Xent's gather and ZeRO's collectives stay outside."""

    def __init__(self, model: HgclrModel, device: torch.device) -> None:
        self._model = model
        self._gradients = [torch.empty_like(parameter) for parameter in model.parameters()]
        self._cache = GraphCache(device, self._capture_passes)

    def __call__(self, inputs: ModelInputs) -> ModelOutput:
        """Replay the forward pass. Backpropagating through its result replays the backward pass."""
        return ModelOutput(*_ReplayPasses.apply(self._cache.load_inputs(inputs), *self._model.parameters()))

    def _capture_passes(self, inputs: ModelInputs) -> _CapturedPasses:
        # Aliases of the parameters have no hooks, and no autograd nodes that belong to another stream.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in self._model.named_parameters()}
        forward_graph, output = self._cache.capture_graph(lambda: functional_call(self._model, aliases, (inputs,)))
        differentiable_outputs = _get_differentiable_outputs(output)
        grad_outputs = [torch.empty_like(tensor) for tensor in differentiable_outputs]

        def run_backward() -> None:
            gradients = torch.autograd.grad(differentiable_outputs, list(aliases.values()), grad_outputs)
            torch._foreach_copy_(self._gradients, gradients)

        backward_graph, _ = self._cache.capture_graph(run_backward)
        outputs = [tensor.detach() for tensor in output]
        return _CapturedPasses(forward_graph, backward_graph, outputs, grad_outputs, self._gradients)
