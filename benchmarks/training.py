"""Training throughput: `train` against the baselines, on the same documents."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks import harness, inputs
from benchmarks.baselines import measure_baseline
from benchmarks.harness import ON_GPU, Options, Row
from hgclr_dist import Config, train
from hgclr_dist.artifacts.records import StepRecord
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.reporting.console import ProgressDisplay
from hgclr_dist.training.events import Event, StepCompleted, TrainingStarted
from hgclr_dist.training.step_metrics import MAX_PENDING_STEPS

AS_PUBLISHED = "as published"
TUNED_BASELINE = "tuned stock"
FLAT_TRAINER = "Trainer"
BASELINES = (AS_PUBLISHED, TUNED_BASELINE, FLAT_TRAINER)
PAPER_VIEW = "paper's view"
COMPACT_VIEW = "compact view"
DEFAULT_RECIPE = "default recipe"

LABEL_COUNTS = (inputs.WOS_LABEL_COUNT, 5000, 20_000)
PROFILED_STEPS = 4


def compare_training(options: Options) -> list[Row]:
    """Run the `training` suite. `DEFAULT_RECIPE` has the default settings, apart from the encoder and batch size."""
    dataset = inputs.prepare_dataset(options, inputs.sample_training_documents(options))
    paper_config = inputs.build_config(options, dataset)
    compact_config = paper_config.with_overrides(method={"view": "compact", "keep_share": 0.25})
    default_config = inputs.build_config(options, dataset, recipes=())
    variants: dict[str, Callable[[Options], Row]] = {
        AS_PUBLISHED: partial(measure_baseline, paper_config, tuned=False),
        TUNED_BASELINE: partial(measure_baseline, paper_config, tuned=True),
        FLAT_TRAINER: partial(measure_flat_trainer, default_config),
        PAPER_VIEW: partial(measure_training, paper_config),
        COMPACT_VIEW: partial(measure_training, compact_config),
        DEFAULT_RECIPE: partial(measure_training, default_config),
    }
    rows = [
        {"name": name} | harness.run_in_subprocess(variant, options)
        for name, variant in variants.items()
        if options.is_selected(name)
    ]
    for baseline in [row for row in rows if row["name"] in BASELINES]:
        rows = harness.add_ratios(rows, "documents_per_second", baseline, f"times {baseline['name']}")
    return rows


def compare_label_counts(options: Options) -> list[Row]:
    """Run the `labels` suite, which times the paper's recipe with generated taxonomies of several sizes."""
    rows: list[Row] = []
    for label_count in LABEL_COUNTS:
        if options.is_selected(str(label_count)):
            documents = inputs.sample_training_documents(options, label_count=label_count)
            config = inputs.build_config(options, inputs.prepare_dataset(options, documents))
            row = harness.run_in_subprocess(measure_training, config, options)
            rows.append({"name": f"{label_count} labels"} | row)
    return [row | {"relative_step_time": rows[0]["tokens_per_second"] / row["tokens_per_second"]} for row in rows]


def measure_flat_trainer(config: Config, options: Options) -> Row:
    """Time Hugging Face's Trainer. Only this variant's process imports it, so it adds to no other peak memory."""
    from benchmarks.trainer_baseline import measure_trainer

    return measure_trainer(config, options)


def measure_training(config: Config, options: Options, profile_path: Path | None = None) -> Row:
    """Time `train`, and with `profile_path` also write a profile of its kernels.

    `matmul_utilization` counts the encoder's layers on both views. It is a lower bound for a recipe that adds the
    pooling layer, label names or swapped views.
    """
    activity = torch.profiler.ProfilerActivity.CUDA if ON_GPU else torch.profiler.ProfilerActivity.CPU
    profiler = torch.profiler.profile(activities=[activity]) if profile_path else None
    records = record_steps(config, options, profiler)
    seconds = sum(record["seconds"] for record in records)
    lengths = inputs.get_lengths(inputs.read_step_documents(config, options.timed_steps))
    keep_fraction = config.method.keep_share if config.method.view == "compact" else 1
    view_lengths = [math.ceil(length * keep_fraction) for length in lengths]
    hf_config = transformers.AutoConfig.from_pretrained(download_model(str(config.model.encoder)))
    forward_flops = harness.count_encoder_flops(hf_config, lengths + view_lengths, cls_only=True)
    flop_count = harness.TRAINING_FLOP_FACTOR * forward_flops
    row = harness.compute_throughput(seconds, lengths, flop_count, harness.measure_matmul_flops())
    row["data_wait_fraction"] = sum(record["waited"] for record in records) / seconds
    row["median_step_ms"] = 1e3 * statistics.median(record["seconds"] for record in records)
    if profiler and profile_path:
        row |= _write_profile(profiler, profile_path)
    return row


class _StepsFinishedError(Exception):
    """Ends a run before its evaluation and its checkpoint."""


def record_steps(config: Config, options: Options, profiler: torch.profiler.profile | None = None) -> list[StepRecord]:
    """Train, and return the records of the timed steps. `profiler` covers `PROFILED_STEPS` more."""
    last_step = options.total_steps
    if profiler:  # When a GPU's step is reported, the next few have already been launched.
        last_step += PROFILED_STEPS + (MAX_PENDING_STEPS if ON_GPU else 0)
    records = []
    show_event = ProgressDisplay.show_event

    def observe_event(display: ProgressDisplay, event: Event) -> None:
        show_event(display, event)
        if isinstance(event, TrainingStarted):
            harness.wait_for_turn()
        if not isinstance(event, StepCompleted):
            return
        records.append(event.record)
        if profiler and event.record["step"] == options.total_steps:
            harness.synchronize()
            profiler.start()
        if event.record["step"] == last_step:
            raise _StepsFinishedError

    run_directory = inputs.get_scratch_path(options)
    with mock.patch.object(ProgressDisplay, "show_event", observe_event), suppress(_StepsFinishedError):
        train(config.with_overrides(out=run_directory.url, train={"max_steps": last_step}))
    if profiler:
        profiler.stop()
    run_directory.remove()
    return records[options.warmup : options.total_steps]


def _write_profile(profiler: torch.profiler.profile, path: Path) -> Row:
    """Write each kernel's time and launch count per step, and return their totals."""
    entries = []
    for event in profiler.key_averages():
        if total_microseconds := event.self_device_time_total if ON_GPU else event.self_cpu_time_total:
            entries.append((total_microseconds / PROFILED_STEPS, event.count / PROFILED_STEPS, event.key))
    entries.sort(reverse=True)
    lines = [
        f"{microseconds:12.1f} {launch_count:8.1f}  {name[:160]}\n" for microseconds, launch_count, name in entries
    ]
    path.write_text("".join(["microseconds launches  kernel\n", *lines]))
    durations, launch_counts, _ = zip(*entries, strict=True)
    return {"kernel_ms_per_step": sum(durations) / 1e3, "launches_per_step": sum(launch_counts)}
