"""The `optimizer` and `trainer` sections."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from adaptnet.config import conditions
from adaptnet.config.scheduler import (
    list_custom_code_paths,
    normalize_scheduler,
    validate_scheduler,
)
from adaptnet.config.schema import member_option, option
from adaptnet.custom_code import find_nested_targets, is_import_path
from adaptnet.errors import UserError


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "adamw"
    lr: float = member_option(
        0.01, conditions.ITERATIVE, at_least=0, sweepable_if=conditions.BASE_RATE
    )
    weight_decay: float = member_option(0.0, at_least=0)
    momentum: float = member_option(0.0, conditions.SGD, at_least=0, below=1)
    nesterov: bool = member_option(False, conditions.MOMENTUM, neutral=False)
    beta1: float = option(0.9, conditions.ADAM, at_least=0, below=1)
    beta2: float = option(0.999, conditions.ADAM, at_least=0, below=1)
    eps: float = option(1e-8, conditions.ADAM, at_least=1e-30)
    clip_norm: float | None = member_option(None, conditions.ITERATIVE, above=0)
    # The decay of a moving average of the weights, which is then evaluated and saved instead.
    ema: float | None = member_option(None, conditions.ITERATIVE, at_least=0, below=1)
    schedule: Literal["constant", "step", "cosine"] = member_option(
        "constant", conditions.ITERATIVE, neutral="constant"
    )
    # The fraction of all steps over which the learning rate ramps up.
    warmup: float = member_option(0.0, conditions.ITERATIVE, at_least=0, below=1, neutral=0)
    # The step schedule multiplies the learning rate by step_factor every step_epochs epochs.
    step_epochs: int = member_option(30, conditions.STEP_SCHEDULE, at_least=1, at_most=10**7)
    step_factor: float = member_option(0.1, conditions.STEP_SCHEDULE, above=0, at_most=1)
    # A `_target_` in torch.optim.lr_scheduler, its arguments, and `interval`: step or epoch.
    scheduler: dict[str, Any] | None = member_option(  # noqa: RUF009
        None, conditions.ITERATIVE, normalize=normalize_scheduler, is_hashed=False
    )
    # Each has a `match` pattern over parameter names, and the options that differ for those.
    groups: tuple[dict[str, Any], ...] = member_option((), is_hashed=False)

    # A custom optimizer, which is called as _target_(parameters, **arguments).
    _target_: str | None = None
    arguments: dict[str, Any] = member_option(dict)  # noqa: RUF009

    def __post_init__(self) -> None:
        if (self.name == "own") != bool(self._target_) or (self.arguments and not self._target_):
            raise UserError("A custom optimizer and its arguments require optimizer._target_.")
        if self.scheduler is not None:
            validate_scheduler(self.scheduler)
        if self.scheduler and self.schedule != "constant":
            raise UserError(
                f"optimizer.scheduler conflicts with optimizer.schedule={self.schedule}, since "
                "both set the learning rate. Set optimizer.schedule=constant."
            )
        if self.groups and self.name == "lstsq":
            raise UserError(
                "optimizer=lstsq does not support optimizer.groups. Use optimizer=adam."
            )

    @property
    def custom_code_paths(self) -> tuple[str, ...]:
        arguments = [self.arguments, *self.groups]
        paths = [self._target_, *find_nested_targets(arguments)] if self._target_ else []
        if self.scheduler:
            paths += list_custom_code_paths(self.scheduler)
        return tuple(paths)


@dataclass(frozen=True)
class TrainerConfig:
    # lstsq computes what any budget converges to, so it accepts one value of an option that has
    # `sweepable_if=ITERATIVE`. A sweep over several values would rank identical jobs.
    epochs: int | Literal["auto"] = member_option(
        "auto",
        conditions.NO_STEP_BUDGET,
        at_least=1,
        at_most=10**7,
        neutral="auto",
        sweepable_if=conditions.ITERATIVE,
    )
    # A budget in steps, which replaces `epochs`.
    steps: int | None = member_option(
        None, at_least=1, below=2**32, sweepable_if=conditions.ITERATIVE
    )
    # The evaluation interval, in epochs.
    eval_every: int = option(1, at_least=1, at_most=10**9, sweepable_if=conditions.ITERATIVE)
    # `log` widens the interval as training goes on, to 20 evaluations for each factor of 10.
    eval_spacing: Literal["linear", "log"] = option("linear", sweepable_if=conditions.ITERATIVE)
    track: tuple[Literal["train", "test", "weight_norm"], ...] = ()  # extra curves to log
    # None is all rows. A pack compares the resulting size.
    batch_size: int | None = member_option(64, at_least=1, sweepable_if=conditions.ITERATIVE)
    # Epochs without a better validation score. None never stops early.
    patience: int | Literal["auto"] | None = member_option(
        "auto",
        conditions.EARLY_STOPPING,
        at_least=1,
        at_most=10**7,
        neutral="auto",
        sweepable_if=conditions.ITERATIVE,
    )
    # Which epoch's weights are saved as the model.
    keep: Literal["loss", "accuracy", "last"] = member_option(
        "loss", conditions.VALIDATION, neutral="last", sweepable_if=conditions.ITERATIVE
    )
    # The validation metric that selects the best epoch, stops early and ranks a sweep's jobs.
    monitor: str = member_option("auto", conditions.VALIDATION, neutral="auto")
    monitor_mode: Literal["auto", "min", "max"] = member_option(
        "auto", conditions.MONITOR, neutral="auto"
    )
    loss: str = "auto"  # a built-in name, or a path to f(output, target)
    objective: str | None = None  # a path to f(network, x, y), minimized instead of the loss
    objective_arguments: dict[str, Any] = member_option(dict, conditions.OBJECTIVE)  # noqa: RUF009
    post_step: str | None = None  # a path to f(network), which runs after each update
    metrics: tuple[str, ...] = ()  # paths to f(prediction, target)
    # Paths to f(config, epoch, scores, network), which returns true to stop the job.
    callbacks: tuple[str, ...] = member_option(())
    # In standard deviations of the target.
    huber_delta: float = option(1.0, conditions.HUBER, above=0)
    # The variance grows as this power of the mean: 1 would be Poisson, and 2 is gamma.
    tweedie_power: float = option(1.5, conditions.TWEEDIE, above=1, at_most=2)
    class_weight: Literal["balanced"] | tuple[float, ...] | None = option(None, above=0)
    # Whether the served model is trained again on all rows. `auto` is true under data.split=time.
    # `without_test` adds only the validation rows, so that the test rows score the refit.
    refit: bool | Literal["auto", "without_test"] = member_option("auto")
    device: str = "auto"
    backend: Literal["auto", "torch", "native", "triton"] = "auto"
    dtype: Literal["float32", "float64", "bfloat16"] = option(
        "float32", sweepable_if=conditions.ITERATIVE
    )
    cuda_graph: bool = True
    snapshots: int = member_option(0, at_least=0, at_most=1000)  # animation frames
    checkpoint_seconds: float = member_option(10.0, at_least=0)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise UserError(
                f"trainer.device must be auto, cpu, cuda or cuda:N, got {self.device!r}."
            )
        if self.keep == "accuracy" and self.monitor not in ("auto", "accuracy"):
            raise UserError(
                f"trainer.keep=accuracy conflicts with trainer.monitor={self.monitor}, since both "
                "select the best epoch. Remove trainer.keep."
            )

    @property
    def has_custom_criterion(self) -> bool:
        return bool(self.objective) or is_import_path(self.loss)

    @property
    def custom_code_paths(self) -> tuple[str, ...]:
        loss = [self.loss] if is_import_path(self.loss) else []
        hooks = filter(None, (self.objective, self.post_step))
        arguments = find_nested_targets(self.objective_arguments)
        return (*loss, *hooks, *arguments, *self.metrics, *self.callbacks)

    @property
    def has_log_link(self) -> bool:
        """Whether the network's output is the log of the prediction."""
        return self.loss in ("poisson", "tweedie")

    @property
    def is_gpu_requested(self) -> bool:
        return self.device.startswith("cuda")
