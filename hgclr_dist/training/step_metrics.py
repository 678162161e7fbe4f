"""Sums each step's metrics over the workers, and reads them a few steps late so that the host never waits for a GPU."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgclr_dist.artifacts.records import StepRecord
from hgclr_dist.data.loader import StepBatch
from hgclr_dist.errors import NonFiniteError
from hgclr_dist.runtime.distributed import all_reduce_sum, get_world_size
from hgclr_dist.runtime.transfer import HostCopy, to_device

MAX_PENDING_STEPS = 2  # The host runs this far ahead of a GPU, which hides the host's own short pauses.


class StepTotals[Value](NamedTuple):
    """The slots of the tensor that a step returns. Each is one worker's term of a sum over all workers."""

    classification_loss: Value
    contrastive_loss: Value
    kept_token_count: Value
    """The number of tokens in the positive views."""


class _HostTotals(NamedTuple):
    """The terms that the host contributes, which follow `StepTotals` in the all-reduce."""

    token_count: float
    wait_seconds: float
    stop_requested: float
    checkpoint_requested: float


class StepMetrics(NamedTuple):
    """A finished step. Rank 0's requests are reduced with the metrics, so all workers act on them at the same step."""

    record: StepRecord
    stop_requested: bool
    checkpoint_requested: bool


class _PendingStep(NamedTuple):
    batch: StepBatch
    device_values: HostCopy
    host_values: list[float]
    """Empty if they are part of `device_values`."""


class StepMetricsBuffer:
    """A queue of the steps that have been launched and whose metrics have not been read."""

    def __init__(self, contrast_weight: float, steps_per_epoch: int, device: torch.device) -> None:
        self._contrast_weight = contrast_weight
        self._steps_per_epoch = steps_per_epoch
        self._pending_steps: deque[_PendingStep] = deque()
        self._max_pending_count = MAX_PENDING_STEPS if device.type == "cuda" else 0
        self.reset_timer()

    def reset_timer(self) -> None:
        """Exclude the time until now from the next step's duration."""
        self._timer_start = time.perf_counter()

    def add(
        self, batch: StepBatch, totals: Tensor, wait_seconds: float, *, request_stop: bool, request_checkpoint: bool
    ) -> None:
        """Start to reduce and copy a step's `StepTotals`. `wait_seconds` is the time spent waiting for `batch`."""
        world_size = get_world_size()
        token_count = sum(
            micro_batch.lengths[: micro_batch.document_count].sum() for micro_batch in batch.micro_batches
        )
        host_values = list(
            _HostTotals(float(token_count), wait_seconds / world_size, float(request_stop), float(request_checkpoint))
        )
        if world_size > 1:
            totals = all_reduce_sum(torch.cat([totals, to_device(np.array(host_values, np.float32), totals.device)]))
            host_values = []
        self._pending_steps.append(_PendingStep(batch, HostCopy(totals), host_values))

    def read(self, *, drain: bool) -> list[StepMetrics]:
        """Return the oldest steps, and leave the newest pending unless `drain` is set or a step carries a request.

        Raises:
            NonFiniteError: A step's loss is an infinity or a NaN.
        """
        finished_steps = []
        while len(self._pending_steps) > (0 if drain else self._max_pending_count):
            metrics = self._wait_for_metrics(self._pending_steps.popleft())
            finished_steps.append(metrics)
            # Either request leads to a checkpoint, which includes all launched steps.
            drain = drain or metrics.stop_requested or metrics.checkpoint_requested
        return finished_steps

    def _wait_for_metrics(self, pending: _PendingStep) -> StepMetrics:
        values = pending.device_values.wait().tolist() + pending.host_values
        slot_count = len(StepTotals._fields)
        totals = StepTotals(*values[:slot_count])
        host_totals = _HostTotals(*values[slot_count:])
        completed_steps = pending.batch.step + 1
        loss = totals.classification_loss + self._contrast_weight * totals.contrastive_loss
        if not math.isfinite(loss):
            raise NonFiniteError("The loss", completed_steps)

        step_start = self._timer_start
        self.reset_timer()
        record = StepRecord(
            step=completed_steps,
            epoch=round(completed_steps / self._steps_per_epoch, 4),
            loss=loss,
            classification=totals.classification_loss,
            contrast=totals.contrastive_loss,
            kept=round(totals.kept_token_count / host_totals.token_count, 4),
            documents=sum(pending.batch.document_counts),
            tokens=round(host_totals.token_count),
            seconds=round(self._timer_start - step_start, 6),
            waited=round(host_totals.wait_seconds, 6),
        )
        return StepMetrics(record, bool(host_totals.stop_requested), bool(host_totals.checkpoint_requested))
