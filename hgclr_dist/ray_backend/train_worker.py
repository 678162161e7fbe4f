"""A Ray Train worker: it joins the process group, trains, and reports to the supervisor."""

import socket
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device

from hgclr_dist.errors import UserError
from hgclr_dist.runtime.distributed import init_process_group
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.events import Event
from hgclr_dist.training.resolved_run import ResolvedRun
from hgclr_dist.training.trainer import run_worker


class RemoteEventSink:
    """Sends a worker's events to the supervisor. Neither method waits for the reply."""

    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor
        self._should_stop = False
        self._pending_reply = supervisor.post_events.remote([])

    def emit(self, event: Event) -> None:
        """Send an event."""
        self._supervisor.post_events.remote([event])

    def should_stop(self) -> bool:
        """Return the supervisor's latest reply, and ask again if none is pending."""
        ready_replies, _ = ray.wait([self._pending_reply], timeout=0)
        if ready_replies:
            self._should_stop = ray.get(self._pending_reply)
            self._pending_reply = self._supervisor.post_events.remote([])
        return self._should_stop


def run_train_worker(run: ResolvedRun, supervisor: Any, thread_count: int) -> None:
    """Train as one rank of a Ray Train job, and send its events and its `UserError` to the `supervisor` actor."""
    event_sink = RemoteEventSink(supervisor)
    try:
        _validate_shared_paths(run)
        torch.set_num_threads(thread_count)
        device = get_device()
        _join_process_group(device)
        run_worker(run, device, event_sink)
    except UserError as error:
        # Ray Train could report the other workers' broken connections instead of this error.
        ray.get(supervisor.report_error.remote(error))
        raise
    ray.get(supervisor.post_events.remote([]))  # Calls to an actor are ordered, so this flushes the events.


def _validate_shared_paths(run: ResolvedRun) -> None:
    for url in (run.directory.path.url, run.dataset_directory.url, run.encoder_name):
        if url.startswith("/") and not StoragePath(url).list_directory():
            host = ray.util.get_node_ip_address()
            raise UserError(f"The node {host} cannot access {url}. Use a shared file system, or a URL such as s3://.")


def _join_process_group(device: torch.device) -> None:
    """Create the process group, with a store that listens only on the Ray address of rank 0's node."""
    context = ray.train.get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    if rank == 0:
        listener = socket.create_server((ray.util.get_node_ip_address(), 0), backlog=world_size)
        host, port = broadcast_from_rank_zero(listener.getsockname()[:2])
        store = dist.TCPStore(host, port, world_size, is_master=True, master_listen_fd=listener.detach())
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, world_size, is_master=False)
    init_process_group(device, store, rank, world_size)
