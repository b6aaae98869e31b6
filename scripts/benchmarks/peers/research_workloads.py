"""Five research workloads in plain PyTorch, as docs/research-workloads.md shows them."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def sample_points(batch_size):
    return torch.rand(batch_size, 1)


def compute_poisson_loss(network, x, y):
    """Solve u″ = −π² sin πx with u(0) = u(1) = 0."""
    u = network(x.requires_grad_())
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (d2u,) = torch.autograd.grad(du.sum(), x, create_graph=True)
    equation = (d2u + math.pi**2 * torch.sin(math.pi * x)).square().mean()
    boundary = network(x.new_tensor([[0.0], [1.0]])).square().mean()
    return {"loss": equation + 10 * boundary, "equation": equation, "boundary": boundary}


def sample_features(batch_size, sparsity):
    return torch.rand(batch_size, 20) * (torch.rand(batch_size, 20) > sparsity)


class ToyModel(nn.Module):
    def __init__(self, n_in, hidden=5):
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(hidden, n_in))
        self.bias = nn.Parameter(torch.zeros(n_in))

    def forward(self, x):
        return F.relu(x @ self.weight.T @ self.weight + self.bias)


def compute_importance_loss(network, x, y):
    importance = 0.7 ** torch.arange(x.shape[1])
    return (importance * (network(x) - x).square()).mean()


DICTIONARY = F.normalize(torch.randn(64, 16, generator=torch.Generator().manual_seed(0)), dim=1)


def sample_activations(batch_size):
    return (torch.rand(batch_size, 64) < 0.04).float() @ DICTIONARY


class TopKAutoencoder(nn.Module):
    def __init__(self, n_in, width=64, k=4):
        super().__init__()
        self.encoder, self.decoder, self.k = nn.Linear(n_in, width), nn.Linear(width, n_in), k

    def forward(self, x):
        z = self.encoder(x)
        values, indices = z.topk(self.k)
        codes = torch.zeros_like(z).scatter(1, indices, values.relu())
        return self.decoder(codes), codes


def compute_autoencoder_loss(network, x, y, l1=0.0):
    output, codes = network(x)
    error = (output - x).square().sum(1).mean()
    return {"loss": error + l1 * codes.sum(1).mean(), "error": error}


def normalize_decoder(network):
    network.decoder.weight /= network.decoder.weight.norm(dim=0)


TEACHER = torch.randn(20, 4, generator=torch.Generator().manual_seed(0)) / 20**0.5


def sample_teacher(batch_size):
    x = torch.randn(batch_size, 20)
    return x, torch.tanh(x @ TEACHER).sum(1)


def load_sums(modulus=23):
    pairs = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus))
    return pairs, pairs.sum(1) % modulus


def create_adder(modulus=23):
    return nn.Sequential(
        nn.Embedding(modulus, 16),
        nn.Flatten(),
        nn.Linear(32, 64),
        nn.ReLU(),
        nn.Linear(64, modulus),
    )
