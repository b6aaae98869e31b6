"""Adds jobs to a saved sweep. Each new job copies an existing job, with some values replaced."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adaptnet.data import get_source_cache_key
from adaptnet.errors import UserError
from adaptnet.hydra_app import grid
from adaptnet.hydra_app.compose import JobComposer
from adaptnet.hydra_app.overrides import expand_globs, parse_key_value, parse_override, to_override
from adaptnet.hydra_app.standalone import create_composer_from_command
from adaptnet.hydra_app.target_arguments import add_force_add_prefixes
from adaptnet.hydra_app.user_settings import DEFAULTS, flatten_settings
from adaptnet.storage.directory_reservation import require_unused_directory
from adaptnet.storage.job import Job, parse_override_key
from adaptnet.storage.run_relocation import FIRST_JOB_NAME
from adaptnet.storage.sweep_manifest import (
    Sweep,
    SweepSpace,
    compute_swept_values,
    expand_folds,
    format_swept_value,
)
from adaptnet.sweeps.ranking import REPLICATE_KEYS, group_by
from adaptnet.sweeps.unused_keys import reject_unused_keys

SAMPLES_KEY = "hydra.sweeper.samples"
_FOLD_KEY = "data.fold"

Axis = list[list[str]]  # each point is one override, or several for zipped or sampled keys


@dataclass(frozen=True)
class _GridPoint:
    """A job of the extended sweep, before its expansion into folds."""

    values: dict[str, Any]  # by swept key
    overrides: list[str]
    source_job_index: int  # of the existing job that it is or copies


def grow_single_run(run: Sweep, overrides: Sequence[str], trust: bool) -> Sweep:
    """Return a sweep whose first job is `run`, or `run` itself if `overrides` add no job."""
    job = replace(run.jobs[0], run_directory=run.sweep_directory / FIRST_JOB_NAME, command=None)
    if not run.jobs[0].command:
        try:
            create_composer_from_command(run.command, job.overrides, trust)
        except UserError:  # They name config files, whose location earlier versions did not store.
            settings = flatten_settings(job.settings).items()
            changed = [(key, value) for key, value in settings if DEFAULTS.get(key, ...) != value]
            job.overrides = [f"++{to_override(key, value)}" for key, value in changed]
    sweep = extend_sweep(replace(run, jobs=[job]), overrides, trust)
    return sweep if len(sweep.jobs) > 1 else run


def extend_sweep(sweep: Sweep, overrides: Sequence[str], trust: bool) -> Sweep:
    """Return `sweep` with every combination that `overrides` add. Writes nothing."""
    fold_groups, first_job = list(group_by(sweep.jobs, _get_job_directory).values()), sweep.jobs[0]
    composer = create_composer_from_command(sweep.command, first_job.overrides, trust)
    composer.output_directory = sweep.sweep_directory
    space, axes = _build_extension_axes(sweep, expand_globs(overrides, composer.loader))
    swept_keys = [key for key in first_job.swept_values if key not in _get_fold_value(first_job)]
    extended_keys = [parse_override_key(text) for axis in axes for text in axis[0]]
    _reject_custom_target_keys(sweep, extended_keys)
    keys = list(dict.fromkeys(swept_keys + extended_keys))

    source_jobs = [folds[0] for folds in fold_groups]
    points = [_build_grid_point(job, i, keys, composer) for i, job in enumerate(source_jobs)]
    for axis in axes:
        points += _find_missing_points(points, axis)

    jobs = []
    swept_values = compute_swept_values([point.values for point in points], keys)
    for index, (point, values) in enumerate(zip(points, swept_values, strict=True)):
        if index < len(fold_groups):
            for fold in fold_groups[index]:
                jobs.append(replace(fold, swept_values=values | _get_fold_value(fold)))
        else:
            job = _derive_job(source_jobs[point.source_job_index], point, index, composer)
            jobs += expand_folds(replace(job, swept_values=values))
    grid.validate_job_count(len(jobs))
    reject_unused_keys([replace(job, explicit_keys=extended_keys) for job in jobs])
    return replace(sweep, jobs=jobs, space=space)


def _build_extension_axes(sweep: Sweep, overrides: Sequence[str]) -> tuple[SweepSpace, list[Axis]]:
    space, axes, by_key = sweep.space, [], _index_by_key(overrides)
    if SAMPLES_KEY in by_key:
        space, sample_axis = _extend_random_sample(space, by_key.pop(SAMPLES_KEY))
        axes.append(sample_axis)
    for key, text in by_key.items():
        if key.startswith(("hydra.", "hydra/", "~")) or parse_override(text).is_interval_sweep():
            raise UserError(
                f"A sweep cannot grow by {text}. List values, as in seed=0,1,2, or enlarge a "
                f"random sample with {SAMPLES_KEY}."
            )
    if by_key.keys() & set(space.zipped):
        if missing_keys := [key for key in space.zipped if key not in by_key]:
            raise UserError(
                f"This sweep zips the values of {' and '.join(space.zipped)}. Give as many for "
                f"{' and '.join(missing_keys)}."
            )
        axes.append(grid.expand_overrides([by_key.pop(key) for key in space.zipped], space.zipped))
    axes += [grid.expand_overrides([text]) for text in by_key.values()]
    axes = [_exclude_sampled_values(axis, sweep) for axis in axes]
    return space, [axis for axis in axes if axis]


def _get_sampled_keys(space: SweepSpace) -> list[str]:
    return [key for key in grid.find_swept_keys(space.sampled) if key not in REPLICATE_KEYS]


def _extend_random_sample(space: SweepSpace, override: str) -> tuple[SweepSpace, Axis]:
    """Draw a larger sample with the same seed, of which the existing sample is a prefix."""
    if space.samples is None:
        raise UserError(f"{SAMPLES_KEY} requires a sweep that was sampled. List values instead.")
    sample_count = parse_key_value(override)[1]
    if type(sample_count) is not int or sample_count < space.samples:
        raise UserError(
            f"{SAMPLES_KEY} includes the existing samples, so it must be an integer of at least "
            f"{space.samples}, got {sample_count}."
        )
    keys = _get_sampled_keys(space)
    batch = grid.expand_overrides(space.sampled, space.zipped, sample_count, space.seed)
    axis = [[text for text in overrides if parse_override_key(text) in keys] for overrides in batch]
    return replace(space, samples=sample_count), axis


def _exclude_sampled_values(axis: Axis, sweep: Sweep) -> Axis:
    """Drop values that the random sample contains or draws from, since a sample is not a grid."""
    keys = [parse_override_key(text) for text in axis[0]]
    if not set(keys) <= set(_get_sampled_keys(sweep.space)):
        return axis

    def parse_values(overrides: Iterable[str]) -> tuple[Any, ...]:
        by_key = _index_by_key(overrides)
        return _to_comparable(parse_key_value(by_key[key])[1] for key in keys)

    known_values = {parse_values(job.overrides) for job in sweep.jobs}
    if len(keys) == 1:
        sampled_override = _index_by_key(sweep.space.sampled)[keys[0]]
        if not parse_override(sampled_override).is_interval_sweep():
            known_values |= set(map(parse_values, grid.expand_overrides([sampled_override])))
    return [point for point in axis if parse_values(point) not in known_values]


def _get_fold_value(job: Job) -> dict[str, Any]:
    """Return the job's `data.fold` entry if `data.folds` generated it, and not an override."""
    is_generated = _FOLD_KEY in job.swept_values and _FOLD_KEY not in _index_by_key(job.overrides)
    return {_FOLD_KEY: job.swept_values[_FOLD_KEY]} if is_generated else {}


def _get_job_directory(fold: Job) -> Path:
    """Return the directory of the job that `fold` was expanded from."""
    return fold.run_directory.parent if _get_fold_value(fold) else fold.run_directory


def _reject_custom_target_keys(sweep: Sweep, keys: Iterable[str]) -> None:
    for key in keys:
        if any(f"{key}._target_" in _index_by_key(job.overrides) for job in sweep.jobs):
            raise UserError(f"A sweep with {key}._target_ cannot grow by {key}. Start a new sweep.")


def _build_grid_point(
    job: Job, job_index: int, keys: Sequence[str], composer: JobComposer
) -> _GridPoint:
    """Find the values of `keys` that an existing job trained with, whether swept or not.

    They all become explicit overrides, since another group choice may have other defaults.
    """
    by_key = _index_by_key(job.overrides)
    settings = flatten_settings(job.settings) | composer.get_group_choices(job.overrides)
    values, overrides = {}, list(job.overrides)
    for key in keys:
        if key in by_key and (key in job.swept_values or "${" not in by_key[key]):
            values[key] = parse_key_value(by_key[key])[1]
        elif f"{key}._target_" in by_key:  # The value of a Python object is its label.
            values[key] = job.swept_values[key]
        else:
            values[key] = _get_nested_value(settings, key)
            if key in settings:
                overrides = _merge_overrides(overrides, [to_override(key, values[key])])
    return _GridPoint(values, overrides, job_index)


def _get_nested_value(flat_settings: dict[str, Any], key: str) -> Any:
    """Look up a `key` of any depth in settings flattened to two levels, or return None."""
    parts = key.split(".")
    value = flat_settings.get(".".join(parts[:2]))
    for name in parts[2:]:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _to_comparable(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return a hashable form of `values`, in which 0 equals 0.0."""
    return tuple(v if type(v) in (int, float) else format_swept_value(v) for v in values)


def _find_missing_points(points: Sequence[_GridPoint], axis: Axis) -> list[_GridPoint]:
    """Cross `axis` with each combination of the other keys, and omit existing points."""
    keys = [parse_override_key(text) for text in axis[0]]
    representatives: dict[tuple[Any, ...], _GridPoint] = {}
    for point in points:
        other_values = (value for key, value in point.values.items() if key not in keys)
        representatives.setdefault(_to_comparable(other_values), point)
    grid.validate_job_count(len(representatives) * len(axis))

    known_values, new_points = {_to_comparable(point.values.values()) for point in points}, []
    for point in representatives.values():
        for overrides in axis:
            values = point.values | {k.lstrip("+"): v for k, v in map(parse_key_value, overrides)}
            if (comparable := _to_comparable(values.values())) not in known_values:
                known_values.add(comparable)
                merged = _merge_overrides(point.overrides, overrides)
                new_points.append(_GridPoint(values, merged, point.source_job_index))
    return new_points


def _index_by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {parse_override_key(text): text for text in overrides}


def _merge_overrides(overrides: Sequence[str], new_overrides: Sequence[str]) -> list[str]:
    """Replace or append values. A replaced override keeps its position and its + prefix."""
    new_by_key, old_by_key, merged = _index_by_key(new_overrides), _index_by_key(overrides), []
    for text in overrides:
        if new_text := new_by_key.get(parse_override_key(text)):
            text = f"{text.partition('=')[0]}={new_text.partition('=')[2]}"
        merged.append(text)
    merged += [text for text in new_overrides if parse_override_key(text) not in old_by_key]
    return add_force_add_prefixes(merged)


def _derive_job(source_job: Job, point: _GridPoint, job_index: int, composer: JobComposer) -> Job:
    """Copy `source_job`, replacing only the settings that the new values affect.

    Composing both jobs reveals these settings, including interpolated ones. All others keep their
    stored values, even if a config file or a default has changed since.
    """
    (old_job,) = composer.compose_jobs([source_job.overrides], point.source_job_index)
    (new_job,) = composer.compose_jobs([point.overrides], job_index)
    require_unused_directory(new_job.run_directory)
    stored, old, new = (flatten_settings(job.settings) for job in (source_job, old_job, new_job))
    overridden_keys = _index_by_key(set(point.overrides) - set(source_job.overrides))
    changed_keys = old.keys() - new.keys()
    values = {key: value for key, value in stored.items() if key not in changed_keys}
    for key, value in new.items():
        is_overridden = key in overridden_keys and stored.get(key) != value
        if is_overridden or key not in old or old[key] != value or key == _FOLD_KEY:
            changed_keys.add(key)
            values[key] = value

    settings: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        settings[section] = {**(settings.get(section) or {}), name: value} if name else value
    job = source_job.replace_settings(settings, overridden_keys=changed_keys)
    job.run_directory, job.overrides = new_job.run_directory, new_job.overrides
    job.explicit_keys = new_job.explicit_keys
    if get_source_cache_key(job.config.data) != get_source_cache_key(source_job.config.data):
        job.data_fingerprint = None
    return job
