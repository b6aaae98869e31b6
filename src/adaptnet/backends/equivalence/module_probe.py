"""Runs a module and its criterion on real batches: eagerly, and then under `vmap`.

Errors in custom code surface here, before anything is trained. A probe restores the globals of
that code, and the global generators.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.backends.batch_loss import (
    BatchLoss,
    NamedTensors,
    create_probe_dropout,
)
from adaptnet.backends.criterion import LOSS, Criterion
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.equivalence.batched_comparison import (
    ProbeBatches,
    StepResult,
    are_close,
    compare_batched,
)
from adaptnet.backends.equivalence.side_effects import (
    CallRecorder,
    PoisonValue,
    get_construction_reason,
    get_random_draw_reason,
    list_untraced_features,
)
from adaptnet.backends.equivalence.traits import CustomCodeTraits
from adaptnet.backends.random_stream import Purpose, RandomStream
from adaptnet.backends.step_hooks import BatchSource, PostStep
from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.models.losses import CustomLoss, create_loss
from adaptnet.models.module_network import ModuleNetwork, are_identical
from adaptnet.models.randomness import capture_generators, seed_global_generators
from adaptnet.models.state.codec import find_opaque
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import (
    StateTracker,
    Variable,
    create_storage_error,
    format_variable,
    is_structural_variable,
)
from adaptnet.models.weight_layout import get_named_tensors

# These bound a probe's cost. A larger batch is truncated to fit them.
_MAX_MULTIPLICATIONS, _MAX_ACTIVATIONS, _MIN_ROW_COUNT = 2**27, 2**23, 16
_EVALUATED_ROW_COUNTS = (7, 23)  # distinct from each other and from common widths


class ModuleProbe:
    def __init__(
        self,
        config: Config,
        dataset: EncodedDataset,
        network: ModuleNetwork,
        batch_sizes: Sequence[int],
        weights: Tensor | None = None,
    ) -> None:
        """Prepare a probe that starts from `weights`, by default the initial weights of seed 0."""
        self._config, self._dataset, self._network = config, dataset, network
        self._code = locate_training_code(config)
        if weights is None:
            weights = network.create_initial_weights(0, dataset.dtype)
        self._weights = weights.cpu()
        compute_limit = _MAX_MULTIPLICATIONS // network.vector_size
        row_limit = max(min(compute_limit, _MAX_ACTIVATIONS // sum(network.widths)), _MIN_ROW_COUNT)
        sizes = [min(size, row_limit) for size in batch_sizes]
        self._batch_sizes = sizes * 2 if len(sizes) == 1 else sizes  # A second step shows state.
        self._rng = np.random.default_rng(0)
        self._needs_grad_in_evaluation = self._has_draws = False
        self._term_names: tuple[str, ...] | None = None

    def run(self) -> CustomCodeTraits:
        batches = self._sample_batches()
        traits, expected = self._run_eagerly(batches)
        if traits.eager_reason:
            return traits
        if reason := self._compare_batched(batches, expected):
            batches = self._sample_batches()  # Rounding seldom causes a difference twice.
            reason = self._compare_batched(batches, self._run_eagerly(batches)[1])
        return replace(traits, batching_reason=reason)

    def _sample_batches(self) -> ProbeBatches:
        """Return a batch for each training step, and a last one to evaluate."""
        examples, batches = self._dataset.splits["train"], []
        targets = examples.y[:, 0] if self._dataset.task.head == "softmax" else examples.y
        for size in (*self._batch_sizes, _EVALUATED_ROW_COUNTS[1]):
            rows = torch.from_numpy(self._rng.choice(len(examples), size, size > len(examples)))
            batches.append((examples.get_inputs(rows), targets[rows]))
        return batches

    @contextmanager
    def _create_instance(self) -> Iterator[tuple[BatchLoss, StateTracker]]:
        """Create a module and a loss that only the probe uses, and a tracker of their state."""
        task, trainer = self._dataset.task, self._config.trainer
        with seed_global_generators(0), torch.enable_grad():
            module = self._network.create_module(self._weights, seed=0)
            loss = create_loss(trainer, task.encoder.task, task.head)
            instances = {
                "model": module,
                "loss": loss.function if type(loss) is CustomLoss else None,
            }
            batch_loss = BatchLoss(module, Criterion(loss, self._config, task.encoder))
            tracker = StateTracker(self._code, instances)
            try:
                yield batch_loss, tracker
            finally:
                tracker.roll_back(tracker.baseline)

    def _run_training_step(
        self, batch_loss: BatchLoss, x: Tensor, y: Tensor
    ) -> tuple[StepResult, list[int]]:
        """Return the result of one step, and the widths of its dropout calls."""
        parameters = {n: p for n, p in batch_loss.network.named_parameters() if p.requires_grad}
        with create_probe_dropout(len(x)) as stream:
            loss = self._compute_loss(batch_loss, x, y)
        self._validate_gradient_flow(loss)
        with custom_code.wrap_custom_code_errors("the backward pass"):
            gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        pairs = zip(parameters, gradients, strict=True)
        used = {name: gradient.to_dense() for name, gradient in pairs if gradient is not None}
        return StepResult([loss.detach()], used, _copy_buffers(batch_loss.network)), stream.widths

    @contextmanager
    def _record_draws(self, row_count: int) -> Iterator[None]:
        with RandomStream.for_evaluation(torch.arange(row_count)) as stream:
            yield
        self._has_draws |= stream.call_count > 0

    def _compute_loss(self, batch_loss: BatchLoss, x: Tensor, y: Tensor) -> Tensor:
        if batch_loss.objective:
            batch_loss.objective.term_names = self._term_names
        with self._record_draws(len(x)):
            terms = batch_loss.compute_terms(x.clone(), y.clone(), None)
        self._term_names = tuple(terms)[1:]
        return terms[LOSS]

    def _run_sampler(self) -> None:
        source = BatchSource(self._config, self._dataset)
        for step, row_count in enumerate(self._batch_sizes):
            with RandomStream.for_step(0, step, row_count, Purpose.SAMPLER):
                source.draw_batch(row_count)

    def _run_post_step(self, module: nn.Module, gradients: NamedTensors) -> str | None:
        """Return a reason to train eagerly, or None."""
        post_step, parameters = PostStep(self._config), dict(module.named_parameters())
        layout = [(id(x), x.shape, x.requires_grad) for x in parameters.values()]
        for name, gradient in gradients.items():
            parameters[name].grad = gradient.clone()
        with CallRecorder(traced_calls=["data.__set__"]) as calls:
            post_step(module)
        if layout != [(id(x), x.shape, x.requires_grad) for x in module.parameters()]:
            return "its trainer.post_step replaces, reshapes or freezes a parameter"
        return calls.untraced_reason

    def _get_unbatched_feature(self) -> str | None:
        """Return a reason if the job has something that only the native backend packs."""
        trainer = self._config.trainer
        features = {
            "a sampler": self._config.data.is_sampled,
            "random numbers": self._has_draws,
            "trainer.post_step": trainer.post_step,
            "trainer.objective_arguments": trainer.objective_arguments,
            "named terms": self._term_names,
            "an output that only its objective scores": not self._dataset.encoder.has_predictions,
        }
        names = (name for name, is_present in features.items() if is_present)
        return next((f"the torch backend packs no job with {name}" for name in names), None)

    def _validate_gradient_flow(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise UserError(
                "The loss has no gradient with respect to the model's parameters. Compute it with "
                "PyTorch operations, and with no detach() or item() on the way."
            )
        path = self._config.model._target_
        original = custom_code.locate(path, "model._target_") if path else None
        if not isinstance(original, nn.Module):
            return
        parameters = [parameter for parameter in original.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            raise UserError(
                "Each job trains a copy of the module that was passed, but a closure or a global "
                "still uses the original's parameters. Pass the module's class, or use the "
                "objective's network argument."
            )

    def _run_evaluation(self, batch_loss: BatchLoss, x: Tensor, y: Tensor) -> StepResult:
        """Compute the outputs and any objective, as validation does."""
        module = batch_loss.network.eval()
        outputs = []
        if self._dataset.encoder.has_predictions:
            try:
                outputs.append(self._compute_outputs(batch_loss, x))
            except custom_code.CustomCodeError:
                self._needs_grad_in_evaluation = True
                outputs.append(self._compute_outputs(batch_loss, x))
        if self._config.trainer.objective:
            outputs.append(self._compute_loss(batch_loss, x, y))
        self._network.set_training(module)
        return StepResult([output.detach() for output in outputs], {}, _copy_buffers(module))

    def _compute_outputs(self, batch_loss: BatchLoss, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(self._needs_grad_in_evaluation), self._record_draws(len(x)):
            return batch_loss.criterion.compute_outputs(batch_loss.network, x.clone())

    def _run_eagerly(self, batches: ProbeBatches) -> tuple[CustomCodeTraits, list[StepResult]]:
        with self._create_instance() as (batch_loss, tracker):
            module = batch_loss.network
            self._reject_iterators(tracker, batches)
            generators, versions = capture_generators(), _get_parameter_versions(module)
            with CallRecorder() as calls:
                if self._config.data.is_sampled:
                    self._run_sampler()
                steps = [self._run_training_step(batch_loss, *batch) for batch in batches[:-1]]
                results = [result for result, _ in steps]
                results.append(self._run_evaluation(batch_loss, *batches[-1]))
            tensor_changes = list(self._list_tensor_changes(module, versions, results))
            has_post_step = self._config.trainer.post_step
            post_step_reason = has_post_step and self._run_post_step(module, results[0].gradients)
            changes = tracker.list_changes()
            unstorable = tracker.list_unstorable(changes)
            attributes = [
                v for v in changes if not (tracker.is_global(v) or is_structural_variable(v))
            ]
            reasons: list[str | bool | None] = [
                calls.untraced_reason,
                get_random_draw_reason(generators, "it"),
                *list_untraced_features(module),
                *tensor_changes,
                post_step_reason,
            ]
            has_state = any(reasons) or bool(changes)
            has_cross_row_loss = has_state or self._has_cross_row_loss(batch_loss, *batches[0])
            mixes_rows = not any(reasons) and self._has_cross_row_outputs(
                batch_loss, batches[-1][0]
            )

        scratch = self._find_scratch_variables(attributes, unstorable, batches, results[0])
        for variable, description in unstorable.items():
            if variable not in scratch:
                raise create_storage_error(format_variable(variable), description)
        state = [v for v in (*self._network.constructor_changes, *changes) if v not in scratch]
        reasons[:0] = [f"it changes the variable {format_variable(v)}" for v in state]

        widths, loss = steps[0][1], results[0].outputs[0].abs().item()
        reasons += [
            get_construction_reason(self._network, 1, self._dataset.dtype, scratch),
            mixes_rows and "in evaluation, a row's output depends on the other rows",
            any(other != widths for _, other in steps) and "its dropout depends on the batch size",
        ]
        trainable = {name for name, slot in self._network.slots.items() if slot.is_trainable}
        unused = {name for result in results[:-1] for name in trainable - set(result.gradients)}
        has_scale = self._config.trainer.has_custom_criterion and math.isfinite(loss)
        traits = CustomCodeTraits(
            state_reason=next((str(reason) for reason in reasons if reason), None),
            batching_reason=calls.unbatched_reason or self._get_unbatched_feature(),
            has_draws=self._has_draws,
            term_names=self._term_names or (),
            dropout_widths=widths,
            scratch_variables=frozenset(scratch),
            unused_parameters=frozenset(unused),
            has_cross_row_loss=has_cross_row_loss,
            needs_grad_in_evaluation=self._needs_grad_in_evaluation,
            loss_scale=max(1.0, loss) if has_scale else 1.0,
        )
        return traits, results

    def _list_tensor_changes(
        self, module: nn.Module, versions: dict[str, tuple[int, ...]], results: list[StepResult]
    ) -> Iterator[str]:
        """Yield a reason for each change that a weight vector under `vmap` would not follow."""
        network, current_versions = self._network, _get_parameter_versions(module)
        for name in versions | current_versions:
            if versions.get(name) != current_versions.get(name):
                yield f"its forward pass changes the parameter {name}"
        initial = network.get_named_views(self._weights)
        for name, buffer in results[-1].buffers.items():
            is_persistent = name in network.slot_names_by_key
            if not network.can_store_tensor(name, buffer, self._dataset.dtype):
                yield f"its buffer {name} changes its shape or dtype, or needs more digits"
            elif not is_persistent and not torch.equal(buffer, initial[name].to(buffer)):
                yield f"it changes the non-persistent buffer {name}"
            elif not are_identical(buffer, results[-2].buffers.get(name)):
                yield f"it changes the buffer {name} in evaluation mode"

    def _has_cross_row_loss(self, batch_loss: BatchLoss, x: Tensor, y: Tensor) -> bool:
        """Return whether the batch's loss may differ from the mean over its two halves."""

        def sum_losses(start: int, stop: int) -> Tensor:
            with create_probe_dropout(stop - start, start):
                loss = batch_loss(x[start:stop].clone(), y[start:stop].clone(), None)
            return loss.detach() * (stop - start)

        middle = len(x) // 2
        has_ranks = dist.is_available() and dist.is_initialized()  # Only sharding needs this.
        if not has_ranks or middle < 2 or self._network.vector_size > self._network.trainable_size:
            return True
        try:
            halves = sum_losses(0, middle) + sum_losses(middle, len(x))
        except UserError:
            return True
        tolerance = 100 * torch.finfo(x.dtype).eps
        return not torch.allclose(halves, sum_losses(0, len(x)), tolerance, 0)

    def _has_cross_row_outputs(self, batch_loss: BatchLoss, x: Tensor) -> bool:
        if not self._dataset.encoder.has_predictions:
            return False
        count = _EVALUATED_ROW_COUNTS[0]
        batch_loss.network.eval()
        subset, full = (self._compute_outputs(batch_loss, rows).detach() for rows in (x[:count], x))
        return not are_close([subset], [full[:count]], x.dtype)

    def _find_scratch_variables(
        self,
        attributes: list[Variable],
        unstorable: Collection[Variable],
        batches: ProbeBatches,
        expected: StepResult,
    ) -> list[Variable]:
        """Return the `attributes` that are never read: all of them, the unstorable, or none."""
        for candidates in (attributes, [v for v in attributes if v in unstorable]):
            result = candidates and self._run_poisoned(candidates, batches, must_assign=True)
            if result and are_close(result.outputs, expected.outputs, self._dataset.dtype):
                return candidates
        return []

    def _run_poisoned(
        self, variables: list[Variable], batches: ProbeBatches, must_assign: bool
    ) -> StepResult | None:
        """Return the first step's result, or None if it or an evaluation reads the `variables`."""
        with self._create_instance() as (batch_loss, tracker):

            def poison_variables() -> None:
                for variable in variables:
                    tracker.assign(variable, PoisonValue())

            try:
                poison_variables()
                result = self._run_training_step(batch_loss, *batches[0])[0]
                snapshot = tracker.capture()
                poison_variables()
                self._run_evaluation(batch_loss, *batches[-1])
            except Exception:  # The code may use the value in any way, also in `train` or `eval`.
                return None
        is_unassigned = any(isinstance(snapshot.get(v, (None,))[0], PoisonValue) for v in variables)
        return None if must_assign and is_unassigned else result

    def _reject_iterators(self, tracker: StateTracker, batches: ProbeBatches) -> None:
        """Raise if a step uses an iterator, whose position can be neither stored nor restored."""
        variables = [
            variable
            for variable, (_, encoded) in tracker.baseline.items()
            if (opaque := find_opaque(encoded)) and _is_consumable(opaque.value)
        ]
        if variables and not self._run_poisoned(variables, batches, must_assign=False):
            names = " or ".join(map(format_variable, variables))
            raise create_storage_error(names, "an iterator")

    def _compare_batched(self, batches: ProbeBatches, expected: list[StepResult]) -> str | None:
        with self._create_instance() as (batch_loss, _):
            return compare_batched(self._network, batch_loss, self._weights, batches, expected)


def _is_consumable(value: object) -> bool:
    return isinstance(value, Iterator) and not hasattr(value, "write")


def _copy_buffers(module: nn.Module) -> NamedTensors:
    tensors = get_named_tensors(module).items()
    return {name: t.detach().clone() for name, t in tensors if not isinstance(t, nn.Parameter)}


def _get_parameter_versions(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {
        name: (id(parameter), parameter.data_ptr(), parameter._version, parameter.requires_grad)
        for name, parameter in module.named_parameters()
    }
