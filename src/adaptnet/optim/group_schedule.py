"""A job's parameter groups, with the rate and the momentum of each at every step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from adaptnet.config import OptimizerConfig
from adaptnet.config.scheduler import KEY, get_default_interval
from adaptnet.errors import UserError
from adaptnet.optim import lr_schedulers
from adaptnet.optim.closed_forms import Series
from adaptnet.optim.lr_schedulers import GetCached, GroupOptions, PlateauScheduler
from adaptnet.optim.optimizers import UpdateRule
from adaptnet.optim.parameter_groups import ParameterGroup, resolve_groups
from adaptnet.optim.schedules import Schedule, ScheduleSpec
from adaptnet.optim.torch_optimizers import (
    get_torch_options,
    resolve_torch_optimizer,
    resolve_update_rule,
)

# Constructs a custom optimizer on these groups, and returns the options in its `param_groups`.
ProbeOptions = Callable[[Sequence[ParameterGroup]], GroupOptions]


class GroupSchedule:
    """Resolves and validates `optimizer.groups` and `optimizer.scheduler`. It never changes.

    Its values have a row for each group's rate and, if `cycles_momentum`, for each one's momentum.
    """

    def __init__(
        self,
        spec: ScheduleSpec,
        parameter_names: Sequence[str],
        probe_options: ProbeOptions,
        get_cached: GetCached,
    ) -> None:
        config = spec.config.optimizer
        self.groups, self.scheduler = resolve_groups(config, parameter_names), config.scheduler
        self._schedule, self._last_step = Schedule.from_spec(spec), spec.total_steps - 1
        configs = [group.config for group in self.groups]
        # Why the native backend cannot compile the optimizer. `rules` is then empty.
        self.unsupported_reason = _get_unsupported_reason(configs)
        self._options: GroupOptions = (
            probe_options(self.groups)
            if self.unsupported_reason
            else list(map(_get_group_options, configs))
        )
        self._series: Series | None = None
        self._steps_per_interval, self.is_plateau, self.cycles_momentum = 1, False, False
        if self.scheduler:
            self._resolve_scheduler(self.scheduler, spec, get_cached)
        self.rules = [] if self.unsupported_reason else self._resolve_rules(configs)

    def _resolve_scheduler(
        self, config: dict[str, Any], spec: ScheduleSpec, get_cached: GetCached
    ) -> None:
        if not all(isinstance(group.get("lr"), int | float) for group in self._options):
            raise UserError(f"The optimizer has no lr, so {KEY} cannot apply. Remove it.")
        default_interval = "step" if spec.config.data.is_sampled else get_default_interval(config)
        interval = config.get("interval", default_interval)
        self._steps_per_interval = spec.steps_per_epoch if interval == "epoch" else 1
        count, options = self._last_step // self._steps_per_interval + 1, self._options
        scheduler = lr_schedulers.create_scheduler(config, options, count)
        self.is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        if self.is_plateau and config.get("interval") == "step":
            raise UserError(
                f"ReduceLROnPlateau steps at each evaluation, so {KEY}.interval must be epoch."
            )
        if self.is_plateau:
            PlateauScheduler(config, options, scheduler.mode).validate_arguments()
            return
        self._series = series = get_cached(
            ("scheduler", repr((config, options)), count),
            lambda: lr_schedulers.create_series(config, scheduler, options, count, get_cached),
        )
        self.cycles_momentum = len(series(np.zeros(1, np.int64))) > len(options)

    def _resolve_rules(self, configs: Sequence[OptimizerConfig]) -> list[UpdateRule]:
        has_momentum = self.cycles_momentum or any(x.arguments.get("momentum") for x in configs)
        return [resolve_update_rule(config, has_momentum) for config in configs]

    @property
    def sets_only_rate(self) -> bool:
        """Whether the job has a built-in optimizer, and needs only one rate for each step."""
        last = self.groups[-1]
        return not (self.cycles_momentum or last.patterns or last.config._target_)

    @property
    def pack_key(self) -> Hashable:
        names = tuple(group.names for group in self.groups)
        updates = tuple(rule.update for rule in self.rules)
        return names, updates, self.sets_only_rate, self.cycles_momentum, self.is_plateau

    def create_plateau(self, mode: str) -> PlateauScheduler:
        assert self.scheduler
        return PlateauScheduler(self.scheduler, self._options, mode)

    def compute_values(self, steps: np.ndarray, plateau: PlateauScheduler | None) -> np.ndarray:
        """Return the (rows, n) values at zero-based `steps`, before any schedule or warm-up."""
        if self._series is None:
            rates = plateau.rates if plateau else [group["lr"] for group in self._options]
            return np.repeat(np.array(rates, np.float64)[:, None], len(steps), axis=1)
        indices = np.minimum(steps, self._last_step)  # A pack may step past this job's end.
        if self._steps_per_interval == 1:
            return self._series(indices)
        indices //= self._steps_per_interval
        return self._series(np.arange(indices[0], indices[-1] + 1))[:, indices - indices[0]]

    def compute_inputs(self, steps: np.ndarray, plateau: PlateauScheduler | None) -> np.ndarray:
        """Return the final rates, and each momentum as the hyperparameter of its update rule."""
        values, group_count = self.compute_values(steps, plateau), len(self._options)
        if not self._schedule.is_constant:
            values[:group_count] *= self._schedule.compute_factor(steps)
        if self.cycles_momentum and "betas" in self._options[0]:
            values[group_count:] = 1 - values[group_count:]
        return values


def _get_unsupported_reason(configs: Sequence[OptimizerConfig]) -> str | None:
    if not configs[0]._target_:
        return None
    states = set()
    for config in configs:
        if isinstance(rule := resolve_torch_optimizer(config, has_momentum=True), str):
            return rule
        # SGD ignores `dampening` without momentum, but the update with a buffer would apply it.
        skips_dampening = config.arguments.get("dampening") and not config.arguments.get("momentum")
        states.add((rule.moment_names, rule.initial_moments, bool(skips_dampening)))
    return "its optimizer's groups have different kinds of state" if len(states) > 1 else None


def _get_group_options(config: OptimizerConfig) -> dict[str, Any]:
    """Return what `param_groups` would hold in the equivalent optimizer from `torch.optim`."""
    if config._target_:
        return get_torch_options(config)
    options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name == "sgd":
        options["momentum"] = config.momentum
    elif config.name in ("adam", "adamw"):  # Muon has both, so neither can be cycled.
        options |= {"betas": (config.beta1, config.beta2), "eps": config.eps}
    return options
