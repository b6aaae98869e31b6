"""Step times of the GPU backends, with the estimates that `auto` uses in brackets. Needs a GPU.

Times are microseconds for one step of the whole pack, including validation and excluding host work.
A shape such as 8-64-64-1/128/relu gives the layer widths, the batch size and the activation.
"""

import argparse
import itertools
import time
from contextlib import closing
from dataclasses import replace

import torch

from adaptnet.backends.placement import get_backend
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.triton.requirements import TritonRequirements
from benchmarks.markdown import print_header, print_row
from benchmarks.synthetic_packs import DEFAULT_SHAPES, create_specs
from benchmarks.training_cases import MODULE_SWEEPS

BACKENDS = ["torch", "triton", "native"]
STEPS_PER_EPOCH = 100
WARMUP_SECONDS, TIMED_SECONDS = 0.3, 0.6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", default=[*DEFAULT_SHAPES, *MODULE_SWEEPS])
    parser.add_argument("--members", nargs="+", type=int, default=[1, 32, 1024])
    parser.add_argument("--backends", nargs="+", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--dtype", default="float32")


def measure_step_seconds(specs: list[TrainingSpec], device: torch.device) -> float:
    states = [spec.create_initial_state() for spec in specs]
    backend = get_backend(specs[0], device.type)
    with closing(backend.create_session(specs, states, ExecutionContext(device))) as session:

        def train_until(end_time: float) -> tuple[float, int]:
            """Return the time and the epoch of the first result after `end_time`."""
            while not (results := session.run_steps(10**6)) or time.perf_counter() < end_time:
                pass
            return time.perf_counter(), results[0].epoch

        start_time, first_epoch = train_until(train_until(0)[0] + WARMUP_SECONDS)
        end_time, last_epoch = train_until(start_time + TIMED_SECONDS)
    return (end_time - start_time) / ((last_epoch - first_epoch) * specs[0].steps_per_epoch)


def estimate_step_seconds(specs: list[TrainingSpec]) -> float:
    estimates = [replace(ResourceEstimate.from_spec(specs[0]), step_count=1)] * len(specs)
    return get_backend(specs[0], "cuda").estimate_time(estimates, "cuda").standalone_seconds


def format_step_time(specs: list[TrainingSpec], device: torch.device) -> str:
    if specs[0].backend == "triton" and TritonRequirements.from_spec(specs[0]).unsupported_reason:
        return ""
    measured, estimated = measure_step_seconds(specs, device), estimate_step_seconds(specs)
    return f"{measured * 1e6:,.0f} [{estimated * 1e6:,.0f}]"


def run_benchmark(options: argparse.Namespace) -> None:
    device = torch.device("cuda", 0)
    print(torch.cuda.get_device_name(device), options.dtype)
    print_header("shape", "members", *options.backends)
    for shape, member_count in itertools.product(options.shapes, options.members):
        packs = (
            create_specs(shape, member_count, STEPS_PER_EPOCH, x, options.dtype)
            for x in options.backends
        )
        print_row(shape, member_count, *(format_step_time(specs, device) for specs in packs))
