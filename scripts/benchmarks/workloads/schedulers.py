"""The CPU time of a sweep of 32 small SGD jobs, with and without a scheduler or groups."""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

import adaptnet
from benchmarks.markdown import print_header, print_row

JOB_COUNT = 32
RATES = {"optimizer.lr": np.geomspace(1e-4, 1e-2, JOB_COUNT).tolist()}


def decay_inversely(step: int) -> float:
    return 1 / (1 + step / 1000)


class CustomCosine(lr_scheduler.CosineAnnealingLR):
    """A subclass, which is stepped in Python."""


def build_cases(step_count: int) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """Return the overrides and the swept values of each case."""

    def configure(target: type, **arguments: Any) -> dict[str, Any]:
        return {"optimizer.scheduler": {"_target_": target, "interval": "step", **arguments}}

    return {
        "neither": ({}, RATES),
        "CosineAnnealingLR": (configure(lr_scheduler.CosineAnnealingLR, T_max=step_count), RATES),
        "LambdaLR": (configure(lr_scheduler.LambdaLR, lr_lambda=decay_inversely), RATES),
        "OneCycleLR": (
            configure(lr_scheduler.OneCycleLR),
            {"optimizer.scheduler.max_lr": RATES["optimizer.lr"]},
        ),
        "a group of biases": ({"optimizer.groups": [{"match": "*.bias", "lr": 1e-3}]}, RATES),
        "a custom class": (configure(CustomCosine, T_max=step_count), RATES),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)


def measure_cpu_seconds(overrides: dict[str, Any], sweep: dict[str, Any]) -> float:
    x = np.random.default_rng(0).normal(size=(10_000, 8))
    with tempfile.TemporaryDirectory() as output:
        start = time.process_time()
        y = np.tanh(x.sum(1))
        adaptnet.train(x, y, overrides=overrides, sweep=sweep, folder=output, verbose=False)
        return time.process_time() - start


def run_benchmark(options: argparse.Namespace) -> None:
    shared = {"optimizer": "sgd", "model.width": 16, "trainer.batch_size": 8}
    shared |= {"trainer.steps": options.steps, "trainer.patience": None}
    cases = build_cases(options.steps)
    seconds = dict.fromkeys(cases, float("inf"))
    for _ in range(options.repeats):
        for name, (overrides, sweep) in cases.items():
            seconds[name] = min(seconds[name], measure_cpu_seconds(shared | overrides, sweep))
    print_header("with", "CPU time", "ratio")
    for name, value in seconds.items():
        print_row(name, f"{value:.2f} s", f"{value / seconds['neither']:.2f}")
