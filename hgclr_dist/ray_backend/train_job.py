"""One attempt's Ray Train job.

The supervisor and Ray Train's controller both import this module before any worker starts. To keep them from importing
torch, they pass the `ResolvedRun` on as a pickle.
"""

import pickle
import tempfile
import uuid
from typing import Any, TypedDict

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from hgclr_dist.ray_backend.resources import WorkerResources

THREADS_PER_GPU_WORKER = 4


class _WorkerArguments(TypedDict):
    pickled_run: bytes
    supervisor: Any
    thread_count: int


class _SharedGpuBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs.


class _NoProcessGroupConfig(BackendConfig):
    """Leaves the process group to the workers, because Ray's torch backend opens its store on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpuBackend


def run_train_job(pickled_run: bytes, resources: WorkerResources, world_size: int, supervisor: Any) -> None:
    """Run `world_size` workers, which report to the `supervisor` actor, until they exit."""
    thread_count = THREADS_PER_GPU_WORKER if resources.uses_gpu else resources.amount_per_worker
    arguments = _WorkerArguments(pickled_run=pickled_run, supervisor=supervisor, thread_count=thread_count)
    scaling = ScalingConfig(num_workers=world_size, use_gpu=resources.uses_gpu, resources_per_worker=resources.bundle)
    with tempfile.TemporaryDirectory(prefix="hgclr-") as storage_directory:
        # The driver decides whether to retry, and a new name keeps Ray Train from restoring an earlier job.
        run_config = RunConfig(uuid.uuid4().hex, storage_directory, failure_config=FailureConfig(max_failures=0))
        DataParallelTrainer(
            _start_worker,
            train_loop_config=arguments,
            backend_config=_NoProcessGroupConfig(),
            scaling_config=scaling,
            run_config=run_config,
        ).fit()


def _start_worker(arguments: _WorkerArguments) -> None:
    from hgclr_dist.ray_backend.train_worker import run_train_worker

    run_train_worker(pickle.loads(arguments["pickled_run"]), arguments["supervisor"], arguments["thread_count"])
