"""The plain PyTorch code of `experiment=pinn` and `experiment=superposition`.

Stored runs refer to these names by import path, so they are stable.
"""

import cmath

import torch
from torch import Tensor, nn


def sample_times(batch_size: int) -> Tensor:
    """Draw collocation points from [0, 1)."""
    return torch.rand(batch_size, 1)


def _differentiate(values: Tensor, t: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), t, create_graph=True)[0]


def compute_oscillator_loss(
    network: nn.Module, t: Tensor, y: None, frequency: float, damping: float
) -> dict[str, Tensor]:
    """Fit u″ + 2ζωu′ + ω²u = 0 with u(0) = 1 and u′(0) = 0. ω is `frequency`, and ζ `damping`."""
    u = network(t.requires_grad_())
    velocity = _differentiate(u, t) / frequency
    acceleration = _differentiate(velocity, t) / frequency
    equation = (acceleration + 2 * damping * velocity + u).square().mean()

    start = t.new_zeros(1, 1).requires_grad_()
    u_start = network(start)
    initial = ((u_start - 1).square() + (_differentiate(u_start, start) / frequency).square()).sum()
    return {"loss": equation + 0.1 * initial, "equation": equation, "initial": initial}


def solve_oscillator(t: Tensor, frequency: float, damping: float) -> Tensor:
    """Return the analytic solution, for any `damping`."""
    phase = frequency * t.double()
    angle = phase * cmath.sqrt(1 - damping**2)  # imaginary if overdamped
    oscillation = angle.cos() + damping * phase * (angle / torch.pi).sinc()
    return (-damping * phase).exp() * oscillation.real


def sample_sparse_features(batch_size: int, feature_count: int, sparsity: float) -> Tensor:
    """Draw features that are 0 with probability `sparsity`, and otherwise uniform in [0, 1)."""
    values, gates = torch.rand(2, batch_size, feature_count)
    return torch.where(gates < sparsity, 0, values)


class TiedAutoencoder(nn.Module):
    """Computes ReLU(WᵀWx + b). Column i of `directions`, W, embeds feature i."""

    def __init__(self, n_in: int, hidden: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(nn.init.xavier_normal_(torch.empty(hidden, n_in)))
        self.bias = nn.Parameter(torch.zeros(n_in))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x @ self.directions.T, self.directions).relu()


def compute_reconstruction_loss(network: nn.Module, x: Tensor, y: None, decay: float) -> Tensor:
    """Weight the squared error of feature i by its importance, `decay` ** i."""
    return (network(x) - x).square().mean(0) @ decay ** torch.arange(x.shape[1], dtype=x.dtype)
