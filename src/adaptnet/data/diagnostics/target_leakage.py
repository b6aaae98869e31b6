"""Finds the input columns that alone determine a target, which suggests that they leak it."""

from collections.abc import Sequence

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.grouping.id_patterns import NameKind, classify_name
from adaptnet.data.source import DataSource, gather_submatrix, sample_indices
from adaptnet.errors import format_list

# A column's error is that of predicting each row's target by its neighbor's in that column,
# relative to predicting it by a random row's. A regression's error is the squared rank difference.
_MAX_CLASS_ERROR, _MAX_RANK_ERROR = 0.02, 5e-4
_SCREENING_ROW_COUNT, _MAX_SCREENING_ERROR, _SAMPLE_ROW_COUNT = 128, 0.15, 4000
_MIN_ROW_COUNT, _MIN_MINORITY_COUNT = 40, 10
_MAX_EXAMINED_TARGETS, _MAX_CANDIDATE_COUNT = 8, 64


def get_target_leak_warning(
    source: DataSource,
    rows: np.ndarray,
    columns: Sequence[int],
    is_regression: bool,
    config: DataConfig,
) -> str | None:
    """Return a warning that names those of the input `columns` that alone determine a target.

    Args:
        source: The table or arrays.
        rows: Independent rows of `source.main`: no two are copies or belong to one entity.
        columns: Indices into `source.columns`. A model's only input is never reported.
        is_regression: Whether the targets are quantities.
        config: The options that the warning's override extends.
    """
    if not source.is_tabular or len(columns) < 2 or len(rows) < _MIN_ROW_COUNT:
        return None
    for target, y in zip(source.targets[:_MAX_EXAMINED_TARGETS], source.main.y.T, strict=False):
        indices = _find_determining_columns(source, rows, y, columns, is_regression)
        names = [source.columns[index].name for index in indices]
        if is_regression:  # A smooth series is a function of its time.
            pairs = zip(names, indices, strict=True)
            names = [name for name, index in pairs if not _is_time_column(source, index, config)]
        if names:
            fix = "remove it from the inputs"
            if source.is_table:
                fix = f"add {config.format_append_override('ignore', *names)}"
            subject = format_list(list(map(repr, names))) + (" each" if len(names) > 1 else "")
            return (
                f"{subject} alone determine{'' if len(names) > 1 else 's'} {target.name!r}, so the "
                "scores say nothing about the model. If that is recorded with or after the "
                f"outcome, {fix}"
            )
    return None


def _is_time_column(source: DataSource, index: int, config: DataConfig) -> bool:
    column = source.columns[index]
    is_split_column = config.split == "time" and column.name == config.split_column
    return is_split_column or column.kind == "date" or classify_name(column.name) == NameKind.TIME


def _find_determining_columns(
    source: DataSource, rows: np.ndarray, y: np.ndarray, columns: Sequence[int], is_regression: bool
) -> list[int]:
    sample = _sample_rows(rows, y, is_regression)
    _, codes, counts = np.unique(y[sample], return_inverse=True, return_counts=True)
    if len(sample) - counts.max() < _MIN_MINORITY_COUNT:
        return []
    targets = (np.cumsum(counts) - counts / 2)[codes] if is_regression else codes
    candidates = np.array(columns)
    final_error = _MAX_RANK_ERROR if is_regression else _MAX_CLASS_ERROR
    for count, max_error in ((_SCREENING_ROW_COUNT, _MAX_SCREENING_ERROR), (None, final_error)):
        x = gather_submatrix(source.main.x, sample[:count], candidates.tolist())
        is_nominal = np.array([source.columns[index].kind == "category" for index in candidates])
        errors = _compute_neighbor_errors(x, is_nominal, targets[:count], is_regression)
        best = np.argsort(errors, kind="stable")[:_MAX_CANDIDATE_COUNT]
        # A category with many levels has too few pairs to be screened, so its error is NaN.
        is_retained = ~(errors[best] > max_error) if count else errors[best] <= max_error
        candidates = np.sort(candidates[best[is_retained]])
        if not len(candidates):
            break
    return candidates.tolist()


def _sample_rows(rows: np.ndarray, y: np.ndarray, is_regression: bool) -> np.ndarray:
    """Return a shuffled sample, in which at most half of the rows have the most frequent class."""
    sample = rows[sample_indices(len(rows), _SAMPLE_ROW_COUNT)]
    rng = np.random.default_rng(0)
    if not is_regression:
        labels, counts = np.unique(y[sample], return_counts=True)
        if 2 * counts.max() > len(sample):
            is_mode = y[rows] == labels[counts.argmax()]
            minority, majority = rows[~is_mode], rows[is_mode]
            minority = minority[sample_indices(len(minority), _SAMPLE_ROW_COUNT // 2)]
            majority_count = max(len(minority), _SCREENING_ROW_COUNT)
            sample = np.append(minority, majority[sample_indices(len(majority), majority_count)])
    return rng.permutation(sample)


def _compute_neighbor_errors(
    x: np.ndarray, is_nominal: np.ndarray, targets: np.ndarray, is_regression: bool
) -> np.ndarray:
    """Return each column's relative error, for shuffled rows with ranks or classes as `targets`."""

    def compute_distances(ordered: np.ndarray) -> np.ndarray:
        return np.diff(ordered) ** 2 if is_regression else np.diff(ordered) != 0

    values = np.nan_to_num(x.T.astype(np.float64, order="C"), nan=np.inf, copy=False)
    order = np.argsort(values, kind="stable")
    distances = compute_distances(targets[order])
    ascending = np.take_along_axis(values, order, axis=1)
    is_pair = ~is_nominal[:, None] | (ascending[:, 1:] == ascending[:, :-1])
    # A monotonic function has this error, from the steps between its values.
    floor = np.where(is_nominal, 0, compute_distances(np.sort(targets)).sum())
    expected = compute_distances(targets).sum()
    pair_fraction = is_pair.mean(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = ((distances * is_pair).sum(axis=1) - floor) / (pair_fraction * expected - floor)
    return np.where(pair_fraction > 0.5, errors, np.nan)
