"""Groups, aggregates and draws replicates: jobs that differ only in seed or fold.

All figures of several jobs use this module: the sweep plot, the overview and the experiments.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from adaptnet.inference.model import load_run
from adaptnet.reporting.figures.style import FOREGROUND_COLOR, ORANGE, Style
from adaptnet.reporting.figures.training import (
    MAX_PLOTTABLE_VALUE,
    CurveAxis,
    History,
    get_curve,
    has_curve,
)
from adaptnet.sweeps.mean_runs import subsample_positions
from adaptnet.sweeps.ranking import Results, Row, load_history

DIVERGED_STYLE: Style = {"marker": "x", "ms": 6.5, "mew": 1.5, "ls": ""}
_DIVERGED_ROW_HEIGHT = 0.035  # as a fraction of the axes' height
_MAX_HISTORIES = 32


def filter_by_status(rows: Iterable[Row], *statuses: str) -> list[Row]:
    return [row for row in rows if row["status"] in statuses]


def clip_scores(scores: Iterable[float | None]) -> np.ndarray:
    return np.array(list(scores), float).clip(-MAX_PLOTTABLE_VALUE, MAX_PLOTTABLE_VALUE)


def aggregate_scores(groups: Iterable[Sequence[Row]], metric: str, status: str) -> np.ndarray:
    """Return (3, groups): the mean, minimum and maximum of `metric` over the jobs with `status`.

    A group without a score is NaN, which leaves a gap in a line.
    """
    statistics = []
    for rows in groups:
        scores = (row.get(metric) for row in filter_by_status(rows, status))
        values = clip_scores([score for score in scores if score is not None] or [math.nan])
        statistics.append((values.mean(), values.min(), values.max()))
    return np.array(statistics).T


def load_histories(results: Results, rows: Sequence[Row]) -> list[History]:
    """Load the first jobs' curves, named as in results.csv: the tag `loss/val` is `val.loss`."""
    histories = (load_history(results.folder / row["folder"]) for row in rows[:_MAX_HISTORIES])
    return [{".".join(reversed(tag.split("/"))): h[tag] for tag in h} for h in histories]


def get_curve_axis(results: Results) -> CurveAxis:
    return CurveAxis.from_model(load_run(results.folder / results.get_best_row()["folder"]))


def aggregate_curves(histories: Sequence[History], metric: str, x_key: str = "epoch") -> np.ndarray:
    """Return (4, points): x, mean, minimum and maximum. A stopped job keeps its last value."""
    curves = [get_curve(history, metric, x_key) for history in histories]
    x = subsample_positions(np.unique(np.concatenate([job_x for job_x, _ in curves])))
    values = np.array([np.interp(x, *curve) for curve in curves])
    return np.array([x, values.mean(0), values.min(0), values.max(0)])


def draw_band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, color: Any) -> None:
    axes.fill_between(x, low, high, color=color, alpha=0.16, lw=0)


def draw_mean_curve(
    axes: Axes, histories: Sequence[History], metric: str, x_key: str, style: Style
) -> bool:
    """Draw the mean of `metric` in a min-max band. Return whether there is a band."""
    histories = [history for history in histories if has_curve(history, metric)]
    if histories:
        x, mean, low, high = aggregate_curves(histories, metric, x_key)
        axes.plot(x, mean, lw=1.4, **style)
    if len(histories) > 1:
        draw_band(axes, x, low, high, style["color"])
    return len(histories) > 1


def draw_summary_line(axes: Axes, y_by_x: Mapping[Any, Any], label: str, ls: str = "-") -> None:
    """Draw one aggregate per x position, over a scatter plot of the jobs."""
    x = sorted(y_by_x)
    style: Style = {"c": ORANGE, "mec": FOREGROUND_COLOR, "mew": 0.6, "ms": 5, "ls": ls}
    axes.plot(x, [y_by_x[position] for position in x], marker="D", label=label, **style)


def draw_diverged_markers(axes: Axes, x: Sequence[float], row_index: int = 0, **style: Any) -> None:
    """Mark diverged jobs, which have no score, in row `row_index` below the top edge."""
    y = np.full(len(x), 1 - _DIVERGED_ROW_HEIGHT * row_index)
    axes.plot(x, y, transform=axes.get_xaxis_transform(), clip_on=False, **DIVERGED_STYLE, **style)
