"""The `model` section: the network's architecture."""

from dataclasses import dataclass
from typing import Any, Literal

from adaptnet.config import conditions
from adaptnet.config.schema import member_option, option
from adaptnet.custom_code import find_nested_targets, is_import_path
from adaptnet.errors import UserError

_SIREN_OMEGA = 30.0


@dataclass(frozen=True)
class ModelConfig:
    # A pack compares the resulting layer shapes, so the options that determine them are per member.
    name: Literal["linear", "shallow", "mlp", "own"] = member_option("shallow")
    # Units in each hidden layer, or a list with one entry per layer.
    width: int | tuple[int, ...] = member_option(64, conditions.HIDDEN_LAYERS, at_least=1)
    depth: int = member_option(1, conditions.SCALAR_WIDTH, at_least=0, at_most=1000)
    activation: str = option("relu", conditions.HIDDEN_LAYERS)
    dropout: float = member_option(0.0, conditions.HIDDEN_LAYERS, at_least=0, below=1, neutral=0)
    norm: Literal["layer", "rms", "batch"] | None = option(None, conditions.HIDDEN_LAYERS)
    residual: bool = option(False, conditions.EQUAL_WIDTH_LAYERS, neutral=False)
    # ω₀ in sin(ω₀ z). None is 30 under init=siren, and else 1.
    omega: float | None = option(None, conditions.SINE, above=0, at_most=10**6)
    init: Literal["auto", "torch", "he", "glorot", "siren", "mup"] = option(
        "auto", conditions.ITERATIVE, neutral="auto"
    )
    init_scale: float = member_option(
        1.0, conditions.ITERATIVE, at_least=0, at_most=10**6, neutral=1
    )
    init_from: str | None = option(None, conditions.ITERATIVE)  # a run or sweep directory
    # The number of leading layers that are not trained.
    freeze: int = option(0, conditions.HIDDEN_LAYERS, at_least=0, neutral=0)
    basis: Literal["identity", "polynomial", "rbf", "fourier"] = member_option("identity")
    degree: int = member_option(3, conditions.BASIS, at_least=1, at_most=1000)
    # Soft-clips scaled numeric inputs to this magnitude.
    clip: float | None = member_option(None, conditions.NO_BASIS, at_least=0.01)
    # Piecewise-linear quantile bins for each numeric input.
    bins: int = member_option(0, conditions.NO_BASIS, at_least=0, at_most=1000, neutral=0)
    # Learned cosine features for each numeric input, and the std of their initial frequencies.
    cosines: int = option(0, at_least=0, at_most=1000)
    frequency: float = member_option(1.0, conditions.COSINES, at_least=0, at_most=10**6)
    input_scale: bool = False  # learn a scale for each input

    # A custom module, which is called as _target_(n_in=..., n_out=..., **arguments).
    _target_: str | None = None
    arguments: dict[str, Any] = option(dict)  # noqa: RUF009

    def __post_init__(self) -> None:
        if (self.name == "own") != bool(self._target_) or (self.arguments and not self._target_):
            raise UserError("A custom model and its arguments require model._target_.")

        depth = len(self.hidden_widths)
        if self.name == "shallow" and depth != 1:
            raise UserError(
                "model=shallow has one hidden layer, but model.depth or model.width asks for "
                f"{depth}. Use model=mlp."
            )
        if depth and self.freeze > depth:
            raise UserError(
                f"model.freeze={self.freeze} leaves nothing to train. This model has "
                f"{depth + 1} layers, so it must be at most {depth}."
            )
        if self.init == "siren" and (self.activation != "sine" or not depth):
            raise UserError("model.init=siren needs hidden layers, with model.activation=sine.")
        if self.basis != "identity" and self.name != "linear":
            raise UserError(f"model.basis={self.basis} needs model=linear, got model={self.name}.")
        if self.basis != "identity" and self.bins > 1:
            raise UserError(
                f"model.bins and the {self.basis} basis both expand each numeric input, so only "
                "one may be set. Set model.bins=0 or model.basis=identity."
            )

    @property
    def is_linear(self) -> bool:
        return not self.hidden_widths and not self._target_

    @property
    def sine_frequency(self) -> float:
        return self.omega or (_SIREN_OMEGA if self.init == "siren" else 1.0)

    @property
    def residual_layer_indices(self) -> list[int]:
        """The dense layers that have a skip connection."""
        widths = self.hidden_widths if self.residual else ()
        return [index for index in range(1, len(widths)) if widths[index] == widths[index - 1]]

    @property
    def custom_code_paths(self) -> tuple[str, ...]:
        """The custom code that building this network runs."""
        if self._target_:
            return (self._target_, *find_nested_targets(self.arguments))
        return (self.activation,) if self.hidden_widths and is_import_path(self.activation) else ()

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        """Units in each hidden layer of a built-in network. A list of widths sets the depth."""
        if self.name in ("linear", "own"):
            return ()
        return self.width if isinstance(self.width, tuple) else (self.width,) * self.depth
