"""A trained model, as `adaptnet.load` returns it."""

import json
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from adaptnet import custom_code, pickling
from adaptnet.config import Config, ModelConfig, conditions
from adaptnet.data import Dataset, Encoder, Split, prepare_dataset, target_transforms
from adaptnet.data.raw_tensors import validate_integer_magnitude
from adaptnet.data.source import RawRows
from adaptnet.errors import UserError
from adaptnet.inference.class_calibration import (
    ClassCalibration,
    calibrate_classes,
    has_cross_entropy_loss,
)
from adaptnet.inference.forward import ForwardPass
from adaptnet.inference.gpu_forward import offload_module
from adaptnet.inference.held_out import HeldOutPredictions, select_split_rows
from adaptnet.inference.intervals import Calibration, calibrate_intervals
from adaptnet.inference.module_outputs import ModuleOutputs, require_single_input
from adaptnet.inference.predictor import Predictor
from adaptnet.inference.saved_network import Checkpoint, SavedNetwork, parse_checkpoint_config
from adaptnet.models.coefficients import Coefficients, format_equations
from adaptnet.models.data_units import ScaledNetwork, TensorNetwork, create_data_units_model
from adaptnet.models.ensemble import Ensemble
from adaptnet.models.extrapolation import LinearExtrapolation
from adaptnet.models.raw_tensors import FlatModule
from adaptnet.models.tasks import create_task
from adaptnet.storage import checkpoints, held_out_results
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, RUN_FILE
from adaptnet.storage.job import Job, read_metrics
from adaptnet.storage.job_source import read_job_source, require_trust
from adaptnet.storage.migrations.pickles import upgrade_model_attributes
from adaptnet.storage.migrations.step_counts import infer_step_counts


class Model(Predictor):
    """A run's network or a tune's ensemble, with its encoder, config, metrics and history.

    Args:
        best_checkpoint: The content of `best.pt`.
        metrics: The content of `metrics.json`.
        run_directory: The directory that holds the history and locates the data.
        last_checkpoint: The content of `last.pt`. By default it is read on first use.
        trust: Whether the network may run custom code.
        config, encoder: Those of `best_checkpoint`, if this process has just trained it. A large
            network then runs on the GPU that training has started.
    """

    def __init__(
        self,
        best_checkpoint: Checkpoint,
        metrics: dict[str, Any] | None = None,
        run_directory: Path | None = None,
        last_checkpoint: Checkpoint | None = None,
        trust: bool = False,
        config: Config | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.config = config or parse_checkpoint_config(best_checkpoint)
        self._may_use_gpu = encoder is not None
        if encoder is None or encoder.to_json() != best_checkpoint["encoder"]:
            encoder = Encoder.from_json(best_checkpoint["encoder"])
        self.encoder, self.task = encoder, create_task(encoder)
        self.metrics, self.folder, self.trust = metrics or {}, run_directory, trust
        self.sweep: Any = None  # the `Results` of the sweep that it was selected from
        self.epoch: int = best_checkpoint.get("epoch", 0)  # of the weights
        self.verdict: dict[str, Any] | None = None  # the comparison with baselines
        self.calibration: Calibration | ClassCalibration | None = None
        self._best = best_checkpoint
        self._ensemble = best_checkpoint.get("blend")  # a tune's weights and temperature
        self._last = best_checkpoint if self._ensemble else last_checkpoint

    @cached_property
    def _model_configs(self) -> list[ModelConfig]:
        if not self._ensemble:
            return [self.config.model]
        return [parse_checkpoint_config(member).model for member in self._best["members"]]

    @cached_property
    def _networks(self) -> list[SavedNetwork]:
        require_trust(self.custom_code, self.trust)
        if not self._ensemble:
            return [SavedNetwork(self._best, self.config, self.encoder)]
        return [SavedNetwork(member) for member in self._best["members"]]

    @cached_property
    def custom_code(self) -> tuple[str, ...]:
        """The import paths of the custom code that building the networks runs."""
        paths = (path for model in self._model_configs for path in model.custom_code_paths)
        return tuple(dict.fromkeys(paths))

    @property
    def is_custom_module(self) -> bool:
        """Whether `model._target_` built it, so that its layers are unknown."""
        return any(model._target_ for model in self._model_configs)

    @property
    def is_linear(self) -> bool:
        return all(model.is_linear for model in self._model_configs)

    @property
    def parameter_count(self) -> int:
        return sum(saved.network.parameter_count for saved in self._networks)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the weights were trained in."""
        return self._networks[0].dtype

    def __repr__(self) -> str:
        networks = self._networks
        label = f"{len(networks)} networks" if self._ensemble else networks[0].network.label
        return f"<adaptnet model of {self.subject}: {label}, {self.parameter_count:,} parameters>"

    @property
    def subject(self) -> str:
        """The targets' names, or else the name of the objective."""
        if not self.encoder.has_predictions:
            return custom_code.get_short_name(str(self.config.trainer.objective))
        return "y" if self.encoder.target_format else ", ".join(self.encoder.target_names)

    @property
    def has_objective(self) -> bool:
        return bool(self.config.trainer.objective) and not self._ensemble

    def compute_objective_terms(self, rows: RawRows) -> dict[str, float | None]:
        require_trust(self.config.custom_code_paths, self.trust)
        return self._networks[0].compute_objective_terms(rows)

    @property
    def example_row(self) -> torch.Tensor:
        """An encoded row of values that training has seen."""
        return self._networks[0].example_row

    @cached_property
    def module_outputs(self) -> ModuleOutputs:
        """The outputs of a model without `encoder.has_predictions`."""
        require_single_input(module := self.to_torch())
        width, wrap_errors = self._networks[0].max_layer_width, self.wrap_custom_code_errors
        return ModuleOutputs(self._accept_flat_rows(module), self.example_row, width, wrap_errors)

    def _accept_flat_rows(self, module: nn.Module) -> nn.Module:
        is_raw = self.encoder.input_format and self.is_custom_module
        return FlatModule(module, self.encoder) if is_raw else module

    def flatten_module(self, module: nn.Module) -> nn.Module:
        """Return `to_torch()` or a snapshot as a function from (N, D) to (N, `output_count`)."""
        module = self._accept_flat_rows(module)
        return (
            module if self.encoder.has_predictions else self.module_outputs.flatten_module(module)
        )

    def predict_held_out(
        self, dataset: Dataset, split: Split, fold_count: int = 1
    ) -> HeldOutPredictions:
        """Predict a sample of one `split` of the model's own `dataset`."""

        def predict(rows: np.ndarray) -> np.ndarray:
            return self.decode(self.compute_outputs(split.x[rows]))

        return HeldOutPredictions.from_split(dataset, split, predict, fold_count)

    def compute_outputs(self, encoded: np.ndarray) -> np.ndarray:
        """Return (N, K) float64 network outputs for (N, D) `encoded` inputs."""
        validate_integer_magnitude(encoded, self.encoder.input_format, self.config.precision, "x")
        outputs, forward = np.empty((len(encoded), self.output_count)), self.forward_pass
        with self.wrap_custom_code_errors():
            forward(encoded, outputs)
        return outputs

    @property
    def _prediction_dtype(self) -> torch.dtype:
        # In float64, a row's prediction does not depend on its batch. Custom code may hold
        # constants that work only in the training dtype.
        return self.dtype if self.custom_code else torch.float64

    @cached_property
    def forward_pass(self) -> ForwardPass:
        dtype = self._prediction_dtype
        module = self.flatten_module(self.to_torch())
        max_width = max(saved.max_layer_width for saved in self._networks)
        can_compile = not self.custom_code or "target" in self.metrics  # It trained compiled.
        # Only PyTorch reports an index that is out of range.
        can_compile &= self.encoder.has_predictions and not self.encoder.has_integer_inputs
        is_plain_network = not self.custom_code and "python_state" not in self._best
        if (
            self._may_use_gpu
            and is_plain_network
            and (offloaded := offload_module(module, self.config))
        ):
            module, can_compile = offloaded, False
        gradient_dtype = dtype if self.is_linear else self.dtype
        return ForwardPass(module, dtype, max_width, can_compile, gradient_dtype)

    @property
    def needs_probability_map(self) -> bool:
        """Whether the outputs are not logits. A run of format 1 or 2 predicts as it always did."""
        is_exempt = self.task.is_regression or self._best.get("keeps_raw_probabilities")
        is_exempt = is_exempt or not self.encoder.has_predictions
        return not is_exempt and not has_cross_entropy_loss(self.config.trainer)

    def collect_calibration_warnings(self) -> list[str]:
        if not self.needs_probability_map or self.calibration:
            return []
        return [
            "the probabilities are not calibrated, since this job's loss is not cross-entropy and "
            "its training data cannot be read. Of a sweep, use the best job"
        ]

    def calibrate(self, dataset: Dataset, val_folds: Sequence[HeldOutPredictions] = ()) -> None:
        """Set `calibration`: that of the intervals, or of the probabilities and thresholds.

        Args:
            dataset: The model's data.
            val_folds: Uncalibrated validation predictions. By default, the model's for `dataset`.
        """
        self.calibration = None
        if not val_folds and len(dataset.val):
            val_folds = [self.predict_held_out(dataset, dataset.val)]
        if self.task.is_regression:
            self.calibration = calibrate_intervals(val_folds) if val_folds else None
        elif val_folds or self.needs_probability_map:
            folds = val_folds or [self.predict_held_out(dataset, dataset.train)]
            options = self.config.trainer, self.needs_probability_map, bool(val_folds)
            self.calibration = calibrate_classes(self.task, folds, *options)

    def calibrate_from_data(self) -> None:
        """Calibrate a run of an earlier version, or a job that is not the best of its sweep."""
        try:
            dataset = self.load_dataset()
        except UserError as error:
            raise UserError(f"Its data cannot be read. {error}") from None
        if not self._ensemble:
            return self.calibrate(dataset)
        stored = self.folder and held_out_results.read_held_out_predictions(self.folder, self.epoch)
        if not stored:
            raise UserError("Its out-of-fold predictions are missing. Run adaptnet tune again.")
        self.calibration = None
        split, decoded = (
            select_split_rows(dataset.train, stored["rows"]),
            self.decode(stored["outputs"]),
        )
        self.calibrate(
            dataset, [HeldOutPredictions.from_split(dataset, split, decoded.__getitem__)]
        )

    def _require_calibration(self, subject: str) -> Calibration | ClassCalibration:
        if not self.calibration and (self._ensemble or conditions.VALIDATION.is_met(self.config)):
            try:
                self.calibrate_from_data()
            except UserError as error:
                reason = f"{subject} a calibration that this model was saved without."
                raise UserError(f"{reason} {error}") from None
        if not self.calibration:
            raise UserError(
                f"{subject} validation rows, and this model had none. Train with "
                "data.val_fraction above 0, data.val_path or data.folds."
            )
        return self.calibration

    def restore_calibration(self, arrays: dict[str, np.ndarray] | None) -> None:
        if arrays:
            self.calibration = (Calibration if self.task.is_regression else ClassCalibration)(
                **arrays
            )

    def to_torch(self, include_scaling: bool = False) -> nn.Module:
        """Return a new module from encoded inputs to standardized targets or logits.

        For a run it is an `nn.Sequential` or the custom module. For a tune it averages its
        `members`. `decode` applies any log link, bounds and calibration to its outputs.

        Args:
            include_scaling: Instead map the (N, columns) values of `encoder.read_values` to the
                (N, K) values of `predict`, or for classes to those of `predict_proba`. Raw
                tensors keep their shapes.
        """
        if include_scaling:
            return create_data_units_model([self.build_scaled_network()])
        if not self._ensemble:
            return self._networks[0].build_module()
        members = [saved.build_rescaled_module(self.encoder) for saved in self._networks]
        weights, temperature = self._ensemble["weights"], self._ensemble["temperature"]
        stored = self._ensemble.get("continuation")
        extrapolation = LinearExtrapolation(**stored) if stored else None
        ensemble = Ensemble(members, weights, self.task, temperature, extrapolation)
        return ensemble.to(self.dtype).eval()

    def build_scaled_network(
        self, dtype: torch.dtype | None = None, network_dtype: torch.dtype | None = None
    ) -> ScaledNetwork:
        """Wrap `to_torch` in the scaling. By default it has the precision of `predict`."""
        network_dtype = network_dtype or self._prediction_dtype
        parts = self.to_torch(), self.task, self.create_probability_map()
        if self.encoder.has_predictions and not self.encoder.input_format:
            return ScaledNetwork(*parts, dtype or torch.float64, network_dtype).eval()
        if not self.encoder.has_predictions:
            require_single_input(parts[0])
        default_dtype = self.dtype if self.encoder.input_format else torch.float64
        network = TensorNetwork(*parts, dtype or default_dtype, network_dtype)
        network.takes_flat_rows = not self.is_custom_module
        return network.eval()

    def wrap_custom_code_errors(self) -> AbstractContextManager[None]:
        """Return a context that attributes errors of the network to its custom code."""
        if not self.custom_code:
            return nullcontext()
        return custom_code.wrap_custom_code_errors(f"the model ({', '.join(self.custom_code)})")

    def verify_model_code(self) -> None:
        """Raise if a network's custom code no longer computes what it did in training."""
        for saved in self._networks:
            saved.verify_model_code()

    def verify_training_code(self) -> None:
        """Raise if any custom code no longer computes what it did in training."""
        self._networks[0].verify_training_code()

    def coefficients(self) -> Coefficients | None:
        """Return each output's intercept and slopes in the data's units. None if nonlinear."""
        if self._ensemble or not self.is_linear:
            return None
        return self._networks[0].compute_coefficients()

    def equations(self) -> list[str]:
        """Format the `coefficients` as one equation for each output."""
        return format_equations(self.coefficients() or {})

    def history(self) -> dict[str, np.ndarray]:
        """Return each evaluation's `epoch`, `step`, `loss/train` and other TensorBoard tags."""
        if not (last := self._load_last_checkpoint()):
            return {}
        if "steps_per_epoch" not in last:
            last = infer_step_counts(last, self.config, self.metrics, self.load_dataset)
        return checkpoints.build_history(last)

    @property
    def curve_axis(self) -> str:
        """The key of `history` that is the x axis of its curves: `step` or `epoch`."""
        counts_steps = self._load_last_checkpoint().get("counts_steps", self.config.trainer.steps)
        return "step" if counts_steps else "epoch"

    def load_snapshots(self) -> list[tuple[int, nn.Module]]:
        """Return the epoch and the module of each of `trainer.snapshots`, from epoch 0 on."""
        return self._networks[0].load_snapshots(self._load_last_checkpoint())

    def _load_last_checkpoint(self) -> Checkpoint:
        if self._last is None and self.folder and (self.folder / LAST_CHECKPOINT_FILE).exists():
            self._last = checkpoints.load_checkpoint(self.folder / LAST_CHECKPOINT_FILE)
        return self._last or {}

    def load_dataset(self, trust: bool = False) -> Dataset:
        """Read and encode the run's data again.

        Args:
            trust: Whether a custom `data.loader` may run.
        """
        if self.folder is None or not (self.folder / RUN_FILE).exists():
            raise UserError(f"This model has no run directory whose {RUN_FILE} locates its data.")
        job = Job.from_directory(self.folder)
        config = job.config
        require_trust(config.data.custom_code_paths, trust or self.trust)
        inherited = self.encoder if job.init_checkpoint_digest else None
        dataset = prepare_dataset(read_job_source(job), config.data, config.precision, inherited)
        dataset = target_transforms.apply_link_and_bounds(dataset, config)
        # The module's output may have more logits than the rows have classes.
        return replace(dataset, encoder=self.encoder) if self.encoder.input_format else dataset

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as checkpoints, which name no class and load in every later release."""
        record = {"metrics": self.metrics, "verdict": self.verdict, "trust": self.trust}
        record_json = json.dumps({**record, "folder": self.folder and str(self.folder)})
        arrays = vars(self.calibration) if self.calibration else {}
        calibration = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        serialize = checkpoints.serialize_checkpoint
        best = serialize({**self._best, "record": record_json, "calibration": calibration})
        last = serialize(self._last) if self._last and not self._ensemble else None
        return pickling.restore, ("model", best, last, self.sweep)

    @classmethod
    def from_pickle(cls, best_data: bytes, last_data: bytes | None, sweep: Any) -> Self:
        deserialize = checkpoints.deserialize_checkpoint
        best = deserialize(best_data, "The pickled model")
        last = deserialize(last_data, "The pickled model") if last_data else None
        arrays = {name: tensor.numpy() for name, tensor in best.pop("calibration").items()}
        record = json.loads(best.pop("record")) | {"calibration": arrays, "sweep": sweep}
        return cls._from_record(best, last, record)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Load a pickle of format 1 or 2."""
        vars(self).update(vars(self._from_record(*upgrade_model_attributes(attributes))))

    @classmethod
    def _from_record(cls, best: Checkpoint, last: Checkpoint | None, record: Any) -> Self:
        run_directory = record["folder"] and Path(record["folder"])
        model = cls(best, record["metrics"], run_directory, last, record["trust"])
        model.verdict, model.sweep = record["verdict"], record["sweep"]
        model.restore_calibration(record["calibration"])
        return model


def load_run(run_directory: str | PathLike[str], trust: bool = False) -> Model:
    """Load a run's model. It imports no custom code, and checks `trust` on first use."""
    directory = Path(run_directory).expanduser()
    if not (directory / BEST_CHECKPOINT_FILE).exists():
        if not (directory / RUN_FILE).exists():
            raise UserError(f"{directory} is not a run's folder. Give the one that train printed.")
        if read_metrics(directory)["status"] == "diverged":
            raise UserError(f"The run in {directory} diverged in epoch 1, and has no model.")
        command = shlex.join(["adaptnet", "resume", str(directory)])
        raise UserError(f"The run in {directory} has saved no model yet. Run: {command}")
    checkpoint = checkpoints.load_checkpoint(directory / BEST_CHECKPOINT_FILE)
    model = Model(checkpoint, read_metrics(directory), directory, trust=trust)
    model.verdict = held_out_results.read_verdict(directory, model.epoch)
    is_regression = model.task.is_regression
    model.restore_calibration(
        held_out_results.read_calibration(directory, model.epoch, is_regression)
    )
    return model
