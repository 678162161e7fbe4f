"""Enables a run's optimizations, after comparing each with the reference implementation on the current device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from hgclr_dist.config.schema import Config, SpeedConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.encoder.backends import Backends, Results, find_discrepancy, select_backends, verify_backends
from hgclr_dist.errors import UserError
from hgclr_dist.model.hgclr import HgclrModel, ModelOutput
from hgclr_dist.model.losses import compute_contrastive_loss
from hgclr_dist.runtime.distributed import all_gather_objects
from hgclr_dist.training import cuda_graphs

# A limit on row_count * hidden_size**2, which is 29,000 rows of BERT-base. Above it, kernels take longer than their
# launches, so padding would cost more than a graph saves, and ZeRO can overlap its collectives with the backward pass.
MAX_GRAPH_WORK = 2**34


def enable_optimizations(model: HgclrModel, config: Config, loader: BatchLoader, notify: Callable[[str], None]) -> None:
    """Set the model's backends and its input builder. All workers make the same choices.

    Args:
        model: The model, on its device.
        config: The requested optimizations, and the settings that rule out CUDA graphs.
        loader: Provides the documents for the comparisons.
        notify: Receives a message for each optimization that is turned off.

    Raises:
        UserError: `speed.kernels` is set on a device that cannot run them.
    """
    device = model.classifier.weight.device
    if config.speed.kernels and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("--speed.kernels needs a GPU, or TRITON_INTERPRET=1. Remove that flag.")
    model.input_builder = replace(model.input_builder, pin_memory=device.type == "cuda")
    _enable_backends(model, config.speed, loader, notify)
    if _should_use_graphs(model, config, loader):
        _enable_static_shapes(model, loader, notify)
    model.zero_grad()


def _enable_backends(model: HgclrModel, speed: SpeedConfig, loader: BatchLoader, notify: Callable[[str], None]) -> None:
    device = model.classifier.weight.device
    dtype = model.encoder.activation_dtype

    def compute_results(backends: Backends, *, with_dropout: bool) -> Results:
        model.encoder.backends = backends
        model.train(with_dropout)
        return _compute_results(model, model(loader.load_sample_batch()))

    requested = select_backends(speed, device, dtype)
    with _keep_all_tokens(model):
        model.encoder.backends = verify_backends(requested, compute_results, device, dtype, notify, all_gather_objects)
    model.train()


@contextmanager
def _keep_all_tokens(model: HgclrModel) -> Iterator[None]:
    """Disable token dropping. Rounding can move a token across the cutoff, which would look like a faulty kernel."""
    original_method = model.method
    original_builder = model.input_builder
    model.method = original_method.model_copy(update={"threshold": 0.0, "keep_share": 1.0})
    model.input_builder = replace(original_builder, method=model.method)
    try:
        yield
    finally:
        model.method = original_method
        model.input_builder = original_builder


def _should_use_graphs(model: HgclrModel, config: Config, loader: BatchLoader) -> bool:
    backends = model.encoder.backends
    if not (config.speed.cuda_graphs and backends.fused and backends.attention != "reference"):
        return False
    if config.cluster.zero_stage == 3 or loader.micro_batch_count > 1 or config.method.positives == "adversarial":
        return False
    [first_batch] = loader.load_step(0).micro_batches
    row_count = model.input_builder.build_inputs(first_batch).row_count
    return max(all_gather_objects(row_count)) * model.encoder.hidden_size**2 <= MAX_GRAPH_WORK


def _enable_static_shapes(model: HgclrModel, loader: BatchLoader, notify: Callable[[str], None]) -> None:
    """Pad the inputs to buckets, which makes the engine use CUDA graphs, unless a replay fails on any worker."""
    dynamic_builder = model.input_builder
    model.input_builder = replace(dynamic_builder, static_shapes=True)
    if not cuda_graphs.supports_graphs(model.classifier.weight.device):
        return
    discrepancies = all_gather_objects(_find_graph_discrepancy(model, loader.load_sample_batch()))
    if discrepancy := next(filter(None, discrepancies), None):
        notify(f"Turned off CUDA graphs, which failed their check on this machine: {discrepancy}")
        model.input_builder = dynamic_builder


def _find_graph_discrepancy(model: HgclrModel, batch: Batch) -> str | None:
    """Compare a replay with an eager pass. The capture sees an empty buffer, so only the replay reads `batch`."""
    device = model.classifier.weight.device
    inputs = model.input_builder.build_inputs(batch)
    model.train(model.encoder.backends.attention != "flash")  # The flash operator draws new masks in each pass.
    expected = _compute_results(model, model(inputs.to(device)))
    discrepancy = find_discrepancy(
        lambda: _compute_results(model, cuda_graphs.GraphedModel(model, device)(inputs)), expected
    )
    model.train()
    return discrepancy


def _compute_results(model: HgclrModel, output: ModelOutput) -> Results:
    """Backpropagate this worker's losses, without collectives, and return the tensors to compare."""
    loss = output.classification_loss
    if not model.is_flat:
        projections = model.cast_projections(output.projections)
        loss = loss + compute_contrastive_loss(projections, projections, 0, model.method.temperature, fused=model.fused)
    model.zero_grad()
    loss.backward()
    results = {"loss": loss.detach(), "projections": output.projections.detach()}
    for name, module in (("encoder's gradient", model.encoder), ("selector's gradient", model.token_selector)):
        if module is not None:
            gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            results[name] = torch.cat([gradient.flatten() for gradient in gradients])
    return results
