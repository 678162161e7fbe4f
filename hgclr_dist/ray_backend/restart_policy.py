"""Decides the size of each training attempt, and when to end or repeat one. It reads no clock and imports no Ray."""

from dataclasses import dataclass
from enum import Enum, auto

MAX_CONSECUTIVE_FAILURES = 3
SCALE_UP_DELAY_SECONDS = 10  # Spare capacity must last this long, so that nodes that join together cause one restart.
STARTUP_TIMEOUT_SECONDS = 120  # The additional time for worker processes to start, if the cluster has the capacity.


class Action(Enum):
    """What the driver does after it has polled an attempt."""

    CONTINUE = auto()
    SCALE_UP = auto()
    """Ask the workers to write a checkpoint and exit, so that more can start."""
    SCALE_DOWN = auto()
    """Abandon the attempt, because fewer workers fit than it has."""
    TIME_OUT = auto()
    """End the run, because the workers were not scheduled in time."""


@dataclass(frozen=True)
class ClusterStatus:
    """The cluster at one time, in seconds on a monotonic clock."""

    time: float
    capacity: int
    """The number of workers that the live nodes could run if they were idle."""
    available_count: int
    """The number of additional workers that could start now."""


class RestartPolicy:
    """The state machine of the restart loop. An attempt is one Ray Train job with a fixed number of workers."""

    def __init__(self, min_workers: int, max_workers: int, wait_seconds: float, checkpoint_step: int) -> None:
        self.world_size = min_workers
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._wait_seconds = wait_seconds
        self._checkpoint_step = checkpoint_step
        self._failure_count = 0
        self._start_time = 0.0
        self._last_saturated_time = 0.0
        self._is_scaling_up = False

    def start_attempt(self, status: ClusterStatus) -> None:
        """Set `world_size` to the number of available workers, clamped to [min_workers, max_workers]."""
        self.world_size = max(self._min_workers, min(status.available_count, self._max_workers))
        self._start_time = status.time
        self._last_saturated_time = status.time
        self._is_scaling_up = False

    def select_action(self, status: ClusterStatus, *, has_workers_started: bool) -> Action:
        """Return what to do with the running attempt."""
        if self._min_workers <= status.capacity < self.world_size:  # A lost node was still listed at the start.
            return Action.SCALE_DOWN
        if not has_workers_started:
            self._last_saturated_time = status.time
            timeout_seconds = self._wait_seconds
            if status.capacity >= self.world_size:
                timeout_seconds += STARTUP_TIMEOUT_SECONDS
            return Action.TIME_OUT if status.time - self._start_time > timeout_seconds else Action.CONTINUE
        can_add_worker = self.world_size < min(self._max_workers, status.capacity) and status.available_count > 0
        if not can_add_worker:
            self._last_saturated_time = status.time
        elif status.time - self._last_saturated_time > SCALE_UP_DELAY_SECONDS:
            self._is_scaling_up = True  # This is final, because a worker may already have seen the stop request.
        return Action.SCALE_UP if self._is_scaling_up else Action.CONTINUE

    def finish_attempt(self, checkpoint_step: int, *, has_failed: bool, has_lost_node: bool) -> None:
        """Count a failure, unless a lost node explains it. A new checkpoint first resets the count."""
        if checkpoint_step > self._checkpoint_step:
            self._failure_count = 0
        self._checkpoint_step = checkpoint_step
        if has_failed and not has_lost_node:
            self._failure_count += 1

    def should_restart(self) -> bool:
        """Return whether another attempt is allowed."""
        return self._failure_count < MAX_CONSECUTIVE_FAILURES
