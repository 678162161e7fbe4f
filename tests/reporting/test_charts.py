import pytest

from hgclr_dist.reporting.charts import MAX_POINTS_PER_LINE, Marker, build_line_chart, build_scatter_plot


def test_line_chart_series_share_axes_with_larger_values_higher():
    chart = build_line_chart([10, 20], {"falling": [4, 2], "rising": [0, 2]})
    area = chart.area
    middle = (area.top + area.bottom) / 2
    assert chart.lines["falling"] == [(area.left, area.top), (area.right, middle)]
    assert chart.lines["rising"] == [(area.left, area.bottom), (area.right, middle)]
    assert (chart.first_step, chart.last_step, chart.min_value, chart.max_value) == (10, 20, 0, 4)


def test_line_chart_long_series_is_averaged():
    steps = range(2 * MAX_POINTS_PER_LINE)
    chart = build_line_chart(steps, {"loss": steps})
    assert len(chart.lines["loss"]) == MAX_POINTS_PER_LINE
    assert (chart.min_value, chart.max_value) == pytest.approx((0.5, steps[-1] - 0.5))


def test_scatter_plot_constant_axis_is_centered():
    markers = [Marker("a", 0, 1), Marker("b", 1, 1)]
    plot = build_scatter_plot([[5, -1], [5, 1]], markers)
    area = plot.area
    center = (area.left + area.right) / 2
    assert plot.points == [((center, area.bottom), markers[0]), ((center, area.top), markers[1])]
