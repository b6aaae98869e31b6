"""Creates figures and legends, and renders figures to PNG and SVG."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

FIGURE_WIDTH = 9.6  # inches
SIGNATURE = "Drawn by adaptnet inspect"  # in each figure file's metadata


@dataclass(frozen=True)
class Plot:
    name: str  # the stem of its file names
    title: str
    caption: str
    figure: Figure

    def render(self) -> tuple[bytes, bytes]:
        """Return PNG and SVG. Call it inside `use_report_style()`: drawing creates tick labels."""
        canvas, png, svg = FigureCanvasAgg(self.figure), io.BytesIO(), io.BytesIO()
        canvas.print_png(png, metadata={"Software": SIGNATURE}, pil_kwargs={"compress_level": 3})
        self.figure.set_layout_engine(None)  # Layout dominates the time, so the SVG reuses it.
        metadata = {"Date": None, "Creator": SIGNATURE, "Type": None}
        self.figure.savefig(svg, format="svg", metadata=metadata)
        return png.getvalue(), svg.getvalue()


def create_figure(
    row_count: int, column_count: int, height: float, width: float = FIGURE_WIDTH, **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its axes as a (rows, columns) array. `options` go to `subplots`."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def create_panels(
    count: int, row_height: float, max_column_count: int = 3, **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and a flat array of `count` axes, wrapped into rows."""
    row_count = math.ceil(count / max_column_count)
    height = row_height * row_count + 0.4
    figure, grid = create_figure(row_count, math.ceil(count / row_count), height, **options)
    for unused in grid.flat[count:]:
        unused.remove()
    return figure, grid.flat[:count]


def merge_last_row(figure: Figure, grid: np.ndarray) -> Axes:
    """Replace the last row of `grid` with one full-width axes, and return it."""
    for axes in grid[-1]:
        axes.remove()
    return figure.add_subplot(grid[0, 0].get_gridspec()[-1, :])


def add_legend(
    figure: Figure | SubFigure, proxies: Sequence[Artist] = (), max_columns: int = 8
) -> None:
    """Add a legend of the labeled artists and `proxies` below the axes, where it hides no data."""
    handles: list[Artist] = []
    for axes in figure.axes:
        seen = {handle.get_label() for handle in handles}
        handles += [h for h in axes.get_legend_handles_labels()[0] if h.get_label() not in seen]
    handles += proxies
    if not handles:
        return
    labels = [str(handle.get_label()) for handle in handles]
    max_width = figure.bbox.width / figure.dpi - 0.3

    def estimate_width(column_count: int) -> float:
        columns = np.array_split([len(label) for label in labels], column_count)
        return sum(0.08 * lengths.max() + 0.63 for lengths in columns)

    candidates = range(min(max_columns, len(labels)), 1, -1)
    column_count = next((count for count in candidates if estimate_width(count) < max_width), 1)
    options: dict[str, Any] = {"ncols": column_count, "columnspacing": 1.5, "handlelength": 2.6}
    legend = figure.legend(handles, labels, loc="outside lower center", **options)
    # Data points are small and translucent, but their legend handles must be legible.
    for handle in legend.legend_handles:
        if isinstance(handle, Line2D):
            handle.set(alpha=1, markersize=np.clip(handle.get_markersize(), 6, 10))
        elif isinstance(handle, PathCollection):
            handle.set_sizes([36])
