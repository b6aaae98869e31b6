"""The tables and the chart of the `training` workload."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.markdown import format_comparison, print_header, print_row
from benchmarks.peers.workload import Workload

MAX_LOSS_RATIO = 1.5  # A final loss above this multiple of the median is marked as not comparable.


@dataclass
class Timing:
    total_seconds: float | None  # None if only some of the sweep's jobs were run
    step_seconds: float  # for one step of one job, in the steady state; NaN if not measurable
    loss: float
    backend: str = ""


def format_network(workload: Workload) -> str:
    n_in, n_out = workload.input_count, workload.output_count
    if module := workload.module:
        arguments = ", ".join(f"{key}={value}" for key, value in module.arguments.items())
        return f"{module.constructor}({n_in}, {n_out}, {arguments})"
    networks = ", ".join("-".join(map(str, [n_in, *shape, n_out])) for shape in workload.shapes)
    return f"{networks} {workload.activation}, dropout {workload.dropout}"


def print_case(
    name: str, workload: Workload, timings: dict[str, Timing], peak_flops: float
) -> None:
    print(
        f"\n{name}: {workload.job_count} × {format_network(workload)}, {workload.optimizer}, "
        f"batch {workload.batch_size}, {workload.step_count:,} steps; "
        f"peak {peak_flops / 1e9:,.0f} GFLOP/s"
    )
    print_header("", "backend", "whole command, s", "ratio", "step, µs", "ratio", "of peak", "loss")
    reference = timings["adaptnet"]
    max_loss = MAX_LOSS_RATIO * statistics.median(timing.loss for timing in timings.values())
    for label, timing in timings.items():
        total, step = timing.total_seconds, timing.step_seconds
        cells = [f"{total:.2f}", f"{total / reference.total_seconds:.2f}"] if total else ["", ""]
        cells += [f"{step * 1e6:.4g}", f"{step / reference.step_seconds:.2f}"]
        utilization = f"{workload.step_flops / step / peak_flops:.0%}"
        if timing is reference:
            total_flops = workload.step_flops + workload.validation_flops
            utilization += f" ({total_flops / step / peak_flops:.0%} including validation)"
        warning = " NOT COMPARABLE" if timing.loss > max_loss else ""
        print_row(label, timing.backend, *cells, utilization, f"{timing.loss:.3g}{warning}")
    if baseline := timings.get("baseline"):
        total = format_comparison([reference.total_seconds, baseline.total_seconds])
        steps = [reference.step_seconds * 1e6, baseline.step_seconds * 1e6]
        print(f"\n{name}: whole command {total}; step {format_comparison(steps, '{:.4g} µs')}")


def compute_ratio(timings: dict[str, Timing], label: str, field: str) -> float | None:
    """Return the time `field` of `label` divided by adaptnet's, or None if it was not measured."""
    seconds = getattr(timings[label], field) if label in timings else None
    return seconds and seconds / getattr(timings["adaptnet"], field)


def print_summary(timings_by_case: dict[str, dict[str, Timing]]) -> None:
    """Print each case's ratios, and the geometric mean of each column that has every case."""
    labels = dict.fromkeys(label for timings in timings_by_case.values() for label in timings)
    columns = {
        f"{label} / adaptnet, {title}": [
            compute_ratio(timings, label, field) for timings in timings_by_case.values()
        ]
        for label in labels
        if label != "adaptnet"
        for title, field in [("whole command", "total_seconds"), ("step", "step_seconds")]
    }
    print_header("case", "backend", "step, µs", *columns)
    for (name, timings), *ratios in zip(timings_by_case.items(), *columns.values(), strict=True):
        reference = timings["adaptnet"]
        cells = [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
        print_row(name, reference.backend, f"{reference.step_seconds * 1e6:.4g}", *cells)
    means = [
        f"{statistics.geometric_mean(ratios):.2f}" if all(ratios) else ""
        for ratios in columns.values()
    ]
    print_row("geometric mean", "", "", *means)


def save_chart(timings: dict[str, Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {
        "hydra": "PyTorch loop, Hydra multirun",
        "joblib": "PyTorch loop, joblib launcher",
        "stacked": "stacked models under autograd",
        "jax": "JAX, writing nothing",
        "adaptnet": "adaptnet",
    }
    seconds = {labels[name]: timings[name].total_seconds for name in labels if name in timings}
    axes = Figure(figsize=(7, 2.4), layout="constrained").subplots()
    colors = ["#0072B2" if label == "adaptnet" else "#AAAAAA" for label in seconds]
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colors), fmt=" %.1f s")
    axes.set(xlabel="seconds for the whole command", xmargin=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=130)
