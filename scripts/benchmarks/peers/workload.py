"""The training workload that adaptnet and every peer run, and the code that the peers share."""

import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

WEIGHT_DECAY = 0.01
RESULT_PREFIX = "RESULT "
Job = tuple[float, int]  # a learning rate and a seed
Result = tuple[list[float], float]  # each job's training loss, and the steady-state seconds


@dataclass
class CustomModule:
    """A module of `custom_modules.py`, which replaces the built-in MLP."""

    constructor: str
    arguments: dict[str, object]  # in addition to n_in and n_out
    matmul_sizes: list[tuple[int, int]]  # each forward matmul's (fan_in, fan_out), to count FLOPs
    objective: str | None = None  # a function of `custom_modules.py`, for `trainer.objective`


@dataclass
class Workload:
    input_count: int
    shapes: list[list[int]]  # hidden widths; a sweep crosses them with learning rates and seeds
    output_count: int  # the class count if `is_classification`, otherwise the target count
    batch_size: int
    steps_per_epoch: int
    epoch_count: int
    learning_rates: list[float]
    seed_count: int = 1
    activation: str = "relu"
    dropout: float = 0.0
    device: str = "cpu"
    dtype: str = "float32"
    backend: str = "auto"
    optimizer: str = "AdamW"  # or "RMSprop", with the defaults of `torch.optim`
    dataset: str = "teacher"  # a key of `training_data.GENERATORS`
    module: CustomModule | None = None  # If set, `shapes` has one entry, whose widths are unused.

    @property
    def is_classification(self) -> bool:
        return self.dataset == "teacher" and self.output_count > 1

    @property
    def row_count(self) -> int:
        return self.train_row_count + self.validation_row_count

    @property
    def train_row_count(self) -> int:
        return self.batch_size * self.steps_per_epoch

    @property
    def validation_row_count(self) -> int:
        return round(self.train_row_count * 0.15 / 0.85)

    @property
    def step_count(self) -> int:
        return self.epoch_count * self.steps_per_epoch

    @property
    def jobs_per_shape(self) -> list[Job]:
        return list(itertools.product(self.learning_rates, range(self.seed_count)))

    @property
    def job_count(self) -> int:
        return len(self.shapes) * len(self.jobs_per_shape)

    def get_layer_sizes(self, shape: list[int]) -> list[tuple[int, int]]:
        if self.module:
            return self.module.matmul_sizes
        return list(itertools.pairwise([self.input_count, *shape, self.output_count]))

    def count_layer_weights(self, shape: list[int]) -> list[int]:
        return [fan_in * fan_out for fan_in, fan_out in self.get_layer_sizes(shape)]

    @property
    def step_flops(self) -> float:
        """The mean FLOPs of one job's step. The first layer needs no gradient for its input."""
        counts = map(self.count_layer_weights, self.shapes)
        multiply_adds = np.mean([3 * sum(layers) - layers[0] for layers in counts])
        return float(2 * self.batch_size * multiply_adds)

    @property
    def validation_flops(self) -> float:
        """Validation FLOPs per training step. Only adaptnet and the PyTorch loop validate."""
        weight_count = np.mean([sum(self.count_layer_weights(shape)) for shape in self.shapes])
        return float(2 * weight_count * self.validation_row_count / self.steps_per_epoch)

    def save(self, directory: Path) -> None:
        (directory / "workload.json").write_text(json.dumps(asdict(self)))


def load_workload(directory: str) -> tuple[Workload, np.ndarray, np.ndarray]:
    """Return the workload, x and y. Rows after the first `train_row_count` are for validation."""
    arrays = np.load(Path(directory, "data.npz"))
    fields = json.loads(Path(directory, "workload.json").read_text())
    fields["module"] = fields["module"] and CustomModule(**fields["module"])
    return Workload(**fields), arrays["x"], arrays["y"]


def get_available_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def choose_thread_count(workload: Workload) -> int:
    """Use every core only for large matmuls, since small ones are faster on one thread."""
    return len(get_available_cores()) if workload.step_flops > 5e7 else 1


TrainFunction = Callable[[Workload, np.ndarray, np.ndarray, list[int], list[Job]], Result]


def run_stacked_peer(train: TrainFunction) -> None:
    """Run a peer that stacks models in its fastest setup: on a CPU, a pinned process per core."""
    workload, _, _ = load_workload(sys.argv[1])
    max_shard_count = len(get_available_cores()) if workload.device == "cpu" else 1
    shard_count = min(max_shard_count, len(workload.jobs_per_shape))
    tasks = [(train, shard_index, shard_count) for shard_index in range(shard_count)]
    with multiprocessing.get_context("fork").Pool(shard_count) as pool:
        losses, durations = zip(*pool.starmap(_train_shard, tasks, chunksize=1), strict=True)
    print_result(list(itertools.chain(*losses)), max(durations))


def _train_shard(train: TrainFunction, shard_index: int, shard_count: int) -> Result:
    workload, x, y = load_workload(sys.argv[1])
    if workload.device == "cpu" and (shard_count > 1 or choose_thread_count(workload) == 1):
        os.sched_setaffinity(0, [get_available_cores()[shard_index]])
    x, y = x[: workload.train_row_count], y[: workload.train_row_count]
    jobs = workload.jobs_per_shape[shard_index::shard_count]
    results = [train(workload, x, y, shape, jobs) for shape in workload.shapes]
    losses, durations = zip(*results, strict=True)
    return list(itertools.chain(*losses)), sum(durations)


def print_result(losses: list[float], seconds: float) -> None:
    """Report to the runner. `seconds` excludes the first epoch, in which libraries warm up."""
    print(RESULT_PREFIX + json.dumps({"losses": losses, "seconds": seconds}), flush=True)
