"""The output columns of `predict`, which are the same in a file and in a DataFrame."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from adaptnet.data.source import iterate_blocks, require_name_indices
from adaptnet.errors import UserError
from adaptnet.inference.decision import DecisionRule
from adaptnet.inference.explanation import Explainer
from adaptnet.inference.novelty import NoveltyDetector
from adaptnet.inference.row_intervals import RowIntervals


@dataclass(frozen=True, eq=False)
class PredictionColumns:
    """The predictions, and the columns of each optional part.

    Methods take `member_values`: the result of `Encoder.read_values` for each averaged model.
    """

    rule: DecisionRule
    intervals: RowIntervals | None = None
    novelty: NoveltyDetector | None = None  # for a column of notes
    explainers: Sequence[Explainer] = ()  # one for each averaged model
    output_names: Sequence[str] = ()  # of a module whose outputs are not predictions

    @cached_property
    def names(self) -> list[str]:
        task = self.rule.task
        targets, suffixes = task.encoder.target_names, ("", "_low", "_high")
        names = [name + end for name in targets for end in suffixes[: 3 if self.intervals else 1]]
        names += [f"p_{label}" for label in task.probability_labels]
        names = list(self.output_names) or names
        added = ["note"] if self.novelty else []
        if self.explainers:
            parts = ["baseline", *(f"contribution_{item.name}" for item in task.encoder.inputs)]
            added += [f"{t}_{part}" for t in targets for part in parts] if targets[1:] else parts
        taken = set(names)
        return names + [f"{name}_" if name in taken else name for name in added]

    def build_header(self, passthrough_names: Sequence[str]) -> list[str]:
        """Return all names. A passthrough name that collides with an output gets `_input`."""
        names: list[str] = []
        for name in passthrough_names:
            if name in self.names:
                while name in (*self.names, *passthrough_names, *names):
                    name += "_input"
            names.append(name)
        return names + self.names

    def compute_columns(
        self, member_values: Sequence[np.ndarray], decoded: np.ndarray
    ) -> list[np.ndarray]:
        """Return an (N,) column for each of `names`, given the result of `Model.decode`."""
        columns = list(decoded.T)
        if not (self.rule.task.is_regression or self.output_names):
            columns = [*np.atleast_2d(self.rule.to_predictions(decoded).T), *columns]
        elif self.intervals:
            low, high = self.intervals.compute_bounds(member_values[0], decoded)
            columns = [array[:, k] for k in range(len(columns)) for array in (decoded, low, high)]
        if self.novelty:
            columns.append(self.novelty.format_row_notes(member_values[0]))
        if self.explainers:
            classes = np.full(len(decoded), self.rule.positive_index or 0)
            if self.rule.task.has_classes and self.rule.positive_index is None:
                classes = self.rule.predict_indices(decoded)[:, 0]
            pairs = zip(self.explainers, member_values, strict=True)
            total = sum(explainer.explain_rows(values, classes) for explainer, values in pairs)
            for target in np.divide(total, len(self.explainers)).transpose(1, 2, 0):
                columns += list(target)
        return columns

    def describe_explanation(self) -> str:
        task, positive = self.rule.task, self.rule.positive_index
        explained = "each prediction" if task.is_regression else "each probability"
        if task.has_classes and positive is None:
            explained = "the probability of the predicted class"
        elif task.has_classes and positive is not None:
            explained = f"p_{task.probability_labels[positive]}"
        return (
            f"The baseline and the contributions add up to {explained}. The baseline is its value "
            "with every column at its training mean."
        )

    def to_dataframe(
        self,
        rows: Any,
        keep: Sequence[str],
        member_values: Sequence[np.ndarray],
        decoded: np.ndarray,
    ) -> Any:
        """Return the `keep` columns of `rows` and the predictions, under the index of `rows`."""
        import pandas as pd
        import pyarrow as pa

        blocks = list(iterate_blocks(len(decoded), self.rule.task.encoder.feature_count))
        block_columns = [
            self.compute_columns([values[block] for values in member_values], decoded[block])
            for block in blocks or [slice(0)]
        ]
        columns = [np.concatenate(parts) for parts in zip(*block_columns, strict=True)]
        header = self.names
        if keep:
            if not hasattr(rows, "columns"):
                raise UserError("keep takes columns by name, so pass a DataFrame or a dictionary.")
            rows = rows if isinstance(rows, pd.DataFrame) else pa.table(rows).to_pandas()
            names = list(map(str, rows.columns))
            indices = dict.fromkeys(require_name_indices(list(map(str, keep)), names, "keep"))
            header = self.build_header([names[index] for index in indices])
            columns = [rows.iloc[:, index].array for index in indices] + columns
        row_index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(dict(zip(header, columns, strict=True)), index=row_index)
