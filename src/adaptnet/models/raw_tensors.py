"""Restores the dtype and the shape of raw rows, which are stored as flat rows of floats."""

from typing import Any

import torch
from torch import Tensor, nn

from adaptnet.data import Encoder
from adaptnet.data.source import TensorFormat


def restore_tensor(rows: Tensor, row_format: TensorFormat, float_dtype: torch.dtype) -> Tensor:
    """`rows` may be flat, or already have the format."""
    dtype = getattr(torch, row_format.dtype) if row_format.dtype else float_dtype
    return rows.reshape(len(rows), *row_format.shape).to(dtype)


def flatten_output(output: Any, row_count: int, encoder: Encoder) -> Any:
    """Return a raw module's `output` as (rows, outputs), if it has the shape of the targets."""
    shapes = [(row_count, *encoder.target_format.shape)] if encoder.target_format else []
    is_like_targets = isinstance(output, Tensor) and output.shape in shapes
    return output.reshape(row_count, -1) if is_like_targets else output


class FlatModule(nn.Module):
    """A raw module as a function of flat rows."""

    def __init__(self, module: nn.Module, encoder: Encoder) -> None:
        super().__init__()
        self.module, self._encoder, self.training = module, encoder, module.training

    def forward(self, rows: Tensor) -> Any:
        assert self._encoder.input_format
        x = restore_tensor(rows, self._encoder.input_format, rows.dtype)
        if self._encoder.input_format.requires_grad and not x.requires_grad:
            x = x.detach().requires_grad_()
        output = self.module(x)
        if not self._encoder.has_predictions:
            return output
        return flatten_output(output, len(rows), self._encoder)
