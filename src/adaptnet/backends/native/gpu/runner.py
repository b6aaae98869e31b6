"""A loaded kernel with its data: it fills members' arenas, and scores their weights."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.batches import create_row_order
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.native.batch_loader import Settings, SplitTables
from adaptnet.backends.native.errors import fall_back_on_failure
from adaptnet.backends.native.gpu.kernel import StepFlag, TrainingKernel
from adaptnet.backends.native.gpu.rows import DeviceRows
from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.native.results import compute_metrics, get_result_slices
from adaptnet.backends.native.verification import verify_once
from adaptnet.backends.protocol import SplitScores
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.gpu.device import Arenas, Device, upload_array
from adaptnet.compiler.graph import LoweringError
from adaptnet.compiler.tracing.tracer import VIOLATION_REASON


class _DeviceSplit(NamedTuple):
    tables: SplitTables
    x: Tensor
    labels: Tensor
    block_size: int  # the rows that are scored together


class KernelRunner:
    """Serves members that can run the same code, on a stream of its own."""

    def __init__(self, spec: TrainingSpec, device: Device, key: Hashable) -> None:
        self.device = device.torch_device
        if spec.config.trainer.objective_arguments:  # Planning verified only one of its values.
            verify_once(spec)
        self.kernel = kernel = spec.dataset.get_cached(
            (spec.pack_key, key, device.limits), lambda: TrainingKernel.build(spec, device.limits)
        )
        self.launcher = device.load_kernel(kernel.code)
        self.device_module = torch.get_device_module(self.device)
        self.stream: Any = (
            torch.cuda.Stream(self.device) if self.device.type == "cuda" else torch.cpu.Stream()
        )
        self._splits: dict[tuple[EncodedDataset, str], _DeviceSplit] = {}
        self._row_orders: dict[tuple[int, int], Tensor] = {}  # by seed and row count

        # The position of each weight in the flat layout, and in the kernel's.
        positions = np.full(spec.network.vector_size, -1)
        kernel.scoring.layout.copy_to_flat(np.arange(kernel.scoring.layout.size), positions)
        flat_positions = np.flatnonzero(positions >= 0)
        self._positions = torch.from_numpy(np.stack([flat_positions, positions[flat_positions]]))
        self._positions = self._positions.to(self.device)
        self._trainable_count = np.searchsorted(flat_positions, spec.network.trainable_size)

    def upload(self, array: np.ndarray) -> Tensor:
        return upload_array(array, self.device)

    def get_positions(self, vector: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the flat and the native positions of the elements of a kernel's `vector`."""
        has_buffers = len(vector) == self.kernel.scoring.layout.size
        flat, native = self._positions[:, : None if has_buffers else self._trainable_count]
        return flat, native

    def load_vector(self, arenas: Arenas, vector: np.ndarray, flat_rows: Tensor) -> None:
        flat, native = self.get_positions(vector)
        arenas.get_view(vector)[:, native] = flat_rows[:, flat]

    def _get_split(self, spec: TrainingSpec, split: str) -> _DeviceSplit:
        if (key := (spec.dataset, split)) not in self._splits:
            tables = SplitTables(spec, split)
            x, labels = (
                torch.from_numpy(x).to(self.device).contiguous() for x in (tables.x, tables.labels)
            )
            _, block_size = trace_job(spec).list_scoring_blocks(split)[0]
            self._splits[key] = _DeviceSplit(tables, x, labels, block_size)
        return self._splits[key]

    def _list_row_settings(self, rows: DeviceRows, spec: TrainingSpec, split: str) -> Settings:
        tables, x, labels, _ = self._get_split(spec, split)
        addresses = [(rows.x_address, x.data_ptr()), (rows.labels_address, labels.data_ptr())]
        return [*rows.list_settings(tables), *addresses]

    def _list_scoring_settings(self, spec: TrainingSpec, split: str) -> Settings:
        """Without that split, no row is scored."""
        kernel, is_present = self.kernel, split in spec.dataset.splits
        tables, *_, block_size = self._get_split(spec, split := split if is_present else "train")
        return [
            *kernel.scoring.list_settings(spec),
            *self._list_row_settings(kernel.scored_rows, spec, split),
            (kernel.scored_row_count, tables.row_count * is_present),
            (kernel.scored_block_size, block_size),
        ]

    def _get_row_order(self, spec: TrainingSpec) -> Tensor:
        key = seed, row_count = spec.config.seed, len(spec.dataset.splits["train"])
        if key not in self._row_orders:
            order = create_row_order(seed, row_count, spec.rows_per_epoch)
            self._row_orders[key] = self.upload(order if spec.should_shuffle else np.sort(order))
        return self._row_orders[key]

    def create_training_arenas(self, specs: Sequence[TrainingSpec]) -> Arenas:
        kernel, rows = self.kernel, self.kernel.training_rows
        shared = {
            key: self._list_scoring_settings(spec, "val")
            + self._list_row_settings(rows, spec, "train")
            for key, spec in {_get_data_key(spec): spec for spec in specs}.items()
        }
        return self._create_arenas(
            [
                [
                    *shared[_get_data_key(spec)],
                    *kernel.update.list_settings(spec),
                    *kernel.gradient.list_settings(spec.config),
                    (rows.order_address, self._get_row_order(spec).data_ptr()),
                ]
                for spec in specs
            ]
        )

    def _create_arenas(self, settings: Sequence[Settings]) -> Arenas:
        arenas = Arenas(self.kernel.code, len(settings), self.device)
        for pairs in zip(*settings, strict=True):
            array = pairs[0][0]
            arenas.assign(array, np.array([value for _, value in pairs], array.dtype))
        return arenas

    def score_weights(
        self, specs: Sequence[TrainingSpec], weights: Tensor, splits: Sequence[str]
    ) -> list[SplitScores]:
        """Return the `metric_names` of each row of the (M, P) `weights`."""
        scores: list[SplitScores] = [{} for _ in specs]
        with self.device_module.stream(self.stream):
            device_weights = weights.to(self.device)
            sums = [self._sum_scores(specs, device_weights, split) for split in splits]
            host_sums = [x.cpu().numpy() for x in sums]
        for split, results in zip(splits, host_sums, strict=True):
            raise_for_violations(specs, results)
            row_counts = np.array([len(spec.dataset.splits[split]) for spec in specs])
            metrics = compute_metrics(
                specs[0], results[:, get_result_slices(specs[0])[1]], row_counts
            )
            for spec, member_scores, row, vector in zip(
                specs, scores, np.stack(metrics, axis=1).tolist(), weights, strict=True
            ):
                member_scores[split] = row + spec.custom_metrics.evaluate_weights(
                    spec, vector, split
                )
        return scores

    def _sum_scores(self, specs: Sequence[TrainingSpec], weights: Tensor, split: str) -> Tensor:
        kernel, representatives = self.kernel, {_get_data_key(spec): spec for spec in specs}
        settings = {
            x: self._list_scoring_settings(spec, split) for x, spec in representatives.items()
        }
        arenas = self._create_arenas([settings[_get_data_key(spec)] for spec in specs])
        self.load_vector(arenas, kernel.scoring.weights, weights)
        flags = StepFlag.EVALUATES | StepFlag.STORES_SLOT
        arenas.assign(kernel.step_table[:, 0], np.array([0, flags, 0]))
        self.launcher.result()(self.upload(arenas.addresses), [0, 1, 0])
        return arenas.get_view(kernel.result_slots[0]).clone()


def _get_data_key(spec: TrainingSpec) -> Hashable:
    """Return a key that is equal for the members that are scored in the same way."""
    return spec.dataset, repr(spec.config.trainer.objective_arguments)


def raise_for_violations(specs: Sequence[TrainingSpec], results: np.ndarray) -> None:
    """`results` has a row of a slot for each of `specs`."""
    for index in np.flatnonzero(results[:, -1]).tolist():
        with fall_back_on_failure(specs[index]):
            raise LoweringError(VIOLATION_REASON)
