"""The fitted encoding of inputs and targets, which is stored with every model."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from adaptnet.config import Task
from adaptnet.data.readers.arrays import to_matrix, validate_input_count
from adaptnet.data.readers.raw_rows import flatten_raw_rows, validate_raw_values
from adaptnet.data.readers.torch_datasets import expand_torch_datasets
from adaptnet.data.source import NO_TARGET, Column, Label, TensorFormat, iterate_blocks
from adaptnet.errors import UserError

CYCLE_SECONDS = {"year": 365.2425 * 86400, "week": 7 * 86400.0, "day": 86400.0}
Bounds = tuple[float | None, float | None]  # (lower, upper); None is unbounded


@dataclass(frozen=True)
class Input(Column):
    """One source column and the features that encode it."""

    start: int = 0  # the index of its first feature
    low: float | None = None  # the training range, unscaled
    high: float | None = None
    fill: tuple[float, ...] = ()  # imputed for a missing value, or for an unseen level's one-hot
    cycles: tuple[str, ...] = ()  # a date gets a sine and a cosine feature for each
    other: bool = False  # whether rare and unseen levels share a feature
    flagged: bool = False  # whether the last feature is a missing-value indicator
    # The rare training levels that share that feature. Formats 1 and 2 did not store them.
    pooled_levels: tuple[Label, ...] = ()
    # Target encoding: the outputs, and a row-major matrix of each level's effect on each of them.
    effect_names: tuple[str, ...] = ()
    effects: tuple[float, ...] = ()

    @property
    def one_hot_levels(self) -> tuple[Label, ...]:
        """The levels that have a feature. A binary category needs only its second level."""
        return self.levels[1:] if len(self.levels) == 2 and not self.other else self.levels

    @property
    def feature_names(self) -> list[str]:
        if self.kind == "category":
            names = [f"{self.name}={level}" for level in self.one_hot_levels]
            if self.other:
                names.append(f"{self.name}=(other)")
            names += [f"{self.name} effect on {name}" for name in self.effect_names]
        else:
            names = [self.name]
            names += [f"{self.name} {f}({cycle})" for cycle in self.cycles for f in ("sin", "cos")]
        return [*names, f"{self.name} missing"] if self.flagged else names

    @functools.cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.feature_names))

    @property
    def effect_span(self) -> slice:
        stop = self.span.stop - self.flagged
        return slice(stop - len(self.effect_names), stop)

    @functools.cached_property
    def effect_table(self) -> np.ndarray:
        """A row for each of `levels` and `pooled_levels`, then zeros for an unseen level."""
        count = len(self.effect_names)
        return np.append(self.effects, np.zeros(count)).reshape(-1, count)

    def expand_values(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write the unscaled features of `values` (rows,) into `out` (rows, span)."""
        is_missing = ~np.isfinite(values)
        if self.flagged:
            out[:, -1] = is_missing
            out = out[:, :-1]
        if self.effect_names:
            out, effects = np.hsplit(out, [-len(self.effect_names)])
            effects[:] = self.effect_table[np.where(is_missing, -1, values).astype(np.intp)]
        if self.kind == "category":
            first = len(self.levels) - len(self.one_hot_levels)
            values = np.minimum(values, len(self.levels))
            np.equal(values, np.arange(first, first + out.shape[1])[:, None], out=out.T)
            out[is_missing if self.other else is_missing | (values == len(self.levels))] = self.fill
            return
        out[:, 0] = np.where(is_missing, self.fill[0], values)
        for index, cycle in enumerate(self.cycles):
            phase = out[:, 0] / CYCLE_SECONDS[cycle]
            angle = 2 * np.pi * (phase - np.floor(phase))
            out[:, 1 + 2 * index], out[:, 2 + 2 * index] = np.sin(angle), np.cos(angle)


@dataclass(frozen=True, eq=False)
class Encoder:
    """encoded = (unscaled - center) / scale, and target = y * target_scale + target_center.

    A network's output estimates y or, under a log link, log(y).
    """

    task: Task
    inputs: tuple[Input, ...]
    targets: tuple[Column, ...]
    classes: tuple[Label, ...]
    center: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    continuous: np.ndarray  # (D,) bool
    target_center: np.ndarray  # (K,)
    target_scale: np.ndarray  # (K,)
    class_shares: tuple[float, ...] = ()  # the training class frequencies, for a constant baseline
    reader: int = 2  # the version of the rules that parsed the training data
    weight: Column | None = None  # the data.weight column, for scoring new rows
    link: Literal["identity", "log"] = "identity"
    target_bounds: tuple[Bounds, ...] = ()  # of each target's unscaled predictions
    target_mean: tuple[float, ...] = ()  # of the training rows, if `target_center` is not that
    input_format: TensorFormat | None = None  # of raw data
    target_format: TensorFormat | None = None
    has_logit_per_class: bool = False  # whether two classes have two outputs, as a raw module may
    # Whether the module's output estimates the targets. If not, only its objective can score it.
    has_predictions: bool = True

    @property
    def has_targets(self) -> bool:
        return self.targets != (NO_TARGET,)

    @property
    def has_integer_inputs(self) -> bool:
        """Whether the inputs are raw integers or booleans, with no values between them."""
        return bool(self.input_format and self.input_format.dtype)

    @property
    def is_scaled(self) -> bool:
        offsets, scales = [*self.center, *self.target_center], [*self.scale, *self.target_scale]
        return any(offsets) or any(scale != 1 for scale in scales)

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def feature_count(self) -> int:
        return len(self.center)

    @property
    def output_count(self) -> int:
        if self.task != "classification":
            return len(self.targets)
        return 1 if len(self.classes) == 2 and not self.has_logit_per_class else len(self.classes)

    @functools.cached_property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for item in self.inputs for name in item.feature_names)

    @functools.cached_property
    def source_columns(self) -> tuple[Column, ...]:
        """The schema for parsing new rows: `inputs`, with any `pooled_levels` after the others."""
        return tuple(
            replace(item, levels=item.levels + item.pooled_levels) if item.pooled_levels else item
            for item in self.inputs
        )

    def transform(self, rows: Any) -> np.ndarray:
        """Encode `rows` as (N, D) float64 features.

        Args:
            rows: A DataFrame, a dictionary of columns or of one row, a list of such rows, or an
                array with its columns in the order of `inputs`.
        """
        values = self.read_values(rows)
        encoded = np.empty((len(values), self.feature_count))
        for block in iterate_blocks(len(values), self.feature_count):
            encoded[block] = self.encode(values[block])
        return encoded

    def read_values(self, rows: Any) -> np.ndarray:
        """Parse `rows` to (N, inputs) floats of `source_columns`, with unseen levels last."""
        rows = expand_torch_datasets({"x": convert_records_to_frame(rows)})["x"]
        if hasattr(rows, "columns") or any(item.kind != "number" for item in self.inputs):
            from adaptnet.data.tables import read_columns_with_schema

            values = read_columns_with_schema(rows, self.source_columns)
        elif self.input_format:
            values = flatten_raw_rows(rows, self.input_format, "The input")
        else:
            values = to_matrix(rows, "The input")
            if np.ndim(rows) == 1 and len(self.inputs) > 1:
                values = values.T
            validate_input_count(values.shape[1], len(self.inputs))
        validate_raw_values(values, self.input_format, "The input")
        return values

    def encode_unscaled(self, values: np.ndarray) -> np.ndarray:
        """Impute and one-hot encode the result of `read_values`, as (N, D) float64."""
        indices, starts, fills = self._scalar_inputs
        all_scalar = len(indices) == len(self.inputs)
        scalars = (values if all_scalar else values[:, indices]).astype(float, copy=all_scalar)
        if values.dtype.kind == "f" and not self.input_format:
            np.copyto(scalars, fills, where=~np.isfinite(scalars))
        if all_scalar:
            return scalars
        out = np.empty((len(values), self.feature_count), order="F")
        out[:, starts] = scalars
        for index in np.setdiff1d(np.arange(len(self.inputs)), indices):
            item = self.inputs[index]
            item.expand_values(values[:, index], out[:, item.span])
        return out

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Apply `encode_unscaled`, then center and scale."""
        out = self.encode_unscaled(values)
        with np.errstate(over="ignore"):
            out -= self.center
            out /= self.scale
        return out

    @functools.cached_property
    def _scalar_inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The index, start and fill of each single-feature input, for vectorized encoding."""
        indices = [
            index
            for index, item in enumerate(self.inputs)
            if item.kind != "category" and not item.flagged and not item.cycles
        ]
        starts = [self.inputs[index].start for index in indices]
        fills = [self.inputs[index].fill[0] for index in indices]
        return np.array(indices, int), np.array(starts, int), np.array(fills)

    def to_json(self) -> str:
        return self._json

    @functools.cached_property
    def _json(self) -> str:  # cached, since every checkpoint of a sweep stores it
        return json.dumps(self, default=_serialize_value, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> "Encoder":
        stored = json.loads(text, object_hook=_convert_lists_to_tuples)
        for name in ("center", "scale", "target_center", "target_scale"):
            stored[name] = np.array(stored[name], np.float64)
        stored["continuous"] = np.array(stored["continuous"], bool)
        legacy: dict[str, Any] = {} if "reader" in stored else {"legacy": True}
        stored["inputs"] = tuple(Input(**item, **legacy) for item in stored["inputs"])
        stored["targets"] = tuple(Column(**item, **legacy) for item in stored["targets"])
        stored["target_bounds"] = tuple(map(tuple, stored.get("target_bounds", ())))
        if stored.get("weight"):
            stored["weight"] = Column(**stored["weight"])
        for name in ("input_format", "target_format"):
            stored[name] = stored.get(name) and TensorFormat(**stored[name])
        return cls(**stored)


def convert_records_to_frame(rows: Any) -> Any:
    """Convert a mapping (of columns, or of one row) or a list of mappings. Pass on other types."""
    is_records = isinstance(rows, list) and bool(rows) and isinstance(rows[0], Mapping)
    if not is_records and not isinstance(rows, Mapping):
        return rows
    import pandas as pd

    is_one_row = not is_records and not any(map(pd.api.types.is_list_like, rows.values()))
    try:
        return pd.DataFrame([rows] if is_one_row else rows if is_records else dict(rows))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Cannot convert the dictionary to rows ({error}). Give each name one value, or a list "
            "with a value for each row."
        ) from None


def _serialize_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    stored = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Column):  # Default values would triple the size of a wide model's file.
        for field in fields(value):
            if field.name not in ("kind", "start") and stored[field.name] == field.default:
                del stored[field.name]
    return stored


def _convert_lists_to_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
