"""A buffer for a GPU accepts CPU tensors, so its delayed reads can be tested without one."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hgclr_dist.data.loader import StepBatch
from hgclr_dist.training.step_metrics import StepMetricsBuffer, StepTotals


@pytest.fixture
def buffer():
    return StepMetricsBuffer(contrast_weight=0.5, steps_per_epoch=4, device=torch.device("cuda"))


def add_step(buffer, step_index, *, request_stop=False, request_checkpoint=False):
    micro_batch = SimpleNamespace(lengths=np.array([3, 5]), document_count=2)
    dummy_batch = SimpleNamespace(lengths=np.array([2]), document_count=0)
    batch = StepBatch(step_index, [micro_batch, dummy_batch], [2])
    totals = torch.tensor(StepTotals(classification_loss=3.0, contrastive_loss=4.0, kept_token_count=2.0))
    buffer.add(batch, totals, 0.125, request_stop=request_stop, request_checkpoint=request_checkpoint)


def read_steps(buffer, *, drain=False):
    return [metrics.record["step"] for metrics in buffer.read(drain=drain)]


def test_record_of_one_step_has_each_total(buffer):
    add_step(buffer, 1, request_checkpoint=True)
    [metrics] = buffer.read(drain=True)
    expected = {"step": 2, "epoch": 0.5, "loss": 5, "classification": 3, "contrast": 4, "kept": 0.25}
    assert metrics.record.items() >= (expected | {"documents": 2, "tokens": 8, "waited": 0.125}).items()
    assert metrics.checkpoint_requested
    assert not metrics.stop_requested


def test_buffer_for_gpu_leaves_two_steps_pending(buffer):
    for step_index in range(3):
        add_step(buffer, step_index)
    assert read_steps(buffer) == [1]
    assert read_steps(buffer, drain=True) == [2, 3]


@pytest.mark.parametrize("request_name", ["request_stop", "request_checkpoint"])
def test_buffer_after_request_drains_pending_steps(buffer, request_name):
    add_step(buffer, 0, **{request_name: True})
    add_step(buffer, 1)
    assert read_steps(buffer) == []
    add_step(buffer, 2)
    assert read_steps(buffer) == [1, 2, 3]
