"""Random streams that depend on a job's seed alone, and the global generators of custom code."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch

from adaptnet.models.state.codec import CPU, Codec, Encoded

# One job at a time may use the global generators, or change the globals of custom code.
global_state_lock = threading.RLock()


def create_generator(purpose: Literal["weights", "order"], seed: int) -> np.random.Generator:
    return np.random.default_rng([ord(purpose[0]), seed])


def derive_seed(seed: int, *counters: int) -> int:
    return int(np.random.SeedSequence([seed, *counters]).generate_state(1, np.uint64)[0] >> 1)


def get_global_generators(device: torch.device = CPU) -> dict[str, Any]:
    generators = {
        "Python": random.seed.__self__,  # type: ignore[attr-defined]
        "NumPy": np.random.mtrand._rand,
        "PyTorch": torch.default_generator,
    }
    if device.type == "cuda":
        torch.cuda.init()
        generators["CUDA"] = torch.cuda.default_generators[device.index]
    return generators


def capture_generators(device: torch.device = CPU) -> dict[str, Encoded]:
    """Return the state of each global generator, as plain data."""
    return {name: Codec().encode(item) for name, item in get_global_generators(device).items()}


def restore_generators(states: Mapping[str, Encoded], device: torch.device = CPU) -> None:
    for name, generator in get_global_generators(device).items():
        if name in states:
            Codec().decode(states[name], generator)


@contextmanager
def seed_global_generators(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which custom code draws from, and restore them on exit."""
    candidates = get_global_generators(device).values()
    generators = [item for item in candidates if isinstance(item, torch.Generator)]
    with global_state_lock:
        torch_states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)
