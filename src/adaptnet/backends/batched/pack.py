"""A pack: the stacked buffers of its members, which a stepper advances all at once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adaptnet.backends.batched.cuda_graphs import CudaGraphRunner
from adaptnet.backends.batched.scoring import Scorer, group_members_for_scoring
from adaptnet.backends.batched.stepper import PackBuffers, PackStepper
from adaptnet.backends.batches import BatchSampler
from adaptnet.backends.devices import copy_to_device
from adaptnet.backends.pack_schedule import PackSchedule
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.metric_tracking import MetricTracker
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState

# Stopped members keep their slots until a smaller pack would repay the cost of building it.
_REPACK_ACTIVE_FRACTION = 0.85


class Pack:
    """Members with one `pack_key` and step count. Their states become views of its buffers."""

    def __init__(
        self,
        specs: Sequence[TrainingSpec],
        states: Sequence[TrainingState],
        context: ExecutionContext,
        stepper_class: type[PackStepper],
        use_cuda_graph: bool = False,
    ) -> None:
        spec, device, step_count = specs[0], context.device, states[0].step_count
        self.specs, self.process_group = specs, context.process_group
        self.epoch, self._first_step = divmod(step_count, spec.steps_per_epoch)
        self.active_states = dict(enumerate(states))  # by slot
        self._device_active_count = len(specs)  # as in `active_mask`
        # The states all come from the host, or all from an earlier pack.
        self.best_weights = _stack_on_device([state.best_weights for state in states], device)
        ema_weights = [state.ema_weights for state in states if state.ema_weights is not None]
        # A custom optimizer holds its own rates, so it takes only the schedule's factor.
        rates = [1.0 if x.config.optimizer._target_ else x.config.optimizer.lr for x in specs]
        self._schedule = PackSchedule(specs, states, rates)
        inputs = self._compute_epoch_inputs()
        has_groups = spec.group_schedule and not spec.group_schedule.sets_only_rate
        self.buffers = buffers = PackBuffers(
            specs=specs,
            states=states,
            active_indices=self.active_states.keys(),
            weights=_stack_on_device([state.weights for state in states], device),
            moments=_stack_on_device([state.moments for state in states], device, dim=1),
            ema_weights=_stack_on_device(ema_weights, device) if ema_weights else None,
            active_mask=torch.ones(len(specs), dtype=torch.int8, device=device),
            batches=BatchSampler(specs, device),
            learning_rates=self.best_weights.new_zeros(spec.steps_per_epoch, len(specs)),
            group_inputs=self.best_weights.new_zeros(inputs.shape) if has_groups else None,
            steps_taken=torch.tensor(step_count).to(device),
            has_constant_rates=self._schedule.is_constant,
        )
        self._bind_state_views(buffers.weights, buffers.moments, buffers.ema_weights)
        self._upload_inputs(inputs)

        self.stepper = stepper_class(buffers, self.process_group, use_cuda_graph)
        weights = buffers.weights if buffers.ema_weights is None else buffers.ema_weights
        scorers = {
            split: [
                Scorer(
                    specs[group], weights[group], split, stepper_class, buffers.active_mask[group]
                )
                for group in group_members_for_scoring(specs, device)
            ]
            for split in (["val"] if spec.has_validation else []) + spec.metric_tracker.splits
        }
        evaluate = partial(_compute_evaluation_columns, scorers, spec.metric_tracker, weights)
        can_capture = stepper_class.can_capture_scoring and scorers and not spec.custom_metrics
        self._evaluate = CudaGraphRunner(evaluate) if use_cuda_graph and can_capture else evaluate

    def _bind_state_views(
        self, weights: Tensor, moments: Tensor, ema_weights: Tensor | None
    ) -> None:
        self.weights, self.moments, self.ema_weights = weights, moments, ema_weights
        _assign_rows(self.buffers.states, weights, self.best_weights, moments, ema_weights)

    def start_epoch(self) -> None:
        # Between launches, since the mask must not change while a kernel reads it.
        if self._device_active_count != len(self.active_states):
            mask = np.zeros(len(self.specs), np.int8)
            mask[list(self.active_states)] = 1
            copy_to_device(mask, self.buffers.active_mask)
            self._device_active_count = len(self.active_states)
        self.buffers.batches.start_epoch(self.epoch)
        step_count = self.epoch * self.specs[0].steps_per_epoch + self._first_step
        self.buffers.steps_taken.fill_(step_count)
        if not self._schedule.is_constant:
            self._upload_inputs(self._compute_epoch_inputs())

    def _compute_epoch_inputs(self) -> np.ndarray:
        """Return the (steps, rows, M) scheduled values of the next epoch."""
        length = self.specs[0].steps_per_epoch
        return self._schedule.compute_inputs(np.arange(length) + self.epoch * length).T

    def _upload_inputs(self, inputs: np.ndarray) -> None:
        copy_to_device(np.ascontiguousarray(inputs[:, 0]), self.buffers.learning_rates)
        if self.buffers.group_inputs is not None:
            copy_to_device(np.ascontiguousarray(inputs), self.buffers.group_inputs)

    def train_epoch(self) -> Tensor:
        """Queue one epoch, and return its (M, columns) float64 history rows on the device."""
        self.start_epoch()
        specs, steps_per_epoch = self.specs, self.specs[0].steps_per_epoch
        remaining_count = max(spec.total_steps for spec in specs) - self.epoch * steps_per_epoch
        steps = range(self._first_step, min(steps_per_epoch, remaining_count))
        scores = self.stepper.run_steps(steps).double()
        epoch = self.epoch = self.epoch + 1
        self._first_step = 0
        if any(specs[slot].get_evaluation_epoch(epoch) == epoch for slot in self.active_states):
            scores = torch.cat([scores, *self._evaluate()], dim=1)
        else:
            scores = functional.pad(scores, (0, len(specs[0].history_columns) - scores.shape[1]))
        self.process_group.broadcast_from_rank_zero(scores)
        return scores

    def poll_scores(self) -> list[list[float]] | None:
        """Advance the states by one epoch, and return each slot's row. None if it is not ready."""
        return self.train_epoch().tolist()

    def store_best_weights(self, slots: list[int]) -> None:
        weights = self.weights if self.ema_weights is None else self.ema_weights
        if len(slots) == len(self.specs):
            self.best_weights.copy_(weights)
        elif slots:
            index = self._create_index_tensor(slots)
            self.best_weights.index_copy_(0, index, weights.index_select(0, index))

    def release_members(self, slots: list[int]) -> None:
        """Move these members' states to the host, in one transfer for each buffer."""
        if not slots:
            return
        index = self._create_index_tensor(slots)
        _assign_rows(
            [self.active_states.pop(slot) for slot in slots],
            self.weights[index].cpu(),
            self.best_weights[index].cpu(),
            self.moments.transpose(0, 1)[index].cpu().transpose(0, 1),
            None if self.ema_weights is None else self.ema_weights[index].cpu(),
        )

    def _create_index_tensor(self, slots: list[int]) -> Tensor:
        index = torch.empty(len(slots), dtype=torch.int64, device=self.best_weights.device)
        copy_to_device(np.array(slots), index)
        return index

    def should_shrink(self) -> bool:
        """Return whether the active members would train faster in a pack of their own."""
        is_sparse = len(self.active_states) <= _REPACK_ACTIVE_FRACTION * len(self.specs)
        return is_sparse and not self.stepper.skips_inactive_members

    def close(self) -> None:
        """Break reference cycles, so that the buffers are freed with the pack."""
        self.stepper.close()


def _stack_on_device(tensors: list[Tensor], device: torch.device, dim: int = 0) -> Tensor:
    if len(tensors) > 1:
        return torch.stack(tensors, dim).to(device)
    # A single network may be large, so it is not first copied on the host.
    return tensors[0].unsqueeze(dim).to(device, copy=True, memory_format=torch.contiguous_format)


def _assign_rows(
    states: Sequence[TrainingState],
    weights: Tensor,
    best_weights: Tensor,
    moments: Tensor,
    ema_weights: Tensor | None,
) -> None:
    """Point each state at its row of the (M, P) tensors and the (S, M, P) `moments`."""
    for state, *rows in zip(states, weights, best_weights, moments.unbind(1), strict=True):
        state.weights, state.best_weights, state.moments = rows
    if ema_weights is not None:
        for state, row in zip(states, ema_weights, strict=True):
            state.ema_weights = row


def _compute_evaluation_columns(
    scorers: dict[str, list[Scorer]], tracker: MetricTracker, weights: Tensor
) -> list[Tensor]:
    """Return the history columns that follow the training ones, in blocks."""
    blocks = []
    for split, split_scorers in scorers.items():
        scores = torch.cat([score() for score in split_scorers])
        blocks.append(scores[:, tracker.get_first_metric_index(split) :])
    return [*blocks, tracker.compute_weight_norms(weights)] if tracker.has_norms else blocks
