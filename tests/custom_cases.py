"""Ordinary PyTorch whose result depends on more than its parameters and buffers."""

import collections
import dataclasses
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

CALL_COUNT = 0
SCHEDULE = {"step": 0}


def reset_globals():
    global CALL_COUNT
    CALL_COUNT = SCHEDULE["step"] = Shared.step_count = count_in_attribute.count = 0


class Plain(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.first, self.last = nn.Linear(n_in, 6), nn.Linear(6, n_out)

    def forward(self, x):
        return self.last(self.activate(self.first(x)))

    def activate(self, z):
        return z.tanh()


class MaxNorm(Plain):
    def forward(self, x):
        self.last.weight.data = torch.renorm(self.last.weight.data, 2, 0, maxnorm=0.7)
        return super().forward(x)


class ClampedInPlace(Plain):
    """The clamp does nothing at the start."""

    def forward(self, x):
        with torch.no_grad():
            self.last.weight.clamp_(-0.45, 0.45)
        return super().forward(x)


class ParameterHook(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.first.weight.register_hook(torch.tril)


class AccumulationHook(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.last.weight.register_post_accumulate_grad_hook(self.shift_gradient)

    def shift_gradient(self, parameter):
        parameter.grad += 0.1


class ActivationHook(Plain):
    def activate(self, z):
        if z.requires_grad:
            z.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return z.tanh()


class BackwardHook(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.last.register_full_backward_hook(lambda _, inputs, outputs: (-inputs[0],))


class Annealed(Plain):
    """Its first steps look like those of a stateless module."""

    step_count = 0

    def activate(self, z):
        self.step_count += self.training
        return (z * (1 + max(0, self.step_count - 4) / 5)).tanh()


class ExtraState(Annealed):
    def get_extra_state(self):
        return {"steps": self.step_count}

    def set_extra_state(self, state):
        self.step_count = state["steps"]


class Shared(Plain):
    step_count = 0

    def activate(self, z):
        Shared.step_count += self.training
        return (z * (1 + Shared.step_count / 10)).tanh()


class EpochCounter(Plain):
    epoch = 0

    def train(self, mode=True):
        self.epoch += mode
        return super().train(mode)

    def activate(self, z):
        return (z * (1 + self.epoch / 10)).tanh()


class PythonDepth(Plain):
    """A skipped layer has no gradient, so its optimizer state does not advance."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.block = nn.Linear(6, 6)

    def should_skip(self):
        return random.random() < 0.4

    def activate(self, z):
        return z.tanh() if self.training and self.should_skip() else z.tanh() + self.block(z).relu()


class NumPyDepth(PythonDepth):
    def should_skip(self):
        return np.random.rand() < 0.4


class PrivateGenerators(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.generators = np.random.default_rng(1), random.Random(2), torch.Generator()

    def activate(self, z):
        if self.training:
            first, second, third = self.generators
            z = z + first.normal() * second.random() * torch.rand((), generator=third)
        return z.tanh()


class TorchNoise(Plain):
    def activate(self, z):
        return functional.dropout(
            z + self.training * torch.poisson(z.abs().detach()), 0.2, self.training
        )


@dataclasses.dataclass(slots=True)
class Statistics:
    recent: collections.deque
    mean: torch.Tensor


class RunningStatistics(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.statistics = Statistics(collections.deque([0.0], maxlen=3), torch.zeros(6))

    def activate(self, z):
        statistics = self.statistics
        if self.training:
            statistics.recent.append(z.detach().std())
            statistics.mean = 0.5 * statistics.mean + 0.5 * z.detach().mean(0)
        return (z - statistics.mean + sum(statistics.recent)).tanh()


class DataDependentInit(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.register_buffer("scale", None)

    def activate(self, z):
        if self.scale is None:
            self.scale = z.detach().std(0)
        return (z / self.scale).tanh()


class GrowingBuffer(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.register_buffer("means", torch.zeros(1, 6))

    def activate(self, z):
        if self.training:
            self.means = torch.cat([self.means, z.detach().mean(0, keepdim=True)])
        return (z - self.means.mean(0)).tanh()


class NonPersistentBuffer(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def activate(self, z):
        self.gain += 0.1 * self.training
        return (z * self.gain).tanh()


class GradualUnfreezing(Annealed):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.first.requires_grad_(False)

    def forward(self, x):
        self.first.requires_grad_(self.step_count >= 3)
        return super().forward(x)


class SwitchedActivation(Annealed):
    function = staticmethod(torch.tanh)

    def activate(self, z):
        self.step_count += self.training
        if self.step_count == 4:
            self.function = torch.sin
        return self.function(z)


class ClosureHook(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        count = 0

        def scale_output(layer, inputs, output):
            nonlocal count
            count += layer.training
            return output * (1 + count / 10)

        self.first.register_forward_hook(scale_output)


class SeededAttribute(Plain):
    """Seeds 0 and 1 give the same gain, and seed 5 gives another."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.gain = 3.0 if torch.initial_seed() == 5 else 1.0

    def activate(self, z):
        return (self.gain * z).tanh()


class UnusedLayer(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.extra = nn.Parameter(torch.ones(()))

    def activate(self, z):
        return (z * self.extra.detach()).tanh()


class BatchStatistics(Plain):
    def activate(self, z):
        return (z - z.mean(0)).tanh()


class CachedActivation(Plain):
    """Its attributes are assigned before they are read, so they are not state."""

    def activate(self, z):
        self.hidden = z.tanh()
        self.posterior = torch.distributions.Normal(z, 1.0, validate_args=False)
        return self.hidden


def penalize_hidden(network, x, y):
    return functional.mse_loss(network(x), y) + 0.1 * network.hidden.abs().mean()


def count_in_global(z):
    global CALL_COUNT
    CALL_COUNT += 1
    return (z * (1 + CALL_COUNT / 10)).tanh()


def count_in_attribute(output, target):
    count_in_attribute.count += 1
    return (output - target).abs() ** (2 + count_in_attribute.count / 10)


def activate_by_width(z):
    return z.sin() if z.shape[1] > 16 else z.relu()


def activate_by_batch_size(z):
    return z.sin() if len(z) > 16 else z.relu()


def weigh_by_batch_mean(output, target):
    weight = torch.where(target > 1, 10.0, 1.0)
    return (output - target) ** 2 * weight / weight.mean()


def weigh_by_tensor_power(output, target):
    return (output - target) ** 2 * (1 + target ** torch.tensor(2.0))


def add_machine_epsilon(output, target):
    return -(1 - (output - target).tanh() ** 2 + torch.finfo(output.dtype).eps).log()


def compute_in_double(output, target):
    error = (output.double() - target.double()) * 1e-30
    return (error.square() + 1e-70).sqrt() * 1e30


class RunningLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, output, target):
        losses = (output - target) ** 2
        self.scale = 0.5 * self.scale + 0.5 * losses.detach().mean()
        return losses / self.scale


class Accumulating(torch.optim.SGD):
    """Steps with the sum of three batches' gradients."""

    call_count = 0

    def zero_grad(self, set_to_none=True):
        if self.call_count % 3 == 0:
            super().zero_grad(set_to_none)

    def step(self, closure=None):
        self.call_count += 1
        if self.call_count % 3 == 0:
            super().step()


class LateNoise(torch.optim.Adam):
    """It draws random numbers only after the steps that the probe takes."""

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            if self.state[parameter]["step"] > 5:
                parameter += 0.01 * np.random.randn()


class Lookahead(torch.optim.Optimizer):
    """Its inner optimizer shares its groups, and keeps a state of its own."""

    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for slow, parameter in zip(self.slow, self.param_groups[0]["params"], strict=True):
            parameter.copy_(slow.lerp_(parameter, 0.5))


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] * (9 * parameter.grad).tanh()


class ParameterAttribute(Plain):
    def activate(self, z):
        weight = self.first.weight
        weight.use_count = getattr(weight, "use_count", 0) + self.training
        return (z * (1 + weight.use_count / 10)).tanh()


class SelfRemovingHook(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.handle = self.first.register_forward_pre_hook(self.center_outputs)

    @torch.no_grad()
    def center_outputs(self, layer, inputs):
        layer.bias.copy_(-functional.linear(inputs[0], layer.weight).mean(0))
        self.handle.remove()


Counts = collections.namedtuple("Counts", "steps")


@dataclasses.dataclass(frozen=True)
class Progress:
    counts: Counts


class ReplacedObject(Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.progress = Progress(Counts(0))

    def activate(self, z):
        self.progress = Progress(Counts(self.progress.counts.steps + self.training))
        return (z * (1 + self.progress.counts.steps / 10)).tanh()


class Pruned(Plain):
    """A hook assigns `first.weight` before each call, so that attribute is not state."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        prune.l1_unstructured(self.first, "weight", 0.3)


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def activate_with_clipped_gradient(z):
    return ClipGradient.apply(z).tanh()


def penalize_differences(network, x, y):
    """It depends on the order of the rows."""
    return (network(x) - y).diff(dim=0).square().mean() + (network(x) - y).mean().square()
