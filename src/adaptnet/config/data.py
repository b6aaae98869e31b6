"""The `data` section: where rows come from, and how they are split and encoded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from adaptnet.config import conditions
from adaptnet.config.missing_markers import flatten_markers
from adaptnet.config.schema import option
from adaptnet.custom_code import find_nested_targets
from adaptnet.errors import UserError, format_override

Task = Literal["regression", "classification", "multilabel"]

_KEYS_OF_COLUMNS = ("features", "drop_wild_targets")
_KEYS_OF_FIXED_ROWS = (
    *("val_fraction", "test_fraction", "split", "split_seed", "folds", "drop_duplicates"),
    *("train_rows", "label_noise", "weight", *_KEYS_OF_COLUMNS),
)


@dataclass(frozen=True)
class DataConfig:
    name: str = "curve"
    task: Literal["auto"] | Task = "auto"
    val_fraction: float = option(0.15, conditions.NO_FOLDS, at_least=0, below=1, neutral=0)
    test_fraction: float = option(0.15, conditions.NO_TEST_FILE, at_least=0, below=1, neutral=0)
    # `auto` is `random`, except that copies of a row, and the rows of one entity, share a split.
    split: Literal["auto", "random", "group", "time"] = "auto"
    split_column: str | None = option(None, conditions.SPLIT_BY_COLUMN)
    split_seed: int = option(0, conditions.SHUFFLED_SPLIT, at_least=0, below=2**63)
    drop_duplicates: bool = False  # whether to drop rows that repeat an earlier one
    drop_wild_targets: bool = False  # whether to drop rows whose target is an extreme outlier
    folds: int | None = option(None, at_least=2, at_most=1000)  # K for K-fold cross-validation
    fold: int | None = option(None, at_least=0)  # to train just one of the folds
    # Whether arrays reach the module with their dtype and shape, with nothing scaled or dropped.
    raw: bool = option(False, conditions.ARRAYS, neutral=False)
    scaling: Literal["standard", "robust", "none"] = option(
        "standard", conditions.SCALED_DATA, neutral="none"
    )
    # For a regression's targets. `auto` is `none` under scaling=none, and otherwise `standard`.
    target_scaling: Literal["auto", "standard", "none"] = option(
        "auto", conditions.SCALED_DATA, neutral="none"
    )
    # Whether predictions keep the sign of a single-signed target that comes near zero.
    keep_sign: bool = option(True, conditions.SIGN_CONSTRAINT, neutral=False)
    # These affect the training rows only. A larger value includes the rows of a smaller one.
    train_rows: int | None = option(None, at_least=1, at_most=10**12)  # the subset size
    label_noise: float = option(0.0, at_least=0, at_most=1)  # the fraction of labels to corrupt

    # Built-in datasets. `noise` is the std added to a regression's target, or else to the inputs.
    rows: int = option(1000, conditions.RANDOM_ROWS, at_least=2, at_most=10**12)
    noise: float = option(0.1, conditions.RANDOM_SYNTHETIC_DATA, at_least=0, at_most=10**6)
    seed: int = option(0, conditions.RANDOM_ROWS, at_least=0, below=2**63)
    modulus: int = option(97, conditions.MODULAR_ADDITION, at_least=2, at_most=10**4)

    # Files and their columns.
    path: str | None = option(None, conditions.FILES)
    val_path: str | None = option(None, conditions.FILES)
    test_path: str | None = option(None, conditions.FILES)
    target: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None  # None takes all usable columns
    weight: str | None = None  # the column, or the array, of row weights
    ignore: tuple[str, ...] = option((), conditions.TABLES)
    numbers: tuple[str, ...] = option((), conditions.TABLES)  # non-numeric cells become NaN
    categories: tuple[str, ...] = option((), conditions.TABLES)
    dates: tuple[str, ...] = option((), conditions.TABLES)
    # A category keeps its most frequent levels and pools the rest.
    max_levels: int = option(100, conditions.TABLES, at_least=2, at_most=100_000)
    # Whether a category with more levels also gets each level's mean effect on the target.
    target_encoding: bool = option(True, conditions.TABLES)

    # Table parsing. None is inferred from the file.
    separator: str | None = option(None, conditions.TEXT_FILES)
    decimal: Literal["point", "comma"] | None = option(None, conditions.TABLES)
    encoding: str | None = option(None, conditions.TEXT_FILES)
    # The 1-based line of the column names, or 0 if there is none.
    header_line: int | None = option(None, conditions.TEXT_OR_WORKBOOKS, at_least=0, at_most=10**6)
    # Whether a short row is padded with missing cells.
    pad_rows: bool = option(False, conditions.TEXT_FILES, neutral=False)
    sheet: str | None = option(None, conditions.WORKBOOKS)
    date_format: str | None = option(None, conditions.TABLES)
    # Extra missing-value markers, such as -999, or a mapping from column to markers.
    missing: tuple[str, ...] = option((), conditions.TABLES, normalize=flatten_markers)
    # The version of the rules for reading tables. A stored run keeps the one that it began with.
    reader_version: int = option(3, conditions.TABLES, at_least=2, at_most=3)

    # A custom loader function, or a sampler f(batch_size), and its keyword arguments.
    loader: str | None = option(None, conditions.CUSTOM_LOADER)
    sampler: str | None = option(None, conditions.SAMPLER)
    arguments: dict[str, Any] = option(dict, conditions.CUSTOM_DATA)  # noqa: RUF009
    # A sampler's epoch. `auto` is 100 steps, or 1 under trainer.eval_spacing=log.
    epoch_steps: int | Literal["auto"] = option(
        "auto", conditions.SAMPLER, at_least=1, at_most=10**5, neutral="auto"
    )

    def __post_init__(self) -> None:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise UserError(f"data.fold={self.fold} needs data.folds of {self.fold + 1} or more.")
        if self.folds is None and self.val_fraction + self.test_fraction >= 1:
            raise UserError(
                f"data.val_fraction={self.val_fraction} and data.test_fraction="
                f"{self.test_fraction} leave no rows to train on. Their sum must be below 1."
            )
        if self.split == "group" and self.split_column is None:
            raise UserError("data.split=group needs data.split_column, the column of group labels.")
        for key in _KEYS_OF_FIXED_ROWS if self.is_sampled else _KEYS_OF_COLUMNS * self.raw:
            if getattr(self, key) not in (getattr(DataConfig, key), 0, "random"):
                reason = (
                    "a sampler has no rows to split or select"
                    if self.is_sampled
                    else "data.raw keeps every value"
                )
                raise UserError(f"data.{key} would have no effect, since {reason}. Remove it.")

    @property
    def is_sampled(self) -> bool:
        return self.name == "sampler"

    @property
    def is_raw(self) -> bool:
        return self.raw or self.is_sampled

    @property
    def custom_code_paths(self) -> tuple[str, ...]:
        if self.is_sampled:
            return self.sampler or "", *find_nested_targets(self.arguments)
        return (self.loader or "",) if self.has_custom_loader else ()

    @property
    def should_scale_targets(self) -> bool:
        return (self.scaling if self.target_scaling == "auto" else self.target_scaling) != "none"

    @property
    def is_split_by_column(self) -> bool:
        return self.split in ("group", "time")

    @property
    def reads_unused_columns(self) -> bool:
        """Whether the reader also parses excluded columns, which may identify entities."""
        return self.split == "auto" and bool(self.ignore or self.features)

    @property
    def has_custom_loader(self) -> bool:
        return self.name == "custom"

    @property
    def paths(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("path", "val_path", "test_path")}

    def format_append_override(self, key: str, *values: str) -> str:
        """Format the override that appends `values` to the list `data.<key>`."""
        return format_override(f"data.{key}", *getattr(self, key), *values)

    def resolve_paths(self) -> "DataConfig":
        """Return a copy with absolute paths, which is valid in any working directory."""
        absolute: dict[str, Any] = {key: to_absolute_path(path) for key, path in self.paths.items()}
        return replace(self, **absolute)


def to_absolute_path(path: str | None) -> str | None:
    if not path or "://" in path:
        return path
    try:
        return str(Path(path).expanduser().absolute())
    except RuntimeError:  # "~name" with no such user is an ordinary file name.
        return str(Path(path).absolute())
