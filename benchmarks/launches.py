"""The kernel launches of a GPU step and the bytes that they move, counted on a CPU from a trace of the step."""

from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor

from benchmarks import harness, inputs
from benchmarks.harness import Options, Row
from benchmarks.training import DEFAULT_RECIPE, PAPER_VIEW
from benchmarks.worker import build_model_and_loader, join_local_group
from hgclr_dist import Config
from hgclr_dist.encoder.backends import Backends
from hgclr_dist.runtime.environment import override_environment
from hgclr_dist.training.optimizer import build_optimizer

CPU = torch.device("cpu")
RECIPES = {DEFAULT_RECIPE: (), PAPER_VIEW: inputs.PAPER_RECIPES}


def count_launches(options: Options) -> list[Row]:
    """Run the `launches` suite. Each operator call counts as one launch, although a GPU needs several for a sort."""
    dataset = inputs.prepare_dataset(options, inputs.sample_training_documents(options))
    return [
        {"name": name} | harness.run_in_subprocess(_trace_step, inputs.build_config(options, dataset, recipes))
        for name, recipes in RECIPES.items()
        if options.is_selected(name)
    ]


def _multiply_as_on_gpu(left: Tensor, right: Tensor) -> Tensor:
    """Imitate a bf16 multiplication with a float32 result. A CPU has none, and its casts would be counted."""
    return torch.empty_like(left @ right, dtype=torch.float32)


def _trace_step(config: Config) -> Row:
    with override_environment({"TRITON_INTERPRET": "1"}), join_local_group(CPU):
        from benchmarks.step_trace import record_calls
        from hgclr_dist.training.engine import Engine
        from hgclr_kernels import linear, nt_xent

        model, loader = build_model_and_loader(config.with_overrides(speed={"precision": "bf16"}), CPU)
        model.encoder.backends = Backends(fused=True, fused_layers=True, attention="triton")
        model.input_builder = replace(model.input_builder, static_shapes=True)
        engine = Engine(model, build_optimizer(model, config.train), config, loader.micro_batch_count)
        prepared_step = engine.prepare_step(loader.load_step(0), 1.0)
        with (
            mock.patch.object(linear, "multiply_to_float32", _multiply_as_on_gpu),
            mock.patch.object(nt_xent, "multiply_to_float32", _multiply_as_on_gpu),
        ):
            for _ in range(2):  # The first step also allocates Adam's state.
                with record_calls() as calls:
                    engine.run_step(prepared_step)
    byte_counts = [call.byte_count for call in calls if call.byte_count]
    return {"launches": len(byte_counts), "gb_moved": sum(byte_counts) / 1e9}
