"""Validates a sweep plot's options against the sweep, and fills in the defaults."""

from dataclasses import replace
from typing import Any

from adaptnet.config.plot import PlotConfig
from adaptnet.errors import UserError
from adaptnet.reporting.figures.replicates import get_curve_axis, load_histories
from adaptnet.reporting.formatting import is_finite_number
from adaptnet.sweeps.ranking import REPLICATE_KEYS, Results

CURVE_AXES = ("epoch", "step")
_MAX_VALUES_BY_OPTION = {"by": 16, "panels": 12}
_MAX_DEFAULT_LINES, _MAX_DEFAULT_PANELS = 8, 3


def get_distinct_values(results: Results, key: str | None) -> list[Any]:
    """Return numbers in ascending order, other values in sweep order, and [None] for no key."""
    values = list(dict.fromkeys(row.get(key or "") for row in results.rows))
    return sorted(values) if all(map(is_finite_number, values)) else values


def count_unplotted_values(config: PlotConfig, results: Results) -> dict[str, int]:
    """Return the value count of each varying key that is not `x`, `by`, `panels` or a replicate."""
    keys = (key for key in results.keys if key not in (config.x, config.by, config.panels))
    counts = {k: len(get_distinct_values(results, k)) for k in keys if k not in REPLICATE_KEYS}
    return {key: count for key, count in counts.items() if count > 1}


def resolve_plot_config(config: PlotConfig, results: Results) -> PlotConfig:
    options = {"x": config.x, "by": config.by, "panels": config.panels}
    given = {option: key for option, key in options.items() if key}
    for option, key in given.items():
        _validate_swept_key(option, key, results)
    if len(set(given.values())) < len(given):
        flags = " and ".join(f"--{option}" for option in given)
        raise UserError(f"{flags} need different keys, got {', '.join(given.values())}.")

    counts = count_unplotted_values(config, results)
    # The numeric key with the most values is the default x axis.
    keys = sorted(counts, key=lambda k: (not is_finite_number(results.rows[0].get(k)), -counts[k]))
    x = config.x or (keys.pop(0) if keys else get_curve_axis(results).key)
    by, panels = config.by, config.panels
    if by is None:
        by = next((key for key in keys if counts[key] <= _MAX_DEFAULT_LINES), None)
    if panels is None:
        panels = next((k for k in keys if k != by and counts[k] <= _MAX_DEFAULT_PANELS), None)

    choices = _get_curve_names(results) if x in CURVE_AXES else _get_metric_names(results)
    # The loss is the only curve of the training split.
    metrics = config.metric or (results.metric if results.metric in choices else "train.loss",)
    for metric in metrics:
        if metric not in choices:
            kind, names = "curve" if x in CURVE_AXES else "metric", ", ".join(choices)
            raise UserError(f"--metric: this sweep has no {kind} {metric}. Choose from: {names}.")
    return replace(config, metric=metrics, x=x, by=by, panels=panels)


def _validate_swept_key(option: str, key: str, results: Results) -> None:
    choices = [*results.keys, *CURVE_AXES] if option == "x" else results.keys
    if key not in choices:
        raise UserError(f"--{option}: {key} is not swept. Choose from: {', '.join(choices)}.")
    limit, count = _MAX_VALUES_BY_OPTION.get(option), len(get_distinct_values(results, key))
    if limit and count > limit:
        raise UserError(f"--{option} allows {limit} values, but {key} has {count}. Use --x {key}.")


def _get_metric_names(results: Results) -> list[str]:
    names = (name for name in results.columns if name not in ("job", *results.keys))
    return [name for name in names if any(is_finite_number(row.get(name)) for row in results.rows)]


def _get_curve_names(results: Results) -> list[str]:
    (history,) = load_histories(results, [results.get_best_row()])
    return [name for name in history if name not in CURVE_AXES]
