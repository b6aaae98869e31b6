"""Runs a model's forward pass: in PyTorch, or compiled once enough rows repay the compilation."""

__lazy_modules__ = ["adaptnet.inference.compiled_forward"]

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.compiler.graph import LoweringError
from adaptnet.compiler.runtime.warm_up import get_jit_unsupported_reason
from adaptnet.inference.compiled_forward import CompiledForward

_CHUNK_ELEMENTS = 2**19  # of the widest layer's activations, in PyTorch
_MIN_CHUNK_ROWS = 64
# Compiling takes about as long as PyTorch takes for this many products of a weight and a row.
_MIN_COMPILED_ROW_COUNT, _MIN_COMPILED_MULTIPLICATIONS = 4096, 5e8
_GRADIENT_CHUNK_ELEMENTS = 2**26  # rows × weights, since all activations stay in memory
_MIN_GRADIENT_CHUNK_ROWS = 256
_MAX_FLOAT32_INPUT = 1e6  # A larger encoded value could overflow in a layer.


class NotDifferentiableError(Exception):
    """Autograd cannot differentiate a custom module with respect to its inputs."""


class ForwardPass:
    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        max_width: int,
        can_compile: bool,
        gradient_dtype: torch.dtype,
    ) -> None:
        """`can_compile` is whether training found the module free of Python state."""
        self._module, self._dtype = module.to(dtype).requires_grad_(False), dtype
        self._chunk_size = max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // max_width)
        self.weight_count = sum(parameter.numel() for parameter in module.parameters())
        self._can_compile, self._row_count = can_compile, 0
        self._gradient_dtype = gradient_dtype
        self._compiled: CompiledForward | None = None

    def __call__(self, encoded: np.ndarray, out: np.ndarray) -> None:
        self._row_count += len(encoded)
        is_worthwhile = self._row_count * self.weight_count >= _MIN_COMPILED_MULTIPLICATIONS
        is_worthwhile &= (
            self._row_count >= _MIN_COMPILED_ROW_COUNT and len(encoded) >= _MIN_CHUNK_ROWS
        )
        if self._can_compile and is_worthwhile and not get_jit_unsupported_reason():
            try:
                rows = torch.from_numpy(np.array(encoded, np.float64)).to(self._dtype)
                with convert_to_lowering_error():
                    self._compiled = self._compiled or CompiledForward(self._module, rows)
                    return self._compiled(rows, out)
            except LoweringError:  # PyTorch then raises any error that the rows cause.
                self._can_compile = False
        for start in range(0, len(encoded), self._chunk_size):
            chunk = slice(start, start + self._chunk_size)
            rows = torch.from_numpy(np.array(encoded[chunk], np.float64))
            out[chunk] = self._module(rows.to(self._dtype)).detach().numpy()

    def select_gradient_dtype(self, encoded: np.ndarray) -> type[np.floating]:
        """Return the dtype that `compute_gradients` needs for rows like `encoded`."""
        is_small = np.abs(encoded).max() < _MAX_FLOAT32_INPUT
        dtype = self._gradient_dtype if is_small else self._dtype
        return np.float32 if dtype == torch.float32 else np.float64

    @cached_property
    def _gradient_module(self) -> nn.Module:
        return copy.deepcopy(self._module).to(self._gradient_dtype)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def compute_gradients(
        self, encoded: np.ndarray, compute_scores: Callable[[Tensor, slice], Tensor]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, T) scores and their (N, T, D) gradients with respect to `encoded`.

        Args:
            encoded: The (N, D) inputs, in the dtype from `select_gradient_dtype`.
            compute_scores: A function of a chunk's outputs and its slice of the rows.
        """
        inputs = torch.from_numpy(encoded)
        module = self._module if inputs.dtype == self._dtype else self._gradient_module
        all_scores, all_gradients = [], []
        chunk_size = _GRADIENT_CHUNK_ELEMENTS // (self.weight_count + 1)
        chunk_size = min(self._chunk_size, max(_MIN_GRADIENT_CHUNK_ROWS, chunk_size))
        for start in range(0, len(encoded), chunk_size):
            chunk = slice(start, start + chunk_size)
            x = inputs[chunk].detach().requires_grad_()
            try:
                scores = compute_scores(module(x.clone()), chunk)
                gradients = [torch.autograd.grad(s, x, retain_graph=True)[0] for s in scores.sum(0)]
            except RuntimeError as error:
                raise NotDifferentiableError from error
            all_scores.append(scores.detach())
            all_gradients.append(
                torch.stack(gradients, 1) if gradients[1:] else gradients[0][:, None]
            )
        gradient = torch.cat(all_gradients) if all_gradients[1:] else all_gradients[0]
        if not gradient.sum().isfinite():
            raise NotDifferentiableError
        return torch.cat(all_scores).numpy(), gradient.numpy()
