"""The built-in optimizers on real parameters. As in `torch.optim`, one with no gradient is skipped.

They call PyTorch's functional updates, since creating a `torch.optim.Optimizer` imports dynamo.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from adaptnet.backends.spec.job_setup import compute_lr_multipliers
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.config import OptimizerConfig
from adaptnet.optim.optimizers import muon
from adaptnet.optim.parameter_groups import find_group_index


class BuiltInOptimizer:
    """Implements the interface of `CustomOptimizer`."""

    overrides_zero_grad = False

    def __init__(
        self, spec: TrainingSpec, state: TrainingState, parameters: Mapping[str, Tensor]
    ) -> None:
        self._config, self._parameters = spec.config.optimizer, parameters
        self._moment_count, self.lr = spec.moment_count, self._config.lr
        network, groups = spec.network, spec.group_schedule.groups if spec.group_schedule else []
        self._configs = [group.config for group in groups] or [self._config]
        self._group_indices = {name: find_group_index(groups, name) for name in parameters}
        self._values: Sequence[float] = [config.lr for config in self._configs]
        factors = compute_lr_multipliers(spec.config, spec.dataset, network)
        views = {} if factors is None else network.get_named_views(factors)
        self._lr_factors = {name: view.flatten()[0].item() for name, view in views.items()}
        moments = network.get_named_views(state.moments)
        self._muon_matrices = network.matrix_names[:-1] if self._config.name == "muon" else []
        # Each parameter's step count and moments. A run that began in a pack has them in `state`.
        self._state: dict[str, list[Tensor]] = {}
        steps = torch.tensor(float(state.step_count), dtype=torch.float32)
        if state.step_count:
            self.load_state({name: [steps, *views] for name, views in moments.items()})

    def load_state(self, state: Mapping[str, list[Tensor]]) -> None:
        self._state = {
            name: [tensor.to(self._parameters[name].device, copy=True) for tensor in tensors]
            for name, tensors in state.items()
        }

    def export_state(self) -> dict[str, Any]:
        """Return the state. Its tensors are valid until the next step."""
        return dict(self._state)

    def set_group_values(self, values: Sequence[float]) -> None:
        self._values = values

    def set_mode(self, mode: str) -> None:
        pass

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr_factor: float, loss: Tensor, recompute_loss: Callable[[], Tensor]) -> None:
        self.lr = self._values[0] * lr_factor
        names_by_rate = defaultdict(list)
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                continue
            if name not in self._state:
                moments = (torch.zeros_like(parameter) for _ in range(self._moment_count))
                self._state[name] = [parameter.new_zeros((), dtype=torch.float32), *moments]
            index = self._group_indices[name]
            lr = self._values[index] * lr_factor * self._lr_factors.get(name, 1.0)
            if name in self._muon_matrices:
                mean = self._state[name][1]
                _step_muon(self._configs[index], parameter, parameter.grad, mean, lr)
            else:
                names_by_rate[index, lr].append(name)
        for (index, lr), names in names_by_rate.items():
            self._step_elementwise(names, index, lr)

    def _step_elementwise(self, names: list[str], group_index: int, lr: float) -> None:
        config, parameters = self._configs[group_index], [self._parameters[name] for name in names]
        momentum = config.momentum if config.name == "sgd" else config.beta1
        if cycled_momenta := self._values[len(self._configs) :]:
            momentum = cycled_momenta[group_index]
        gradients = [parameter.grad.to_dense() for parameter in parameters]  # type: ignore[union-attr]
        steps, *moments = map(list, zip(*(self._state[name] for name in names), strict=True))
        options: dict[str, Any] = {"lr": lr, "weight_decay": config.weight_decay, "maximize": False}
        # The fused kernels assume that all of a parameter's tensors have one layout.
        tensors = (*parameters, *gradients, *moments[0])
        options["fused"] = all(tensor.is_contiguous() for tensor in tensors)
        if config.name == "sgd":
            nesterov = config.nesterov and momentum > 0
            options |= {"momentum": momentum, "dampening": 0, "nesterov": nesterov}
            sgd(parameters, gradients, moments[0], **options)
            return
        options |= {"beta1": momentum, "beta2": config.beta2, "eps": config.eps}
        options |= {"amsgrad": False, "decoupled_weight_decay": config.name != "adam"}
        adam(parameters, gradients, moments[0], moments[1], [], steps, **options)


def _step_muon(
    config: OptimizerConfig, weight: Tensor, grad: Tensor, mean: Tensor, lr: float
) -> None:
    values = [lr, config.momentum, config.nesterov, config.weight_decay]
    rate, *hyperparameters = weight.new_tensor(values)
    new_weight, new_mean = muon(weight[None], grad[None], rate, mean[None], *hyperparameters)
    weight.copy_(new_weight[0])
    mean.copy_(new_mean[0])
