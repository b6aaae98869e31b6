"""A pack that keeps a GPU busy while the host records, logs and saves."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from adaptnet.backends.batched.pack import Pack
from adaptnet.backends.batched.stepper import PackStepper
from adaptnet.backends.device_tables import get_device_table
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState

# A GPU's step takes as long for a few members as for one. A smaller pack must also capture its
# graphs again, so it pays only once it halves the work, and that work is more than launches.
_REPACK_ACTIVE_FRACTION = 0.5
_MIN_REPACK_SAVINGS = 5e7  # weights times examples, in a step

# Streams are reused, since PyTorch never frees the cuBLAS workspace that each one allocates.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class LookaheadPack(Pack):
    """Trains on its own stream, one epoch ahead of its members' states.

    At the end of each epoch the device copies the weights and moments aside, and starts the next.
    The states are views of those copies, which the host reads on its own stream. An epoch that
    runs after a member has stopped is discarded.

        the pack's stream:  epoch 1, copy 1, epoch 2,            copy 2, epoch 3, ...
        the host:                            record and save 1,          record and save 2, ...
    """

    def __init__(
        self,
        specs: Sequence[TrainingSpec],
        states: Sequence[TrainingState],
        context: ExecutionContext,
        stepper_class: type[PackStepper],
    ) -> None:
        spec, device, on_gpu = specs[0], context.device, context.device.type == "cuda"
        use_cuda_graph = on_gpu and spec.config.trainer.cuda_graph
        super().__init__(specs, states, context, stepper_class, use_cuda_graph)
        ema_weights = None if self.ema_weights is None else self.ema_weights.clone()
        self._bind_state_views(self.weights.clone(), self.moments.clone(), ema_weights)
        # Held, so that they are not copied to the device again for each member that finishes.
        self._tables = [get_device_table(specs, split, device) for split in spec.dataset.splits]

        self._device_module = torch.get_device_module(device)
        self._host_stream = self._device_module.current_stream(device)
        self._stream = _acquire_stream(device) if on_gpu else self._host_stream
        self._copy_event = self._device_module.Event()
        shape = (len(specs), len(spec.history_columns))
        self._scores = torch.empty(shape, dtype=torch.float64, pin_memory=on_gpu)
        self._pending_scores: Tensor | None = None
        self._is_copying = False

    def poll_scores(self) -> list[list[float]] | None:
        if not self._is_copying:
            self._queue_copy_and_next_epoch()
        self._is_copying = not self._copy_event.query()
        return None if self._is_copying else self._scores.tolist()

    def _queue_copy_and_next_epoch(self) -> None:
        self._stream.wait_stream(self._host_stream)  # which may still be reading the last copy
        with self._device_module.stream(self._stream):
            scores = self.train_epoch() if self._pending_scores is None else self._pending_scores
            self.weights.copy_(self.buffers.weights)
            self.moments.copy_(self.buffers.moments)
            if self.ema_weights is not None and self.buffers.ema_weights is not None:
                self.ema_weights.copy_(self.buffers.ema_weights)
            self._scores.copy_(scores, non_blocking=True)
            self._copy_event.record(self._stream)
            last_epoch = max(self.specs[slot].total_epochs for slot in self.active_states)
            self._pending_scores = self.train_epoch() if self.epoch < last_epoch else None

    def should_shrink(self) -> bool:
        spec, stopped_count = self.specs[0], len(self.specs) - len(self.active_states)
        return (
            not self.stepper.skips_inactive_members
            and len(self.active_states) <= _REPACK_ACTIVE_FRACTION * len(self.specs)
            and stopped_count * spec.network.vector_size * spec.batch_size >= _MIN_REPACK_SAVINGS
        )

    def close(self) -> None:
        self._copy_event.record(self._stream)
        self._copy_event.synchronize()
        if self.weights.is_cuda:
            _idle_streams[self._stream.device].append(self._stream)
        super().close()


def _acquire_stream(device: torch.device) -> torch.cuda.Stream:
    try:
        return _idle_streams[device].pop()
    except IndexError:
        return torch.cuda.Stream(device)
