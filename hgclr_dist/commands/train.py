"""`hgclr train`: runs the workers in this process, under torchrun, or on Ray."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from hgclr_dist.artifacts.checkpoint import TrainerState
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.model_metadata import ModelMetadata, find_model_directory
from hgclr_dist.artifacts.records import Scores, read_records
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.commands.run_setup import set_up_run
from hgclr_dist.commands.signal_handler import SignalHandler
from hgclr_dist.config.schema import ClusterConfig, Config
from hgclr_dist.errors import UserError
from hgclr_dist.ray_backend.connection import connect_to_ray
from hgclr_dist.reporting.console import ProgressDisplay, format_taxonomy_diff
from hgclr_dist.reporting.html_report import render_report
from hgclr_dist.runtime.device import select_device
from hgclr_dist.runtime.distributed import broadcast_object, get_rank, get_world_size, init_process_group
from hgclr_dist.runtime.environment import LOOPBACK_ENVIRONMENT, override_environment
from hgclr_dist.sources.reader import DocumentSource
from hgclr_dist.storage.lock import LeaseLock
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.alignment import diff_labels
from hgclr_dist.training.events import EventSink, Notice
from hgclr_dist.training.resolved_run import ResolvedRun
from hgclr_dist.training.schedule import StepLimit


@dataclass(frozen=True)
class TrainResult:
    """The best model of a run."""

    model: str
    """The model's directory."""
    step: int
    """The step after which it was exported."""
    scores: Scores
    """Its scores on dev, or on train if the dataset has no dev split."""


def train(config: Config, documents: DocumentSource = None) -> TrainResult:
    """Train a model in `config.out`, or resume the run that is there.

    Args:
        config: The settings.
        documents: A path, a data frame or a list of dictionaries. By default `config.data`.

    Returns:
        The model with the best Macro-F1.

    Raises:
        UserError: A setting or a document is invalid, or `config.out` contains a different run.
    """
    if documents is not None:
        config = config.with_overrides(data=documents if isinstance(documents, str | Path) else None)
    config.validate_for_training(has_documents=documents is not None)
    directory = RunDirectory(StoragePath(str(config.out)).absolute())
    if "/runtime_resources/working_dir_files/" in directory.path.url:
        raise UserError("Ray deletes a job's working directory when it ends. Pass --out as a URL or an absolute path.")

    with override_environment({}):  # Reverts the variables that torch, Ray and DeepSpeed set.
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        cluster = _join_torchrun(config.cluster) if is_torchrun else _resolve_cluster(config.cluster)
        if get_rank() == 0:
            return broadcast_object(_run_driver(config, cluster, directory, documents))
        _run_nonzero_rank(cluster)
        return broadcast_object(None)


def _join_torchrun(cluster: ClusterConfig) -> ClusterConfig:
    """Join torchrun's process group, and return the cluster settings that describe it."""
    device = select_device(cluster.device, int(os.environ["LOCAL_RANK"]))
    init_process_group(device, None, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return cluster.model_copy(update={"device": device.type, "workers": get_world_size(), "address": None})


def _resolve_cluster(cluster: ClusterConfig) -> ClusterConfig:
    """Return the cluster settings, with the device and the number of workers if the workers run on this machine."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not cluster.address:
        return cluster.model_copy(update={"address": "auto"})
    if cluster.address not in (None, "local"):
        return cluster
    device_type = select_device(cluster.device).type
    gpu_count = torch.cuda.device_count() if device_type == "cuda" else 0
    world_size = cluster.workers or gpu_count or 1
    if 0 < gpu_count < world_size:
        raise UserError(
            f"{world_size} workers need a GPU each, and this machine has {gpu_count}. Lower --cluster.workers."
        )
    return cluster.model_copy(update={"device": device_type, "workers": world_size})


def _run_driver(
    config: Config, cluster: ClusterConfig, directory: RunDirectory, documents: DocumentSource
) -> TrainResult:
    """Set up the run, train unless it has finished, and write its report."""
    directory.validate_usable()
    with LeaseLock(directory.path) as lock:
        run = set_up_run(config, directory, documents, cluster.address)
        with SignalHandler(ProgressDisplay(run.schedule.total_steps), lock) as handler:
            if Dataset.open(run.dataset_directory).fingerprint != run.dataset_fingerprint:
                advice = "To train on all of it, choose a new --out."
                handler.emit(Notice(f"{run.dataset_directory} has grown since this run started. {advice}"))
            state = directory.read_state()
            is_finished = run.schedule.is_finished(state)
            broadcast_object(None if is_finished else run)
            if is_finished:
                handler.emit(Notice(_describe_finished_run(run, state)))
            else:
                directory.write_config(run.config)
                handler.emit(Notice(_describe_plan(run)))
                _run_workers(run, cluster, handler)
            if handler.received_signal:
                handler.raise_interrupt()

            metadata = ModelMetadata.read(directory.model_directory)
            assert metadata.scores is not None  # A run exports its model after an evaluation.
            if not is_finished or not directory.report_file.is_file():
                _write_report(run, metadata)
            if not metadata.scores["labels_per_document"]:
                handler.emit(Notice("The model predicts no label for any document. Train for more steps."))
            return TrainResult(directory.model_directory.url, metadata.step, metadata.scores)


def _run_nonzero_rank(cluster: ClusterConfig) -> None:
    """Train the run that rank 0 broadcasts, unless it has finished."""
    run = broadcast_object(None)
    if run is None:
        return
    with SignalHandler(ProgressDisplay(total_steps=0), lock=None) as handler:
        handler.is_training = True  # A signal must not end this rank before rank 0 has collected the checkpoint.
        _run_in_process(run, cluster.device, handler)
    if handler.received_signal:
        handler.raise_interrupt()


def _run_workers(run: ResolvedRun, cluster: ClusterConfig, handler: SignalHandler) -> None:
    if not cluster.address and cluster.workers == get_world_size():
        _run_in_process(run, cluster.device, handler)
        return
    with connect_to_ray(cluster):
        from hgclr_dist.ray_backend.restart_loop import run_workers

        handler.install_handlers()  # ray.init has replaced the handler of SIGTERM.
        run_workers(run, cluster, handler)


def _run_in_process(run: ResolvedRun, device_type: str, event_sink: EventSink) -> None:
    from hgclr_dist.training.trainer import run_worker

    is_cuda = device_type == "cuda"
    if dist.is_initialized() and dist.get_backend() == ("gloo" if is_cuda else "nccl"):
        raise UserError(
            f"This process has already trained on another device type, and DeepSpeed cannot switch to {device_type}. "
            "Train in a new process."
        )
    device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
    # NCCL and DeepSpeed open sockets after the group is created, so the variables apply until training ends.
    with override_environment(LOOPBACK_ENVIRONMENT if get_world_size() == 1 else {}):
        if not dist.is_initialized():
            init_process_group(device, dist.HashStore(), rank=0, world_size=1)
        run_worker(run, device, event_sink)


def _write_report(run: ResolvedRun, metadata: ModelMetadata) -> None:
    directory = run.directory
    diagnostics = json.loads(directory.diagnostics_file.read_bytes()) if directory.diagnostics_file.is_file() else None
    html = render_report(metadata, read_records(directory.metrics_file), diagnostics, run.config.to_redacted_dict())
    directory.report_file.write_atomically(html.encode())


def _describe_plan(run: ResolvedRun) -> str:
    dataset = run.open_dataset()
    schedule = run.schedule
    lines = [dataset.summary()]
    if run.init_from:
        initial_taxonomy = ModelMetadata.read(find_model_directory(run.init_from)).taxonomy
        lines.append(f"Starting from {run.init_from}.")
        lines.append(format_taxonomy_diff(diff_labels(initial_taxonomy, dataset.taxonomy)))
    split = "dev" if dataset.count_documents("dev") else "train (there are no dev documents)"
    lines.append(
        f"Up to {schedule.total_steps:,} steps, set by {schedule.limit}. A step has {run.config.train.batch_size} "
        f"documents, and an epoch {schedule.steps_per_epoch:,} steps. Training stops early after "
        f"{run.config.train.patience} evaluations without a better Macro-F1 on {split}."
    )
    return "\n".join(lines)


def _describe_finished_run(run: ResolvedRun, state: TrainerState) -> str:
    schedule = run.schedule
    if state.step < schedule.total_steps:
        cause = f"it stopped early after {state.evaluations_since_best} evaluations without a better Macro-F1"
        advice = "raise --train.patience"
    else:
        cause = f"it has reached the limit of {schedule.total_steps:,} steps, set by {schedule.limit}"
        is_explicit = schedule.limit in (StepLimit.MAX_STEPS, StepLimit.MAX_EPOCHS)
        advice = f"raise {schedule.limit}" if is_explicit else f"pass {StepLimit.MAX_EPOCHS} or {StepLimit.MAX_STEPS}"
    return f"{run.directory.path} has already finished: {cause}. To train further, {advice}."
