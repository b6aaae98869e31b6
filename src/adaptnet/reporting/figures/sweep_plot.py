"""The configurable sweep plot: metrics against a swept key, the epoch or the step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from adaptnet.config.plot import PlotConfig
from adaptnet.reporting.figures import replicates, style, sweep_plot_config
from adaptnet.reporting.figures.axes import (
    configure_sweep_axis,
    select_y_scale,
    set_integer_ticks,
    set_log_scale,
)
from adaptnet.reporting.figures.plot import Plot, add_legend, create_panels
from adaptnet.reporting.figures.replicates import filter_by_status
from adaptnet.reporting.figures.style import FOREGROUND_COLOR, GRAY, Style
from adaptnet.reporting.figures.sweep_plot_config import CURVE_AXES, get_distinct_values
from adaptnet.reporting.formatting import format_label, format_setting_name, is_finite_number
from adaptnet.sweeps.ranking import Results, Row, group_by

_MAX_COLUMNS = 3
_MAX_CONNECTED_POINTS = 24  # if unplotted keys vary between points, as in a random search
_MIN_EPOCHS_FOR_LOG_AXIS = 1000
_BAND, _DIVERGED, _PRUNED, _LOWEST = "lowest to highest job", "diverged", "pruned early", "lowest"
_MARKER_STYLES: dict[str, Style] = {
    _DIVERGED: replicates.DIVERGED_STYLE,
    _PRUNED: {"marker": "o", "ms": 4.5, "mfc": "none", "mew": 0.9, "ls": ""},
    _LOWEST: {"marker": "*", "ms": 14, "mec": FOREGROUND_COLOR, "mew": 0.7, "ls": "", "zorder": 4},
}

Series = tuple[list[Row], Style]  # the jobs of one line, and its style


def plot_sweep(config: PlotConfig, results: Results) -> Plot:
    return _SweepPlotBuilder(config, results).build()


class _SweepPlotBuilder:
    def __init__(self, config: PlotConfig, results: Results) -> None:
        self.config, self.results = sweep_plot_config.resolve_plot_config(config, results), results
        self.unplotted_keys = list(sweep_plot_config.count_unplotted_values(self.config, results))
        self.line_styles = _build_line_styles(get_distinct_values(results, self.config.by))
        self.ranking = results.ranking()
        self.ranks = {tuple(group.values.values()): i for i, group in enumerate(self.ranking)}
        self.drawn_labels: set[str] = set()  # of the bands and markers in the legend

    def build(self) -> Plot:
        config = self.config
        values = get_distinct_values(self.results, config.panels)
        column_count = len(values) if 1 < len(values) <= _MAX_COLUMNS else _MAX_COLUMNS
        count = len(config.metric) * len(values)
        figure, grid = create_panels(count, 3.9 if count <= column_count else 2.9, column_count)
        for metric, panels in zip(config.metric, grid.reshape(-1, len(values)), strict=True):
            for axes, value in zip(panels, values, strict=True):
                if axes is not panels[0]:
                    axes.sharey(panels[0])
                draw = self._draw_curves if config.x in CURVE_AXES else self._draw_scores
                draw(axes, self._get_panel_series(value), metric)
                axes.set_xlabel(format_label(config.x))
                if axes is panels[0] or axes.get_subplotspec().is_first_col():
                    axes.set_ylabel(format_label(metric))
                if config.panels:
                    axes.set_title(format_label(format_setting_name({config.panels: value})))
            if not metric.endswith("accuracy"):
                select_y_scale(*panels)
        add_legend(figure, self._create_legend_proxies())
        title = config.title or f"{' and '.join(config.metric)} against {config.x}"
        return Plot(config.name, title, self._format_caption(), figure)

    def _get_panel_series(self, panel_value: Any) -> list[Series]:
        panels = group_by(self.results.rows, lambda row: row.get(self.config.panels or ""))
        lines = group_by(panels[panel_value], lambda row: row.get(self.config.by or ""))
        return [(lines[by], self.line_styles[by]) for by in self.line_styles if by in lines]

    def _select_best_setting(self, rows: list[Row]) -> list[Row]:
        """Keep the jobs of the top-ranked setting, so that no point is selected by a test score."""
        keys = self.ranking[0].values
        rows_by_rank = group_by(rows, lambda row: self.ranks[tuple(map(row.get, keys))])
        return rows_by_rank[min(rows_by_rank)]

    def _draw_scores(self, axes: Axes, series: Sequence[Series], metric: str) -> None:
        values = get_distinct_values(self.results, self.config.x)
        positions = configure_sweep_axis(axes, values)
        is_numeric = all(map(is_finite_number, values))
        is_scatter = not is_numeric or (self.unplotted_keys and len(values) > _MAX_CONNECTED_POINTS)
        diverged_row = 0
        for index, (rows, line_style) in enumerate(series):
            rows_by_x = group_by(rows, lambda row: row.get(self.config.x or ""))
            points = [self._select_best_setting(rows_by_x[v]) for v in values if v in rows_by_x]
            x = np.array([positions[str(value)] for value in values if value in rows_by_x])
            if not is_numeric:  # Offset the series within a category, so that they do not overlap.
                x += 0.5 * ((index + 0.5) / len(series) - 0.5)
            color = line_style["color"]
            mean, low, high = replicates.aggregate_scores(points, metric, "finished")
            axes.plot(x, mean, **({**line_style, "ls": ""} if is_scatter else line_style), ms=5)
            if (high > low).any():
                self.drawn_labels.add(_BAND)
                axes.vlines(x, low, high, color=color, alpha=0.4, lw=1.2)
                if not is_scatter:
                    replicates.draw_band(axes, x, low, high, color)
            pruned, _, _ = replicates.aggregate_scores(points, metric, "pruned")
            if np.isfinite(pruned).any():
                self.drawn_labels.add(_PRUNED)
                axes.plot(x, pruned, color=color, **_MARKER_STYLES[_PRUNED])
            has_diverged = [bool(filter_by_status(point, "diverged")) for point in points]
            if any(has_diverged):
                self.drawn_labels.add(_DIVERGED)
                replicates.draw_diverged_markers(axes, list(x[has_diverged]), diverged_row, c=color)
                diverged_row += 1
            if self.config.mark_lowest and np.isfinite(mean).any():
                self.drawn_labels.add(_LOWEST)
                lowest = np.nanargmin(mean)
                axes.plot(x[lowest], mean[lowest], color=color, **_MARKER_STYLES[_LOWEST])

    def _draw_curves(self, axes: Axes, series: Sequence[Series], metric: str) -> None:
        diverged_row, x_key = 0, str(self.config.x)
        length_column = f"{x_key}s"
        for rows, line_style in series:
            best_rows = self._select_best_setting(rows)
            trained_rows = filter_by_status(best_rows, "finished", "pruned")
            histories = replicates.load_histories(self.results, trained_rows)
            curve_style = {**line_style, "marker": ""}
            if replicates.draw_mean_curve(axes, histories, metric, x_key, curve_style):
                self.drawn_labels.add(_BAND)
            if ends := [row[length_column] for row in filter_by_status(best_rows, "diverged")]:
                self.drawn_labels.add(_DIVERGED)
                replicates.draw_diverged_markers(axes, ends, diverged_row, c=line_style["color"])
                diverged_row += 1
        is_long = max(row.get("epochs", 0) for row in self.results.rows) >= _MIN_EPOCHS_FOR_LOG_AXIS
        if is_long or replicates.get_curve_axis(self.results).is_logarithmic:
            set_log_scale(axes, "x")
        else:
            set_integer_ticks(axes.xaxis)

    def _create_legend_proxies(self) -> list[Artist]:
        proxies: list[Artist] = []
        overrides: Style = {"marker": ""} if self.config.x in CURVE_AXES else {}
        if self.config.by:
            for value, line_style in self.line_styles.items():
                label = format_label(format_setting_name({self.config.by: value}))
                proxies.append(Line2D([], [], label=label, **(line_style | overrides)))
        if _BAND in self.drawn_labels:
            proxies.append(Patch(color=GRAY, alpha=0.4, lw=0, label=_BAND))
        for label, marker_style in _MARKER_STYLES.items():
            if label in self.drawn_labels:
                proxies.append(Line2D([], [], color=FOREGROUND_COLOR, label=label, **marker_style))
        return proxies

    def _format_caption(self) -> str:
        sentences = [self.config.caption] if self.config.caption else []
        if _BAND in self.drawn_labels:
            sentences.append("Lines are means over the seeds and folds that have a score.")
            if self.config.x in CURVE_AXES:
                sentences.append("A job that stopped early keeps its last value.")
        if keys := " and ".join(self.unplotted_keys):
            metric = self.results.metric
            sentences.append(f"At each point, {keys} take the values that rank best by {metric}.")
        if _DIVERGED in self.drawn_labels:
            sentences.append("A cross at the top marks where a job diverged.")
        if _PRUNED in self.drawn_labels:
            sentences.append("A hollow point is the score at which halving pruned a setting.")
        return " ".join(sentences)


def _build_line_styles(values: Sequence[Any]) -> dict[Any, Style]:
    """Use a sequential colormap for more than three numbers, to show a trend across the lines."""
    is_ordered = len(values) > 3 and all(map(is_finite_number, values))
    colors = style.get_sequential_colors(len(values))
    return {
        value: {
            "color": colors[index] if is_ordered else style.get_color(index),
            "marker": style.get_marker(index),
            "ls": "-" if is_ordered else style.get_line_style(index),
        }
        for index, value in enumerate(values)
    }
