"""Looks up options by dotted key, such as `model.width`, and checks whether they apply to a job."""

from collections.abc import Iterable
from typing import Any

from adaptnet.config import RESERVED_KEYS_BY_SECTION, Config
from adaptnet.config.schema import Option, get_options

OPTIONS_BY_KEY: dict[str, Option] = {
    f"{section}.{name}": declared
    for section in ("data", "model", "optimizer", "trainer")
    for name, declared in get_options(type(getattr(Config(), section))).items()
}
# The value of the loss can be compared only between jobs that agree on these keys.
LOSS_KEYS = (
    *("trainer.loss", "trainer.objective", "trainer.class_weight"),
    *("trainer.huber_delta", "trainer.tweedie_power", "trainer.objective_arguments"),
)


def is_monitor_comparable(metric: str, swept_keys: Iterable[str]) -> bool:
    """Check whether the monitored `metric` means the same in all jobs of a sweep."""
    keys = ("trainer.monitor", "trainer.monitor_mode", *(LOSS_KEYS if metric == "loss" else ()))
    return not any(".".join(key.split(".")[:2]) in keys for key in swept_keys)


def get_option_value(config: Config, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name)


def is_custom_argument(config: Config, key: str) -> bool:
    """Check whether the job passes `key` to a custom model or optimizer."""
    section, _, name = key.partition(".")
    return section in RESERVED_KEYS_BY_SECTION and name in getattr(config, section).arguments


def is_option_ignored(config: Config, key: str) -> bool:
    """Check whether `key` does not apply to the job, and has a value that is not neutral."""
    declared = OPTIONS_BY_KEY.get(key, Option())
    condition = declared.applies_if
    if condition is None or condition.is_met(config) or is_custom_argument(config, key):
        return False
    value = get_option_value(config, key)
    if key == "model.depth":
        return value != len(config.model.hidden_widths)
    return value not in (None, (), {}, declared.neutral)
