"""The `tune` section, which only `adaptnet tune` has."""

from dataclasses import dataclass
from typing import Any, Literal

from adaptnet.config.schema import option


@dataclass(frozen=True)
class TuneConfig:
    seconds: float | None = option(None, above=0)  # a time budget, which sets the effort
    # A multiplier of the amount of work. `auto` is 1, or more with trainer.device=cuda.
    effort: float | Literal["auto"] = option("auto", at_least=0.001, at_most=1000)
    folds: int = option(8, at_least=3, at_most=100)
    # Whether ridge or logistic regression joins the ensemble, and trends are extrapolated beyond
    # the training range. `auto` is true, unless the recipes, model or objective are custom.
    linear: bool | Literal["auto"] = False
    recipes: tuple[dict[str, Any], ...] = ()
    module_recipes: tuple[dict[str, Any], ...] = ()  # replace the default `recipes` for a _target_
    trend_recipes: tuple[dict[str, Any], ...] = ()  # added under data.split=time
    skewed_recipes: tuple[dict[str, Any], ...] = ()  # added for skewed, nonnegative targets
