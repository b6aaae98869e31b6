"""Residual plots for regression, and the confusion matrix and calibration for classification."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import sample_indices
from adaptnet.inference.scores import (
    SampleWeight,
    Scores,
    compute_class_scores,
    compute_confusion_matrix,
)
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.axes import compute_limits
from adaptnet.reporting.figures.plot import Plot, create_figure
from adaptnet.reporting.figures.style import BLUE, FOREGROUND_COLOR, GRAY, MAX_POINTS
from adaptnet.reporting.formatting import format_label, format_number, format_truncation_note
from adaptnet.storage.held_out_results import read_held_out_predictions

_MAX_TARGETS, _MAX_CLASS_TICKS, _MAX_ANNOTATED_CLASSES, _MAX_ROWS = 4, 30, 12, 100_000


def plot_prediction_quality(context: ReportContext) -> tuple[Plot, dict[str, Scores]]:
    """Return the figure, and each class's scores on the same rows."""
    name, split = context.get_nonempty_splits("test", "val", "train")[0]
    directory, epoch = context.model.folder, context.model.epoch
    # A tune stores out-of-fold predictions for the rows of its training split.
    if name == "training" and directory and (stored := read_held_out_predictions(directory, epoch)):
        rows, predicted = stored["rows"], context.decode_outputs(stored["outputs"])
        caption = f"On {len(rows):,} held-out rows, each predicted by networks that never saw it."
    else:
        rows = sample_indices(len(split), _MAX_ROWS)
        predicted, caption = context.predict(split.x[rows]), f"On {len(rows):,} {name} rows."
    targets, weight = context.decode_targets(split.y[rows]), select_weights(split.weight, rows)
    if context.task.is_regression:
        return _plot_residuals(context.series_names, targets, predicted, weight, caption), {}
    is_binary = context.task.has_classes and predicted.shape[1] == 1
    decoded = np.hstack([1 - predicted, predicted]) if is_binary else predicted
    chosen = context.model.create_decision_rule().predict_indices(decoded)
    plot = _plot_confusion_and_calibration(context, targets, predicted, chosen.ravel(), caption)
    if not context.task.has_classes:
        return plot, {}
    names = context.class_names
    matrix = compute_confusion_matrix(split.y[rows].ravel(), chosen.ravel(), len(names), weight)
    return plot, compute_class_scores(matrix, names)


def compute_calibration(probabilities: np.ndarray, outcomes: np.ndarray) -> list[np.ndarray]:
    """Return the mean probability, mean outcome and row count of each nonempty bin of width 0.1."""
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], probabilities)
    counts = np.bincount(bins)
    mask = counts > 0
    means = (np.bincount(bins, values)[mask] / counts[mask] for values in (probabilities, outcomes))
    return [*means, counts[mask]]


def _plot_residuals(
    names: list[str], targets: np.ndarray, predicted: np.ndarray, weight: SampleWeight, caption: str
) -> Plot:
    row_count = min(len(names), _MAX_TARGETS)
    figure, grid = create_figure(row_count, 2, 3.6 if row_count == 1 else 2.9 * row_count)
    is_dense = len(targets) > MAX_POINTS
    size, alpha = (2.5, 0.25) if is_dense else (4, 0.6)
    style = {"c": BLUE, "ms": size, "alpha": alpha, "mew": 0, "rasterized": is_dense}
    for index, (left, right) in enumerate(grid):
        actual, fitted = targets[:, index], predicted[:, index]
        name, limits = format_label(names[index], 26), compute_limits(np.r_[actual, fitted])
        rmse = np.sqrt(np.average((actual - fitted) ** 2, weights=weight))
        left.plot(actual, fitted, "o", **style)
        left.plot(limits, limits, c=FOREGROUND_COLOR, lw=1)
        left.set(xlabel=f"actual {name}", ylabel=f"predicted {name}", xlim=limits, ylim=limits)
        left.set_title(f"RMSE {format_number(rmse)}")
        right.plot(fitted, actual - fitted, "o", **style)
        right.axhline(0, c=FOREGROUND_COLOR, lw=1)
        right.set(xlabel=f"predicted {name}", ylabel="actual − predicted", title="Residuals")
        for axes in (left, right):
            axes.xaxis.set_major_locator(MaxNLocator(6))
    caption += " A pattern in the residuals is structure that the model has missed."
    caption += format_truncation_note(row_count, len(names), "target")
    return Plot("predictions", "Predicted against actual", caption, figure)


def _plot_confusion_and_calibration(
    context: ReportContext,
    targets: np.ndarray,
    predicted: np.ndarray,
    chosen: np.ndarray,
    caption: str,
) -> Plot:
    height = 5.8 if len(context.class_names) > _MAX_ANNOTATED_CLASSES else 4.2
    figure, ((left, right),) = create_figure(1, 2, height, width_ratios=[1.25, 1])
    is_multilabel = not context.task.has_classes
    names = ["off", "on"] if is_multilabel else context.class_names
    if is_multilabel or predicted.shape[1] == 1:
        caption += " All labels are counted together." if is_multilabel else ""
        probabilities, outcomes = predicted.ravel(), targets.ravel()
        actual = outcomes.astype(int)
        event = "that a label is on" if is_multilabel else f"of {format_label(names[1], 20)}"
    else:
        actual = targets.argmax(1)
        probabilities, outcomes = (
            predicted[np.arange(len(chosen)), chosen],
            (actual == chosen).astype(float),
        )
        event = "of the chosen class"
    _draw_confusion_matrix(left, compute_confusion_matrix(actual, chosen, len(names)), names)
    mean, frequency, counts = compute_calibration(probabilities, outcomes)
    right.plot([0, 1], [0, 1], c=GRAY, lw=1)
    right.plot(mean, frequency, c=BLUE, lw=1)
    right.scatter(mean, frequency, 8 + 200 * counts / counts.max(), c=BLUE, lw=0, clip_on=False)
    right.set(xlabel=f"probability {event}", ylabel="share that came true", title="Calibration")
    right.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect=1)
    caption += (
        " Each cell is shaded by its share of the actual class. Calibrated probabilities lie on "
        "the diagonal, and a dot's area shows how many rows it holds."
    )
    return Plot("confusion", "Confusion matrix and calibration", caption, figure)


def _draw_confusion_matrix(axes: Axes, counts: np.ndarray, class_names: list[str]) -> None:
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    ticks = range(0, len(class_names), math.ceil(len(class_names) / _MAX_CLASS_TICKS))
    labels = [format_label(class_names[tick], 18) for tick in ticks]
    is_annotated, max_length = len(class_names) <= _MAX_ANNOTATED_CLASSES, max(map(len, labels))
    rotation = 90 if max_length > 1 and len(labels) * (max_length + 1) > 40 else 0
    axes.set_xticks(ticks, labels, rotation=rotation, fontsize=9 if is_annotated else 7)
    axes.set_yticks(ticks, labels, fontsize=9 if is_annotated else 7)
    accuracy = np.trace(counts) / counts.sum()
    axes.set(xlabel="predicted", ylabel="actual", title=f"Accuracy {accuracy:.1%}")
    axes.spines[:].set_visible(True)
    if not is_annotated:
        label = "share of the actual class"
        axes.figure.colorbar(image, ax=axes, location="bottom", shrink=0.6, aspect=30, label=label)
        return
    size = 10 if len(class_names) <= 6 else 7
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.55 else FOREGROUND_COLOR
        text = f"{counts[row, column]:,}"
        axes.text(column, row, text, ha="center", va="center", c=color, size=size)
