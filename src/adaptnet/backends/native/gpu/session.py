"""Trains a pack's members together, each on one thread block."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import torch

from adaptnet.backends.native.errors import fall_back_on_failure
from adaptnet.backends.native.gpu.emulation import get_emulation_mode
from adaptnet.backends.native.gpu.kernel import get_scoring_variants
from adaptnet.backends.native.gpu.pack import BlockPack
from adaptnet.backends.native.gpu.runner import KernelRunner
from adaptnet.backends.native.update import get_program_key
from adaptnet.backends.protocol import EpochResult, Session, SplitScores
from adaptnet.compiler.gpu.cuda import get_cuda_device
from adaptnet.compiler.gpu.device import Device
from adaptnet.compiler.gpu.emulator import EmulatedDevice


def get_device(device: torch.device) -> Device:
    if device.type == "cuda":
        return get_cuda_device(device)
    return EmulatedDevice(is_reversed=get_emulation_mode() == "reversed")


class GpuSession(Session):
    """Members that need other code, or resume at another step, are in separate `BlockPack`s."""

    can_rewind = True

    def __post_init__(self) -> None:
        super().__post_init__()
        device = get_device(self.context.device)
        self.target, self._runners = device.target, list[KernelRunner]()  # one for each member
        data_keys = {
            dataset: (tuple(get_scoring_variants(spec)), dataset.encoder.feature_count)
            for dataset, spec in {spec.dataset: spec for spec in self.specs}.items()
        }
        runners: dict[Hashable, KernelRunner] = {}
        for spec in self.specs:
            if (key := (get_program_key(spec), data_keys[spec.dataset])) not in runners:
                with fall_back_on_failure(spec):
                    runners[key] = KernelRunner(spec, device, key)
            self._runners.append(runners[key])
        self._packs: dict[BlockPack, list[int]] = {}  # with the member index of each row
        self._rows: dict[int, tuple[BlockPack, int]] = {}  # by member index

    def _create_packs(self) -> None:
        groups = defaultdict(list)
        for index in self.active_indices:
            groups[self._runners[index], self.states[index].step_count].append(index)
        for (runner, _), indices in groups.items():
            pack = BlockPack(
                runner, [self.specs[i] for i in indices], [self.states[i] for i in indices]
            )
            self._packs[pack] = indices
            self._rows |= {index: (pack, row) for row, index in enumerate(indices)}

    def _poll_packs(self) -> bool:
        """Return whether all have results, so that a checkpoint or Ctrl-C saves every member."""
        if not self._packs:
            self._create_packs()
        return all([pack.poll() for pack in self._packs if pack.active_rows])  # noqa: C419

    def list_next_indices(self) -> Collection[int]:
        return self.active_indices if self._poll_packs() else ()

    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        if not self._poll_packs():
            return []
        return [
            EpochResult(indices[row], epoch, history_rows)
            for pack, indices in self._packs.items()
            if pack.active_rows
            for row, epoch, history_rows in pack.serve_epochs(max_evaluation_count)
        ]

    def _group_rows(self, indices: Iterable[int]) -> dict[BlockPack, dict[int, int]]:
        """Return the member index of each row, by pack. Members that are in none are omitted."""
        groups: defaultdict[BlockPack, dict[int, int]] = defaultdict(dict)
        for index in filter(self._rows.__contains__, indices):
            pack, row = self._rows[index]
            groups[pack][row] = index
        return groups

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        for pack, indices in self._group_rows(row_indices).items():
            pack.store_best_weights({row: row_indices[index] for row, index in indices.items()})

    def release_members(self, indices: Sequence[int]) -> None:
        super().release_members(indices)
        for pack, rows in self._group_rows(indices).items():
            pack.release_members(list(rows))

    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        scores: dict[int, SplitScores] = {}
        for runner in dict.fromkeys(self._runners[index] for index in indices):
            group = [index for index in indices if self._runners[index] is runner]
            specs = [self.specs[index] for index in group]
            weights = torch.stack([self.states[index].best_weights for index in group])
            splits = list(specs[0].dataset.splits)
            scores |= zip(group, runner.score_weights(specs, weights, splits), strict=True)
        if self._packs:  # The device is idle now, and the caller has files to write.
            self._poll_packs()
        return [scores[index] for index in indices]

    def close(self) -> None:
        for runner in dict.fromkeys(self._runners):  # A launch may still be reading its tables.
            (event := runner.device_module.Event()).record(runner.stream)
            event.synchronize()
        self._packs, self._rows, self._runners = {}, {}, []
