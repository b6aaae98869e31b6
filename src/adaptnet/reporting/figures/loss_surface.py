"""The loss surface of a simple linear regression, with the optimizer's trajectory."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import MaxNLocator
from torch import nn

from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.axes import compute_limits
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure
from adaptnet.reporting.figures.style import FOREGROUND_COLOR, ORANGE, RED, Style
from adaptnet.reporting.formatting import format_label, format_number
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import forward_in_batches


def _fit_least_squares_line(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the optimal (intercept, slope) and its mean squared error."""
    slope = np.mean((x - x.mean()) * (y - y.mean())) / x.var()
    intercept = y.mean() - slope * x.mean()
    return np.array([intercept, slope]), float(np.mean((y - intercept - slope * x) ** 2))


def is_simple_linear_regression(context: ReportContext, input_slice: InputSlice) -> bool:
    """Return whether a model of one input is an intercept and a slope that its data determines."""
    if context.data is None or not context.is_single_linear_layer or not input_slice.is_affine:
        return False
    has_one_output = context.task.head == "linear" and len(context.series_names) == 1
    return has_one_output and bool(np.ptp(context.data.train.x @ input_slice.directions[0]) > 0)


def plot_loss_surface(
    context: ReportContext, input_slice: InputSlice, snapshots: dict[int, nn.Module]
) -> Plot:
    ((_, train),) = context.get_nonempty_splits("train")
    name, y_scale, y_center = context.first_output_scaling
    # Rows with a missing input are fitted by the flag's weight, so they do not affect the line.
    is_present = train.x[:, -1] == 0 if input_slice.columns[0].flagged else slice(None)
    x = train.x[is_present] @ input_slice.directions[0]
    optimum, min_mse = _fit_least_squares_line(x, train.y[is_present, 0].astype(float))

    def to_data_units(lines: np.ndarray) -> np.ndarray:
        slope = lines[..., 1] * y_scale / input_slice.scale[0]
        intercept = lines[..., 0] * y_scale + y_center - slope * input_slice.center[0]
        return np.stack([intercept, slope], -1)

    # A network's outputs at 0 and 1 give its (intercept, slope).
    inputs = input_slice.to_encoded_inputs(np.array([[0.0], [1.0]]))
    outputs = (forward_in_batches(n, inputs)[:, 0] for n in [*snapshots.values(), context.network])
    trajectory = np.array([(at_zero, at_one - at_zero) for at_zero, at_one in outputs], float)
    # The MSE is min_mse + |(line - optimum) @ transform|², so a polar grid gives exact elliptical
    # contours, however ill-conditioned the problem is.
    transform = np.array([[1.0, 0.0], [x.mean(), x.std()]])
    distances = np.linalg.norm((trajectory - optimum) @ transform, axis=1)
    base_radius = max(distances[0], distances[-1], 0.5 * train.y.std(), 1e-9)
    is_shown = distances < 20 * base_radius  # Truncate a diverging trajectory.
    trajectory, max_radius = trajectory[is_shown], 1.2 * max(distances[is_shown].max(), base_radius)
    radius, angle = np.meshgrid(np.linspace(0, max_radius, 80), np.linspace(0, 2 * np.pi, 121))
    circles = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
    grid = optimum + circles @ np.linalg.inv(transform)
    rmse = y_scale * np.sqrt(min_mse + radius**2)

    figure, ((left, right),) = create_figure(1, 2, 4.3)
    surface = _draw_loss_contours(left, rmse, *map(to_data_units, (grid, trajectory, optimum)))
    _draw_loss_contours(right, rmse, grid, trajectory, optimum)
    left.set(ylabel=f"slope of {format_label(input_slice.axis_names[0], 30)}", title="In own units")
    right.set(ylabel="slope", title="As the optimizer sees it, after scaling")
    label = f"training RMSE of {format_label(name, 24)}"
    figure.colorbar(surface, ax=right, label=label, format="{x:.4g}")
    add_legend(figure)
    intercept, slope = map(format_number, to_data_units(optimum))
    caption = (
        "Each point is one straight line through the data. Least squares has its exact minimum "
        f"at intercept {intercept} and slope {slope}. A loss other than squared error, weight "
        "decay or early stopping leaves the saved model a little way from it."
    )
    return Plot("loss_surface", "The loss surface", caption, figure)


def _draw_loss_contours(
    axes: Axes, rmse: np.ndarray, grid: np.ndarray, trajectory: np.ndarray, optimum: np.ndarray
) -> ScalarMappable:
    intercepts, slopes = np.moveaxis(grid, 2, 0)
    levels = np.linspace(rmse.min(), rmse.max(), 13)
    surface = axes.contourf(intercepts, slopes, rmse, levels, cmap="Blues_r", alpha=0.75)
    if len(trajectory) > 1:
        style: Style = {"c": ORANGE, "mec": FOREGROUND_COLOR, "lw": 1.4}
        label = "path of gradient descent"
        axes.plot(*trajectory[0], "s", ms=7, label="start", **style)
        axes.plot(*trajectory[:-1].T, "o-", ms=3.5, mew=0.4, zorder=1.9, label=label, **style)
    axes.plot(*trajectory[-1], "o", mfc="none", mec=RED, mew=2, ms=15, label="saved model")
    axes.plot(*optimum, "*", c="white", mec=FOREGROUND_COLOR, mew=0.6, ms=12, label="exact minimum")
    axes.set(xlim=compute_limits(intercepts, 0.02), ylim=compute_limits(slopes, 0.02))
    axes.set_xlabel("intercept")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return surface
