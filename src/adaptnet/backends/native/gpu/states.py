"""The states of a pack's members in the flat layout, as views of one tensor on the device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from adaptnet.backends.native.gpu.runner import KernelRunner
from adaptnet.backends.native.update import load_moments
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.compiler.gpu.device import Arenas
from adaptnet.optim.torch_optimizers import TorchOptimizer


class DeviceStates:
    """A member's vectors are the kernel's `state_vectors`, and then its best weights."""

    def __init__(
        self,
        runner: KernelRunner,
        arenas: Arenas,
        specs: Sequence[TrainingSpec],
        states: Sequence[TrainingState],
    ) -> None:
        """Copy `states` to the device and into `arenas`, on the runner's stream."""
        self._runner, self._arenas, self._states = runner, arenas, states
        self._rule, network = specs[0].update_rules[0], specs[0].network
        self._moments = slice(1, 1 + len(self._rule.moment_names)), slice(network.trainable_size)
        self._evaluated_index = 0 if states[0].ema_weights is None else self._moments[0].stop
        vector_count = len(runner.kernel.state_vectors) + 1
        host_vectors = states[0].weights.new_zeros(len(states), vector_count, network.vector_size)
        for spec, state, vectors in zip(specs, states, host_vectors.numpy(), strict=True):
            vectors[0], vectors[-1] = state.weights.numpy(), state.best_weights.numpy()
            vectors[self._evaluated_index] = state.evaluation_weights.numpy()
            vectors[self._moments] = load_moments(spec, state).numpy()
        self._vectors = host_vectors.to(runner.device)
        for index, vector in enumerate(runner.kernel.state_vectors):
            runner.load_vector(arenas, vector, self._vectors[:, index])
        self._bind_views(range(len(states)), self._vectors, is_final=False)

    def _bind_views(self, rows: Sequence[int], vectors: Tensor, is_final: bool) -> None:
        columns = vectors[:, 0], vectors[:, -1], vectors[:, *self._moments]
        for row, weights, best_weights, moments in zip(rows, *columns, strict=True):
            state = self._states[row]
            state.weights, state.best_weights = weights, best_weights
            if not isinstance(self._rule, TorchOptimizer):
                state.moments = moments
            elif is_final:
                state.optimizer_state = _export_optimizer_state(self._rule, moments, state)
                state.fetch_optimizer_state = None
            else:
                state.fetch_optimizer_state = partial(
                    _export_optimizer_state, self._rule, moments, state
                )
        if self._evaluated_index:
            for row, average in zip(rows, vectors[:, self._evaluated_index], strict=True):
                self._states[row].ema_weights = average

    @contextmanager
    def _write_on_stream(self) -> Iterator[None]:
        """Queue writes after the running launch. Whoever reads a state then waits for them."""
        runner = self._runner
        with runner.device_module.stream(runner.stream):
            yield
        runner.device_module.current_stream(runner.device).wait_stream(runner.stream)

    def _copy_slots(
        self, slots: Mapping[int, int], first_slot: int, targets: Mapping[int, int]
    ) -> None:
        """Copy from each row's slot. `targets` maps each state vector's index to a row's."""
        runner, kernel = self._runner, self._runner.kernel
        with self._write_on_stream():
            pairs = np.array([list(slots), list(slots.values())]) + np.array([[0], [first_slot]])
            rows, slot_indices = runner.upload(pairs)[..., None]
            for source, target in targets.items():
                flat, native = runner.get_positions(kernel.state_vectors[source])
                stored = self._arenas.get_view(kernel.state_slots[source])
                self._vectors[:, target][rows, flat] = stored[rows, slot_indices, native]

    def load_slots(self, slots: Mapping[int, int], first_slot: int) -> None:
        indices = range(len(self._runner.kernel.state_vectors))
        self._copy_slots(slots, first_slot, dict(zip(indices, indices, strict=True)))

    def store_best_slots(self, slots: Mapping[int, int], first_slot: int) -> None:
        self._copy_slots(slots, first_slot, {self._evaluated_index: -1})

    def _fetch_rows(self, vectors: Tensor, rows: Sequence[int]) -> Tensor:
        with self._runner.device_module.stream(self._runner.stream):
            return vectors[self._runner.upload(np.array(rows))].cpu()

    def fetch_evaluation_weights(self, rows: Sequence[int]) -> Tensor:
        return self._fetch_rows(self._vectors[:, self._evaluated_index], rows)

    def move_to_host(self, rows: Sequence[int]) -> None:
        self._bind_views(rows, self._fetch_rows(self._vectors, rows), is_final=True)


def _export_optimizer_state(
    rule: TorchOptimizer, moments: Tensor, state: TrainingState
) -> dict[str, Any]:
    return rule.export_state(moments.cpu(), state.step_count)
