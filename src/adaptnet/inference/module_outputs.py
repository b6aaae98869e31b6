"""The outputs of a module that only its objective can score: any tensor, tuple or dictionary."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from adaptnet.custom_code import CustomCodeError
from adaptnet.errors import UserError

_PROBE_ROW_COUNTS = (3, 7)
_CHUNK_ELEMENTS = 2**24  # of the widest layer's activations
_TO_TORCH_HINT = "In Python, call the module from to_torch() as trainer.objective does."


def require_single_input(module: nn.Module) -> None:
    """Raise unless `module(x)` is a valid call."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(None)
        actual = "is not defined" if type(module).forward is nn.Module.forward else None
    except TypeError:
        actual = f"takes ({', '.join(signature.parameters)})"
    if actual:
        raise UserError(
            f"This model has no output for x alone, since {type(module).__name__}.forward "
            f"{actual}. {_TO_TORCH_HINT}"
        )


class ModuleOutputs:
    """Runs a module on encoded rows, and names a flat column for each value that a row has."""

    def __init__(
        self,
        module: nn.Module,
        example_row: Tensor,
        max_width: int,
        wrap_errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._module, self._dtype = module.requires_grad_(False), example_row.dtype
        self._chunk_size, self._wrap_errors = max(1, _CHUNK_ELEMENTS // max_width), wrap_errors
        try:
            with torch.random.fork_rng(devices=[]):
                probes = [self._call_module(example_row.repeat(n, 1)) for n in _PROBE_ROW_COUNTS]
        except CustomCodeError as error:
            raise UserError(f"The model fails on x as it is. {_TO_TORCH_HINT}\n{error}") from error
        paths, leaves = zip(*pytree.tree_leaves_with_path(probes[0]), strict=True)
        # False for a leaf that describes the whole batch, such as a penalty.
        self.has_rows = [
            all(map(_has_rows, pair, _PROBE_ROW_COUNTS))
            for pair in zip(leaves, pytree.tree_leaves(probes[1]), strict=True)
        ]
        self.names = list(map(_format_path, paths))
        self.column_names = [
            name if leaf[0].numel() == 1 else f"{name}_{index + 1}"
            for name, leaf in compress(zip(self.names, leaves, strict=True), self.has_rows)
            for index in range(leaf[0].numel())
        ]

    def _call_module(self, rows: Tensor) -> Any:
        with self._wrap_errors(), torch.enable_grad():
            return pytree.tree_map_only(Tensor, Tensor.detach, self._module(rows))

    def compute_arrays(self, encoded: np.ndarray) -> Any:
        """Return the module's output for (N, D) `encoded` rows, with an array for each tensor."""
        rows = torch.tensor(encoded, dtype=self._dtype)
        chunks = rows.split(self._chunk_size) if all(self.has_rows) else [rows]
        outputs = list(map(self._call_module, chunks))
        output = pytree.tree_map(lambda *x: torch.cat(x), *outputs) if outputs[1:] else outputs[0]
        return pytree.tree_map_only(Tensor, Tensor.numpy, output)

    def require_columns(self) -> list[str]:
        if not self.column_names:
            raise UserError(
                "This model's output has no tensor whose first dimension is the batch, so it has "
                "no columns. In Python, predict(rows) returns it as it is."
            )
        return self.column_names

    def flatten_module(self, module: nn.Module) -> nn.Module:
        """Return `module`, or another of its kind, with an output of (N, `column_names`)."""
        self.require_columns()
        return _ColumnModule(module, self.has_rows)


class _ColumnModule(nn.Module):
    def __init__(self, module: nn.Module, has_rows: list[bool]) -> None:
        super().__init__()
        self.module, self._has_rows, self.training = module, has_rows, module.training

    def forward(self, rows: Tensor) -> Tensor:
        with torch.enable_grad():
            leaves = compress(pytree.tree_leaves(self.module(rows)), self._has_rows)
        return torch.cat([leaf.reshape(len(rows), -1).to(rows.dtype) for leaf in leaves], 1)


def _has_rows(leaf: Any, row_count: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[:1] == (row_count,) and not leaf.is_complex()


def _format_path(path: tuple[Any, ...]) -> str:
    """Return `output`, `output2` for a tuple's second item, or the key in a dictionary."""
    parts = [
        f"output{key.idx + 1}"
        if isinstance(key, pytree.SequenceKey)
        else str(key.key if isinstance(key, pytree.MappingKey) else key.name)
        for key in path
    ]
    return "_".join(parts) or "output"
