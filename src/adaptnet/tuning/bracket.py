"""A tune's successive-halving bracket: its recipes, its rounds, and their jobs."""

import json
import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from adaptnet.config import parse_section
from adaptnet.config.tune import TuneConfig
from adaptnet.errors import UserError
from adaptnet.storage.job import Job, parse_override_key
from adaptnet.tuning.sizing import TableProfile, select_batch_size, select_epoch_count

Recipe = dict[str, Any]  # config overrides, and a relative `length`

GPU_EFFORT = 16.0
REFITS_PER_RECIPE = 3
# Effort is split between more recipes and longer training. The two exponents sum to 1.
_BREADTH_EXPONENT, LENGTH_EXPONENT = 0.6, 0.4
_BASE_FINALIST_COUNT = 2  # at effort 1
SEMIFINALISTS_PER_FINALIST = 2
_SMALL_TABLE_ROWS = 3000
_MIN_ROWS_FOR_EPOCH_SELECTION = 100  # With fewer validation rows, the best epoch is mostly noise.

_MAX_FOLD_GROUP_BYTES = 48 * 2**20  # of the encoded rows of folds that train together
# Under a time budget the last round is split into groups, whose timings correct its length.
_FINAL_ROUND_GROUP_COUNT, _MIN_FOLDS_PER_TIMED_GROUP = 3, 2
_MIN_WHOLE_EPOCHS = 3  # A shorter job's length is given in steps.

# The cost of Muon's update does not depend on the batch size, so its recipes use larger batches.
_MUON_SETTINGS = {"optimizer.momentum": 0.95, "optimizer.nesterov": True}
_MUON_BATCH_MULTIPLIER = 2
_MIN_EMA_WINDOWS_PER_RUN = 8  # caps a recipe's `optimizer.ema` in a short run

_CROSSOVER_PROBABILITY = 0.7  # of inheriting each setting of a parent
_LOG2_LR_MUTATION_RANGE = (-1, 0.5)


@dataclass(frozen=True)
class Round:
    recipe_count: int
    folds: range


@dataclass(frozen=True)
class Bracket:
    job: Job  # of the tune itself
    config: TuneConfig
    effort: float
    table: TableProfile

    @classmethod
    def from_job(cls, job: Job) -> Self:
        """Use a placeholder table, which suffices to find the recipes' keys and custom code."""
        config = parse_section(TuneConfig, job.settings["tune"], "tune.")
        return cls(job, config, 1.0, TableProfile(row_count=config.folds, is_skewed=True))

    @property
    def is_time_split(self) -> bool:
        return self.job.config.data.split == "time"

    @property
    def should_keep_last_epoch(self) -> bool:
        """Whether the last round's networks keep their last epoch instead of their best.

        Selecting the best epoch biases a fold's score if its rows are few or autocorrelated.
        """
        rows_per_fold = self.table.row_count / self.config.folds
        return self.is_time_split or rows_per_fold < _MIN_ROWS_FOR_EPOCH_SELECTION

    @property
    def has_custom_recipes(self) -> bool:
        return "tune.recipes" in self.job.explicit_keys

    @property
    def recipes_option_name(self) -> str:
        is_custom_module = self.job.config.model._target_
        return "module_recipes" if is_custom_module and not self.has_custom_recipes else "recipes"

    @property
    def has_linear_member(self) -> bool:
        if self.config.linear != "auto":
            return self.config.linear
        config = self.job.config
        return not (self.has_custom_recipes or config.trainer.objective or config.model._target_)

    @property
    def base_recipes(self) -> tuple[Recipe, ...]:
        """The listed recipes by priority, since a small effort trains only the first few."""
        trainer = self.job.config.trainer
        is_loss_fixed = "trainer.loss" in self.job.explicit_keys or trainer.objective
        tries_log_link = self.table.is_skewed and trainer.loss == "auto" and not is_loss_fixed
        trend = self._get_recipes("trend_recipes") if self.is_time_split else ()
        skewed = self._get_recipes("skewed_recipes") if tries_log_link else ()
        recipes = self._get_recipes(self.recipes_option_name)
        return trend + recipes[:1] + skewed[:1] + recipes[1:] + skewed[1:]

    def _get_recipes(self, option_name: str) -> tuple[Recipe, ...]:
        recipes, optimizer = getattr(self.config, option_name), self.job.config.optimizer
        if f"tune.{option_name}" in self.job.explicit_keys:
            return recipes
        if self.has_custom_recipes:  # Built-in recipes are not mixed with the user's.
            return ()
        if self.job.config.model._target_ and option_name != "module_recipes":
            return ()  # They configure the built-in network.
        overridden_keys = map(parse_override_key, self.job.overrides)
        if optimizer.name == "adamw" and "optimizer" not in overridden_keys:
            return recipes
        # Built-in recipes keep the user's optimizer, and pass no arguments to a custom one.
        prefix = "optimizer." if optimizer._target_ else "optimizer.name"
        return tuple(
            {key: value for key, value in recipe.items() if not key.startswith(prefix)}
            for recipe in recipes
        )

    @property
    def rounds(self) -> list[Round]:
        """Each round trains fewer recipes on new folds.

        The last round's folds play no part in selecting recipes, so they give an unbiased score.
        """
        breadth, fold_count = self.effort**_BREADTH_EXPONENT, self.config.folds
        recipe_count = max(1, round(len(self.base_recipes) * breadth))
        finalist_count = min(recipe_count, max(1, round(_BASE_FINALIST_COUNT * breadth)))
        semifinalist_count = min(recipe_count, SEMIFINALISTS_PER_FINALIST * finalist_count)
        # One fold of a small table is too noisy to select by, and a second is cheap.
        second_start = min(2 if self.table.row_count < _SMALL_TABLE_ROWS else 1, fold_count - 2)
        last_start = second_start + max(1, fold_count * 3 // 8 - 1)  # 2 of the default 8 folds
        return [
            Round(recipe_count, range(second_start)),
            Round(semifinalist_count, range(second_start, last_start)),
            Round(finalist_count, range(last_start, fold_count)),
        ]

    def group_folds(self, search_round: Round) -> list[range]:
        """Split the round's folds into the groups that train together."""
        folds = search_round.folds
        max_size = max(1, _MAX_FOLD_GROUP_BYTES // max(1, self.table.byte_count))
        count = math.ceil(len(folds) / max_size)
        if self.config.seconds and folds.stop == self.config.folds:
            # A lone network would take several threads, whose speed varies widely under load.
            timed_count = min(len(folds) // _MIN_FOLDS_PER_TIMED_GROUP, _FINAL_ROUND_GROUP_COUNT)
            count = max(count, timed_count)
        edges = [math.ceil(len(folds) * index / count) for index in range(count + 1)]
        return [folds[start:stop] for start, stop in pairwise(edges)]

    def _build_recipe(self, recipe_index: int) -> Recipe:
        """Return a base recipe, or past those a crossover of two with a mutated learning rate."""
        base_recipes, optimizer = self.base_recipes, self.job.config.optimizer
        if recipe_index < len(base_recipes):
            return dict(base_recipes[recipe_index])
        rng, recipe = random.Random(f"{self.job.config.seed}/{recipe_index}"), {}
        parents = rng.choices(base_recipes, k=2)
        for parent in parents:
            for key, value in parent.items():
                if rng.random() < _CROSSOVER_PROBABILITY:
                    recipe[key] = value
        if self.job.config.model._target_ or any("model._target_" in p for p in parents):
            # A constructor's arguments may be required, or depend on each other.
            recipe = {key: value for key, value in recipe.items() if not key.startswith("model.")}
            recipe |= {key: value for key, value in parents[0].items() if key.startswith("model.")}
        if optimizer._target_ and "optimizer.lr" not in recipe:
            return recipe
        lr = recipe.get("optimizer.lr", optimizer.lr) * 2 ** rng.uniform(*_LOG2_LR_MUTATION_RANGE)
        return {**recipe, "optimizer.lr": float(f"{lr:.2g}")}

    def create_base_recipe_jobs(self, fold: int = 0) -> list[Job]:
        return [self.create_job(index, fold) for index in range(len(self.base_recipes))]

    def create_job(
        self, recipe_index: int, fold: int, length_factor: float = 1.0, keep_last: bool = False
    ) -> Job:
        """Return the job of a recipe on a fold. Keys that the user set override the recipe."""
        recipe, job = self._build_recipe(recipe_index), self.job
        if recipe.get("model._target_"):
            job = _drop_default_model_keys(job)
        elif not job.config.model._target_:
            recipe = self.table.adapt_recipe(recipe, job.config)
        length = recipe.pop("length", 1)
        if not isinstance(length, int | float) or not 0 < length < 1000:
            raise UserError(f"A length in tune.recipes must be between 0 and 1000, got {length!r}.")
        explicit_keys = self.job.explicit_keys
        row_count = self.table.row_count - self.table.row_count // self.config.folds
        is_muon = recipe.get("optimizer.name") == "muon" and "optimizer.name" not in explicit_keys
        multiplier, extras = (_MUON_BATCH_MULTIPLIER, _MUON_SETTINGS) if is_muon else (1, {})
        defaults = {"trainer.batch_size": multiplier * select_batch_size(row_count), **extras}
        recipe = {k: value for k, value in (defaults | recipe).items() if k not in explicit_keys}
        job = job.replace_values(recipe)

        trainer, ema = job.config.trainer, job.config.optimizer.ema
        batch_size = trainer.batch_size or row_count
        steps_per_epoch = math.ceil(self.estimate_training_rows(fold) / batch_size)
        derived: Recipe = {"data.folds": self.config.folds, "data.fold": fold}
        # Seeds are distinct, since there are at most 100 folds and under 10,000 recipes.
        derived["seed"] = (self.job.config.seed * 1_000_003 + recipe_index * 100 + fold) % 2**63
        if trainer.epochs == "auto":
            base_epochs = select_epoch_count(row_count, math.ceil(batch_size / multiplier))
            epochs = base_epochs * length * self.effort**LENGTH_EXPONENT
            is_short = epochs * length_factor < _MIN_WHOLE_EPOCHS
            if is_short and self.config.seconds and not trainer.steps:
                derived["trainer.steps"] = math.ceil(epochs * length_factor * steps_per_epoch)
            else:
                derived["trainer.epochs"] = math.ceil(epochs * length_factor)
        else:
            epochs = trainer.epochs
            if keep_last and length_factor < 1:  # This substitutes for keeping an earlier epoch.
                derived["trainer.epochs"] = math.ceil(epochs * length_factor)
        step_count = trainer.steps or epochs * steps_per_epoch
        max_ema = round(max(0, 1 - _MIN_EMA_WINDOWS_PER_RUN / step_count), 3)
        if "optimizer.ema" in recipe and ema and ema > max_ema:
            derived["optimizer.ema"] = max_ema
        if keep_last:
            derived["trainer.keep"] = "last"
        job = job.replace_values(derived)
        settings = {key: value for key, value in job.settings.items() if key != "tune"}
        overrides = [f"{key}={json.dumps(value)}" for key, value in (recipe | derived).items()]
        swept_values = {"recipe": recipe_index, "data.fold": fold}
        return replace(job, settings=settings, overrides=overrides, swept_values=swept_values)

    def estimate_training_rows(self, fold: int) -> float:
        """Account for time-ordered folds, each of which has one more block than the last."""
        count = self.config.folds
        fraction = (fold + 1) / (count + 1) if self.is_time_split else (count - 1) / count
        return fraction * self.table.row_count


def _drop_default_model_keys(job: Job) -> Job:
    """Keep only the `model` keys that the user set, since a custom module receives them all."""
    model = job.settings["model"]
    explicit = {name: model[name] for name in model if f"model.{name}" in job.explicit_keys}
    return replace(job, settings={**job.settings, "model": explicit})
