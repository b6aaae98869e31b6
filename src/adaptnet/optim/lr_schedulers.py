"""Constructs `optimizer.scheduler` on a stub optimizer, and records the values that it assigns.

A backend then reads the values of many steps at once, and a resumed job needs no scheduler state.
"""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from adaptnet import custom_code
from adaptnet.config.scheduler import (
    FUNCTION_ARGUMENTS,
    KEY,
    NESTED_ARGUMENT,
    list_nested_schedulers,
)
from adaptnet.errors import UserError, format_error, format_suggestion
from adaptnet.models.factory import validate_call_arguments
from adaptnet.optim.closed_forms import Series, find_closed_form

GroupOptions = Sequence[Mapping[str, Any]]  # as `param_groups`, without the parameters
GetCached = Callable[[Hashable, Callable[[], Any]], Any]

_MAX_TABLE_LENGTH = 50_000_000
_BLOCK_LENGTH = 1024  # the steps whose groups are copied before they are read
_RESERVED_NAMES = ("_target_", "interval", "_partial_", "_convert_")
_VALIDATED_STEP_COUNT = 257  # of a closed form, evenly spaced
_RATE_TOLERANCE = 1e-12  # A decay to 0 may end slightly below it, by rounding.
_get_rate = operator.itemgetter("lr")


class _StubOptimizer(torch.optim.Optimizer):
    """Has only the groups' options. The base constructor is skipped, since it imports dynamo."""

    def __init__(self, groups: GroupOptions) -> None:
        self.param_groups, self.defaults = [dict(group) for group in groups], dict(groups[0])
        self._opt_called = True  # A scheduler otherwise warns that it steps before the optimizer.

    def step(self, closure: Any = None) -> Any:
        pass


def create_scheduler(
    config: Mapping[str, Any], groups: GroupOptions, step_count: int, mode: str = "min"
) -> Any:
    """Construct the scheduler. `step_count` and `mode` are the defaults of two of PyTorch's."""
    optimizer = _StubOptimizer(groups)
    defaults: dict[Any, dict[str, Any]] = {lr_scheduler.ReduceLROnPlateau: {"mode": mode}}
    if not config.keys() & {"epochs", "steps_per_epoch"}:
        defaults[lr_scheduler.OneCycleLR] = {"total_steps": step_count}
    return _instantiate_scheduler(config, optimizer, KEY, defaults)


def _instantiate_scheduler(
    config: Mapping[str, Any], optimizer: Any, key: str, defaults: Mapping[Any, dict[str, Any]]
) -> Any:
    target = custom_code.locate(config["_target_"], f"{key}._target_")
    name = f"{key}._target_={config['_target_']}"
    arguments = next((dict(x) for cls, x in defaults.items() if _is_subclass(target, cls)), {})
    for argument, value in config.items():
        path = f"{key}.{argument}"
        if argument == NESTED_ARGUMENT and (nested := list_nested_schedulers(config)):
            arguments[argument] = [
                _instantiate_scheduler(x, optimizer, f"{path}.{index}", {})
                for index, x in enumerate(nested)
            ]
        elif argument in FUNCTION_ARGUMENTS:
            arguments[argument] = _locate_functions(value, path)
        elif argument not in _RESERVED_NAMES:
            arguments[argument] = custom_code.instantiate_arguments(value, path)

    parameters = inspect.signature(target).parameters if callable(target) else {}
    positional = [] if "optimizer" in parameters else [optimizer]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for argument in (x for x in arguments if parameters and x not in parameters):
            suggestion = format_suggestion(argument, [x for x in parameters if x != "optimizer"])
            raise UserError(f"{name} has no argument {argument}. {suggestion}")
    arguments |= {} if positional else {"optimizer": optimizer}
    validate_call_arguments(target, name, *positional, **arguments)
    has_momentum = optimizer.defaults.keys() & {"momentum", "betas"}
    cycles = parameters.get("cycle_momentum")
    if cycles and arguments.get("cycle_momentum", cycles.default) is True and not has_momentum:
        raise UserError(
            f"{name} cycles the momentum, and this optimizer has no single momentum or betas. "
            f"Set {key}.cycle_momentum=false."
        )
    with _wrap_errors(name):
        scheduler = target(*positional, **arguments)
    if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "step"):
        raise UserError(f"{name} must return an LRScheduler, got {type(scheduler).__name__}.")
    return scheduler


def _is_subclass(target: Any, base: type) -> bool:
    return isinstance(target, type) and issubclass(target, base)


def _locate_functions(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_locate_functions(item, key) for item in value]
    is_path = isinstance(value, str)
    return (
        custom_code.locate(value, key) if is_path else custom_code.instantiate_arguments(value, key)
    )


@contextmanager
def _wrap_errors(name: str) -> Iterator[None]:
    """Report an exception in one line, unless its traceback includes custom code."""
    try:
        with custom_code.wrap_custom_code_errors(name):
            yield
    except custom_code.CustomCodeError as error:
        if '  File "' in str(error) or not isinstance(error.__cause__, Exception):
            raise
        raise UserError(f"{name} has invalid arguments: {format_error(error.__cause__)}") from None


def get_momentum(group: Mapping[str, Any]) -> float:
    return group["betas"][0] if "betas" in group else group.get("momentum", 0.0)


def set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


def create_series(
    config: Mapping[str, Any],
    scheduler: Any,
    groups: GroupOptions,
    step_count: int,
    get_cached: GetCached,
) -> Series:
    """Return the values after 0 to `step_count` - 1 steps. Raise if any of those steps would."""
    name = f"{KEY}._target_={config['_target_']}"
    if type(scheduler) is lr_scheduler.OneCycleLR and scheduler.total_steps < step_count:
        raise UserError(
            f"{name} ends after {scheduler.total_steps:,} steps, and the run steps it "
            f"{step_count:,} times. Raise {KEY}.total_steps, or remove it to span the run."
        )

    def tabulate(
        position: tuple[int, ...], function: Any, count: int, is_cumulative: bool
    ) -> np.ndarray:
        key = "lr_lambda", repr(config), position, count
        return get_cached(key, lambda: _tabulate_function(function, count, is_cumulative))

    with _wrap_errors(name), np.errstate(all="ignore"):
        if series := find_closed_form(scheduler, step_count, tabulate):
            steps = np.linspace(0, step_count - 1, _VALIDATED_STEP_COUNT).astype(np.int64)
            _validate_values(series(steps), steps, groups)
            return series
        table = _tabulate_steps(scheduler, groups, step_count)
    _validate_values(table, np.arange(step_count), groups)
    return lambda steps: table[:, steps]


def _validate_table_length(step_count: int) -> None:
    if step_count > _MAX_TABLE_LENGTH:
        raise UserError(
            f"{KEY} runs in Python, which supports at most {_MAX_TABLE_LENGTH:,} steps, got "
            f"{step_count:,}. Set {KEY}.interval=epoch."
        )


def _tabulate_function(
    function: Callable[[int], float], step_count: int, is_cumulative: bool
) -> np.ndarray:
    _validate_table_length(step_count)
    if is_cumulative:  # MultiplicativeLR first calls its function with 1.
        factors = np.cumprod(np.fromiter(chain([1], map(function, range(1, step_count))), float))
    else:
        factors = np.fromiter(map(function, range(step_count)), float, step_count)
    _validate_values(factors[None], np.arange(step_count), [{}])
    return factors


def _tabulate_steps(scheduler: Any, initial_groups: GroupOptions, step_count: int) -> np.ndarray:
    """Step `scheduler`. The result has rows for the momentum only if the scheduler changes it."""
    _validate_table_length(step_count)
    groups, blocks = scheduler.optimizer.param_groups, []
    for start in range(0, step_count, _BLOCK_LENGTH):
        snapshots: list[dict[str, Any]] = []
        for index in range(start, min(start + _BLOCK_LENGTH, step_count)):
            if index:
                scheduler.step()
            snapshots += map(dict.copy, groups)
        series = [
            _read_snapshots(snapshots[i :: len(groups)], x) for i, x in enumerate(initial_groups)
        ]
        blocks.append(np.stack(series, axis=1).reshape(2 * len(groups), -1))
    table = np.concatenate(blocks, axis=1)
    initial_momenta = np.array([[get_momentum(group)] for group in initial_groups])
    is_constant = (table[len(groups) :] == initial_momenta).all()
    return table[: len(groups)].copy() if is_constant else table


def _read_snapshots(snapshots: GroupOptions, initial: Mapping[str, Any]) -> np.ndarray:
    """Return the rates and the momenta in copies of one group. Raise if anything else varies."""
    columns = {name: list(map(operator.itemgetter(name), snapshots)) for name in initial}
    rates, momenta, expected = columns.pop("lr"), [0.0] * len(snapshots), dict(initial)
    if "betas" in initial:
        momenta, *others = map(list, zip(*columns.pop("betas"), strict=True))
        for index, column in enumerate(others, start=1):
            columns[f"betas[{index}]"], expected[f"betas[{index}]"] = (
                column,
                initial["betas"][index],
            )
    elif "momentum" in initial:
        momenta = columns.pop("momentum")
    for name, column in columns.items():
        if column.count(expected[name]) < len(column):
            raise UserError(f"{KEY} may change only lr, momentum and betas[0], but changes {name}.")
    return np.array([rates, momenta], np.float64)


def _validate_values(values: np.ndarray, steps: np.ndarray, groups: GroupOptions) -> None:
    rates, momenta = values[: len(groups)], values[len(groups) :]
    # At a momentum of 0, SGD and RMSprop skip the update of their buffers.
    is_above_minimum = momenta >= 0 if "betas" in groups[0] else momenta > 0
    for name, rows, is_valid, requirement in (
        ("a learning rate", rates, np.isfinite(rates) & (rates > -_RATE_TOLERANCE), "at least 0"),
        ("a momentum", momenta, is_above_minimum & (momenta < 1), "above 0 and below 1"),
    ):
        if not is_valid.all():
            column, row = np.argwhere(~is_valid.T)[0]
            raise UserError(
                f"{KEY} gives {name} of {rows[row, column]:g} after {steps[column]:,} steps. "
                f"It must be finite and {requirement}."
            )


class PlateauScheduler:
    """A job's `ReduceLROnPlateau`, which steps once for each evaluation."""

    def __init__(self, config: Mapping[str, Any], groups: GroupOptions, mode: str) -> None:
        self._name, self.evaluation_count = f"{KEY}._target_={config['_target_']}", 0
        self._scheduler = create_scheduler(config, groups, step_count=1, mode=mode)
        self.reduction_count = 0
        if self._scheduler.mode != mode:
            raise UserError(
                f"{KEY}.mode={self._scheduler.mode} conflicts with the monitored metric, whose "
                f"mode is {mode}. Remove it, or set trainer.monitor."
            )

    def step(self, scores: Iterable[float]) -> None:
        with _wrap_errors(self._name):
            for score in scores:
                previous_rates = self.rates
                self._scheduler.step(score)
                self.reduction_count += self.rates != previous_rates
                self.evaluation_count += 1

    @property
    def rates(self) -> list[float]:
        return list(map(_get_rate, self._scheduler.optimizer.param_groups))

    def count_evaluations_until_change(self) -> int:
        """Count the evaluations up to the first after which the rates may change."""
        scheduler = self._scheduler
        if type(scheduler) is not lr_scheduler.ReduceLROnPlateau:
            return 1
        remaining_count = int(min(scheduler.patience, 2**31)) - scheduler.num_bad_epochs
        return 1 + max(0, remaining_count)

    def validate_arguments(self) -> None:
        """Run the code that PyTorch reaches only after some epochs. This consumes the scheduler."""
        self.step([1.0, 1.0])
        with _wrap_errors(self._name):
            self._scheduler._reduce_lr(0)
            factor, cooldown = self._scheduler.factor, self._scheduler.cooldown
            if not (factor >= 0 and cooldown >= 0):
                raise ValueError(
                    f"factor and cooldown must be at least 0, got {factor}, {cooldown}"
                )
