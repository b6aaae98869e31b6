"""The custom metrics of `trainer.metrics`. Each is called once on a whole split."""

import inspect
import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from adaptnet import custom_code
from adaptnet.backends.criterion import Criterion
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.random_stream import RandomStream
from adaptnet.data.source import iterate_blocks
from adaptnet.errors import UserError
from adaptnet.models.network import Network
from adaptnet.models.tasks import Task


class _Job(Protocol):
    network: Network
    dataset: EncodedDataset
    criterion: Criterion


class CustomMetrics:
    def __init__(
        self, paths: Sequence[str], reserved_names: Sequence[str], is_weighted: bool
    ) -> None:
        self._functions = {path: custom_code.locate(path, "trainer.metrics") for path in paths}
        numbered = enumerate(self._functions, start=1)
        self.names_by_path = {path: _get_metric_name(path, number) for number, path in numbered}
        self.names = list(self.names_by_path.values())
        for name in self.names:
            if name in reserved_names or self.names.count(name) > 1:
                raise UserError(
                    f"trainer.metrics would give two scores the name {name}. Rename one."
                )
        for path, function in self._functions.items() if is_weighted else ():
            if "sample_weight" not in inspect.signature(function).parameters:
                raise UserError(
                    f"The rows have weights, which the metric {path} would ignore. Give it an "
                    "argument named sample_weight."
                )

    def __bool__(self) -> bool:
        return bool(self.names)

    def compute_scores(
        self, task: Task, outputs: Tensor, y: Tensor, weight: Tensor | None
    ) -> list[float]:
        """Score (N, K) network `outputs`. `y` and `weight` are as in `EncodedSplit`."""
        if not outputs.isfinite().all():  # A metric might raise, which would abort the whole pack.
            return [math.nan] * len(self.names)
        prediction = task.decode(outputs.double())
        target = y[:, 0].long() if task.has_classes else task.decode_targets(y.double())
        if task.is_regression and task.output_count == 1:  # as `predict` returns them
            prediction, target = prediction[:, 0], target[:, 0]
        scores = []
        for path, function in self._functions.items():
            with custom_code.wrap_custom_code_errors(f"the metric {path}"):
                kwargs = {} if weight is None else {"sample_weight": weight[:, 0].double().clone()}
                score = function(prediction.clone(), target.clone(), **kwargs)
            try:
                scores.append(float(score))
            except (TypeError, ValueError, RuntimeError):
                message = f"The metric {path} must give one number. Reduce it, such as by a mean."
                raise UserError(message) from None
        return scores

    def evaluate_weights(self, job: _Job, weights: Tensor, split: str) -> list[float]:
        """Score `weights` with the PyTorch module, for a backend that does not keep its outputs."""
        if not self:
            return []
        module, examples = job.network.create_module(weights).eval(), job.dataset.splits[split]
        with torch.no_grad(), RandomStream.for_evaluation(torch.arange(0)):
            blocks = iterate_blocks(len(examples), max(job.network.widths))
            outputs = torch.cat(
                [job.criterion.compute_outputs(module, examples.get_inputs(x)) for x in blocks]
            )
        return self.compute_scores(job.dataset.task, outputs, examples.y, examples.weight)


def _get_metric_name(path: str, position: int) -> str:
    name = custom_code.get_short_name(path)
    return name if name.isidentifier() and name != "partial" else f"metric{position}"
