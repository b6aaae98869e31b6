"""Figures of a model with one input: its fit, and the units or basis terms that sum to it."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from adaptnet.reporting.context import ReportContext, sample_rows
from adaptnet.reporting.figures import style
from adaptnet.reporting.figures.axes import compute_limits, configure_slice_axes, set_integer_ticks
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure, merge_last_row
from adaptnet.reporting.figures.style import BLUE, FOREGROUND_COLOR, GRAY, GREEN, ORANGE, SKY_BLUE
from adaptnet.reporting.formatting import format_label, format_number, format_truncation_note
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import OutputDecomposition, decompose_first_output
from adaptnet.reporting.regions.result import Regions

_EXTRAPOLATION_FRACTION = 0.3  # of the training range, added on each side of a fit
_MAX_SERIES, _MAX_UNIT_COLUMNS, _MAX_CURVES, _MAX_JOINT_LINES = 4, 5, 256, 24
_MAX_PATTERN_REGIONS = 5000
# No purple: with red-green color blindness it looks like the gray of the other units.
_UNIT_COLORS = (BLUE, ORANGE, GREEN, FOREGROUND_COLOR, SKY_BLUE)
_SPLIT_MARKERS = {"training": (BLUE, "o"), "validation": (GREEN, "s"), "test": (ORANGE, "^")}


def compute_extrapolation_box(context: ReportContext, input_slice: InputSlice) -> np.ndarray:
    """Extend the training range on both sides, far enough to contain most held-out rows."""
    box = input_slice.get_padded_box(_EXTRAPOLATION_FRACTION)
    for _, split in context.get_nonempty_splits("val", "test"):
        t = np.clip(split.x @ input_slice.directions[0], *input_slice.get_padded_box(3)[0])
        box = np.array([[min(box[0, 0], t.min()), max(box[0, 1], t.max())]])
    return box


def sample_slice(
    input_slice: InputSlice, box: np.ndarray, regions: Regions | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return points across `box`, in data units and encoded. Joints are included, to be sharp."""
    t = np.linspace(box[0, 0], box[0, 1], 400 if input_slice.is_affine else 2000)
    joints = regions.joints if regions and regions.count <= style.MAX_POINTS else np.empty(0)
    t = np.union1d(t, joints[(joints > t[0]) & (joints < t[-1])])
    return input_slice.to_data_units(t), input_slice.to_encoded_inputs(t[:, None])


def draw_data_points(
    axes: Axes,
    context: ReportContext,
    input_slice: InputSlice,
    series_index: int = 0,
    splits: tuple[str, ...] = (),
) -> None:
    is_dense = context.data is not None and len(context.data.train) > 400
    size, alpha = (3, 0.5) if is_dense else (4, 0.65)
    options: style.Style = {"ms": size, "alpha": alpha, "mew": 0, "rasterized": is_dense}
    for name, split in context.get_nonempty_splits(*splits):
        inputs, targets = sample_rows(split, style.MAX_POINTS)
        x, y = input_slice.project_rows(inputs), context.decode_targets(targets)[:, series_index]
        color, marker = _SPLIT_MARKERS[name]
        axes.plot(x[:, 0], y, marker, c=color, label=f"{name} rows", **options)


def draw_fit(
    axes: Axes,
    context: ReportContext,
    input_slice: InputSlice,
    box: np.ndarray,
    regions: Regions | None = None,
    series_index: int = 0,
    splits: tuple[str, ...] = (),
) -> None:
    """Draw the rows of `splits` and the model across `box`, shaded outside the training range."""
    draw_data_points(axes, context, input_slice, series_index, splits)
    x, inputs = sample_slice(input_slice, box, regions)
    curve = context.predict(inputs)[:, series_index]
    low, high = input_slice.axis_limits[0]
    # Bound the y range, since an extrapolated polynomial can exceed the data by many decades.
    bounds = compute_limits(np.r_[axes.dataLim.intervaly, curve[(x >= low) & (x <= high)]], 0.7)
    limits = compute_limits(np.r_[axes.dataLim.intervaly, np.clip(curve, *bounds)])
    axes.plot(x, curve, c=FOREGROUND_COLOR, lw=2 if input_slice.is_affine else 0.8, label="model")
    if regions and regions.count > 1:
        joints = input_slice.to_data_units(regions.joints)
        marker: style.Style = {"mfc": "white", "mec": FOREGROUND_COLOR, "ms": 3, "mew": 0.6}
        if regions.count <= _MAX_JOINT_LINES:
            marker |= {"ms": 6, "mew": 1.2}
            axes.vlines(joints, *limits, GRAY, lw=0.7, ls=":")
        axes.plot(joints, np.interp(joints, x, curve), "o", label="joints", **marker)
    if x[0] < low or x[-1] > high:
        for span in ((x[0], low), (high, x[-1])):
            shading = axes.axvspan(*span, color=style.LIGHT_GRAY, lw=0, zorder=0)
        shading.set_label("beyond the training range")
    axes.set(xlim=(x[0], x[-1]), ylim=limits)


def plot_fit(
    context: ReportContext, input_slice: InputSlice, box: np.ndarray, regions: Regions | None
) -> Plot:
    names = context.series_names[:_MAX_SERIES]
    heights = [3.6 if len(names) == 1 else 2.2] * len(names)
    layers = regions.active if regions and regions.count < _MAX_PATTERN_REGIONS else []
    if layers:
        heights.append(min(0.5 + 0.15 * sum(layer.shape[1] for layer in layers), 2))
    height = sum(heights) + 0.8
    figure, grid = create_figure(len(heights), 1, height, sharex=True, height_ratios=heights)
    for index, name in enumerate(names):
        draw_fit(grid[index, 0], context, input_slice, box, regions, index)
        grid[index, 0].set_ylabel(format_label(name, 26))
    caption = "In the shaded parts no training row holds the curve, so it is the model's guess."
    if regions and layers:
        _draw_activation_pattern(grid[-1, 0], regions, input_slice)
        caption += (
            " At each joint a hidden unit switches on or off. Between joints the same units are "
            "active, so the network's output is a straight line."
        )
    caption += format_truncation_note(len(names), len(context.series_names), "output")
    configure_slice_axes(grid[-1, 0], input_slice, 8)
    add_legend(figure, [Patch(color=SKY_BLUE, label="unit is active")] if layers else [])
    return Plot("fit", "The fit, and how it extrapolates", caption, figure)


def _draw_activation_pattern(axes: Axes, regions: Regions, input_slice: InputSlice) -> None:
    active = np.hstack(regions.active).T  # (units, regions)
    x = input_slice.to_data_units(np.r_[regions.box[0, 0], regions.joints, regions.box[0, 1]])
    units = np.arange(0, len(active), math.ceil(len(active) / _MAX_CURVES))
    y = np.r_[units, len(active)] + 0.5
    colormap = ListedColormap(["white", SKY_BLUE])
    axes.pcolormesh(x, y, active[units], cmap=colormap, vmin=0, vmax=1, rasterized=True)
    if regions.count <= _MAX_JOINT_LINES:
        axes.vlines(x[1:-1], y[0], y[-1], GRAY, lw=0.7, ls=":")
        axes.hlines(y[1:-1], x[0], x[-1], "white", lw=1.5)
    if len(regions.active) <= 12:
        layer_ends = np.cumsum([layer.shape[1] for layer in regions.active])[:-1]
        axes.hlines(layer_ends + 0.5, x[0], x[-1], FOREGROUND_COLOR, lw=0.7)
    set_integer_ticks(axes.yaxis, 4)
    axes.set(ylim=(y[-1], y[0]), ylabel="unit" if len(regions.active) == 1 else "unit, by layer")


def decompose_along_slice(
    context: ReportContext, input_slice: InputSlice, regions: Regions | None = None
) -> tuple[np.ndarray, OutputDecomposition]:
    """Return points across the slice and the first output's decomposition, in data units."""
    x, inputs = sample_slice(input_slice, input_slice.box, regions)
    _, scale, center = context.first_output_scaling
    return x, decompose_first_output(context.network, inputs, scale, center)


def plot_unit_contributions(
    context: ReportContext, input_slice: InputSlice, regions: Regions | None
) -> Plot:
    """Plot a column for each of the largest units and, if there are more, an overlay of all."""
    x, parts = decompose_along_slice(context, input_slice, regions)
    noun, stages = "term", {"basis function": parts.activations}
    if parts.pre_activations is not None:
        noun = "unit"
        stages = {"pre-activation": parts.pre_activations, "activation": parts.activations}
    stages["weighted\ncontribution"] = parts.contributions
    order = np.argsort(-np.ptp(parts.contributions, axis=0), kind="stable")
    count = len(order)
    has_overlay = count > _MAX_UNIT_COLUMNS
    shown = np.sort(order[: _MAX_UNIT_COLUMNS - 1] if has_overlay else order)
    titles = [f"{noun} {unit + 1}" for unit in shown]
    if has_overlay:
        titles.append(f"all {count} {noun}s" if count <= _MAX_CURVES else f"largest {_MAX_CURVES}")
    ratios = [1] * len(stages) + [1.8]
    layout: style.Style = {"height_ratios": ratios, "sharex": True, "sharey": "row"}
    figure, grid = create_figure(len(ratios), len(titles), 1.6 * len(stages) + 3.3, **layout)
    for row, (stage, curves) in zip(grid, stages.items(), strict=False):
        row[0].set_ylabel(stage)
        if has_overlay:
            row[-1].plot(x, curves[:, order[:_MAX_CURVES]], c=GRAY, lw=0.5, rasterized=count > 64)
        for index, unit in enumerate(shown):
            for axes in (row[index], row[-1]) if has_overlay else (row[index],):
                axes.plot(x, curves[:, unit], c=_UNIT_COLORS[index])
        for axes in row:
            axes.axhline(0, c=GRAY, lw=0.6, zorder=0)
            configure_slice_axes(axes, input_slice, 3)
            axes.set_xlabel("")
            axes.tick_params(labelsize=8, labelbottom=curves is parts.contributions)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title)

    axes = merge_last_row(figure, grid)
    if context.task.head == "linear":
        draw_data_points(axes, context, input_slice)
    total = parts.bias + parts.contributions.sum(1)
    label = f"sum of the contributions and a bias of {format_number(parts.bias)}"
    axes.plot(x, total, c=FOREGROUND_COLOR, lw=2 if input_slice.is_affine else 0.8, label=label)
    configure_slice_axes(axes, input_slice, 8)
    axes.set(ylabel=format_label(context.first_output_scaling[0], 26), xlim=compute_limits(x, 0.02))
    add_legend(figure)
    depth = len(context.layer_sizes) - 2
    caption = {
        0: "The basis was fixed before training, and only the weights of its terms were learned.",
        1: "Each unit is a straight line, bent by the activation and then weighted. A network is a "
        "regression on these curves, which it learned.",
    }.get(depth, "The last hidden layer is the basis that the layers before it have learned.")
    if has_overlay:
        caption += f" The {len(shown)} {noun}s that move the output most have their own columns."
    title = f"The {'learned' if depth else 'fixed'} basis, {noun} by {noun}"
    return Plot("units", title, caption, figure)
