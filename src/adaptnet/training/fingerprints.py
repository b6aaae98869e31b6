"""Fingerprints of custom code: its results on fixed synthetic inputs.

A checkpoint stores them, to detect exactly those edits that change a result.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.backends.batch_loss import BatchLoss, create_probe_dropout
from adaptnet.backends.criterion import Criterion
from adaptnet.backends.random_stream import Purpose, RandomStream
from adaptnet.backends.spec.custom_metrics import CustomMetrics
from adaptnet.backends.step_hooks import PostStep
from adaptnet.compiler import hashing
from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.models.factory import prepend_transform
from adaptnet.models.input_transform import InputTransform
from adaptnet.models.losses import CustomLoss, get_default_loss
from adaptnet.models.module_state import restore_module
from adaptnet.models.randomness import seed_global_generators
from adaptnet.models.raw_tensors import FlatModule
from adaptnet.models.sampler import Sampler
from adaptnet.models.state.roots import locate_model_code, locate_training_code
from adaptnet.models.state.tracker import StateTracker, StoredVariables
from adaptnet.models.tasks import Task
from adaptnet.optim.custom_optimizer import CustomOptimizer
from adaptnet.training.member import Member

type Fingerprint = tuple[bool, list[Tensor]]  # whether the inputs were narrow, and the results
type Fingerprints = dict[str, Fingerprint]  # by probe name

PREDICTION_PROBES = ("outputs",)
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-7}  # as a fraction of the largest value
_ROW_COUNT = 32
_OPTIMIZER_STEP_COUNT = 4


@dataclass(frozen=True)
class FingerprintProber:
    config: Config
    task: Task
    knots: Tensor  # Its first and last rows are the range of the encoded inputs.
    # Each creates the full model in evaluation mode: at the best epoch, and as seed 0 starts.
    create_best_module: Callable[[], nn.Module]
    create_initial_module: Callable[[], nn.Module]
    variables: StoredVariables | None  # the state that training has changed; None if it has none

    def run_probes(self, probes: Mapping[str, tuple[bool, ...]]) -> Fingerprints:
        """Run each probe with its first `is_narrow` value that works. Omit it if none does."""
        fingerprints = {}
        for name, narrow_options in probes.items():
            for is_narrow in narrow_options:
                with seed_global_generators(0), torch.enable_grad():
                    module = self._create_module(name)
                    with suppress(Exception), self._assign_globals(name, module):
                        results = self._run_probe(name, is_narrow, module)
                        fingerprints[name] = is_narrow, [x.detach().double() for x in results]
                        break
        return fingerprints

    def _create_module(self, probe: str) -> nn.Module | None:
        if probe not in ("outputs", "objective", "gradients", "post_step"):
            return None
        # Without Python state, only the outputs depend on the job, so jobs can share the rest.
        needs_best = probe == "outputs" or self.variables is not None
        return self.create_best_module() if needs_best else self.create_initial_module()

    @contextmanager
    def _assign_globals(self, probe: str, module: nn.Module | None) -> Iterator[None]:
        if self.variables is None:
            yield
            return
        config, is_predicting = self.config, probe in PREDICTION_PROBES
        code = locate_model_code(config.model) if is_predicting else locate_training_code(config)
        with (tracker := StateTracker(code, {"model": module})).preserve():
            tracker.assign_globals(self.variables)
            yield

    def _run_probe(self, name: str, is_narrow: bool, module: nn.Module | None) -> list[Tensor]:
        if name.startswith("metric:"):
            return self._probe_metric(name.removeprefix("metric:"), is_narrow)
        if module is None:
            probes = {
                "loss": self._probe_loss,
                "optimizer": self._probe_optimizer,
                "sampler": self._probe_sampler,
            }
            return probes[name](is_narrow)
        if name == "post_step":
            PostStep(self.config)(_split_transform(module)[1])
            return [torch.stack([parameter.norm() for parameter in module.parameters()])]
        # Narrow inputs are the ends of each range, for a module that needs integers.
        fractions = self._create_uniform(self.knots.shape[1])
        x = self.knots[0].lerp(self.knots[-1], fractions.round() if is_narrow else fractions)
        is_raw = self.task.encoder.input_format and self.config.model._target_
        forward = FlatModule(module, self.task.encoder) if is_raw else module
        # PyTorch's own random numbers depend on the platform.
        with RandomStream.for_evaluation(torch.arange(_ROW_COUNT)):
            if name == "outputs" and self.variables is None:
                return _list_tensors(forward(x))
            with create_probe_dropout(_ROW_COUNT):
                if name == "objective":
                    return self._probe_objective(module, x, is_narrow)
                return (
                    _list_tensors(forward(x)) if name == "outputs" else _probe_gradients(forward, x)
                )

    def _probe_objective(self, module: nn.Module, x: Tensor, is_narrow: bool) -> list[Tensor]:
        transform, network = _split_transform(module)
        criterion = Criterion(get_default_loss(self.task.head), self.config, self.task.encoder)
        _, targets = self._create_outputs_and_targets(is_narrow)
        return list(
            BatchLoss(network, criterion).compute_terms(transform(x), targets, None).values()
        )

    def _probe_sampler(self, is_narrow: bool) -> list[Tensor]:
        with RandomStream.for_step(0, 0, _ROW_COUNT, Purpose.SAMPLER):
            return _list_tensors(Sampler(self.config.data).draw_batch(_ROW_COUNT))

    def _probe_metric(self, path: str, is_narrow: bool) -> list[Tensor]:
        outputs, targets = self._create_outputs_and_targets(is_narrow)
        weights = torch.ones(_ROW_COUNT, 1) if self.task.encoder.weight else None
        metric = CustomMetrics([path], (), is_weighted=False)
        scores = metric.compute_scores(self.task, outputs, targets.reshape(_ROW_COUNT, -1), weights)
        return [torch.tensor(scores)]

    def _create_uniform(self, column_count: int, stream: int = 0) -> Tensor:
        """Return (rows, `column_count`) values in [0, 1), the same in every library version."""
        counters = np.arange(_ROW_COUNT * column_count, dtype=np.uint32)
        values = hashing.combine_hash(np.full(1, stream, np.uint32), counters) / 2**32
        return torch.from_numpy(values).view(_ROW_COUNT, column_count).to(self.knots.dtype)

    def _create_outputs_and_targets(self, is_narrow: bool) -> tuple[Tensor, Tensor]:
        """Create values in [-4, 4), or narrow ones in [0, 1) for code that takes logarithms."""
        count = self.task.output_count
        outputs, targets = self._create_uniform(count, 1), self._create_uniform(count, 2)
        if self.task.head == "softmax":
            targets = torch.arange(_ROW_COUNT) % count
        elif self.task.head == "sigmoid":
            targets = targets.round()
        elif not is_narrow:
            targets = 8 * targets - 4
        return outputs if is_narrow else 8 * outputs - 4, targets

    def _probe_loss(self, is_narrow: bool) -> list[Tensor]:
        outputs, targets = self._create_outputs_and_targets(is_narrow)
        loss = CustomLoss.create(self.config.trainer.loss)
        losses = loss(outputs.requires_grad_().clone(), targets)
        gradients = torch.autograd.grad(losses.sum(), outputs)[0]
        return [losses.reshape(_ROW_COUNT, -1).mean(1), gradients.abs().mean(1)]

    def _probe_optimizer(self, is_narrow: bool) -> list[Tensor]:
        """Take a few steps on a quartic, and return how far the parameters have moved."""
        start = [self._create_uniform(4, 3), self._create_uniform(1, 4)[:, 0]]
        parameters = [nn.Parameter(values.double().clone()) for values in start]
        optimizer = CustomOptimizer(self.config.optimizer, list(parameters))

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = torch.stack([(x - 0.25).pow(4).sum() for x in parameters]).sum()
            loss.backward()
            return loss

        optimizer.set_mode("train")
        for _ in range(_OPTIMIZER_STEP_COUNT):
            optimizer.step(1.0, compute_loss(), compute_loss)
        return [after - before for after, before in zip(parameters, start, strict=True)]

    def _describe_code(self, probe: str) -> str:
        config = self.config
        model_key = "model._target_" if config.model._target_ else "model.activation"
        descriptions = {
            "loss": f"trainer.loss={config.trainer.loss}",
            "objective": f"trainer.objective={config.trainer.objective}",
            "post_step": f"trainer.post_step={config.trainer.post_step}",
            "sampler": f"data.sampler={config.data.sampler}",
            "optimizer": f"optimizer._target_={config.optimizer._target_}",
        }
        if probe.startswith("metric:"):
            return f"The metric {probe.removeprefix('metric:')}"
        return descriptions.get(probe) or f"{model_key}={config.model.custom_code_paths[0]}"

    def verify_fingerprints(self, stored: Fingerprints, probes: Container[str]) -> None:
        """Raise unless each of `probes` that is `stored` still gives the same results."""
        expected = {name: entry for name, entry in stored.items() if name in probes}
        actual = self.run_probes({name: (entry[0],) for name, entry in expected.items()})
        for name, entry in expected.items():
            if not self.is_match(actual.get(name), entry):
                raise UserError(
                    f"{self._describe_code(name)} no longer computes what it did in training. "
                    "Restore the code and the globals that it was trained with, or train again."
                )

    def is_match(self, actual: Fingerprint | None, expected: Fingerprint) -> bool:
        if actual is None or [x.shape for x in actual[1]] != [x.shape for x in expected[1]]:
            return False
        tolerance = _TOLERANCES[self.knots.dtype]
        return all(
            torch.allclose(a, b, 0, tolerance * b.nan_to_num(0, 0, 0).abs().max().item(), True)
            for a, b in zip(actual[1], expected[1], strict=True)
        )


def _split_transform(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Return the input transform, and the network after it, which is what custom code sees."""
    if isinstance(module, nn.Sequential) and isinstance(module[0], InputTransform):
        return module[0], module[1:]
    return nn.Identity(), module


def _list_tensors(result: object) -> list[Tensor]:
    if isinstance(result, Mapping | tuple | list):
        items = result.values() if isinstance(result, Mapping) else result
        return [tensor for item in items for tensor in _list_tensors(item)]
    return [result] if isinstance(result, Tensor) else []


def _probe_gradients(module: nn.Module, x: Tensor) -> list[Tensor]:
    outputs = _list_tensors(module.train()(x))
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    total = torch.stack([output.square().sum() for output in outputs]).sum()
    gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
    return [*outputs, torch.stack([gradient.to_dense().norm() for gradient in gradients])]


def _list_probes(member: Member) -> list[str]:
    """Return the probes for a job's custom code, except that from PyTorch, which is not edited."""
    config, trainer = member.spec.config, member.spec.config.trainer
    has_model_code = any(not path.startswith("torch.") for path in config.model.custom_code_paths)
    paths = {
        "outputs": has_model_code and "model",
        "objective": trainer.objective,
        "post_step": trainer.post_step,
        "sampler": not member.spec.traits.state_reason and config.data.sampler,
        "gradients": has_model_code and "model",
        "loss": custom_code.is_import_path(trainer.loss) and trainer.loss,
        "optimizer": config.optimizer._target_,
        **{f"metric:{path}": path for path in trainer.metrics},
    }
    return [name for name, path in paths.items() if path and not path.startswith("torch.")]


def compute_fingerprints(member: Member) -> Fingerprints:
    """Return the fingerprints of a member's custom code, at its best weights."""
    config, dataset, state = member.spec.config, member.spec.dataset, member.state
    network, python_state = member.spec.network, state.best_python_state

    def create_best_module() -> nn.Module:
        if member.spec.eager_reason:
            module = restore_module(network, state.best_weights, config.seed, python_state)
        else:  # Building a module takes longer than a short job.
            key = ("probed module", repr(config.model))
            module = dataset.get_cached(key, lambda: network.create_template_module(0).eval())
            network.load_weights(module, state.best_weights.cpu())
        return prepend_transform(dataset.transform, module)

    def create_initial_module() -> nn.Module:
        return prepend_transform(dataset.transform, network.create_template_module(0).eval())

    variables = python_state["variables"] if python_state else None
    prober = FingerprintProber(
        config,
        member.spec.task,
        dataset.knots,
        create_best_module,
        create_initial_module,
        variables,
    )
    probes = dict.fromkeys(_list_probes(member), (False, True))
    if member.spec.eager_reason:  # It may draw random numbers that no seed determines.
        first, second = prober.run_probes(probes), prober.run_probes(probes)
        return {name: x for name, x in first.items() if prober.is_match(second.get(name), x)}

    per_job = prober.run_probes({"outputs": probes.pop("outputs")} if "outputs" in probes else {})
    optimizer = config.optimizer if "optimizer" in probes else None
    key = ("fingerprints", config.custom_code_paths, repr(config.model), repr(optimizer), *probes)
    key += (repr(config.trainer.objective_arguments),)
    return per_job | dataset.get_cached(key, lambda: prober.run_probes(probes))
