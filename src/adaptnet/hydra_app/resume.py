"""`resume` for the command line and for Python: overrides either change jobs or add jobs."""

from collections.abc import Sequence
from pathlib import Path

from adaptnet.errors import UserError
from adaptnet.hydra_app.environment import resolve_stored_variables
from adaptnet.hydra_app.overrides import parse_key_value, parse_override
from adaptnet.hydra_app.sweep_extension import SAMPLES_KEY, extend_sweep, grow_single_run
from adaptnet.storage.job import parse_override_key
from adaptnet.storage.job_source import IN_MEMORY_DATA_NAME
from adaptnet.storage.refit_directory import REFIT_SOURCE_KEY, find_refitted_run
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache, SourceFactory
from adaptnet.sweeps.finalization import SweepResult, resume_sweep
from adaptnet.sweeps.ranking import REPLICATE_KEYS
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.resume import RESUME_OVERRIDABLE_KEYS, ResumeRequest, read_enclosing_sweep
from adaptnet.tuning import search


def resume_with_overrides(
    directory: Path,
    overrides: Sequence[str],
    trust: bool,
    reporter: Reporter,
    source_factory: SourceFactory | None = None,
) -> SweepResult:
    """Resume the run, sweep or tune in `directory`. `source_factory` supplies in-memory data."""
    directory = directory.expanduser().resolve()
    directory = find_refitted_run(directory) or directory
    sweep = read_enclosing_sweep(directory)
    extensions = [text for text in overrides if _is_sweep_extension(text, sweep)]
    changes = [text for text in overrides if text not in extensions]
    request = ResumeRequest(directory, dict(map(parse_key_value, changes)), changes, trust)

    if extensions:
        _require_extensible(extensions[0], sweep, directory)
        sweep = (grow_single_run if sweep.is_single_run else extend_sweep)(sweep, extensions, trust)
    _restore_variables(sweep, trust, reporter)
    is_tune = sweep.is_single_run and "tune" in sweep.jobs[0].settings
    is_in_memory = all(job.config.data.name == IN_MEMORY_DATA_NAME for job in sweep.jobs)
    if source_factory and (is_tune or not is_in_memory):
        raise UserError("x and y apply only to a run or a sweep that train received x and y for.")
    if is_tune:
        return search.resume_tune(sweep.jobs[0], request, reporter)
    return resume_sweep(sweep, request, DatasetCache(source_factory), reporter)


def _restore_variables(sweep: Sweep, trust: bool, reporter: Reporter) -> None:
    """Restore `hydra.job.env_set` only with `trust`, since a variable like LD_PRELOAD runs code."""
    if trust:
        for job in sweep.jobs:
            job.env_variables = resolve_stored_variables(job.unresolved_env_variables)
    elif names := {name for job in sweep.jobs for name in job.unresolved_env_variables}:
        listing = ", ".join(sorted(names))
        reporter.report_message(f"Note: add --trust to set {listing} from hydra.job.env_set.")


def _is_sweep_extension(override: str, sweep: Sweep) -> bool:
    """Return whether `override` adds jobs. A single value does for a replicate or swept key."""
    key = parse_override_key(override)
    if parse_override(override).is_sweep_override() or key == SAMPLES_KEY:
        return True
    is_axis = key in REPLICATE_KEYS or key in sweep.jobs[0].swept_values
    return is_axis and key not in RESUME_OVERRIDABLE_KEYS and not sweep.is_single_run


def _require_extensible(override: str, sweep: Sweep, directory: Path) -> None:
    if sweep.is_single_run and sweep.jobs[0].settings.keys() & {"tune", REFIT_SOURCE_KEY}:
        raise UserError(
            f"{override} would add jobs, but {directory} is a tune or a refit. Start a sweep with "
            "adaptnet train -m."
        )
    if directory != (root := sweep.sweep_directory):
        raise UserError(f"{override} grows a whole sweep, so pass the sweep's directory: {root}")
