"""Activation functions. To add one, write the function and list it in `ACTIVATIONS`."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.config import ModelConfig
from adaptnet.errors import UserError, get_choice


class Elementwise(nn.Module):
    """Wraps a function in a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, z: Tensor) -> Tensor:
        return self.function(z)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")


@dataclass(frozen=True)
class Activation:
    definition: Any  # a function of a tensor, a module or a module class
    gain: float = math.sqrt(2)  # of the preceding layer's initial weights; preserves the variance
    output_mean: float = 0.0  # which the next layer's initial bias cancels
    is_custom: bool = False

    def create_module(self) -> nn.Module:
        if isinstance(self.definition, type):
            return self.definition()
        if isinstance(self.definition, nn.Module):
            return copy.deepcopy(self.definition)
        return Elementwise(self.definition)


def gaussian(z: Tensor) -> Tensor:
    return torch.exp(-z * z)


ACTIVATIONS = {
    "relu": Activation(nn.ReLU),
    # σ(z) = ½ + ½·tanh(z / 2), so this is initialized like a tanh network.
    "sigmoid": Activation(nn.Sigmoid, gain=4.0, output_mean=0.5),
    "tanh": Activation(nn.Tanh, gain=1.1),
    "rbf": Activation(gaussian, gain=1.4, output_mean=0.75),
    "leaky_relu": Activation(nn.LeakyReLU),
    "elu": Activation(nn.ELU, gain=1.2),
    "selu": Activation(nn.SELU, gain=1.0),
    "gelu": Activation(nn.GELU),
    "silu": Activation(nn.SiLU, gain=1.55),
    "softplus": Activation(nn.Softplus, gain=1.8, output_mean=0.8),
    "sine": Activation(torch.sin, gain=1.2),
}


class Sine(nn.Module):
    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, z: Tensor) -> Tensor:
        return torch.sin(self.frequency * z)

    def extra_repr(self) -> str:
        return f"frequency={self.frequency:g}"


def resolve_activation(config: ModelConfig) -> Activation:
    name = config.activation
    if name == "sine" and config.sine_frequency != 1:
        return replace(ACTIVATIONS[name], definition=Sine(config.sine_frequency))
    if not custom_code.is_import_path(name):
        return get_choice(ACTIVATIONS, name, "model.activation")
    definition = custom_code.locate(name, "model.activation")
    is_other_class = isinstance(definition, type) and not issubclass(definition, nn.Module)
    if is_other_class or not callable(definition):
        raise UserError(f"model.activation={name} must be a function f(z) or an nn.Module class.")
    return Activation(definition, is_custom=True)
