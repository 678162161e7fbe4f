"""Renders scores, comparisons and training progress for the terminal."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, Protocol

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from hgclr_dist.artifacts.records import EvaluationRecord, StepRecord
from hgclr_dist.training.events import EvaluationCompleted, Event, Notice, StepCompleted, TrainingStarted

PROGRESS_LINE_INTERVAL_SECONDS = 15  # Applies if standard error is not a terminal, so that no bar can be redrawn.
MOVING_AVERAGE_STEPS = 50
MAX_LISTED_LABELS = 10
F1_HEADINGS = {"micro_f1": "Micro-F1", "macro_f1": "Macro-F1"}


class SweepRow(Protocol):
    """One combination of settings in a sweep, with its dev scores over several seeds."""

    @property
    def name(self) -> str:
        """The row's heading."""

    def compute_mean(self, metric: str) -> float:
        """Return the mean of a metric over the seeds."""

    def compute_stdev(self, metric: str) -> float | None:
        """Return the standard deviation of a metric, or None for one seed."""


def create_console(stream: Literal["stdout", "stderr"] = "stderr") -> Console:
    """Return a console that never interprets label names or paths as markup."""
    return Console(stderr=stream == "stderr", markup=False, highlight=False, emoji=False, soft_wrap=True)


def format_percentage(score: float) -> str:
    """Format a score in [0, 1] as a percentage without the sign."""
    return f"{100 * score:.2f}"


def _create_table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)


def build_score_table(scores: Mapping[str, Any], title: str) -> Table:
    """Return a table of the F1 scores over all labels, by level, and under the paper's protocol."""
    table = _create_table(title)
    for heading in ("Labels", *F1_HEADINGS.values()):
        table.add_column(heading, justify="right")
    level_rows = {f"level {row['level']}": row for row in scores["levels"]}
    rows = {"all levels": scores, **level_rows, "at 0.5, not decoded": scores["paper_protocol"]}
    for name, row in rows.items():
        table.add_row(name, f"{row['labels']:,}", *(format_percentage(row[metric]) for metric in F1_HEADINGS))
    if absent_count := scores["absent_labels"]:
        table.caption = f"Labels with no document in this split, which count as 0 in Macro-F1: {absent_count:,}"
    return table


def build_sweep_table(rows: Iterable[SweepRow]) -> Table:
    """Return a table of each row's mean dev scores, with standard deviations if there are several seeds."""
    table = _create_table("On dev", *F1_HEADINGS.values())
    for row in rows:
        cells = []
        for metric in F1_HEADINGS:
            cell = format_percentage(row.compute_mean(metric))
            if (stdev := row.compute_stdev(metric)) is not None:
                cell += f" ± {format_percentage(stdev)}"
            cells.append(cell)
        table.add_row(row.name, *cells)
    return table


def format_taxonomy_diff(diff: Mapping[str, Any]) -> str:
    """Describe a `TaxonomyDiff`, with one line for each type of change."""
    lines = []
    for change_type, labels in diff.items():
        if labels:
            suffix = "; ..." if len(labels) > MAX_LISTED_LABELS else ""
            lines.append(f"Labels {change_type}: {len(labels):,} ({'; '.join(labels[:MAX_LISTED_LABELS])}{suffix})")
    return "\n".join(lines) or "The labels are the same."


def render_comparison(comparison: Mapping[str, Any]) -> list[Table | str]:
    """Return the tables and the sentences that describe the result of `compare`."""
    sections: list[Table | str] = [_build_difference_table(comparison)]
    if comparison["worse"]:
        sections.append(_build_regression_table(comparison["worse"]))
    sections.append(format_taxonomy_diff(comparison["taxonomy"]))
    outcome = "passes" if comparison["passed"] else "fails"
    sections.append(f"{comparison['changed']:.1%} of the predictions changed. The new model {outcome}.")
    return sections


def _build_difference_table(comparison: Mapping[str, Any]) -> Table:
    title = f"{comparison['split']}, {comparison['documents']:,} documents, {comparison['labels']:,} shared labels"
    table = _create_table(title, "Old", "New", "Difference", "95% interval")
    for metric, heading in F1_HEADINGS.items():
        row = comparison[metric]
        difference, lower, upper = (f"{100 * value:+.2f}" for value in (row["difference"], *row["interval"]))
        interval = f"{lower} to {upper}"
        table.add_row(heading, format_percentage(row["old"]), format_percentage(row["new"]), difference, interval)
    return table


def _build_regression_table(rows: list[Mapping[str, Any]]) -> Table:
    table = _create_table(f"{len(rows):,} got worse", "Old", "New", "Documents")
    for row in rows[:MAX_LISTED_LABELS]:
        table.add_row(" > ".join(row["label"]), f"{100 * row['old']:.1f}", f"{100 * row['new']:.1f}", str(row["gold"]))
    return table


class ProgressDisplay:
    """Shows training events on standard error: a progress bar on a terminal, and otherwise periodic lines."""

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._console = create_console()
        self._recent_records: deque[StepRecord] = deque(maxlen=MOVING_AVERAGE_STEPS)
        self._last_line_time = -math.inf
        columns = [BarColumn(20), TextColumn("{task.description}", markup=False)]
        self._progress_bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task_id = self._progress_bar.add_task("", total=total_steps)

    def show_event(self, event: Event) -> None:
        """Print an event, or update the progress bar with it."""
        match event:
            case TrainingStarted():
                self._show_start(event)
            case StepCompleted(record):
                self._show_step(record)
            case EvaluationCompleted(record):
                self._show_evaluation(record)
            case Notice(text):
                self._console.print(text)

    def close(self) -> None:
        """Remove the progress bar."""
        if self._progress_bar.live.is_started:
            self._progress_bar.stop()

    def _show_start(self, event: TrainingStarted) -> None:
        action = f"Resuming from step {event.step:,}" if event.step else "Training"
        device_name = "GPU" if event.device_type == "cuda" else "CPU"
        noun = "worker" if event.world_size == 1 else "workers"
        self._console.print(f"{action} on {event.world_size} {device_name} {noun}.")
        self._last_line_time = -math.inf
        if self._console.is_terminal:
            self._progress_bar.start()

    def _show_step(self, record: StepRecord) -> None:
        self._recent_records.append(record)
        line = self._format_progress(record["step"])
        self._progress_bar.update(self._task_id, completed=record["step"], description=line)
        if not self._console.is_terminal and time.monotonic() - self._last_line_time > PROGRESS_LINE_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            self._console.print(line)

    def _format_progress(self, step: int) -> str:
        loss = self._compute_moving_average("loss")
        kept_fraction = self._compute_moving_average("kept")
        step_seconds = self._compute_moving_average("seconds")
        throughput = self._compute_moving_average("documents") / step_seconds
        remaining_time = timedelta(seconds=round((self._total_steps - step) * step_seconds))
        return (
            f"step {step:,}/{self._total_steps:,}  loss {loss:.4f}  {throughput:,.1f} docs/s  "
            f"kept {kept_fraction:.0%}  {remaining_time} left"
        )

    def _compute_moving_average(self, field: Literal["loss", "kept", "seconds", "documents"]) -> float:
        return sum(record[field] for record in self._recent_records) / len(self._recent_records)

    def _show_evaluation(self, record: EvaluationRecord) -> None:
        title = f"{record['split']}, step {record['step']:,}"
        if record["best"]:
            title += " (best so far)"
        scores = record["dev"] if "dev" in record else record["train"]
        self._console.print(build_score_table(scores, title))
