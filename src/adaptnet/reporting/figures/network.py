"""The network diagram, the dead and saturated units, and the permutation importance."""

import itertools

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from adaptnet.custom_code import get_short_name
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures import style
from adaptnet.reporting.figures.axes import set_integer_ticks
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure
from adaptnet.reporting.figures.style import BLUE, FOREGROUND_COLOR, ORANGE
from adaptnet.reporting.formatting import format_count, format_label
from adaptnet.reporting.importance import PermutationImportance
from adaptnet.reporting.layer_analysis import count_parameters, get_linear_layers

_MAX_NODES, _MAX_LAYERS, _MAX_BARS = 12, 8, 20
_CENTERED = {"ha": "center", "va": "center"}
_NODE_STYLE = {"ms": 10, "mec": FOREGROUND_COLOR, "mew": 1, "zorder": 3}
_UNIT_STATE_STYLES = {  # the color and the hatch
    "working": (style.SKY_BLUE, ""),
    "saturated": (style.RED, "xx"),
    "always on": (ORANGE, "//"),
    "dead": (FOREGROUND_COLOR, ""),
}


def plot_network_diagram(context: ReportContext) -> Plot:
    config, sizes = context.model.config.model, context.layer_sizes
    weights = [layer.weight.detach().numpy() for layer in get_linear_layers(context.network)]
    input_names, noun = context.model.encoder.feature_names, "input"
    if not context.starts_with_linear:
        input_names, noun = (), "feature" if config.basis == "identity" else f"{config.basis} term"
    activation = format_label(get_short_name(config.activation), 16)
    separator = " " if len(sizes) <= 5 else "\n"
    hidden_titles = [f"{size:,}{separator}{activation}" for size in sizes[1:-1]]
    titles = [format_count(sizes[0], noun), *hidden_titles, format_count(sizes[-1], "output")]
    height = min(max(sizes), _MAX_NODES + 1)
    figure, ((axes,),) = create_figure(1, 1, 1.5 + 0.22 * height)
    layers = _elide_indices(len(sizes), _MAX_LAYERS)
    node_ys = {}  # by layer and unit
    for x, layer in enumerate(layers):
        if layer is None:
            axes.text(x, 0, f"{len(sizes) - len(layers) + 1}\nmore\nlayers", **_CENTERED)
            continue
        units = _elide_indices(sizes[layer], _MAX_NODES)
        top = (len(units) - 1) / 2
        node_ys[layer] = {unit: top - i for i, unit in enumerate(units) if unit is not None}
        ys = list(node_ys[layer].values())
        color = style.LIGHT_GRAY if 0 < layer < len(sizes) - 1 else "white"
        axes.plot([x] * len(ys), ys, "o", mfc=color, **_NODE_STYLE)
        if None in units:
            axes.text(x, 0, "⋮", **_CENTERED)
        axes.text(x, height / 2 + 0.1, titles[layer], ha="center", va="bottom")
    for x, (left, right) in enumerate(itertools.pairwise(layers)):
        if left is not None and right is not None:
            pairs = list(itertools.product(node_ys[left].items(), node_ys[right].items()))
            values = np.array([weights[left][target, source] for (source, _), (target, _) in pairs])
            magnitudes = np.abs(values) / (np.abs(values).max() or 1)
            edges = [[(x, y0), (x + 1, y1)] for (_, y0), (_, y1) in pairs]
            colors = np.where(values >= 0, BLUE, ORANGE).tolist()
            axes.add_collection(LineCollection(edges, colors=colors, lw=0.15 + 2 * magnitudes**2))
    sides = ((0, input_names, -10, "right"), (len(sizes) - 1, context.series_names, 10, "left"))
    for layer, names, offset, alignment in sides:
        options = {"textcoords": "offset points", "ha": alignment, "va": "center"}
        for unit, y in node_ys[layer].items() if names else ():
            label = format_label(names[unit], 30)
            axes.annotate(label, (layers.index(layer), y), (offset, 0), **options)
    axes.set(xlim=(-0.15, len(layers) - 0.85), ylim=(-height / 2, height / 2 + 1.4))
    axes.set_axis_off()
    signs = {"positive": BLUE, "negative": ORANGE}
    add_legend(figure, [Line2D([], [], c=signs[sign], label=f"{sign} weight") for sign in signs])
    caption = "Thicker lines are larger weights. Biases are counted but not drawn."
    if config.hidden_widths and config.norm:
        caption += " So are the norms, of which one comes before each activation."
    if config.residual_layer_indices:
        caption += " The residual connections, which skip one layer each, are not drawn."
    title = f"The network: {count_parameters(context.network):,} parameters"
    return Plot("network", title, caption, figure)


def _elide_indices(count: int, max_count: int) -> list[int | None]:
    """Return `range(count)`, or only its first and last indices with None between them."""
    if count <= max_count + 1:
        return list(range(count))
    return [*range(max_count // 2), None, *range(count - max_count // 2, count)]


def plot_unit_states(unit_counts: dict[str, list[int]], row_count: int) -> Plot:
    """Plot the result of `count_units_by_state` as a stacked bar for each layer."""
    layer_count = len(unit_counts["working"])
    figure, ((axes,),) = create_figure(1, 1, min(1.3 + 0.3 * layer_count, 7))
    y, left, labels = np.arange(1, layer_count + 1), np.zeros(layer_count), []
    for state, counts in unit_counts.items():
        color, hatch = _UNIT_STATE_STYLES[state]
        bars = axes.barh(y, counts, 0.7, left, color=color, hatch=hatch, ec="white", lw=0)
        bars.set_label(f"{state}: {sum(counts):,}")
        left += counts
        if state != "working":
            labels.append([f"{count} {state}" for count in counts])
    if layer_count <= _MAX_BARS:
        axes.bar_label(bars, list(map(", ".join, zip(*labels, strict=True))), padding=5)
        axes.set_yticks(y, [f"layer {number}" for number in y])
    else:
        axes.set_ylabel("layer")
    axes.set(xlabel="units", ylim=(layer_count + 0.6, 0.4), xlim=(0, left.max() * 1.25))
    set_integer_ticks(axes.xaxis, 10)
    add_legend(figure)
    caption = "A saturated unit has under 5% of its steepest slope on at least 95% of the rows."
    if "dead" in unit_counts:
        caption = (
            "A dead unit's pre-activation is above zero on no row. A unit that is always on adds "
            "no bend within the data. These activations do not saturate above zero."
        )
    caption = f"On {row_count:,} training rows. {caption}"
    return Plot("health", "Dead and saturated units", caption, figure)


def plot_permutation_importance(importance: PermutationImportance, split_name: str) -> Plot:
    means = importance.error_increases.mean(1)
    top = np.argsort(-means, kind="stable")[:_MAX_BARS]
    y, increases = range(len(top)), importance.error_increases[top]
    figure, ((axes,),) = create_figure(1, 1, 1.0 + 0.24 * len(top))
    axes.barh(y, means[top], 0.65, color=BLUE)
    caption = f"Each column is shuffled in turn, on {importance.row_count:,} {split_name} rows."
    if increases.shape[1] > 1:
        axes.hlines(y, increases.min(1), increases.max(1), FOREGROUND_COLOR, lw=1)
        caption += f" Lines give the range of {increases.shape[1]} shuffles."
    if len(top) < len(means):
        caption += f" These are the top {len(top)} of {len(means):,}."
    axes.set_yticks(y, [format_label(importance.column_names[index]) for index in top])
    axes.set_xlabel(f"rise in {format_label(importance.metric_name, 60)}")
    axes.set_ylim(len(top) - 0.4, -0.6)
    axes.axvline(0, c=FOREGROUND_COLOR, lw=0.8)
    caption += " This shows what the model relies on, not what causes the target."
    return Plot("importance", "Permutation importance", caption, figure)
