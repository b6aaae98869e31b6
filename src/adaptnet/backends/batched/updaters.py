"""Optimizer steps on a pack's (M, P) buffers: fused kernels, or else `Optimizer.update`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from adaptnet.backends.bound_kernels import Kernel, run_kernels
from adaptnet.config import OptimizerConfig
from adaptnet.models.network import Network
from adaptnet.optim.optimizers import OPTIMIZERS, muon

# From this many weights on, one call for each member is faster on a CPU than two more passes over
# memory. The choice depends on the network alone, so a member rounds identically in any pack.
_MIN_PER_MEMBER_CALL_SIZE_CPU = 16_000
# On a GPU, one member's call must also be large enough to occupy the device.
_MIN_PER_MEMBER_CALL_SIZE_GPU = 2**21
# CUDA's fused Adam assigns 65,536 elements of a tensor to one multiprocessor, and takes up to 36
# tensors in a launch. Splitting a small buffer into chunks uses more multiprocessors.
_FUSED_CHUNK_COUNT, _FUSED_BLOCK_SIZE, _MIN_CHUNK_SIZE = 32, 65_536, 2048


@dataclass
class Updater:
    """Calls `Optimizer.update`. Subclasses compute the same update with fewer kernels."""

    configs: Sequence[OptimizerConfig]  # one for each member
    weights: Tensor  # (M, P)
    grads: Tensor  # (M, P); never modified here
    moments: Tensor  # (moments, M, P)
    steps_taken: Tensor  # a float32 scalar that includes the current step
    network: Network

    def bind_step(self, lr: Tensor) -> list[Kernel]:
        """Return the kernels that update the weights. `lr` is (M, 1) or (M, P)."""
        optimizer, weights, moments = OPTIMIZERS[self.configs[0].name], self.weights, self.moments
        rows = [optimizer.get_hyperparameters(config) for config in self.configs]
        hyperparameters = torch.tensor(rows, dtype=torch.float64).to(weights).T[:, :, None]

        def update() -> None:
            step = self.steps_taken.to(weights.dtype)
            results = optimizer.update(weights, self.grads, lr, step, *moments, *hyperparameters)
            for buffer, result in zip((weights, *moments), results, strict=True):
                buffer.copy_(result)

        return [update]

    def _stack_hyperparameter(self, getter: Callable[[OptimizerConfig], float]) -> Tensor:
        return stack_scalars([getter(config) for config in self.configs], like=self.weights)

    def _bind_l2_gradient(self) -> tuple[list[Kernel], Tensor]:
        """Return the kernels that compute g + weight_decay · w, and the buffer that holds it."""
        if not any(config.weight_decay for config in self.configs):
            return [], self.grads
        decay = self._stack_hyperparameter(lambda c: c.weight_decay)
        out = torch.empty_like(self.grads)
        return [partial(torch.addcmul, self.grads, self.weights, decay, out=out)], out


class SGDUpdater(Updater):
    def bind_step(self, lr: Tensor) -> list[Kernel]:
        kernels, grads = self._bind_l2_gradient()
        direction, velocity = torch.zeros_like(self.weights), self.moments[0]
        momentum = self._stack_hyperparameter(lambda c: c.momentum)
        velocity_factor = self._stack_hyperparameter(lambda c: -c.momentum if c.nesterov else -1)
        kernels.append(partial(torch.addcmul, grads, velocity, momentum, out=velocity))
        kernels.append(partial(torch.mul, velocity, velocity_factor, out=direction))
        if any(config.nesterov for config in self.configs):
            grad_factor = self._stack_hyperparameter(lambda c: -c.nesterov)
            kernels.append(partial(direction.addcmul_, grads, grad_factor))
        return [*kernels, partial(self.weights.addcmul_, direction, lr)]


class AdamUpdater(Updater):
    """Adam and AdamW, through PyTorch's fused kernel, which takes one learning rate for a call."""

    def bind_step(self, lr: Tensor) -> list[Kernel]:
        is_decoupled = self.configs[0].name != "adam"
        if self._should_call_per_member(lr):
            members = zip(self.weights, self.grads, self.moments.unbind(1), lr[:, 0], strict=True)
            return [
                self._bind_fused_adam(*buffers, config.weight_decay, is_decoupled)
                for buffers, config in zip(members, self.configs, strict=True)
            ]

        # The fused kernel steps `direction` at a rate of 1. Then  weights += lr · direction.
        direction = torch.zeros_like(self.weights)
        kernels: list[Kernel]
        if is_decoupled and any(config.weight_decay for config in self.configs):
            decay = self._stack_hyperparameter(lambda c: -c.weight_decay)
            kernels, grads = [partial(torch.mul, self.weights, decay, out=direction)], self.grads
            direction_decay = 0.0
        else:
            kernels, grads = self._bind_l2_gradient()
            direction_decay = 1.0  # This zeroes the previous step's `direction`.
        adam = self._bind_fused_adam(direction, grads, self.moments, 1.0, direction_decay)
        return [*kernels, adam, partial(self.weights.addcmul_, direction, lr)]

    def _should_call_per_member(self, lr: Tensor) -> bool:
        member_count, size = self.weights.shape
        if lr.shape[1] > 1:
            return False
        if self.weights.is_cpu:
            return size >= _MIN_PER_MEMBER_CALL_SIZE_CPU
        is_large = member_count == 1 or size >= _MIN_PER_MEMBER_CALL_SIZE_GPU
        return is_large and lr.dtype == torch.float32  # CUDA's kernel reads `lr` as a float32.

    def _bind_fused_adam(
        self,
        parameters: Tensor,
        grads: Tensor,
        moments: Tensor,
        lr: Tensor | float,
        weight_decay: float,
        is_decoupled: bool = True,
    ) -> Kernel:
        config = self.configs[0]
        kernel: Callable[..., None] = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        chunks = [_split_into_chunks(buffer) for buffer in (parameters, grads, *moments)]
        steps = [self.steps_taken] * len(chunks[0])
        options = {"beta1": config.beta1, "beta2": config.beta2, "eps": config.eps}
        options |= {"weight_decay": weight_decay, "amsgrad": False, "maximize": False}
        return partial(kernel, *chunks, [], steps, lr=lr, **options)


class MuonUpdater(AdamUpdater):
    """AdamW updates all weights, and Muon's results then replace the hidden layers' matrices."""

    def bind_step(self, lr: Tensor) -> list[Kernel]:
        configs = [self.configs] * (len(self.network.matrix_names) - 1)
        vectors = self.weights, self.grads, lr, *self.moments
        return [bind_muon_step(self.network, vectors, configs, super().bind_step(lr))]


def bind_muon_step(
    network: Network,
    vectors: Sequence[Tensor],
    configs_by_matrix: Sequence[Sequence[OptimizerConfig]],
    adamw: list[Kernel],
) -> Kernel:
    """Bind a step. `vectors` are the weights, the gradients, the rates and both moments."""
    weights = vectors[0]
    matrices = (network.get_weight_matrices(x.expand_as(weights))[:-1] for x in vectors)
    *operands, unused_squares = matrices
    layers = list(zip(*operands, strict=True))
    hyperparameters = [
        [
            stack_scalars([getattr(config, name) for config in configs], like=weights)[:, :, None]
            for name in ("momentum", "nesterov", "weight_decay")
        ]
        for configs in configs_by_matrix
    ]

    def update() -> None:
        results = [muon(*x, *scalars) for x, scalars in zip(layers, hyperparameters, strict=True)]
        run_kernels(adamw)
        for (weight, _, _, mean), (new_weight, new_mean) in zip(layers, results, strict=True):
            weight.copy_(new_weight)
            mean.copy_(new_mean)
        torch._foreach_zero_(unused_squares)

    return update


FUSED_UPDATERS = {"sgd": SGDUpdater, "adam": AdamUpdater, "adamw": AdamUpdater, "muon": MuonUpdater}


def stack_scalars(values: Sequence[float], like: Tensor) -> Tensor:
    """Return the members' `values` as an (M, 1) tensor with the dtype and device of `like`."""
    return torch.tensor([[value] for value in values], dtype=torch.float64).to(like)


def _split_into_chunks(buffer: Tensor) -> list[Tensor]:
    size = _MIN_CHUNK_SIZE * math.ceil(buffer.numel() / (_FUSED_CHUNK_COUNT * _MIN_CHUNK_SIZE))
    if buffer.is_cpu or size > _FUSED_BLOCK_SIZE:
        return [buffer]
    return list(buffer.view(-1).split(size))
