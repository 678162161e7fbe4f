"""Runs a function on several real workers, which are forked from a process that has imported the libraries."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import hgclr_dist
from hgclr_dist.runtime.distributed import init_process_group
from hgclr_dist.runtime.environment import LOOPBACK_ENVIRONMENT, override_environment

TIMEOUT_SECONDS = 240
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "hgclr_dist.commands.train",
        "hgclr_dist.training.trainer",
        "hgclr_dist.training.engine",
        "transformers.models.bert.modeling_bert",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ]
)


def _run_rank(store_path, rank, world_size, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(LOOPBACK_ENVIRONMENT, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    init_process_group(torch.device("cpu"), dist.FileStore(store_path, world_size), rank, world_size)
    return function(*arguments)


def run_on_workers(world_size, function, *arguments):
    """Call `function` on each rank of a new process group, and return the results in rank order."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(world_size, CONTEXT, max_tasks_per_child=1) as pool,
    ):
        store_path = str(Path(directory, "store"))
        futures = [
            pool.submit(_run_rank, store_path, rank, world_size, function, arguments) for rank in range(world_size)
        ]
        errors = [error for future in futures if (error := future.exception(timeout=TIMEOUT_SECONDS))]
        if errors:  # One rank's failure breaks the other ranks' Gloo connections, so report the original error.
            raise min(errors, key=lambda error: "gloo" in str(error))
        return [future.result() for future in futures]


def train_under_torchrun(config):
    """Train as one rank of a torchrun job. Pass this to `run_on_workers`."""
    with override_environment({"TORCHELASTIC_RUN_ID": "test"}):
        return hgclr_dist.train(config)
