"""Each ZeRO stage against DistributedDataParallel, with the same model and loader, on this machine."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import harness, inputs
from benchmarks.harness import ON_GPU, Options, Row
from benchmarks.worker import build_model_and_loader, join_local_group
from hgclr_dist import Config
from hgclr_dist.data.loader import BatchLoader, StepBatch
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.runtime.cpu_tuning import apply_cpu_tuning
from hgclr_dist.runtime.distributed import get_world_size
from hgclr_dist.training.optimizations import enable_optimizations
from hgclr_dist.training.optimizer import build_optimizer

INDEPENDENT = "no communication"
DDP = "DDP"
ZERO_STAGES = {f"ZeRO {stage}": stage for stage in range(4)}

StepFunction = Callable[[StepBatch], object]


class _Collective(NamedTuple):
    argument_index: int
    """The argument that contains the unsharded tensor."""
    ring_pass_count: int
    """The number of times that a ring algorithm sends that tensor from each worker."""


COLLECTIVES = {
    "all_reduce": _Collective(0, 2),
    "all_gather": _Collective(0, 1),
    "all_gather_into_tensor": _Collective(0, 1),
    "all_gather_single": _Collective(0, 1),
    "reduce": _Collective(0, 1),
    "reduce_scatter_tensor": _Collective(1, 1),
    "reduce_scatter_single": _Collective(1, 1),
}


def compare_engines(options: Options) -> list[Row]:
    """Run the `engines` suite. Each row is that of the variant's slowest worker."""
    world_size = max(options.workers)
    dataset = inputs.prepare_dataset(options, inputs.sample_training_documents(options, world_size=world_size))
    config = inputs.build_config(options, dataset)
    rows = []
    for variant in filter(options.is_selected, (INDEPENDENT, DDP, *ZERO_STAGES)):
        store_path = inputs.get_scratch_path(options).url
        argument_lists = [(config, options, variant, store_path, rank, world_size) for rank in range(world_size)]
        worker_rows = harness.run_in_parallel(_measure_worker, argument_lists)
        rows.append({"name": variant} | max(worker_rows, key=lambda row: row["step_seconds"]))
    return rows


def _measure_worker(config: Config, options: Options, variant: str, store_path: str, rank: int, world_size: int) -> Row:
    device = torch.device("cuda", rank) if ON_GPU else torch.device("cpu")
    torch.set_num_threads(max(torch.get_num_threads() // world_size, 1))
    store = dist.FileStore(store_path, world_size)
    with join_local_group(device) if variant == INDEPENDENT else join_local_group(device, store, rank, world_size):
        config = config.with_overrides(
            train={"batch_size": get_world_size() * options.batch_size, "micro_batch_size": None},
            cluster={"zero_stage": ZERO_STAGES.get(variant, 1)},
        )
        model, loader = build_model_and_loader(config, device)
        batches = [loader.load_step(step) for step in range(options.total_steps)]
        run_step = (_build_ddp_step if variant == DDP else _build_zero_step)(model, config, loader)
        with apply_cpu_tuning(device):
            for batch in batches[: options.warmup]:
                run_step(batch)
            _wait_for_workers(store, rank, world_size)
            start = harness.read_clock()
            for batch in batches[options.warmup :]:
                run_step(batch)
            step_seconds = (harness.read_clock() - start) / options.steps
        row = {
            "step_seconds": step_seconds,
            "documents_per_second": world_size * options.batch_size / step_seconds,
            "peak_gb": harness.get_peak_gb(),
        }
        if variant == "ZeRO 1":
            row |= _measure_communication(lambda: run_step(batches[0]), device)
        return row


def _wait_for_workers(store: dist.Store, rank: int, world_size: int) -> None:
    """Synchronize through the store, since independent workers share no process group."""
    store.set(str(rank), "ready")
    store.wait([str(other_rank) for other_rank in range(world_size)])


def _build_zero_step(model: HgclrModel, config: Config, loader: BatchLoader) -> StepFunction:
    from hgclr_dist.training.engine import Engine

    enable_optimizations(model, config, loader, print)
    engine = Engine(model, build_optimizer(model, config.train), config, loader.micro_batch_count)
    return lambda batch: engine.step(batch, 1.0)


def _build_ddp_step(model: HgclrModel, config: Config, loader: BatchLoader) -> StepFunction:
    from hgclr_dist.training.engine import compute_global_contrastive_loss

    enable_optimizations(model, config.with_overrides(speed={"cuda_graphs": False}), loader, print)
    optimizer = build_optimizer(model, config.train)
    ddp_model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def run_step(batch: StepBatch) -> None:
        [micro_batch] = batch.micro_batches
        output = ddp_model(micro_batch)
        contrastive_loss = compute_global_contrastive_loss(model, output.projections, batch.document_counts)
        loss = output.classification_loss / sum(batch.document_counts) + model.method.contrast_weight * contrastive_loss
        (loss * get_world_size()).backward()  # DDP averages the gradients, and the losses are the terms of a sum.
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _measure_communication(run_step: Callable[[], object], device: torch.device) -> Row:
    """Return a step's traffic, the bandwidth of an all-reduce, and the duration that the two predict."""
    traffic_mb = _count_ring_bytes(run_step) / 1e6
    probe = torch.zeros(2**24, device=device)
    probe_mb = COLLECTIVES["all_reduce"].ring_pass_count * probe.nbytes / 1e6
    mb_per_second = probe_mb / harness.measure_median_seconds(lambda: dist.all_reduce(probe), 9)
    return {
        "ring_mb": traffic_mb,
        "ring_mb_per_second": mb_per_second,
        "predicted_communication_seconds": traffic_mb / mb_per_second,
    }


def _count_ring_bytes(run_step: Callable[[], object]) -> int:
    """Count the bytes that a step's collectives would send from each worker of a large ring."""
    import deepspeed.comm

    byte_counts = []

    def wrap_collective(function: Callable[..., Any], collective: _Collective) -> Callable[..., Any]:
        def count_and_call(*arguments: Any, **keywords: Any) -> Any:
            argument = [*arguments, *keywords.values()][collective.argument_index]
            tensors = argument if isinstance(argument, list) else [argument]
            byte_counts.append(collective.ring_pass_count * sum(tensor.nbytes for tensor in tensors))
            return function(*arguments, **keywords)

        return count_and_call

    with ExitStack() as stack:
        for name, collective in COLLECTIVES.items():
            if hasattr(dist, name):
                stack.enter_context(mock.patch.object(dist, name, wrap_collective(getattr(dist, name), collective)))
        backend = deepspeed.comm.comm.cdb  # It keeps a reference to the original function.
        stack.enter_context(mock.patch.object(backend, "all_gather_function", dist.all_gather_into_tensor))
        run_step()
    return sum(byte_counts)
