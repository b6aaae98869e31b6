"""Compiles a module's loss, gradients and buffers, and compares them with eager PyTorch."""

import copy

import numpy as np
import torch

from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.executable import Executable
from adaptnet.compiler.graph import BATCH
from adaptnet.compiler.schedule import build_schedule
from adaptnet.compiler.tracing.tracer import trace_function

GUARD_BYTES = 256


class GuardedWorkspace(CpuWorkspace):
    """Surrounds each allocation with guard zones, and fills intermediate results with NaN."""

    def __init__(self, *arguments):
        self.guards = []
        super().__init__(*arguments)

    def allocate_zeros(self, *shape, dtype=None):
        zeros = np.zeros(shape, dtype or self.dtype)
        block = super().allocate_zeros(zeros.nbytes + 2 * GUARD_BYTES, dtype=np.uint8)
        self.guards += [block[:GUARD_BYTES], block[-GUARD_BYTES:]]
        self.guards[-1][:] = self.guards[-2][:] = 0xFF
        return block[GUARD_BYTES:-GUARD_BYTES].view(zeros.dtype).reshape(shape)

    def get_scratch_bytes(self, key, byte_count):
        memory = super().get_scratch_bytes(key, byte_count)
        if key not in self.poisoned_keys:
            self.poisoned_keys |= {key}
            memory[:] = 0xFF
        return memory

    poisoned_keys = frozenset()


def bind_step(module, objective, x, y):
    """Return a training step on a copy of `module`, and its inputs by name."""
    module, x, y = copy.deepcopy(module), x.clone(), y.clone()
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}

    def run_step():
        loss = objective(module, x, y)
        gradients = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
        names = [f"gradient of {name}" for name in trainable]
        return {
            "loss": loss,
            **dict(zip(names, gradients, strict=True)),
            **dict(module.named_buffers()),
        }

    return run_step, {
        "x": x,
        "y": y,
        **dict(module.named_parameters()),
        **dict(module.named_buffers()),
    }


def compile_step(module, objective, batch):
    graph = trace_function(
        *bind_step(module, objective, *batch), batch[0].dtype, batched=("x", "y")
    )
    return build_schedule(graph, {})


def run_compiled_step(schedule, module, batch, thread_count=1, max_chunk_size=32):
    workspace = GuardedWorkspace(batch[0].numpy().dtype, thread_count)
    inputs = bind_step(module, None, *batch)[1]
    try:
        outputs = Executable(workspace, schedule, {BATCH: len(batch[0])}, max_chunk_size)(inputs)
    finally:
        workspace.close()
    assert all((guard == 0xFF).all() for guard in workspace.guards)
    return inputs | outputs


def assert_matches_eager(
    module, objective, traced_batch, batch, tolerance=1e-9, runners=(run_compiled_step,)
):
    """Trace on one batch, and compare on another, with errors relative to the largest gradient."""
    schedule = compile_step(module, objective, traced_batch)
    expected = bind_step(module, objective, *batch)[0]()
    scale = max(x.abs().max().item() for name, x in expected.items() if name.startswith("gradient"))
    for actual in (run(schedule, module, batch) for run in runners):
        for name, tensor in expected.items():
            floor = tolerance * (scale if name.startswith("gradient") else 1e-3)
            torch.testing.assert_close(
                actual[name].to(tensor.dtype),
                tensor,
                rtol=tolerance,
                atol=floor,
                msg=lambda m, name=name: f"{name}: {m}",
            )
    return schedule
