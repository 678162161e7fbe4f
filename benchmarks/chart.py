"""Draws the results of the training suite: python -m benchmarks.chart RESULTS.json OUT.png."""

import json
from pathlib import Path
from typing import Any

import cyclopts
from matplotlib.figure import Figure

from benchmarks.training import BASELINES, DEFAULT_RECIPE, FLAT_TRAINER

DEFAULT_RECIPE_COLOR = "#2b6cb0"
VARIANT_COLOR = "#90cdf4"
BASELINE_COLOR = "#a0aec0"
INCHES_PER_BAR = 0.25
TITLE_INCHES = 0.4
LABELS = {FLAT_TRAINER: "flat classifier, Trainer"}


def _get_color(variant: str) -> str:
    if variant == DEFAULT_RECIPE:
        return DEFAULT_RECIPE_COLOR
    return BASELINE_COLOR if variant in BASELINES else VARIANT_COLOR


def draw_chart(results: dict[str, Any]) -> Figure:
    """Return a figure with one panel for each run of the training suite in `results`."""
    runs = [run for key, run in results.items() if key.startswith("training:")]
    bar_counts = [len(run["rows"]) for run in runs]
    height = INCHES_PER_BAR * sum(bar_counts) + TITLE_INCHES * (len(runs) + 1)
    figure = Figure(figsize=(7.5, height), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, height_ratios=bar_counts)[:, 0]
    for axes, run in zip(panels, runs, strict=True):
        variants = [row["name"] for row in run["rows"]]
        speeds = [row["documents_per_second"] for row in run["rows"]]
        labels = [LABELS.get(variant, variant) for variant in variants]
        bars = axes.barh(labels, speeds, color=[_get_color(variant) for variant in variants])
        axes.bar_label(bars, [f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}" for speed in speeds], padding=3)
        axes.set_title("{encoder}, {data}, batch {batch_size}".format(**run["options"]), loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.margins(x=0.1)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Training documents per second; each panel has its own scale", fontsize=10)
    return figure


def main(results_path: Path, output_path: Path, /) -> None:
    """Draw the training runs in a file that `python -m benchmarks --out` wrote."""
    draw_chart(json.loads(results_path.read_text())).savefig(output_path, dpi=110)


if __name__ == "__main__":
    cyclopts.run(main)
