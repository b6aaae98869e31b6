"""The optimizer step of a pack that has parameter groups, or a scheduler that cycles momentum."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from adaptnet.backends.batched.stepper import PackBuffers
from adaptnet.backends.batched.updaters import bind_muon_step
from adaptnet.backends.bound_kernels import Kernel, bind_index_select
from adaptnet.optim.torch_optimizers import TorchOptimizer


class GroupedUpdater:
    """Calls the update rule with (M, P) hyperparameters, or (M, 1) ones where the groups agree."""

    def __init__(self, buffers: PackBuffers, weights: Tensor, grads: Tensor) -> None:
        self._buffers, self._weights, self._grads = buffers, weights, grads
        self._schedules = [spec.group_schedule for spec in buffers.specs if spec.group_schedule]
        self._network, first = buffers.specs[0].network, self._schedules[0]
        self._rule, self._moments = first.rules[0], buffers.moments
        if isinstance(self._rule, TorchOptimizer):
            saved = [state.optimizer_state or {"state": {}} for state in buffers.states]
            moments = [
                spec.update_rules[0].load_moments(state, weights.shape[1], weights.dtype)  # type: ignore[attr-defined]
                for spec, state in zip(buffers.specs, saved, strict=True)
            ]
            self._moments = torch.stack(moments, dim=1).to(weights.device)
        self._indices_by_name = {n: i for i, group in enumerate(first.groups) for n in group.names}
        group_indices = torch.zeros(weights.shape[1], dtype=torch.int64)
        for name, view in self._network.get_named_views(group_indices).items():
            view.fill_(self._indices_by_name[name])
        self._group_indices = group_indices.to(weights.device)

    def bind_step(self, steps_taken: Tensor, lr_factors: Tensor | None) -> list[Kernel]:
        """Return the kernels of the step at the batch cursor. `steps_taken` includes that step."""
        buffers, weights, rule = self._buffers, self._weights, self._rule
        assert buffers.group_inputs is not None
        current, group_count = buffers.group_inputs[:1].clone(), len(self._schedules[0].groups)
        kernels = [bind_index_select(buffers.group_inputs, 0, buffers.batches.cursor, out=current)]
        lr, *momenta = (self._bind_expansion(x.T, kernels) for x in current[0].split(group_count))
        if lr_factors is not None:
            scaled = torch.empty_like(weights)
            kernels.append(partial(torch.mul, lr, lr_factors.to(lr), out=scaled))
            lr = scaled
        rows = [[x.hyperparameters for x in schedule.rules] for schedule in self._schedules]
        hyperparameters = [
            (x[:, :1] if (x == x[:, :1]).all() else x[:, self._group_indices.cpu()]).to(weights)
            for x in torch.tensor(rows, dtype=torch.float64).unbind(2)
        ]
        if momenta:
            hyperparameters[rule.momentum_index] = momenta[0]

        def update() -> None:
            step, moments = steps_taken.to(weights.dtype), self._moments
            results = rule.update(weights, self._grads, lr, step, *moments, *hyperparameters)
            for buffer, result in zip((weights, *moments), results, strict=True):
                buffer.copy_(result)

        if buffers.specs[0].config.optimizer.name != "muon":
            return [*kernels, update]
        indices = [self._indices_by_name[name] for name in self._network.matrix_names[:-1]]
        configs = [[schedule.groups[i].config for schedule in self._schedules] for i in indices]
        vectors = weights, self._grads, lr, *self._moments
        return [*kernels, bind_muon_step(self._network, vectors, configs, [update])]

    def _bind_expansion(self, values: Tensor, kernels: list[Kernel]) -> Tensor:
        """Return a buffer with the (M, groups) `values` of each weight, which `kernels` fill."""
        if values.shape[1] == 1:
            return values
        out = torch.empty_like(self._weights)
        kernels.append(partial(torch.index_select, values, 1, self._group_indices, out=out))
        return out

    def store_states(self, steps: Sequence[int]) -> None:
        """Export the state of an optimizer from `torch.optim`, after an epoch's `steps`."""
        if isinstance(self._rule, TorchOptimizer):
            step_count, moments = int(self._buffers.steps_taken) + len(steps), self._moments.cpu()
            for index in self._buffers.active_indices:
                state = self._rule.export_state(moments[:, index], step_count)
                self._buffers.states[index].optimizer_state = state
