"""Logs a run's records to metrics.jsonl, and on request to TensorBoard and Weights & Biases."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hgclr_dist.artifacts.records import EvaluationRecord, StepRecord, read_records
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.config.schema import Config, flatten_dict
from hgclr_dist.errors import UserError
from hgclr_dist.storage.path import StoragePath

TENSORBOARD_DIRECTORY = "tensorboard"

type Record = StepRecord | EvaluationRecord


@dataclass(frozen=True)
class MetricLogger:
    """Writes records to all of a run's logs. `open_metric_logger` creates it."""

    run_directory: RunDirectory
    log_directory: Path
    metrics_file: IO[bytes]
    tensorboard: Any
    wandb_run: Any
    resources: ExitStack

    def log(self, record: Record) -> None:
        """Append a record to each log."""
        try:
            self.metrics_file.write(_encode_record(record))
        except OSError as error:
            name = self.metrics_file.name
            raise UserError(f"Cannot write {name}: {error}. The same command resumes the run.") from None
        if self.tensorboard:
            for name, value in _get_scalars(record).items():
                self.tensorboard.add_scalar(name, value, record["step"])
        if self.wandb_run:
            self.wandb_run.log(_get_scalars(record), step=record["step"])

    def publish(self) -> None:
        """Bring the logs in the run's directory up to date."""
        if self.tensorboard:
            self.tensorboard.flush()
        if not self.run_directory.path.local_path:
            for file in [Path(self.metrics_file.name), *self.log_directory.glob(f"{TENSORBOARD_DIRECTORY}/*")]:
                destination = self.run_directory.path / str(file.relative_to(self.log_directory))
                destination.write_atomically(file.read_bytes())

    def close(self) -> None:
        """Close all logs."""
        self.resources.close()


def open_metric_logger(run_directory: RunDirectory, config: Config, start_step: int) -> MetricLogger:
    """Open a run's logs, and discard the records after `start_step`, whose steps will be repeated.

    An object store cannot append, so a remote run's logs grow in a temporary directory, and `publish` uploads them.
    """
    with ExitStack() as stack:
        log_directory = run_directory.path.local_path
        if log_directory is None:
            log_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hgclr-")))

        metrics_path = log_directory / run_directory.metrics_file.name
        records = [record for record in read_records(run_directory.metrics_file) if record["step"] <= start_step]
        StoragePath(str(metrics_path)).write_atomically(b"".join(map(_encode_record, records)))
        metrics_file = stack.enter_context(metrics_path.open("ab", buffering=0))

        tensorboard = wandb_run = None
        if config.tracking.tensorboard:
            from tensorboardX import SummaryWriter

            writer = SummaryWriter(str(log_directory / TENSORBOARD_DIRECTORY), purge_step=start_step + 1)
            tensorboard = stack.enter_context(writer)
        if config.tracking.wandb:
            wandb_run = _start_wandb_run(run_directory.read_manifest().id, config, log_directory)
            stack.callback(wandb_run.finish)
        return MetricLogger(run_directory, log_directory, metrics_file, tensorboard, wandb_run, stack.pop_all())


def _start_wandb_run(run_id: str, config: Config, log_directory: Path) -> Any:
    """Start or resume a Weights & Biases run, which ignores the steps that it already has."""
    try:
        import wandb
    except ImportError:
        raise UserError("--tracking.wandb needs the wandb package on every node: pip install wandb.") from None

    # The metadata would include the command line, whose URLs can contain credentials.
    settings = wandb.Settings(silent=True, console="off", x_disable_meta=True)
    return wandb.init(
        project=config.tracking.wandb,
        id=run_id,
        resume="allow",
        config=config.to_redacted_dict(),
        dir=log_directory,
        settings=settings,
    )


def _encode_record(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _get_scalars(record: Record) -> dict[str, float]:
    """Return a record's numbers except `step`, under names such as `dev/macro_f1`."""
    return {
        name.replace(".", "/"): value
        for name, value in flatten_dict(record).items()
        if isinstance(value, int | float) and name != "step"
    }
