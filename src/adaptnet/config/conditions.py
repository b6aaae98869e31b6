"""The conditions under which a job reads an option. See `Option.applies_if`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from adaptnet.config.scheduler import replaces_learning_rate

Config = Any  # adaptnet.config.Config, which cannot be imported because its fields use this module

_TABLE_SOURCES = ("table", "custom", "memory")  # The last two may provide a DataFrame.
_USER_DATA_SOURCES = ("arrays", *_TABLE_SOURCES)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class OptionCondition:
    description: str  # completes "It is read only ..."
    is_met: Callable[[Config], bool]


def _may_have_table_format(config: Config, excluded_suffixes: tuple[str, ...]) -> bool:
    """Check for data=table, unless every file has one of `excluded_suffixes`."""
    data = config.data
    suffixes = [Path(path).suffix.lower() for path in data.paths.values() if path]
    is_excluded = bool(suffixes) and all(suffix in excluded_suffixes for suffix in suffixes)
    return data.name == "table" and not is_excluded


def _has_validation_rows(config: Config) -> bool:
    data = config.data
    may_predefine_rows = data.name in ("custom", "arrays")
    return bool(data.val_fraction or data.folds or data.val_path or may_predefine_rows)


HIDDEN_LAYERS = OptionCondition(
    "with hidden layers, as in model=mlp", lambda c: bool(c.model.hidden_widths)
)
SCALAR_WIDTH = OptionCondition(
    "with hidden layers, and one number in model.width",
    lambda c: c.model.name != "linear" and isinstance(c.model.width, int),
)
EQUAL_WIDTH_LAYERS = OptionCondition(
    "where two hidden layers in a row have the same width",
    lambda c: any(a == b for a, b in pairwise(c.model.hidden_widths)),
)
SINE = OptionCondition("by model.activation=sine", lambda c: c.model.activation == "sine")
BASIS = OptionCondition("by a model.basis", lambda c: c.model.basis != "identity")
NO_BASIS = OptionCondition("with model.basis=identity", lambda c: c.model.basis == "identity")
COSINES = OptionCondition("with model.cosines above 0", lambda c: c.model.cosines > 0)

ITERATIVE = OptionCondition(
    "when training by steps, which lstsq does not", lambda c: not c.is_closed_form
)
BASE_RATE = OptionCondition(
    "without OneCycleLR or CyclicLR, which have their own max_lr",
    lambda c: not replaces_learning_rate(c.optimizer.scheduler),
)
NO_STEP_BUDGET = OptionCondition("without trainer.steps", lambda c: c.trainer.steps is None)
ADAM = OptionCondition(
    "by adam, adamw and muon", lambda c: c.optimizer.name not in ("sgd", "lstsq", "own")
)
SGD = OptionCondition(
    "by sgd and muon", lambda c: c.optimizer.name not in ("adam", "adamw", "lstsq", "own")
)
MOMENTUM = OptionCondition(
    "by sgd and muon, with momentum", lambda c: SGD.is_met(c) and c.optimizer.momentum > 0
)
STEP_SCHEDULE = OptionCondition(
    "by optimizer.schedule=step", lambda c: not c.is_closed_form and c.optimizer.schedule == "step"
)

HUBER = OptionCondition("by trainer.loss=huber", lambda c: c.trainer.loss == "huber")
TWEEDIE = OptionCondition("by trainer.loss=tweedie", lambda c: c.trainer.loss == "tweedie")
SIGN_CONSTRAINT = OptionCondition(
    "for your own data, by a model that is not linear, and not with a poisson or tweedie loss or "
    "a trainer.objective",
    lambda c: (
        c.data.name in _USER_DATA_SOURCES
        and not (
            c.model.is_linear or c.trainer.has_log_link or c.trainer.objective or c.data.is_raw
        )
    ),
)
VALIDATION = OptionCondition("with validation rows", _has_validation_rows)
MONITOR = OptionCondition("with a trainer.monitor", lambda c: c.trainer.monitor != "auto")
EARLY_STOPPING = OptionCondition(
    "with validation rows, and not with trainer.keep=last",
    lambda c: _has_validation_rows(c) and c.trainer.keep != "last",
)

RANDOM_SYNTHETIC_DATA = OptionCondition(
    "by the built-in data sets that are drawn at random",
    lambda c: c.data.name not in (*_USER_DATA_SOURCES, "modular_addition", "sampler"),
)
RANDOM_ROWS = OptionCondition(
    "by data=sampler, and the built-in data sets that are drawn at random",
    lambda c: c.data.is_sampled or RANDOM_SYNTHETIC_DATA.is_met(c),
)
SAMPLER = OptionCondition("by data=sampler", lambda c: c.data.is_sampled)
CUSTOM_DATA = OptionCondition(
    "by data=custom and data=sampler", lambda c: c.data.name in ("custom", "sampler")
)
ARRAYS = OptionCondition(
    "for arrays, tensors and Datasets",
    lambda c: c.data.name in ("arrays", "custom", "memory", "sampler"),
)
SCALED_DATA = OptionCondition("without data.raw and data=sampler", lambda c: not c.data.is_raw)
OBJECTIVE = OptionCondition("by a trainer.objective", lambda c: bool(c.trainer.objective))
MODULAR_ADDITION = OptionCondition(
    "by data=modular_addition", lambda c: c.data.name == "modular_addition"
)
CUSTOM_LOADER = OptionCondition("by data=custom", lambda c: c.data.name == "custom")
# `read_source` rejects a path for a built-in dataset, with a more specific message.
FILES = OptionCondition("for files", lambda c: c.data.name not in ("custom", "memory", "sampler"))
TABLES = OptionCondition("for tables", lambda c: c.data.name in _TABLE_SOURCES)
TEXT_FILES = OptionCondition(
    "for text tables, such as CSV",
    lambda c: _may_have_table_format(c, (*_WORKBOOK_SUFFIXES, ".parquet")),
)
TEXT_OR_WORKBOOKS = OptionCondition(
    "for text tables and workbooks", lambda c: _may_have_table_format(c, (".parquet",))
)
WORKBOOKS = OptionCondition(
    "for workbooks", lambda c: _may_have_table_format(c, (*_TEXT_SUFFIXES, ".parquet"))
)
NO_FOLDS = OptionCondition("without data.folds", lambda c: c.data.folds is None)
NO_TEST_FILE = OptionCondition("without data.test_path", lambda c: not c.data.test_path)
SPLIT_BY_COLUMN = OptionCondition(
    "by data.split=group and data.split=time", lambda c: c.data.is_split_by_column
)
SHUFFLED_SPLIT = OptionCondition(
    "by auto, random and group splits, and by data.label_noise",
    lambda c: c.data.split != "time" or c.data.label_noise > 0,
)
