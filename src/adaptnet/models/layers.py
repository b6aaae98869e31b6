"""The layers of the built-in networks: modules, and descriptions for batched packs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# Adam's step size does not depend on a weight's magnitude, so input scales that are stored
# divided by this learn this much faster.
INPUT_SCALE_MULTIPLIER = 4.0
NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.1


def create_empty_linear(n_in: int, n_out: int, device: str) -> nn.Linear:
    """Create an `nn.Linear` with uninitialized parameters.

    `nn.Linear.__init__` draws from the global generator, or on the `meta` device imports SymPy.
    """
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    # This bypasses `nn.Module.__setattr__`, which is slow, since a sweep may have many widths.
    vars(linear).update(in_features=n_in, out_features=n_out)
    for name, shape in (("weight", (n_out, n_in)), ("bias", (n_out,))):
        linear._parameters[name] = nn.Parameter(torch.empty(shape, device=device))
    return linear


def create_norm(norm_type: str, width: int, device: str) -> nn.Module:
    if norm_type == "batch":
        return nn.BatchNorm1d(width, NORM_EPSILON, NORM_MOMENTUM, device=device)
    return (nn.RMSNorm if norm_type == "rms" else nn.LayerNorm)(width, NORM_EPSILON, device=device)


class InputScales(nn.Module):
    """Multiplies each input by a learned scale, which can suppress an irrelevant column."""

    def __init__(self, n_in: int, device: str) -> None:
        super().__init__()
        self.stored = nn.Parameter(torch.empty(n_in, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.stored * INPUT_SCALE_MULTIPLIER)


def cos_2pi(cycles: Tensor) -> Tensor:
    return torch.cos(2 * math.pi * cycles)


class CosineFeatures(nn.Module):
    """Appends features cos(2π(frequency · x + phase)) of the first `continuous_count` inputs."""

    def __init__(self, continuous_count: int, frequency_count: int, device: str) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.empty(continuous_count, frequency_count, device=device))
        self.phase = nn.Parameter(torch.empty(continuous_count, frequency_count, device=device))

    def forward(self, x: Tensor) -> Tensor:
        cycles = x[:, : len(self.phase), None] * self.frequency + self.phase
        return torch.cat([x, cos_2pi(cycles).flatten(1)], dim=1)


class FoldedInputScales(nn.Sequential):
    """Applies `InputScales` to the next layer's matrix, which saves the inputs' gradient."""

    def forward(self, x: Tensor) -> Tensor:
        modules = iter(self)
        for module in modules:
            if isinstance(module, InputScales):
                linear = next(modules)
                x = nn.functional.linear(x, module(linear.weight), linear.bias)  # type: ignore[arg-type]
            else:
                x = module(x)
        return x


class Residual(nn.Sequential):
    def forward(self, z: Tensor) -> Tensor:
        return z + super().forward(z.clone())  # An activation may work in place.


@dataclass
class Layer:
    """Describes modules whose parameters are one aligned segment of the weight vector."""

    module_names: list[str]  # in the order of their parameters
    depth: int  # the index of the linear layer that it belongs to
    n_in: int
    n_out: int
    parameter_count: int = 0
    buffer_size: int = 0


@dataclass
class Dense(Layer):
    """Its parameters are a row-major (n_in + 1, n_out) matrix, whose last row is the bias."""

    is_last: bool = False
    is_residual: bool = False  # whether its output is added to that of the previous dense layer


class ScaledDense(Dense):
    """`InputScales` and a linear layer. The scales follow the matrix."""


@dataclass
class PeriodicEmbedding(Layer):
    """`CosineFeatures`. Its parameters are (frequency, phase) pairs."""

    continuous_count: int = 0
    frequency_count: int = 0


@dataclass
class Norm(Layer):
    """Its parameters are the gains and any biases; its buffers are `nn.BatchNorm1d`'s."""

    norm_type: str = ""  # "layer", "rms" or "batch"

    @property
    def unit_count(self) -> int:
        return self.n_out


class Nonlinearity(Layer):
    pass


class Dropout(Layer):
    pass
