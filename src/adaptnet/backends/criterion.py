"""What training minimizes, and the form in which a module and an objective get their rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.config import Config
from adaptnet.data import Encoder
from adaptnet.errors import UserError
from adaptnet.models.losses import Loss
from adaptnet.models.raw_tensors import flatten_output, restore_tensor

LOSS = "loss"
_KEY = "trainer.objective"


@dataclass(frozen=True)
class Criterion:
    loss: Loss
    config: Config
    encoder: Encoder
    term_names: tuple[str, ...] | None = None  # of the objective, but `LOSS`; None until probed

    @property
    def objective(self) -> str | None:
        """The import path of `trainer.objective`, which replaces the loss."""
        return self.config.trainer.objective

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.precision)

    def create_objective(self) -> "Objective | None":
        return Objective(self) if self.objective else None

    def restore_inputs(self, x: Tensor) -> Tensor:
        """Give raw rows their own dtype and shape. A built-in network takes flat floats."""
        if (row_format := self.encoder.input_format) is None:
            return x
        if not self.config.model._target_:
            x = x.reshape(len(x), -1).to(self.dtype)
        else:
            x = restore_tensor(x, row_format, self.dtype)
        return x.requires_grad_() if row_format.requires_grad and not x.requires_grad else x

    def flatten_targets(self, y: Tensor) -> Tensor:
        """Return targets as a loss takes them: (rows,) class indices, or (rows, K) floats."""
        if self.encoder.target_format is None:
            return y
        if self.encoder.task == "classification" and self.encoder.output_count > 1:
            return y.reshape(len(y)).long()
        return y.reshape(len(y), -1).to(self.dtype)

    def compute_outputs(self, network: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        """Return the network's (rows, outputs) predictions."""
        x, shape = self.restore_inputs(x), (len(x), self.encoder.output_count)
        with custom_code.wrap_custom_code_errors("the model's forward pass"):
            output = flatten_output(network(x), len(x), self.encoder)
        if not isinstance(output, Tensor) or output.shape != shape:
            raise UserError(
                f"The model must map inputs of {tuple(x.shape)} to outputs of (batch, n_out), here "
                f"{shape}, got {_format_shape_or_type(output)}. Any other needs a {_KEY}."
            )
        return output.to(self.dtype)


class Objective:
    """`trainer.objective`, with its `arguments`."""

    def __init__(self, criterion: Criterion) -> None:
        self._criterion, self._path = criterion, str(criterion.objective)
        self.term_names = criterion.term_names
        settings = criterion.config.trainer.objective_arguments
        self.arguments = custom_code.instantiate_arguments(settings, f"{_KEY}_arguments")
        self._function = custom_code.bind_function(
            _KEY, self._path, "network, x, y", self.arguments
        )

    def compute_terms(self, network: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        criterion, encoder = self._criterion, self._criterion.encoder
        if encoder.target_format:
            y = restore_tensor(y, encoder.target_format, criterion.dtype)
        x, targets = criterion.restore_inputs(x), y if encoder.has_targets else None
        with custom_code.wrap_custom_code_errors(f"{_KEY}={self._path}"):
            result = self._function(network, x, targets, **self.arguments)
        terms = result if isinstance(result, Mapping) else {LOSS: result}
        if LOSS not in terms:
            self._raise_error(
                f"must return a dictionary with the key 'loss', got the keys {list(terms)}"
            )
        names = [name for name in terms if name != LOSS]
        if (expected := self.term_names) is not None and set(names) != set(expected):
            self._raise_error(
                f"must return the same keys in every step and in evaluation, got {list(terms)} "
                f"after {[LOSS, *expected]}"
            )
        return {
            name: self._convert_term(name, terms[name]) for name in (LOSS, *(expected or names))
        }

    def _convert_term(self, name: Any, value: Any) -> Tensor:
        if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
            self._raise_error(
                f"must name its terms with letters, digits and underscores, got {name!r}"
            )
        if name != LOSS and isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64)
        if not isinstance(value, Tensor) or value.numel() != 1:
            subject = "" if name == LOSS else f" as {name!r}"
            actual = _format_shape_or_type(value)
            self._raise_error(
                f"must return a tensor of one number{subject}, got {actual}. End it with a mean"
            )
        return value.reshape(()).to(self._criterion.dtype)

    def _raise_error(self, requirement: str) -> NoReturn:
        raise UserError(f"{custom_code.format_definition(_KEY, self._path)} {requirement}.")


def _format_shape_or_type(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else type(value).__name__
