"""The built-in MLP and the modules of `custom_modules.py` in JAX, each for one job."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.1


def initialize_linear(rng, fan_in, fan_out, weight_bound=None):
    """Sample a (fan_in, fan_out) weight and a bias, by default as `nn.Linear` does."""
    bias_bound = fan_in**-0.5
    weight_bound = weight_bound or bias_bound
    weight = rng.uniform(-weight_bound, weight_bound, (fan_in, fan_out))
    return weight, rng.uniform(-bias_bound, bias_bound, fan_out)


def initialize_layers(rng, widths):
    return [initialize_linear(rng, *size) for size in itertools.pairwise(widths)]


def initialize_norm(width):
    return np.ones(width), np.zeros(width)


def apply_linear(layer, h):
    weight, bias = layer
    return h @ weight.astype(h.dtype) + bias.astype(h.dtype)


def apply_dropout(h, probability, key, layer_index):
    if key is None or not probability:
        return h
    keep_mask = jax.random.bernoulli(jax.random.fold_in(key, layer_index), 1 - probability, h.shape)
    return h * keep_mask / (1 - probability)


def normalize_features(norm, h, mean, variance):
    gain, bias = norm
    return (h - mean) * jax.lax.rsqrt(variance + NORM_EPSILON) * gain + bias


def apply_layer_norm(norm, h):
    return normalize_features(norm, h, h.mean(1, keepdims=True), h.var(1, keepdims=True))


def apply_batch_norm(norm, running_statistics, h, is_training):
    """Return the normalized `h`, and the updated running mean and variance."""
    if not is_training:
        return normalize_features(norm, h, *running_statistics), running_statistics
    mean, variance = h.mean(0), h.var(0)
    statistics = mean, variance * (len(h) / (len(h) - 1))
    updated = optax.incremental_update(statistics, running_statistics, BATCH_NORM_MOMENTUM)
    return normalize_features(norm, h, mean, variance), updated


def compute_supervised_loss(output, y):
    if jnp.issubdtype(y.dtype, jnp.floating):
        return jnp.mean((output - y) ** 2)
    return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()


@dataclass
class Model:
    """A model whose fields are the PyTorch constructor's arguments.

    A subclass defines `initialize_parameters(rng)`, and either `predict(parameters, x, key)` or
    `compute_loss`. `key` is None in evaluation mode.
    """

    n_in: int
    n_out: int

    def initialize_buffers(self):
        return ()

    def compute_loss(self, parameters, buffers, x, y, key):
        """Return the loss and the updated buffers."""
        return compute_supervised_loss(self.predict(parameters, x, key), y), buffers


@dataclass
class MLP(Model):
    widths: Sequence[int]
    activation: str = "relu"
    dropout: float = 0.0

    def initialize_parameters(self, rng):
        return initialize_layers(rng, [self.n_in, *self.widths, self.n_out])

    def predict(self, layers, h, key):
        for index, layer in enumerate(layers[:-1]):
            h = getattr(jax.nn, self.activation)(apply_linear(layer, h))
            h = apply_dropout(h, self.dropout, key, index)
        return apply_linear(layers[-1], h).astype(jnp.float32)


@dataclass
class Residual(Model):
    hidden: int
    dropout: float

    def initialize_parameters(self, rng):
        width = self.hidden
        blocks = [(initialize_norm(width), *initialize_layers(rng, [width] * 3)) for _ in range(2)]
        first, last = initialize_layers(rng, [self.n_in, width, self.n_out])
        return first, blocks, last

    def initialize_buffers(self):
        return [(np.zeros(self.hidden), np.ones(self.hidden)) for _ in range(2)]

    def compute_loss(self, parameters, buffers, x, y, key):
        first, blocks, last = parameters
        h, updated_buffers = apply_linear(first, x), []
        for index, (norm, up, down) in enumerate(blocks):
            z, statistics = apply_batch_norm(norm, buffers[index], h, key is not None)
            z = apply_dropout(jax.nn.relu(apply_linear(up, z)), self.dropout, key, index)
            h += apply_linear(down, z)
            updated_buffers.append(statistics)
        return compute_supervised_loss(apply_linear(last, h), y), updated_buffers


@dataclass
class SwiGLU(Model):
    width: int
    hidden: int
    block_count: int

    def initialize_parameters(self, rng):
        width, hidden = self.width, self.hidden
        sizes = [(width, hidden), (width, hidden), (hidden, width)]
        blocks = [
            (initialize_norm(width), *(initialize_linear(rng, *size) for size in sizes))
            for _ in range(self.block_count)
        ]
        first, last = initialize_layers(rng, [self.n_in, width, self.n_out])
        return first, blocks, initialize_norm(width), last

    def predict(self, parameters, x, key):
        first, blocks, final_norm, last = parameters
        h = apply_linear(first, x)
        for norm, gate, up, down in blocks:
            z = apply_layer_norm(norm, h)
            h += apply_linear(down, jax.nn.silu(apply_linear(gate, z)) * apply_linear(up, z))
        return apply_linear(last, apply_layer_norm(final_norm, h))


@dataclass
class EmbeddingMLP(Model):
    category_counts: Sequence[int]
    embedding_size: int
    widths: Sequence[int]

    def __post_init__(self):
        feature_count = self.n_in + len(self.category_counts) * (self.embedding_size - 1)
        self.mlp = MLP(feature_count, self.n_out, self.widths)

    def initialize_parameters(self, rng):
        tables = [rng.normal(size=(size, self.embedding_size)) for size in self.category_counts]
        return tables, self.mlp.initialize_parameters(rng)

    def predict(self, parameters, x, key):
        tables, layers = parameters
        ids, numeric = x[:, : len(tables)].astype(jnp.int32), x[:, len(tables) :]
        embeddings = [table[ids[:, column]] for column, table in enumerate(tables)]
        return self.mlp.predict(layers, jnp.concatenate([*embeddings, numeric], axis=1), key)


@dataclass
class TiedAutoencoder(Model):
    hidden: int
    code_size: int

    def initialize_parameters(self, rng):
        outer, inner = initialize_layers(rng, [self.n_in, self.hidden, self.code_size])
        return np.zeros(self.hidden), np.zeros(self.n_out), outer, inner

    def compute_loss(self, parameters, buffers, x, y, key):
        hidden_bias, output_bias, outer, inner = parameters
        code = apply_linear(inner, jax.nn.relu(apply_linear(outer, x)))
        h = jax.nn.relu(code @ inner[0].T + hidden_bias)
        return jnp.mean((h @ outer[0].T + output_bias - x) ** 2), buffers


@dataclass
class MixtureDensity(Model):
    hidden: int
    component_count: int

    def __post_init__(self):
        self.mlp = MLP(self.n_in, 3 * self.component_count, [self.hidden] * 2, "tanh")

    def initialize_parameters(self, rng):
        return self.mlp.initialize_parameters(rng)

    def compute_loss(self, layers, buffers, x, y, key):
        logits, means, log_scales = jnp.split(self.mlp.predict(layers, x, key), 3, axis=1)
        z = (y - means) * jnp.exp(-log_scales)
        log_densities = -0.5 * z**2 - log_scales - 0.5 * math.log(2 * math.pi)
        return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + log_densities, axis=1).mean(), buffers


@dataclass
class Siren(Model):
    widths: Sequence[int]
    omega: float

    def initialize_parameters(self, rng):
        first_size, *sizes = itertools.pairwise([self.n_in, *self.widths, self.n_out])
        return [initialize_linear(rng, *first_size, 1 / self.n_in)] + [
            initialize_linear(rng, fan_in, fan_out, math.sqrt(6 / fan_in) / self.omega)
            for fan_in, fan_out in sizes
        ]

    def predict(self, layers, h, key):
        for layer in layers[:-1]:
            h = jnp.sin(self.omega * apply_linear(layer, h))
        return apply_linear(layers[-1], h)


MODELS_BY_CONSTRUCTOR = {
    "create_sequential": MLP,
    "Residual": Residual,
    "SwiGLU": SwiGLU,
    "EmbeddingMLP": EmbeddingMLP,
    "TiedAutoencoder": TiedAutoencoder,
    "MixtureDensity": MixtureDensity,
    "Siren": Siren,
}


def create_model(workload, shape) -> Model:
    n_in, n_out = workload.input_count, workload.output_count
    if module := workload.module:
        return MODELS_BY_CONSTRUCTOR[module.constructor](n_in, n_out, **module.arguments)
    return MLP(n_in, n_out, shape, workload.activation, workload.dropout)
