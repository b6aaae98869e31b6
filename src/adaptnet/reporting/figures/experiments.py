"""The figure of each built-in experiment, which a config selects with its `figure` key."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adaptnet.errors import UserError, get_choice
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures import comparison, one_input, sampled_experiments
from adaptnet.reporting.figures.axes import configure_slice_axes, set_log_scale
from adaptnet.reporting.figures.comparison import Runs, get_error, require_full_input_slice
from adaptnet.reporting.figures.plot import (
    FIGURE_WIDTH,
    Plot,
    add_legend,
    create_figure,
    create_panels,
    merge_last_row,
)
from adaptnet.reporting.figures.style import FOREGROUND_COLOR, GRAY, get_color, get_line_style
from adaptnet.reporting.figures.surface_renderer import SurfaceRenderer
from adaptnet.reporting.formatting import format_label, format_model_name
from adaptnet.reporting.layer_analysis import count_parameters


def plot_experiment(name: str, runs: Runs) -> Plot:
    return replace(get_choice(_PLOT_FUNCTIONS, name, "figure")(runs), name=name)


def _draw_run_fit(axes: Axes, run: ReportContext, should_draw_joints: bool = False) -> None:
    input_slice = require_full_input_slice(run, 1)
    regions = run.compute_regions(input_slice) if should_draw_joints else None
    one_input.draw_fit(axes, run, input_slice, input_slice.box, regions, splits=("train",))
    configure_slice_axes(axes, input_slice, 4)
    axes.set_ylabel(format_label(run.series_names[0], 20))


def _draw_decision_boundary(axes: Axes, run: ReportContext) -> None:
    renderer = SurfaceRenderer(run, require_full_input_slice(run, 2))
    renderer.draw_output(axes)
    renderer.draw_contours(axes)
    renderer.draw_training_points(axes, marker_size=10)


def _plot_three_joints(runs: Runs) -> Plot:
    run = comparison.select_median_run(runs)
    input_slice, widths = require_full_input_slice(run, 1), run.model.config.model.hidden_widths
    if len(widths) != 1 or widths[0] > 8:
        raise UserError(f"It requires model=shallow and model.width <= 8, got widths {widths}.")
    regions = run.compute_regions(input_slice)
    x, decomposition = one_input.decompose_along_slice(run, input_slice, regions)
    figure, ((left, right),) = create_figure(1, 2, 4, sharex=True)
    for unit, curve in enumerate(decomposition.contributions.T):
        color, label = get_color(unit + 3), f"unit {unit + 1}"
        left.plot(x, curve, c=color, ls=get_line_style(unit), lw=2.2, label=label)
    if regions:
        joints = input_slice.to_data_units(regions.joints)
        left.vlines(joints, *left.dataLim.intervaly, GRAY, lw=0.7, ls=":")
    one_input.draw_fit(right, run, input_slice, input_slice.box, regions, splits=("train",))
    left.set_title("Each unit bends once")
    left.set_ylabel(f"contribution to {format_label(run.first_output_scaling[0])}")
    right.set_title(f"Their sum, with a bias of {decomposition.bias:.3g}")
    right.set_ylabel(format_label(run.series_names[0]))
    for axes in (left, right):
        configure_slice_axes(axes, input_slice)
    add_legend(figure)
    title = f"A network of {count_parameters(run.torch_module)} parameters"
    caption = (
        "Each unit has an intercept, a slope and an output weight, and the output has one bias. "
        "A ReLU unit bends where its line crosses zero, which gives the fit one joint."
    )
    return Plot("", title, caption, figure)


def _plot_universal_approximation(runs: Runs) -> Plot:
    groups = comparison.group_runs(runs, lambda config: max(config.model.hidden_widths, default=0))
    widths = sorted(groups)
    shown = sorted({widths[round(quantile * (len(widths) - 1))] for quantile in (0.15, 0.3, 0.7)})
    figure, grid = create_figure(2, len(shown), 6.2, height_ratios=[1, 1.25], sharey="row")
    for axes, width in zip(grid[0], shown, strict=True):
        _draw_run_fit(axes, comparison.select_median_run(groups[width]), should_draw_joints=True)
        axes.set_title(f"{width} units")
        if width != shown[0]:
            axes.set_ylabel("")
    axes = merge_last_row(figure, grid)
    comparison.draw_seed_scatter(axes, {w: list(map(get_error, groups[w])) for w in widths})
    if widths[0] > 0:
        set_log_scale(axes, "x")
    axes.set_xticks(widths, map(str, widths))
    axes.set(xlabel="hidden units", ylabel=comparison.format_error_name(runs[0]))
    add_legend(figure)
    caption = (
        "More units give more joints, and shorter straight pieces follow a curve more closely."
    )
    return Plot("", "Universal approximation: error against width", caption, figure)


def _plot_inductive_bias(runs: Runs) -> Plot:
    figure = comparison.create_dataset_model_grid(runs, _draw_run_fit, 2.2)
    caption = (
        "With few units, a network draws in the shape of its activation: steps, corners or bumps. "
        "Each panel shows the seed with the median error."
    )
    return Plot("", "Inductive bias: the activation shapes the fit", caption, figure)


def _plot_learned_basis(runs: Runs) -> Plot:
    figure = comparison.create_dataset_model_grid(runs, _draw_decision_boundary, 2.9)
    caption = (
        "All three models end in a linear classifier. The first gets the inputs as they are, the "
        "second gets features that were fixed beforehand, and the third learns its features."
    )
    return Plot("", "A line, a fixed basis and a learned basis", caption, figure)


def _plot_depth_vs_width(runs: Runs) -> Plot:
    groups = comparison.group_runs(runs, lambda config: config.model.hidden_widths)
    figure = Figure((FIGURE_WIDTH, 6.2), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1, 1.15]).flat
    panels = top.subplots(1, len(groups), squeeze=False, sharey=True)[0]
    region_counts: dict[int, list[float]] = {}
    errors, names = {}, []
    for index, (axes, widths) in enumerate(zip(panels, sorted(groups, key=len), strict=True)):
        median_run = comparison.select_median_run(groups[widths])
        errors[index] = list(map(get_error, groups[widths]))
        for run in groups[widths]:
            input_slice = require_full_input_slice(run, 2)
            regions = run.compute_regions(input_slice)
            if regions is None or not widths:
                raise UserError("It requires hidden layers of model.activation=relu or leaky_relu.")
            region_counts.setdefault(index, []).append(regions.count)
            if run is median_run:
                renderer = SurfaceRenderer(run, input_slice)
                renderer.draw_output(axes)
                renderer.draw_region_edges(axes, regions, width_scale=0.6)
                names.append(f"{len(widths)} × {widths[0]}")
                size = f"{count_parameters(run.torch_module):,} parameters"
                axes.set_title(f"{names[-1]}, {size}\n{regions.count:,} regions", size=9)
        axes.label_outer()
    measures = {"linear regions": region_counts, comparison.format_error_name(runs[0]): errors}
    for axes, (label, values) in zip(bottom.subplots(1, 2), measures.items(), strict=True):
        comparison.draw_seed_scatter(axes, values)
        axes.set_xticks(range(len(names)), names)
        axes.set(xlabel="hidden layers × units in each", ylabel=label)
    add_legend(bottom)
    caption = (
        "One budget of parameters, spent on width or on depth. Regions are counted exactly, inside "
        "the training range. Each picture shows the seed with the median error."
    )
    return Plot("", "Depth against width", caption, figure)


def _plot_extrapolation(runs: Runs) -> Plot:
    groups = comparison.group_runs(runs, lambda config: format_model_name(config.model))
    figure, panels = create_panels(len(groups), 2.9, sharex=True, sharey=True)
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        run = comparison.select_median_run(group)
        input_slice = require_full_input_slice(run, 1)
        box = one_input.compute_extrapolation_box(run, input_slice)
        one_input.draw_fit(axes, run, input_slice, box)
        limits = axes.get_ylim()
        x, inputs = one_input.sample_slice(input_slice, box)
        if curves := [other.predict(inputs)[:, 0] for other in group if other is not run]:
            lines = axes.plot(x, np.transpose(curves), c=FOREGROUND_COLOR, lw=0.5)
            lines[0].set_label("other seeds")
        errors = f"{get_error(run, 'train'):.2f} in training, {get_error(run, 'test'):.2f} in test"
        axes.set_title(f"{name}\nerror {errors}")
        axes.set(ylim=limits, ylabel=format_label(run.series_names[0]))
        configure_slice_axes(axes, input_slice)
        axes.label_outer()
    add_legend(figure)
    caption = (
        "The test rows lie beyond the training range. Models that agree where there is data part "
        "ways where there is none, and each carries on in the shape of its own basis."
    )
    return Plot("", "Interpolation against extrapolation", caption, figure)


_PLOT_FUNCTIONS = {
    "three_joints": _plot_three_joints,
    "universal_approximation": _plot_universal_approximation,
    "inductive_bias": _plot_inductive_bias,
    "learned_basis": _plot_learned_basis,
    "depth_vs_width": _plot_depth_vs_width,
    "extrapolation": _plot_extrapolation,
    "pinn": sampled_experiments.plot_pinn,
    "superposition": sampled_experiments.plot_superposition,
}
