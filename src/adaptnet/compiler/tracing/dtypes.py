"""The graph's dtype for each of PyTorch's. A 64-bit integer is held in 32 bits, and checked."""

import torch

from adaptnet.compiler.graph import BOOL, FLOAT32, FLOAT64, INT, LoweringError

_GRAPH_DTYPES = {
    torch.bool: BOOL,
    torch.int32: INT,
    torch.int64: INT,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
}


def get_graph_dtype(dtype: torch.dtype) -> str:
    if dtype not in _GRAPH_DTYPES:
        raise LoweringError(f"it computes in {dtype}")
    return _GRAPH_DTYPES[dtype]


def get_default_float_dtype() -> str:
    """Return the dtype that PyTorch promotes integers and Python floats to."""
    return get_graph_dtype(torch.get_default_dtype())
