"""Replays GPU work as a CUDA graph, which takes one launch however many kernels it holds."""

from collections.abc import Callable

import torch


class CudaGraphRunner[Result]:
    """Calls `function` once, captures it on the second call, and then replays the capture.

    `function` must launch the same kernels every time, and read nothing back to the host. All calls
    must be on one stream, and not the default one. Each replay overwrites the same result.
    """

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        if not self._has_run:  # Libraries initialize on first use, which a graph cannot capture.
            self._has_run = True
            return self._function()
        if self._graph is None:
            # `torch.cuda.graph` would wait for every other pack, and empty the allocator's cache.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                self._result = self._function()
            finally:
                graph.capture_end()
            self._graph = graph
        self._graph.replay()
        return self._result
