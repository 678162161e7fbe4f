"""The actor that owns an attempt's Ray Train job, and relays messages between the driver and the workers."""

import threading
from dataclasses import dataclass
from typing import Any

import ray

from hgclr_dist.errors import UserError
from hgclr_dist.ray_backend.resources import WorkerResources
from hgclr_dist.training.events import Event


@dataclass(frozen=True)
class AttemptReport:
    """What has happened since the previous poll."""

    events: list[Event]
    has_workers_started: bool
    errors: list[BaseException] | None
    """None while the job runs, and empty if it succeeded."""


@ray.remote(num_cpus=0)
class Supervisor:
    """Buffers rank 0's events for the driver, and passes stop requests back. Killing it ends the workers."""

    def __init__(self, pickled_run: bytes, resources: WorkerResources, world_size: int) -> None:
        self._events: list[Event] = []
        self._errors: list[BaseException] | None = None
        self._has_workers_started = False
        self._should_stop = False
        actor_handle = ray.get_runtime_context().current_actor
        arguments = (pickled_run, resources, world_size, actor_handle)
        threading.Thread(target=self._run_job, args=arguments, daemon=True).start()

    def _run_job(self, pickled_run: bytes, resources: WorkerResources, world_size: int, actor_handle: Any) -> None:
        try:
            from hgclr_dist.ray_backend.train_job import run_train_job  # The driver need not import Ray Train.

            run_train_job(pickled_run, resources, world_size, actor_handle)
            self._errors = []
        except Exception as error:
            worker_errors = list(getattr(error, "worker_failures", {}).values())
            self._errors = self._errors or worker_errors or [error]

    def post_events(self, events: list[Event]) -> bool:
        """Receive a worker's events, and return whether the driver has requested a stop."""
        self._has_workers_started = True
        self._events += events
        return self._should_stop

    def report_error(self, error: UserError) -> None:
        """End the attempt with a worker's error."""
        self._errors = [error]

    def poll(self, *, should_stop: bool) -> AttemptReport:
        """Record whether the driver requests a stop, and return the new events."""
        self._should_stop = should_stop
        report = AttemptReport(self._events, self._has_workers_started, self._errors)
        self._events = []
        return report
