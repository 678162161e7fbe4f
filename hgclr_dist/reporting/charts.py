"""Lays out the report's SVG charts, in pixels. The macros in charts.html.jinja draw them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_POINTS_PER_LINE = 100


class PlotArea(NamedTuple):
    """The size of a chart, and the rectangle that its data fills. The y axis points down."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


LINE_CHART_AREA = PlotArea(width=720, height=200, left=52, right=700, top=12, bottom=170)
SCATTER_PLOT_AREA = PlotArea(width=720, height=420, left=14, right=706, top=14, bottom=406)

Point = tuple[float, float]


class LineChart(NamedTuple):
    """Named series of values by training step, on common axes."""

    area: PlotArea
    lines: dict[str, list[Point]]
    first_step: int
    last_step: int
    min_value: float
    max_value: float


class Marker(NamedTuple):
    """The appearance of a point in a scatter plot."""

    tooltip: str
    color_index: int
    radius: float


class ScatterPlot(NamedTuple):
    """Points and their markers."""

    area: PlotArea
    points: list[tuple[Point, Marker]]


def get_color(index: int) -> str:
    """Return a CSS color. Consecutive hues differ by the golden angle, so any number of colors stay distinct."""
    return f"hsl({(210 + index * 137.5) % 360:.0f} 65% {42 + index % 3 * 7}%)"


def build_line_chart(steps: Sequence[int], series: Mapping[str, Sequence[float]]) -> LineChart:
    """Lay out series that have a value for each step. Long series are averaged over consecutive steps."""
    area = LINE_CHART_AREA
    table = np.array([steps, *series.values()], float)
    windows = np.array_split(table, min(MAX_POINTS_PER_LINE, len(steps)), axis=1)
    means = np.stack([window.mean(axis=1) for window in windows], axis=1)
    values = means[1:]
    x_coordinates = _rescale(means[0], area.left, area.right)
    y_coordinates = _rescale(values, area.bottom, area.top)
    lines = {name: list(zip(x_coordinates, row, strict=True)) for name, row in zip(series, y_coordinates, strict=True)}
    return LineChart(area, lines, steps[0], steps[-1], values.min(), values.max())


def build_scatter_plot(points: Sequence[Sequence[float]], markers: Sequence[Marker]) -> ScatterPlot:
    """Lay out two-dimensional points, scaling each axis separately."""
    area = SCATTER_PLOT_AREA
    x_values, y_values = np.array(points).T
    coordinates = zip(_rescale(x_values, area.left, area.right), _rescale(y_values, area.bottom, area.top), strict=True)
    return ScatterPlot(area, list(zip(coordinates, markers, strict=True)))


def _rescale(values: NDArray[np.float64], start: float, stop: float) -> NDArray[np.float64]:
    """Map the minimum to `start` and the maximum to `stop`, or a constant to their midpoint."""
    value_range = np.ptp(values)
    fractions = (values - values.min()) / value_range if value_range else np.full(values.shape, 0.5)
    return start + (stop - start) * fractions
