"""Runs the workers through Ray Train, and restarts them from the last checkpoint when the cluster changes.

Ray Train's own elastic policy scales up without a checkpoint, and a killed run keeps its reservation for minutes, which
starves the next run. Each attempt here is therefore a separate Ray Train job of a fixed size.
"""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import ray
from ray.autoscaler.sdk import request_resources

from hgclr_dist.config.schema import ClusterConfig
from hgclr_dist.errors import StorageUnavailableError, UserError, WorkerOutOfMemoryError
from hgclr_dist.ray_backend.resources import WorkerResources, get_live_nodes, get_local_node_selector
from hgclr_dist.ray_backend.restart_policy import MAX_CONSECUTIVE_FAILURES, Action, ClusterStatus, RestartPolicy
from hgclr_dist.ray_backend.supervisor import Supervisor
from hgclr_dist.training.events import EventSink, Notice
from hgclr_dist.training.resolved_run import ResolvedRun

POLL_INTERVAL_SECONDS = 0.2
RESOURCE_RELEASE_SECONDS = 1  # Ray needs this long to count the resources of killed workers as available.
RAY_TRAIN_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


class DriverEventSink(EventSink, Protocol):
    """An event sink that also handles the driver's signals."""

    is_training: bool
    """While this is false, a signal ends the driver immediately."""
    received_signal: int | None


def run_workers(run: ResolvedRun, cluster: ClusterConfig, event_sink: DriverEventSink) -> None:
    """Train on the connected cluster until the run has finished or a signal has arrived.

    Raises:
        UserError: A worker raised one, or the cluster had no capacity for `cluster.wait_seconds`.
        RuntimeError: Several consecutive attempts failed without a new checkpoint.
    """
    resources = WorkerResources.from_cluster(cluster)
    # The device and the maximum number of workers are fixed from here on. Only the CPUs per worker can change.
    device_type = "cuda" if resources.uses_gpu else "cpu"
    cluster = cluster.model_copy(update={"device": device_type, "workers": resources.max_workers})
    checkpoint_step = run.directory.read_state().step
    policy = RestartPolicy(resources.min_workers, resources.max_workers, cluster.wait_seconds, checkpoint_step)
    with _request_max_workers(resources):
        while True:
            node_ids = get_live_nodes().keys()
            errors = _run_attempt(run, WorkerResources.from_cluster(cluster), policy, event_sink)
            _raise_unrecoverable_error(errors, run.get_micro_batch_size(policy.world_size))
            state = run.directory.read_state()
            if event_sink.received_signal or (not errors and run.schedule.is_finished(state)):
                return
            has_lost_node = bool(node_ids - get_live_nodes().keys())
            policy.finish_attempt(state.step, has_failed=bool(errors), has_lost_node=has_lost_node)
            if not policy.should_restart():
                raise _build_failure_error(errors[0])
            event_sink.is_training = False
            cause = "A worker failed or was lost." if errors else "The cluster has changed."
            event_sink.emit(Notice(f"{cause} Restarting from step {state.step:,}."))
            time.sleep(RESOURCE_RELEASE_SECONDS)


@contextmanager
def _request_max_workers(resources: WorkerResources) -> Iterator[None]:
    """Tell the autoscaler the size of an elastic run. Otherwise it would see only the current attempt's workers."""
    if resources.min_workers == resources.max_workers:
        yield
        return
    request_resources(bundles=[resources.bundle] * resources.max_workers)
    try:
        yield
    finally:
        request_resources(bundles=[])


def _read_status(resources: WorkerResources) -> ClusterStatus:
    return ClusterStatus(time.monotonic(), resources.count_capacity(), resources.count_available())


def _run_attempt(
    run: ResolvedRun, resources: WorkerResources, policy: RestartPolicy, event_sink: EventSink
) -> list[BaseException]:
    """Run workers until they exit or the policy ends the attempt, and return their errors."""
    status = _read_status(resources)
    policy.start_attempt(status)
    world_size = policy.world_size
    if status.capacity < world_size:
        shortage = f"the cluster has capacity for {status.capacity} of {world_size} workers"
        event_sink.emit(Notice(f"Waiting up to {run.config.cluster.wait_seconds:g} s: {shortage}."))
    supervisor = Supervisor.options(  # type: ignore[attr-defined]
        label_selector=get_local_node_selector(), runtime_env={"env_vars": RAY_TRAIN_ENVIRONMENT}
    ).remote(pickle.dumps(run), resources, world_size)
    action = Action.CONTINUE
    try:
        while action is not Action.SCALE_DOWN:
            should_stop = event_sink.should_stop() or action is Action.SCALE_UP
            report = ray.get(supervisor.poll.remote(should_stop=should_stop))
            for event in report.events:
                event_sink.emit(event)
            if report.errors is not None:
                return report.errors
            status = _read_status(resources)
            action = policy.select_action(status, has_workers_started=report.has_workers_started)
            if action is Action.TIME_OUT:
                raise UserError(
                    f"The cluster has no capacity for {world_size} workers: it has {resources.resource_name}s for "
                    f"{status.capacity}, of which {status.available_count} are available. "
                    "Lower --cluster.workers, or raise --cluster.wait-seconds."
                )
            time.sleep(POLL_INTERVAL_SECONDS)
        return []
    except ray.exceptions.RayActorError as error:
        return [error]
    finally:
        ray.kill(supervisor)


def _raise_unrecoverable_error(errors: list[BaseException], micro_batch_size: int) -> None:
    """Raise the first error that a restart would only repeat."""
    for error in errors:
        if isinstance(error, UserError) and not isinstance(error, StorageUnavailableError):
            raise UserError(str(error))
        if "node running low on memory" in str(error):  # Ray's memory monitor killed the worker.
            raise WorkerOutOfMemoryError(micro_batch_size)


def _build_failure_error(last_error: BaseException) -> Exception:
    message = f"The workers failed {MAX_CONSECUTIVE_FAILURES} times without progress. The last error: {last_error}"
    return UserError(message) if isinstance(last_error, StorageUnavailableError) else RuntimeError(message)
