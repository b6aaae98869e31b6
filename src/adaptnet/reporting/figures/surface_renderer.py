"""Draws a model's output on a plane, with the training rows and the region edges."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array

from adaptnet.reporting.context import ReportContext, sample_rows
from adaptnet.reporting.figures import style
from adaptnet.reporting.figures.axes import compute_limits, configure_slice_axes
from adaptnet.reporting.figures.style import COLORS, DIVERGING_COLORMAP, FOREGROUND_COLOR, Style
from adaptnet.reporting.formatting import format_label
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import count_parameters
from adaptnet.reporting.regions.result import Regions

_MAX_LEGEND_CLASSES, _MAX_DRAWN_CLASSES = 16, 100
_COMPUTE_BUDGET = 1e10  # pixels times parameters
_MAX_GRID_ELEMENTS = 1e7  # pixels times encoded inputs
_MIN_RESOLUTION, _MAX_RESOLUTION = 48, 240  # pixels per side
_CLASS_COLOR_OPACITY = 0.38  # low enough that the rows contrast with their class's area
_MIN_LABELED_AREA_FRACTION = 0.015


class SurfaceRenderer:
    """Draws the output across a slice's box and the training rows with one color scale."""

    def __init__(self, context: ReportContext, input_slice: InputSlice) -> None:
        self.context, self.input_slice = context, input_slice
        self.extent = tuple(input_slice.axis_limits.ravel())
        pixel_budget = _COMPUTE_BUDGET / count_parameters(context.torch_module)
        pixel_budget = min(pixel_budget, _MAX_GRID_ELEMENTS / len(input_slice.origin))
        self.resolution = int(np.clip(math.sqrt(pixel_budget), _MIN_RESOLUTION, _MAX_RESOLUTION))
        self.predictions = context.predict(self.build_input_grid(self.resolution))
        self.is_multiclass = context.task.has_classes and self.predictions.shape[1] > 1
        self.color_scale = ScalarMappable(Normalize(0, 1), DIVERGING_COLORMAP)
        if context.task.is_regression:
            values = self.predictions[:, 0]
            if context.data is not None:
                targets = context.decode_targets(context.data.train.y)[:, 0]
                values = np.r_[values, np.quantile(targets, [0.05, 0.95])]
            self.color_scale = ScalarMappable(Normalize(*compute_limits(values, 0.01)), "viridis")

    def build_input_grid(self, resolution: int) -> np.ndarray:
        """Return the encoded inputs at the centers of `resolution`² pixels, bottom row first."""
        centers = (np.arange(resolution) + 0.5) / resolution
        t = np.meshgrid(*(low + centers * (high - low) for low, high in self.input_slice.box))
        return self.input_slice.to_encoded_inputs(np.stack(t, -1).reshape(-1, 2))

    def to_rgb_image(self, predictions: np.ndarray) -> np.ndarray:
        """Convert the predictions on a square grid to a (resolution, resolution, 3) image."""
        predictions, resolution = np.nan_to_num(predictions), math.isqrt(len(predictions))
        if self.is_multiclass:
            colors = to_rgba_array(COLORS)[predictions.argmax(1) % len(COLORS)]
            colors = 1 - (1 - colors) * _CLASS_COLOR_OPACITY * predictions.max(1, keepdims=True)
        else:
            colors = self.color_scale.to_rgba(predictions[:, 0])
            if not self.context.task.is_regression:
                colors = 1 - (1 - colors) * _CLASS_COLOR_OPACITY
        return colors[:, :3].reshape(resolution, resolution, 3).clip(0, 1)

    def draw_output(self, axes: Axes) -> None:
        image = axes.imshow(self.to_rgb_image(self.predictions), origin="lower", aspect="auto")
        image.set(extent=self.extent, interpolation="bilinear")
        self.configure_axes(axes)

    def draw_contours(self, axes: Axes) -> None:
        """Draw the decision boundary, or a regression's contour lines."""
        values = self.predictions.reshape(self.resolution, self.resolution, -1)
        grid: Style = {"extent": self.extent, "origin": "lower"}
        if self.context.task.is_regression:
            axes.contour(values[..., 0], 8, colors="white", linewidths=0.5, linestyles="-", **grid)
            return
        margins = [values[..., 0] - 0.5]
        if self.is_multiclass:
            classes, top = values.argmax(2), np.partition(values, -2, axis=2)
            margins = [
                values[..., index] - np.where(classes == index, top[..., -2], top[..., -1])
                for index in np.unique(classes)
            ]
        for margin in margins:
            if margin.min() < 0 < margin.max():
                axes.contour(margin, [0], colors=FOREGROUND_COLOR, linewidths=1.3, **grid)

    def draw_class_labels(self, axes: Axes) -> None:
        """Label each class's area, if there are more classes than colors."""
        if not self.is_multiclass or self.predictions.shape[1] <= len(COLORS):
            return
        classes = self.predictions.argmax(1)
        points = self.input_slice.project_rows(self.build_input_grid(self.resolution))
        is_large = np.bincount(classes) > _MIN_LABELED_AREA_FRACTION * len(classes)
        box = {"fc": "white", "ec": "none", "alpha": 0.85, "pad": 1.2}
        for index in np.flatnonzero(is_large):
            area = points[classes == index]
            offsets = (area - np.median(area, 0)) / np.ptp(points, axis=0)
            x, y = area[np.square(offsets).sum(1).argmin()]
            text = axes.text(x, y, format_label(self.context.class_names[index], 12), bbox=box)
            text.set(ha="center", va="center", size=8, zorder=4, in_layout=False)

    def draw_training_points(self, axes: Axes, marker_size: float = 14) -> None:
        context = self.context
        if context.data is None:
            return
        x, y = sample_rows(context.data.train, style.MAX_POINTS // 2)
        points, targets = self.input_slice.project_rows(x), context.decode_targets(y)[:, 0]
        options: Style = {"s": marker_size * (0.8 if len(x) > 500 else 1), "lw": 0.3, "zorder": 3}
        if context.task.is_regression:
            colors = self.color_scale.to_rgba(targets)
            axes.scatter(*points.T, color=colors, ec="white", label="training rows", **options)
            return
        names, classes = context.class_names, y.ravel()
        if not context.task.has_classes:
            names, classes = ["off", "on"], targets
        target_name = format_label(context.model.encoder.target_names[0], 14)
        for index, name in enumerate(names[:_MAX_DRAWN_CLASSES]):
            options |= {"color": style.get_color(index), "marker": style.get_marker(index)}
            scatter = axes.scatter(*points[classes == index].T, ec=FOREGROUND_COLOR, **options)
            if len(names) <= _MAX_LEGEND_CLASSES:
                label = format_label(f"{target_name} = {name}" if len(names) <= 4 else name, 30)
                # Matplotlib omits a label with a leading underscore from the legend.
                scatter.set_label(f" {label}" if label.startswith("_") else label)

    def draw_region_edges(self, axes: Axes, regions: Regions, width_scale: float = 1.0) -> None:
        gap = np.full((1, 2), np.nan)
        path = np.concatenate([part for p in regions.polygons for part in (p, p[:1], gap)])
        x, y = self.input_slice.to_data_units(path).T
        width = width_scale * float(np.clip(5 * regions.count**-0.33, 0.1, 0.9))
        color = "white" if self.context.task.is_regression else "#52606d"
        axes.plot(x, y, c=color, lw=width, rasterized=regions.count > 1000)

    def configure_axes(self, axes: Axes) -> None:
        axes.set(xlim=self.extent[:2], ylim=self.extent[2:])
        configure_slice_axes(axes, self.input_slice)
        axes.spines[:].set_visible(True)
