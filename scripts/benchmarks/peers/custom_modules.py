"""Modules and objectives as a user would write them. `jax_models.py` has their JAX equivalents."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def create_sequential(n_in: int, n_out: int, widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise([n_in, *widths]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], n_out))


class ResidualBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.dropout(self.up(self.norm(x)).relu()))


class Residual(nn.Sequential):
    """Two residual blocks with batch normalization and dropout."""

    def __init__(self, n_in: int, n_out: int, hidden: int = 32, dropout: float = 0.0) -> None:
        blocks = [ResidualBlock(hidden, dropout) for _ in range(2)]
        super().__init__(nn.Linear(n_in, hidden), *blocks, nn.Linear(hidden, n_out))


class SwiGLUBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class SwiGLU(nn.Module):
    """Pre-LayerNorm SwiGLU residual blocks, and a final LayerNorm."""

    def __init__(self, n_in: int, n_out: int, width: int, hidden: int, block_count: int) -> None:
        super().__init__()
        self.first = nn.Linear(n_in, width)
        self.blocks = nn.Sequential(*(SwiGLUBlock(width, hidden) for _ in range(block_count)))
        self.norm, self.last = nn.LayerNorm(width), nn.Linear(width, n_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.norm(self.blocks(self.first(x))))


class EmbeddingMLP(nn.Module):
    """An MLP on embedded ids (the first `len(category_counts)` columns) and numeric columns."""

    def __init__(
        self,
        n_in: int,
        n_out: int,
        category_counts: Sequence[int],
        embedding_size: int,
        widths: Sequence[int],
    ) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, embedding_size) for size in category_counts)
        feature_count = n_in + len(category_counts) * (embedding_size - 1)
        self.mlp = create_sequential(feature_count, n_out, widths)

    def forward(self, x: Tensor) -> Tensor:
        ids, numeric = x[:, : len(self.tables)].long(), x[:, len(self.tables) :]
        embeddings = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        return self.mlp(torch.cat([*embeddings, numeric], dim=1))


class TiedAutoencoder(nn.Module):
    """An autoencoder whose decoder uses the encoder's transposed weights. `n_out` equals `n_in`."""

    def __init__(self, n_in: int, n_out: int, hidden: int, code_size: int) -> None:
        super().__init__()
        self.outer, self.inner = nn.Linear(n_in, hidden), nn.Linear(hidden, code_size)
        self.hidden_bias = nn.Parameter(torch.zeros(hidden))
        self.output_bias = nn.Parameter(torch.zeros(n_out))

    def forward(self, x: Tensor) -> Tensor:
        code = self.inner(F.relu(self.outer(x)))
        h = F.relu(F.linear(code, self.inner.weight.t(), self.hidden_bias))
        return F.linear(h, self.outer.weight.t(), self.output_bias)


def compute_reconstruction_loss(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(network(x), x)


class MixtureDensity(nn.Module):
    """A Gaussian mixture density network for one target. `forward` returns the mixture's mean."""

    def __init__(self, n_in: int, n_out: int, hidden: int, component_count: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(n_in, hidden), nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, 3 * component_count)

    def predict_components(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the components' log weights, means and log standard deviations."""
        h = self.second(self.first(x).tanh()).tanh()
        logits, means, log_scales = self.head(h).chunk(3, dim=1)
        return logits.log_softmax(dim=1), means, log_scales

    def forward(self, x: Tensor) -> Tensor:
        log_weights, means, _ = self.predict_components(x)
        return (log_weights.exp() * means).sum(dim=1, keepdim=True)


def compute_mixture_loss(network: MixtureDensity, x: Tensor, y: Tensor) -> Tensor:
    """Return the mean negative log-likelihood of `y`."""
    log_weights, means, log_scales = network.predict_components(x)
    z = (y - means) * torch.exp(-log_scales)
    log_densities = -0.5 * z**2 - log_scales - 0.5 * math.log(2 * math.pi)
    return -torch.logsumexp(log_weights + log_densities, dim=1).mean()


class Siren(nn.Module):
    """Layers sin(omega · (Wx + b)) and a linear output layer, with SIREN's initialization."""

    def __init__(self, n_in: int, n_out: int, widths: Sequence[int], omega: float = 30.0) -> None:
        super().__init__()
        self.omega = omega
        sizes = itertools.pairwise([n_in, *widths, n_out])
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        for index, layer in enumerate(self.layers):
            bound = math.sqrt(6 / layer.in_features) / omega if index else 1 / n_in
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, last = self.layers
        for layer in hidden_layers:
            x = torch.sin(self.omega * layer(x))
        return last(x)
