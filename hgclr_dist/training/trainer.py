"""One worker's set-up and training loop. It needs a process group, and is independent of Ray."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hgclr_dist.artifacts.checkpoint import TrainerState, load_checkpoint
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.records import Scores, build_evaluation_record
from hgclr_dist.data.loader import BatchLoader
from hgclr_dist.errors import WorkerOutOfMemoryError
from hgclr_dist.evaluation.evaluate import compute_threshold_sweep
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.iterators import prefetch_in_thread
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.runtime.cpu_tuning import apply_cpu_tuning
from hgclr_dist.runtime.distributed import all_gather_objects, get_rank, get_world_size
from hgclr_dist.runtime.environment import override_environment
from hgclr_dist.runtime.ragged import get_partition_range
from hgclr_dist.training.checkpoint_writer import WEIGHTS_GROUP, AsyncCheckpointWriter, validate_finite
from hgclr_dist.training.diagnostics import SelectorDiagnostics
from hgclr_dist.training.events import (
    EvaluationCompleted,
    Event,
    EventSink,
    Notice,
    StepCompleted,
    TrainingStarted,
)
from hgclr_dist.training.export import ModelExporter
from hgclr_dist.training.linear_probe import initialize_classifier
from hgclr_dist.training.metric_loggers import MetricLogger, open_metric_logger
from hgclr_dist.training.model_builder import build_model
from hgclr_dist.training.optimizations import enable_optimizations
from hgclr_dist.training.optimizer import ADAM_MOMENTS, build_optimizer
from hgclr_dist.training.resolved_run import ResolvedRun
from hgclr_dist.training.step_metrics import StepMetrics, StepMetricsBuffer
from hgclr_dist.training.warm_start import load_initial_weights

if TYPE_CHECKING:
    from hgclr_dist.training.engine import Engine, PreparedStep

CANDIDATE_THRESHOLDS = [index / 4 for index in range(-20, 5)]  # Logits from -5 to 1.
PREFETCH_STEP_COUNT = 4


@dataclass
class Trainer:
    """One worker's training loop. `build_trainer` creates it, and all workers call its methods in lockstep."""

    run: ResolvedRun
    dataset: Dataset
    loader: BatchLoader
    engine: "Engine"
    exporter: ModelExporter
    state: TrainerState
    metrics_buffer: StepMetricsBuffer
    checkpoint_writer: AsyncCheckpointWriter
    event_sink: EventSink
    metric_logger: MetricLogger | None
    """Only rank 0 has one."""
    diagnostics: SelectorDiagnostics | None
    """Only rank 0 has them, if the model has a token selector."""
    last_checkpoint_time: float = 0.0

    def train(self) -> None:
        """Train until the schedule ends or the event sink requests a stop."""
        schedule = self.run.schedule
        self.event_sink.emit(TrainingStarted(self.state.step, get_world_size(), self.engine.device.type))
        self._reset_timers()
        prepared_steps = prefetch_in_thread(self._prepare_steps(), PREFETCH_STEP_COUNT)
        should_stop = False
        while not should_stop and not schedule.is_finished(self.state):
            self._train_step(prepared_steps)

            should_checkpoint = schedule.should_checkpoint(self.state.step)
            finished_steps = self._log_finished_steps(drain=should_checkpoint)
            should_stop = any(metrics.stop_requested for metrics in finished_steps)
            should_checkpoint |= should_stop or any(metrics.checkpoint_requested for metrics in finished_steps)

            if schedule.should_evaluate(self.state.step):
                self._evaluate()
            if should_checkpoint:
                self._save_checkpoint()
                self._reset_timers()
            self.checkpoint_writer.raise_if_failed()

    def close(self) -> None:
        """Wait for the last checkpoint to be written, and close the logs."""
        try:
            self.checkpoint_writer.wait()
        finally:
            if self.metric_logger:
                self.metric_logger.close()

    def _prepare_steps(self) -> Iterator["PreparedStep"]:
        schedule = self.run.schedule
        return (
            self.engine.prepare_step(self.loader.load_step(step_index), schedule.get_lr_multiplier(step_index))
            for step_index in range(self.state.step, schedule.total_steps)
        )

    def _train_step(self, prepared_steps: Iterator["PreparedStep"]) -> None:
        """Launch the next step, without waiting for the device."""
        wait_start = time.perf_counter()
        prepared_step = next(prepared_steps)
        wait_seconds = time.perf_counter() - wait_start
        totals = self.engine.run_step(prepared_step)
        self.state = self.state.with_step(self.state.step + 1)
        self.metrics_buffer.add(
            prepared_step.batch,
            totals,
            wait_seconds,
            request_stop=self.event_sink.should_stop(),
            request_checkpoint=get_rank() == 0 and self._is_checkpoint_overdue(),
        )

    def _is_checkpoint_overdue(self) -> bool:
        return time.monotonic() - self.last_checkpoint_time > 60 * self.run.config.train.checkpoint_minutes

    def _reset_timers(self) -> None:
        self.last_checkpoint_time = time.monotonic()
        self.metrics_buffer.reset_timer()

    def _log_finished_steps(self, *, drain: bool) -> list[StepMetrics]:
        finished_steps = self.metrics_buffer.read(drain=drain)
        for metrics in finished_steps:
            self._report(StepCompleted(metrics.record))
        return finished_steps

    def _report(self, event: StepCompleted | EvaluationCompleted) -> None:
        if self.metric_logger:
            self.metric_logger.log(event.record)
        self.event_sink.emit(event)

    def _evaluate(self) -> None:
        """Score the current weights, and export them if their Macro-F1 is the best so far."""
        weights = dict(self.engine.iter_weights())
        self.exporter.load_weights(weights)
        scores = _compute_scores(self.exporter.classifier, self.dataset)
        self.state = self.state.with_evaluation(scores["macro_f1"])
        is_best = self.state.evaluations_since_best == 0
        if is_best and get_rank() == 0:
            self._export_model(weights, scores)
        self._report(EvaluationCompleted(build_evaluation_record(self.state.step, scores, is_best=is_best)))

    def _export_model(self, weights: dict[str, Tensor], scores: Scores) -> None:
        validate_finite(weights.values(), self.state.step)
        self.exporter.save(self.run.directory.model_directory, self.state.step, scores)
        if self.diagnostics:
            content = self.diagnostics.compute_diagnostics(
                weights, self.exporter.classifier, self.dataset, scores["split"]
            )
            self.run.directory.diagnostics_file.write_atomically(json.dumps(content).encode())

    def _save_checkpoint(self) -> None:
        groups = {WEIGHTS_GROUP: _collect_on_rank_0(self.engine.iter_weights())}
        for state_key in ADAM_MOMENTS:
            groups[state_key] = _collect_on_rank_0(self.engine.iter_optimizer_state(state_key))
        if self.metric_logger:
            self.checkpoint_writer.save(self.state, groups, before_write=self.metric_logger.publish)


def _compute_scores(classifier: Classifier, dataset: Dataset) -> Scores:
    """Score a model on dev, or on train if dev is empty. Each worker predicts one partition of the split."""
    split = "dev" if dataset.count_documents("dev") else "train"
    local_rows = get_partition_range(dataset.count_documents(split), get_rank(), get_world_size())
    local_sweep = compute_threshold_sweep(classifier, dataset.read_tables(split, local_rows), CANDIDATE_THRESHOLDS)
    sweep, *other_sweeps = all_gather_objects(local_sweep)
    for other_sweep in other_sweeps:
        sweep.merge(other_sweep)
    return sweep.compute_scores(dataset.taxonomy, split)


def _collect_on_rank_0(named_tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return host copies on rank 0. The other ranks also consume the iterator, since it runs collectives."""
    return {name: tensor.cpu() for name, tensor in named_tensors if get_rank() == 0}


def build_trainer(run: ResolvedRun, device: torch.device, event_sink: EventSink) -> Trainer:
    """Build the model and the engine, and restore the newest checkpoint or else initialize the weights."""
    from hgclr_dist.training.engine import Engine  # DeepSpeed reads the environment when it is imported.

    def notify(text: str) -> None:
        event_sink.emit(Notice(text))

    config = run.config
    is_rank_0 = get_rank() == 0
    dataset = run.open_dataset()
    model, exporter = build_model(run, dataset, device)
    loader = BatchLoader(dataset, config.train, model.encoder.max_tokens, get_rank(), get_world_size())
    enable_optimizations(model, config, loader, notify)
    exporter.classifier.to(device, model.encoder.activation_dtype, model.encoder.backends)

    checkpoint, tensor_groups = load_checkpoint(run.directory.checkpoint_root, notify) or (None, {})
    if checkpoint:
        run.directory.validate_signature(checkpoint.resume_signature, run.resume_signature)
        model.load_state_dict(tensor_groups[WEIGHTS_GROUP])
    else:
        _initialize_weights(model, exporter.classifier, run, dataset, notify)
    state = checkpoint.state if checkpoint else TrainerState()

    # The diagnostics copy the token selector before ZeRO 3 shards its weights.
    diagnostics = SelectorDiagnostics(model.token_selector, run.method) if model.token_selector and is_rank_0 else None
    engine = Engine(model, build_optimizer(model, config.train), config, loader.micro_batch_count, notify)
    if checkpoint:
        engine.load_optimizer_state(tensor_groups, state.step, loader.load_step(state.step))

    previous_directory = checkpoint.directory if checkpoint else None
    return Trainer(
        run=run,
        dataset=dataset,
        loader=loader,
        engine=engine,
        exporter=exporter,
        state=state,
        metrics_buffer=StepMetricsBuffer(run.method.contrast_weight, run.schedule.steps_per_epoch, device),
        checkpoint_writer=AsyncCheckpointWriter(
            run.directory.checkpoint_root, run.resume_signature, previous_directory
        ),
        event_sink=event_sink,
        metric_logger=open_metric_logger(run.directory, config, state.step) if is_rank_0 else None,
        diagnostics=diagnostics,
    )


def _initialize_weights(
    model: HgclrModel, frozen_model: Classifier, run: ResolvedRun, dataset: Dataset, notify: Callable[[str], None]
) -> None:
    """Copy the weights of `run.init_from`, and fit a linear probe for the labels that this leaves uninitialized."""
    is_inherited = load_initial_weights(model, dataset.taxonomy, run.init_from) if run.init_from else None
    if run.config.train.head_start and (is_inherited is None or not is_inherited.all()):
        notify("Fitting the classifier as a linear probe on the frozen encoder.")
        max_document_count = run.schedule.total_steps * run.config.train.batch_size
        initialize_classifier(model, frozen_model, dataset, max_document_count, is_inherited)


class _NullEventSink:
    """The event sink of every rank except 0."""

    def emit(self, event: Event) -> None:
        pass

    def should_stop(self) -> bool:
        return False


def get_deepspeed_environment(device: torch.device) -> dict[str, str]:
    """Return the variables that DeepSpeed reads when it is imported and initialized."""
    return {
        "RANK": str(get_rank()),
        "WORLD_SIZE": str(get_world_size()),
        "LOCAL_RANK": str(device.index or 0),
        "DS_ACCELERATOR": device.type,
    }


def run_worker(run: ResolvedRun, device: torch.device, event_sink: EventSink) -> None:
    """Train as one worker of the current process group, from the run's newest checkpoint if it has one.

    Args:
        run: The run, whose manifest has been written.
        device: This worker's device.
        event_sink: Receives rank 0's events, and can request a stop. The other ranks ignore it.

    Raises:
        UserError: Training diverged, memory ran out, or a file could not be read or written.
    """
    if get_rank() != 0:
        event_sink = _NullEventSink()
    try:
        with (
            override_environment(get_deepspeed_environment(device)),
            apply_cpu_tuning(device),
            closing(build_trainer(run, device, event_sink)) as trainer,
        ):
            trainer.train()
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise WorkerOutOfMemoryError(run.get_micro_batch_size(get_world_size())) from None
        raise
