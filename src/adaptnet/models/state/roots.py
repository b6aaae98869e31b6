"""The objects from which the state of a job's custom code is tracked."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from adaptnet import custom_code
from adaptnet.config import Config, ModelConfig


def locate_model_code(config: ModelConfig) -> dict[str, Any]:
    """Return the custom code that inference runs, by config key."""
    if not config.custom_code_paths:
        return {}
    key = "model._target_" if config._target_ else "model.activation"
    code = _locate_code(key, config.custom_code_paths[0])
    return code | dict(_locate_arguments("model", config.arguments))


def locate_training_code(config: Config) -> dict[str, Any]:
    """Return the custom code that a training step runs, by config key."""
    trainer, optimizer = config.trainer, config.optimizer
    code = locate_model_code(config.model)
    if custom_code.is_import_path(trainer.loss):
        code |= _locate_code("trainer.loss", trainer.loss)
    if trainer.objective:
        code["trainer.objective"] = custom_code.locate(trainer.objective, "trainer.objective")
    for key, path in (
        ("trainer.post_step", trainer.post_step),
        ("data.sampler", config.data.sampler),
    ):
        if path:
            code[key] = custom_code.locate(path, key)
    code |= _locate_arguments("trainer.objective_arguments", trainer.objective_arguments)
    if config.data.is_sampled:
        code |= _locate_arguments("data.arguments", config.data.arguments)
    if optimizer._target_:
        code |= _locate_code("optimizer._target_", optimizer._target_)
    return code | dict(_locate_arguments("optimizer", optimizer.arguments))


def _locate_code(key: str, path: str) -> dict[str, Any]:
    """Locate `path`. For a module instance, return its class, since each job trains a copy."""
    code = custom_code.locate(path, key)
    return {key: type(code) if isinstance(code, nn.Module) else code}


def _locate_arguments(key: str, arguments: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(arguments, list):
        arguments = dict(enumerate(arguments))
    if not isinstance(arguments, Mapping):
        return
    if target := arguments.get("_target_"):
        code = custom_code.locate(target, f"{key}._target_")
        if code is custom_code.locate:  # The config refers to an object passed from Python.
            code = custom_code.instantiate_arguments(arguments, key)
        yield f"{key}._target_", code
    for name, value in arguments.items():
        yield from _locate_arguments(f"{key}.{name}", value)
