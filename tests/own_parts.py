"""Custom modules, optimizers and functions. Stored runs name them, so the names are fixed."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(self.norm(x)).relu()))


class Residual(nn.Sequential):
    def __init__(self, n_in, n_out, hidden=6, dropout=0.0):
        blocks = [Block(hidden, dropout) for _ in range(2)]
        super().__init__(nn.Linear(n_in, hidden), *blocks, nn.Linear(hidden, n_out))


class Quirky(nn.Module):
    """Tied, frozen, lazy and unused weights, and buffers that it replaces or does not save."""

    def __init__(self, n_in, n_out):
        super().__init__()
        self.first, self.last = nn.LazyLinear(5), nn.Linear(5, n_out)
        self.one, self.other, self.unused = (nn.Linear(5, 5) for _ in range(3))
        self.other.weight = self.one.weight
        self.one.bias.requires_grad_(False)
        self.register_buffer("level", torch.zeros(5))
        self.register_buffer("shuffle", torch.randperm(5), persistent=False)

    def forward(self, x):
        h = self.other(self.one(self.first(x).tanh()).tanh())[:, self.shuffle]
        if self.training:
            self.level = 0.9 * self.level + 0.1 * h.detach().mean(0)
        return self.last(h - self.level)


class Branching(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)

    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else 2 * y


class Noisy(Branching):
    def forward(self, x):
        return nn.Linear.forward(self, x + 0.1 * torch.poisson(x.abs()) if self.training else x)


class Unregistered(Branching):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.shift = torch.randn(n_in)

    def forward(self, x):
        return nn.Linear.forward(self, x + self.shift)


class Faulty(Branching):
    def forward(self, x):
        return x.no_such_method()


class Flat(Branching):
    def forward(self, x):
        return nn.Linear.forward(self, x)[:, 0]


class SharpnessAware(torch.optim.SGD):
    """Steps with the gradient at a perturbed point, which takes a second evaluation."""

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        before = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter += 0.05 * parameter.grad
        with torch.enable_grad():
            closure()
        for parameter, value in zip(parameters, before, strict=True):
            parameter.data = value
        super().step()


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * torch.randn_like(parameter)


def silu(z):
    return z * z.sigmoid()


def squared(output, target):
    return (output - target).square().sum(1) / output.shape[1]


def sparse(network, x, y):
    penalty = sum(parameter.abs().sum() for parameter in network.parameters())
    return (network(x) - y).square().mean() + 0.01 * penalty


def worst_error(prediction, target):
    return (prediction - target).abs().max()


def stop_at_three(config, epoch, scores, network):
    return epoch >= 3 and config.seed == 0


def summed_squares(output, target):
    return ((output - target) ** 2).sum(1)
