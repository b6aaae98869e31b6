"""The figures of the experiments in `adaptnet.experiments`, which train on sampled data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from adaptnet import experiments
from adaptnet.custom_code import get_import_path
from adaptnet.errors import UserError
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures import style
from adaptnet.reporting.figures.axes import select_y_scale
from adaptnet.reporting.figures.comparison import Runs, group_runs
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure, create_panels
from adaptnet.reporting.figures.training import get_curve

_POINT_COUNT = 500
_MAX_LEGEND_FEATURES = 8
_TERM_STYLES = {
    "equation": ("equation residual", style.ORANGE, "-"),
    "initial": ("initial conditions", style.GREEN, "--"),
}


def _require_code(key: str, actual: str | None, expected: Callable[..., Any]) -> None:
    if actual != (path := get_import_path(expected)):
        raise UserError(f"It requires {key}={path}, got {actual}.")


def _select_best_run(runs: Runs) -> ReportContext:
    """Return the run with the lowest validation loss, or without validation, training loss."""

    def get_loss(run: ReportContext) -> float:
        metrics = run.model.metrics
        return (metrics.get("val") or metrics["train"])["loss"]

    return min(runs, key=get_loss)


def plot_pinn(runs: Runs) -> Plot:
    """Draw a row of panels for each equation: the solution, its error and the loss terms."""
    for run in runs:
        objective = run.model.config.trainer.objective
        _require_code("trainer.objective", objective, experiments.compute_oscillator_loss)
    groups = group_runs(runs, lambda config: repr(config.trainer.objective_arguments))
    figure, grid = create_figure(len(groups), 3, 2.9 * len(groups) + 0.4)
    t = torch.linspace(0, 1, _POINT_COUNT, dtype=torch.float64)
    for (left, middle, right), group in zip(grid, groups.values(), strict=True):
        run = _select_best_run(group)
        arguments = run.model.config.trainer.objective_arguments
        expected = experiments.solve_oscillator(t, **arguments)
        with torch.no_grad():
            actual = run.model.to_torch().double()(t[:, None])[:, 0]
        left.plot(t, expected, c=style.GRAY, lw=4, alpha=0.5, label="analytic solution")
        left.plot(t, actual, c=style.BLUE, label="network")
        title = "ω = {frequency:g}, ζ = {damping:g}".format_map(arguments)
        left.set(xlabel="t", ylabel="u", title=title)
        middle.plot(t, actual - expected, c=style.BLUE)
        title = f"Maximum error {(actual - expected).abs().max():.2g}"
        middle.set(xlabel="t", ylabel="network − analytic solution", title=title)
        history = run.model.history()
        for term, (label, color, line_style) in _TERM_STYLES.items():
            curve = get_curve(history, f"{term}/train", "step")
            right.plot(*curve, line_style, c=color, label=label)
        right.set(xlabel="step", ylabel="mean square", title="Terms of the loss")
        right.locator_params("x", nbins=3)
        select_y_scale(right)
    add_legend(figure)
    caption = (
        "The network is trained on the residual of u″ + 2ζωu′ + ω²u = 0 at random times, and on "
        "u(0) = 1 and u′(0) = 0. The analytic solution is used only for this figure. Of several "
        "jobs for one equation, the one with the lowest loss is shown."
    )
    return Plot("", "A physics-informed network", caption, figure)


def plot_superposition(runs: Runs) -> Plot:
    """Draw the feature directions for each sparsity."""
    for run in runs:
        config = run.model.config
        _require_code("model._target_", config.model._target_, experiments.TiedAutoencoder)
        _require_code("data.sampler", config.data.sampler, experiments.sample_sparse_features)
        if (hidden := config.model.arguments["hidden"]) != 2:
            raise UserError(f"It requires model.hidden=2, got {hidden}.")
    keys = ("feature_count", "sparsity")
    groups = group_runs(runs, lambda config: tuple(config.data.arguments[key] for key in keys))
    figure, panels = create_panels(len(groups), 3.6, sharex=True, sharey=True)
    colors = style.get_sequential_colors(max(count for count, _ in groups))
    limit = 1.0
    for axes, (count, sparsity) in zip(panels, sorted(groups), strict=True):
        module = _select_best_run(groups[count, sparsity]).torch_module
        directions = module.get_parameter("directions").numpy(force=True).T
        for index, (x, y) in enumerate(directions):
            (line,) = axes.plot([0, x], [0, y], "-o", c=colors[index], lw=2.2, markevery=[1])
            if len(colors) <= _MAX_LEGEND_FEATURES or index in (0, len(colors) - 1):
                line.set_label(f"feature {index + 1}")
        limit = max(limit, np.abs(directions).max())
        axes.set(aspect="equal", title=f"{count} features, sparsity {sparsity:g}")
        axes.set(xlabel="hidden unit 1", ylabel="hidden unit 2")
        axes.label_outer()
    panels[0].set(xlim=(-1.1 * limit, 1.1 * limit), ylim=(-1.1 * limit, 1.1 * limit))
    add_legend(figure)
    caption = (
        "Each line is the direction that embeds one feature. Sparse features seldom occur "
        "together, so more of them share the two dimensions. Each panel shows the job with the "
        "lowest loss."
    )
    return Plot("", "Superposition", caption, figure)
