"""Distinguishes the settings that the user set from those in adaptnet's built-in configs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf

from adaptnet.config import Config, to_primitives
from adaptnet.errors import UserError
from adaptnet.hydra_app.overrides import parse_key_value
from adaptnet.storage.job import Job, parse_override_key

Settings = dict[str, Any]

BUILT_IN_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"  # in a wheel
if not BUILT_IN_CONFIG_DIRECTORY.is_dir():
    BUILT_IN_CONFIG_DIRECTORY = Path(__file__).parents[3] / "configs"  # in an editable install


def flatten_settings(value: Any, path: str = "") -> Settings:
    """Flatten the nested `value` at `path` to keys of at most two parts, such as `model.width`."""
    if not isinstance(value, dict) or "." in path:
        return {".".join(path.split(".")[:2]): value}
    flattened: Settings = {}
    for name, item in value.items():
        flattened |= flatten_settings(item, f"{path}.{name}" if path else str(name))
    return flattened


DEFAULTS = flatten_settings(to_primitives(Config()))


def _is_user_config_source(source: Any) -> bool:
    is_built_in = Path(source.path.removeprefix("file://")) == BUILT_IN_CONFIG_DIRECTORY
    return source.provider not in ("hydra", "schema") and not is_built_in


def build_base_command(hydra: Any) -> list[str]:
    """Return a `train` command with the search path and variables of the `hydra` section."""
    command = ["adaptnet", "train"]
    flags = {"main": "--config-path", "command-line": "--config-dir"}
    for source in hydra.runtime.config_sources:
        if source.provider in flags and _is_user_config_source(source):
            command += [flags[source.provider], source.path]
    if hydra.job.config_name != "config":
        command += ["--config-name", hydra.job.config_name]
    return command + _get_hydra_overrides(hydra, "hydra.searchpath", "hydra.job.env_")


def _get_hydra_overrides(hydra: Any, *prefixes: str) -> list[str]:
    overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.hydra, resolve=False))
    return [text for text in overrides if parse_override_key(text).startswith(prefixes)]


def read_user_file_values(loader: ConfigLoader, hydra: Any, overrides: Sequence[str]) -> Settings:
    """Return the flattened, unresolved values of the user configs that `overrides` select."""
    user_sources = list(filter(_is_user_config_source, loader.get_sources()))
    if not user_sources:
        return {}
    overrides = [*_get_hydra_overrides(hydra, "hydra.searchpath"), *overrides]
    defaults_list = loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN)
    values: Settings = {}
    for default in defaults_list.defaults:
        name = default.config_path
        source = next(source for source in loader.get_sources() if source.is_config(name))
        if source in user_sources:
            content = OmegaConf.to_container(source.load_config(name).config, resolve=False)
            values |= flatten_settings(content, default.package or "")
    return {key: value for key, value in values.items() if key.split(".")[0] != "hydra"}


def parse_override_values(overrides: Sequence[str]) -> Settings:
    values: Settings = {}
    for key, value in map(parse_key_value, overrides):
        values |= flatten_settings(value, key.lstrip("+~"))
    return values


def create_job(
    run_directory: Path, settings: Settings, overrides: list[str], user_file_values: Settings
) -> Job:
    """Create a job whose `explicit_keys` are those set by `overrides` or the user's files."""
    if (is_tune := "tune" in settings) and settings["optimizer"].get("scheduler"):
        raise UserError(
            "tune chooses each recipe's schedule and length, so it cannot take "
            "optimizer.scheduler. Remove it, or sweep with adaptnet train -m."
        )
    if is_tune and (settings["data"].get("raw") or settings["data"].get("name") == "sampler"):
        raise UserError(
            "tune scales and cross-validates the columns of fixed rows, so it cannot take "
            "data=sampler or data.raw. Compare settings with a sweep: adaptnet train -m."
        )
    job = Job.from_settings(run_directory, settings, overrides)
    overridden = parse_override_values(overrides)
    from_files = {k: v for k, v in user_file_values.items() if k not in overridden and "." in k}
    if is_tune:
        if job.config.model.init_from:
            raise UserError(
                "tune searches over architectures, so it cannot take model.init_from. Sweep the "
                "other keys with adaptnet train -m."
            )
        # Hydra merges tune.yaml over the user's files, so their values must be restored.
        job = job.replace_values({k: v for k, v in from_files.items() if "${" not in str(v)})
        if "tune.recipes" in from_files:  # The file's other values are then the recipes' defaults.
            from_files = {k: v for k, v in from_files.items() if k.startswith("tune.")}
    else:  # A file may be a copy of a whole config, which lists every default.
        from_files = {k: v for k, v in from_files.items() if v != DEFAULTS.get(k)}
    user_text = str([overridden, user_file_values])
    for key in (*overridden, *from_files):
        section, _, name = key.partition(".")
        is_present = isinstance(settings.get(section), dict) and name in settings[section]
        # A key that an interpolation references has an effect, even if no job reads it directly.
        if is_present and (is_tune or f"${{{key}}}" not in user_text):
            job.explicit_keys.append(key)
    return job
