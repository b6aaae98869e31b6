"""The conditions for capturing a step in a CUDA graph, checked without a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_helpers import CPU, create_config, create_dataset

from adaptnet.backends.batched.autograd import AutogradStepper
from adaptnet.backends.batched.pack import Pack
from adaptnet.backends.bound_kernels import run_kernels
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.activations import ACTIVATIONS

CASES = [
    (["regression", "binary", "multiclass"][i % 3], name, ["sgd", "adam", "adamw"][i // 2 % 3])
    for i, name in enumerate(ACTIVATIONS)
]
parametrize_cases = pytest.mark.parametrize(("kind", "activation", "optimizer"), CASES)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        """Rerun the operations as a CUDA graph does, with each result at its recorded address."""
        for operation, args, kwargs, recorded in self.calls:
            with torch.no_grad():
                result = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

    def get_signature(self):
        def get_layout(x):
            return (x.shape, x.stride()) if isinstance(x, torch.Tensor) else x

        return [(call[0], [get_layout(x) for x in tree_leaves(call[1:])]) for call in self.calls]


def create_pack(kind, activation, optimizer, dtype="float32", device=CPU):
    """Create a pack of two members, of which one has dropout, clipping and weight decay."""
    shared = {
        "model__activation": activation,
        "optimizer__name": optimizer,
        "optimizer__schedule": "cosine",
        "trainer__class_weight": None if kind == "regression" else "balanced",
        "trainer__dtype": dtype,
    }
    options = {"model__dropout": 0.2, "optimizer__clip_norm": 0.5, "optimizer__weight_decay": 0.1}
    configs = [create_config(seed=0, **shared), create_config(seed=1, **shared, **options)]
    dataset = create_dataset(configs[0], kind)
    specs = [TrainingSpec(config, dataset) for config in configs]
    states = [spec.create_initial_state() for spec in specs]
    return Pack(specs, states, ExecutionContext(device), AutogradStepper)


def record_kernels(kernels):
    with Recording() as recording:
        run_kernels(kernels)
    return recording


@pytest.mark.parametrize(("kind", "activation", "optimizer"), CASES[:4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_launch_identical_kernels_without_host_reads(kind, activation, optimizer, dtype):
    pack = create_pack(kind, activation, optimizer, dtype)
    pack.start_epoch()
    first, second = (record_kernels(pack.stepper.step_kernels) for _ in range(2))
    assert first.get_signature() == second.get_signature()
    assert torch.ops.aten._local_scalar_dense.default not in {call[0] for call in first.calls}


@parametrize_cases
def test_replayed_step_matches_direct_training(kind, activation, optimizer):
    direct, replayed = (create_pack(kind, activation, optimizer, "float64") for _ in range(2))
    state = [replayed.weights, replayed.moments, replayed.stepper.updater.steps_taken]
    initial_state = [tensor.clone() for tensor in state]
    full_step = record_kernels(replayed.stepper.step_kernels)
    partial_step = record_kernels(replayed.stepper.partial_batch_kernels)
    for tensor, initial in zip(state, initial_state, strict=True):
        tensor.copy_(initial)

    for _ in range(3):
        direct.train_epoch()
        replayed.start_epoch()
        for recording in [full_step] * 4 + [partial_step]:
            recording.replay()
        replayed.epoch += 1
    torch.testing.assert_close(replayed.weights, direct.weights, rtol=0, atol=1e-12)


@parametrize_cases
def test_epoch_runs_on_the_meta_device(kind, activation, optimizer):
    """Meta tensors have no values, so a stray CPU tensor or a read by the host raises."""
    pack = create_pack(kind, activation, optimizer, device=torch.device("meta"))
    calls = record_kernels(pack.stepper.step_kernels).calls
    assert all(x.is_meta for x in tree_leaves(calls) if isinstance(x, torch.Tensor) and x.ndim)
    scores = pack.train_epoch()
    pack.store_best_weights([1])
    assert scores.is_meta
    assert scores.shape == (2, len(pack.specs[0].history_columns))
