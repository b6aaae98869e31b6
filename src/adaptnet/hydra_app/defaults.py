"""Registers the defaults declared in `adaptnet.config` under the names that configs/ lists."""

from typing import Any

from adaptnet.config import Config, conditions, to_primitives
from adaptnet.config.keys import OPTIONS_BY_KEY
from adaptnet.config.tune import TuneConfig
from adaptnet.hydra_app import internals

# Hydra rejects keys that the config lacks, so each data set includes only the keys that it reads.
_DATA_CONDITIONS_BY_CONFIG = {
    "adaptnet_generated": (conditions.RANDOM_SYNTHETIC_DATA,),
    "adaptnet_random_rows": (conditions.RANDOM_ROWS,),
    "adaptnet_sampler": (conditions.SAMPLER,),
    "adaptnet_arguments": (conditions.CUSTOM_DATA,),
    "adaptnet_modular": (conditions.MODULAR_ADDITION,),
    "adaptnet_loader": (conditions.CUSTOM_LOADER,),
    "adaptnet_columns": (conditions.TABLES,),
    "adaptnet_table_files": (
        conditions.TEXT_FILES,
        conditions.TEXT_OR_WORKBOOKS,
        conditions.WORKBOOKS,
    ),
}
# These have the keys of other configs too.
_COMPOSED_CONFIGS = {
    "adaptnet_generated": ["adaptnet_random_rows"],
    "adaptnet_loader": ["adaptnet_arguments"],
    "adaptnet_sampler": ["adaptnet_random_rows", "adaptnet_arguments"],
}


def register() -> None:
    """Add adaptnet's defaults to Hydra's config store. Call this before composing configs/."""
    if not internals.is_config_registered("adaptnet_defaults"):
        for name, values in _build_configs().items():
            internals.register_config(name, values)


def _build_configs() -> dict[str, Any]:
    shared, tune = to_primitives(Config()), to_primitives(TuneConfig())
    configs, data = {"adaptnet_defaults": shared, "adaptnet_tune": {"tune": tune}}, shared["data"]
    data["missing"] = None  # OmegaConf cannot replace a list with a mapping.
    for config_name, required in _DATA_CONDITIONS_BY_CONFIG.items():
        names = [name for name in data if OPTIONS_BY_KEY[f"data.{name}"].applies_if in required]
        configs[config_name] = {name: data.pop(name) for name in names}
    for name, parts in _COMPOSED_CONFIGS.items():
        configs[name] |= {key: value for part in parts for key, value in configs[part].items()}
    for section in ("model", "optimizer"):  # Only the user's config adds these keys.
        del shared[section]["_target_"], shared[section]["arguments"]
    return configs
