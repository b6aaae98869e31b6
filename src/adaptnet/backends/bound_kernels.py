"""Operations bound once to fixed buffers, so that a step is a list of calls without arguments."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

Kernel = Callable[[], object]


def run_kernels(kernels: Iterable[Kernel]) -> None:
    for kernel in kernels:
        kernel()


def bind_index_select(source: Tensor, dim: int, index: Tensor, out: Tensor) -> Kernel:
    """Bind `torch.index_select`. The values in `index` may change between calls."""
    return partial(torch.index_select, source, dim, index, out=out)
