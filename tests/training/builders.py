"""Builds parts of a trainer on the CPU, and reads a run's checkpoint."""

from dataclasses import replace

import pytest
import torch

from hgclr_dist.artifacts.checkpoint import load_checkpoint
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.encoder.backends import REFERENCE
from hgclr_dist.runtime.distributed import get_rank, get_world_size
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.optimizer import build_optimizer
from hgclr_dist.training.resolved_run import ResolvedRun


def build_model_and_loader(config):
    """`config.data` must be a prepared dataset. Nothing is written."""
    dataset = Dataset.open(StoragePath(config.data))
    run = ResolvedRun.from_config(config, RunDirectory(StoragePath("memory://unused")), dataset)
    model, _ = build_model(run, dataset, torch.device("cpu"))
    return model, BatchLoader(dataset, config.train, model.encoder.max_tokens, get_rank(), get_world_size())


def enable_static_shapes(model):
    model.input_builder = replace(model.input_builder, static_shapes=True)


def build_engine_and_loader(config, backends=REFERENCE, *, static_shapes=False, **engine_options):
    """Call this on a worker, since the engine needs a process group."""
    from hgclr_dist.training.engine import Engine

    model, loader = build_model_and_loader(config)
    model.encoder.backends = backends
    if static_shapes:
        enable_static_shapes(model)
    optimizer = build_optimizer(model, config.train)
    return Engine(model, optimizer, config, loader.micro_batch_count, **engine_options), loader


def load_newest_checkpoint(run_directory):
    """Return a run's newest checkpoint and its tensor groups. A corrupt one fails the test."""
    return load_checkpoint(RunDirectory(StoragePath(str(run_directory))).checkpoint_root, notify=pytest.fail)
