"""One job's config, resolved against its data: its network, loss, batches and length."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from adaptnet.backends.criterion import Criterion
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec import group_setup, job_setup
from adaptnet.backends.spec.custom_metrics import CustomMetrics
from adaptnet.backends.spec.evaluation_schedule import (
    LOG_EVALUATIONS_PER_DECADE,
    EvaluationSchedule,
)
from adaptnet.backends.spec.metric_tracking import MetricTracker
from adaptnet.backends.spec.output_format import adapt_dataset_to_module
from adaptnet.backends.state import TrainingState
from adaptnet.config import Config
from adaptnet.config.schema import get_shared_pack_settings
from adaptnet.errors import UserError
from adaptnet.models.losses import create_loss, get_loss_name
from adaptnet.models.mlp import MLP
from adaptnet.models.weight_layout import allocate_zeros
from adaptnet.optim.optimizers import OPTIMIZERS, UpdateRule
from adaptnet.optim.torch_optimizers import resolve_torch_optimizer, resolve_update_rule

# Data sets below this size are copied side by side, so that their jobs can share a pack.
SMALL_DATA_BYTES = 2**20
# `auto` is about this many steps, within these numbers of epochs.
_AUTO_STEPS, _MIN_AUTO_EPOCHS, _MAX_AUTO_EPOCHS = 20_000, 50, 2000
_AUTO_PATIENCE_STEPS, _MIN_AUTO_PATIENCE, _MAX_AUTO_PATIENCE = 2000, 15, 300
# The report draws the fit of a line as a path on its loss surface.
_LINEAR_FIT_SNAPSHOT_COUNT = 100
_SAMPLER_EPOCH_STEPS = 100
_MAX_EVALUATION_COUNT = 10**7


class TrainingSpec:
    """Validates `config` against `dataset`, and allocates nothing large. It never changes."""

    def __init__(
        self,
        config: Config,
        dataset: EncodedDataset,
        backend: str = "torch",
        eager_reason: str | None = None,
    ) -> None:
        dataset = adapt_dataset_to_module(config, dataset.get_job_variant(config))
        self.config, self.dataset, self.backend = config, dataset, backend
        trainer, self.task = config.trainer, dataset.task
        self.loss = create_loss(trainer, dataset.encoder.task, self.task.head)
        self.class_weights = dataset.compute_class_weights(trainer)
        job_setup.validate_job_config(config, dataset, self.loss)
        self.network = network = job_setup.create_network(config, dataset)
        self._resolve_batches()
        self._resolve_training_length()
        self.group_schedule = group_setup.create_group_schedule(self, dataset, network)

        traits = job_setup.probe_custom_code(config, dataset, network, self.batch_sizes)
        self.traits = traits = group_setup.add_batching_reason(traits, config, self.group_schedule)
        self.criterion = Criterion(self.loss, config, dataset.encoder, traits.term_names)
        self.eager_reason = (eager_reason or traits.eager_reason) if backend == "torch" else None
        self.dropout_widths = [] if self.eager_reason else traits.dropout_widths
        if isinstance(network, MLP):
            self.dropout_widths = network.dropout_widths
        self.requires_unsharded_batches = job_setup.requires_unsharded_batches(
            config, network, traits
        )
        # A plain loop does not shuffle a full batch, and custom code may depend on its order.
        self.should_shuffle = self.steps_per_epoch > 1 or isinstance(network, MLP)
        self.should_shuffle &= not config.data.is_sampled
        self._resolve_history_columns()

        # Squared errors could overflow float32. A softmax cannot, and is slow in float64.
        self.score_dtype = dataset.dtype if self.task.head == "softmax" else torch.float64
        self.loss_scale = max(dataset.target_mean_square, traits.loss_scale)

    def for_backend(self, backend: str, eager_reason: str | None = None) -> "TrainingSpec":
        """Return this spec for `backend`, or with an `eager_reason` for eager training."""
        # Validation may have called a custom loss, so training needs a new instance of it.
        if eager_reason or job_setup.has_custom_step_code(self.config):
            backend = "torch" if eager_reason else backend
            return TrainingSpec(self.config, self.dataset, backend, eager_reason)
        spec = copy.copy(self)
        spec.backend = backend
        return spec

    @property
    def is_compiled(self) -> bool:
        return self.backend == "native"

    @property
    def counts_steps(self) -> bool:
        """Whether the x axis of curves, in TensorBoard and in figures, is steps and not epochs."""
        return self.config.trainer.steps is not None or self.config.data.is_sampled

    @property
    def needs_verification(self) -> bool:
        """Whether custom code runs on a fast path, which must keep matching eager PyTorch."""
        is_fast_path = not (self.eager_reason or self.config.is_closed_form)
        return is_fast_path and job_setup.has_custom_step_code(self.config)

    @property
    def layer_dtype(self) -> torch.dtype:
        is_mixed = self.config.trainer.dtype == "bfloat16" and self.backend == "triton"
        return torch.bfloat16 if is_mixed else self.dataset.dtype

    def _resolve_batches(self) -> None:
        config, data = self.config, self.config.data
        row_count = len(self.dataset.splits["train"])
        if data.folds and not data.is_split_by_column and not data.train_rows:
            # Ungrouped folds differ by a row at most. Repeating one lets them share a pack.
            pooled_count = row_count + len(self.dataset.source_dataset.val)
            if pooled_count - pooled_count // data.folds == row_count + 1:
                row_count += 1
        if data.is_sampled:
            is_logarithmic = config.trainer.eval_spacing == "log"
            step_count = data.epoch_steps
            if step_count == "auto":
                step_count = 1 if is_logarithmic else _SAMPLER_EPOCH_STEPS
            row_count = step_count * (config.trainer.batch_size or row_count)
        batch_size = min(
            row_count, config.trainer.batch_size or (data.rows if data.is_sampled else row_count)
        )
        if config.is_closed_form:
            batch_size = row_count
        if job_setup.has_batch_norm(config, self.network):
            if batch_size == 1:
                raise UserError("Batch normalisation needs a trainer.batch_size of 2 or more.")
            if row_count % batch_size == 1:
                row_count += 1  # BatchNorm requires at least 2 rows, so one is repeated.
        self.rows_per_epoch, self.batch_size = row_count, batch_size
        self.batch_sizes = tuple(filter(None, (batch_size, row_count % batch_size)))
        self.steps_per_epoch = math.ceil(row_count / batch_size)

    def _resolve_training_length(self) -> None:
        """Resolve `auto` in steps, since an epoch of a small table has only a few."""
        trainer, epoch_count = self.config.trainer, self.config.trainer.epochs
        if epoch_count == "auto":
            epoch_count = math.ceil(_AUTO_STEPS / self.steps_per_epoch)
            if not self.config.data.is_sampled:
                epoch_count = min(max(epoch_count, _MIN_AUTO_EPOCHS), _MAX_AUTO_EPOCHS)
        step_count = trainer.steps or epoch_count * self.steps_per_epoch
        self.total_steps = 1 if self.config.is_closed_form else step_count
        self.total_epochs = math.ceil(self.total_steps / self.steps_per_epoch)
        is_logarithmic = trainer.eval_spacing == "log"
        self.evaluation_schedule = EvaluationSchedule(trainer.eval_every, is_logarithmic)
        self.evaluation_count = self.evaluation_schedule.count_evaluations(self.total_epochs)
        if self.evaluation_count > _MAX_EVALUATION_COUNT:
            raise UserError(
                f"trainer.steps={trainer.steps} would record over {_MAX_EVALUATION_COUNT:,} "
                "epochs. Raise trainer.eval_every, or set trainer.eval_spacing=log."
            )
        patience, self._min_stop_ratio = trainer.patience, 1.0
        if patience == "auto":
            patience = math.ceil(_AUTO_PATIENCE_STEPS / self.steps_per_epoch)
            min_patience = _MIN_AUTO_PATIENCE * trainer.eval_every
            if not self.config.data.is_sampled:  # A sampler's epoch may be a single step.
                patience = min(patience, _MAX_AUTO_PATIENCE)
            patience = max(patience, min_patience)
            if is_logarithmic:  # It covers as many evaluations, however far apart they get.
                self._min_stop_ratio = 10 ** (_MIN_AUTO_PATIENCE / LOG_EVALUATIONS_PER_DECADE)
        self.patience: int | None = patience

    def get_early_stopping_epoch(self, best_epoch: int) -> int:
        """Return the epoch from which an evaluation stops the job, unless it is a new best."""
        if self.patience is None:
            return sys.maxsize
        return max(best_epoch + self.patience, int(best_epoch * self._min_stop_ratio))

    def _resolve_history_columns(self) -> None:
        trainer, dataset = self.config.trainer, self.dataset
        self.has_validation = "val" in dataset.splits
        names: tuple[str, ...]
        self.built_in_metric_names = names = ("loss", *self.task.metric_names)
        self.loss_name, terms = (
            "loss",
            self.traits.term_names,
        )  # the metric that holds `trainer.loss`
        if not dataset.encoder.has_predictions:
            self.built_in_metric_names, names = (), ("loss", *terms)
        elif trainer.objective:  # `loss` is always what training minimizes.
            self.loss_name = get_loss_name(trainer, self.task.head)
            built_in = (f"built_in_{x}" if x in terms else x for x in (self.loss_name, *names[1:]))
            names = ("loss", *built_in, *terms)
        self.custom_metrics = CustomMetrics(trainer.metrics, names, dataset.has_row_weights)
        self.metric_names = (*names, *self.custom_metrics.names)
        self.metric_tracker = MetricTracker(
            self.config, dataset, self.network, self.metric_names, terms
        )
        self.history_columns = ["loss/train", "lr", "grad_norm"]
        if self.has_validation:
            self.history_columns += [f"{name}/val" for name in self.metric_names]
        # Only these and the training columns before them show divergence, if they are not finite.
        self.essential_metric_count = len(names) - len(terms)
        self.history_columns += [*self.metric_tracker.columns, *(f"{name}/train" for name in terms)]

    def count_examples(self, steps: range) -> int:
        """Count the examples in `steps`, which index the steps of one epoch."""
        stop_row = min(steps.stop * self.batch_size, self.rows_per_epoch)
        return stop_row - steps.start * self.batch_size

    def get_loss_weights(self, split: str) -> Tensor | None:
        """Return the (N, 1) products of sample weights and class weights."""
        weights = self.dataset.splits[split].weight
        if self.class_weights is None:
            return weights
        classes = self.dataset.splits[split].y.long()
        class_weights = self.class_weights.to(self.dataset.dtype)[classes]
        return class_weights if weights is None else class_weights * weights

    @property
    def update_rules(self) -> list[UpdateRule]:
        """One for each parameter group, if the optimizer is built in or can be compiled."""
        schedule = self.group_schedule
        return schedule.rules if schedule else [resolve_update_rule(self.config.optimizer)]

    @property
    def moment_count(self) -> int:
        """The state values of a built-in optimizer for each trainable weight."""
        optimizer = OPTIMIZERS.get(self.config.optimizer.name)
        return len(optimizer.moment_names) if optimizer else 0

    def create_initial_state(self, weights: Tensor | None = None) -> TrainingState:
        """Create the state before the first step. `weights` are the initial ones, if known."""
        config, dataset = self.config, self.dataset
        if weights is None:
            weights = self.network.create_initial_weights(config.seed, dataset.dtype)
            if pretrained := dataset.pretrained:
                pretrained.copy_weights_into(weights, self.network, config.model, dataset.encoder)
        moments = allocate_zeros((self.moment_count, self.network.trainable_size), weights.dtype)
        ema_weights = None if config.optimizer.ema is None else weights.clone()
        snapshots = {0: weights.clone()} if self.snapshot_epochs else {}
        return TrainingState(weights, weights.clone(), moments, ema_weights, snapshots=snapshots)

    @functools.cached_property
    def snapshot_epochs(self) -> set[int]:
        """Geometrically spaced, because a network changes fastest at the start."""
        snapshot_count = self.config.trainer.snapshots
        if not snapshot_count and self.dataset.input_count == 1 and self.config.model.is_linear:
            snapshot_count = _LINEAR_FIT_SNAPSHOT_COUNT
        epochs = [0]
        for index in range(1, snapshot_count + 1):
            epoch = max(epochs[-1] + 1, round(self.total_epochs ** (index / snapshot_count)))
            epochs.append(self.get_evaluation_epoch(epoch))
        return set(epochs[1:])

    @property
    def pack_key(self) -> tuple[object, ...]:
        """Equal for jobs that can share a pack."""
        config, dataset = self.config, self.dataset
        ends_mid_epoch = self.total_steps % self.steps_per_epoch
        return (
            None if dataset.expanded_bytes < SMALL_DATA_BYTES else replace(config.data, fold=None),
            (self.task.head, tuple(dataset.splits), dataset.has_row_weights),
            (self.rows_per_epoch, self.batch_size, self.total_steps if ends_mid_epoch else None),
            (self.network.pack_key, config.optimizer.ema is None),
            isinstance(resolve_torch_optimizer(config.optimizer), str),  # It selects the backend.
            self.group_schedule and self.group_schedule.pack_key,
            *map(get_shared_pack_settings, (config.model, config.optimizer, config.trainer)),
            (config.data, repr(config.data.arguments)) if config.data.is_sampled else None,
            (dataset.encoder.input_format, dataset.encoder.target_format, *self.history_columns),
            (self.traits.has_draws, *config.trainer.objective_arguments),
            (self.traits.state_reason, self.eager_reason),
        )

    def get_evaluation_epoch(self, epoch: int) -> int:
        """Return the first epoch, from `epoch` on, that ends with an evaluation."""
        return min(self.evaluation_schedule.get_epoch(epoch), self.total_epochs)

    def get_next_evaluation_epoch(self, step_count: int) -> int:
        return self.get_evaluation_epoch(step_count // self.steps_per_epoch + 1)


def group_consecutive[T](items: Sequence[T], key: Callable[[T], object]) -> list[slice]:
    """Return a slice for each run of consecutive `items` with equal keys."""
    runs, start = [], 0
    for _, run in groupby(items, key):
        runs.append(slice(start, start + len(list(run))))
        start = runs[-1].stop
    return runs
