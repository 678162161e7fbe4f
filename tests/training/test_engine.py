"""Runs DeepSpeed on forked workers. With SGD at a learning rate of 1, the weights change by minus the gradient."""

import pytest
import torch
from torch.utils._pytree import tree_map

from hgclr_dist.model.losses import compute_contrastive_loss
from hgclr_dist.runtime.distributed import all_reduce_sum
from hgclr_dist.training.step_metrics import StepTotals
from tests.support.workers import run_on_workers
from tests.training.builders import build_engine_and_loader, build_model_and_loader


def compute_engine_gradients(config):
    from hgclr_dist.training.engine import Engine

    model, loader = build_model_and_loader(config)
    engine = Engine(model, torch.optim.SGD(model.parameters(), lr=1.0), config, loader.micro_batch_count)
    old_weights = dict(engine.iter_weights())
    totals = all_reduce_sum(engine.step(loader.load_step(0), lr_multiplier=1.0))
    return totals.numpy(), {name: (old_weights[name] - weight).numpy() for name, weight in engine.iter_weights()}


def compute_autograd_gradients(config):
    model, loader = build_model_and_loader(config)
    [batch] = loader.load_step(0).micro_batches
    output = model(batch)
    projections = output.projections
    contrastive_loss = compute_contrastive_loss(projections, projections, 0, config.method.temperature, fused=False)
    totals = StepTotals(
        classification_loss=output.classification_loss / batch.document_count,
        contrastive_loss=contrastive_loss / len(projections),
        kept_token_count=output.kept_token_count,
    )
    (totals.classification_loss + config.method.contrast_weight * totals.contrastive_loss).backward()
    return torch.stack(totals).detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("world_size", "zero_stage", "micro_batch_size", "batch_size"),
    [
        *((world_size, zero_stage, None, 7) for world_size in (1, 2, 3) for zero_stage in range(4)),
        *[(1, 1, 1, 7), (2, 0, 2, 7), (3, 1, 2, 7), (2, 2, 3, 7), (2, 3, 3, 7)],
        *[(3, 1, None, 2), (3, 3, None, 1)],  # Some workers have no document.
        (3, 2, 5, 40),  # The sampler has several partitions.
    ],
)
def test_step_with_any_partitioning_has_autograd_gradients(
    base_config, world_size, zero_stage, micro_batch_size, batch_size
):
    view = "paper" if micro_batch_size else "compact"
    method = {"view": view, "contrast_weight": 0.7, "temperature": 0.3, "threshold": 0.15}
    config = base_config.with_overrides(model={"dropout": 0.0}, method=method, train={"batch_size": batch_size})
    expected = compute_autograd_gradients(config)
    config = config.with_overrides(train={"micro_batch_size": micro_batch_size}, cluster={"zero_stage": zero_stage})
    for actual in run_on_workers(world_size, compute_engine_gradients, config):
        torch.testing.assert_close(tree_map(torch.from_numpy, actual), expected, atol=1e-5, rtol=1e-4)


def record_gradient_cache_step(config):
    """Return the projections of each forward pass, and the number of calls to the graph encoder."""
    engine, loader = build_engine_and_loader(config)
    projections = []
    graph_encoder_calls = []
    engine.model.register_forward_hook(lambda _module, _inputs, output: projections.append(output.projections.tolist()))
    graph_encoder = engine.model.token_selector.label_encoder.graph_encoder
    graph_encoder.register_forward_hook(lambda *_: graph_encoder_calls.append(None))
    engine.step(loader.load_step(0), lr_multiplier=1.0)
    return projections, len(graph_encoder_calls)


def test_gradient_cache_repeats_dropout_and_encodes_labels_once(base_config):
    config = base_config.with_overrides(model={"dropout": 0.3}, train={"micro_batch_size": 4})
    [(projections, graph_encoder_call_count)] = run_on_workers(1, record_gradient_cache_step, config)
    assert len(projections) == 2 * 4
    torch.testing.assert_close(torch.tensor(projections[:4]), torch.tensor(projections[4:]))
    assert graph_encoder_call_count == 1
