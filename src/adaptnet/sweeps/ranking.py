"""A sweep's results table, and the ranking of its settings by their mean over seeds and folds."""

import csv
import io
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from adaptnet import pickling
from adaptnet.config import DataConfig
from adaptnet.config.keys import LOSS_KEYS, is_monitor_comparable
from adaptnet.data.csv_escaping import escape_formula
from adaptnet.data_warnings import suppress_data_warnings
from adaptnet.errors import UserError
from adaptnet.inference.model import Model, load_run
from adaptnet.inference.seed_ensemble import SeedEnsemble
from adaptnet.storage import files
from adaptnet.storage.job import read_metrics
from adaptnet.storage.refit_directory import find_finished_refit
from adaptnet.storage.sweep_manifest import format_swept_value, is_sweep_directory, read_manifest
from adaptnet.training.monitor import Monitor

if TYPE_CHECKING:  # Importing pandas takes 0.3 s, and training does not need it.
    import pandas as pd

Row = dict[str, Any]

REPLICATE_KEYS = ("seed", "data.fold", "data.split_seed", "data.seed")
SPLITS = ("train", "val", "test")
# The default ranking. Lower is better, and the first two do not depend on the training loss.
_DEFAULT_RANKING_COLUMNS = [
    f"{split}.{name}" for split in ("val", "train") for name in ("rmse", "log_loss", "loss")
]
_SCALING_NAMES, _SOURCE_NAMES = ("scaling", "target_scaling"), ("sampler", "arguments")
# SciPy has these, but it is not a dependency, and importing its distributions is slow.
_CRITICAL_T_TABLE = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)
_CRITICAL_T_ASYMPTOTE, _CRITICAL_T_CORRECTION = 1.96, 2.6  # beyond the table, to within 0.01


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def compute_critical_t(degrees_of_freedom: int) -> float:
    """Return the two-sided 5% critical value of Student's t."""
    if degrees_of_freedom <= len(_CRITICAL_T_TABLE):
        return _CRITICAL_T_TABLE[degrees_of_freedom - 1]
    return _CRITICAL_T_ASYMPTOTE + _CRITICAL_T_CORRECTION / degrees_of_freedom


@dataclass(frozen=True)
class ReplicateGroup:
    """Jobs that differ only in seed or fold."""

    values: dict[str, Any]
    rows: list[Row]  # of the finished jobs, best first
    scores: list[float]  # of `rows`
    job_count: int
    unfinished_summary: str = ""  # of the other jobs, such as "2 diverged"
    pruned_cost: float = math.inf  # the mean cost of the pruned jobs when halving stopped them
    sign: int = 1  # -1 if a higher score is better

    @property
    def mean(self) -> float:
        """Infinite if no job finished."""
        return statistics.fmean(self.scores) if self.scores else math.inf

    @property
    def standard_deviation(self) -> float:
        """The standard deviation over seeds and folds, or 0 for a single job."""
        if len(self.scores) < 2:
            return 0.0
        return statistics.stdev(self.scores) if math.isfinite(self.mean) else math.nan

    @property
    def cost(self) -> float:
        """The mean, with the sign for which lower is better."""
        return self.sign * self.mean if self.scores else math.inf

    def is_significantly_worse_than(self, other: "ReplicateGroup") -> bool | None:
        """Run a t-test at 5%, paired by seed and fold. Return None with fewer than two pairs."""
        scores, others = self._get_scores_by_replicate(), other._get_scores_by_replicate()
        gaps = [self.sign * (scores[key] - others[key]) for key in scores if key in others]
        if len(gaps) < 2 or not math.isfinite(sum(gaps)):
            return None
        standard_error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        return statistics.fmean(gaps) > compute_critical_t(len(gaps) - 1) * standard_error

    def _get_scores_by_replicate(self) -> dict[tuple[Any, ...], float]:
        replicates = (tuple(row.get(key) for key in REPLICATE_KEYS) for row in self.rows)
        return dict(zip(replicates, self.scores, strict=True))


@dataclass(frozen=True)
class Results:
    """A sweep's results, as `model.sweep` holds them. `rows` has one row for each job."""

    folder: Path
    keys: list[str]  # the swept keys
    rows: list[Row]
    in_time_order: frozenset[str] = frozenset()  # the directory names of folds with data.split=time
    monitor: Monitor | None = None  # None ranks by RMSE or log loss
    trust: bool = field(default=False, compare=False)  # whether the models may run custom code
    incomparable_keys: tuple[str, ...] = ()  # the swept keys that change what `metric` measures

    def __reduce__(self) -> tuple[Any, ...]:
        record = {
            "format": files.FORMAT_VERSION,
            "folder": str(self.folder),
            "keys": self.keys,
            "rows": self.rows,
            "in_time_order": sorted(self.in_time_order),
            "monitor": self.monitor and asdict(self.monitor),
            "trust": self.trust,
            "incomparable_keys": self.incomparable_keys,
        }
        return pickling.restore, ("results", record)

    @classmethod
    def from_pickle(cls, record: dict[str, Any]) -> Self:
        files.validate_format_version(record, "The pickled sweep")
        directory, time_folds = Path(record["folder"]), frozenset(record["in_time_order"])
        monitor = record["monitor"] and Monitor(**record["monitor"])
        options = monitor, record["trust"], tuple(record.get("incomparable_keys", ()))
        return cls(directory, record["keys"], record["rows"], time_folds, *options)

    @property
    def finished_rows(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == "finished"]

    @property
    def metric(self) -> str:
        """The column that ranks the jobs. It never comes from the test split."""
        finished, columns = self.finished_rows, _DEFAULT_RANKING_COLUMNS
        if self.monitor:
            columns = [f"{split}.{self.monitor.metric}" for split in ("val", "train")]
        return next(name for name in columns if all(name in row for row in finished))

    @property
    def sign(self) -> int:
        """1 if a lower `metric` is better, and -1 if a higher one is."""
        return -1 if self.monitor and self.monitor.mode == "max" else 1

    def compute_costs(self, rows: Iterable[Row], metric: str) -> list[float]:
        """Return each row's `metric`, with the sign for which lower is better."""
        scores = (row.get(metric) for row in rows)
        return [math.inf if score is None else self.sign * score for score in scores]

    def ranking(self) -> list[ReplicateGroup]:
        """Return the settings, best first. Those with any unfinished job come last."""
        metric, keys = self.metric, [key for key in self.keys if key not in REPLICATE_KEYS]
        groups, sign = [], self.sign
        for setting, rows in group_by(self.rows, lambda row: tuple(map(row.get, keys))).items():
            finished = [row for row in rows if row["status"] == "finished"]
            finished.sort(key=lambda row: self.compute_costs([row], metric))
            scores = [sign * cost for cost in self.compute_costs(finished, metric)]
            summary = format_status_counts([row for row in rows if row["status"] != "finished"])
            pruned = self.compute_costs((row for row in rows if row["status"] == "pruned"), metric)
            cost = statistics.fmean(pruned) if pruned else math.inf
            values = dict(zip(keys, setting, strict=True))
            groups.append(ReplicateGroup(values, finished, scores, len(rows), summary, cost, sign))
        return sorted(groups, key=lambda g: (bool(g.unfinished_summary), g.cost, g.pruned_cost))

    def list_comparable_rankings(self) -> list[list[ReplicateGroup]]:
        """Split `ranking` by the values of `incomparable_keys`, in the order of the sweep."""

        def get_values(values: Mapping[str, Any]) -> tuple[Any, ...]:
            return tuple(map(values.get, self.incomparable_keys))

        rankings = group_by(self.ranking(), lambda group: get_values(group.values))
        return [rankings[values] for values in dict.fromkeys(map(get_values, self.rows))]

    def list_ranked_settings(self) -> list[tuple[int | None, ReplicateGroup, ReplicateGroup]]:
        """Return (rank, setting, best comparable setting). An incomparable one has no rank."""
        return [
            (None if self.incomparable_keys and len(ranking) == 1 else rank, group, ranking[0])
            for ranking in self.list_comparable_rankings()
            for rank, group in enumerate(ranking, 1)
        ]

    def format_incomparability(self) -> str:
        return (
            f"No setting is the best, since {self.metric} measures something else for each value "
            f"of {' and '.join(self.incomparable_keys)}. To rank them all, set trainer.monitor to "
            "a metric or a term of the objective that means the same in every job."
        )

    def get_best_row(self) -> Row:
        """Return the best job of the best setting."""
        if not self.finished_rows:
            raise UserError(f"No job of the sweep in {self.folder} has finished. See results.csv.")
        return self._drop_earlier_folds(self.ranking()[0].rows)[0]

    def _drop_earlier_folds(self, rows: list[Row]) -> list[Row]:
        """Keep only the latest of time-ordered folds, since the others lack the recent rows."""
        if not self.is_time_fold(rows[0]):
            return rows
        latest = max(row["data.fold"] for row in rows)
        return [row for row in rows if row["data.fold"] == latest]

    def is_time_fold(self, row: Row) -> bool:
        return "data.fold" in self.keys and row["folder"] in self.in_time_order

    def get_served_run_directory(self) -> Path:
        """Return the directory of the model that `load` gives: the best job, or its refit."""
        name = self.get_best_row()["folder"]
        return find_finished_refit(self.folder, name) or self.folder / name

    def compute_mean_val_scores(self) -> dict[str, float | None]:
        """Average the best setting's seeds and folds. A mean is None if any job lacks the score."""
        rows, means = self.ranking()[0].rows, {}
        for column in rows[0]:
            if column.startswith("val."):
                scores: list[Any] = [row.get(column) for row in rows]
                name = column.removeprefix("val.")
                means[name] = None if None in scores else statistics.fmean(scores)
        return means

    @property
    def columns(self) -> list[str]:
        names = (name for row in self.finished_rows + self.rows for name in row)
        return list(dict.fromkeys(["job", "status", *self.keys, *names]))

    def results(self) -> "pd.DataFrame":
        """Return a row for each job, as in `results.csv`."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=self.columns)

    def curves(self) -> "pd.DataFrame":
        """Return a row for each job and evaluation: swept keys, `epoch`, `step` and tags."""
        import pandas as pd

        labels, frames = ["job", "status", *self.keys], []
        for row in self.rows:
            if history := load_history(self.folder / row["folder"]):
                frames.append(pd.DataFrame({name: row.get(name) for name in labels} | history))
        if not frames:
            return pd.DataFrame(columns=[*labels, "epoch", "step"])
        return pd.concat(frames, ignore_index=True)

    def ensemble(self, values: Mapping[str, Any] | None = None) -> SeedEnsemble:
        """Load the finished seeds and folds of the best setting, as one model.

        Args:
            values: Values of swept keys that the setting must have, such as `{"model.width": 32}`.
        """
        groups, values = self.ranking(), dict(values or {})
        for key, value in values.items():
            if groups and key not in groups[0].values:
                keys = ", ".join(groups[0].values) or "none"
                raise UserError(f"{key} does not vary between the settings. These do: {keys}.")
            groups = [g for g in groups if g.values[key] in (value, format_swept_value(value))]
        if not groups or not groups[0].rows:
            raise UserError(f"No finished job has {values}. See {self.folder / 'results.csv'}.")
        rows = self._drop_earlier_folds(groups[0].rows)
        return SeedEnsemble([load(self.folder / row["folder"], self.trust) for row in rows])

    def write_csv(self) -> None:
        columns, text = self.columns, io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(_escape_cell, columns))
        for row in self.rows:
            nulls = {key: "null" for key in self.keys if row.get(key, "") is None}
            writer.writerow(_escape_cell(nulls.get(name, row.get(name))) for name in columns)
        files.write_atomically(self.folder / files.RESULTS_FILE, text.getvalue())


def _escape_cell(value: Any) -> Any:
    return escape_formula(value) if isinstance(value, str) else value


def format_status_counts(rows: list[Row]) -> str:
    """Return a text such as "3 finished, 1 diverged"."""
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def load(folder: str | PathLike[str], trust: bool = False) -> Model:
    """Load the model of a run, of a tune, or of a sweep's best setting by validation.

    Args:
        folder: The output directory of the run, tune or sweep.
        trust: Whether a custom module or activation may be imported, which runs its code.
    """
    directory = Path(folder).expanduser()
    if is_sweep_directory(directory):
        results = read_results(directory)
        model = load_run(results.get_served_run_directory(), trust)
        model.sweep = replace(results, trust=trust)
        if model.folder == directory / files.REFIT_DIRECTORY:
            scored = read_metrics(directory / results.get_best_row()["folder"])
            _inherit_held_out_scores(model, scored | {"val": results.compute_mean_val_scores()})
    else:
        model = load_run(find_finished_refit(directory) or directory, trust)
        if model.folder != directory:
            _inherit_held_out_scores(model, read_metrics(directory))
    return finish_loading(model)


def _inherit_held_out_scores(refit: Model, scored_metrics: dict[str, Any]) -> None:
    """Add the scores of the splits that `refit` has trained on."""
    for split in ("val", "test"):
        if scores := scored_metrics.get(split):
            refit.metrics.setdefault(split, scores)


def finish_loading(model: Model) -> Model:
    """Import the model's custom code, and compute any calibration that it was saved without."""
    if model.custom_code:  # Check `trust` and import now, before the working directory changes.
        model.to_torch()
    if model.needs_probability_map and not model.calibration:
        with suppress(UserError), suppress_data_warnings():  # Predicting then warns.
            model.calibrate_from_data()
    return model


def load_history(run_directory: Path) -> dict[str, np.ndarray]:
    """Return a job's `Model.history`, which is empty if the job saved no model."""
    has_model = (run_directory / files.BEST_CHECKPOINT_FILE).exists()
    return load_run(run_directory).history() if has_model else {}


def read_results(sweep_directory: str | PathLike[str]) -> Results:
    entries = read_manifest(Path(sweep_directory))["jobs"]
    metrics = [read_metrics(Path(sweep_directory, entry["folder"])) for entry in entries]
    return build_results(Path(sweep_directory), entries, metrics)


def build_results(
    sweep_directory: Path, entries: list[dict[str, Any]], job_metrics: list[dict[str, Any]]
) -> Results:
    """Build the table from the manifest's job `entries` and each job's `metrics.json`."""
    rows, in_time_order = [], set()
    for entry, metrics in zip(entries, map(dict, job_metrics), strict=True):
        name, data = entry["folder"], entry["settings"].get("data", {})
        if data.get("split") == "time" and data.get("folds"):
            in_time_order.add(name)
        row = {"job": int(name) if name.isdecimal() else name, **entry["varied"]}
        scores = {split: metrics.pop(split, None) or {} for split in SPLITS}
        row |= {key: value for key, value in metrics.items() if not isinstance(value, dict)}
        row.pop("target", None)  # The compiler's, which a reader would take for the data's.
        for split in SPLITS:
            row |= {f"{split}.{metric}": score for metric, score in scores[split].items()}
        rows.append({**row, "folder": name})
    keys = dict.fromkeys(key for entry in entries for key in entry["varied"])
    monitor = _get_shared_monitor(entries, job_metrics, set(keys))
    results = Results(sweep_directory, list(keys), rows, frozenset(in_time_order), monitor)
    return replace(results, incomparable_keys=_list_incomparable_keys(results, entries))


def _list_incomparable_keys(results: Results, entries: list[dict[str, Any]]) -> tuple[str, ...]:
    if not results.finished_rows or results.monitor:
        return ()
    sections: tuple[str, ...] = ()
    if results.metric.endswith(".loss"):
        sections = (*LOSS_KEYS, *(f"data.{name}" for name in (*_SCALING_NAMES, *_SOURCE_NAMES)))
    elif any(entry["settings"].get("data", {}).get("sampler") for entry in entries):
        sections = tuple(f"data.{name}" for name in _SOURCE_NAMES)  # Each has its own val rows.
    prefixes = tuple(f"{section}." for section in sections)
    keys = (key for key in results.keys if f"{key}.".startswith(prefixes))
    return tuple(key for key in keys if len({row.get(key) for row in results.rows}) > 1)


def _get_shared_monitor(
    entries: list[dict[str, Any]], job_metrics: list[dict[str, Any]], swept_keys: set[str]
) -> Monitor | None:
    """Return the monitor of all the scored jobs, if its values can be compared between them."""
    monitors = [metrics.get("monitor") for metrics in job_metrics if "train" in metrics]
    if not monitors or not monitors[0] or any(other != monitors[0] for other in monitors):
        return None
    # A rung of halving and a trial of a search see only some of the jobs, but all swept keys.
    if not is_monitor_comparable(monitors[0]["metric"], swept_keys):
        return None
    if monitors[0]["metric"] == "loss":
        definitions = {describe_loss(entry["settings"]) for entry in entries}
        if len(definitions) > 1:
            return None
    return Monitor(**monitors[0])


def describe_loss(settings: Mapping[str, Any]) -> str:
    """Return a text that is equal for jobs whose losses can be compared."""
    trainer, data = settings.get("trainer", {}), settings.get("data", {})
    scaling = DataConfig(**{key: data[key] for key in _SCALING_NAMES if key in data})
    values = [trainer.get(key.removeprefix("trainer.")) or None for key in LOSS_KEYS]
    values += [data.get(name) or None for name in _SOURCE_NAMES]
    return repr([*values, scaling.should_scale_targets])
