"""Turns a network's outputs into predictions, labels, intervals, explanations and scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from adaptnet.config import Config
from adaptnet.data import Encoder
from adaptnet.data.encoder import convert_records_to_frame
from adaptnet.data.raw_tensors import validate_integer_magnitude
from adaptnet.data.source import RawRows, iterate_blocks
from adaptnet.data_warnings import emit_data_warnings, enable_data_warnings
from adaptnet.errors import UserError
from adaptnet.inference.class_calibration import (
    ClassCalibration,
)
from adaptnet.inference.decision import (
    DecisionRule,
    Threshold,
    find_positive_index,
    select_f1_thresholds,
)
from adaptnet.inference.evaluation import evaluate_predictions, select_scored_rows
from adaptnet.inference.explanation import Explainer, build_reference_row
from adaptnet.inference.forward import ForwardPass
from adaptnet.inference.intervals import Calibration
from adaptnet.inference.module_outputs import ModuleOutputs
from adaptnet.inference.novelty import NoveltyDetector, NoveltyReport
from adaptnet.inference.prediction_columns import PredictionColumns
from adaptnet.inference.row_intervals import RowIntervals
from adaptnet.models.probability_map import ProbabilityMap
from adaptnet.models.tasks import Task


class Predictor(ABC):
    """The prediction interface of `Model`, which supplies the network and its calibration."""

    config: Config
    encoder: Encoder
    task: Task
    calibration: Calibration | ClassCalibration | None

    @cached_property
    @abstractmethod
    def custom_code(self) -> tuple[str, ...]: ...

    @cached_property
    @abstractmethod
    def forward_pass(self) -> ForwardPass: ...

    @cached_property
    @abstractmethod
    def module_outputs(self) -> ModuleOutputs: ...

    @property
    @abstractmethod
    def has_objective(self) -> bool: ...

    @abstractmethod
    def compute_objective_terms(self, rows: RawRows) -> dict[str, float | None]: ...

    @abstractmethod
    def compute_outputs(self, encoded: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def verify_model_code(self) -> None: ...

    @abstractmethod
    def wrap_custom_code_errors(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def collect_calibration_warnings(self) -> list[str]: ...

    @abstractmethod
    def _require_calibration(self, subject: str) -> Calibration | ClassCalibration: ...

    @property
    def output_count(self) -> int:
        """The width of `compute_outputs`."""
        if self.encoder.has_predictions:
            return self.task.output_count
        return len(self.module_outputs.require_columns())

    def _require_predictions(self, subject: str) -> None:
        if not self.encoder.has_predictions:
            raise UserError(
                f"{subject} needs outputs that estimate targets, but only trainer.objective gives "
                "this model's outputs a meaning. predict returns them as they are."
            )

    def collect_output_warnings(self) -> list[str]:
        if self.encoder.has_predictions:
            return self.collect_calibration_warnings()
        message = (
            "the outputs are the module's own, and it was trained on scaled data. For the data's "
            "units, train with data.scaling=none"
        )
        return [message] if self.encoder.is_scaled else []

    def predict(
        self,
        rows: Any,
        *,
        keep: str | Sequence[str] = (),
        interval: float | None = None,
        positive_class: Any = None,
        threshold: Threshold = None,
        explain: bool = False,
        notes: bool = False,
    ) -> Any:
        """Predict values or labels: (N,), or (N, K) for several targets.

        Raw targets keep their shape. If only its objective can score the module, return its own
        output, with an array in place of each tensor.

        With `keep`, `interval`, `explain` or `notes`, return a DataFrame with the columns of
        `adaptnet predict`.

        Args:
            rows: A DataFrame, an array, a Dataset, or a dictionary of columns or of one row.
            keep: The names of columns of `rows` to copy to the result.
            interval: The coverage of a regression's prediction intervals, such as 0.9.
            positive_class: The label that `threshold` and `explain` refer to.
            threshold: The lowest probability at which the positive class is predicted, or "f1"
                for the one with the best F1 on the validation rows.
            explain: Whether to add a baseline and the contribution of each input column.
            notes: Whether to add a column that names far, unseen and unexpectedly missing values.
        """
        options = keep, interval, positive_class, threshold, explain, notes
        return self.predict_jointly([self], rows, *options)

    @enable_data_warnings()
    def predict_jointly(
        self,
        members: Sequence["Predictor"],
        rows: Any,
        keep: str | Sequence[str] = (),
        interval: float | None = None,
        positive_class: Any = None,
        threshold: Threshold = None,
        explain: bool = False,
        notes: bool = False,
    ) -> Any:
        """Average the predictions of `members`, the first of which is this model."""
        keep, rows = [keep] if isinstance(keep, str) else list(keep), convert_records_to_frame(rows)
        rule = self.create_decision_rule(positive_class, threshold)
        is_plain = not keep and interval is None and not explain and not notes
        if len(members) > 1:
            self._require_predictions("Averaging an ensemble's `members`")
        if is_plain and not self.encoder.has_predictions:
            return self._predict_module_outputs(self.encoder.read_values(rows))
        columns = self.create_prediction_columns(rule, interval, explain, notes, members)
        values = [member.encoder.read_values(rows) for member in members]
        predictions = list(map(Predictor._predict_and_warn, members, values))
        decoded = np.mean(predictions, axis=0) if len(members) > 1 else predictions[0]
        if not is_plain:
            return columns.to_dataframe(rows, keep, values, decoded)
        if (row_format := self.encoder.target_format) and self.task.is_regression:
            return decoded.reshape(len(decoded), *row_format.shape)
        return rule.to_predictions(decoded)

    def _predict_module_outputs(self, values: np.ndarray) -> Any:
        self.verify_model_code()
        validate_integer_magnitude(values, self.encoder.input_format, self.config.precision, "x")
        novelty = NoveltyReport(self.novelty)
        novelty.add_rows(values, 1 + np.arange(len(values)))
        outputs = self.module_outputs.compute_arrays(self.encoder.encode(values))
        emit_data_warnings([*novelty.format_warnings(), *self.collect_output_warnings()])
        return outputs

    @enable_data_warnings()
    def predict_proba(self, rows: Any) -> np.ndarray:
        """Predict (N, classes) probabilities in the order of `encoder.classes`, or (N, labels).

        Args:
            rows: As in `predict`.
        """
        self._require_predictions("predict_proba")
        if self.task.is_regression:
            raise UserError("A regression model has no probabilities. Use predict.")
        emit_data_warnings(self.collect_calibration_warnings())
        return self._predict_and_warn(self.encoder.read_values(rows))

    @enable_data_warnings()
    def evaluate(
        self, rows: Any, y: Any = None, *, positive_class: Any = None, threshold: Threshold = None
    ) -> dict[str, Any]:
        """Score the model, and return what `adaptnet evaluate --json` prints.

        Args:
            rows, positive_class, threshold: As in `predict`.
            y: The targets, if the model has any. By default, those in `rows`.
        """
        from adaptnet.inference.input_reader import read_labeled_rows  # Arrow is slow to import.

        rule = self.create_decision_rule(positive_class, threshold)
        labeled, warnings = read_labeled_rows(self.encoder, rows, y)
        decoded = None
        if self.encoder.has_predictions:
            decoded, novelty_warnings = self._predict_blocks(labeled.x)
            warnings += novelty_warnings
        report = self.build_report(rule, labeled, decoded, "The input", warnings)
        emit_data_warnings(report["notes"])
        return report

    def build_report(
        self,
        rule: DecisionRule,
        rows: RawRows,
        decoded: np.ndarray | None,
        origin: str,
        warnings: list[str],
    ) -> dict[str, Any]:
        """Score any `decoded` predictions of `rows`, and add the terms of any objective."""
        if decoded is None:
            rows = self._select_objective_rows(rows, origin, warnings)
            terms = self.compute_objective_terms(rows)
            return {"rows": len(rows), "objective": terms, "notes": warnings}
        warnings = [*warnings, *self.collect_calibration_warnings()]
        report = evaluate_predictions(rule, replace(rows, x=decoded), origin, warnings)
        if self.has_objective:
            try:
                rows = self._select_objective_rows(rows, origin, [])
                report["objective"] = self.compute_objective_terms(rows)
            except UserError as error:  # The other scores need neither its code nor trust in it.
                report["notes"].append(f"trainer.objective is left out. {error}")
        return report

    def _select_objective_rows(self, rows: RawRows, origin: str, warnings: list[str]) -> RawRows:
        if not len(rows):
            raise UserError(f"{origin} has no rows to evaluate.")
        if self.encoder.input_format or not self.encoder.has_targets:  # It may mask raw targets.
            return rows
        return select_scored_rows(self.task, rows, origin, warnings)

    def validate_raw_probabilities(self, decoded: np.ndarray, first_row: int = 0) -> None:
        """Raise for probabilities that are NaN, since they would select an arbitrary class."""
        is_undefined = np.isnan(decoded).any(axis=1)
        if self.encoder.has_predictions and not self.task.is_regression and is_undefined.any():
            raise UserError(
                f"The module's output is NaN for row {first_row + is_undefined.argmax() + 1:,}, so "
                "it has no class. Raw values are not imputed: replace any NaN in that row."
            )

    def _predict_and_warn(self, values: np.ndarray) -> np.ndarray:
        decoded, warnings = self._predict_blocks(values)
        warnings += [] if self.encoder.has_predictions else self.collect_output_warnings()
        emit_data_warnings(warnings)
        return decoded

    def _predict_blocks(self, values: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return the decoded predictions for `Encoder.read_values`, and warnings of novel rows."""
        self.verify_model_code()
        novelty = NoveltyReport(self.novelty)
        outputs = np.empty((len(values), self.output_count))
        for block in iterate_blocks(len(values), self.encoder.feature_count):
            novelty.add_rows(values[block], 1 + np.arange(block.start, block.stop))
            outputs[block] = self.compute_outputs(self.encoder.encode(values[block]))
        decoded = self.decode(outputs)
        if self.encoder.input_format:
            self.validate_raw_probabilities(decoded)
        return decoded, novelty.format_warnings()

    def predict_values(self, values: np.ndarray) -> np.ndarray:
        """Return the decoded predictions for one block of `Encoder.read_values`."""
        return self.decode(self.compute_outputs(self.encoder.encode(values)))

    @cached_property
    def novelty(self) -> NoveltyDetector:
        return NoveltyDetector(self.encoder)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Return (N, K) values in the targets' units, or the probability of each class or label.

        Args:
            outputs: The (N, K) outputs of the module from `to_torch`.
        """
        if not self.encoder.has_predictions:
            return outputs
        logits = torch.from_numpy(np.array(outputs, np.float64))
        if probability_map := self.create_probability_map():
            logits = probability_map(logits)
        return self.task.decode(logits).numpy()

    def create_probability_map(self) -> ProbabilityMap | None:
        """Return the module that calibrates the outputs of `to_torch`, if they need one."""
        if not isinstance(self.calibration, ClassCalibration):
            return None
        return self.calibration.create_map(self.task)

    def create_decision_rule(
        self, positive_class: Any = None, threshold: Threshold = None
    ) -> DecisionRule:
        if positive_class is not None or threshold is not None:
            self._require_predictions("A threshold or a positive class")
        positive_index = find_positive_index(self.task, positive_class, threshold)
        thresholds = offsets = None
        if threshold == "f1":
            calibration = self._require_calibration("The threshold f1 needs")
            assert isinstance(calibration, ClassCalibration)
            thresholds = select_f1_thresholds(self.task, positive_index, calibration.f1_thresholds)
        elif threshold is not None:
            thresholds = np.full(len(self.encoder.targets), float(threshold))
        if isinstance(self.calibration, ClassCalibration) and self.calibration.offsets.any():
            offsets = self.calibration.offsets
        return DecisionRule(self.task, positive_index, thresholds, offsets)

    def create_prediction_columns(
        self,
        rule: DecisionRule,
        interval: float | None = None,
        explain: bool = False,
        notes: bool = False,
        members: Sequence["Predictor"] = (),
    ) -> PredictionColumns:
        """Return the output of `predict`. Explanations are averaged over any `members`."""
        if notes and self.encoder.input_format:
            raise UserError("Raw rows have no notes, since their values are used as they are.")
        intervals = None if interval is None else self._create_row_intervals(interval)
        explained = (members or [self]) if explain else []
        if len({tuple(item.name for item in member.encoder.inputs) for member in explained}) > 1:
            raise UserError("These jobs have different input columns. Explain each of `members`.")
        explainers = [member._create_explainer() for member in explained]
        names = () if self.encoder.has_predictions else self.module_outputs.require_columns()
        return PredictionColumns(
            rule, intervals, self.novelty if notes else None, explainers, names
        )

    def _create_explainer(self) -> Explainer:
        self._require_predictions("An explanation")
        if self.encoder.has_integer_inputs:
            raise UserError(
                "An explanation moves each input from its training mean to its value, but this "
                "model's raw inputs are integers. adaptnet inspect shows their importance."
            )
        return Explainer(
            self.task,
            self.forward_pass,
            self.create_probability_map() or nn.Identity(),
            build_reference_row(self.encoder, self.config.data.scaling == "standard"),
            bool(self.custom_code),
            self.wrap_custom_code_errors,
        )

    def _create_row_intervals(self, interval: float) -> RowIntervals:
        self._require_predictions("An interval")
        if not isinstance(interval, float | np.floating) or not 0 < interval < 1:
            raise UserError(f"interval must be between 0 and 1, such as 0.9, got {interval!r}.")
        if not self.task.is_regression:
            raise UserError(
                f"Intervals are for regression, and this model's task is {self.encoder.task}. "
                "Use its probabilities instead."
            )
        calibration = self._require_calibration("Intervals need")
        assert isinstance(calibration, Calibration)
        bounds = calibration.create_bounds_function(interval)
        return RowIntervals(self.task, interval, bounds, self.novelty, self.predict_values)
