"""Correctness checks for a GPU. Each measures an error, which must not exceed its limit.

`gpu_check.py` runs them all, and so do the tests on a machine that has a GPU.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from benchmarks.peers.custom_modules import Residual
from benchmarks.peers.research_workloads import compute_poisson_loss, sample_points

import adaptnet
from adaptnet.backends import devices, process_group
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.models.activations import ACTIVATIONS
from adaptnet.training.loop import train_members
from adaptnet.training.member import Member

BASE_SETTINGS = {
    "model": "mlp",
    "model.width": 72,  # more than one Triton tile
    "model.dropout": 0.1,
    "optimizer.clip_norm": 1.0,
    "optimizer.schedule": "step",
    "optimizer.step_epochs": 2,
    "trainer.batch_size": 36,  # 19 full batches (more than one CUDA graph) and a partial batch
    "trainer.epochs": 4,
    "trainer.dtype": "float64",
}
# tanh, since the discontinuous derivative of ReLU amplifies rounding errors.
SMOOTH_FLOAT32 = {"model.activation": "tanh", "trainer.dtype": "float32"}
ON_CPU = {"trainer.device": "cpu", "trainer.backend": "torch"}
SEEDS = {"seed": list(range(6))}
SWEEPS = {
    "activations 1": {"model.activation": list(ACTIVATIONS)[:4], "seed": [0, 1]},
    "activations 2": {"model.activation": list(ACTIVATIONS)[4:8], "seed": [0, 1]},
    "activations 3": {"model.activation": list(ACTIVATIONS)[8:], "seed": [0, 1]},
    "heads": {"data": ["surface", "moons", "blobs"], "trainer.batch_size": [100]},
    "losses": {"trainer.loss": ["l1", "huber"], "model.width": [33]},
    "optimizers": {"optimizer": ["sgd", "adam"], "optimizer.weight_decay": [0.0, 0.01]},
    "folds and class weights": {
        "data": ["blobs"],
        "data.folds": [3],
        "data.split_seed": [0, 1],
        "trainer.class_weight": ["balanced"],
    },
    "members that finish early": {"trainer.epochs": [1, 2, 5], "optimizer.lr": [0.01, 0.02]},
}
RESEARCH_SWEEPS = {
    "norms and residuals": {"model.norm": ["layer", "rms", "batch"], "model.residual": [True]},
    "Muon, averaging and μP": {
        "optimizer": ["muon"],
        "optimizer.ema": [0.5, 0.9],
        "model.init": ["mup"],
        "model.freeze": [0, 1],
    },
    "sparse and tracked curves": {
        "trainer.eval_every": [3],
        "trainer.track": [["train", "test", "weight_norm"]],
        "seed": [0, 1],
    },
}
TABLE_LAYERS = {"model.cosines": [3], "model.bins": [4], "model.input_scale": [True, False]}


@dataclass
class CheckContext:
    """The temporary directory, device and backend of one check."""

    temporary_directory: Path
    device: str
    backend: str

    def train(self, sweep: dict | None = None, overrides: dict | None = None) -> Path:
        settings = {**BASE_SETTINGS, "trainer.device": self.device, "trainer.backend": self.backend}
        settings |= overrides or {}
        if settings["model"] != "mlp":  # The model keys of a custom module are its arguments.
            del settings["model.width"]
        settings = {key: value for key, value in settings.items() if key not in (sweep or {})}
        directory = Path(tempfile.mkdtemp(dir=self.temporary_directory))
        adaptnet.train(overrides=settings, sweep=sweep, folder=directory, verbose=False)
        backend = settings["trainer.backend"]
        for path in directory.rglob("metrics.json"):
            metrics = json.loads(path.read_text())
            if metrics["status"] != "finished" or metrics.get("backend") != backend:
                raise RuntimeError(f"Expected a job that finished on {backend}, got {metrics}")
        return directory


@dataclass(frozen=True)
class Check:
    name: str
    backend: str
    limit: float
    measure: Callable[[CheckContext], float]

    def run(self, device: str) -> float:
        with tempfile.TemporaryDirectory() as temporary_directory:
            return self.measure(CheckContext(Path(temporary_directory), device, self.backend))


def load_results(directory: Path) -> torch.Tensor:
    """Concatenate every job's selected weights, curves and final scores."""
    parts = []
    for path in sorted(directory.rglob("metrics.json")):
        model = adaptnet.load(path.parent, trust=True)
        parts += [weights.detach().flatten() for weights in model.to_torch().parameters()]
        parts += [torch.tensor(curve) for curve in model.history().values()]
        splits = [
            model.metrics[split] for split in ("train", "val", "test") if split in model.metrics
        ]
        scores = [score for split in splits for score in split.values()]
        parts.append(torch.tensor(scores, dtype=torch.float64))
    return torch.cat([part.double() for part in parts])


def compute_max_difference(actual: Path, expected: Path) -> float:
    return (load_results(actual) - load_results(expected)).abs().max().item()


def compare_with_cpu(sweep: dict, context: CheckContext) -> float:
    return compute_max_difference(context.train(sweep), context.train(sweep, ON_CPU))


def compute_float32_error_ratio(context: CheckContext) -> float:
    """Divide the GPU's error against float64 by the CPU's. TF32 would give hundreds."""
    settings = {**SMOOTH_FLOAT32, "optimizer": "sgd", "data": "surface", "model.width": 64}
    reference = load_results(
        context.train(SEEDS, {**settings, **ON_CPU, "trainer.dtype": "float64"})
    )
    on_device, on_cpu = (
        load_results(context.train(SEEDS, settings | overrides)) for overrides in ({}, ON_CPU)
    )
    return ((on_device - reference).norm() / (on_cpu - reference).norm()).item()


def compare_float32_with_cpu(context: CheckContext) -> float:
    """Compare several shapes, since tile sizes and tensor-core layouts depend on them."""
    sweep = {"data": ["curve", "blobs"], "model.width": [9, 130], "trainer.batch_size": [150]}
    return compute_max_difference(
        context.train(sweep, SMOOTH_FLOAT32), context.train(sweep, SMOOTH_FLOAT32 | ON_CPU)
    )


def compare_with_graphs_disabled(context: CheckContext) -> float:
    return compute_max_difference(
        context.train(SEEDS), context.train(SEEDS, {"trainer.cuda_graph": False})
    )


def compare_repeated_sweeps(context: CheckContext) -> float:
    """Run a sweep twice, with enough members and concurrent packs to expose a race."""
    sweep = {"seed": list(range(100)), "model.depth": [1, 2, 3]}
    return compute_max_difference(
        context.train(sweep, SMOOTH_FLOAT32), context.train(sweep, SMOOTH_FLOAT32)
    )


def compare_run_with_sweep_job(overrides: dict, context: CheckContext) -> float:
    return compute_max_difference(
        context.train(None, {**overrides, "seed": 3}), context.train(SEEDS, overrides) / "3"
    )


def compare_resumed_sweep(context: CheckContext, settings: dict = SMOOTH_FLOAT32) -> float:
    resumed = context.train(SEEDS, {**settings, "trainer.epochs": 2})
    adaptnet.resume(resumed, {"trainer.epochs": 4}, verbose=False, trust=True)
    return compute_max_difference(resumed, context.train(SEEDS, settings))


def compare_early_stopping(context: CheckContext) -> float:
    """Check that the GPU's one-epoch lookahead does not change the result."""
    stopping = {"trainer.epochs": 30, "trainer.patience": 1, "model.activation": "tanh"}
    return compute_max_difference(
        context.train(SEEDS, stopping), context.train(SEEDS, stopping | ON_CPU)
    )


def compare_custom_code_with_cpu(overrides: dict, context: CheckContext) -> float:
    sweep = {"seed": [0, 1, 2]}
    return compute_max_difference(
        context.train(sweep, overrides), context.train(sweep, overrides | ON_CPU)
    )


def max_error(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (prediction - target).abs().max()


def gradient_penalty(network: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    output = network(x.requires_grad_())
    (derivative,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return (output - y).square().mean() + 0.01 * derivative.square().mean()


def weight_penalty(network: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    penalty = sum(parameter.square().sum() for parameter in network.parameters())
    return (network(x) - y).square().mean() + 0.001 * penalty


class StatefulModule(torch.nn.Module):
    """A module that trains eagerly: it uses Python's RNG and updates a tensor attribute."""

    def __init__(self, n_in: int, n_out: int, dropout: float) -> None:
        super().__init__()
        self.first, self.last = torch.nn.Linear(n_in, 8), torch.nn.Linear(8, n_out)
        self.mean: torch.Tensor | float = 0.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x).tanh()
        if self.training and random.random() < 0.5:
            self.mean = 0.5 * self.mean + 0.5 * hidden.detach().mean(0)
        return self.last(hidden - self.mean)


CUSTOM_CODE = {
    "a module with Python state": {"model": StatefulModule, "optimizer.ema": 0.5},
    "a batched objective": {"trainer.objective": weight_penalty},
    "a sampler and named terms": {
        "data": "sampler",
        "data.sampler": sample_points,
        "data.epoch_steps": 10,
        "trainer.objective": compute_poisson_loss,
        "model.activation": "tanh",
    },
    "a custom module": {"model": Residual},
    "a custom module, optimizer and metric": {
        "model": Residual,
        "optimizer": torch.optim.RMSprop,
        "optimizer.lr": 0.003,
        "trainer.metrics": [max_error],
    },
    "an objective that vmap cannot run": {
        "trainer.objective": gradient_penalty,
        "model.dropout": 0,
    },
}


def compare_bfloat16_rmse(context: CheckContext) -> float:
    directories = [
        context.train(None, {**SMOOTH_FLOAT32, "trainer.dtype": d}) for d in ("float32", "bfloat16")
    ]
    full, mixed = (adaptnet.load(directory).metrics["val"]["rmse"] for directory in directories)
    return abs(mixed / full - 1)


def compare_prediction_without_gpu(context: CheckContext) -> float:
    directory = context.train(None, SMOOTH_FLOAT32)
    code = "import sys, adaptnet; print(adaptnet.load(sys.argv[1]).predict([[0.5]])[0])"
    output = subprocess.check_output(
        [sys.executable, "-c", code, directory], env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    return abs(float(output) - adaptnet.load(directory).predict(np.array([[0.5]]))[0])


def compare_tune_with_cpu(context: CheckContext) -> float:
    def compute_rmse(device: str) -> float:
        settings = {"data": "surface", "tune.effort": 0.3, "trainer.device": device}
        tuned = adaptnet.tune(
            overrides=settings, folder=context.temporary_directory / device, verbose=False
        )
        return tuned.metrics["val"]["rmse"]

    return (
        abs(compute_rmse(context.device) / compute_rmse("cpu") - 1)
        if context.device != "cpu"
        else 0.0
    )


def compare_after_out_of_memory(context: CheckContext) -> float:
    """Cap the allocator far below the planned free memory, so that packs must split."""
    sweep, wide = {"seed": list(range(12))}, {"model.width": 512, "trainer.epochs": 2}
    expected = context.train(sweep, wide)
    if context.device == "cpu":
        return 0.0
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    try:
        actual = context.train(sweep, wide)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    if torch.cuda.memory_stats()["num_ooms"] == initial_oom_count:
        raise RuntimeError("Expected an out-of-memory error, but none occurred")
    return compute_max_difference(expected, actual)


def measure_leaked_megabytes(context: CheckContext) -> float:
    sweep = {"data.rows": [200_000], "data.split_seed": list(range(4)), "trainer.epochs": [1]}
    context.train(sweep, {"trainer.batch_size": 20_000})
    if context.device == "cpu":
        return 0.0
    torch._C._cuda_clearCublasWorkspaces()  # cuBLAS keeps one for each stream.
    return torch.cuda.memory_allocated() / 1e6


def compare_nccl_with_gloo(context: CheckContext) -> float:
    """Compare NCCL with gloo, as rank 0 of two whose other rank contributes nothing."""
    model = adaptnet.load(context.train(None, ON_CPU))
    dataset = EncodedDataset(model.load_dataset(), model.config.model)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, loopback):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            weights = []
            for device_type in (context.device, "cpu"):
                device = devices.resolve_device(model.config, device_type)
                group = process_group.create_nccl_group(device) if device.type == "cuda" else None
                if device.type == "cuda" and dist.get_backend(group) != "nccl":
                    raise RuntimeError("Expected the NCCL backend")
                member = Member(model.config, dataset)
                execution = ExecutionContext(device, process_group.ProcessGroup(0, 2, group))
                for _ in train_members([member], execution):
                    pass
                weights.append(member.state.weights)
        finally:
            dist.destroy_process_group()
    return (weights[0] - weights[1]).abs().max().item()


def compare_two_ranks_with_cpu(context: CheckContext) -> float:
    device = "cuda:0" if context.device == "cuda" else "cpu"
    settings = {
        **BASE_SETTINGS,
        "trainer.device": device,
        "hydra.run.dir": context.temporary_directory / "ranks",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--module", "--"]
    overrides = [f"{key}={value}" for key, value in settings.items()]
    process = subprocess.run(
        [*torchrun, "adaptnet", "train", *overrides],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    return compute_max_difference(
        context.temporary_directory / "ranks", context.train(None, ON_CPU)
    )


def create_backend_checks(backend: str) -> list[Check]:
    rows = [
        (f"{name}, against the CPU", 1e-7, partial(compare_with_cpu, sweep))
        for name, sweep in SWEEPS.items()
    ]
    rows += [
        ("early stopping, against the CPU", 1e-7, compare_early_stopping),
        ("float32 shapes, against the CPU", 1e-3, compare_float32_with_cpu),
        ("float32's error over the CPU's", 10, compute_float32_error_ratio),
        ("the same sweep twice", 0, compare_repeated_sweeps),
        ("a resumed sweep", 0, compare_resumed_sweep),
    ]
    if backend != "native":
        rows.append(("bfloat16 against float32, RMSE", 0.1, compare_bfloat16_rmse))
        rows.append(("CUDA graphs against direct launches", 0, compare_with_graphs_disabled))
    if backend != "torch":
        measure = partial(compare_run_with_sweep_job, SMOOTH_FLOAT32)
        rows.append(
            ("a single run against its sweep job", 0 if backend == "native" else 1e-12, measure)
        )
    if backend != "triton":
        rows += [
            (f"{name}, against the CPU", 1e-7, partial(compare_with_cpu, sweep))
            for name, sweep in {"table layers": TABLE_LAYERS, **RESEARCH_SWEEPS}.items()
        ]
        rows += [
            (f"{name}, against the CPU", 1e-7, partial(compare_custom_code_with_cpu, overrides))
            for name, overrides in CUSTOM_CODE.items()
            if backend == "torch" or overrides.get("model") is not StatefulModule
        ]
    return [Check(name, backend, limit, measure) for name, limit, measure in rows]


CHECKS = [
    *create_backend_checks("native"),
    *create_backend_checks("torch"),
    # cuBLAS uses different routines for one member and for several.
    Check(
        "a single run against its sweep job", "torch", 1e-9, partial(compare_run_with_sweep_job, {})
    ),
    Check("loaded with no GPU", "torch", 1e-9, compare_prediction_without_gpu),
    Check("tune against the CPU, RMSE", "torch", 0.05, compare_tune_with_cpu),
    Check("out of memory", "torch", 1e-7, compare_after_out_of_memory),
    Check("megabytes left on the GPU", "torch", 1, measure_leaked_megabytes),
    Check("NCCL with one rank", "torch", 1e-9, compare_nccl_with_gloo),
    Check("two ranks on one GPU", "torch", 1e-7, compare_two_ranks_with_cpu),
    *create_backend_checks("triton"),
]
