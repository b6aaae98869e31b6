"""The plots that every sweep gets: its metric against each key, and its best loss curves."""

from collections.abc import Sequence

from adaptnet.reporting.figures import replicates
from adaptnet.reporting.figures.axes import configure_sweep_axis, select_y_scale
from adaptnet.reporting.figures.plot import Plot, add_legend, create_figure, create_panels
from adaptnet.reporting.figures.style import BLUE, FOREGROUND_COLOR, get_color, get_line_style
from adaptnet.reporting.figures.training import MAX_PLOTTABLE_VALUE, has_curve
from adaptnet.reporting.formatting import format_label, format_setting_name, is_finite_number
from adaptnet.sweeps.ranking import ReplicateGroup, Results

_MAX_CURVES = 6
_MAX_REDUNDANT_MEANS = 30  # With one job per value, the means only repeat the jobs.
_LOSS_TITLES = {"train.loss": "Training", "val.loss": "Validation"}


def plot_metric_by_key(results: Results, ranking: Sequence[ReplicateGroup]) -> Plot:
    finished, metric = results.finished_rows, results.metric
    diverged = replicates.filter_by_status(results.rows, "diverged")
    scores = replicates.clip_scores(row[metric] for row in finished)
    figure, panels = create_panels(len(results.keys), 3.2, sharey=True)
    for axes, key in zip(panels, results.keys, strict=True):
        values = [row.get(key) for row in results.rows]
        positions = configure_sweep_axis(axes, values)
        x = [positions[str(row.get(key))] for row in finished]
        axes.plot(x, scores, "o", c=BLUE, ms=4, mew=0, alpha=0.45, label="job")
        if x := [positions[str(row.get(key))] for row in diverged]:
            replicates.draw_diverged_markers(axes, x, color=FOREGROUND_COLOR, label="diverged")
        best_means = {
            positions[str(group.values[key])]: min(group.mean, MAX_PLOTTABLE_VALUE)
            for group in reversed(ranking)  # A better group overwrites a worse one.
            if group.rows and key in group.values
        }
        if 0 < len(best_means) <= max(len(finished) - 1, _MAX_REDUNDANT_MEANS):
            label = "mean of the best setting with this value"
            line_style = "-" if all(map(is_finite_number, values)) else ""
            replicates.draw_summary_line(axes, best_means, label, line_style)
        axes.set_xlabel(format_label(key))
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel(metric)
    select_y_scale(*panels)
    add_legend(figure)
    caption = "Every job appears in each panel, so the scatter at one value comes from other keys."
    if omitted_count := len(results.rows) - len(finished) - len(diverged):
        caption += f" {omitted_count:,} jobs were pruned or did not finish, and are not drawn."
    return Plot("sweep_metric", f"{metric} against each swept key", caption, figure)


def plot_sweep_loss_curves(results: Results, ranking: Sequence[ReplicateGroup]) -> Plot | None:
    groups = ranking[:_MAX_CURVES]
    histories = [replicates.load_histories(results, group.rows) for group in groups]
    all_histories = [history for group_histories in histories for history in group_histories]
    metrics = [name for name in _LOSS_TITLES if any(has_curve(h, name) for h in all_histories)]
    if not metrics:
        return None
    x_axis = replicates.get_curve_axis(results)
    figure, (panels,) = create_figure(1, len(metrics), 3.6 + 0.15 * len(groups), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        for index, group in enumerate(groups):
            label = format_label(format_setting_name(group.values), 100)
            style = {"color": get_color(index), "ls": get_line_style(index), "label": label}
            replicates.draw_mean_curve(axes, histories[index], metric, x_axis.key, style)
        axes.set_title(_LOSS_TITLES[metric])
        x_axis.configure_axes(axes)
    panels[0].set_ylabel("loss")
    select_y_scale(*panels)
    add_legend(figure, max_columns=3)
    caption = (
        "Lines are means over seeds and folds, and bands run from the lowest job to the highest. "
        "A job that stopped early keeps its last value."
    )
    if len(groups) < len(ranking):
        caption = f"The best {len(groups)} of {len(ranking):,} settings. {caption}"
    return Plot("sweep_curves", "Loss curves", caption, figure)
