"""Frozen, validated config classes. Code below the Hydra layer sees only these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from adaptnet.config.data import DataConfig, Task
from adaptnet.config.model import ModelConfig
from adaptnet.config.plot import PlotConfig
from adaptnet.config.schema import option, parse_section, to_primitives
from adaptnet.config.training import OptimizerConfig, TrainerConfig
from adaptnet.errors import UserError

__all__ = [
    "RESERVED_KEYS_BY_SECTION",
    "Config",
    "DataConfig",
    "ModelConfig",
    "OptimizerConfig",
    "Task",
    "TrainerConfig",
    "parse_section",
    "to_primitives",
]

# In a section that has a `_target_`, these keys are not passed to it as arguments.
RESERVED_KEYS_BY_SECTION = {
    "model": ("_target_", "init_from"),
    "optimizer": (
        *("_target_", "schedule", "warmup", "step_epochs", "step_factor"),
        *("clip_norm", "ema", "scheduler", "groups"),
    ),
}
# Accepted and ignored: the call always gets further arguments, and plain containers.
_INSTANTIATE_FLAGS = ("_partial_", "_convert_")


@dataclass(frozen=True)
class Config:
    """The config of one job."""

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    seed: int = option(0, at_least=0, below=2**63)  # initialization, batch order and dropout
    figure: str | dict[str, Any] | None = field(default=None, hash=False)  # a name, or a PlotConfig

    def __post_init__(self) -> None:
        if isinstance(self.figure, dict):
            parse_section(PlotConfig, self.figure, "figure.")
        if self.is_closed_form and not self.model.is_linear:
            raise UserError("optimizer=lstsq solves linear regressions only. Add model=linear.")
        if self.is_closed_form and (self.model.input_scale or self.model.cosines):
            raise UserError(
                "optimizer=lstsq solves for the coefficients alone, and cannot learn input scales "
                "or cosines. Set model.input_scale=false model.cosines=0."
            )
        if self.optimizer.name == "muon" and self.model.is_linear:
            raise UserError(
                "optimizer=muon updates the hidden layers, and this model has none. Use "
                "optimizer=adamw."
            )
        if self.model.init == "mup" and self.optimizer._target_:
            raise UserError(
                "model.init=mup sets a learning rate per layer, which a custom optimizer does not "
                "support. Use adam, adamw, sgd or muon."
            )
        if self.is_closed_form and (self.data.is_sampled or self.trainer.post_step):
            raise UserError(
                "optimizer=lstsq takes no steps, so it supports neither data=sampler nor "
                "trainer.post_step. Use optimizer=adam."
            )
        if self.is_closed_form and self.trainer.objective:
            raise UserError(
                "optimizer=lstsq minimizes squared error, and does not support trainer.objective. "
                "Use optimizer=adam."
            )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Config":
        """Parse a composed config, in which the siblings of a `_target_` are its arguments."""
        sections = {f.name: settings[f.name] for f in fields(cls) if f.name in settings}
        for name, reserved in RESERVED_KEYS_BY_SECTION.items():
            values = sections.get(name)
            if isinstance(values, Mapping) and values.get("_target_"):
                excluded = reserved + _INSTANTIATE_FLAGS
                arguments = {key: value for key, value in values.items() if key not in excluded}
                sections[name] = {key: values[key] for key in reserved if key in values}
                sections[name] |= {"name": "own", "arguments": arguments}
        return parse_section(cls, sections)

    @property
    def custom_code_paths(self) -> tuple[str, ...]:
        """All custom code that training runs. Prediction runs only that of `model`."""
        sections = self.data, self.model, self.optimizer, self.trainer
        return tuple(path for section in sections for path in section.custom_code_paths)

    @property
    def should_refit(self) -> bool:
        refit = self.trainer.refit
        return self.data.split == "time" if refit == "auto" else bool(refit)

    @property
    def refits_on_test_rows(self) -> bool:
        """Whether a refit also trains on the rows that data.test_fraction holds out."""
        has_test_rows = self.data.test_fraction > 0 and not self.data.test_path
        return self.should_refit and has_test_rows and self.trainer.refit != "without_test"

    @property
    def is_closed_form(self) -> bool:
        return self.optimizer.name == "lstsq"

    @property
    def precision(self) -> Literal["float32", "float64"]:
        """The dtype that data and weights are stored in."""
        return "float64" if self.is_closed_form or self.trainer.dtype == "float64" else "float32"
