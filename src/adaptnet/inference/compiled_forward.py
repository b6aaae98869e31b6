"""A module's forward pass as machine code, with its rows divided among the cores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.backends.devices import get_core_count
from adaptnet.backends.equivalence.batched_comparison import are_close
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.executable import Executable
from adaptnet.compiler.graph import BATCH, LoweringError
from adaptnet.compiler.schedule import build_schedule
from adaptnet.compiler.tracing.tracer import trace_function

_TRACED_ROW_COUNT, _VERIFIED_ROW_COUNT = 23, 61
_CHUNK_SIZE, _MIN_ROWS_PER_THREAD = 192, 512


class CompiledForward:
    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        """Trace `module` on some of `rows` and verify it on others, or raise `LoweringError`."""
        x = rows[:_TRACED_ROW_COUNT].clone()
        graph = trace_function(lambda: {"z": module(x.clone())}, {"x": x}, x.dtype, batched=["x"])
        self._schedule, self._dtype = build_schedule(graph, {}), x.numpy().dtype
        if not self._schedule.can_resize_batch:
            raise LoweringError("a row's outputs depend on the other rows")
        self._executables: list[Executable] = []  # one for each thread
        self._lock = threading.Lock()
        x = rows[-_VERIFIED_ROW_COUNT:]
        expected = module(x.clone()).detach()
        self(x, (actual := torch.empty_like(expected)).numpy())
        if not are_close([actual], [expected], x.dtype):
            raise LoweringError("its compiled code gives other values than PyTorch")

    def __call__(self, rows: Tensor, out: np.ndarray) -> None:
        thread_count = max(1, min(get_core_count(), len(rows) // _MIN_ROWS_PER_THREAD))

        def run_shard(index: int) -> None:
            shard = slice(
                len(rows) * index // thread_count, len(rows) * (index + 1) // thread_count
            )
            out[shard] = self._executables[index]({"x": rows[shard]})["z"].numpy()

        with self._lock, ThreadPoolExecutor(thread_count) as pool:
            while len(self._executables) < thread_count:
                workspace, sizes = CpuWorkspace(self._dtype), {BATCH: _CHUNK_SIZE}
                self._executables.append(Executable(workspace, self._schedule, sizes, _CHUNK_SIZE))
            list(pool.map(run_shard, range(thread_count)))
