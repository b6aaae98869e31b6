"""Parses a command line and composes its config.

This replaces `hydra.main`, which would call the task itself and discard its result.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from adaptnet.compiler.runtime import warm_up
from adaptnet.errors import UserError
from adaptnet.hydra_app import defaults, internals
from adaptnet.hydra_app.error_messages import convert_hydra_errors
from adaptnet.hydra_app.overrides import parse_override, to_override
from adaptnet.hydra_app.target_arguments import add_force_add_prefixes, drop_built_in_keys
from adaptnet.hydra_app.user_settings import (
    BUILT_IN_CONFIG_DIRECTORY,
    flatten_settings,
    read_user_file_values,
)
from adaptnet.sweeps import distributed

# With any of these, Hydra prints information, and no job runs.
_QUERY_FLAGS = ("help", "hydra_help", "cfg", "resolve", "info", "shell_completion")


@dataclass(frozen=True)
class HydraApp:
    config: DictConfig  # including the `hydra` section
    context: HydraContext  # the config loader and the user's callbacks

    @property
    def is_multirun(self) -> bool:
        return self.config.hydra.mode == RunMode.MULTIRUN

    def get_fixed_device_name(self) -> str | None:
        """Return a literal `trainer.device` on which this process trains, in this environment."""
        hydra = self.config.hydra
        is_local = not self.is_multirun or hydra.runtime.choices.get("hydra/launcher") == "packed"
        settings: Any = OmegaConf.to_container(self.config, resolve=False)
        trainer, is_dry_run = settings.get("trainer"), settings.get("dry_run")
        if is_dry_run or not is_local or hydra.job.env_set or not isinstance(trainer, dict):
            return None
        return str(trainer.get("device"))


@contextmanager
def open_app(command: str, config_name: str, argv: list[str]) -> Iterator[HydraApp | None]:
    """Initialize Hydra and yield the app, or yield None after printing --help, --cfg or --info.

    Hydra's exceptions are converted to `UserError`, including those that the body raises.

    Args:
        command: The subcommand, which is also the default `hydra.job.name`.
        config_name: The primary config, unless `argv` has --config-name.
        argv: Hydra's flags and overrides in any order, and optionally --dry-run.
    """
    argv = ["dry_run=true" if argument == "--dry-run" else argument for argument in argv]
    distributed.initialize_process_group()
    defaults.register()
    with convert_hydra_errors(argv), _set_program_name(f"adaptnet {command}"):
        arguments = _parse_arguments(argv, config_name)
        is_ambiguous = arguments.run and arguments.multirun  # Hydra reports this.
        if is_ambiguous or any(getattr(arguments, flag) for flag in _QUERY_FLAGS):
            _print_query_result(command, arguments)
            yield None
            return
        with internals.compose_app(command, _create_loader(arguments), arguments) as parts:
            warm_up.start_background_compilation()  # Overlaps with the body's import of torch.
            yield HydraApp(*parts)


def _parse_arguments(argv: list[str], config_name: str) -> Namespace:
    # Hydra's own parsing requires contiguous overrides, but users put -m anywhere.
    arguments = internals.create_argument_parser().parse_intermixed_args(argv)
    if arguments.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Use adaptnet resume DIR.")
    if not arguments.shell_completion:
        for override in arguments.overrides:
            parse_override(override)  # Unlike Hydra's, its error explains how to quote the value.
    arguments.overrides = add_force_add_prefixes(arguments.overrides)
    arguments.config_name = arguments.config_name or config_name
    return arguments


def _create_loader(arguments: Namespace) -> ConfigLoader:
    config_path = arguments.config_path or BUILT_IN_CONFIG_DIRECTORY
    return internals.create_config_loader(config_path, arguments.config_dir)


def _print_query_result(command: str, arguments: Namespace) -> None:
    may_have_target = arguments.config_dir or any("_target_" in o for o in arguments.overrides)
    if arguments.cfg and may_have_target and not arguments.config_path:
        arguments.overrides += _build_cfg_display_overrides(arguments)
    internals.run_query(command, BUILT_IN_CONFIG_DIRECTORY, arguments)


def _build_cfg_display_overrides(arguments: Namespace) -> list[str]:
    """Return overrides that make --cfg print only the arguments that a `_target_` receives."""
    loader, overrides = _create_loader(arguments), arguments.overrides
    config = loader.load_configuration(arguments.config_name, overrides, RunMode.RUN)
    settings: Any = OmegaConf.to_container(config, resolve=False)
    before = flatten_settings(settings)
    drop_built_in_keys(settings, overrides, read_user_file_values(loader, config.hydra, overrides))
    after = flatten_settings(settings)
    result = [to_override(key, value) for key, value in after.items() if value is not before[key]]
    for key in before.keys() - after.keys():
        result += [f"{key}=0", f"~{key}"]  # Hydra cannot delete a key whose value is null.
    return result


@contextmanager
def _set_program_name(program_name: str) -> Iterator[None]:
    """Replace `sys.argv[0]`, which Hydra prints in its usage and its shell completion scripts."""
    original_argv, sys.argv = sys.argv, [program_name, *sys.argv[1:]]
    try:
        yield
    finally:
        sys.argv = original_argv
