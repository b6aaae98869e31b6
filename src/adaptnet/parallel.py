"""Runs work that releases the GIL, such as NumPy's on large arrays, on threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

_MAX_THREAD_COUNT = 8  # Memory bandwidth limits any more.
# This keeps small inputs on the calling thread, and the temporaries far smaller than the input.
_MIN_ITEMS_PER_THREAD = 8


def count_allowed_cores() -> int:
    """Count the cores in the CPU affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each of `items`, or raise the error of the first that fails."""
    thread_count = min(len(items) // _MIN_ITEMS_PER_THREAD, _MAX_THREAD_COUNT)
    if thread_count > 1:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        thread_count = min(thread_count, int(limit) if limit.isdecimal() else count_allowed_cores())
    if thread_count <= 1:
        return list(map(function, items))
    context = copy_context()  # It holds `np.errstate`.
    with ThreadPoolExecutor(thread_count, "adaptnet") as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))


def start_in_thread[R](function: Callable[[], R]) -> Future[R]:
    """Call `function` on a new thread, which ends with the call."""
    pool = ThreadPoolExecutor(1, "adaptnet")
    future = pool.submit(copy_context().run, function)
    pool.shutdown(wait=False)
    return future
