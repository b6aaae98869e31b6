"""The settings of the workloads in `peers/research_workloads.py`, and a plain loop for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers import research_workloads as code


@dataclass(frozen=True)
class ResearchCase:
    settings: dict  # for `adaptnet.train`
    batch_size: int
    draw_batch: Callable[[int], tuple[Tensor, Tensor | None]]
    compute_loss: Callable[[nn.Module, Tensor, Tensor | None], Tensor]
    create_optimizer: Callable = field(default=partial(torch.optim.AdamW, lr=0.01, weight_decay=0))
    create_scheduler: Callable | None = None
    post_step: Callable[[nn.Module], None] | None = None

    def run_plain_steps(self, module: nn.Module, batches: object) -> None:
        optimizer = self.create_optimizer(module.parameters())
        scheduler = self.create_scheduler and self.create_scheduler(optimizer)
        for x, y in batches:
            optimizer.zero_grad()
            self.compute_loss(module, x, y).backward()
            optimizer.step()
            if self.post_step:
                with torch.no_grad():
                    self.post_step(module)
            if scheduler:
                scheduler.step()


def sample_sums(batch_size: int) -> tuple[Tensor, Tensor]:
    pairs = torch.randint(23, (batch_size, 2))
    return pairs, pairs.sum(1) % 23


CASES = {
    "pinn": ResearchCase(
        {
            **{"data": "sampler", "data.sampler": code.sample_points},
            **{"model": "mlp", "model.width": 32, "model.depth": 2, "model.activation": "tanh"},
            "trainer.objective": code.compute_poisson_loss,
        },
        64,
        lambda size: (code.sample_points(size), None),
        lambda *arguments: code.compute_poisson_loss(*arguments)["loss"],
        partial(torch.optim.AdamW, lr=0.004, weight_decay=0.1),  # the defaults of model=mlp
    ),
    "superposition": ResearchCase(
        {
            **{"data": "sampler", "data.sampler": code.sample_features},
            **{"data.arguments.sparsity": 0.9, "model": code.ToyModel},
            "trainer.objective": code.compute_importance_loss,
        },
        128,
        lambda size: (code.sample_features(size, 0.9), None),
        code.compute_importance_loss,
    ),
    "autoencoder": ResearchCase(
        {
            **{"data": "sampler", "data.sampler": code.sample_activations},
            **{"model": code.TopKAutoencoder, "trainer.post_step": code.normalize_decoder},
            "trainer.objective": code.compute_autoencoder_loss,
            "trainer.objective_arguments.l1": 0.01,
        },
        64,
        lambda size: (code.sample_activations(size), None),
        lambda *arguments: code.compute_autoencoder_loss(*arguments, l1=0.01)["loss"],
        post_step=code.normalize_decoder,
    ),
    "online": ResearchCase(
        {
            **{"data": "sampler", "data.sampler": code.sample_teacher},
            **{"model": "shallow", "model.width": 16, "model.activation": "tanh"},
            **{"optimizer": "sgd", "optimizer.lr": 0.05, "optimizer.momentum": 0},
            "optimizer.scheduler": {
                "_target_": "torch.optim.lr_scheduler.ExponentialLR",
                "gamma": 0.9999,
                "interval": "step",
            },
        },
        32,
        code.sample_teacher,
        lambda module, x, y: functional.mse_loss(module(x)[:, 0], y),
        partial(torch.optim.SGD, lr=0.05),
        partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9999),
    ),
    "grokking": ResearchCase(
        {
            **{"data": "custom", "data.loader": code.load_sums, "data.raw": True},
            **{"data.val_fraction": 0.3, "data.test_fraction": 0, "model": code.create_adder},
            "optimizer.weight_decay": 1.0,
        },
        74,
        sample_sums,
        lambda module, x, y: functional.cross_entropy(module(x), y),
        partial(torch.optim.AdamW, lr=0.01, weight_decay=1.0),
    ),
}
