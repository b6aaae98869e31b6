"""The colors, markers and Matplotlib settings that all figures share."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.colors import LinearSegmentedColormap

# The Okabe-Ito palette, which is distinguishable under the common types of color blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
BLUE, ORANGE, GREEN, _, SKY_BLUE, RED, _, _ = COLORS
FOREGROUND_COLOR, GRAY, LIGHT_GRAY = "#1f2933", "#9aa5b1", "#eef1f4"
DIVERGING_COLORMAP = LinearSegmentedColormap.from_list("diverging", [BLUE, "#ffffff", ORANGE])
# Series also differ in marker or line style, so that color is never the only distinction.
_MARKERS = "o^sDvPX*"
_LINE_STYLES = ("-", "--", "-.", ":", (0, (9, 2)), (0, (4, 1, 1, 1, 1, 1)))
MAX_POINTS = 2000  # per scatter plot; more are sampled or rasterized
Style = dict[str, Any]  # keyword arguments of a Matplotlib call

_FALLBACK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")
_TEXT_COLOR_PARAMS = ("text.color", "axes.labelcolor", "xtick.color", "ytick.color")
_RC_PARAMS = {
    "text.parse_math": False,  # a column may be named $x_$
    "svg.fonttype": "none",  # no glyph outlines, so that a browser can render any script
    "svg.hashsalt": "adaptnet",
    "agg.path.chunksize": 20_000,
    "figure.dpi": 130,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.06,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#616e7c",
    "axes.formatter.offset_threshold": 6,
    "axes.formatter.limits": (-5, 7),
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    **dict.fromkeys(_TEXT_COLOR_PARAMS, FOREGROUND_COLOR),
}


@contextlib.contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's Matplotlib settings, and restore the caller's on exit."""
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"]
    settings: Any = ["default", {**_RC_PARAMS, "font.family": fonts}]
    with matplotlib.style.context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing|.*does not support \w+ natively")
        yield


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> Any:
    return _LINE_STYLES[index % len(_LINE_STYLES)]


def get_marker(index: int) -> str:
    """Shift the markers by one on each cycle of the colors, which gives 64 distinct series."""
    return _MARKERS[(index + index // len(COLORS)) % len(_MARKERS)]


def get_sequential_colors(count: int) -> np.ndarray:
    """Return (count, 4) RGBA colors from dark to light, for ordered series."""
    return colormaps["viridis"](np.linspace(0, 0.88, count))
