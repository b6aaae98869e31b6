"""What the native backend compiles for a job, as plain PyTorch: a gradient, and the scores."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet.backends import dropout
from adaptnet.backends.batch_loss import BatchLoss, HashedDropout
from adaptnet.backends.random_stream import Purpose, RandomStream
from adaptnet.backends.scoring import BuiltInMetrics
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.step_hooks import BatchSource, PostStep
from adaptnet.models.mlp import MLP
from adaptnet.models.weight_layout import get_named_tensors

# The names of the inputs and outputs. Those that end with a slash precede a name or an index.
X, Y, LOSS_WEIGHTS, METRIC_WEIGHTS = "x", "y", "loss weights", "metric weights"
WEIGHT, GRADIENT, SCORE, METRIC_CONSTANT = "weight/", "gradient/", "score/", "metric constant/"
TERM_SUM, LOSS_SCALE, ARGUMENT = "term sum/", "loss scale", "argument/"
SEED_KEY, STEP, ROW_INDICES = "seed key", "step", "row indices"
POSITION_KEYS, UNIT_KEYS = "position keys", "unit keys/"
DROPOUT_THRESHOLD, DROPOUT_SCALE = "dropout threshold", "dropout scale"
BATCHED_INPUTS = (X, Y, LOSS_WEIGHTS, METRIC_WEIGHTS, POSITION_KEYS, ROW_INDICES)


@dataclass(frozen=True)
class BoundFunction:
    """A function that reads `inputs`. A result with an input's name is that input's next value."""

    compute: Callable[[], dict[str, Tensor]]
    inputs: dict[str, Tensor]


def select_rows(spec: TrainingSpec, split: str, rows: Tensor) -> dict[str, Tensor]:
    examples, dtype = spec.dataset.splits[split], spec.dataset.dtype
    columns = {name: column[rows, 0] for name, column in get_extra_columns(spec, split).items()}
    return {X: examples.get_inputs(rows).contiguous(), Y: examples.y[rows].to(dtype)} | columns


def get_extra_columns(spec: TrainingSpec, split: str) -> dict[str, Tensor]:
    """Return the (N, 1) inputs that a row has besides `X` and `Y`."""
    examples = spec.dataset.splits[split]
    columns = {LOSS_WEIGHTS: spec.get_loss_weights(split), METRIC_WEIGHTS: examples.weight}
    if spec.traits.has_draws:
        columns[ROW_INDICES] = torch.arange(len(examples), dtype=spec.dataset.dtype)[:, None]
    return {name: column for name, column in columns.items() if column is not None}


def has_position_keys(spec: TrainingSpec) -> bool:
    return bool(spec.traits.has_draws or spec.config.data.is_sampled)


def _bind_loss(
    spec: TrainingSpec, module: nn.Module, variable_arguments: Collection[str]
) -> tuple[BatchLoss, dict[str, Tensor]]:
    """Return the loss, and a tensor for each of the objective's `variable_arguments`."""
    batch_loss, values = BatchLoss(module, spec.criterion), spec.config.trainer.objective_arguments
    tensors = {name: torch.tensor(values[name], dtype=torch.float64) for name in variable_arguments}
    if batch_loss.objective:
        batch_loss.objective.arguments |= tensors
    return batch_loss, {ARGUMENT + name: tensor for name, tensor in tensors.items()}


def _get_weights(module: nn.Module) -> dict[str, Tensor]:
    return {WEIGHT + name: tensor for name, tensor in get_named_tensors(module).items()}


def _get_targets(spec: TrainingSpec, y: Tensor) -> Tensor:
    return y[:, 0].long() if spec.task.head == "softmax" else y.clone()


def bind_gradient(
    spec: TrainingSpec,
    module: nn.Module,
    batch: dict[str, Tensor],
    dropout_widths: list[int],
    variable_arguments: Collection[str] = (),
) -> BoundFunction:
    """Bind the gradient of `LOSS_SCALE` times the summed loss of `batch`, or of a sample."""
    batch_loss, arguments = _bind_loss(spec, module, variable_arguments)
    row_count, dtype = len(batch[X]), batch[X].dtype
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    source = BatchSource(spec.config, spec.dataset) if spec.config.data.is_sampled else None
    sum_names = [f"{TERM_SUM}{i}" for i in range(1 + len(spec.traits.term_names))]
    inputs = batch | _get_weights(module) | arguments
    inputs[LOSS_SCALE] = torch.tensor(1 / row_count, dtype=dtype)
    inputs |= {name: torch.zeros((), dtype=torch.float64) for name in sum_names}
    if dropout_widths or has_position_keys(spec):
        inputs[POSITION_KEYS] = torch.tensor(dropout.compute_position_keys([0], row_count)[0])
        inputs |= {name: torch.ones((), dtype=torch.int32) for name in (SEED_KEY, STEP)}
    rates = []
    if dropout_widths:
        keys = torch.from_numpy(dropout.compute_unit_keys(0, 1, dropout_widths)[0])
        inputs |= {f"{UNIT_KEYS}{i}": x.clone() for i, x in enumerate(keys.split(dropout_widths))}
        if isinstance(spec.network, MLP):  # The members of a pack may differ in their rates.
            pair = dropout.compute_thresholds_and_scales([spec.config.model.dropout], batch[X])
            inputs[DROPOUT_THRESHOLD], inputs[DROPOUT_SCALE] = rates = [x.reshape(()) for x in pair]

    def get_unit_keys(call_index: int, width: int) -> Tensor:
        return inputs[f"{UNIT_KEYS}{call_index}"]

    def open_stream(purpose: Purpose) -> AbstractContextManager[Any]:
        if not has_position_keys(spec):
            return nullcontext()
        return RandomStream(inputs[SEED_KEY], inputs[STEP], inputs[POSITION_KEYS], purpose)

    def compute() -> dict[str, Tensor]:
        with open_stream(Purpose.SAMPLER):
            x, y = (
                source.draw_batch(row_count)
                if source
                else (batch[X].clone(), _get_targets(spec, batch[Y]))
            )
        masks = dropout_widths and HashedDropout(inputs[POSITION_KEYS], get_unit_keys, rates)
        with torch.enable_grad(), open_stream(Purpose.LOSS), masks or nullcontext():
            totals = batch_loss.compute_sums(x, y, batch.get(LOSS_WEIGHTS))
            loss = totals[0] * inputs[LOSS_SCALE]
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        pairs = zip(parameters, gradients, strict=True)
        outputs = {GRADIENT + name: g for name, g in pairs if g is not None and g.numel()}
        buffers = {WEIGHT + name: buffer.detach() for name, buffer in module.named_buffers()}
        sums = zip(sum_names, totals, strict=True)
        return outputs | buffers | {name: inputs[name] + x.detach().double() for name, x in sums}

    return BoundFunction(compute, inputs)


def bind_post_step(spec: TrainingSpec, module: nn.Module) -> BoundFunction:
    post_step = PostStep(spec.config)

    def compute() -> dict[str, Tensor]:
        post_step(module)
        return {name: tensor.detach() for name, tensor in _get_weights(module).items()}

    return BoundFunction(compute, _get_weights(module))


def count_scores(spec: TrainingSpec) -> int:
    return len(spec.metric_names) - len(spec.custom_metrics.names)


def bind_scores(
    spec: TrainingSpec,
    module: nn.Module,
    batch: dict[str, Tensor],
    variable_arguments: Collection[str] = (),
) -> BoundFunction:
    """Bind the sums over `batch` that give the `metric_names`, except the custom ones."""
    metrics = BuiltInMetrics([spec], torch.device("cpu"))
    batch_loss, arguments = _bind_loss(spec, module, variable_arguments)
    sums = {f"{SCORE}{i}": torch.zeros((), dtype=torch.float64) for i in range(count_scores(spec))}
    constants = {METRIC_CONSTANT + name: tensor for name, tensor in metrics.constants.items()}

    def sum_terms(terms: Tensor) -> Tensor:
        weights = batch.get(METRIC_WEIGHTS)
        terms = terms if weights is None else (terms * weights).where(weights > 0, 0)
        return terms.double().sum() * (1 / terms.shape[1])

    def open_stream() -> AbstractContextManager[Any]:
        indices = batch.get(ROW_INDICES)
        return nullcontext() if indices is None else RandomStream.for_evaluation(indices)

    def compute() -> dict[str, Tensor]:
        x, y, totals = batch[X], _get_targets(spec, batch[Y]), list[Tensor]()
        if spec.dataset.encoder.has_predictions:
            with torch.set_grad_enabled(spec.traits.needs_grad_in_evaluation), open_stream():
                z = spec.criterion.compute_outputs(module, x.clone()).detach()
            terms = metrics.compute_terms(z.to(spec.score_dtype).T[None], y.reshape(len(x), -1).T)
            totals += map(sum_terms, terms)
        if batch_loss.objective:
            with torch.enable_grad(), open_stream():
                loss, *others = batch_loss.compute_sums(x.clone(), y.clone(), None)
            totals = [loss.detach().double(), *totals, *(term.detach().double() for term in others)]
        return {name: sums[name] + total for name, total in zip(sums, totals, strict=True)}

    return BoundFunction(
        compute, batch | _get_weights(module.eval()) | sums | constants | arguments
    )
