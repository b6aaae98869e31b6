"""The weight initialization schemes of `model.init`, and the learning-rate multipliers of μP."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from adaptnet.config import ModelConfig
from adaptnet.data.source import iterate_blocks
from adaptnet.models import layers
from adaptnet.models.activations import Activation
from adaptnet.models.layers import Dense

_MUP_BASE_WIDTH = 64  # At this width, `mup` equals `auto`.
_OUTPUT_GAIN = 0.3  # A network starts near the constant prediction.
_MIN_FIRST_LAYER_GAIN = 0.3
_STANDARDIZED_UNIFORM_BOUND = 1.7  # the range of a uniform input with unit variance


@dataclass(frozen=True)
class Initializer:
    config: ModelConfig
    activation: Activation | None  # None in a linear model

    def fill_weights(self, layer: layers.Layer, rng: np.random.Generator, out: np.ndarray) -> None:
        """Write the initial parameters of `layer` to `out`, in the order of the weight vector."""
        if isinstance(layer, Dense):
            size = layer.n_in * layer.n_out
            weight, bias = out[:size].reshape(layer.n_in, -1), out[size : size + layer.n_out]
            if self.config.init in ("auto", "mup"):
                self._fill_auto(layer, rng, weight, bias)
            else:
                weight[:], bias[:] = (
                    self.config.init_scale * x for x in self._sample_dense(layer, rng)
                )
            out[size + layer.n_out :] = 1 / layers.INPUT_SCALE_MULTIPLIER  # of a `ScaledDense`
        elif isinstance(layer, layers.PeriodicEmbedding):
            shape = (layer.continuous_count, layer.frequency_count)
            out[::2] = rng.normal(0, self.config.frequency, shape).ravel()
            out[1::2] = rng.uniform(-0.5, 0.5, shape).ravel()
        else:
            out[: layer.n_out], out[layer.n_out :] = 1, 0  # gains and biases

    def _sample_dense(
        self, layer: Dense, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n_in, n_out) weights and the bias."""
        n_in, n_out, scheme = layer.n_in, layer.n_out, self.config.init
        if scheme == "he":
            return rng.normal(0, math.sqrt(2 / n_in), (n_in, n_out)), np.zeros(n_out)
        if scheme == "glorot":
            return _sample_uniform(layer, rng, math.sqrt(6 / (n_in + n_out))), np.zeros(n_out)
        bound = n_in**-0.5
        if scheme == "torch":
            return _sample_uniform(layer, rng, bound), rng.uniform(-bound, bound, n_out)
        hidden_bound = math.sqrt(6 / n_in) / self.config.sine_frequency  # siren
        weight = _sample_uniform(layer, rng, hidden_bound if layer.depth else 1 / n_in)
        _sample_uniform(layer, rng, bound)  # Discarded: the draws for a seed are fixed.
        return weight, rng.uniform(-bound, bound, n_out)

    def _fill_auto(
        self, layer: Dense, rng: np.random.Generator, weight: np.ndarray, bias: np.ndarray
    ) -> None:
        """Sample in blocks of rows, so that the float64 temporaries stay in the cache."""
        activation, n_in = self.activation, layer.n_in
        gain = activation.gain if activation and not layer.is_last else _OUTPUT_GAIN
        input_mean = activation.output_mean if activation and layer.depth else 0.0
        offset_bound = 0.0
        if not layer.depth and not layer.is_last:
            # With few inputs, breakpoints that all start at the origin are slow to spread out.
            # With many, small weights let training select the relevant inputs.
            gain *= _MIN_FIRST_LAYER_GAIN + (1 - _MIN_FIRST_LAYER_GAIN) / n_in
            offset_bound = _STANDARDIZED_UNIFORM_BOUND / n_in**0.5
        branch_count = len(self.config.residual_layer_indices) if layer.is_residual else 1
        mup_scale = 1.0
        if self.config.init == "mup" and layer.is_last and layer.depth:
            mup_scale = (n_in / _MUP_BASE_WIDTH) ** -0.5
        # The stream has a draw for each weight, followed by a draw for each weight's root.
        advance = cast(np.random.PCG64, rng.bit_generator).advance
        total: np.ndarray | float = 0.0
        for rows in iterate_blocks(n_in, 4 * layer.n_out):
            block = rng.uniform(-1, 1, weight[rows].shape)
            block *= gain / branch_count**0.5
            block *= (3 / n_in) ** 0.5
            roots: float | np.ndarray = input_mean  # an input at which a pre-activation is 0
            if offset_bound:
                advance(weight.size - block.size)
                roots = input_mean + rng.uniform(-1, 1, block.shape) * offset_bound
                advance(-weight.size)
            products = block * roots
            products[0] += total
            total = products.sum(0)
            if mup_scale != 1 or self.config.init_scale != 1:
                block = block * mup_scale * self.config.init_scale
            weight[rows] = block
        advance(weight.size)
        bias[:] = -total * mup_scale * self.config.init_scale

    def compute_lr_multipliers(self, layer: Dense, optimizer_name: str) -> tuple[float, float]:
        """Return the multiplier of the weight matrix, and that of per-unit parameters."""
        if self.config.init != "mup":
            return 1.0, 1.0
        fan_in = layer.n_in / _MUP_BASE_WIDTH if layer.depth else 1.0
        fan_out = 1.0 if layer.is_last else layer.n_out / _MUP_BASE_WIDTH
        if optimizer_name == "sgd":
            return fan_out / fan_in, fan_out
        if optimizer_name == "muon" and not layer.is_last:
            # Muon's step grows with the square root of the matrix's larger dimension.
            return (fan_out / fan_in / max(fan_in, fan_out)) ** 0.5, 1.0
        return 1 / fan_in, 1.0


def _sample_uniform(layer: Dense, rng: np.random.Generator, bound: float) -> np.ndarray:
    return rng.uniform(-1, 1, (layer.n_in, layer.n_out)) * bound
