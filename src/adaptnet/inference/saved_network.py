"""Rebuilds one network from its checkpoint."""

import json
import operator
from collections.abc import Container
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from adaptnet.config import Config, parse_section
from adaptnet.data import Encoder
from adaptnet.data.source import RawRows
from adaptnet.inference.objective_scores import compute_objective_terms
from adaptnet.models.coefficients import Coefficients, extract_coefficients
from adaptnet.models.ensemble import LinkConversion, Rescale
from adaptnet.models.factory import build_mlp, build_module_network, prepend_transform
from adaptnet.models.input_transform import create_input_transform
from adaptnet.models.mlp import MLP
from adaptnet.models.module_state import PythonState, bind_globals, restore_module
from adaptnet.models.network import Network
from adaptnet.models.state.roots import locate_model_code, locate_training_code
from adaptnet.models.state.tracker import StateTracker
from adaptnet.models.tasks import create_task
from adaptnet.storage import checkpoints
from adaptnet.storage.files import BEST_CHECKPOINT_FILE
from adaptnet.training.fingerprints import PREDICTION_PROBES, FingerprintProber

Checkpoint = dict[str, Any]


def load_best_checkpoint(run_directory: Path) -> Checkpoint:
    return checkpoints.load_checkpoint(run_directory / BEST_CHECKPOINT_FILE)


def parse_checkpoint_config(checkpoint: Checkpoint) -> Config:
    return parse_section(Config, json.loads(checkpoint["config"]))


class SavedNetwork:
    """Runs no custom code until `network` is accessed."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config | None = None, encoder: Encoder | None = None
    ) -> None:
        """Parse `config` and `encoder` from `checkpoint`, unless the caller already has."""
        self.config = config or parse_checkpoint_config(checkpoint)
        self.encoder = encoder or Encoder.from_json(checkpoint["encoder"])
        self._state_dict, self._knots = checkpoint["state_dict"], checkpoint["knots"]
        self.dtype: torch.dtype = self._knots.dtype
        self._fingerprints = checkpoint.get("fingerprints", {})
        self._python_state: PythonState | None = checkpoint.get("python_state")
        self._verified_code: tuple[dict[str, Any], StateTracker] | None = None
        is_continuous = self.encoder.continuous
        self._transform = create_input_transform(self.config.model, is_continuous, self._knots)

    @cached_property
    def network(self) -> Network:
        model = self.config.model
        if model.custom_code_paths or self._python_state:
            return build_module_network(model, self.encoder, self._transform, self.dtype)
        return build_mlp(model, self.encoder, self._transform)

    @cached_property
    def _weights(self) -> Tensor:
        network, tensors, seed = self.network, self._state_dict, self.config.seed
        if state := self._python_state:  # Its tensors replace these, and may have other shapes.
            initial = network.get_named_views(network.create_initial_weights(seed, self.dtype))
            tensors = tensors | {key: initial[key] for key in state["tensors"] if key in initial}
        return network.from_state_dict(tensors, seed, self.dtype)

    @property
    def max_layer_width(self) -> int:
        return max(self.network.widths)

    def build_module(self) -> nn.Module:
        """Return a new module in evaluation mode, with the best weights."""
        self.verify_model_code()
        network, state = self.network, self._python_state
        if isinstance(network, MLP):  # Going through `_weights` would transpose each matrix twice.
            module = network.create_module_from_tensors(self._state_dict, self.dtype)
            return prepend_transform(self._transform, module.eval())
        return self._bind_globals(self._restore_module(self._weights, state), state)

    def _restore_module(self, weights: Tensor, state: PythonState | None) -> nn.Module:
        module = restore_module(self.network, weights, self.config.seed, state)
        return prepend_transform(self._transform, module)

    def _bind_globals[Module: nn.Module](self, module: Module, state: PythonState | None) -> Module:
        if state:
            bind_globals(module, locate_model_code(self.config.model), state["variables"])
        return module

    def verify_model_code(self) -> None:
        """Raise if the model's code now computes different outputs. The result is cached."""
        if self._fingerprints.keys().isdisjoint(PREDICTION_PROBES):
            return
        code = locate_model_code(self.config.model)
        if self._verified_code:
            verified, tracker = self._verified_code
            is_same_code = all(map(operator.is_, code.values(), verified.values()))
            if is_same_code and not tracker.list_changes():
                return
        self._verify_fingerprints(PREDICTION_PROBES)
        self._verified_code = code, StateTracker(code)

    def verify_training_code(self) -> None:
        """Raise if any custom code of the job now computes different outputs."""
        self._verify_fingerprints(self._fingerprints)

    @property
    def example_row(self) -> Tensor:
        """An encoded row of values that training has seen."""
        return self._knots[0].nan_to_num(0, 0, 0)

    def compute_objective_terms(self, rows: RawRows) -> dict[str, float | None]:
        """Run `trainer.objective` with the best weights, and the globals that they had."""
        self._verify_fingerprints(("objective", *PREDICTION_PROBES))
        config, state, task = self.config, self._python_state, create_task(self.encoder)
        module = restore_module(self.network, self._weights, config.seed, state)
        with (tracker := StateTracker(locate_training_code(config), {"model": module})).preserve():
            if state:
                tracker.assign_globals(state["variables"])
            return compute_objective_terms(
                module, self._transform, config, task, rows, self.max_layer_width
            )

    def _create_initial_module(self) -> nn.Module:
        network = build_module_network(self.config.model, self.encoder, self._transform, self.dtype)
        return prepend_transform(self._transform, network.create_template_module(0).eval())

    def _verify_fingerprints(self, probes: Container[str]) -> None:
        state = self._python_state
        prober = FingerprintProber(
            self.config,
            create_task(self.encoder),
            self._knots,
            lambda: self._restore_module(self._weights, state),
            self._create_initial_module,
            state["variables"] if state else None,
        )
        prober.verify_fingerprints(self._fingerprints, probes)

    def load_snapshots(self, last_checkpoint: Checkpoint) -> list[tuple[int, nn.Module]]:
        """Return the epoch and the module of each snapshot in `last_checkpoint`."""
        if not (epochs := last_checkpoint.get("snapshot_epochs")):
            return []
        vectors = torch.zeros(len(epochs), self.network.vector_size, dtype=self.dtype)
        self.network.fill_vector(vectors, last_checkpoint["snapshots"])
        states = [last_checkpoint.get("snapshot_python_states", {}).get(epoch) for epoch in epochs]
        return [
            (epoch, self._bind_globals(self._restore_module(vector, state), state))
            for epoch, vector, state in zip(epochs, vectors, states, strict=True)
        ]

    def build_rescaled_module(self, outer: Encoder) -> nn.Sequential:
        """Return a module whose inputs and outputs have the scaling and the link of `outer`."""
        inner, network = self.encoder, self.build_module()
        rescale = Rescale((outer.center, outer.scale), (inner.center, inner.scale))
        conversion = LinkConversion(create_task(inner), create_task(outer)).to(self.dtype)
        if self.config.model._target_:
            return nn.Sequential(rescale, network, conversion)
        layers = list(network.requires_grad_(False).children())
        if conversion.is_source_log or conversion.is_target_log:
            layers.append(conversion)
        else:
            head = cast(nn.Linear, layers[-1])
            head.weight.mul_(conversion.rescale.factor[:, None])
            head.bias.copy_(conversion(head.bias))
        module = nn.Sequential(rescale, *layers).requires_grad_(True)
        return self._bind_globals(module, self._python_state)

    def compute_coefficients(self) -> Coefficients | None:
        model = self.config.model
        return extract_coefficients(model, self._state_dict, self.encoder, self._transform)
