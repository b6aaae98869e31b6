"""The built-in networks, flattened in the element order that batched packs use."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from adaptnet.config import ModelConfig
from adaptnet.errors import UserError
from adaptnet.models import layers
from adaptnet.models.activations import resolve_activation
from adaptnet.models.architecture import Architecture, build_sequential
from adaptnet.models.initialization import Initializer
from adaptnet.models.layers import Layer
from adaptnet.models.network import Network, copy_saved_tensors
from adaptnet.models.randomness import create_generator
from adaptnet.models.weight_layout import (
    WeightLayout,
    allocate_zeros,
    flatten_module,
    get_named_tensors,
)


class MLP(Network):
    """A linear model, or a network with any number of hidden layers."""

    def __init__(
        self,
        config: ModelConfig,
        n_in: int,
        n_out: int,
        continuous_count: int = 0,
        first_module_index: int = 0,
    ) -> None:
        """Create the network without allocating its weights.

        Args:
            continuous_count: The number of leading inputs that `model.cosines` applies to.
            first_module_index: The name of the first submodule in the state dict.
        """
        self.config, hidden_widths = config, config.hidden_widths
        self._activation = resolve_activation(config) if hidden_widths else None
        has_cosines = config.cosines and continuous_count
        self.architecture = architecture = Architecture(
            widths=(n_in, *hidden_widths, n_out),
            norm_type=config.norm,
            residual_indices=tuple(config.residual_layer_indices),
            has_dropout=config.dropout > 0,
            has_input_scales=config.input_scale,
            cosine_shape=(continuous_count, config.cosines) if has_cosines else None,
            first_module_index=first_module_index,
        )
        self.layers, layout = flatten_architecture(architecture)
        super().__init__(layout)
        self.layer_offsets = layout.trainable_offsets[:-1]
        self.buffer_offsets = layout.buffer_offsets[:-1]
        self.widths = [n_in, *(layer.n_out for layer in self.layers)]
        self.dropout_widths = [x.n_out for x in self.layers if isinstance(x, layers.Dropout)]
        sizes = [layer.parameter_count for layer in self.layers]
        self.parameter_count, self.max_layer_size = sum(sizes), max(sizes)
        activation_name = config.activation if hidden_widths else "linear"
        self.label = f"{_format_widths(architecture.widths)} {activation_name}"
        # Dropout may differ within a pack.
        self.pack_key = (self.label, config.input_scale, config.cosines, architecture.cosine_shape)

    @property
    def module_names(self) -> list[list[str]]:
        return [layer.module_names for layer in self.layers]

    @property
    def frozen_module_names(self) -> list[str]:
        frozen = (layer for layer in self.layers if layer.depth < self.config.freeze)
        return [name for layer in frozen for name in layer.module_names]

    def split_by_layer(self, vector: Tensor) -> list[Tensor]:
        """Return a view of the (..., size) weights or gradients for each layer."""
        pairs = zip(self.layer_offsets, self.layers, strict=True)
        return [vector[..., start : start + layer.parameter_count] for start, layer in pairs]

    def create_initial_weights(self, seed: int, dtype: torch.dtype) -> Tensor:
        vector, rng = allocate_zeros((self.vector_size,), dtype), create_generator("weights", seed)
        values, initializer = vector.numpy(), Initializer(self.config, self._activation)
        for layer, start in zip(self.layers, self.layer_offsets, strict=True):
            if size := layer.parameter_count:
                initializer.fill_weights(layer, rng, values[start : start + size])
        for name, slot in self.slots.items():
            if name.endswith("running_var"):
                values[slot.offset : slot.offset + slot.shape.numel()] = 1
        return vector

    def create_module(self, vector: Tensor, seed: int = 0) -> nn.Sequential:
        module = self.create_empty_module(self.architecture, vector.dtype)
        self.load_weights(module, vector)
        return module

    def create_module_from_tensors(
        self, tensors: Mapping[str, Tensor], dtype: torch.dtype
    ) -> nn.Sequential:
        """Create a module with a copy of the `tensors` of a state dict."""
        module = self.create_empty_module(self.architecture, dtype)
        targets = get_named_tensors(module)
        copy_saved_tensors({name: targets[name].data for name in self.slots}, tensors)
        return module

    def create_empty_module(self, architecture: Architecture, dtype: torch.dtype) -> nn.Sequential:
        """Create an uninitialized module. `architecture` may have other hidden widths."""
        create_activation = self._activation.create_module if self._activation else nn.Identity
        module = build_sequential(architecture, create_activation, self.config.dropout).to(dtype)
        for layer in self.layers:
            if isinstance(layer, layers.Norm) and layer.depth < self.config.freeze:
                module.get_submodule(layer.module_names[0]).eval()  # freezes its statistics
        return module

    def compute_lr_multipliers(self, optimizer_name: str) -> dict[str, float]:
        """Return learning-rate multipliers by parameter name, with defaults by module name."""
        initializer, unit_multiplier = Initializer(self.config, self._activation), 1.0
        multipliers = {}
        for layer in self.layers:
            name = layer.module_names[0]
            if isinstance(layer, layers.Dense):
                pair = initializer.compute_lr_multipliers(layer, optimizer_name)
                multipliers[f"{name}.weight"], unit_multiplier = pair
            multipliers[name] = unit_multiplier
        for name in self.frozen_module_names:
            multipliers[name] = multipliers[f"{name}.weight"] = 0.0
        return multipliers


def _format_widths(widths: tuple[int, ...]) -> str:
    """Return "8-64-64-1", or "8-64×50-1" for many equal layers."""
    hidden = widths[1:-1]
    if len(hidden) > 5 and len(set(hidden)) == 1:
        return f"{widths[0]}-{hidden[0]}×{len(hidden)}-{widths[-1]}"
    return "-".join(map(str, widths))


@functools.lru_cache(maxsize=1024)  # The jobs of a sweep share few architectures.
def flatten_architecture(architecture: Architecture) -> tuple[list[Layer], WeightLayout]:
    try:
        template = build_sequential(architecture, nn.Identity, device="meta")
    except (RuntimeError, TypeError):  # A tensor's size overflows int64.
        label = _format_widths(architecture.widths)
        raise UserError(f"A {label} network needs exabytes of memory. Lower model.width.") from None
    descriptions = _describe_layers(template, architecture)
    layout = flatten_module(template, [layer.module_names for layer in descriptions])

    # The kernels read a weight matrix column-major, and frequencies and phases interleaved.
    for name, slot in layout.slots.items():
        offset, strides = slot.offset, slot.strides
        if name.endswith((".frequency", ".phase")):  # These are the first tensors of the vector.
            offset, strides = int(name.endswith(".phase")), (2 * slot.shape[1], 2)
        elif len(slot.shape) == 2:
            strides = (1, slot.shape[0])
        dtype = slot.dtype if slot.dtype == torch.int64 else None
        layout.slots[name] = slot._replace(offset=offset, strides=strides, dtype=dtype)
    return descriptions, layout


def _describe_layers(template: nn.Sequential, architecture: Architecture) -> list[Layer]:
    descriptions: list[Layer] = []
    width, depth, scale_names = architecture.widths[0], -1, []
    for name, module in template.named_modules():
        layer: Layer
        match module:
            case nn.Sequential():
                continue
            case layers.InputScales():
                scale_names = [name]
                continue
            case layers.CosineFeatures(phase=phase):
                count = phase.numel()
                layer = layers.PeriodicEmbedding([name], 0, width, width + count, 2 * count)
                layer.continuous_count, layer.frequency_count = phase.shape
            case nn.Linear(out_features=n_out):
                depth += 1
                layer_type = layers.ScaledDense if scale_names else layers.Dense
                count = (width + 1) * n_out + width * len(scale_names)
                layer = layer_type([name, *scale_names], depth, width, n_out, count)
                layer.is_last = depth == len(architecture.widths) - 2
                layer.is_residual, scale_names = depth in architecture.residual_indices, []
            case nn.Identity():
                layer = layers.Nonlinearity([name], depth, width, width)
            case nn.Dropout():
                layer = layers.Dropout([name], depth, width, width)
            case _:
                sizes = [sum(map(torch.numel, x)) for x in (module.parameters(), module.buffers())]
                layer = layers.Norm([name], depth, width, width, sizes[0], sizes[1])
                layer.norm_type = architecture.norm_type or ""
        descriptions.append(layer)
        width = layer.n_out
    return descriptions
