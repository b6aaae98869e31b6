"""Scales, limits, ticks and labels of axes."""

import math
from datetime import datetime, timedelta
from typing import Any, Literal

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from adaptnet.reporting.formatting import (
    format_label,
    format_number,
    format_value,
    is_finite_number,
)
from adaptnet.reporting.input_slice import InputSlice

_SECONDS_PER_DAY = 86400
_MAX_NUMERIC_TICKS, _MAX_CATEGORICAL_TICKS = 8, 16


def compute_limits(values: np.ndarray, padding_fraction: float = 0.06) -> tuple[float, float]:
    """Return axis limits with a margin around the finite `values`."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    margin = padding_fraction * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin


def set_integer_ticks(axis: Axis, max_interval_count: int = 6) -> None:
    axis.set_major_locator(ticker.MaxNLocator(max_interval_count, integer=True))


def set_log_scale(axes: Axes, axis_name: Literal["x", "y"]) -> None:
    """Use plain tick labels, since the default ones need mathtext, which the style disables."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis: Axis = getattr(axes, f"{axis_name}axis")
    low, high = sorted(axis.get_view_interval())
    if high / low < 300:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def select_y_scale(*panels: Axes) -> None:
    """Make the shared y axis of `panels` logarithmic if their data spans a wide positive range."""
    low = min(axes.dataLim.y0 for axes in panels)
    if low > 0 and max(axes.dataLim.y1 for axes in panels) > 8 * low:
        set_log_scale(panels[0], "y")


def format_axis_value(input_slice: InputSlice, axis: int, value: float) -> str:
    """Format a coordinate in data units. A date is in seconds since the Unix epoch."""
    if not input_slice.is_date_axis(axis):
        return format_number(value)
    low, high = input_slice.axis_limits[axis]
    pattern = "%Y-%m-%d" if high - low > 10 * _SECONDS_PER_DAY else "%Y-%m-%d\n%H:%M"
    seconds = min(max(value, -6e10), 2.5e11)  # the range of datetime
    return f"{datetime(1970, 1, 1) + timedelta(seconds=seconds):{pattern}}"


def configure_slice_axes(axes: Axes, input_slice: InputSlice, max_tick_count: int = 6) -> None:
    for index, axis in enumerate((axes.xaxis, axes.yaxis)[: len(input_slice.axis_names)]):
        axis.set_label_text(format_label(input_slice.axis_names[index]))
        axis.set_major_locator(ticker.MaxNLocator(max_tick_count, steps=[1, 2, 2.5, 5, 10]))
        if input_slice.is_date_axis(index):
            axis.set_major_locator(ticker.MaxNLocator(max(1, max_tick_count - 2), min_n_ticks=1))
            axis.set_major_formatter(
                ticker.FuncFormatter(lambda x, _, i=index: format_axis_value(input_slice, i, x))
            )


def configure_sweep_axis(axes: Axes, values: list[Any]) -> dict[str, float]:
    """Set up the x axis for a swept key, and return the x position of each `str(value)`."""
    distinct = {str(value): value for value in values}
    numbers = sorted(distinct.values()) if all(map(is_finite_number, distinct.values())) else []
    has_few_values = len(numbers) <= _MAX_NUMERIC_TICKS
    # Zero among values that span decades suits neither a logarithmic nor a linear axis.
    has_zero_and_decades = len(numbers) > 2 and numbers[0] == 0 and numbers[-1] >= 10 * numbers[1]
    if not numbers or (has_zero_and_decades and has_few_values):
        levels = numbers or list(distinct.values())
        ticks = range(0, len(levels), math.ceil(len(levels) / _MAX_CATEGORICAL_TICKS))
        labels = [format_label(format_value(levels[tick]), 18) for tick in ticks]
        would_overlap = len(labels) * (max(map(len, labels)) + 1) > 32
        axes.set_xticks(ticks, labels, rotation=90 if would_overlap else 0)
        axes.set_xlim(-0.5, len(levels) - 0.5)
        return {str(value): float(index) for index, value in enumerate(levels)}
    axes.update_datalim([(numbers[0], 0), (numbers[-1], 0)], updatey=False)
    axes.autoscale_view()
    if numbers[0] > 0 and numbers[-1] >= 16 * numbers[0]:
        set_log_scale(axes, "x")
    elif all(isinstance(value, int) for value in numbers):
        set_integer_ticks(axes.xaxis)
    # Put the ticks at the values themselves, unless their labels would overlap.
    labels = list(map(format_value, numbers))
    positions = axes.xaxis.get_transform().transform(np.array(numbers, float))
    min_gap = 0.04 * max(map(len, labels)) * np.ptp(positions)
    if has_few_values and (np.diff(positions) >= min_gap).all():
        axes.set_xticks(numbers, labels)
    return {text: float(value) for text, value in distinct.items()}
