"""Formats the summaries that are printed before and after training."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adaptnet.memory import format_bytes
from adaptnet.models.coefficients import format_equations
from adaptnet.reporting.formatting import format_count
from adaptnet.reporting.terminal import verdict
from adaptnet.storage.files import RESULTS_FILE
from adaptnet.storage.job import Job
from adaptnet.storage.job_source import IN_MEMORY_DATA_NAME
from adaptnet.storage.resume_hints import format_retry_hint, format_shell_path
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.sweeps.job_results import build_results_table
from adaptnet.sweeps.planner import PlannedPack, ValidatedJobs
from adaptnet.sweeps.ranking import SPLITS, Results, format_status_counts
from adaptnet.sweeps.runner import DryRunPlan
from adaptnet.sweeps.unused_keys import build_standalone_overrides

_MAX_LISTED_SETTINGS, _MAX_LISTED_DATASETS, _MAX_LISTED_EQUATIONS = 15, 3, 5
_MAX_LISTED_EPOCHS = 4
_EARLY_STOPPING_MESSAGE = (
    "Early stopping ended it, as the validation score had stopped improving. "
    "trainer.patience=null turns that off."
)
_SIGNIFICANCE_LABELS = {True: "worse", False: "within noise", None: ""}


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _format_preamble(validated_jobs: ValidatedJobs) -> list[str]:
    descriptions = list(dict.fromkeys(validated_jobs.data_descriptions))
    return [*descriptions[:_MAX_LISTED_DATASETS], *validated_jobs.messages]


def format_start_summary(sweep: Sweep, jobs: ValidatedJobs, packs: Sequence[PlannedPack]) -> str:
    placements = " and ".join(sorted({pack.placement.label for pack in packs}))
    job_count = sum(len(pack.jobs) for pack in packs)
    counts = f"{format_count(job_count, 'job')} as {format_count(len(packs), 'pack')}"
    workload = packs[0].network_label if sweep.is_single_run else counts
    line = f"Training {workload} on {placements}, in {format_shell_path(sweep.sweep_directory)}"
    return "\n".join([*_format_preamble(jobs), line])


def format_dry_run_plan(plan: DryRunPlan) -> str:
    sweep, packs = plan.sweep, plan.packs
    lines = _format_preamble(plan.validated_jobs)
    for job, cause in plan.validated_jobs.unreadable_jobs:
        lines.append(f"Job {sweep.get_job_name(job)} would fail: {cause}")
    pack_indices = {job.run_directory: i for i, pack in enumerate(packs) for job in pack.jobs}
    job_rows = [
        (sweep.get_job_name(job), pack_indices.get(job.run_directory, "-"), job.label)
        for job in sweep.jobs
    ]
    lines += [format_table([("job", "pack", "settings"), *job_rows]), ""]
    pack_rows = [
        (i, len(p.jobs), p.network_label, p.placement.label, format_bytes(p.total_bytes))
        for i, p in enumerate(packs)
    ]
    lines += [format_table([("pack", "jobs", "network", "device", "memory"), *pack_rows]), ""]
    peak_bytes = sum(sorted(pack.total_bytes for pack in packs)[-plan.worker_count :])
    counts = f"{format_count(len(sweep.jobs), 'job')} in {format_count(len(packs), 'pack')}"
    lines.append(
        f"{counts}, {plan.worker_count} at a time, need about {format_bytes(peak_bytes)} of memory "
        "beside the data. Nothing was trained."
    )
    return "\n".join(lines)


def format_final_summary(result: SweepResult) -> str:
    if not result.sweep.is_single_run:
        return _format_sweep_summary(result)
    if result.is_successful:
        return _format_run_summary(result)
    return format_retry_hint(result.sweep.sweep_directory, result.sweep.jobs[0].config)


def _format_mean_and_std(values: Iterable[float | None]) -> str:
    numbers = np.array(list(values), dtype=float)
    if not np.isfinite(numbers).all():  # An extreme test row can make a score overflow.
        return "not finite"
    if len(numbers) == 1:
        return f"{numbers[0]:.5g}"
    with np.errstate(over="ignore", invalid="ignore"):
        return f"{numbers.mean():.5g} ± {float(f'{numbers.std(ddof=1):.2g}'):g}"


def _format_scores_table(metrics: dict[str, Any]) -> str:
    names, rows = list(metrics["train"]), []
    for split in SPLITS:
        if scores := metrics.get(split):
            rows.append((split, *(_format_mean_and_std([scores.get(name)]) for name in names)))
    return format_table([("", *names), *rows])


def _format_verdict(result: SweepResult, served_job: Job) -> list[str]:
    if result.verdict is None:
        return []
    is_tune = "tune" in served_job.settings
    is_linear = served_job.config.model.is_linear and not is_tune
    name = "model" if is_linear else "ensemble" if is_tune else "network"
    table = format_table(verdict.build_score_rows(result.verdict, name))
    conclusion = verdict.format_conclusion(result.verdict, name, is_linear)
    lines = ["", table, conclusion]
    if new := result.verdict.get("new_entities"):
        lines += ["", format_table(verdict.build_score_rows(new, f"{name}, trained without them"))]
        if "target_leak" not in result.verdict:
            lines.append(verdict.format_conclusion(new, name, is_linear))
    lines += [f"Note: {note}" for note in result.verdict["notes"]]
    if class_rows := verdict.build_class_rows(result.verdict):
        lines += ["", format_table(class_rows)]
    return [*lines, *verdict.format_details(result.verdict), ""]


def _format_run_headline(job: Job, metrics: dict[str, Any]) -> str:
    if "members" in metrics:
        rows = format_count(metrics["val_rows"], "row") if "val_rows" in metrics else "folds"
        return (
            f"Saved an ensemble of {format_count(len(metrics['members']), 'network')}. "
            f"Its val scores come from {rows} that had no say in choosing it."
        )
    if job.config.is_closed_form:
        return "Solved exactly."
    epochs, steps = format_count(metrics["epochs"], "epoch"), format_count(metrics["steps"], "step")
    parameters, epoch = format_count(metrics["parameters"], "parameter"), metrics["best_epoch"]
    return f"Finished after {epochs} ({steps}). Kept the {parameters} of epoch {epoch}."


def _format_equations(metrics: dict[str, Any]) -> list[str]:
    equations = format_equations(metrics.get("coefficients") or {})
    return [f"  {equation}" for equation in equations[:_MAX_LISTED_EQUATIONS]]


def _format_refit(result: SweepResult) -> list[str]:
    if not (refit := result.refit_result):
        return []
    if refit.status != "finished":
        return ["The refit did not finish, so predictions come from the model that was scored."]
    epochs, scored = format_count(refit.metrics["epochs"], "epoch"), "test" in refit.metrics
    rows = "all rows outside the test set" if scored else "all rows, after scoring"
    length = (
        "" if refit.job.config.is_closed_form or "members" in refit.metrics else f" for {epochs}"
    )
    path = format_shell_path(refit.job.run_directory)
    lines = [f"Trained again{length} on {rows}. Predictions come from {path}."]
    if scored:
        lines.append(_format_scores_table(refit.metrics))
    return lines + _format_equations(refit.metrics)


def _format_run_summary(result: SweepResult) -> str:
    job, metrics = result.job_results[0].job, result.job_results[0].metrics
    lines = [_format_run_headline(job, metrics), _format_scores_table(metrics)]
    if "members" not in metrics:
        if reason := metrics.get("stopped_by"):
            is_early_stop = reason == "patience"
            lines.insert(1, _EARLY_STOPPING_MESSAGE if is_early_stop else "A callback stopped it.")
        lines += _format_equations(metrics)
    lines += [*_format_refit(result), *_format_verdict(result, job)]
    return "\n".join([*lines, _format_output_paths(job.run_directory)])


def _format_sweep_summary(result: SweepResult) -> str:
    sweep, directory = result.sweep, result.sweep.sweep_directory
    results = build_results_table(directory, result.job_results)
    lines = [f"{format_count(len(results.rows), 'job')}: {format_status_counts(results.rows)}."]
    lines += [_format_ranking_table(results), *_format_halving_summary(sweep, results)]
    if results.incomparable_keys:
        served = format_shell_path(results.get_served_run_directory())
        lines += _format_refit(result)
        lines += [results.format_incomparability(), f"Loading the sweep gives the job {served}."]
    elif results.finished_rows:
        lines += _format_best_job(result, results)
    job_results = [*result.job_results, result.refit_result]
    if any(job_result and not job_result.is_completed for job_result in job_results):
        lines.append(format_retry_hint(directory, *(job.config for job in sweep.jobs)))
    lines.append(f"Results:     {format_shell_path(directory / RESULTS_FILE)}")
    return "\n".join([*lines, _format_output_paths(directory)])


def _format_halving_summary(sweep: Sweep, results: Results) -> list[str]:
    """Return one line, or none if no job was pruned."""
    epochs = Counter(row["epochs"] for row in results.rows if row["status"] == "pruned")
    if not sweep.halving or not epochs:
        return []
    if len(epochs) <= _MAX_LISTED_EPOCHS:
        counts = ", ".join(f"{epochs[epoch]:,} after epoch {epoch:,}" for epoch in sorted(epochs))
    else:
        counts = f"{epochs.total():,} between epochs {min(epochs):,} and {max(epochs):,}"
    steps = sum(row.get("steps", 0) for row in results.rows)
    return [f"Halving by {sweep.halving.factor} pruned {counts}. All jobs took {steps:,} steps."]


def _format_best_job(result: SweepResult, results: Results) -> list[str]:
    sweep, refit, lines = result.sweep, result.refit_result, _format_refit(result)
    best_job = sweep.get_job_by_name(results.get_best_row()["folder"])
    served_job = refit.job if refit and refit.status == "finished" else best_job
    lines += _format_verdict(result, served_job)
    if best_job.config.data.name != IN_MEMORY_DATA_NAME and not _has_unimportable_code(best_job):
        command = shlex.join([*sweep.command, *build_standalone_overrides(best_job)])
        lines.append(f"Rerun the best: {command}")
    return [*lines, f"Best job:    {format_shell_path(served_job.run_directory)}"]


def _has_unimportable_code(job: Job) -> bool:
    """Return whether some of the job's custom code exists only in the calling Python process."""
    return any("#" in name or name.startswith("__main__.") for name in job.config.custom_code_paths)


def _format_ranking_table(results: Results) -> str:
    metric, ranked = results.metric, results.list_ranked_settings()
    top, rest = ranked[:_MAX_LISTED_SETTINGS], [x for _, x, _ in ranked[_MAX_LISTED_SETTINGS:]]
    finished = [row for _, group, _ in top for row in group.rows]
    columns = [metric, metric.replace("log_loss", "accuracy")]
    if not any(map(results.is_time_fold, finished)):  # Early folds end long before the test rows.
        columns.append("test." + metric.partition(".")[2])
    columns = [c for c in dict.fromkeys(columns) if finished and all(c in row for row in finished)]
    rows = []
    for rank, group, best in top:
        scores = ["-"] * len(columns)
        if group.rows:
            scores = [_format_mean_and_std(row[name] for row in group.rows) for name in columns]
        jobs = f"{len(group.rows)}/{group.job_count}"
        if group.unfinished_summary:
            jobs += f", {group.unfinished_summary}"
        is_worse = None if group is best else group.is_significantly_worse_than(best)
        values = ("null" if value is None else value for value in group.values.values())
        rows.append((rank or "", *values, *scores, jobs, _SIGNIFICANCE_LABELS[is_worse]))
    significance_heading = "against the best" if any(row[-1] for row in rows) else ""
    text = format_table([("", *top[0][1].values, *columns, "jobs", significance_heading), *rows])
    if rest:
        text += f"\n  and {len(rest):,} more"
    if unfinished_count := sum(not group.rows for group in rest):
        text += f", {unfinished_count:,} of them with no finished job"
    return text


def _format_output_paths(output_directory: Path) -> str:
    path = format_shell_path(output_directory)
    return f"Folder:      {path}\nTensorBoard: tensorboard --logdir {path}"
