"""Five research workloads as sweeps of 32 seeds, against a plain loop and hand-written JAX.

Times are microseconds for one step of one job, in steady state. adaptnet's is the difference
of a long and a short sweep, and includes validation and logging. The loop runs on one core.
"""

import argparse
import importlib.util
import json
import tempfile
import time

import torch

import adaptnet
from benchmarks.markdown import print_header, print_row
from benchmarks.peers.workload import RESULT_PREFIX
from benchmarks.research_cases import CASES, ResearchCase
from benchmarks.timing import run_python
from benchmarks.workloads.training import PEER_DIRECTORY

JOB_COUNT, SHORT_STEP_COUNT, LOOP_STEP_COUNT = 32, 500, 500
JAX_CASES = ("pinn", "online")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--steps", type=int, default=20_000)


def time_sweep(case: ResearchCase, step_count: int) -> tuple[float, torch.nn.Module]:
    settings = {"trainer.steps": step_count, "trainer.batch_size": case.batch_size}
    settings |= {"trainer.patience": None, "trainer.device": "cpu", "trainer.backend": "native"}
    with tempfile.TemporaryDirectory() as directory:
        options = {"sweep": {"seed": range(JOB_COUNT)}, "folder": directory, "verbose": False}
        start_time = time.perf_counter()
        model = adaptnet.train(overrides=case.settings | settings, **options)
        return time.perf_counter() - start_time, model.to_torch().train()


def time_loop_step(case: ResearchCase, module: torch.nn.Module) -> float:
    thread_count, durations = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for _ in range(2):
        start_time = time.perf_counter()
        case.run_plain_steps(module, map(case.draw_batch, [case.batch_size] * LOOP_STEP_COUNT))
        durations.append(time.perf_counter() - start_time)
    torch.set_num_threads(thread_count)
    return min(durations) / LOOP_STEP_COUNT


def time_jax_step(name: str, step_count: int) -> float:
    arguments = [
        PEER_DIRECTORY / "jax_research.py",
        name,
        JOB_COUNT,
        step_count,
        CASES[name].batch_size,
    ]
    output = run_python(list(map(str, arguments)), PEER_DIRECTORY).stdout
    return json.loads(output.rpartition(RESULT_PREFIX)[2])["seconds"] / (JOB_COUNT * step_count)


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("workload", "adaptnet", "plain loop", "speedup", "JAX", "speedup")
    for name in options.workloads:
        step_counts = SHORT_STEP_COUNT, SHORT_STEP_COUNT, SHORT_STEP_COUNT + options.steps
        _, (short_seconds, _), (seconds, module) = (time_sweep(CASES[name], n) for n in step_counts)
        step_seconds, cells = (seconds - short_seconds) / (JOB_COUNT * options.steps), []
        peers = [time_loop_step(CASES[name], module)]
        if name in JAX_CASES and importlib.util.find_spec("optax"):
            peers.append(time_jax_step(name, options.steps))
        for peer_seconds in peers:
            cells += f"{peer_seconds * 1e6:,.1f}", f"{peer_seconds / step_seconds:.3g}"
        print_row(name, f"{step_seconds * 1e6:.1f}", *cells, *[""] * (4 - len(cells)))
