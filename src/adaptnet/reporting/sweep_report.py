"""The sections of a sweep's report: the overview plots and the tables of settings and jobs."""

import contextlib
from collections.abc import Iterator

from adaptnet.errors import UserError
from adaptnet.inference.model import Model, load_run
from adaptnet.reporting.figures.sweep_overview import plot_metric_by_key, plot_sweep_loss_curves
from adaptnet.reporting.formatting import format_number, format_setting_name
from adaptnet.reporting.html_page import ReportPage, Table
from adaptnet.sweeps.ranking import Results, format_status_counts


def load_finished_models(results: Results, trust: bool = False) -> Iterator[Model]:
    """Yield the model of each finished job, skipping those that cannot be loaded."""
    for row in results.finished_rows:
        with contextlib.suppress(UserError):
            yield load_run(results.folder / str(row["folder"]), trust)


def add_sweep_sections(results: Results, page: ReportPage) -> None:
    page.summary_fields["jobs"] = format_status_counts(results.rows)
    ranking = results.ranking()
    if results.finished_rows:
        if results.incomparable_keys:
            page.warnings.append(results.format_incomparability())
        else:
            if ranking[0].values:
                page.summary_fields["best setting"] = format_setting_name(ranking[0].values)
            page.summary_fields[f"best mean {results.metric}"] = format_number(ranking[0].mean)
        if results.keys:
            page.sections.append(plot_metric_by_key(results, ranking))
        if plot := plot_sweep_loss_curves(results, ranking):
            page.sections.append(plot)
    else:
        page.warnings.append("No job has a result, so there is nothing to plot.")
    if len(ranking) < len(results.rows):
        page.sections.append(_build_settings_table(results))
    page.sections.append(_build_jobs_table(results))


def _build_settings_table(results: Results) -> Table:
    ranked, metric = results.list_ranked_settings(), results.metric
    columns = ["rank", *ranked[0][1].values, f"mean {metric}", "standard deviation", "jobs"]
    rows: list[list[object]] = []
    for rank, group, _ in ranked:
        scores = [group.mean, group.standard_deviation] if group.rows else [None, None]
        job_counts = [len(group.rows), group.unfinished_summary]
        rows.append([rank, *group.values.values(), *scores, *job_counts])
    caption = "Each row takes the seeds and folds of one setting together."
    return Table("Settings", [*columns, "not finished"], rows, caption)


def _build_jobs_table(results: Results) -> Table:
    available = dict.fromkeys(column for row in results.rows for column in row)
    metric = results.metric
    leading = ["job", *results.keys, "status", metric, metric.replace("val.", "test.")]
    columns = [column for column in dict.fromkeys([*leading, *available]) if column in available]
    rows: list[list[object]] = [[row.get(column) for column in columns] for row in results.rows]
    caption = "Click a heading to sort. For one job's own report, inspect its folder."
    return Table("Jobs", columns, rows, caption)
