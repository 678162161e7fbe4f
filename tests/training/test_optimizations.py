"""An optimization that fails, or disagrees with the reference, is turned off with a notice."""

import pytest
import torch

from hgclr_dist import UserError
from hgclr_dist.config.schema import SpeedConfig
from hgclr_dist.encoder import backends, layers
from hgclr_dist.encoder.backends import Backends, select_backends
from hgclr_dist.runtime.distributed import get_rank, get_world_size
from hgclr_dist.training import optimizations
from tests.support.workers import run_on_workers
from tests.training.builders import build_model_and_loader
from tests.training.emulated_graphs import EmulatedGraph, install_emulation

ALL_KERNELS = Backends(fused=True, fused_layers=True, attention="triton")


@pytest.mark.parametrize(
    ("settings", "dtype", "expected"),
    [
        ({}, torch.bfloat16, ALL_KERNELS),
        ({}, torch.float32, ALL_KERNELS),
        ({"kernels": False}, torch.bfloat16, Backends(attention="flash")),
        ({"kernels": False}, torch.float32, Backends()),
        ({"flash": False}, torch.bfloat16, Backends(fused=True, fused_layers=True)),
        ({"compile": False}, torch.bfloat16, Backends(fused=True, attention="triton")),
    ],
)
def test_speed_settings_on_gpu_select_backends(monkeypatch, settings, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert select_backends(SpeedConfig(**settings), torch.device("cuda"), dtype) == expected


def test_kernels_on_cpu_without_interpreter_are_rejected(base_config, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    config = base_config.with_overrides(speed={"kernels": True})
    model, loader = build_model_and_loader(config)
    with pytest.raises(UserError, match=r"--speed\.kernels needs a GPU"):
        optimizations.enable_optimizations(model, config, loader, pytest.fail)


def enable_optimizations_with_fault(config, fault):
    """Replace the kernels with reference implementations, and inject `fault` into one of them on the last rank."""
    from hgclr_kernels import operators

    local_fault = fault if get_rank() == get_world_size() - 1 else None

    def raise_error(*_, **__):
        raise OSError("no C compiler")

    def compute_attention(*arguments, backend, **options):
        if backend == "triton":
            if local_fault == "attention":
                raise_error()
            backend = "reference" if options["dropout"] else "flash"
        return operators.compute_attention(*arguments, backend=backend, **options)

    def apply_gelu(*arguments, fused, **options):
        output = operators.apply_gelu(*arguments, fused=False, **options)
        return -3 * output if fused and local_fault == "layers" else output

    requested = Backends(fused_layers=fault == "layers", attention="triton")
    notices = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_emulation(monkeypatch)
        monkeypatch.setattr(backends, "_supports_flash", lambda *_: True)
        monkeypatch.setattr(optimizations, "select_backends", lambda *_: requested)
        monkeypatch.setattr(optimizations, "_should_use_graphs", lambda *_: fault != "layers")
        monkeypatch.setattr(layers, "compute_attention", compute_attention)
        monkeypatch.setattr(layers, "apply_gelu", apply_gelu)
        if local_fault == "graphs":
            monkeypatch.setattr(EmulatedGraph, "replay", raise_error)
        model, loader = build_model_and_loader(config)
        optimizations.enable_optimizations(model, config, loader, notices.append)
    assert model.training
    assert model.method == config.method == model.input_builder.method
    assert all(parameter.grad is None for parameter in model.parameters())
    return model.encoder.backends, model.input_builder.static_shapes, notices


@pytest.mark.parametrize(
    ("fault", "attention", "uses_graphs", "notice"),
    [
        (None, "triton", True, None),
        ("layers", "triton", False, "fused encoder layers, which failed its check on this machine: it changes the"),
        ("attention", "flash", True, "Triton attention kernel, which failed its check on this machine: OSError: no C"),
        ("graphs", "triton", False, "CUDA graphs, which failed their check on this machine: OSError"),
    ],
)
def test_fault_on_one_worker_disables_optimization_on_all(base_config, fault, attention, uses_graphs, notice):
    for selected, static_shapes, notices in run_on_workers(2, enable_optimizations_with_fault, base_config, fault):
        assert selected == Backends(attention=attention), notices
        assert static_shapes == uses_graphs, notices
        assert [notice in text for text in notices] == ([True] if notice else [])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"speed.cuda_graphs": False}, False),
        ({"cluster.zero_stage": 3}, False),
        ({"train.micro_batch_size": 8}, False),
        ({"method.positives": "adversarial"}, False),
    ],
)
def test_graphs_with_incompatible_setting_are_not_used(base_config, overrides, expected):
    config = base_config.with_dotted_overrides(overrides)
    model, loader = build_model_and_loader(config)
    model.encoder.backends = ALL_KERNELS
    assert optimizations._should_use_graphs(model, config, loader) == expected
