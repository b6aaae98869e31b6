"""Arrays that reach a module as they are: with their dtype and shape, and nothing scaled."""

from dataclasses import replace

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.dataset import Dataset, Split
from adaptnet.data.encoder import Encoder, Input
from adaptnet.data.row_selection import select_rows
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import DataSource, RawRows, TensorFormat, sample_indices
from adaptnet.data.target_transforms import fit_targets
from adaptnet.data_warnings import emit_data_warnings
from adaptnet.errors import UserError
from adaptnet.memory import require_memory

_MAX_DESCRIBED_CELLS = 2**20


def prepare_raw_dataset(source: DataSource, config: DataConfig, dtype: str) -> Dataset:
    """Split the rows. Each is stored flat in `dtype`, and restored for the module."""
    parts = [part for part in (source.main, source.val, source.test) if part is not None]
    for part in parts:
        validate_integer_magnitude(part.x, source.input_format, dtype, "x")
        validate_integer_magnitude(part.y, source.target_format, dtype, "y")
    finite = {
        name: part and replace(part, y=np.nan_to_num(part.y, posinf=0, neginf=0))
        for name, part in (("main", source.main), ("val", source.val), ("test", source.test))
    }
    messages: list[str] = []  # An objective may mask NaN targets, so their rows stay.
    rows = select_rows(replace(source, **finite), config, messages)  # type: ignore[arg-type]
    emit_data_warnings(messages)
    width, is_float = len(source.columns), not (source.input_format and source.input_format.dtype)
    byte_count = sum(map(len, parts)) * (width + 1 + len(source.targets)) * np.dtype(dtype).itemsize
    require_memory(byte_count, "Storing the rows", "Use fewer rows.")
    weight = select_weights(source.main.weight, rows.train)
    unscaled = replace(config, scaling="none", target_scaling="none")
    encoder = Encoder(
        rows.task,
        _describe_inputs(source, rows.train),
        source.targets,
        tuple(range(len(rows.classes))),
        np.zeros(width),
        np.ones(width),
        np.full(width, is_float),
        **fit_targets(rows.task, rows.train_targets, weight, rows.classes, unscaled, False),
        input_format=source.input_format,
        target_format=source.target_format,
    )

    def create_split(
        part: RawRows | None, indices: np.ndarray, y: np.ndarray | None = None
    ) -> Split:
        part, offset = (source.main, 0) if part is None else (part, len(source.main))
        design = np.ones((len(indices), width + 1), dtype)
        design[:, :-1], y = part.x[indices], part.y[indices] if y is None else y
        weight = select_weights(part.weight, indices)
        if weight is None and source.main.weight is not None:
            weight = np.ones(len(indices))
        if rows.task == "classification":
            return Split(design, y[:, 0].astype(np.int64), indices + offset, weight)
        return Split(design, y.astype(dtype), indices + offset, weight, y)

    train = create_split(None, rows.train, rows.train_targets if config.label_noise else None)
    splits = train, create_split(source.val, rows.val), create_split(source.test, rows.test)
    description = "; ".join([_describe_rows(source, config, splits), *messages])
    return Dataset(*splits, encoder, source.fingerprint, description)


def _describe_inputs(source: DataSource, rows: np.ndarray) -> tuple[Input, ...]:
    """Record each element's range and mean, for figures and explanations. Nothing is imputed."""
    max_count = _MAX_DESCRIBED_CELLS // len(source.columns) + 1
    x = source.main.x[rows[sample_indices(len(rows), max_count)]].astype(float)
    x = np.nan_to_num(x, posinf=0, neginf=0)
    statistics = zip(source.columns, x.min(0), x.max(0), x.mean(0), strict=True)
    return tuple(
        Input(column.name, start=index, low=float(low), high=float(high), fill=(float(mean),))
        for index, (column, low, high, mean) in enumerate(statistics)
    )


def validate_integer_magnitude(
    values: np.ndarray, row_format: TensorFormat | None, dtype: str, name: str
) -> None:
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    if (
        row_format
        and row_format.dtype
        and not -limit <= int(values.min(initial=0)) <= int(values.max(initial=0)) <= limit
    ):
        raise UserError(
            f"{name} has integers beyond ±{limit:,}, the limit for raw data in {dtype}. Renumber "
            "them from 0, or use trainer.dtype=float64."
        )


def _describe_rows(source: DataSource, config: DataConfig, splits: tuple[Split, ...]) -> str:
    pairs = ("x", source.input_format), ("y", source.target_format)
    tensors = [
        f"{name} of {x.dtype or 'float'} {x.format_shape('batch')}" for name, x in pairs if x
    ]
    sizes = [len(split) for split in splits]
    training = "a fresh batch at every step," if config.is_sampled else f"{sizes[0]:,} training,"
    counts = f"{training} {sizes[1]:,} validation and {sizes[2]:,} test rows"
    return f"{source.origin}: {counts}; {' and '.join(tensors)}"
