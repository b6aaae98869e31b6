"""The entry point of `adaptnet inspect`: builds and writes the report of a run or a sweep."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from adaptnet.config import parse_section
from adaptnet.config.plot import PlotConfig
from adaptnet.errors import UserError
from adaptnet.inference.model import Model, load_run
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.experiments import plot_experiment
from adaptnet.reporting.figures.plot import Plot
from adaptnet.reporting.figures.style import use_report_style
from adaptnet.reporting.figures.sweep_plot import plot_sweep
from adaptnet.reporting.html_page import ReportPage, write_page
from adaptnet.reporting.run_report import add_run_sections
from adaptnet.reporting.sweep_report import add_sweep_sections, load_finished_models
from adaptnet.storage.tensorboard_events import log_images
from adaptnet.sweeps.ranking import Results, finish_loading, is_sweep_directory, read_results

_OMITTED_FIGURE_WARNING = "The experiment's own figure is left out."
_MISSING_DATA_WARNING = (
    "All that needs the data is left out: the rows, the quality of the predictions, input "
    "importance, dead units and the loss surface."
)


def inspect(
    folder: str | PathLike[str],
    *,
    output: str | PathLike[str] | None = None,
    trust: bool = False,
    metric: str | Sequence[str] | None = None,
    x: str | None = None,
    by: str | None = None,
    panels: str | None = None,
) -> Path:
    """Write `report.html` and `figures/` for a run or a sweep, and return the report's path.

    Args:
        folder: The run or sweep directory.
        output: The output directory. By default `folder`, whose TensorBoard log then also
            receives the figures.
        trust: Whether to run the custom module, activation and data loader that the run names.
        metric: The columns of results.csv that a sweep's plot shows.
        x: The swept key on that plot's x axis, or "epoch".
        by: A swept key, for one line per value.
        panels: A swept key, for one panel per value.
    """
    directory = Path(folder).expanduser()
    output_directory = directory if output is None else Path(output).expanduser()
    page = ReportPage("/".join(directory.resolve().parts[-2:]))
    options = {"metric": metric, "x": x, "by": by, "panels": panels}
    options = {name: value for name, value in options.items() if value is not None}
    with use_report_style():
        if is_sweep_directory(directory):
            _build_sweep_report(read_results(directory), options, trust, page)
        else:
            model = finish_loading(load_run(directory, trust))  # A refit has no held-out rows.
            if option := next(iter(options), None):
                raise UserError(f"--{option} requires a sweep, but {directory} is a single run.")
            _build_run_report(model, page)
        pngs = write_page(page, output_directory)
    if output is None and pngs:
        log_images(directory, pngs)
    return output_directory / "report.html"


def _build_run_report(model: Model, page: ReportPage) -> None:
    context = _create_context(model, page)
    with model.wrap_custom_code_errors():
        add_run_sections(context, page)
    if isinstance(model.config.figure, dict):
        page.warnings.append("The config's own figure is left out, since it plots a sweep.")
    elif model.config.figure:
        _prepend_experiment_plot(model.config.figure, [context], page)


def _build_sweep_report(
    results: Results, plot_options: dict[str, Any], trust: bool, page: ReportPage
) -> None:
    """Start the page with the plot of `plot_options`, or else with the config's `figure`."""
    add_sweep_sections(results, page)
    first_model = next(load_finished_models(results), None)
    figure = first_model.config.figure if first_model else None
    if isinstance(figure, dict):
        with page.warn_on_error(_OMITTED_FIGURE_WARNING):
            config = parse_section(PlotConfig, figure, "figure.")
            page.sections.insert(0, plot_sweep(config, results))
    elif figure:
        runs = [_create_context(model, page) for model in load_finished_models(results, trust)]
        _prepend_experiment_plot(figure, runs, page)
    if plot_options:
        results.get_best_row()  # Raises if no job has finished.
        plot = plot_sweep(parse_section(PlotConfig, plot_options), results)
        others = [s for s in page.sections if not (isinstance(s, Plot) and s.name == plot.name)]
        page.sections = [plot, *others]
    elif first_model and not figure and len(results.ranking()) > 1:
        page.sections.insert(0, plot_sweep(PlotConfig(), results))


def _create_context(model: Model, page: ReportPage) -> ReportContext:
    if model.is_custom_module and not model.encoder.has_predictions:
        return ReportContext(model, None)  # No figure would use the rows.
    with page.warn_on_error(_MISSING_DATA_WARNING):
        return ReportContext(model, model.load_dataset())
    return ReportContext(model, None)


def _prepend_experiment_plot(name: str, runs: list[ReportContext], page: ReportPage) -> None:
    with page.warn_on_error(_OMITTED_FIGURE_WARNING):  # Overrides can invalidate the figure.
        page.sections.insert(0, plot_experiment(name, runs))
