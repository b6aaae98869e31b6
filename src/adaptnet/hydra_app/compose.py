"""Composes the configs of many jobs with as few calls to Hydra as possible.

Hydra takes tens of milliseconds to compose a config. It does so once for each distinct set of
group choices, and overrides that only replace a value are applied to copies of that base config.
"""

import difflib
import functools
import itertools
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.hydra_app import grid
from adaptnet.hydra_app.environment import get_stored_variables
from adaptnet.hydra_app.error_messages import convert_hydra_errors, list_known_keys
from adaptnet.hydra_app.overrides import get_task_overrides, parse_key_value, parse_override
from adaptnet.hydra_app.target_arguments import (
    can_be_target_argument,
    drop_built_in_keys,
    is_nested_option,
)
from adaptnet.hydra_app.user_settings import Settings, create_job, read_user_file_values
from adaptnet.storage.environment_variables import override_environment
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep, compute_swept_values, expand_folds
from adaptnet.sweeps import halving

# The overrides that a swept Python object expands to, by its section and its label.
LabelOverrides = Mapping[tuple[str, str], list[str]]

_BUILT_IN_TOP_LEVEL_KEYS = {"dry_run", *(section.name for section in fields(Config))}


@dataclass(frozen=True)
class _BaseConfig:
    """The config shared by jobs with the same structural overrides, with no value resolved."""

    pickled_settings: bytes  # unpickling is the fastest deep copy
    user_file_values: Settings
    variables: dict[str, str]  # `hydra.job.env_set`
    group_choices: dict[str, str | None]


class JobComposer:
    """Builds jobs from their overrides and a sweep's master config."""

    def __init__(self, loader: ConfigLoader, master_config: DictConfig) -> None:
        hydra = master_config.hydra
        self.loader, self.master_config = loader, master_config
        self.output_directory = Path(hydra.sweep.dir).absolute()
        self.has_subdirectories = True  # False for a single run from Python
        # One batch of a search may contain a single value of a key that later batches vary.
        self.swept_keys = grid.get_swept_keys(master_config)
        self._master_settings = _to_unresolved_settings(master_config)
        self._group_names = set(hydra.runtime.choices.keys())
        subdirectory = _to_unresolved_settings(hydra.sweep)["subdir"]
        self._has_numbered_subdirectories = subdirectory == "${hydra.job.num}"
        self._base_configs: dict[tuple[str, ...], _BaseConfig] = {}
        self._get_signature = functools.cache(self._compute_signature)

        overrides = [parse_override(text) for text in get_task_overrides(hydra)]
        swept_keys = [o.get_key_element() for o in overrides if o.is_sweep_override()]
        if all(self._is_value_replacement(key, value=None) for key in swept_keys):
            # Only plain values are swept, so the master config is the base of every job.
            fixed = [o.input_line or "" for o in overrides if not o.is_sweep_override()]
            structural = self._select_structural_overrides(fixed)
            self._base_configs[structural] = self._build_base_config(master_config, structural)

    def compose_jobs(
        self,
        batch: Sequence[Sequence[str]],
        first_job_index: int = 0,
        overrides_by_label: LabelOverrides | None = None,
    ) -> list[Job]:
        """Compose and validate one job for each list of overrides in `batch`."""
        values = [{k.lstrip("+"): v for k, v in map(parse_key_value, texts)} for texts in batch]
        all_swept_values = compute_swept_values(values, self.swept_keys)
        jobs: list[Job] = []
        for overrides, swept_values in zip(batch, all_swept_values, strict=True):
            index = first_job_index + len(jobs)
            try:
                with convert_hydra_errors(overrides):
                    job = self._compose_job(_expand_labels(overrides, overrides_by_label), index)
            except UserError as error:
                label = ", ".join(f"{key}={value}" for key, value in swept_values.items())
                raise UserError(f"Job {index} ({label}): {error}" if label else error) from error
            job.swept_values = swept_values
            jobs.append(job)
        if len({job.run_directory for job in jobs}) < len(jobs):
            raise UserError(
                "hydra.sweep.subdir gives two jobs the same directory. Include the job number, "
                "as in 'hydra.sweep.subdir=${hydra.job.num}'."
            )
        return jobs

    def create_sweep(self, jobs: Sequence[Job]) -> Sweep:
        """Create a sweep over the folds of `jobs`, with the grid sweeper's options."""
        sweep = Sweep(self.output_directory, [fold for job in jobs for fold in expand_folds(job)])
        sweep.space = grid.parse_search_space(self.master_config)
        sweep.halving = grid.parse_halving_options(self.master_config)
        halving.require_competing_settings(sweep)
        return sweep

    def _compose_job(self, overrides: list[str], job_index: int) -> Job:
        base = self._get_base_config(overrides)
        variables = self.resolve_job_variables(overrides, job_index)
        with override_environment(variables):  # for ${oc.env:...}
            settings, subdirectory = self.compose_settings(overrides, job_index)
        directory = self.output_directory / (subdirectory if self.has_subdirectories else "")
        job = create_job(directory, settings, overrides, base.user_file_values)
        job.env_variables = variables
        job.unresolved_env_variables = get_stored_variables(base.variables, variables)
        return job

    def resolve_job_variables(self, overrides: Sequence[str], job_index: int) -> dict[str, str]:
        """Return the job's `hydra.job.env_set`."""
        variables = self._get_base_config(overrides).variables
        if "${" not in str(variables):
            return variables
        with override_hydra_config(self.compose_with_hydra(overrides, job_index)) as config:
            # As in Hydra's launchers, these can refer only to the `hydra` section.
            return dict(OmegaConf.masked_copy(config, "hydra").hydra.job.env_set)

    def get_group_choices(self, overrides: Sequence[str]) -> dict[str, str | None]:
        """Return the config selected from each group, by an override or by default."""
        return self._get_base_config(overrides).group_choices

    def compose_settings(self, overrides: Sequence[str], job_index: int) -> tuple[Settings, str]:
        """Return the job's resolved settings and its `hydra.sweep.subdir`."""
        if self._has_numbered_subdirectories and (settings := self._compose_from_base(overrides)):
            return settings, str(job_index)
        file_values = self._get_base_config(overrides).user_file_values
        with override_hydra_config(self.compose_with_hydra(overrides, job_index)) as config:
            subdirectory = str(config.hydra.sweep.subdir)
            return extract_settings(config, overrides, file_values), subdirectory

    def compose_with_hydra(self, overrides: Sequence[str], job_index: int) -> DictConfig:
        config = self.loader.load_sweep_config(self.master_config, list(overrides))
        with flag_override(config, "struct", False):
            config.hydra.job.id = config.hydra.job.num = job_index
        # A base config lacks some overrides, so its `subdir` may not resolve.
        with override_hydra_config(config), suppress(OmegaConfBaseException):
            subdirectory = config.hydra.sweep.subdir if self.has_subdirectories else ""
            with flag_override(config.hydra.runtime, "readonly", False):
                config.hydra.runtime.output_dir = str(self.output_directory / str(subdirectory))
        return config

    def _select_structural_overrides(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """Return the overrides that Hydra must apply, and those that they depend on.

        For example, `model.width.0=5` depends on any override of `model.width`.
        """
        signatures = tuple(map(self._get_signature, overrides))
        return tuple(itertools.compress(overrides, _mark_structural_overrides(signatures)))

    def _compute_signature(self, override: str) -> tuple[str, bool]:
        """Return the prefix of the key in `override`, and whether it only replaces a value."""
        key, value = parse_key_value(override)
        return _to_prefix(key), self._is_value_replacement(key, value)

    def _is_value_replacement(self, key: str, value: Any) -> bool:
        if isinstance(value, dict) or key in self._group_names:
            return False
        exists = not key.startswith("+") and _find_parent(self._master_settings, key) is not None
        is_argument = is_nested_option(key) and not key.endswith("._target_")
        return exists or is_argument or can_be_target_argument(key)

    def _get_base_config(self, overrides: Sequence[str]) -> _BaseConfig:
        structural = self._select_structural_overrides(overrides)
        if structural not in self._base_configs:
            config = self.compose_with_hydra(structural, job_index=0)
            self._base_configs[structural] = self._build_base_config(config, structural)
        return self._base_configs[structural]

    def _build_base_config(self, config: DictConfig, overrides: Sequence[str]) -> _BaseConfig:
        return _BaseConfig(
            pickle.dumps(_to_unresolved_settings(config)),
            read_user_file_values(self.loader, config.hydra, overrides),
            _to_unresolved_settings(config.hydra.job.env_set),
            dict(config.hydra.runtime.choices),
        )

    def _compose_from_base(self, overrides: Sequence[str]) -> Settings | None:
        """Apply `overrides` to a cached base, or return None if that might differ from Hydra."""
        base = self._get_base_config(overrides)
        structural = self._select_structural_overrides(overrides)
        settings = pickle.loads(base.pickled_settings)
        replacements = []
        for text in overrides:
            key, value = parse_key_value(text)
            if text not in structural:
                replacements.append((key, value))
            elif key not in self._group_names or isinstance(value, dict):  # Groups apply first.
                prefix = _to_prefix(key)
                if any(_to_prefix(other).startswith(prefix) for other, _ in replacements):
                    return None  # Hydra applies this one last.
        for key, value in replacements:
            if (parent := _find_parent(settings, key)) is None:
                return None
            parent[key.rpartition(".")[2]] = value
        drop_built_in_keys(settings, overrides, base.user_file_values)

        text = json.dumps(settings)
        if "${hydra" in text:
            return None
        if "${" in text or "???" in text or settings.keys() - _BUILT_IN_TOP_LEVEL_KEYS:
            config = OmegaConf.create(settings)
            OmegaConf.copy_cache(self.master_config, config)
            return _to_resolved_settings(config)
        return settings


def extract_settings(
    config: DictConfig, overrides: Sequence[str], user_file_values: Settings
) -> Settings:
    """Convert a composed config to resolved plain data, without the `hydra` section."""
    with flag_override(config, ["struct", "readonly"], False):
        drop_built_in_keys(config, overrides, user_file_values)
    return _to_resolved_settings(config)


def list_task_keys(config: DictConfig) -> list[str]:
    return [str(key) for key in config if key != "hydra"]


def _to_unresolved_settings(config: DictConfig) -> Any:
    return OmegaConf.to_container(OmegaConf.masked_copy(config, list_task_keys(config)))


def _to_resolved_settings(config: DictConfig) -> Settings:
    _reject_misspelled_keys(config)
    return {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in list_task_keys(config)
    }


def _reject_misspelled_keys(config: DictConfig) -> None:
    """Reject a custom key such as `+lr=0.1`, which resembles an option and would be ignored."""
    for key in set(list_task_keys(config)) - _BUILT_IN_TOP_LEVEL_KEYS:
        keys_by_name = {known.rpartition(".")[2]: known for known in reversed(list_known_keys())}
        matches = difflib.get_close_matches(key, keys_by_name, n=1, cutoff=0.8)
        if matches and key != "name" and f"${{{key}" not in repr(config):
            raise UserError(f"Nothing uses the key {key}. Did you mean {keys_by_name[matches[0]]}?")


def _expand_labels(
    overrides: Sequence[str], overrides_by_label: LabelOverrides | None
) -> list[str]:
    """Expand labels and move them first, so that other overrides take precedence over them."""
    if not overrides_by_label:
        return list(overrides)
    expanded, others = [], []
    for text in overrides:
        key, value = parse_key_value(text)
        if (key, str(value)) in overrides_by_label:
            expanded += overrides_by_label[key, value]
        else:
            others.append(text)
    return expanded + others


@contextmanager
def override_hydra_config(config: DictConfig) -> Iterator[DictConfig]:
    """Make `${hydra:...}` and `HydraConfig.get()` refer to `config`."""
    previous_config = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield config
    finally:
        HydraConfig.instance().cfg = previous_config


@functools.lru_cache(maxsize=256)  # The jobs of a sweep override the same keys.
def _mark_structural_overrides(signatures: tuple[tuple[str, bool], ...]) -> list[bool]:
    prefixes = [prefix for prefix, is_replacement in signatures if not is_replacement]
    return [any(other.startswith(prefix) for other in prefixes) for prefix, _ in signatures]


def _to_prefix(key: str) -> str:
    return key.lstrip("+~") + "."


def _find_parent(settings: Settings, key: str) -> Settings | None:
    """Return the dictionary in which `key` is a leaf, or to which `+key` adds one."""
    *path, name = key.lstrip("+").split(".")
    node: Any = settings
    for part in path:
        if isinstance(node, list):
            node = node[int(part)] if part.isdecimal() and int(part) < len(node) else None
        else:
            node = node.get(part) if isinstance(node, dict) else None
    if not isinstance(node, dict):
        return None
    if name not in node:
        return node if key.startswith("+") else None
    return None if isinstance(node[name], dict) else node
