"""The properties of static shapes and CUDA graphs that can be tested without a GPU."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.step_trace import record_calls
from hgclr_dist.data.batch import Batch
from hgclr_dist.encoder.backends import Backends
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.runtime.distributed import all_reduce_sum
from hgclr_dist.training import cuda_graphs
from tests.support.workers import run_on_workers
from tests.training.builders import build_engine_and_loader, build_model_and_loader, enable_static_shapes
from tests.training.emulated_graphs import EmulatedGraph, install_emulation

METHODS = {
    "defaults": {},
    "paper": {"view": "paper", "loss": "bce", "name_share": 0, "swap_weight": 0},
    "flat": {"positives": "none"},
    "gat": {"graph": "gat"},
    "dropout": {"positives": "dropout"},
    "random-compact": {"positives": "random"},
    "random-paper": {"positives": "random", "view": "paper"},
}
HOST_READS = ("aten._local_scalar_dense", "aten.nonzero", "aten.is_nonzero", "aten.equal", "tolist", "numpy")
HOST_CONSTANTS = ("aten.lift_fresh",)
ATOMIC_ADDS = ("aten.index_add", "aten.scatter_add", "aten.index_put", "aten._index_put", "aten.embedding_dense")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("batch_size", [1, 7])
def test_static_shapes_preserve_outputs_and_gradients(base_config, method, batch_size):
    config = base_config.with_overrides(method=METHODS[method], train={"batch_size": batch_size})
    model, loader = build_model_and_loader(config)

    def compute_results(batch):
        output = model(batch)
        loss = output.classification_loss + output.projections[:, 0].sum()
        return output, torch.autograd.grad(loss, model.parameters())

    batches = [loader.load_step(step_index).micro_batches[0] for step_index in range(4)]
    expected = list(map(compute_results, batches))
    enable_static_shapes(model)
    torch.testing.assert_close(list(map(compute_results, batches)), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("mean_length", "batch_size"), [(278, 32), (278, 12), (60, 32)])
def test_static_shapes_need_few_buckets_and_little_padding(base_config, dataset, mean_length, batch_size):
    """The lengths are independent, so the batches vary more than the sampler's balanced ones."""
    model, _ = build_model_and_loader(base_config)
    dynamic_builder = replace(model.input_builder, max_tokens=512)
    static_builder = replace(dynamic_builder, static_shapes=True)
    rng = np.random.default_rng(0)
    buckets = set()
    padded_row_count = real_row_count = 0
    for _ in range(200):
        lengths = rng.gamma(7, mean_length / 7, batch_size).clip(3, 512).astype(int)
        table = pa.table({"tokens": [[5] * length for length in lengths], "labels": [[0]] * batch_size})
        seeds = rng.integers(-(2**31), 2**31, batch_size, np.int32)
        batch = Batch.from_table(table, seeds, len(dataset.taxonomy), 512)
        inputs = static_builder.build_inputs(batch)
        buckets.add(inputs.bucket)
        padded_row_count += inputs.row_count
        real_row_count += dynamic_builder.build_inputs(batch).row_count
    assert len(buckets) <= 16
    assert padded_row_count < 1.04 * real_row_count


def trace_two_steps_of_one_bucket(config):
    backends = Backends(fused=True, fused_layers=True, attention="triton")
    engine, loader = build_engine_and_loader(config, backends, static_shapes=True)
    steps = [engine.prepare_step(loader.load_step(step_index), 1 / (step_index + 1)) for step_index in range(24)]
    steps_by_bucket = defaultdict(list)
    for step in steps:
        steps_by_bucket[step.micro_batches[0].bucket].append(step)
    first, second, *_ = max(steps_by_bucket.values(), key=len)
    assert first.batch.micro_batches[0].lengths.tolist() != second.batch.micro_batches[0].lengths.tolist()
    traces = []
    for step in (steps[0], first, second):
        with record_calls() as calls:
            engine.run_step(step)
        traces.append(calls)
    return traces[1:]  # The very first step also allocates Adam's state.


@pytest.mark.parametrize(
    ("method", "model_type", "zero_stage"),
    [*((name, "bert", 1) for name in METHODS), ("defaults", "modernbert", 1), ("defaults", "distilbert", 2)],
)
def test_steps_of_one_bucket_make_identical_calls_without_host_reads(
    base_config, encoders, method, model_type, zero_stage
):
    config = base_config.with_overrides(
        method=METHODS[method], model={"encoder": encoders[model_type]}, cluster={"zero_stage": zero_stage}
    )
    [(first_trace, second_trace)] = run_on_workers(1, trace_two_steps_of_one_bucket, config)
    assert first_trace == second_trace
    names = {call.name for call in first_trace}
    assert {"triton.attention_backward_key_kernel", "aten._fused_adamw_.tensor_lr"} <= names
    assert not [name for name in names if name.startswith(HOST_READS + HOST_CONSTANTS + ATOMIC_ADDS)]


class EmulationResult(NamedTuple):
    totals: np.ndarray
    weights: np.ndarray
    capture_count: int
    notices: list[str]


def train_with_emulation(config, mode):
    """Run 15 steps with static shapes. `mode` is `eager`, `graphs` or `failing_capture`."""
    notices = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_emulation(monkeypatch)
        if mode == "eager":
            monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda _: False)
        if mode == "failing_capture":
            monkeypatch.setattr(HgclrModel, "cast_projections", lambda _, tensor: tensor + 0 * tensor.sum().item())
        backends = Backends(attention="flash")
        engine, loader = build_engine_and_loader(config, backends, static_shapes=True, notify=notices.append)
        step_totals = [engine.step(loader.load_step(step_index), 1 / (step_index + 1)) for step_index in range(15)]
    totals = all_reduce_sum(torch.stack(step_totals))
    weights = torch.cat([weight.flatten() for _, weight in engine.iter_weights()])
    return EmulationResult(totals.numpy(), weights.numpy(), EmulatedGraph.capture_count, notices)


@pytest.mark.parametrize(
    ("world_size", "zero_stage", "graphs_per_bucket"), [(1, 1, 1), (2, 0, 2), (2, 1, 2), (2, 2, 2)]
)
def test_replayed_steps_equal_eager_steps(base_config, world_size, zero_stage, graphs_per_bucket):
    """The steps include the short last one of an epoch, and dropout is on."""
    config = base_config.with_overrides(cluster={"zero_stage": zero_stage})
    expected, *_ = run_on_workers(world_size, train_with_emulation, config, "eager")
    for actual in run_on_workers(world_size, train_with_emulation, config, "graphs"):
        np.testing.assert_array_equal(actual.totals, expected.totals)
        np.testing.assert_array_equal(actual.weights, expected.weights)
        assert 2 <= actual.capture_count / graphs_per_bucket < 14
        assert not actual.notices


def test_step_after_failed_capture_runs_eagerly_with_notice(base_config):
    [expected] = run_on_workers(1, train_with_emulation, base_config, "eager")
    [actual] = run_on_workers(1, train_with_emulation, base_config, "failing_capture")
    np.testing.assert_array_equal(actual.weights, expected.weights)
    assert actual.capture_count == 1
    [notice] = actual.notices
    assert notice.startswith("Turned off CUDA graphs")
