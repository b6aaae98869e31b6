"""The values of PyTorch's schedulers as NumPy functions of the step.

Stepping a scheduler in Python takes as long as a small network's training step. Each function here
reads a real scheduler that has not yet stepped, so PyTorch has validated its arguments.
"""

import functools
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

# Maps (n,) ascending step counts to (rows, n) values: each group's rate, and then any momenta.
Series = Callable[[np.ndarray], np.ndarray]
# Maps (position in the scheduler, function, count, is cumulative) to the factor at each step.
Tabulate = Callable[[tuple[int, ...], Callable[[int], float], int, bool], np.ndarray]

_COUNT_ATTRIBUTES = ("total_iters", "T_max", "T_0", "step_size")


def _to_column(values: Any) -> np.ndarray:
    return np.array(values, np.float64)[:, None]


def _anneal_cosine(start: Any, end: Any, progress: np.ndarray) -> np.ndarray:
    return end + (start - end) / 2 * (1 + np.cos(np.pi * progress))


def _get_progress(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    return np.minimum(steps, scheduler.total_iters) / scheduler.total_iters


def _count_milestones(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    milestones = sorted(x for x in scheduler.milestones.elements() if x >= 0 and x % 1 == 0)
    return np.searchsorted(milestones, steps, side="right")


# The multiplier of each group's initial rate, given the scheduler and the steps.
_FACTORS: dict[type, Callable[[Any, np.ndarray], np.ndarray]] = {
    lr_scheduler.StepLR: lambda s, t: float(s.gamma) ** (t // s.step_size),
    lr_scheduler.MultiStepLR: lambda s, t: float(s.gamma) ** _count_milestones(s, t),
    lr_scheduler.ExponentialLR: lambda s, t: float(s.gamma) ** t,
    lr_scheduler.ConstantLR: lambda s, t: np.where(t < s.total_iters, s.factor, 1.0),
    lr_scheduler.PolynomialLR: lambda s, t: (1 - _get_progress(s, t)) ** s.power,
    lr_scheduler.LinearLR: lambda s, t: (
        s.start_factor + (s.end_factor - s.start_factor) * _get_progress(s, t)
    ),
}


def _compute_scaled(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    return _to_column(scheduler.base_lrs) * _FACTORS[type(scheduler)](scheduler, steps)


def _compute_cosine(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    progress = steps / scheduler.T_max
    return _anneal_cosine(_to_column(scheduler.base_lrs), scheduler.eta_min, progress)


def _compute_warm_restarts(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    progress = steps % scheduler.T_0 / scheduler.T_0
    if scheduler.T_mult > 1:
        restarts, last_step = [0, scheduler.T_0], steps.max(initial=0)
        while restarts[-1] <= last_step:
            restarts.append(restarts[-1] + (restarts[-1] - restarts[-2]) * scheduler.T_mult)
        cycles = np.searchsorted(starts := np.array(restarts, np.float64), steps, side="right") - 1
        progress = (steps - starts[cycles]) / np.diff(starts)[cycles]
    return _anneal_cosine(_to_column(scheduler.base_lrs), scheduler.eta_min, progress)


def _compute_cyclic(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    position, ratio = 1 + steps / scheduler.total_size, scheduler.step_ratio
    phase = position - (cycle := np.floor(position))
    with np.errstate(all="ignore"):  # One side of a cycle may have no steps.
        height = np.where(phase <= ratio, phase / ratio, (phase - 1) / (ratio - 1))
        height *= scheduler.scale_fn(cycle if scheduler.scale_mode == "cycle" else 1.0 * steps)
    starts, ends = list(scheduler.base_lrs), list(scheduler.max_lrs)
    if scheduler.cycle_momentum:
        starts, ends = starts + scheduler.max_momentums, ends + scheduler.base_momentums
    return _to_column(starts) + (_to_column(ends) - _to_column(starts)) * height


def _compute_one_cycle(scheduler: Any, steps: np.ndarray) -> np.ndarray:
    phases, groups = scheduler._schedule_phases, scheduler.optimizer.param_groups
    names = ("lr", "momentum") if scheduler.cycle_momentum else ("lr",)
    end_steps = [phase["end_step"] for phase in phases]
    splits = np.searchsorted(steps, np.maximum.accumulate(end_steps[:-1]), side="right")
    parts = []
    for phase, start_step, part in zip(
        phases, [0, *end_steps], np.split(steps, splits), strict=False
    ):
        progress = (part - start_step) / (phase["end_step"] - start_step)
        start, end = (
            _to_column([group[phase[f"{side}_{name}"]] for name in names for group in groups])
            for side in ("start", "end")
        )
        if scheduler._anneal_func_type == "cos":
            parts.append(_anneal_cosine(start, end, progress))
        else:
            parts.append(start + (end - start) * progress)
    return np.concatenate(parts, axis=1)


_SERIES: dict[type, Callable[[Any, np.ndarray], np.ndarray]] = {
    **dict.fromkeys(_FACTORS, _compute_scaled),
    lr_scheduler.CosineAnnealingLR: _compute_cosine,
    lr_scheduler.CosineAnnealingWarmRestarts: _compute_warm_restarts,
}


def find_closed_form(scheduler: Any, step_count: int, tabulate: Tabulate) -> Series | None:
    """Return the series of the first `step_count` steps, or None if `scheduler` must be stepped."""
    if type(scheduler) is lr_scheduler.OneCycleLR and step_count <= scheduler.total_steps:
        return functools.partial(_compute_one_cycle, scheduler)
    if type(scheduler) is lr_scheduler.CyclicLR and scheduler._scale_fn_custom is None:
        return functools.partial(_compute_cyclic, scheduler)
    if type(scheduler) is lr_scheduler.SequentialLR:
        return _find_sequential_form(scheduler, step_count, tabulate)
    if type(scheduler) is lr_scheduler.ChainedScheduler:
        return _find_chained_form(scheduler)
    return _find_rate_form(scheduler, step_count, tabulate, position=0)


def _has_regular_arguments(scheduler: Any) -> bool:
    """Return whether PyTorch's recurrence agrees with the closed form, and cannot raise."""
    counts = [getattr(scheduler, name, 1) for name in _COUNT_ATTRIBUTES]
    is_invertible = getattr(scheduler, "factor", None) != 0  # ConstantLR divides by its factor.
    return is_invertible and all(count >= 1 and count % 1 == 0 for count in counts)


def _find_chained_form(scheduler: Any) -> Series | None:
    nested = scheduler._schedulers
    if not all(type(x) in _FACTORS and _has_regular_arguments(x) for x in nested):
        return None
    rates = _to_column(nested[0].base_lrs)
    return lambda steps: rates * math.prod(_FACTORS[type(x)](x, steps) for x in nested)


def _find_rate_form(
    scheduler: Any, step_count: int, tabulate: Tabulate, position: int
) -> Series | None:
    """Handle the schedulers that depend only on each group's initial rate, and set only rates."""
    if type(scheduler) in (lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR):
        functions, rates = scheduler.lr_lambdas, _to_column(scheduler.base_lrs)
        is_cumulative = type(scheduler) is lr_scheduler.MultiplicativeLR
        if is_cumulative and position:  # At a milestone, it continues from the current rate.
            return None
        keys = [(position, functions.index(function)) for function in functions]
        tables = [tabulate(key, functions[key[1]], step_count, is_cumulative) for key in keys]
        return lambda steps: rates * np.stack([table[steps] for table in tables])
    if type(scheduler) in _SERIES and _has_regular_arguments(scheduler):
        return functools.partial(_SERIES[type(scheduler)], scheduler)
    return None


def _find_sequential_form(scheduler: Any, step_count: int, tabulate: Tabulate) -> Series | None:
    """Each nested scheduler starts from the initial rates at its milestone."""
    starts = [0, *scheduler._milestones]
    if not all(type(stop) is int and start < stop for start, stop in pairwise(starts)):
        return None
    parts, stops = [], [*starts[1:], step_count]
    for index, nested in enumerate(scheduler._schedulers):
        count = max(0, min(stops[index], step_count) - starts[index])
        if (series := _find_rate_form(nested, count, tabulate, index)) is None:
            return None
        parts.append(series)

    def compute_series(steps: np.ndarray) -> np.ndarray:
        values = np.empty((len(scheduler.optimizer.param_groups), len(steps)))
        for series, start, stop in zip(parts, starts, stops, strict=True):
            if (mask := (start <= steps) & (steps < stop)).any():
                values[:, mask] = series(steps[mask] - start)
        return values

    return compute_series
