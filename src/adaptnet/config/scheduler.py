"""The structure of `optimizer.scheduler`. `optim/lr_schedulers.py` constructs it."""

from collections.abc import Iterator, Mapping
from typing import Any

from adaptnet.custom_code import find_nested_targets
from adaptnet.errors import UserError

KEY = "optimizer.scheduler"
NESTED_ARGUMENT = "schedulers"  # of SequentialLR and ChainedScheduler
FUNCTION_ARGUMENTS = ("lr_lambda", "scale_fn")  # These also accept an import path.

_PREFIX = "torch.optim.lr_scheduler."
# These replace the optimizer's learning rate, and PyTorch documents them as stepping by batch.
_CYCLIC_TARGETS = (f"{_PREFIX}CyclicLR", f"{_PREFIX}OneCycleLR")
_TORCH_TARGETS = _CYCLIC_TARGETS + tuple(
    _PREFIX + name
    for name in (
        *("StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR", "PolynomialLR"),
        *("CosineAnnealingLR", "CosineAnnealingWarmRestarts", "LambdaLR", "MultiplicativeLR"),
        *("SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"),
    )
)


def normalize_scheduler(value: Any) -> Any:
    """Expand a bare import path to a mapping, and an empty mapping to None."""
    return {"_target_": value} if isinstance(value, str) else None if value == {} else value


def list_nested_schedulers(scheduler: Mapping[str, Any]) -> list[Any]:
    nested = scheduler.get(NESTED_ARGUMENT)
    return list(map(normalize_scheduler, nested)) if isinstance(nested, list) else []


def validate_scheduler(scheduler: Any, key: str = KEY) -> None:
    if not isinstance(scheduler, Mapping) or not isinstance(scheduler.get("_target_"), str):
        raise UserError(f"{key} requires a _target_, such as {_PREFIX}StepLR, got {scheduler!r}.")
    if "interval" in scheduler and key != KEY:
        raise UserError(f"{key} cannot have its own interval. Set {KEY}.interval.")
    if (interval := scheduler.get("interval", "step")) not in ("step", "epoch"):
        raise UserError(f"{KEY}.interval must be step or epoch, got {interval!r}.")
    if (last_epoch := scheduler.get("last_epoch", -1)) != -1:
        raise UserError(
            f"{key}.last_epoch must be -1, got {last_epoch!r}. Remove it: adaptnet resume "
            "continues a run's scheduler."
        )
    for index, nested in enumerate(list_nested_schedulers(scheduler)):
        validate_scheduler(nested, f"{key}.{NESTED_ARGUMENT}.{index}")


def _iterate_schedulers(scheduler: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield scheduler
    for nested in list_nested_schedulers(scheduler):
        yield from _iterate_schedulers(nested)


def get_default_interval(scheduler: Mapping[str, Any]) -> str:
    targets = (x["_target_"] for x in _iterate_schedulers(scheduler))
    return "step" if any(target in _CYCLIC_TARGETS for target in targets) else "epoch"


def replaces_learning_rate(scheduler: Mapping[str, Any] | None) -> bool:
    return scheduler is not None and scheduler["_target_"] in _CYCLIC_TARGETS


def remove_run_length(scheduler: Mapping[str, Any]) -> dict[str, Any]:
    """Return `scheduler` for a run of another length, which a OneCycleLR then spans."""
    is_one_cycle = scheduler["_target_"] == f"{_PREFIX}OneCycleLR"
    removed = ("total_steps", "epochs", "steps_per_epoch") if is_one_cycle else ()
    return {name: value for name, value in scheduler.items() if name not in removed}


def list_custom_code_paths(scheduler: Mapping[str, Any]) -> list[str]:
    """List the import paths in `scheduler`, except those of PyTorch's own schedulers."""
    paths = find_nested_targets(scheduler)
    for section in _iterate_schedulers(scheduler):
        paths.append(section["_target_"])
        for value in map(section.get, FUNCTION_ARGUMENTS):
            paths += [x for x in (value if isinstance(value, list) else [value]) if type(x) is str]
    return [path for path in dict.fromkeys(paths) if path not in _TORCH_TARGETS]
