"""scikit-learn estimators. They write no files, except temporary ones while tuning."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Integral, Real
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from adaptnet import api, custom_code
from adaptnet.config import Config, DataConfig, Task, parse_section
from adaptnet.config.keys import OPTIONS_BY_KEY, is_option_ignored
from adaptnet.data import Dataset, DataSource, create_memory_source, prepare_dataset
from adaptnet.data.readers.arrays import fill_masked_values
from adaptnet.data.sample_weights import parse_weight_array
from adaptnet.data.source import Column
from adaptnet.data_warnings import emit_data_warnings, enable_data_warnings, suppress_data_warnings
from adaptnet.errors import UserError, import_extra
from adaptnet.inference.model import Model
from adaptnet.storage.job_source import IN_MEMORY_DATA_NAME
from adaptnet.sweeps.job_training import train_in_memory

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

# The section of the config that each parameter belongs to, under the same name.
_PARAMETERS_BY_SECTION = {
    "data": ("val_fraction", "split", "scaling", "keep_sign"),
    "model": ("width", "depth", "activation", "dropout", "norm", "residual", "init"),
    "optimizer": ("lr", "weight_decay", "momentum", "schedule", "ema"),
    "trainer": ("epochs", "batch_size", "patience", "loss", "tweedie_power", "device", "dtype"),
}


@dataclass(frozen=True, eq=False)
class _FitData:
    """The arguments of `fit`."""

    X: Any
    y: Any
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    groups: Any = None


def _collect_leakage_warnings(dataset: Dataset, data: _FitData) -> list[str]:
    warnings = [dataset.target_leak_warning] if dataset.target_leak_warning else []
    if dataset.recurring_column and len(dataset.val) and data.X_val is None:
        warnings.append(
            f"the validation rows have known values of {dataset.recurring_column!r}, so the error "
            "for new values may be much higher. To validate on new values, pass that column as "
            "groups"
        )
    return warnings


def _to_config_value(value: Any) -> Any:
    """Convert a callable to its import path, and NumPy values, as a search passes, to Python."""
    return custom_code.get_import_path(value) if callable(value) else np.asarray(value).tolist()


def _is_order_invariant(config: Config) -> bool:
    """Return whether training depends only on the total weight of each distinct row."""
    is_full_batch = config.trainer.batch_size is None and not config.data.val_fraction
    mixes_rows = config.model.dropout or config.model.norm == "batch" or config.custom_code_paths
    return is_full_batch and not mixes_rows


def _merge_duplicates(
    X: np.ndarray, y: np.ndarray, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the distinct rows in sorted order, with their total weights.

    Integer weights and repeated rows then round identically. Otherwise a long training amplifies
    the rounding differences between them.
    """
    weights = np.ones(len(y)) if sample_weight is None else np.ravel(sample_weight).astype(float)
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    bits = np.column_stack([X, y]).astype(np.float64, order="C").view(np.int64)  # NaN equals NaN.
    _, first, inverse = np.unique(bits, axis=0, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, weights)
    return X[first], y[first], None if (totals == 1).all() else totals


@dataclass(eq=False, repr=False)
class _AdaptNet(BaseEstimator):
    """Store the parameters, most of which are the config keys of the same name.

    Args:
        width, depth, activation, dropout, norm, residual, init: `model.*`.
        optimizer: The name of a built-in optimizer.
        lr, weight_decay, momentum, schedule, ema: `optimizer.*`.
        epochs, batch_size, patience, loss, tweedie_power, device, dtype: `trainer.*`.
        class_weight: `trainer.class_weight`, or a dictionary of weights by label.
        val_fraction, split, scaling, keep_sign: `data.*`.
        tune: True runs `adaptnet.tune` instead, and a number is its budget in seconds. Of the
            parameters above, only `class_weight`, `split` and `device` then apply.
        random_state: The seed, a `RandomState`, or None for a random seed.
    """

    # A parameter that an older pickle lacks resolves to its default, a class attribute.
    width: int | Sequence[int] = 128
    depth: int = 2
    _: KW_ONLY
    activation: str | Callable[..., Any] = "relu"
    dropout: float = 0.0
    norm: str | None = None
    residual: bool = False
    init: str = "auto"
    optimizer: str = "adamw"
    lr: float = 0.003
    weight_decay: float = 0.0
    momentum: float = 0.0
    schedule: str = "constant"
    ema: float | None = None
    epochs: int | str = "auto"
    batch_size: int | None = 64
    patience: int | str | None = "auto"
    loss: str | Callable[..., Any] = "auto"
    tweedie_power: float = 1.5
    class_weight: Any = None
    val_fraction: float = 0.15
    split: str = "auto"
    scaling: str = "standard"
    keep_sign: bool = True
    device: str = "auto"
    dtype: str = "float32"
    tune: bool | float = False
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_inputs(self, X: Any, reset: bool) -> Any:
        """Return a numeric array, or a DataFrame if `fit` received one with text or dates."""
        X = fill_masked_values(X)
        if reset:
            dtypes = getattr(X, "dtypes", ()) if getattr(X, "ndim", 2) == 2 else ()
            kinds = [getattr(dtype, "kind", "f") for dtype in dtypes]
            self._as_table = not set(kinds) <= set("biuf")
        if self._as_table:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        checks = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 2 if reset else 1}
        return validate_data(self, X, reset=reset, **checks)

    def _validate_fit_data(self, data: _FitData, y_dtype: type | None) -> _FitData:
        """Validate the inputs and targets, and repeat a scalar weight as scikit-learn does."""

        def check_targets(y: Any, name: str) -> np.ndarray:
            return check_array(
                fill_masked_values(y), ensure_2d=False, dtype=y_dtype, input_name=name
            )

        X = self._validate_inputs(data.X, reset=True)
        if data.y is None:
            name = type(self).__name__
            raise UserError(f"{name} requires y to be passed, but the target y is None.")
        data = replace(data, X=X, y=check_targets(data.y, "y"))
        if isinstance(data.sample_weight, Real):
            data = replace(data, sample_weight=np.full(len(data.y), data.sample_weight))
        if self.split not in ("auto", "random"):
            raise UserError(f"split must be 'auto' or 'random', got {self.split!r}.")
        if data.groups is not None and self.split == "random":
            raise UserError("groups would have no effect with split='random'. Remove one of them.")
        if (data.X_val is None) != (data.y_val is None):
            raise UserError("X_val and y_val must be passed together.")
        if data.X_val is None:
            return data
        if self.tune or self.val_fraction not in (0, _AdaptNet.val_fraction):
            name = "tune" if self.tune else "val_fraction"
            raise UserError(
                f"X_val conflicts with {name}={getattr(self, name)!r}, which takes the validation "
                "rows from X. Remove one of them."
            )
        X_val = self._validate_inputs(data.X_val, reset=False)
        return replace(data, X_val=X_val, y_val=check_targets(data.y_val, "y_val"))

    @enable_data_warnings()
    def _fit_model(self, data: _FitData, task: Task, class_weight: Any) -> Self:
        seed = self.random_state
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        if self.tune:
            overrides: dict[str, Any] = {"data.task": task, "trainer.device": self.device}
            overrides |= {"trainer.class_weight": class_weight, "seed": seed}
            self.model_ = self._tune_model(data, overrides | {"data.split": self.split})
        else:
            config = self._build_config(task, class_weight, seed, data.X_val is not None)
            self.model_ = self._train_model(data, config)
        self.n_iter_ = self.model_.metrics["epochs"]
        return self

    def _build_config(self, task: Task, class_weight: Any, seed: int, has_val_rows: bool) -> Config:
        settings = {
            section: {name: _to_config_value(getattr(self, name)) for name in names}
            for section, names in _PARAMETERS_BY_SECTION.items()
        }
        settings["data"] |= {"name": IN_MEMORY_DATA_NAME, "task": task, "test_fraction": 0}
        if has_val_rows:  # At 0, the config would disable early stopping.
            settings["data"]["val_fraction"] = DataConfig.val_fraction
        settings["model"]["name"] = "mlp"
        settings["optimizer"]["name"] = self.optimizer
        if self.optimizer == "muon":  # as `optimizer=muon` sets them
            momentum = settings["optimizer"]["momentum"] or 0.95
            settings["optimizer"] |= {"momentum": momentum, "nesterov": True}
        settings["trainer"]["class_weight"] = class_weight
        config = parse_section(Config, {**settings, "seed": seed})
        self._reject_unused_parameters(config)
        return config

    def _reject_unused_parameters(self, config: Config) -> None:
        """Raise if `config` ignores a parameter that differs from its default."""
        defaults = vars(_AdaptNet())
        for section, names in _PARAMETERS_BY_SECTION.items():
            for name in names:
                key, value = f"{section}.{name}", _to_config_value(getattr(self, name))
                condition = OPTIONS_BY_KEY[key].applies_if
                if condition and value != defaults[name] and is_option_ignored(config, key):
                    raise UserError(
                        f"The parameter {name} would have no effect: it is read only "
                        f"{condition.description}. Leave it at its default, {defaults[name]!r}."
                    )

    def _create_source(self, data: _FitData, config: DataConfig) -> DataSource:
        held_out = {"groups": data.groups, "x_val": data.X_val, "y_val": data.y_val}
        source = create_memory_source(data.X, data.y, config, data.sample_weight, **held_out)
        if not self._as_table and hasattr(self, "feature_names_in_"):
            return replace(source, columns=tuple(map(Column, self.feature_names_in_)))
        return source

    def _train_model(self, data: _FitData, config: Config) -> Model:
        source = self._create_source(data, config.data)
        dataset = prepare_dataset(source, config.data, config.precision)
        emit_data_warnings(_collect_leakage_warnings(dataset, data))
        if not self._as_table and _is_order_invariant(config):
            merged = _FitData(*_merge_duplicates(data.X, data.y, data.sample_weight))
            with suppress_data_warnings():  # The warnings above have the caller's row numbers.
                source = self._create_source(merged, config.data)
                dataset = prepare_dataset(source, config.data, config.precision)
        model = train_in_memory(config, dataset)
        model.calibrate(dataset)
        return model

    def _tune_model(self, data: _FitData, overrides: dict[str, Any]) -> Model:
        settings = {"data": "table", "data.name": IN_MEMORY_DATA_NAME}
        overrides |= {"tune.seconds": None if self.tune is True else float(self.tune)}
        create_source = partial(self._create_source, data)
        with TemporaryDirectory() as directory:
            model = api.tune_source(create_source, settings, overrides, directory, verbose=False)
        model.folder = None
        return model


_AdaptNet.__init__.__doc__ = _AdaptNet.__doc__  # so that the estimators' help lists them


class AdaptNetRegressor(RegressorMixin, _AdaptNet):
    """A fully connected network for one or many targets. Inputs and targets need no scaling.

    `__init__` lists the parameters. After `fit`, `model_` is the trained `Model`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train the network.

        Args:
            X: An (N, D) array, in which NaN is missing, or a DataFrame with columns of any type.
            y: (N,) or (N, K) targets.
            sample_weight: (N,) non-negative weights, or a scalar.
            X_val, y_val: The validation rows, which replace `val_fraction`.
            groups: (N,) labels. The rows of a label are all trained on, or all validated on.
        """
        data = _FitData(X, y, sample_weight, X_val, y_val, groups)
        data = self._validate_fit_data(data, np.float64)
        return self._fit_model(data, "regression", self.class_weight)

    def predict(self, X: Any) -> np.ndarray:
        """Predict (N,) or (N, K) targets for the rows of `X`, which has the columns of `fit`."""
        check_is_fitted(self, "model_")
        return self.model_.predict(self._validate_inputs(X, reset=False))


class AdaptNetClassifier(ClassifierMixin, _AdaptNet):
    """A fully connected network for classes, or for several labels of 0 and 1.

    `__init__` lists the parameters. After `fit`, `model_` is the trained `Model`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train the network.

        Args:
            X: An (N, D) array, in which NaN is missing, or a DataFrame with columns of any type.
            y: (N,) labels of any type, or an (N, K) matrix of 0 and 1.
            sample_weight: (N,) non-negative weights, or a scalar.
            X_val, y_val: The validation rows, which replace `val_fraction`.
            groups: (N,) labels. The rows of a label are all trained on, or all validated on.
        """
        data = _FitData(X, y, sample_weight, X_val, y_val, groups)
        data = self._validate_fit_data(data, y_dtype=None)
        y, sample_weight = data.y, data.sample_weight
        check_classification_targets(y)
        if type_of_target(y) == "multilabel-indicator":
            self.classes_, self._label_type = np.arange(y.shape[1]), y.dtype
            return self._fit_model(data, "multilabel", self.class_weight)
        y = weighted_y = column_or_1d(y, warn=True)
        if sample_weight is not None:  # A class with a total weight of 0 is not learned.
            row_weights = parse_weight_array(sample_weight, np.zeros((len(y), 0)), "sample_weight")
            weighted_y = y[row_weights > 0]
        self.classes_, class_weight = np.unique(weighted_y), self.class_weight
        if isinstance(class_weight, dict):
            labels = np.unique(y)
            label_weights = compute_class_weight(class_weight, classes=labels, y=y)
            class_weight = label_weights[np.isin(labels, self.classes_)].tolist()
        data = replace(data, y=np.searchsorted(self.classes_, y))
        if data.y_val is not None:  # A row of an unknown class gets -1, and is left out.
            indices = {label: index for index, label in enumerate(self.classes_.tolist())}
            labels = column_or_1d(data.y_val, warn=True)
            data = replace(data, y_val=np.array([indices.get(v, -1) for v in labels.tolist()]))
        return self._fit_model(data, "classification", class_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of `classes_` for the rows of `X`."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(self._validate_inputs(X, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        """Predict (N,) labels, or an (N, K) matrix of 0 and 1, for the rows of `X`."""
        probabilities = self.predict_proba(X)
        indices = self.model_.create_decision_rule().predict_indices(probabilities)
        if self.model_.task.has_classes:
            return self.classes_[indices[:, 0]]
        return indices.astype(self._label_type)
