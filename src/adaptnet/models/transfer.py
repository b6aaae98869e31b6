"""`model.init_from`: validates a pretrained network, and selects the tensors to start from."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adaptnet.config import ModelConfig, to_primitives
from adaptnet.data import Encoder, encoder_transfer
from adaptnet.errors import UserError, format_list
from adaptnet.models.input_transform import create_input_transform
from adaptnet.models.network import Network

NamedTensors = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class PretrainedNetwork:
    """A network as its checkpoint holds it. Nothing here runs code that its config names."""

    config: ModelConfig
    encoder: Encoder
    knots: Tensor
    state_dict: NamedTensors
    extra_states: Mapping[str, Any]  # as in a `PythonState`

    def validate_config(self, config: ModelConfig) -> None:
        """Raise if the built-in architectures differ. `select_tensors` checks a custom module."""
        if config._target_:
            return
        if self.config._target_:
            raise UserError(
                f"The run in model.init_from trained the module {self.config._target_}. Name it "
                "here too, in model._target_."
            )
        if overrides := _list_required_overrides(self.config, config):
            raise UserError(
                f"The network in model.init_from={config.init_from} has another architecture. To "
                f"match it, set {shlex.join(overrides)}"
            )

    def validate_inputs(self, encoder: Encoder) -> None:
        """Raise unless the inputs match by position. Names may differ, but none may have moved."""
        expected, actual = self.encoder.feature_names, encoder.feature_names
        indices = {name: index for index, name in enumerate(expected)}
        has_moved = any(indices.get(name, index) != index for index, name in enumerate(actual))
        if len(expected) != len(actual) or has_moved:
            present = {item.name for item in encoder.inputs}
            missing = [item.name for item in self.encoder.inputs if item.name not in present]
            raise UserError(
                f"The network in model.init_from takes {len(expected):,} encoded inputs, from "
                f"columns that this data lacks or leaves out: {format_list(missing)}. Supply them, "
                "and check data.features and data.ignore."
            )

    def list_warnings(self, encoder: Encoder) -> list[str]:
        """Return the reasons why the new network's initial predictions will differ."""
        messages = []
        if not encoder_transfer.has_same_inputs(self.encoder, encoder):
            messages.append(
                "the columns are not those of the run in model.init_from, so their scaling is "
                "refitted and they are matched to its inputs by position"
            )
        if not encoder_transfer.has_same_outputs(self.encoder, encoder):
            messages.append(
                "the outputs are not those of the run in model.init_from, so the last layer is "
                "reinitialized"
            )
        elif encoder.task == "regression" and not encoder.target_mean:
            messages.append(
                "the targets have another range than in the run in model.init_from, so their "
                "scaling is refitted"
            )
        elif _has_unscaled_targets(encoder) and not _has_unscaled_targets(self.encoder):
            messages.append(
                "the run in model.init_from scaled its targets, and this one does not. To start "
                "from its predictions, set data.target_scaling=standard"
            )
        return messages

    def select_tensors(
        self, network: Network, config: ModelConfig, encoder: Encoder
    ) -> NamedTensors:
        """Return the tensors under the names in `network`, without the head if outputs differ."""
        expected = network.state_dict(torch.zeros(network.vector_size))
        tensors = self.state_dict if config._target_ else self._rename_tensors(list(expected))
        head_names = []
        if not encoder_transfer.has_same_outputs(self.encoder, encoder):
            output_counts = self.encoder.output_count, encoder.output_count
            head_names = _find_head_tensor_names(tensors, expected, *output_counts)
        elif not config._target_:
            self._validate_init_options(config)
        for name in dict.fromkeys([*expected, *tensors]):
            old_shape, new_shape = _format_shape(tensors, name), _format_shape(expected, name)
            if old_shape != new_shape and name not in head_names:
                raise UserError(
                    f"The tensor {name} is {old_shape} in model.init_from={config.init_from}, and "
                    f"{new_shape} in this model. Use the model arguments and the column types of "
                    "that run."
                )
        return {name: tensor for name, tensor in tensors.items() if name not in head_names}

    def copy_weights_into(
        self, vector: Tensor, network: Network, config: ModelConfig, encoder: Encoder
    ) -> None:
        tensors = self.select_tensors(network, config, encoder)
        network.fill_vector(vector, {**network.get_named_views(vector), **tensors})

    def _rename_tensors(self, names: list[str]) -> NamedTensors:
        """Match built-in layers by order, since dropout shifts the numbers in their names."""
        transform = create_input_transform(self.config, self.encoder.continuous, self.knots)
        fixed = transform.state_dict(prefix="0.") if transform else {}
        learned = [tensor for name, tensor in self.state_dict.items() if name not in fixed]
        return dict(zip(names, learned, strict=True)) if len(names) == len(learned) else {}

    def _validate_init_options(self, config: ModelConfig) -> None:
        """Reject options with no effect, unless they repeat the pretrained run's config."""
        for name, allowed in (("init", ("auto", "mup", "siren")), ("init_scale", (1,))):
            if getattr(config, name) not in (*allowed, getattr(self.config, name)):
                raise UserError(
                    f"model.{name} would have no effect, since every weight comes from "
                    "model.init_from. Remove it."
                )


def _has_unscaled_targets(encoder: Encoder) -> bool:
    return not encoder.target_center.any() and bool((encoder.target_scale == 1).all())


def _list_required_overrides(pretrained: ModelConfig, config: ModelConfig) -> list[str]:
    """Return the overrides that make `config` compute the same function of the same weights."""
    names = ["basis", "clip", "bins", "cosines", "input_scale"]
    if pretrained.basis != "identity":
        names.append("degree")
    if pretrained.hidden_widths:
        names += ["activation", "norm"]
    if pretrained.hidden_widths != config.hidden_widths and pretrained.name != "linear":
        is_list = isinstance(pretrained.width, tuple)
        names = ["width", *names] if is_list else ["width", "depth", *names]
    if pretrained.residual_layer_indices or config.residual_layer_indices:
        names.append("residual")
    values = {name: getattr(pretrained, name) for name in names}
    values = {name: value for name, value in values.items() if value != getattr(config, name)}
    if pretrained.activation == "sine" and pretrained.sine_frequency != config.sine_frequency:
        values["omega"] = pretrained.sine_frequency
    overrides = [f"model.{name}={_format_override_value(value)}" for name, value in values.items()]
    has_other_depth = len(pretrained.hidden_widths) != len(config.hidden_widths)
    if has_other_depth and pretrained.name != config.name:
        overrides.insert(0, f"model={pretrained.name}")
    return overrides


def _format_override_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(to_primitives(value), separators=(",", ":"))


def _find_head_tensor_names(
    old: NamedTensors, new: NamedTensors, old_output_count: int, new_output_count: int
) -> list[str]:
    """Return the names of the output layer's tensors."""
    shared = [name for name in new if name in old]
    if old_output_count != new_output_count:

        def list_resized_dimensions(name: str) -> set[tuple[int, int]]:
            pairs = zip(old[name].shape, new[name].shape, strict=False)
            return {(old_size, new_size) for old_size, new_size in pairs if old_size != new_size}

        expected = {(old_output_count, new_output_count)}
        return [name for name in shared if list_resized_dimensions(name) == expected]
    # No shape has changed, so the head is the last module that has a row for each output.
    owners = [n.rpartition(".")[0] for n in shared if new[n].shape[:1] == (new_output_count,)]
    return [name for name in shared if name.rpartition(".")[0] in owners[-1:]]


def _format_shape(tensors: NamedTensors, name: str) -> str:
    return f"of shape {tuple(tensors[name].shape)}" if name in tensors else "absent"
