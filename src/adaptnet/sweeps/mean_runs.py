"""Keeps a TensorBoard run for each setting of a sweep that has several seeds or folds."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from adaptnet.errors import UserError
from adaptnet.inference.model import load_run
from adaptnet.storage import checkpoints, files
from adaptnet.storage.job import format_values_label
from adaptnet.storage.mean_run_log import MeanCurves, delete_mean_run, write_mean_run
from adaptnet.storage.tensorboard_events import get_log_directory
from adaptnet.storage.tensorboard_logger import get_final_score_tag
from adaptnet.storage.torch_archive import read_archive_matrix
from adaptnet.sweeps.ranking import REPLICATE_KEYS, SPLITS, Results, Row, group_by

MEAN_DIRECTORY = "mean"
_DIGESTS_FILE = ".digests.json"  # of the results that each run was written from, by its name
_MAX_POINT_COUNT = 1000  # as many as TensorBoard shows


def update_mean_runs(results: Results) -> None:
    """Write the runs of the settings whose results have changed, and delete those of none."""
    root, rows_by_name = results.folder / MEAN_DIRECTORY, _group_by_run_name(results)
    stored_digests, digests, metric = {}, {}, results.metric
    with suppress(OSError, UserError):
        stored_digests = files.read_json(root / _DIGESTS_FILE)
    if rows_by_name:
        root.mkdir(exist_ok=True)
    for name, rows in rows_by_name.items():
        digests[name] = hashlib.sha256(json.dumps([metric, rows]).encode()).hexdigest()[:16]
        if digests[name] != stored_digests.get(name) or not (root / name).exists():
            _write_setting(results, rows, root / name, metric)
    for directory in {root, *root.glob("*/")} - {root / name for name in digests}:
        delete_mean_run(directory)
    if digests != stored_digests:
        files.write_json(root / _DIGESTS_FILE, digests)


def _get_setting_values(results: Results, row: Row) -> Row:
    return {key: row.get(key) for key in results.keys if key not in REPLICATE_KEYS}


def _group_by_run_name(results: Results) -> dict[str, list[Row]]:
    """Return the jobs of each setting that has several. A sweep's only setting has no name."""
    rows_by_name, used_names = dict[str, list[Row]](), set[str]()
    groups = group_by(results.rows, lambda row: tuple(_get_setting_values(results, row).values()))
    for rows in groups.values():
        if len(rows) > 1:
            label = format_values_label(_get_setting_values(results, rows[0]))
            name = get_log_directory(Path(), label).name
            if name.casefold() in used_names:  # The labels were cut or escaped to the same name.
                name = f"{name} ({len(rows_by_name)})"
            used_names.add(name.casefold())
            rows_by_name[name] = rows
    return rows_by_name


def _write_setting(results: Results, rows: list[Row], log_directory: Path, metric: str) -> None:
    finished = [row for row in rows if row["status"] == "finished"]
    scores: dict[str, float] = {"jobs/finished": len(finished), "jobs/total": len(rows)}
    trained = [row for row in rows if row["status"] in ("finished", "pruned")]
    curves = _aggregate_histories(results.folder, trained)
    for column in rows[0] if len(finished) == len(rows) else ():  # Surviving seeds cannot win.
        split, _, name = column.partition(".")
        values = [row.get(column) for row in rows]
        if split in SPLITS and column not in results.keys and None not in values:
            mean = sum(cast(list[float], values)) / len(values)  # `fmean` raises on overflow.
            scores[get_final_score_tag(split, name, curves.tags if curves else ())] = mean
            if column == metric:
                scores[f"(mean)/{split}_{name}"] = mean
    write_mean_run(log_directory, _get_setting_values(results, rows[0]), curves, scores)


def subsample_positions(positions: np.ndarray) -> np.ndarray:
    """Return evenly spaced elements, with the first and the last, if there are too many to draw."""
    if len(positions) <= _MAX_POINT_COUNT:
        return positions
    return positions[np.linspace(0, len(positions) - 1, _MAX_POINT_COUNT).round().astype(int)]


def _aggregate_histories(sweep_directory: Path, rows: Sequence[Row]) -> MeanCurves | None:
    """Aggregate at the longest job's evaluations. A job that stopped early keeps its last value."""
    longest_first = sorted(rows, key=lambda row: -row["steps"])
    histories = _read_histories(sweep_directory, longest_first)
    if not (first := next(histories, None)):
        return None
    longest, axis = first
    tags = [tag for tag in longest if tag not in ("epoch", "step")]
    x = subsample_positions(np.unique(longest[axis]))

    def interpolate(history: dict[str, np.ndarray]) -> np.ndarray:
        missing = np.full(len(history[axis]), np.nan)
        if np.array_equal(history[axis], x):
            return np.array([history.get(tag, missing) for tag in tags])
        return np.array([np.interp(x, history[axis], history.get(tag, missing)) for tag in tags])

    total = interpolate(longest)
    low, high = total.copy(), total.copy()
    job_count = 1
    with np.errstate(all="ignore"):
        for history, _ in histories:  # One at a time, since there may be thousands.
            values = interpolate(history)
            total += values
            np.minimum(low, values, out=low)
            np.maximum(high, values, out=high)
            job_count += 1
        mean = total / job_count
    return MeanCurves(tags, x, np.stack([mean, low, high]))


def _read_histories(
    sweep_directory: Path, rows: Sequence[Row]
) -> Iterator[tuple[dict[str, np.ndarray], str]]:
    """Yield the `history` and the `curve_axis` of each job whose `last.pt` is readable."""
    for row in rows:
        directory = f"{sweep_directory}/{row['folder']}"
        try:
            last = read_archive_matrix(f"{directory}/{files.LAST_CHECKPOINT_FILE}", "history")
            axis = "step" if last["counts_steps"] else "epoch"
            history = checkpoints.build_history(last)
        except Exception:  # It has an earlier format, or is missing or damaged.
            history = {}
            with suppress(UserError, OSError):
                model = load_run(directory)
                history, axis = model.history(), model.curve_axis
        if history:
            yield history, axis
