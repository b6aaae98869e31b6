"""The built-in networks as plain PyTorch modules."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from adaptnet.models import layers


class Architecture(NamedTuple):
    """The options that determine the names and shapes of a built-in network's tensors."""

    widths: tuple[int, ...]  # of the inputs, each hidden layer and the outputs
    norm_type: str | None
    residual_indices: tuple[int, ...]  # of the linear layers that end a residual block
    has_dropout: bool
    has_input_scales: bool
    cosine_shape: tuple[int, int] | None  # (continuous inputs, frequencies of each)
    first_module_index: int  # 1 if the saved model starts with an input transform


def build_sequential(
    architecture: Architecture,
    create_activation: Callable[[], nn.Module],
    dropout_rate: float = 0.0,
    device: str = "cpu",
) -> nn.Sequential:
    """Build the module with uninitialized parameters."""
    modules: list[nn.Module] = []
    n_in, *widths = architecture.widths
    if architecture.cosine_shape:
        modules.append(cosines := layers.CosineFeatures(*architecture.cosine_shape, device))
        n_in += cosines.phase.numel()
    if architecture.has_input_scales:
        modules.append(layers.InputScales(n_in, device))
    modules.append(layers.create_empty_linear(n_in, widths[0], device))

    for index, (width, next_width) in enumerate(pairwise(widths), start=1):
        block: list[nn.Module] = []
        if architecture.norm_type:
            block.append(layers.create_norm(architecture.norm_type, width, device))
        block.append(create_activation())
        if architecture.has_dropout:
            block.append(nn.Dropout(dropout_rate))
        block.append(layers.create_empty_linear(width, next_width, device))
        modules += [layers.Residual(*block)] if index in architecture.residual_indices else block

    numbered = enumerate(modules, start=architecture.first_module_index)
    return nn.Sequential(OrderedDict((str(index), module) for index, module in numbered))
