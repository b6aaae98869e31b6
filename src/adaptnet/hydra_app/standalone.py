"""Composes jobs for `adaptnet.train` and `resume`, without disturbing a running Hydra app."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from adaptnet.errors import UserError
from adaptnet.hydra_app import defaults, grid, internals
from adaptnet.hydra_app.compose import JobComposer
from adaptnet.hydra_app.error_messages import convert_hydra_errors
from adaptnet.hydra_app.overrides import parse_key_value, parse_override
from adaptnet.hydra_app.python_values import Overrides
from adaptnet.hydra_app.user_settings import BUILT_IN_CONFIG_DIRECTORY
from adaptnet.storage.job import parse_override_key
from adaptnet.storage.job_source import require_trust
from adaptnet.storage.sweep_manifest import Sweep


def compose_sweep(
    overrides: Overrides, output_directory: Path | None, config_name: str = "config"
) -> Sweep:
    """Compose a sweep if any override is swept, and otherwise a single run."""
    composer = create_composer(overrides.arguments, config_name)
    config, is_sweep = composer.master_config, bool(composer.swept_keys)
    default_directory = composer.output_directory if is_sweep else Path(config.hydra.run.dir)
    composer.output_directory = (output_directory or default_directory).expanduser().absolute()
    composer.has_subdirectories = is_sweep
    jobs = composer.compose_jobs(grid.build_job_overrides(config), 0, overrides.overrides_by_label)
    return composer.create_sweep(jobs)


def create_composer(
    overrides: Sequence[str], config_name: str = "config", loader: ConfigLoader | None = None
) -> JobComposer:
    for override in overrides:
        parse_override(override)  # Unlike Hydra's, its error explains how to quote the value.
    setup_globals()
    defaults.register()
    loader = loader or internals.create_config_loader(BUILT_IN_CONFIG_DIRECTORY)
    with convert_hydra_errors(overrides):
        config = loader.load_configuration(config_name, list(overrides), RunMode.MULTIRUN, False)
    return JobComposer(loader, config)


def create_composer_from_command(
    command: Sequence[str], overrides: Sequence[str], trust: bool
) -> JobComposer:
    """Create a composer with the config search path of a saved sweep's `command`."""
    arguments = internals.create_argument_parser().parse_intermixed_args(command[2:])
    for path in (arguments.config_path, arguments.config_dir):
        if path and not Path(path).is_dir():
            raise UserError(f"New jobs require the sweep's config files. Restore them to {path}.")
    config_path = Path(arguments.config_path or BUILT_IN_CONFIG_DIRECTORY).absolute()
    loader = internals.create_config_loader(config_path, arguments.config_dir)
    name = arguments.config_name or "config"

    path_overrides = [o for o in arguments.overrides if parse_override_key(o) == "hydra.searchpath"]
    paths = [path for text in path_overrides for path in parse_key_value(text)[1]]
    for source in loader.get_sources():
        if source.available() and source.is_config(name):
            paths += OmegaConf.select(source.load_config(name).config, "hydra.searchpath") or []
    # Hydra imports a package in order to search it for config files.
    require_trust((path for path in paths if path.startswith("pkg://")), trust)
    job_overrides = [o for o in overrides if not o.lstrip("+").startswith(("hydra.", "hydra/"))]
    return create_composer(path_overrides + job_overrides, name, loader)
