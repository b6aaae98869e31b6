"""Training speed of adaptnet and its peers on the same networks and data.

Each implementation runs as a whole command. Its steady-state step time excludes each job's first
epoch: for adaptnet on a CPU, by subtracting the time that the same jobs take for one epoch.
On a CPU, an untimed run first fills adaptnet's kernel cache, which both timed runs then use.
"""

import argparse
import importlib.util
import json
import math
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from benchmarks.peers.workload import RESULT_PREFIX, WEIGHT_DECAY, Workload, get_available_cores
from benchmarks.timing import (
    CURRENT_SOURCE,
    add_timing_arguments,
    prepare_sources,
    repeat_alternately,
    run_python,
)
from benchmarks.training_cases import CPU_CASES, GPU_CASES, MODULE_SWEEPS, get_case
from benchmarks.training_data import save_dataset
from benchmarks.training_report import Timing, print_case, print_summary, save_chart


class Peer(NamedTuple):
    script: str
    required_package: str
    trains_all_jobs: bool  # otherwise only a sweep's first job
    supports_custom_modules: bool = True
    options: tuple[str, ...] = ()


PEER_DIRECTORY = Path(__file__).parents[1] / "peers"
PEERS = {
    "jax": Peer("jax_run.py", "optax", True),
    "jax_tf32": Peer("jax_run.py", "optax", True, options=("--tf32",)),
    "stacked": Peer("stacked_autograd.py", "torch", True, supports_custom_modules=False),
    "loop": Peer("torch_loop.py", "torch", False),
    "hydra": Peer("torch_loop.py", "torch", True),
    "joblib": Peer("torch_loop.py", "joblib", True),
    "lightning": Peer("lightning_run.py", "lightning", False),
    "sklearn": Peer("sklearn_run.py", "sklearn", False, supports_custom_modules=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    case_names = ", ".join(CPU_CASES | GPU_CASES)
    parser.add_argument("--cases", nargs="+", help=f"of {case_names}, or randomN for any seed N")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="replace each case's peers")
    parser.add_argument("--epochs", type=int, help="replace each case's epoch count")
    parser.add_argument("--seeds", type=int, help="limit each case's seed count")
    parser.add_argument(
        "--hydra-seeds",
        type=int,
        help="limit the seed count of the peer hydra, which then has no whole-command time",
    )
    parser.add_argument("--chart", type=Path, help="save a bar chart of the first case here")


def format_choices(values: Iterable[object]) -> str:
    """Format values as the right side of a Hydra sweep override, such as `[8,8],[16]`."""
    return json.dumps(list(values), separators=(",", ":"))[1:-1]


def get_model_settings(workload: Workload) -> dict[str, object]:
    module = workload.module
    if module is None:
        return {
            "model": "mlp",
            "model.width": format_choices(workload.shapes),
            "model.activation": workload.activation,
            "model.dropout": workload.dropout,
        }
    settings = {
        "+model._target_": f"custom_modules.{module.constructor}",
        **{f"+model.{key}": format_choices([value]) for key, value in module.arguments.items()},
        "data.scaling": "none",  # The module receives the same values as in the peers.
    }
    if module.objective:
        settings["trainer.objective"] = f"custom_modules.{module.objective}"
    return settings


def get_optimizer_settings(workload: Workload) -> dict[str, object]:
    if workload.optimizer == "AdamW":
        return {"optimizer.weight_decay": WEIGHT_DECAY}
    return {"+optimizer._target_": f"torch.optim.{workload.optimizer}"}


def build_train_arguments(workload: Workload, output_directory: Path) -> list[str]:
    is_sweep = workload.job_count > 1
    settings = {
        **get_model_settings(workload),
        **get_optimizer_settings(workload),
        "optimizer.lr": format_choices(workload.learning_rates),
        "seed": format_choices(range(workload.seed_count)),
        "data": "arrays",
        "data.path": "data.npz",
        "data.task": "classification" if workload.is_classification else "regression",
        "data.val_fraction": workload.validation_row_count / workload.row_count,
        "data.test_fraction": 0,
        "trainer.epochs": workload.epoch_count,
        "trainer.batch_size": workload.batch_size,
        "trainer.patience": "null",
        "trainer.keep": "last",
        "trainer.device": workload.device,
        "trainer.dtype": workload.dtype,
        "trainer.backend": workload.backend,
        "hydra.sweep.dir" if is_sweep else "hydra.run.dir": output_directory,
    }
    return ["train", *(f"{key}={value}" for key, value in settings.items()), *["-m"] * is_sweep]


def run_adaptnet(workload: Workload, directory: Path, source: Path) -> tuple[float, Path]:
    """Run `adaptnet train`, and return its duration in seconds and its output directory."""
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    for filename in ("custom_activation.py", "custom_modules.py"):
        shutil.copy(PEER_DIRECTORY / filename, directory)
    arguments = ["-m", "adaptnet", *build_train_arguments(workload, output_directory)]
    return run_python(arguments, directory, source).seconds, output_directory


def read_training_seconds(output_directory: Path) -> float:
    """Return the time from the first job's start to the last job's end, which excludes imports."""
    start_time = min(path.stat().st_mtime for path in output_directory.rglob("run.json"))
    return max(path.stat().st_mtime for path in output_directory.rglob("metrics.json")) - start_time


def read_epoch_timestamps(output_directory: Path) -> Iterator[list[float]]:
    run_directories = (path.parent for path in output_directory.rglob("metrics.json"))
    for path in (log for directory in run_directories for log in directory.rglob("events.out.*")):
        yield [
            event.wall_time
            for event in LegacyEventFileLoader(str(path)).Load()
            if any(value.tag == "loss/train" for value in event.summary.value)
        ]


def read_metrics(output_directory: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in output_directory.rglob("metrics.json")]


def format_backends(metrics: list[dict]) -> str:
    """Format the distinct backends of a sweep's jobs, such as `native, torch (eager)`."""
    backends = {job["backend"] + (" (eager)" if "eager_reason" in job else "") for job in metrics}
    return ", ".join(sorted(backends))


def measure_adaptnet(workload: Workload, directory: Path, source: Path) -> Timing:
    total_seconds, output = run_adaptnet(workload, directory, source)
    metrics = read_metrics(output)
    assert [job["steps"] for job in metrics] == [workload.step_count] * workload.job_count
    backends = format_backends(metrics)

    if workload.device == "cpu":
        _, one_epoch_output = run_adaptnet(replace(workload, epoch_count=1), directory, source)
        seconds = read_training_seconds(output) - read_training_seconds(one_epoch_output)
        epoch_count = workload.epoch_count - 1
        if (one_epoch_backends := format_backends(read_metrics(one_epoch_output))) != backends:
            seconds, backends = math.nan, f"{backends}, but {one_epoch_backends} for 1 epoch"
        elif seconds <= 0:  # In a very short run, noise can exceed the training time.
            seconds = math.nan
    else:
        # A GPU runs an epoch ahead of the log, and a pack's last point waits for its final scores.
        first, last = 2, workload.epoch_count - 2
        pack_spans = {(times[first], times[last]) for times in read_epoch_timestamps(output)}
        seconds, epoch_count = sum(end - start for start, end in pack_spans), last - first
    step_seconds = seconds / (workload.job_count * epoch_count * workload.steps_per_epoch)
    loss = statistics.median(job["train"]["loss"] for job in metrics)
    return Timing(total_seconds, step_seconds, loss, backends)


def measure_peer(
    name: str, workload: Workload, directory: Path, max_seed_count: int | None = None
) -> Timing:
    peer = PEERS[name]
    arguments = [directory, *peer.options]
    if peer.script == "torch_loop.py":
        sweep = {
            "shape": range(len(workload.shapes)),
            "lr": workload.learning_rates,
            "seed": range(workload.seed_count)[:max_seed_count],
        }
        limit = None if peer.trains_all_jobs else 1
        arguments = [f"+{key}={format_choices(values[:limit])}" for key, values in sweep.items()]
        launcher = "joblib" if name == "joblib" else "basic"
        arguments += [f"+directory={directory}", f"hydra/launcher={launcher}", "--multirun"]
    measurement = run_python([PEER_DIRECTORY / peer.script, *arguments], directory)
    results = [
        json.loads(line.removeprefix(RESULT_PREFIX))
        for line in measurement.stdout.splitlines()
        if line.startswith(RESULT_PREFIX)
    ]
    losses = [loss for result in results for loss in result["losses"]]
    process_count = len(get_available_cores()) if name == "joblib" else 1
    seconds = sum(result["seconds"] for result in results) / process_count
    step_seconds = seconds / (len(losses) * (workload.step_count - workload.steps_per_epoch))
    total_seconds = measurement.seconds if len(losses) == workload.job_count else None
    return Timing(total_seconds, step_seconds, statistics.median(losses))


def measure_peak_flops(device: str, dtype: str) -> float:
    """Return the FLOP/s of a large matmul on the whole device: the faster of PyTorch and NumPy."""
    size = 2048 if device == "cpu" else 8192
    tensor = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
    durations = []
    for matrix in [tensor, tensor.numpy()] if device == "cpu" and dtype != "bfloat16" else [tensor]:
        time.sleep(0.3)  # Lets the other library's threads stop spinning.
        for _ in range(8):
            start_time = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def run_case(
    name: str,
    workload: Workload,
    peers: list[str],
    repeat_count: int = 1,
    sources: Sequence[Path] = (CURRENT_SOURCE,),
    hydra_seed_count: int | None = None,
) -> dict[str, Timing]:
    """Time adaptnet, any baseline (`sources[1]`) and the installed `peers`, and print a table."""
    peak_flops = measure_peak_flops(workload.device, workload.dtype)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        workload.save(directory)
        save_dataset(workload, directory)
        if workload.device == "cpu":  # A cold cache would add compilation to the step time.
            for source in sources:
                run_adaptnet(replace(workload, epoch_count=1), directory, source)
        functions = {
            label: partial(measure_adaptnet, workload, directory, source)
            for label, source in zip(("adaptnet", "baseline"), sources, strict=False)
        }
        for peer in peers:
            if not importlib.util.find_spec(PEERS[peer].required_package):
                print(f"Skipping {peer}: {PEERS[peer].required_package} is not installed.")
            elif workload.module and not PEERS[peer].supports_custom_modules:
                print(f"Skipping {peer}: it does not support custom modules.")
            else:
                max_seed_count = hydra_seed_count if peer == "hydra" else None
                functions[peer] = partial(measure_peer, peer, workload, directory, max_seed_count)
        all_runs = repeat_alternately(list(functions.values()), repeat_count)
    timings = {
        label: min(runs, key=lambda timing: timing.total_seconds or timing.step_seconds)
        for label, runs in zip(functions, all_runs, strict=True)
    }
    print_case(name, workload, timings, peak_flops)
    return timings


def run_benchmark(options: argparse.Namespace) -> None:
    sources, results = prepare_sources(options), {}
    for name in options.cases or (CPU_CASES if options.device == "cpu" else GPU_CASES):
        workload, default_peers = get_case(name)
        peers = default_peers if options.peers is None else options.peers
        epoch_count = options.epochs or workload.epoch_count
        seed_count = min(options.seeds or workload.seed_count, workload.seed_count)
        workload = replace(
            workload, device=options.device, epoch_count=epoch_count, seed_count=seed_count
        )
        results[name] = run_case(
            name, workload, peers, options.repeats, sources, options.hydra_seeds
        )
    if module_results := {name: results[name] for name in MODULE_SWEEPS if name in results}:
        print_summary(module_results)
    if options.chart:
        save_chart(next(iter(results.values())), options.chart)
