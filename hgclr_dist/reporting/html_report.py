"""Renders a run's report: one self-contained HTML page without scripts."""

from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from hgclr_dist.artifacts.model_metadata import ModelMetadata
from hgclr_dist.artifacts.records import F1Scores, LabelScores, Scores
from hgclr_dist.config.schema import flatten_dict
from hgclr_dist.reporting.charts import LineChart, Marker, build_line_chart, build_scatter_plot, get_color
from hgclr_dist.taxonomy.graph import Taxonomy

MAX_WORST_LABELS = 20
MAX_LEGEND_ENTRIES = 40
TOP_LEVEL_RADIUS = 8
DESCENDANT_RADIUS = 3.5


def render_report(
    metadata: ModelMetadata,
    records: Iterable[Mapping[str, Any]],
    diagnostics: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
) -> str:
    """Return the HTML of a run's report. The template escapes all text.

    Args:
        metadata: That of the run's exported model, which has scores.
        records: The lines of metrics.jsonl.
        diagnostics: The content of insights.json, if the run has a token selector.
        settings: The run's settings, without credentials.
    """
    scores = metadata.scores
    if scores is None:
        raise ValueError("metadata.scores is required for a report.")
    context = {
        "step": metadata.step,
        "scores": scores,
        "score_rows": _list_score_rows(scores),
        "training_charts": _build_training_charts(records),
        "worst_labels": _find_worst_labels(scores),
        "diagnostics": diagnostics,
        "settings": flatten_dict(settings),
    }
    if diagnostics:
        taxonomy = metadata.taxonomy
        context["label_plot"] = build_scatter_plot(diagnostics["map"], _build_label_markers(taxonomy))
        context["top_level_names"] = taxonomy.get_names(_list_top_level_labels(taxonomy)[:MAX_LEGEND_ENTRIES])
    return _load_template().render(context)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hgclr_dist.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["get_color"] = get_color
    environment.filters["format_count"] = "{:,}".format
    environment.filters["format_path"] = " > ".join
    return environment.get_template("html_report.html.jinja")


def _list_score_rows(scores: Scores) -> list[tuple[str, F1Scores]]:
    level_rows = [(f"Level {row['level']}", row) for row in scores["levels"]]
    return [("All levels", scores), *level_rows, ("At 0.5, without decoding", scores["paper_protocol"])]


def _build_training_charts(records: Iterable[Mapping[str, Any]]) -> list[LineChart]:
    loss_rows = []
    f1_rows = []
    for record in records:
        if "loss" in record:
            loss_rows.append((record["step"], record["loss"], record["classification"]))
        else:
            scores = record[record["split"]]
            f1_rows.append((record["step"], 100 * scores["micro_f1"], 100 * scores["macro_f1"]))
    charts = []
    for rows, names in ((loss_rows, ("Loss", "Classification loss")), (f1_rows, ("Micro-F1", "Macro-F1"))):
        if rows:
            steps, *series = zip(*rows, strict=True)
            charts.append(build_line_chart(steps, dict(zip(names, series, strict=True))))
    return charts


def _find_worst_labels(scores: Scores) -> list[LabelScores]:
    rows = [row for row in scores["by_label"] if row["gold"]]
    return sorted(rows, key=lambda row: (row["f1"], -row["gold"]))[:MAX_WORST_LABELS]


def _list_top_level_labels(taxonomy: Taxonomy) -> list[int]:
    return [index for index, label in enumerate(taxonomy.labels) if not label.parents]


def _build_label_markers(taxonomy: Taxonomy) -> list[Marker]:
    color_indices = {label: index for index, label in enumerate(_list_top_level_labels(taxonomy))}
    markers = []
    for label, path in enumerate(taxonomy.paths):
        radius = TOP_LEVEL_RADIUS if len(path) == 1 else DESCENDANT_RADIUS
        markers.append(Marker(taxonomy.format_path(label), color_indices[path[0]], radius))
    return markers
