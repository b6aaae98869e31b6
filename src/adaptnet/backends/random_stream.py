"""`torch.rand`, `randn` and `randint` from a counter-based stream, in code that compiles.

An element's bits are a hash of the seed, the step, the call's index in the step, and the element's
position. So a job draws the same numbers in any pack, on any backend, and after resuming.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adaptnet.backends import dropout
from adaptnet.compiler import hashing
from adaptnet.compiler.hash_operator import mix_bits

_UNIFORM_BITS, _INTEGER_BITS = 24, 31  # as in PyTorch's float32, and an int32's positive range
_OPTIONS = {"dtype", "device", "requires_grad", "generator"}


class Purpose(IntEnum):
    LOSS = 0
    SAMPLER = 1
    EVALUATION = 2


def _hash_counters(shape: Sequence[int], stream: int) -> Tensor:
    counters = np.arange(math.prod(shape), dtype=np.uint32)
    keys = hashing.combine_hash(np.array([stream], np.uint32), counters)
    return torch.tensor(keys.view(np.int32).reshape(shape))


class RandomStream(TorchFunctionMode):
    """Replaces PyTorch's draws from its global generator. It has no effect on any other call."""

    def __init__(
        self, seed_key: Tensor, step: Tensor, position_keys: Tensor, purpose: Purpose
    ) -> None:
        """All are int32 on the CPU. `position_keys` has one for each row of the batch."""
        super().__init__()
        self._seed_key, self._step, self._position_keys = seed_key, step, position_keys
        self._purpose, self.call_count = purpose, 0

    @classmethod
    def for_step(cls, seed: int, step: int, row_count: int, purpose: Purpose) -> "RandomStream":
        """Create the stream of a job's zero-based training `step`."""
        seed_key, step_key = dropout.compute_seed_key(seed), np.uint32(step).view(np.int32)
        position_keys = torch.from_numpy(dropout.compute_position_keys([seed], row_count)[0])
        return cls(torch.tensor(seed_key), torch.tensor(step_key), position_keys, purpose)

    @classmethod
    def for_evaluation(cls, row_indices: Tensor) -> "RandomStream":
        """Every job draws the same numbers for a split's row, so that scores can be compared."""
        zero = torch.zeros((), dtype=torch.int32)
        return cls(zero, zero, mix_bits(row_indices.to(torch.int32) + 1), Purpose.EVALUATION)

    def _draw_bits(self, shape: Sequence[int], bit_count: int) -> Tensor:
        """A batch's rows have keys of their own, so that it can be computed in chunks."""
        self.call_count += 1
        row_count, *row_shape = shape or (1,)
        row_keys = self._position_keys
        if row_count != len(row_keys):
            row_keys = self._seed_key + _hash_counters([row_count], 0)
        call_key = _hash_counters((), len(Purpose) * self.call_count + self._purpose)
        row_keys = mix_bits(row_keys + mix_bits(mix_bits(self._step) + call_key))
        keys = row_keys.view(row_count, *[1] * len(row_shape)) + _hash_counters(row_shape, 1)
        return mix_bits(keys, bit_count).view(tuple(shape))

    def draw_uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._draw_bits(shape, _UNIFORM_BITS).to(dtype) * 2.0**-_UNIFORM_BITS

    def draw_normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Apply the Box–Muller transform."""
        first, second = self.draw_uniform(shape, dtype), self.draw_uniform(shape, dtype)
        return (-2 * (1 - first).log()).sqrt() * (second * (2 * math.pi)).sin()

    def draw_integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        scale = (high - low) * 2.0**-_INTEGER_BITS
        return (self._draw_bits(shape, _INTEGER_BITS).double() * scale).long() + low

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (replacement := _REPLACEMENTS.get(function)) and kwargs.get("generator") is None:
            arguments = {key: value for key, value in kwargs.items() if key not in _OPTIONS}
            try:
                draw = replacement(*args, **arguments)
            except TypeError:  # PyTorch then takes these arguments, or reports them.
                draw = None
            if draw and (result := self._run_draw(draw, kwargs)) is not None:
                return args[0].copy_(result) if function.__name__.endswith("_") else result
        return function(*args, **kwargs)

    def _run_draw(self, draw: "_Draw", options: dict[str, Any]) -> Tensor | None:
        shape, like, default_dtype, compute = draw
        dtype = options.get("dtype") or (default_dtype if like is None else like.dtype)
        is_valid = all(type(size) is int and size > 0 for size in shape) and (
            dtype in (torch.float32, torch.float64) or default_dtype is torch.int64
        )
        if not is_valid:
            return None
        device = options.get("device") or ("cpu" if like is None else like.device)
        result = compute(self, tuple(shape), dtype, device).to(device, dtype)
        return result.requires_grad_() if options.get("requires_grad") else result


# The shape, any tensor that gives the dtype and the device, the default dtype, and the computation.
_Draw = tuple[Sequence[int], Tensor | None, torch.dtype, Callable[..., Tensor]]


def _create_float_draw(
    shape: Sequence[int],
    like: Tensor | None,
    is_normal: bool,
    transform: Callable[[Tensor], Tensor] = lambda x: x,
) -> _Draw:
    def compute(
        stream: RandomStream, shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> Tensor:
        draw = stream.draw_normal if is_normal else stream.draw_uniform
        return transform(draw(shape, dtype).to(device))

    return shape, like, torch.get_default_dtype(), compute


def _parse_size(*sizes: Any, size: Any = None) -> Sequence[int]:
    if size is None and len(sizes) == 1 and not isinstance(sizes[0], int):
        (size,) = sizes
    return sizes if size is None else tuple(size)


def _create_integer_draw(
    size: Sequence[int], like: Tensor | None, *bounds: int, **named: int
) -> _Draw | None:
    names = [name for name in ("low", "high") if name not in named]
    named |= dict(zip(reversed(names), reversed(bounds), strict=False))
    low, high = named.pop("low", 0), named.pop("high", None)
    if named or not (type(low) is type(high) is int and -(2**30) <= low < high <= 2**30):
        return None
    return size, like, torch.int64, lambda stream, shape, *_: stream.draw_integers(shape, low, high)


def _replace_randint(*arguments: Any, size: Any = None, **named: int) -> _Draw | None:
    *bounds, size = arguments if size is None else (*arguments, size)
    return _create_integer_draw(tuple(size), None, *bounds, **named)


def _replace_normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> _Draw | None:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if not isinstance(std, Tensor) and std < 0:
        return None
    shape = torch.broadcast_tensors(*tensors)[0].shape if tensors else tuple(size)
    like = tensors[0] if tensors else None
    return _create_float_draw(shape, like, True, lambda z: (z * std + mean).detach())


def _replace_bernoulli(tensor: Tensor, p: Any = None) -> _Draw | None:
    if isinstance(p, int | float) and not 0 <= p <= 1:
        return None
    return _create_float_draw(
        tensor.shape, tensor, False, lambda u: u < (tensor if p is None else p)
    )


def _replace_exponential(tensor: Tensor, lambd: float = 1.0) -> _Draw | None:
    def transform(uniform: Tensor) -> Tensor:  # PyTorch never draws 0, so a logarithm is finite.
        return (-(1 - uniform).log()).clamp(min=2.0 ** -(_UNIFORM_BITS + 1)) / lambd

    return _create_float_draw(tensor.shape, tensor, False, transform) if lambd > 0 else None


_REPLACEMENTS: dict[Any, Callable[..., _Draw | None]] = {
    torch.rand: lambda *sizes, size=None: _create_float_draw(
        _parse_size(*sizes, size=size), None, False
    ),
    torch.randn: lambda *sizes, size=None: _create_float_draw(
        _parse_size(*sizes, size=size), None, True
    ),
    torch.randint: _replace_randint,
    torch.rand_like: lambda x: _create_float_draw(x.shape, x, False),
    torch.randn_like: lambda x: _create_float_draw(x.shape, x, True),
    torch.randint_like: lambda x, *bounds, **named: _create_integer_draw(
        x.shape, x, *bounds, **named
    ),
    torch.normal: _replace_normal,
    torch.bernoulli: _replace_bernoulli,
    Tensor.bernoulli: _replace_bernoulli,
    Tensor.bernoulli_: lambda x, p=0.5: _replace_bernoulli(x, p),
    Tensor.exponential_: _replace_exponential,
    Tensor.uniform_: lambda x, low=0.0, to=1.0: _create_float_draw(
        x.shape, x, False, lambda u: u * (to - low) + low
    ),
    Tensor.normal_: lambda x, mean=0.0, std=1.0: _create_float_draw(
        x.shape, x, True, lambda z: z * std + mean
    ),
}
