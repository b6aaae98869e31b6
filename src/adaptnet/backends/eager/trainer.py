"""Eager training: a plain loop over one job's real module and optimizer. It is the reference."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.backends import dropout
from adaptnet.backends.batch_loss import BatchLoss, HashedDropout, autocast
from adaptnet.backends.batches import create_epoch_permutation, create_row_order
from adaptnet.backends.criterion import LOSS
from adaptnet.backends.device_tables import get_device_table
from adaptnet.backends.eager.optimizer import BuiltInOptimizer
from adaptnet.backends.protocol import ExecutionContext, SplitScores
from adaptnet.backends.random_stream import Purpose, RandomStream
from adaptnet.backends.scoring import BuiltInMetrics
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.backends.step_hooks import BatchSource, PostStep
from adaptnet.data.source import iterate_blocks
from adaptnet.models.losses import CustomLoss
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.module_state import (
    PythonState,
    export_state,
    load_extra_states,
    load_state,
    restore_module,
)
from adaptnet.models.randomness import (
    capture_generators,
    restore_generators,
    seed_global_generators,
)
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker
from adaptnet.optim.custom_optimizer import CustomOptimizer, unpack_state
from adaptnet.optim.optimizers import compute_clip_factor, update_ema
from adaptnet.optim.parameter_groups import build_param_groups, find_group_index
from adaptnet.optim.schedules import Schedule


@contextmanager
def open_trainer(
    spec: TrainingSpec, state: TrainingState, context: ExecutionContext
) -> Iterator["EagerTrainer"]:
    """Give the job the global generators, and the globals of its code, until the body ends."""
    with seed_global_generators(spec.config.seed, context.device), torch.enable_grad():
        construction_tracker = StateTracker(locate_training_code(spec.config))
        trainer = EagerTrainer(spec, state, context.device)
        try:
            yield trainer
        finally:
            if context.is_sweep:  # The next job starts from the same globals.
                for tracker in (trainer.tracker, construction_tracker):
                    tracker.roll_back(tracker.baseline)


class EagerTrainer:
    def __init__(self, spec: TrainingSpec, state: TrainingState, device: torch.device) -> None:
        config, splits = spec.config, spec.dataset.splits
        self._spec, self._state, self._device = spec, state, device
        self._network = network = cast(ModuleNetwork, spec.network)
        self._module = module = network.construct_module(config.seed)
        network.load_weights(module, state.weights)
        module.to(device)
        self._batch_loss = BatchLoss(module, spec.criterion)
        self._parameters = dict(module.named_parameters())

        instances: dict[str, Any] = {"model": module}
        if isinstance(spec.loss, CustomLoss):
            instances["loss"] = spec.loss.function
        self._optimizer: CustomOptimizer | BuiltInOptimizer
        self._groups = spec.group_schedule.groups if spec.group_schedule else []
        if config.optimizer._target_:
            groups = build_param_groups(self._groups, self._parameters)
            parameters: list[Tensor] = list(self._parameters.values())
            self._optimizer = CustomOptimizer(config.optimizer, parameters, groups)
            instances["optimizer"] = self._optimizer.instance
        else:
            self._optimizer = BuiltInOptimizer(spec, state, self._parameters)
        self.tracker = StateTracker(locate_training_code(config), instances, device)
        self._restore_state()

        self._tables = {split: get_device_table([spec], split, device) for split in splits}
        row_weights, ema_weights = spec.get_loss_weights("train"), state.ema_weights
        self._row_weights = None if row_weights is None else row_weights[:, 0].to(device)
        self._ema_weights = None if ema_weights is None else ema_weights.to(device, copy=True)
        self._row_order = create_row_order(config.seed, len(splits["train"]), spec.rows_per_epoch)
        self._schedule = Schedule.from_spec(spec)
        self._metrics = BuiltInMetrics([spec], device)
        self.steps_taken = state.step_count
        self._source = BatchSource(config, spec.dataset) if config.data.is_sampled else None
        self._post_step = PostStep(config) if config.trainer.post_step else None
        # Code that could be compiled draws what it would draw there.
        has_draws = spec.traits.has_draws or config.data.is_sampled
        self._uses_streams = has_draws and not spec.traits.state_reason

    def _restore_state(self) -> None:
        config, state = self._spec.config.optimizer, self._state
        if saved := state.optimizer_state:
            if state.python_state is None:  # The run began in a pack.
                names: list[list[str]] = [[] for _ in self._groups] or [[]]
                for name in self._parameters:
                    names[find_group_index(self._groups, name)].append(name)
                saved = unpack_state(config, saved, self._network, *names)
            self._optimizer.load_state(saved)
        if state.python_state is not None:
            load_state(self._module, state.python_state, self.tracker, self._device)
        elif pretrained := self._spec.dataset.pretrained:
            load_extra_states(self._module, pretrained.extra_states, self._device)
        restore_generators(state.generators, self._device)
        for name, gradient in state.gradients.items():
            self._parameters[name].grad = gradient.to(self._device, copy=True)

    def train_epoch(self) -> list[float]:
        """Train to the end of an epoch. Return the mean loss, the last rate and the last ‖g‖."""
        spec, optimizer = self._spec, self._optimizer
        epoch, first_step = divmod(self.steps_taken, spec.steps_per_epoch)
        stop_step = min(spec.steps_per_epoch, spec.total_steps - epoch * spec.steps_per_epoch)
        batches = self._get_row_indices(epoch).split(spec.batch_size)[first_step:stop_step]
        steps, group_values = self.steps_taken + np.arange(len(batches)), None
        factors = self._schedule.compute_factor(steps).tolist()
        if (schedule := spec.group_schedule) and schedule.scheduler:
            group_values = iter(schedule.compute_values(steps, self._state.plateau).T.tolist())
        sums = torch.zeros(1 + len(spec.traits.term_names), device=self._device)

        with custom_code.wrap_custom_code_errors("the model's train()"):
            self._network.set_training(self._module)
        optimizer.set_mode("train")
        for rows, factor in zip(batches, factors, strict=True):
            closure = partial(
                self._compute_gradients, rows, self._draw_batch(), rows is batches[-1]
            )
            loss = closure()
            sums, norm = sums + self._terms * len(rows), self._gradient_norm
            if group_values:
                optimizer.set_group_values(next(group_values))
            optimizer.step(factor, loss, closure)
            if self._post_step:
                self._post_step(self._module)
            self.steps_taken += 1
            self._update_ema_weights()
        optimizer.set_mode("eval")
        mean_loss, *self.term_means = (total / sum(map(len, batches)) for total in sums.tolist())
        return [mean_loss, optimizer.lr, norm.item()]

    def _draw_batch(self) -> list[Tensor] | None:
        if self._source is None:
            return None
        with self._open_streams(self._spec.batch_size, Purpose.SAMPLER):
            return [x.to(self._device) for x in self._source.draw_batch(self._spec.batch_size)]

    def _open_streams(self, row_count: int, purpose: Purpose) -> AbstractContextManager[Any]:
        stack, spec, step = ExitStack(), self._spec, self.steps_taken
        if not self._uses_streams:
            return stack
        stack.enter_context(RandomStream.for_step(spec.config.seed, step, row_count, purpose))
        if (widths := spec.traits.dropout_widths) and purpose is Purpose.LOSS:
            position_keys = dropout.compute_position_keys([spec.config.seed], row_count)[0]
            keys = torch.tensor(dropout.compute_unit_keys(step, 1, widths)[0], device=self._device)
            unit_keys, positions = (
                keys.split(widths),
                torch.tensor(position_keys, device=self._device),
            )
            stack.enter_context(HashedDropout(positions, lambda call, _: unit_keys[call]))
        return stack

    def _open_evaluation_stream(self, rows: slice, is_used: bool) -> AbstractContextManager[Any]:
        if not is_used:
            return nullcontext()
        return RandomStream.for_evaluation(torch.arange(rows.start, rows.stop))

    def _get_row_indices(self, epoch: int) -> Tensor:
        if self._spec.should_shuffle:
            indices = self._row_order[create_epoch_permutation(epoch, self._spec.rows_per_epoch)]
        else:
            indices = np.sort(self._row_order)
        return torch.from_numpy(indices).long().to(self._device)

    def _select_rows(self, split: str, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return copies, since custom code may change them, or ask for their gradients."""
        table = self._tables[split]
        x = table.x[rows, : table.width - 1].clone(memory_format=torch.contiguous_format)
        y = table.y[rows].clone()
        return x, y[:, 0] if self._spec.task.head == "softmax" else y

    def _compute_gradients(
        self, rows: Tensor, drawn: list[Tensor] | None, is_last_batch: bool
    ) -> Tensor:
        config, max_norm = self._spec.config, self._spec.config.optimizer.clip_norm
        self._optimizer.zero_grad()
        weights = None if self._row_weights is None else self._row_weights[rows]
        x, y = [part.clone() for part in drawn] if drawn else self._select_rows("train", rows)
        with (
            torch.enable_grad(),
            autocast(config.trainer.dtype, self._device),
            self._open_streams(len(x), Purpose.LOSS),
        ):
            terms = self._batch_loss.compute_terms(x, y, weights)
        loss = terms[LOSS]
        self._terms = torch.stack([term.detach().to(loss.device) for term in terms.values()])
        with custom_code.wrap_custom_code_errors("the backward pass"):
            loss.backward()
        self._gradient_norm = loss.new_zeros(())
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        if gradients and (max_norm or is_last_batch):
            norms = torch._foreach_norm([gradient.detach().to_dense() for gradient in gradients])
            self._gradient_norm = torch.stack(norms).norm()
            if max_norm:
                torch._foreach_mul_(gradients, compute_clip_factor(self._gradient_norm, max_norm))
        return loss

    def _update_ema_weights(self) -> None:
        if self._ema_weights is None:
            return
        weights, decay = self._ema_weights.clone(), self._spec.config.optimizer.ema or 0
        self._network.store_weights(self._module, weights)
        step, rate = weights.new_tensor([self.steps_taken, 1 - decay])
        (self._ema_weights,) = update_ema(self._ema_weights, weights, step, rate)

    def store_state(self) -> None:
        """Update the training state from the module and the optimizer."""
        spec, network, state = self._spec, self._network, self._state
        network.store_weights(self._module, state.weights)
        if self._ema_weights is not None:
            state.ema_weights = self._ema_weights.cpu()
        variables = self.tracker.export_changes(
            spec.traits.scratch_variables, include_attributes=not network.is_reproducible
        )
        state.python_state = export_state(self._module, network, variables, spec.dataset.dtype)
        state.optimizer_state = self._optimizer.export_state()
        state.generators = capture_generators(self._device)
        if self._optimizer.overrides_zero_grad:
            parameters = self._parameters.items()
            state.gradients = {name: p.grad.cpu() for name, p in parameters if p.grad is not None}

    def run_evaluation(self) -> list[float]:
        """Store the state, and return the history columns that follow the training ones."""
        spec, state, row = self._spec, self._state, []
        if spec.has_validation and self._ema_weights is None:
            row += self._score_module(self._module.eval(), "val")  # as in a plain loop
        self.store_state()
        score = partial(self.score_weights, python_state=state.python_state)
        if spec.has_validation and self._ema_weights is not None:
            row += score(state.evaluation_weights, ["val"])["val"]
        return (
            row + spec.metric_tracker.compute_row(state.evaluation_weights, score) + self.term_means
        )

    def score_weights(
        self, weights: Tensor, splits: Sequence[str], python_state: PythonState | None
    ) -> SplitScores:
        """Score a copy of the module on each of `splits`, with no effect on training."""
        seed, scores = self._spec.config.seed, {}
        for split in splits:
            with seed_global_generators(seed, self._device), self.tracker.preserve():
                module = restore_module(self._network, weights, seed, python_state)
                if python_state is not None:
                    self.tracker.assign_globals(python_state["variables"])
                scores[split] = self._score_module(module.to(self._device), split)
        return scores

    def _score_module(self, module: nn.Module, split: str) -> list[float]:
        """Return the values of `metric_names`."""
        spec, row_count = self._spec, len(self._spec.dataset.splits[split])
        blocks, scores = list(iterate_blocks(row_count, max(self._network.widths))), []
        if spec.dataset.encoder.has_predictions:
            scores = self._score_predictions(module, split, blocks)
        if not spec.criterion.objective:
            return scores

        # Every evaluation draws the same random numbers, so that epochs can be compared.
        batch_loss, totals = (
            BatchLoss(module, spec.criterion),
            np.zeros(1 + len(spec.traits.term_names)),
        )
        with seed_global_generators(spec.config.seed, self._device), self.tracker.preserve():
            for block in blocks:
                x, y = self._select_rows(split, block)
                with (
                    autocast(spec.config.trainer.dtype, self._device),
                    self._open_evaluation_stream(block, spec.traits.has_draws),
                ):
                    terms = batch_loss.compute_terms(x, y, None).values()
                totals += [term.item() * len(x) for term in terms]
        loss, *means = (totals / row_count).tolist()
        count = len(spec.built_in_metric_names)
        return [loss, *scores[:count], *means, *scores[count:]]

    def _score_predictions(self, module: nn.Module, split: str, blocks: list[slice]) -> list[float]:
        spec, table, rows = self._spec, self._tables[split], self._spec.dataset.splits[split]
        needs_grad, outputs = spec.traits.needs_grad_in_evaluation, []
        with torch.set_grad_enabled(needs_grad), autocast(spec.config.trainer.dtype, self._device):
            for block in blocks:
                x, _ = self._select_rows(split, block)
                with self._open_evaluation_stream(block, self._uses_streams):
                    outputs.append(spec.criterion.compute_outputs(module, x).detach())
        z = torch.cat(outputs).to(spec.score_dtype)
        row_weights = None if table.weight is None else table.weight.T
        sums = self._metrics.compute_sums(z.T[None], table.y.T, row_weights)
        scores = self._metrics.compute_means(sums, len(z))[0].tolist()
        if spec.custom_metrics:
            scores += spec.custom_metrics.compute_scores(spec.task, z.cpu(), rows.y, rows.weight)
        return scores
