"""Expands swept overrides into jobs: a grid, optionally with zipped keys, or a random sample."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from adaptnet.errors import UserError, format_suggestion
from adaptnet.hydra_app import internals
from adaptnet.hydra_app.overrides import (
    expand_globs,
    format_sweep_values,
    get_task_overrides,
    parse_override,
)
from adaptnet.storage.sweep_manifest import MAX_JOB_COUNT, HalvingState, SweepSpace
from adaptnet.sweeps.ranking import REPLICATE_KEYS

Axis = list[dict[str, str]]  # each point sets one key, or several zipped keys

_PROBE_SAMPLE_COUNT = 64
_MAX_DRAWS_PER_POINT = 20  # after which the space is assumed to have no more distinct points


def uses_grid_sweeper(config: DictConfig) -> bool:
    return str(config.hydra.sweeper._target_).endswith(".GridSweeper")


def is_maximized(hydra: Any) -> bool:
    """Return whether a sweeper plugin, such as Optuna's, maximizes the jobs' return values."""
    return str(hydra.sweeper.get("direction")).endswith("maximize")


def build_job_overrides(config: DictConfig) -> list[list[str]]:
    if not get_swept_keys(config):
        reject_sweeper_options(config, "It requires a swept key.", ["samples"])
    overrides, space = _collect_sweep_overrides(config), parse_search_space(config)
    return expand_overrides(overrides, space.zipped, space.samples, space.seed)


def parse_search_space(config: DictConfig) -> SweepSpace:
    options = config.hydra.sweeper
    zipped, samples, seed = (options.get(name) for name in ("zip", "samples", "seed"))
    for name, value in (("samples", samples), ("seed", seed)):
        if value is not None and type(value) is not int:
            raise UserError(f"hydra.sweeper.{name} must be an integer, got {value}.")
    sampled = [] if samples is None else _collect_sweep_overrides(config)
    return SweepSpace(list(zipped or ()), sampled, samples, seed or 0)


def parse_halving_options(config: DictConfig) -> HalvingState | None:
    factor = config.hydra.sweeper.get("halving")
    if factor is None:
        return None
    if type(factor) is not int or factor < 2:
        raise UserError(f"hydra.sweeper.halving must be an integer of 2 or more, got {factor}.")
    return HalvingState(factor)


def reject_sweeper_options(
    config: DictConfig, hint: str, option_names: Sequence[str] = ("halving",)
) -> None:
    """Raise if any `hydra.sweeper` option in `option_names` is set."""
    for name in option_names:
        if config.hydra.sweeper.get(name) not in (None, []):
            raise UserError(f"hydra.sweeper.{name} would have no effect. {hint}")


def sample_probe_overrides(config: DictConfig) -> list[list[str]]:
    """Return the overrides of random jobs in the space that a sweeper plugin will search."""
    overrides = _parse_by_key(_collect_sweep_overrides(config))
    axes, intervals = _build_axes(overrides)
    points = _sample_points(list(axes.values()), intervals, _PROBE_SAMPLE_COUNT, seed=0)
    return [[point[key] for key in overrides] for point in points]


def get_swept_keys(config: DictConfig) -> list[str]:
    return find_swept_keys(_collect_sweep_overrides(config))


def find_swept_keys(arguments: Sequence[str]) -> list[str]:
    overrides = {o.get_key_element().lstrip("+"): o for o in map(parse_override, arguments)}
    return [key for key, override in overrides.items() if override.is_sweep_override()]


def _parse_by_key(arguments: Sequence[str]) -> dict[str, Override]:
    return {override.get_key_element(): override for override in map(parse_override, arguments)}


def _collect_sweep_overrides(config: DictConfig) -> list[str]:
    params = config.hydra.sweeper.get("params") or {}
    arguments = [f"{key}={value}" for key, value in params.items()]
    arguments += get_task_overrides(config.hydra)
    if any("glob(" in text for text in arguments):
        return expand_globs(arguments, internals.recreate_config_loader(config.hydra))
    return arguments


def expand_overrides(
    arguments: Sequence[str],
    zipped_keys: Sequence[str] = (),
    sample_count: int | None = None,
    seed: int = 0,
) -> list[list[str]]:
    """Return each job's overrides. A sample is drawn once, and repeated for each seed and fold."""
    overrides = _parse_by_key(arguments)
    axes, intervals = _build_axes(overrides)
    if zipped_keys:
        axes = _zip_axes(axes, zipped_keys)

    if sample_count is not None:
        replicates = {key: axes.pop(key) for key in REPLICATE_KEYS if key in axes}
        validate_job_count(sample_count)
        sample = _sample_points(list(axes.values()), intervals, sample_count, seed)
        axes = {"sample": sample, **replicates}
    elif intervals:
        raise UserError(
            f"{next(iter(intervals))} is an interval. Set the number of samples to draw from it, "
            "such as hydra.sweeper.samples=32."
        )
    validate_job_count(math.prod(map(len, axes.values())))
    points = (_merge_points(parts) for parts in itertools.product(*axes.values()))
    return [[point[key] for key in overrides] for point in points]


def _build_axes(overrides: dict[str, Override]) -> tuple[dict[str, Axis], dict[str, IntervalSweep]]:
    axes: dict[str, Axis] = {}
    intervals: dict[str, IntervalSweep] = {}
    for key, override in overrides.items():
        if isinstance(interval := override.value(), IntervalSweep):
            intervals[key] = interval
        elif override.is_sweep_override():
            values = itertools.islice(format_sweep_values(override), MAX_JOB_COUNT + 1)
            axes[key] = [{key: f"{key}={value}"} for value in values]
        else:
            axes[key] = [{key: override.input_line or ""}]
    return axes, intervals


def validate_job_count(job_count: int) -> None:
    if not 1 <= job_count <= MAX_JOB_COUNT:
        actual = "none" if job_count < 1 else "more"
        raise UserError(f"A sweep must have 1 to {MAX_JOB_COUNT:,} jobs, but has {actual}.")


def _merge_points(parts: Sequence[dict[str, str]]) -> dict[str, str]:
    return {key: text for part in parts for key, text in part.items()}


def _zip_axes(axes: dict[str, Axis], keys: Sequence[str]) -> dict[str, Axis]:
    by_name = {key.lstrip("+"): key for key in axes}
    for key in keys:
        if key not in by_name:
            suggestion = format_suggestion(key, by_name)
            raise UserError(f"hydra.sweeper.zip names {key}, which is not swept. {suggestion}")
    first, *others = dict.fromkeys(by_name[key] for key in keys)
    lengths = {key: len(axes[key]) for key in (first, *others)}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise UserError(f"Keys in hydra.sweeper.zip need equally many values, but {counts}.")
    zipped = [_merge_points(parts) for parts in zip(*(axes[key] for key in lengths), strict=True)]
    unzipped = {key: axis for key, axis in axes.items() if key not in others}
    return unzipped | {first: zipped}


def _sample_points(
    axes: list[Axis], intervals: dict[str, IntervalSweep], sample_count: int, seed: int
) -> Axis:
    """Draw `sample_count` distinct points, or fewer if the space is smaller."""
    rng = random.Random(seed)
    validate_job_count(min(map(len, axes), default=1))
    points: dict[tuple[str, ...], dict[str, str]] = {}
    for _ in range(_MAX_DRAWS_PER_POINT * sample_count):
        draws = {key: f"{key}={_sample_interval(key, intervals[key], rng)}" for key in intervals}
        point = _merge_points([*map(rng.choice, axes), draws])
        points[tuple(point.values())] = point
        if len(points) == sample_count:
            break
    return list(points.values())


def _sample_interval(key: str, interval: IntervalSweep, rng: random.Random) -> float:
    low, high, is_log = interval.start or 0, interval.end or 0, "log" in interval.tags
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        lower_bound = "0 < " if is_log else ""
        raise UserError(
            f"The interval of {key} requires {lower_bound}start < end, got {low}, {high}."
        )
    is_integer = isinstance(low, int) and isinstance(high, int)
    upper = high + 1 if is_integer else high  # so that rounding down can reach `high`
    value = low * (upper / low) ** rng.random() if is_log else rng.uniform(low, upper)
    if is_integer:
        return min(math.floor(value), high)
    # Three significant digits of the interval's scale suffice, and keep run names readable.
    scale = min(value, high - low) if is_log else high - low
    return min(max(round(value, 2 - math.floor(math.log10(scale))), low), high)
