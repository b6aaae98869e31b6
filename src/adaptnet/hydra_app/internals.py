"""Wraps every use of Hydra's private modules and attributes."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal import utils
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.errors import SearchPathException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

_VERSION_BASE = "1.3"


class _SharedNode(ConfigNode):
    """An immutable entry of the config store, which copies of the store can share.

    Hydra deep-copies the store for each composition, and about 80 times for --help.
    """

    def __deepcopy__(self, memo: Any) -> "_SharedNode":
        return self


def is_config_registered(name: str) -> bool:
    return f"{name}.yaml" in ConfigStore.instance().repo


def register_config(name: str, values: dict[str, Any]) -> None:
    """Store a config that belongs to no group, like `ConfigStore.store`."""
    file_name, node = f"{name}.yaml", OmegaConf.create(values)
    ConfigStore.instance().repo[file_name] = _SharedNode(file_name, node, None, None, "schema")


def create_argument_parser() -> ArgumentParser:
    return utils.get_args_parser()


def create_config_loader(config_path: str | Path, config_dir: str | None = None) -> ConfigLoader:
    """Create a loader for --config-path and --config-dir, without changing Hydra's global state."""
    search_path = utils.create_automatic_config_search_path(None, __name__, str(config_path))
    if config_dir:
        directory = os.path.abspath(config_dir)  # noqa: PTH100
        if not Path(directory).is_dir():
            raise SearchPathException(f"Additional config directory '{directory}' not found")
        search_path.prepend("command-line", f"file://{directory}", SearchPathQuery("schema"))
    return ConfigLoaderImpl(search_path)


def recreate_config_loader(hydra: Any) -> ConfigLoader:
    """Create a loader with the search path recorded in a composed config's `hydra` section."""
    search_path = ConfigSearchPathImpl()
    for source in hydra.runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    return ConfigLoaderImpl(search_path)


@contextmanager
def compose_app(
    job_name: str, loader: ConfigLoader, arguments: Namespace
) -> Iterator[tuple[DictConfig, HydraContext]]:
    """Initialize Hydra's global state and logging, and yield the primary config and its context."""
    version.setbase(_VERSION_BASE)
    hydra, config_name = Hydra(job_name, loader), arguments.config_name
    GlobalHydra.instance().initialize(hydra)
    try:
        mode = RunMode.MULTIRUN
        if not arguments.multirun:
            mode = hydra.get_mode(config_name, arguments.overrides) or RunMode.RUN
        overrides = [*arguments.overrides, f"hydra.mode={mode.name}"]
        config = hydra.compose_config(config_name, overrides, mode, with_log_configuration=True)
        yield config, HydraContext(loader, Callbacks(config))
    finally:
        GlobalHydra.instance().clear()


def run_query(job_name: str, config_path: Path, arguments: Namespace) -> None:
    """Let Hydra handle a flag that runs no task, such as --help, and raise its errors."""
    version.setbase(_VERSION_BASE)
    # Hydra names the job after the main module.
    with env_override({"HYDRA_FULL_ERROR": "1", "HYDRA_MAIN_MODULE": f"{__package__}.{job_name}"}):
        parser = create_argument_parser()
        utils._run_hydra(arguments, parser, lambda config: None, str(config_path), None)


def get_return_value(job_return: JobReturn) -> Any:
    """Return the task's value or raise its exception, without Hydra's extra line on stderr."""
    if job_return.status == JobStatus.FAILED:
        raise job_return._return_value
    return job_return.return_value
