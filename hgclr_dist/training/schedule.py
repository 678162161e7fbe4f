"""A run's length, its learning-rate schedule, and the steps after which it evaluates and saves."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from hgclr_dist.artifacts.checkpoint import TrainerState
from hgclr_dist.config.schema import TrainConfig
from hgclr_dist.runtime.ragged import ceil_div

DEFAULT_EPOCH_COUNT = 3
MIN_WARM_START_STEPS = 100


class StepLimit(StrEnum):
    """What determines a run's number of steps. The values are phrases for messages."""

    MAX_STEPS = "--train.max-steps"
    MAX_EPOCHS = "--train.max-epochs"
    DEFAULT = f"the default of {DEFAULT_EPOCH_COUNT} epochs"
    WARM_START_DEFAULT = "the default for --init-from"


@dataclass(frozen=True)
class Schedule:
    """Everything that is a function of the step number."""

    config: TrainConfig
    steps_per_epoch: int
    total_steps: int
    limit: StepLimit
    """The limit that gives `total_steps`."""
    warmup_steps: int

    @classmethod
    def from_config(cls, config: TrainConfig, document_count: int, *, is_warm_start: bool = False) -> Self:
        """Return the schedule for `document_count` training documents. A warm start is shorter by default."""
        steps_per_epoch = ceil_div(document_count, config.batch_size)
        limits = _get_explicit_limits(config, steps_per_epoch)
        if not limits:
            limits[StepLimit.DEFAULT] = DEFAULT_EPOCH_COUNT * steps_per_epoch
            if is_warm_start:
                limits[StepLimit.WARM_START_DEFAULT] = max(steps_per_epoch // 3, MIN_WARM_START_STEPS)
        limit = min(limits, key=limits.__getitem__)
        total_steps = limits[limit]
        return cls(config, steps_per_epoch, total_steps, limit, _get_warmup_steps(config, total_steps))

    def get_lr_multiplier(self, step_index: int) -> float:
        """Return the fraction of the peak learning rate for a step, counted from 0."""
        multiplier = min((step_index + 1) / (self.warmup_steps + 1), 1.0)
        if self.config.decay:
            decay_steps = max(self.total_steps - self.warmup_steps, 1)
            multiplier = min(multiplier, (self.total_steps - step_index) / decay_steps)
        return multiplier

    def should_evaluate(self, completed_steps: int) -> bool:
        """Return whether an evaluation is due."""
        interval = self.config.eval_every or self.steps_per_epoch
        return completed_steps == self.total_steps or completed_steps % interval == 0

    def should_checkpoint(self, completed_steps: int) -> bool:
        """Return whether a checkpoint is due. One follows every evaluation."""
        interval = self.config.checkpoint_every
        return self.should_evaluate(completed_steps) or (interval is not None and completed_steps % interval == 0)

    def is_finished(self, state: TrainerState) -> bool:
        """Return whether the run has reached its last step or stopped early."""
        return state.step >= self.total_steps or state.evaluations_since_best >= self.config.patience


def _get_explicit_limits(config: TrainConfig, steps_per_epoch: int) -> dict[StepLimit, int]:
    limits = {}
    if config.max_steps:
        limits[StepLimit.MAX_STEPS] = config.max_steps
    if config.max_epochs:
        limits[StepLimit.MAX_EPOCHS] = config.max_epochs * steps_per_epoch
    return limits


def _get_warmup_steps(config: TrainConfig, total_steps: int) -> int:
    if config.warmup_steps is not None:
        return config.warmup_steps
    # A large batch has a high learning rate and few steps. Without a minimum, its first steps undo the linear probe.
    min_warmup_steps = math.isqrt(config.batch_size // 16)
    return max(total_steps // 10, min_warmup_steps)
