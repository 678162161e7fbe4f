"""The events that rank 0 reports while it trains, and the interface that receives them."""

from dataclasses import dataclass
from typing import Protocol

from hgclr_dist.artifacts.records import EvaluationRecord, StepRecord


@dataclass(frozen=True)
class TrainingStarted:
    """The workers are set up, and from now on a stop request produces a checkpoint."""

    step: int
    """The number of completed steps, which is nonzero for a resumed run."""
    world_size: int
    device_type: str


@dataclass(frozen=True)
class StepCompleted:
    """The device has finished a step."""

    record: StepRecord


@dataclass(frozen=True)
class EvaluationCompleted:
    """The model has been evaluated, and exported if it is the best so far."""

    record: EvaluationRecord


@dataclass(frozen=True)
class Notice:
    """A message for the user."""

    text: str


type Event = TrainingStarted | StepCompleted | EvaluationCompleted | Notice


class EventSink(Protocol):
    """The driver's side of a run. Only rank 0 calls it."""

    def emit(self, event: Event) -> None:
        """Receive an event."""

    def should_stop(self) -> bool:
        """Return whether training should write a checkpoint and stop. It is called at each step, and must not block."""
