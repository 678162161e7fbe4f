"""The parts of a training worker, for benchmarks that run steps without `train`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from benchmarks import inputs
from hgclr_dist import Config
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.runtime.distributed import get_rank, get_world_size, init_process_group
from hgclr_dist.runtime.environment import LOOPBACK_ENVIRONMENT, override_environment
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.resolved_run import ResolvedRun
from hgclr_dist.training.trainer import get_deepspeed_environment


@contextmanager
def join_local_group(
    device: torch.device, store: dist.Store | None = None, rank: int = 0, world_size: int = 1
) -> Iterator[None]:
    """Join a process group on this machine, by default as its only worker. Import the engine inside this context."""
    with override_environment(LOOPBACK_ENVIRONMENT):
        init_process_group(device, dist.HashStore() if store is None else store, rank, world_size)
        with override_environment(get_deepspeed_environment(device)):
            yield


def build_model_and_loader(config: Config, device: torch.device) -> tuple[HgclrModel, BatchLoader]:
    """Return this rank's model, without optimizations, and its loader. `config.data` must be a dataset."""
    dataset = inputs.open_dataset(config)
    run = ResolvedRun.from_config(config, RunDirectory(StoragePath(str(config.out))), dataset)
    model, _ = build_model(run, dataset, device)
    return model, BatchLoader(dataset, config.train, model.encoder.max_tokens, get_rank(), get_world_size())
