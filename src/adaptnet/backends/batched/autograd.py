"""Batched training on the `torch` backend: autograd, with `vmap` making each layer one matmul.

An epoch is a list of kernels that are bound to fixed buffers, so that a CUDA graph can capture it.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from adaptnet import custom_code
from adaptnet.backends.batch_loss import autocast
from adaptnet.backends.batched.cuda_graphs import CudaGraphRunner
from adaptnet.backends.batched.grouped_updater import GroupedUpdater
from adaptnet.backends.batched.modules import SingleModule, StackedModules, create_module_predictor
from adaptnet.backends.batched.stepper import PackBuffers, PackStepper
from adaptnet.backends.batched.updaters import FUSED_UPDATERS, Updater, stack_scalars
from adaptnet.backends.batches import Batch
from adaptnet.backends.bound_kernels import Kernel, bind_index_select, run_kernels
from adaptnet.backends.equivalence.side_effects import get_random_draw_reason
from adaptnet.backends.equivalence.traits import EquivalenceError
from adaptnet.backends.process_group import SINGLE_PROCESS, ProcessGroup
from adaptnet.backends.spec.job_setup import compute_lr_multipliers
from adaptnet.backends.spec.training_spec import TrainingSpec, group_consecutive
from adaptnet.models.randomness import capture_generators, seed_global_generators
from adaptnet.models.state.tracker import StateTracker, format_variable
from adaptnet.optim.custom_optimizer import PackedOptimizer, is_elementwise
from adaptnet.optim.optimizers import compute_clip_factor, update_ema

# More steps in a CUDA graph mean fewer launches, but a longer capture.
_STEPS_PER_GRAPH = 8


class AutogradStepper(PackStepper):
    can_capture_scoring = False
    create_predictor = staticmethod(create_module_predictor)
    step_kernels: list[Kernel]  # one step on a full batch
    partial_batch_kernels: list[Kernel]  # the epoch's last step, if its batch is smaller
    _epoch_kernels: list[Kernel]

    def __init__(
        self, buffers: PackBuffers, process_group: ProcessGroup, use_cuda_graphs: bool
    ) -> None:
        specs, first, network = buffers.specs, buffers.specs[0], buffers.specs[0].network
        self._specs, self._first_spec, self._buffers = specs, first, buffers
        self._process_group = SINGLE_PROCESS if first.requires_unsharded_batches else process_group
        # Optimizers require the trainable weights to be contiguous.
        self._weights = buffers.weights[:, : network.trainable_size].contiguous()
        modules_class = StackedModules if len(specs) > 1 else SingleModule
        self._modules = modules_class(specs, buffers.weights, self._weights)
        self._grads = self._weights.new_zeros(self._weights.shape)
        self._grad_views = list(network.get_named_views(self._grads).values())
        self._grad_norm = self._weights.new_zeros(len(specs), 1)
        self._loss_sum = torch.zeros_like(self._grad_norm)  # over the epoch's examples
        self._batch_losses = self._weights.new_zeros(len(specs))  # of the latest non-empty shard
        self._lr = buffers.learning_rates[:1].clone()
        self._lr_factors = compute_lr_multipliers(first.config, first.dataset, network)
        self._should_clip = any(spec.config.optimizer.clip_norm for spec in specs)

        # Each custom optimizer, with the members that it updates.
        self._optimizers: list[tuple[slice, PackedOptimizer]] = []
        self._optimizer_trackers: list[StateTracker] = []
        is_custom = bool(first.config.optimizer._target_)
        self._grouped_updater: GroupedUpdater | None = None
        if buffers.group_inputs is not None:
            update = self._bind_grouped_update()
        else:
            update = self._bind_custom_update() if is_custom else self._bind_built_in_update()
        update = [*self._bind_gradient_reduction(), *update, *self._bind_ema_update()]
        self._bind_epoch(update, use_cuda_graphs and not is_custom and self._can_capture_step())

    def run_steps(self, steps: range) -> Tensor:
        buffers, network = self._buffers, self._first_spec.network
        if self._optimizers:  # These run on the host.
            self._schedule_factors = iter(buffers.learning_rates[steps.start :].tolist())
        with self._detect_optimizer_side_effects() if self._optimizer_trackers else nullcontext():
            for _, optimizer in self._get_active_optimizers():
                optimizer.set_mode("train")
            scores = self._run_step_kernels(steps)
            for members, optimizer in self._get_active_optimizers():
                scores[members, 1] = optimizer.lr
                optimizer.set_mode("eval")
                exported = optimizer.export_states()
                for state, optimizer_state in zip(buffers.states[members], exported, strict=True):
                    state.optimizer_state = optimizer_state
        if self._grouped_updater:
            self._grouped_updater.store_states(steps)

        buffers.weights[:, : network.trainable_size] = self._weights
        views = network.get_named_views(buffers.weights)
        for name, tensor in self._modules.get_non_trainable_tensors().items():
            views[name].copy_(tensor.detach())
        return scores

    def close(self) -> None:
        self.step_kernels = self.partial_batch_kernels = self._epoch_kernels = []

    def _run_step_kernels(self, steps: range) -> Tensor:
        spec = self._first_spec
        self._loss_sum.zero_()
        if len(steps) == spec.steps_per_epoch:
            run_kernels(self._epoch_kernels)
        else:
            self._buffers.batches.cursor.fill_(steps.start)
            for step in steps:
                is_full_batch = step < spec.rows_per_epoch // spec.batch_size
                run_kernels(self.step_kernels if is_full_batch else self.partial_batch_kernels)

        loss = self._loss_sum / spec.count_examples(steps)
        self._process_group.all_reduce_sum(loss)
        if not self._should_clip:
            self._compute_grad_norm()
        return torch.cat([loss, self._lr.T, self._grad_norm], dim=1)

    def _bind_epoch(self, update: list[Kernel], use_cuda_graphs: bool) -> None:
        batch_size = self._first_spec.batch_size
        full_batch_count, remainder = divmod(self._first_spec.rows_per_epoch, batch_size)
        self.step_kernels = step = self._bind_step(batch_size, update)
        self.partial_batch_kernels = self._bind_step(remainder, update) if remainder else []
        if not use_cuda_graphs or self._process_group.world_size > 1:
            self._epoch_kernels = step * full_batch_count + self.partial_batch_kernels
            return
        replay_count, remaining_step_count = divmod(full_batch_count, _STEPS_PER_GRAPH)
        graph: Kernel = CudaGraphRunner(partial(run_kernels, step * _STEPS_PER_GRAPH))
        self._epoch_kernels = [graph] * replay_count
        if last_steps := step * remaining_step_count + self.partial_batch_kernels:
            self._epoch_kernels.append(CudaGraphRunner(partial(run_kernels, last_steps)))

    def _can_capture_step(self) -> bool:
        """Return whether a step runs without synchronizing, which a CUDA graph cannot hold."""
        get_tensors = self._modules.get_non_trainable_tensors
        saved = {name: tensor.clone() for name, tensor in get_tensors().items()}
        step = self._bind_step(self._first_spec.batch_size, update=[])
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run_kernels(step)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for name, tensor in get_tensors().items():
            tensor.detach().copy_(saved[name])
        return not any("called a synchronizing" in str(warning.message) for warning in caught)

    def _bind_step(self, batch_size: int, update: list[Kernel]) -> list[Kernel]:
        shard = self._process_group.get_batch_shard(batch_size)
        row_count = shard.stop - shard.start
        if not row_count:  # A partial batch can have fewer examples than there are ranks.
            return [self._grads.zero_, *update]
        batch = self._buffers.batches.bind_batch(shard)

        def compute_gradients() -> None:
            self._batch = batch
            self._batch_losses = self._compute_gradients(batch, slice(None), row_count / batch_size)
            self._loss_sum.add_(self._batch_losses[:, None], alpha=row_count)

        return [*batch.kernels, compute_gradients, *update]

    def _compute_gradients(self, batch: Batch, members: slice, loss_scale: float = 1.0) -> Tensor:
        """Write the gradients of `members`, times `loss_scale`, and return their losses."""
        spec = self._first_spec
        # Custom code may modify its inputs, or request their gradients, so it gets copies.
        x = batch.x[members, :-1].mT.clone(memory_format=torch.contiguous_format)
        y = batch.target[members].mT.clone(memory_format=torch.contiguous_format)
        inputs = [x, y[:, :, 0] if spec.task.head == "softmax" else y, batch.position_keys[members]]
        if batch.weight is not None:
            inputs.append(batch.weight[members, 0])
        with torch.enable_grad():
            with autocast(spec.config.trainer.dtype, x.device):
                losses, parameters = self._modules.compute_losses(members, inputs, batch.unit_keys)
            with custom_code.wrap_custom_code_errors("the backward pass"):
                total = losses.sum() * loss_scale
                grads = torch.autograd.grad(total, parameters, materialize_grads=True)
        views = [view[members] for view in self._grad_views]
        torch._foreach_copy_(views, [g.reshape(v.shape) for g, v in zip(grads, views, strict=True)])
        return losses.detach()

    def _compute_grad_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._grads, 2, 1, True, out=self._grad_norm)

    def _bind_gradient_reduction(self) -> list[Kernel]:
        """Return the kernels that sum the ranks' gradients, mask frozen weights, and clip."""
        grads = self._grads
        kernels: list[Kernel] = []
        if self._process_group.world_size > 1:
            kernels.append(partial(self._process_group.all_reduce_sum, grads))
        if self._lr_factors is not None:
            kernels.append(partial(grads.mul_, (self._lr_factors > 0).to(grads)))
        if self._should_clip:
            limits = [spec.config.optimizer.clip_norm or math.inf for spec in self._specs]
            limit = stack_scalars(limits, like=grads)
            kernels.append(
                lambda: grads.mul_(compute_clip_factor(self._compute_grad_norm(), limit))
            )
        return kernels

    def _bind_built_in_update(self) -> list[Kernel]:
        buffers, cursor = self._buffers, self._buffers.batches.cursor
        configs = [spec.config.optimizer for spec in self._specs]
        step, network = buffers.steps_taken.float(), self._first_spec.network
        cls = FUSED_UPDATERS.get(configs[0].name, Updater)
        self.updater = cls(configs, self._weights, self._grads, buffers.moments, step, network)
        kernels: list[Kernel] = []
        if not buffers.has_constant_rates:
            kernels.append(bind_index_select(buffers.learning_rates, 0, cursor, out=self._lr))
        lr = self._lr.T
        if self._lr_factors is not None:
            lr = torch.empty_like(self._weights)
            kernels.append(partial(torch.mul, self._lr.T, self._lr_factors.to(lr), out=lr))
        kernels += [partial(cursor.add_, 1), partial(step.add_, 1)]
        return kernels + self.updater.bind_step(lr)

    def _bind_grouped_update(self) -> list[Kernel]:
        buffers, cursor = self._buffers, self._buffers.batches.cursor
        step = buffers.steps_taken.float()
        self._grouped_updater = GroupedUpdater(buffers, self._weights, self._grads)
        return [
            bind_index_select(buffers.learning_rates, 0, cursor, out=self._lr),
            partial(step.add_, 1),
            *self._grouped_updater.bind_step(step, self._lr_factors),
            partial(cursor.add_, 1),
        ]

    def _bind_ema_update(self) -> list[Kernel]:
        if (ema_weights := self._buffers.ema_weights) is None:
            return []
        rates = [1 - (spec.config.optimizer.ema or 0) for spec in self._specs]
        rate, step = stack_scalars(rates, like=ema_weights), self._buffers.steps_taken.clone()
        views = self._first_spec.network.get_named_views(ema_weights)

        def update() -> None:
            step.add_(1)
            tensors = self._modules.get_non_trainable_tensors()
            pairs = [(views[name], tensor) for name, tensor in tensors.items()]
            pairs.append((ema_weights[:, : self._weights.shape[1]], self._weights))
            for average, weights in pairs:
                member_rate = rate.view(-1, *[1] * (average.ndim - 1))
                weights = weights.detach().to(average.dtype)
                average.copy_(update_ema(average, weights, step, member_rate)[0])

        return [update]

    def _bind_custom_update(self) -> list[Kernel]:
        for members in _group_by_shared_optimizer(self._specs):
            config, network = self._specs[members.start].config.optimizer, self._first_spec.network
            weights, grads = self._weights[members], self._grads[members]
            saved_states = [state.optimizer_state for state in self._buffers.states[members]]
            optimizer = PackedOptimizer(config, network, weights, grads, saved_states)
            self._optimizers.append((members, optimizer))
            if not optimizer.is_elementwise:
                self._optimizer_trackers.append(optimizer.create_tracker())
        return [self._step_custom_optimizers, partial(self._buffers.batches.cursor.add_, 1)]

    def _step_custom_optimizers(self) -> None:
        factors = next(self._schedule_factors)
        for members, optimizer in self._get_active_optimizers():
            index = members.start
            closure = partial(self._recompute_gradients, index)
            optimizer.step(factors[index], self._batch_losses[index], closure)

    def _recompute_gradients(self, member_index: int) -> Tensor:
        loss = self._compute_gradients(self._batch, slice(member_index, member_index + 1))[0]
        if limit := self._specs[member_index].config.optimizer.clip_norm:
            grads = self._grads[member_index]
            grads *= compute_clip_factor(grads.norm(), limit)
        return loss

    def _get_active_optimizers(self) -> list[tuple[slice, PackedOptimizer]]:
        return [
            (members, optimizer)
            for members, optimizer in self._optimizers
            if not self._buffers.active_indices.isdisjoint(range(members.start, members.stop))
        ]

    @contextmanager
    def _detect_optimizer_side_effects(self) -> Iterator[None]:
        """Raise `EquivalenceError` if an optimizer draws random numbers or changes a variable.

        It can begin to do either at any step, so the probe before training is not sufficient.
        """
        device = self._weights.device
        with seed_global_generators(0, device):
            generators = capture_generators(device)
            yield
            if reason := get_random_draw_reason(generators, "its optimizer", device):
                raise EquivalenceError(reason)
            for variable in (v for t in self._optimizer_trackers for v in t.list_changes()):
                raise EquivalenceError(f"its optimizer changes {format_variable(variable)}")


def _group_by_shared_optimizer(specs: Sequence[TrainingSpec]) -> list[slice]:
    """Return the slices of `specs` that one instance of a custom optimizer can update."""
    if not is_elementwise(specs[0].config.optimizer):
        return [slice(index, index + 1) for index in range(len(specs))]
    return group_consecutive(specs, lambda spec: (spec.config.optimizer, spec.total_steps))
