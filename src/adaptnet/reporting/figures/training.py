"""Plots of the loss, the metrics and the weight norms against the epoch or the step."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes

from adaptnet.inference.model import Model
from adaptnet.reporting.figures import style
from adaptnet.reporting.figures.axes import select_y_scale, set_integer_ticks, set_log_scale
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure, create_panels
from adaptnet.reporting.figures.style import BLUE, FOREGROUND_COLOR, GREEN, ORANGE
from adaptnet.reporting.formatting import SPLIT_NAMES, format_label

History = dict[str, np.ndarray]
# A diverging loss becomes NaN or nears the largest float, where axis limits overflow.
MAX_PLOTTABLE_VALUE = 1e30
_METRIC_LABELS = {"rmse": "RMSE", "accuracy": "accuracy"}
_SPLIT_STYLES = {"train": ("-", BLUE), "val": ("--", ORANGE), "test": ("-.", GREEN)}
_MAX_LEGEND_LAYERS = 6


class CurveAxis(NamedTuple):
    key: str = "epoch"  # of a history
    is_logarithmic: bool = False

    @classmethod
    def from_model(cls, model: Model) -> Self:
        return cls(model.curve_axis, model.config.trainer.eval_spacing == "log")

    def configure_axes(self, axes: Axes) -> None:
        axes.set_xlabel(self.key)
        if self.is_logarithmic:
            set_log_scale(axes, "x")
        else:
            set_integer_ticks(axes.xaxis)


def get_curve(history: History, tag: str, x_key: str = "epoch") -> tuple[np.ndarray, np.ndarray]:
    """Return the x coordinates and the values of the plottable points of `tag`."""
    mask = np.abs(history[tag]) < MAX_PLOTTABLE_VALUE
    return history[x_key][mask], history[tag][mask]


def has_curve(history: History, tag: str) -> bool:
    return tag in history and len(get_curve(history, tag)[0]) > 1


def _get_splits(history: History, metric: str) -> list[str]:
    return [split for split in SPLIT_NAMES if has_curve(history, f"{metric}/{split}")]


def draw_metric(
    axes: Axes, history: History, metric: str, x_axis: CurveAxis, label_suffix: str = ""
) -> None:
    """Draw a curve for each split on which `metric` was recorded."""
    for split in _get_splits(history, metric):
        line_style, color = _SPLIT_STYLES[split]
        label = SPLIT_NAMES[split] + label_suffix
        curve = get_curve(history, f"{metric}/{split}", x_axis.key)
        axes.plot(*curve, line_style, c=color, label=label)
    if metric in ("loss", "rmse"):
        select_y_scale(axes)
    axes.set_ylabel(metric)
    x_axis.configure_axes(axes)


def plot_loss_curves(
    history: History, best_epoch: int | None, custom_metrics: Sequence[str], x_axis: CurveAxis
) -> Plot:
    labels = _METRIC_LABELS | {name: format_label(name, 24) for name in custom_metrics}
    metrics = ["loss", *(metric for metric in labels if _get_splits(history, metric))]
    figure, panels = create_panels(len(metrics), 3.0, sharex=True)
    for axes, metric in zip(panels, metrics, strict=True):
        draw_metric(axes, history, metric, x_axis)
        if metric != "loss":
            split, *other_splits = _get_splits(history, metric)
            prefix = "" if other_splits else f"{SPLIT_NAMES[split]} "
            axes.set_ylabel(prefix + labels[metric])
        if best_epoch is not None:
            label = f"best epoch, {best_epoch:,}"
            position = np.interp(best_epoch, history["epoch"], history[x_axis.key])
            axes.axvline(float(position), c=FOREGROUND_COLOR, lw=1, ls=":", label=label)
        axes.tick_params(labelbottom=True)  # Shared axes would label only the last row.
    add_legend(figure)
    caption = (
        "The rest of this report shows the weights of the best epoch. A validation loss that "
        "rises while the training loss falls means that the network is fitting noise."
    )
    return Plot("loss", "Training", caption, figure)


def plot_weight_norms(history: History, x_axis: CurveAxis) -> Plot:
    tags = [tag for tag in history if tag.startswith("weight_norm/") and has_curve(history, tag)]
    figure, ((axes,),) = create_figure(1, 1, 3.2)
    total = get_curve(history, "weight_norm", x_axis.key)
    axes.plot(*total, c=FOREGROUND_COLOR, lw=2, label="all parameters")
    for tag, color in zip(tags, style.get_sequential_colors(len(tags)), strict=True):
        (line,) = axes.plot(*get_curve(history, tag, x_axis.key), c=color, lw=1.2)
        if len(tags) <= _MAX_LEGEND_LAYERS or tag in (tags[0], tags[-1]):
            line.set_label(tag.replace("weight_norm/layer", "layer "))
    axes.set_ylabel("Euclidean norm")
    x_axis.configure_axes(axes)
    select_y_scale(axes)
    add_legend(figure)
    caption = "A layer's line is the norm of its weight matrix. Later layers are lighter."
    return Plot("weight_norm", "The size of the weights", caption, figure)
