"""Building blocks of the experiment figures, which compare the trained models of several runs."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.axes import select_y_scale
from adaptnet.reporting.figures.plot import add_legend, create_figure
from adaptnet.reporting.figures.replicates import draw_summary_line
from adaptnet.reporting.figures.style import FOREGROUND_COLOR
from adaptnet.reporting.formatting import SPLIT_NAMES, format_count, format_model_name
from adaptnet.reporting.input_slice import InputSlice, create_full_input_slice
from adaptnet.sweeps.ranking import group_by

Runs = list[ReportContext]
_MAX_GROUPS = 36


def group_runs[Key](runs: Runs, key: Callable[[Config], Key]) -> dict[Key, Runs]:
    groups = group_by(runs, lambda run: key(run.model.config))
    if len(groups) > _MAX_GROUPS:
        raise UserError(f"It allows at most {_MAX_GROUPS} settings, got {len(groups)}.")
    return groups


def get_error(run: ReportContext, split: str | None = None) -> float:
    """Return the RMSE or error rate on `split`: by default the first of test, val and train."""
    scores = run.model.metrics.get(split or _select_evaluation_split(run)) or {}
    value = scores.get("rmse" if run.task.is_regression else "accuracy")
    if value is None or not np.isfinite(value):
        return np.nan
    return value if run.task.is_regression else 1 - value


def format_error_name(run: ReportContext) -> str:
    metric = "RMSE" if run.task.is_regression else "error rate"
    return f"{SPLIT_NAMES[_select_evaluation_split(run)]} {metric}"


def _select_evaluation_split(run: ReportContext) -> str:
    return next((split for split in ("test", "val") if run.model.metrics.get(split)), "train")


def select_median_run(runs: Runs) -> ReportContext:
    """Return the run with the median error, as the representative of its seeds."""
    return sorted(runs, key=get_error)[(len(runs) - 1) // 2]


def require_full_input_slice(run: ReportContext, input_count: int) -> InputSlice:
    input_slice = create_full_input_slice(run.model.encoder)
    if input_slice is None or len(input_slice.axis_names) != input_count:
        expected, actual = format_count(input_count, "numeric input"), len(run.model.encoder.inputs)
        raise UserError(f"It requires {expected}, got {format_count(actual, 'input column')}.")
    return input_slice


def draw_seed_scatter(axes: Axes, values_by_x: Mapping[int, Sequence[float]]) -> None:
    """Draw a marker for each run, and a line through the medians."""
    points = np.array([(x, value) for x, values in values_by_x.items() for value in values])
    axes.plot(*points.T, "x", c=FOREGROUND_COLOR, ms=5, mew=0.8, label="one seed")
    draw_summary_line(axes, {x: np.median(values) for x, values in values_by_x.items()}, "median")
    select_y_scale(axes)


def create_dataset_model_grid(
    runs: Runs, draw_panel: Callable[[Axes, ReportContext], None], row_height: float
) -> Figure:
    """Draw the median run of each dataset (a row) and model (a column) with `draw_panel`."""
    groups = group_runs(runs, lambda config: (config.data.name, format_model_name(config.model)))
    datasets, models = (list(dict.fromkeys(names)) for names in zip(*groups, strict=True))
    height = row_height * len(datasets) + 0.5
    figure, grid = create_figure(len(datasets), len(models), height, sharey="row")
    for (row, column), axes in np.ndenumerate(grid):
        if (datasets[row], models[column]) not in groups:
            axes.set_axis_off()
            continue
        run = select_median_run(groups[datasets[row], models[column]])
        draw_panel(axes, run)
        error = format(get_error(run), ".3f" if run.task.is_regression else ".1%")
        heading = f"{models[column]}\n" if row == 0 else ""
        axes.set_title(f"{heading}{format_error_name(run)} {error}", size=9.5)
        axes.set_ylabel("" if column else f"{datasets[row]}\n{axes.get_ylabel()}")
        if row < len(datasets) - 1:
            axes.set_xlabel("")
    add_legend(figure)
    return figure
