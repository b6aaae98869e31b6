"""An animation of the model across its training snapshots.

Matplotlib draws the axes and the rows once, on a transparent background. Each frame is a small SVG
fragment that the page shows over or under it, so a thousand frames cost little time and space.
"""

import base64
import io
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import imsave
from torch import nn

from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.axes import compute_limits, configure_slice_axes
from adaptnet.reporting.figures.one_input import draw_data_points, sample_slice
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure
from adaptnet.reporting.figures.style import FOREGROUND_COLOR, GRAY
from adaptnet.reporting.figures.surface_renderer import SurfaceRenderer
from adaptnet.reporting.figures.training import CurveAxis, draw_metric, has_curve
from adaptnet.reporting.figures.two_inputs import compute_first_layer_planes, compute_hinge_segment
from adaptnet.reporting.formatting import format_label
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import forward_in_batches

_MAX_HINGE_LINES = 32
_MAX_TOTAL_PIXELS = 1e6  # over all frames, which bounds the size of a long animation
_MIN_RESOLUTION, _MAX_RESOLUTION = 64, 160  # pixels per side


@dataclass(frozen=True)
class TrainingAnimation:
    background_svg: bytes
    frame_bounds: list[float]  # left, top, width and height, in percent of the background
    loss_plot_bounds: list[float]
    has_foreground_frames: bool
    epochs: list[int]
    cursor_offsets: list[float]  # each epoch's x position in the loss plot, in percent
    frames: list[str]  # SVG elements in a 1000 × 1000 square, with no user-supplied text


def build_training_animation(
    context: ReportContext, input_slice: InputSlice, snapshots: dict[int, nn.Module]
) -> TrainingAnimation:
    epochs, is_curve = list(map(int, snapshots)), len(input_slice.axis_names) == 1
    figure, ((model_axes, loss_axes),) = create_figure(1, 2, 4.4, width_ratios=[1.3, 1])
    render_frames = _render_curve_frames if is_curve else _render_surface_frames
    frames = render_frames(model_axes, context, input_slice, snapshots.values())
    if has_curve(history := context.model.history(), "loss/train"):
        draw_metric(loss_axes, history, "loss", CurveAxis(), label_suffix=" loss")
    loss_axes.set(xlim=compute_limits(np.array(epochs), 0.03), xlabel="epoch")
    add_legend(figure)
    figure.patch.set_visible(False)
    model_axes.patch.set_visible(False)
    _, svg = Plot("animation", "", "", figure).render()
    offsets = np.interp(epochs, loss_axes.get_xlim(), [0, 100]).round(2).tolist()
    frame_bounds, loss_bounds = map(_get_bounds_in_percent, (model_axes, loss_axes))
    return TrainingAnimation(svg, frame_bounds, loss_bounds, is_curve, epochs, offsets, frames)


def _get_bounds_in_percent(axes: Axes) -> list[float]:
    box = axes.get_position()
    return [round(100 * float(value), 3) for value in (box.x0, 1 - box.y1, box.width, box.height)]


def _render_curve_frames(
    axes: Axes, context: ReportContext, input_slice: InputSlice, networks: Collection[nn.Module]
) -> list[str]:
    draw_data_points(axes, context, input_slice)
    x, inputs = sample_slice(input_slice, input_slice.get_padded_box(0.03))
    low, high = compute_limits(np.r_[axes.dataLim.intervaly, context.predict(inputs)[:, 0]], 0.12)
    axes.set(xlim=(x[0], x[-1]), ylim=(low, high), ylabel=format_label(context.series_names[0]))
    configure_slice_axes(axes, input_slice)
    frames = []
    for network in networks:
        curve = context.decode_outputs(forward_in_batches(network, inputs))[:, 0]
        points = np.c_[np.linspace(0, 1, len(x)), (curve - low) / (high - low)]
        frames.append(_format_polyline(points, FOREGROUND_COLOR, 2.5))
    return frames


def _render_surface_frames(
    axes: Axes, context: ReportContext, input_slice: InputSlice, networks: Collection[nn.Module]
) -> list[str]:
    renderer = SurfaceRenderer(context, input_slice)
    renderer.draw_training_points(axes)
    renderer.configure_axes(axes)
    resolution = int(max(_MIN_RESOLUTION, math.sqrt(_MAX_TOTAL_PIXELS / len(networks))))
    inputs = renderer.build_input_grid(min(renderer.resolution, _MAX_RESOLUTION, resolution))
    has_hinges = context.has_affine_first_layer and context.layer_sizes[1] <= _MAX_HINGE_LINES
    frames = []
    for network in networks:
        png, predictions = io.BytesIO(), context.decode_outputs(forward_in_batches(network, inputs))
        imsave(png, renderer.to_rgb_image(predictions), format="png", origin="lower")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        frame = f'<image width="1000" height="1000" preserveAspectRatio="none" href="{url}"/>'
        if has_hinges:
            for plane in np.nan_to_num(compute_first_layer_planes(network, input_slice)):
                frame += _format_polyline(compute_hinge_segment(plane), GRAY, 1)
        frames.append(frame)
    return frames


def _format_polyline(points: np.ndarray, color: str, width: float) -> str:
    """Return an SVG element for `points`, which are in the unit square with y pointing up."""
    points = np.nan_to_num(points).clip(-50, 50)
    text = " ".join(f"{1000 * u:.1f},{1000 * (1 - v):.1f}" for u, v in points.tolist())
    return f'<polyline points="{text}" stroke="{color}" stroke-width="{width}"/>'
