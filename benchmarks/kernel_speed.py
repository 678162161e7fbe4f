"""Times each operator's forward and backward passes, against FlashAttention, cuDNN and torch.compile."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import dropout

import hgclr_kernels as operators
from benchmarks import harness
from benchmarks.harness import DEVICE, ON_GPU, Options, Row
from hgclr_dist import UserError
from hgclr_dist.encoder.layout import order_rows
from hgclr_dist.errors import describe_error

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
MAX_LENGTH = 512
CALLS_PER_GRAPH = 4

Forward = Callable[[], Any]


@dataclass(frozen=True)
class Sizes:
    """The sizes of a step on one worker. The defaults are BERT-base's."""

    document_count: int = 128
    mean_length: int = 278
    head_count: int = 12
    hidden_size: int = 768

    @property
    def token_count(self) -> int:
        """The number of tokens in one view of all documents."""
        return self.document_count * self.mean_length


@dataclass(frozen=True)
class Case:
    """The forward passes of one operator."""

    kernel: Forward
    baselines: dict[str, Forward]
    inputs: Sequence[Tensor]
    """The tensors whose gradients are computed. A baseline may use only some of them."""


def _draw_tensor(*shape: int, scale: float = 1, dtype: torch.dtype = DTYPE) -> Tensor:
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype).requires_grad_()


def _build_dropout(probability: float) -> operators.Dropout | None:
    return operators.Dropout(probability, torch.ones(1, dtype=torch.int32, device=DEVICE), 1) if probability else None


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, disable=not ON_GPU)


def _build_compiled_case(operator: Callable[..., Any], inputs: Sequence[Tensor]) -> Case:
    reference = _compile(operator)
    return Case(lambda: operator(fused=True), {"torch.compile": lambda: reference(fused=False)}, inputs)


def build_attention_case(sizes: Sizes, head_divisor: int, dropout_probability: float, window: int | None) -> Case:
    """Build attention over packed sequences. The baselines get separate operands, so that they copy nothing."""
    lengths = np.random.default_rng(0).gamma(7, sizes.mean_length / 7, 2 * sizes.document_count)
    order = order_rows(lengths.clip(3, MAX_LENGTH).astype(np.int64))
    offsets, tiles, _ = (torch.from_numpy(array).to(DEVICE) for array in order.build_arrays())
    layout = operators.SequenceLayout(order.lengths, offsets, tiles, MAX_LENGTH)
    row_count = len(order.token_indices)
    head_shape = sizes.head_count, sizes.hidden_size // sizes.head_count // head_divisor
    projections = _draw_tensor(row_count, 3, *head_shape)
    operands = [_draw_tensor(row_count, *head_shape) for _ in range(3)]
    bounds = offsets, offsets, MAX_LENGTH, MAX_LENGTH
    attention = partial(
        operators.compute_attention, projections, layout, window=window, dropout=_build_dropout(dropout_probability)
    )
    if not ON_GPU:
        return Case(
            partial(attention, backend="triton"), {"reference": partial(attention, backend="reference")}, [projections]
        )

    aten = torch.ops.aten
    window_sizes = {"window_size_left": window, "window_size_right": window}
    baselines: dict[str, Forward] = {
        "FlashAttention": lambda: aten._flash_attention_forward(
            *operands, *bounds, dropout_probability, is_causal=False, return_debug_mask=False, **window_sizes
        )[0]
    }
    if window is None:  # cuDNN's operator has no window, and flex attention has no dropout.
        baselines["cuDNN"] = lambda: aten._cudnn_attention_forward(
            *operands, None, *bounds, compute_log_sumexp=True, dropout_p=dropout_probability
        )[0]
    if not dropout_probability:
        sequence_indices = torch.from_numpy(np.repeat(np.arange(len(lengths)), order.lengths)).to(DEVICE)

        def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_same_sequence = sequence_indices[query] == sequence_indices[key]
            return is_same_sequence & ((query - key).abs() <= (window or MAX_LENGTH))

        block_mask = _compile(create_block_mask)(is_visible, None, None, row_count, row_count, DEVICE)
        flex = _compile(flex_attention)
        baselines["torch.compile"] = lambda: flex(
            *(operand.transpose(0, 1)[None] for operand in operands), block_mask=block_mask
        )
    return Case(partial(attention, backend="triton"), baselines, [projections, *operands])


def build_normalization_case(sizes: Sizes) -> Case:
    """Build the bias, dropout, residual connection and LayerNorm that end a sublayer."""
    branch, residual = (_draw_tensor(2 * sizes.token_count, sizes.hidden_size) for _ in range(2))
    bias = _draw_tensor(sizes.hidden_size, dtype=torch.float32)
    norm = torch.nn.LayerNorm(sizes.hidden_size, device=DEVICE)
    mask = _build_dropout(0.1)

    @_compile
    def run_compiled() -> tuple[Tensor, Tensor]:
        output = norm(dropout(branch + bias, 0.1) + residual).to(DTYPE)
        return output, output.view_as(output)

    kernel = partial(operators.add_and_normalize, branch, residual, norm, branch_bias=bias, dropout=mask, fused=True)
    return Case(kernel, {"torch.compile": run_compiled}, [branch, residual, bias, *norm.parameters()])


def build_activation_case(sizes: Sizes, *, gated: bool) -> Case:
    """Build BERT's bias and GELU, or with `gated` ModernBERT's GeGLU."""
    inputs = _draw_tensor(2 * sizes.token_count, (3 if gated else 4) * sizes.hidden_size)
    biases = [] if gated else [_draw_tensor(inputs.shape[1], dtype=torch.float32)]
    bias = biases[0] if biases else None
    return _build_compiled_case(
        lambda fused: operators.apply_gelu(inputs, bias, gated=gated, fused=fused), [inputs, *biases]
    )


def build_rotary_case(sizes: Sizes) -> Case:
    """Build the rotary position embedding."""
    head_size = sizes.hidden_size // sizes.head_count
    projections = _draw_tensor(2 * sizes.token_count, 3, sizes.head_count, head_size)
    cos, sin = torch.randn(2, len(projections), head_size // 2, device=DEVICE)
    return _build_compiled_case(lambda fused: operators.apply_rotary(projections, cos, sin, fused=fused), [projections])


def build_tree_case(sizes: Sizes, label_count: int) -> Case:
    """Build the Graphormer's attention over a two-level taxonomy."""
    projections = _draw_tensor(label_count, 3, 8, sizes.hidden_size // 8)
    labels = torch.arange(label_count, dtype=torch.int32, device=DEVICE)
    parameters = _draw_tensor(2, label_count, dtype=torch.float32), _draw_tensor(5, dtype=torch.float32)
    tree = operators.TreeBias(torch.stack([labels % math.isqrt(label_count), labels]), *parameters)
    return _build_compiled_case(
        lambda fused: operators.compute_tree_attention(projections, tree, block_pairs=label_count**2, fused=fused),
        [projections, *parameters],
    )


def build_selector_case(sizes: Sizes, label_count: int) -> Case:
    """Build the token selector, with a threshold that keeps about a tenth of the tokens, as in training."""
    token_embeddings = _draw_tensor(sizes.token_count, sizes.hidden_size)
    keys = _draw_tensor(label_count, sizes.hidden_size, scale=sizes.hidden_size**-0.5)
    targets = torch.rand(sizes.document_count, label_count, device=DEVICE).argsort(1) < 2
    seeds = torch.arange(len(token_embeddings), dtype=torch.int32, device=DEVICE)
    arguments = targets, seeds // sizes.mean_length, seeds, 0.02 * 141 / label_count
    return _build_compiled_case(
        lambda fused: operators.select_tokens(token_embeddings, keys, *arguments, fused=fused)[0],
        [token_embeddings, keys],
    )


def build_nt_xent_case(sizes: Sizes, world_size: int) -> Case:
    """Build NT-Xent of one worker's projections against those of all workers."""
    rows = _draw_tensor(2 * sizes.document_count, sizes.hidden_size, scale=sizes.hidden_size**-0.5)
    columns = _draw_tensor(world_size * len(rows), sizes.hidden_size, scale=sizes.hidden_size**-0.5)
    return _build_compiled_case(
        lambda fused: operators.compute_nt_xent(rows, columns, 0, 0.1, fused=fused), [rows, columns]
    )


CaseGroup = dict[str, Callable[[Sizes], Case]]
CASE_GROUPS: dict[str, CaseGroup] = {
    "attention kernels": {
        "attention, head size 64, dropout": partial(
            build_attention_case, head_divisor=1, dropout_probability=0.1, window=None
        ),
        "attention, head size 32": partial(build_attention_case, head_divisor=2, dropout_probability=0, window=None),
        "attention, window of 64": partial(build_attention_case, head_divisor=1, dropout_probability=0, window=64),
    },
    "layer kernels": {
        "residual, dropout and LayerNorm": build_normalization_case,
        "bias and GELU": partial(build_activation_case, gated=False),
        "GeGLU": partial(build_activation_case, gated=True),
        "rotary positions": build_rotary_case,
    },
    "method kernels": {
        "tree attention, 5,000 labels": partial(build_tree_case, label_count=5000),
        "selector, 141 labels": partial(build_selector_case, label_count=141),
        "selector, 5,000 labels": partial(build_selector_case, label_count=5000),
        "NT-Xent, 1 worker": partial(build_nt_xent_case, world_size=1),
        "NT-Xent, 64 workers": partial(build_nt_xent_case, world_size=64),
    },
}


def _prepare_passes(forward: Forward, inputs: Sequence[Tensor]) -> Callable[[], object]:
    """Return a function that runs both passes. It has run once, so everything is compiled."""
    grad_outputs: list[Tensor] = []

    def run_passes() -> object:
        outputs = forward()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not grad_outputs:
            grad_outputs.extend(torch.randn_like(output) for output in outputs)
        return torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True)

    run_passes()
    return run_passes


def _measure_milliseconds(run_passes: Callable[[], object]) -> float:
    """Return the duration of a call. On a GPU it is replayed as a CUDA graph, which excludes the launch overhead."""
    if not ON_GPU:
        return 1e3 * harness.measure_median_seconds(run_passes, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            run_passes()
    samples = []
    for _ in range(8):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / CALLS_PER_GRAPH)
    return statistics.median(samples)


def _prepare_case(case: Case) -> tuple[dict[str, Callable[[], object]], Row]:
    passes = {"kernel": _prepare_passes(case.kernel, case.inputs)}
    failures = {}
    for name, forward in case.baselines.items():
        try:
            passes[name] = _prepare_passes(forward, case.inputs)
        except RuntimeError as error:  # Which baselines exist depends on the versions of torch and cuDNN.
            failures[f"{name} error"] = describe_error(error)
    return passes, failures


def measure_cases(cases: CaseGroup, sizes: Sizes) -> list[Row]:
    """Return a row for each case, with the milliseconds of its kernel and of each baseline."""
    for build_case in cases.values():  # This compiles each case, and frees its tensors again.
        _prepare_case(build_case(sizes))
    harness.wait_for_turn()
    rows = []
    for name, build_case in cases.items():
        passes, failures = _prepare_case(build_case(sizes))
        times = {label: _measure_milliseconds(run_passes) for label, run_passes in passes.items()}
        row = {"name": name} | {f"{label} ms": value for label, value in times.items()} | failures
        kernel_time = times.pop("kernel")
        rows.append(row | {"times the best baseline": min(times.values(), default=math.nan) / kernel_time})
    return rows


def measure_kernels(options: Options) -> list[Row]:
    """Run the `kernels` suite."""
    if not ON_GPU:
        raise UserError("The kernels suite needs a GPU.")
    return [row for cases in CASE_GROUPS.values() for row in measure_cases(cases, Sizes(options.batch_size))]
