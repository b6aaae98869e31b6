"""Figures of a model on a plane: its output, its linear regions and its first layer's hinges."""

import math

import numpy as np
from matplotlib.collections import LineCollection
from torch import nn

from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.axes import format_axis_value
from adaptnet.reporting.figures.plot import FIGURE_WIDTH, Plot, add_legend, create_figure
from adaptnet.reporting.figures.style import DIVERGING_COLORMAP, FOREGROUND_COLOR, GRAY
from adaptnet.reporting.figures.surface_renderer import SurfaceRenderer
from adaptnet.reporting.formatting import format_label, format_truncation_note
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import get_linear_layers
from adaptnet.reporting.regions.result import Regions

_MAX_TILES = 128
_TILE_SIZE, _TILE_STRIDE = 36, 40  # in pixels
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])  # a closed path


def plot_output_surface(
    context: ReportContext, input_slice: InputSlice, regions: Regions | None, slice_note: str = ""
) -> Plot:
    """Plot the output and its regions. `slice_note` describes a slice that omits some inputs."""
    renderer, names = SurfaceRenderer(context, input_slice), context.series_names
    has_regions = regions is not None and regions.count > 1
    column_count, width = (2, FIGURE_WIDTH) if has_regions else (1, 6.4)
    figure, (row,) = create_figure(1, column_count, 4.8, width, sharex=True, sharey=True)
    for axes in row:
        renderer.draw_output(axes)
    renderer.draw_contours(row[0])
    renderer.draw_class_labels(row[0])
    renderer.draw_training_points(row[0])
    title = "Output surface" if context.task.is_regression else "Decision boundary"
    row[0].set_title(title)
    caption = slice_note
    if slice_note and context.data is not None:
        caption += " Rows lie off this plane, and are drawn where they project onto it."
    if context.task.is_regression:
        figure.colorbar(renderer.color_scale, ax=row, label=format_label(names[0]))
        caption += " Each row is coloured by its actual value."
    else:
        caption += " The paler the colour, the less sure the model is."
    if not context.task.has_classes and len(names) > 1:
        caption += f" This is the first of {len(names)} outputs, {names[0]}."
    if regions and has_regions:
        renderer.draw_region_edges(row[1], regions)
        row[1].set(title=f"{regions.count:,} linear regions", ylabel="")
        title += " and linear regions"
        caption += " Inside each polygon the same units are active, and the raw output is a plane."
    add_legend(figure)
    if slice_note:
        return Plot("slice", f"{title} on a slice", caption, figure)
    return Plot("surface", title, caption.strip(), figure)


def compute_first_layer_planes(network: nn.Module, input_slice: InputSlice) -> np.ndarray:
    """Return (units, 3): each unit as a·u + b·v + c, with the box scaled to the unit square."""
    layer = get_linear_layers(network)[0]
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    slopes = weight @ (np.diff(input_slice.box) * input_slice.directions).T
    return np.c_[slopes, weight @ input_slice.to_encoded_inputs(input_slice.box[:, 0]) + bias]


def compute_hinge_segment(plane: np.ndarray) -> np.ndarray:
    """Return where a plane's zero line crosses the unit square's boundary: two points or none."""
    values = _UNIT_SQUARE @ plane[:2] + plane[2]
    edges = np.flatnonzero(np.diff(values > 0))
    fraction = values[edges] / (values[edges] - values[edges + 1])
    return _UNIT_SQUARE[edges] + fraction[:, None] * np.diff(_UNIT_SQUARE, axis=0)[edges]


def plot_first_layer_planes(context: ReportContext, input_slice: InputSlice) -> Plot:
    """Plot all units as tiles of one image, since a hundred axes take many seconds to draw."""
    planes = compute_first_layer_planes(context.network, input_slice)[:_MAX_TILES]
    column_count = max(min(len(planes), 4), math.ceil(math.sqrt(2 * len(planes))))
    row_count = math.ceil(len(planes) / column_count)
    width, height = column_count * _TILE_STRIDE, row_count * _TILE_STRIDE
    figure, ((axes,),) = create_figure(1, 1, min(8 / column_count, 2.6) * row_count + 0.6)
    u, v = np.meshgrid(*[(np.arange(_TILE_SIZE) + 0.5) / _TILE_SIZE] * 2)
    pixels = np.full((height, width), np.nan)
    hinges, borders, font_size = [], [], 9 if column_count < 9 else 7
    for unit, plane in enumerate(planes):
        row, column = divmod(unit, column_count)
        x, y = corner = np.array([column, row_count - 1 - row]) * _TILE_STRIDE
        pixels[y : y + _TILE_SIZE, x : x + _TILE_SIZE] = plane[0] * u + plane[1] * v + plane[2]
        hinges.append(corner + _TILE_SIZE * compute_hinge_segment(plane))
        borders.append(corner + _TILE_SIZE * _UNIT_SQUARE)
        axes.text(x + 2, y + _TILE_SIZE - 2, unit + 1, va="top", size=font_size, in_layout=False)
    limit = float(np.nanquantile(np.abs(pixels), 0.99)) or 1.0
    image = axes.imshow(pixels, DIVERGING_COLORMAP, origin="lower", extent=(0, width, 0, height))
    image.set(clim=(-limit, limit), interpolation="nearest", alpha=0.7)
    axes.add_collection(LineCollection(borders, colors=GRAY, lw=0.6))
    hinges = [hinge for hinge in hinges if len(hinge)]
    axes.add_collection(LineCollection(hinges, colors=FOREGROUND_COLOR, lw=1.4))
    for index, axis in enumerate((axes.xaxis, axes.yaxis)):
        name = format_label(input_slice.axis_names[index], 26)
        limits = input_slice.axis_limits[index]
        low, high = (format_axis_value(input_slice, index, value) for value in limits)
        axis.set(ticks=[], label_text=f"{name}\n{low} to {high} in each tile")
    axes.set(xlim=(-1, width - 3), ylim=(-1, height - 3))
    axes.spines[:].set_visible(False)
    figure.colorbar(image, ax=axes, label="pre-activation", shrink=0.8)
    caption = (
        "Each first-layer unit is a tilted plane over the inputs, and its hinge is the line where "
        "that plane is zero. A ReLU is active on the orange side and flat on the blue side."
    )
    caption += format_truncation_note(len(planes), context.layer_sizes[1], "unit")
    return Plot("planes", "The first layer's planes and hinge lines", caption, figure)
