"""Coordinates the ranks that torchrun starts for one command. The leader is rank 0."""

__lazy_modules__ = [
    "adaptnet.backends.process_group",
    "adaptnet.storage.directory_reservation",
    "torch",
    "torch.distributed",
]

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist

from adaptnet.backends.process_group import COLLECTIVE_TIMEOUT
from adaptnet.errors import UserError
from adaptnet.storage.directory_reservation import LAUNCH_ID_VARIABLE
from adaptnet.storage.lock import lock_directory


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def initialize_process_group() -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    if (world_size := get_world_size()) > 1:
        shared_store = next(dist.rendezvous("env://"))[0]
        store = dist.PrefixStore(_negotiate_attempt_id(shared_store), shared_store)
        dist.init_process_group("gloo", None, COLLECTIVE_TIMEOUT, world_size, get_rank(), store)
    os.environ[LAUNCH_ID_VARIABLE] = call_on_leader(_create_launch_id)


def _create_launch_id() -> str:
    torchrun = psutil.Process().parent() or psutil.Process()
    start_time = datetime.fromtimestamp(torchrun.create_time())
    return f"{start_time:%Y-%m-%d/%H-%M-%S}-{torchrun.pid}"


def _negotiate_attempt_id(store: Any) -> str:
    """Return an ID that all ranks share, and that changes when torchrun restarts them.

    torchrun's store outlives a restart, and a rank that reads a dead peer's address there hangs.
    Restart counts differ between nodes, so rank 0 responds to each rank's latest request instead.
    """
    token = uuid.uuid4().hex
    if get_rank():
        store.set(f"request/{get_rank()}", token)
        attempt_id = store.get(f"response/{token}").decode()
        store.add(f"joined/{attempt_id}", 1)
        return attempt_id
    while store.add(f"joined/{token}", 0) < get_world_size() - 1:
        for rank in range(1, get_world_size()):
            store.set(f"response/{store.get(f'request/{rank}').decode()}", token)
        time.sleep(0.01)
    return token


def call_on_leader[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` on rank 0, and broadcast its result, `UserError` or `OSError`."""
    if get_world_size() == 1:
        return function(*arguments)

    message: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            message = [function(*arguments), None]
        except (UserError, OSError) as error:
            message = [None, error]
    dist.broadcast_object_list(message, src=0, device=torch.device("cpu"))
    result, leader_error = message
    if leader_error is not None:
        raise leader_error
    return cast(Result, result)


def all_gather[Result](value: Result) -> list[Result]:
    """Wait for all ranks, and return their values in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def lock_directory_on_leader(directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        call_on_leader(stack.enter_context, lock_directory(directory))
        yield
