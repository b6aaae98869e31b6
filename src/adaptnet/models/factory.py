"""Builds the network that a `ModelConfig` describes."""

import copy
import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.config import ModelConfig
from adaptnet.data import Encoder
from adaptnet.errors import UserError
from adaptnet.models.input_transform import InputTransform
from adaptnet.models.mlp import MLP
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.network import Network
from adaptnet.models.raw_tensors import restore_tensor
from adaptnet.models.state.roots import locate_model_code


def build_mlp(config: ModelConfig, encoder: Encoder, transform: InputTransform | None) -> MLP:
    """Build a built-in network. Its submodules are numbered from 1 if `transform` precedes it."""
    n_in = transform.feature_count if transform else encoder.feature_count
    continuous_count, first_index = int(encoder.continuous.sum()), 1 if transform else 0
    return MLP(config, n_in, encoder.output_count, continuous_count, first_index)


def build_module_network(
    config: ModelConfig, encoder: Encoder, transform: InputTransform | None, dtype: torch.dtype
) -> ModuleNetwork:
    """Build a custom module's network, or a built-in one that trains with custom code."""
    code = locate_model_code(config)
    if config._target_:
        n_in, n_out = encoder.feature_count, encoder.output_count
        label = custom_code.get_short_name(config._target_)
        key: Hashable = (config._target_, repr(config.arguments), n_in, n_out, encoder.input_format)
        factory = partial(_create_custom_module, config, encoder, dtype)
        return ModuleNetwork(factory, code, n_in, key, label)

    mlp = build_mlp(config, encoder, transform)

    def create_module(seed: int) -> nn.Module:
        with custom_code.wrap_custom_code_errors(f"model.activation={config.activation}"):
            module = mlp.create_module(mlp.create_initial_weights(seed, dtype))
        for name in mlp.frozen_module_names:
            module.get_submodule(name).requires_grad_(False)
        return module

    key = (mlp.pack_key, config.dropout, transform is None)
    return ModuleNetwork(create_module, code, mlp.widths[0], key, mlp.label, is_built_in=True)


def prepend_transform(transform: InputTransform | None, network: nn.Module) -> nn.Module:
    """Return the full model, which takes encoded inputs."""
    if not transform:
        return network
    model = nn.Sequential(copy.deepcopy(transform).train(network.training), *network.children())
    model.training = network.training
    return model


def build_model_state_dict(
    network: Network, transform: InputTransform | None, vector: Tensor
) -> dict[str, Tensor]:
    """Return the state dict of the full model, including `transform`."""
    transform_tensors = dict(transform.state_dict(prefix="0.")) if transform else {}
    return transform_tensors | network.state_dict(vector)


def _create_custom_module(
    config: ModelConfig, encoder: Encoder, dtype: torch.dtype, seed: int
) -> nn.Module:
    name = f"model._target_={config._target_}"
    target = custom_code.locate(config._target_ or "", "model._target_")
    if isinstance(target, nn.Module) and config.arguments:
        raise UserError(
            f"The model is a module that is already built, so it cannot take "
            f"{', '.join(f'model.{key}' for key in config.arguments)}. Pass its class."
        )
    with custom_code.wrap_custom_code_errors(name):
        if isinstance(target, nn.Module):
            module = _copy_module(target)
        else:
            sizes = {"n_in": encoder.feature_count, "n_out": encoder.output_count}
            arguments = {key: size for key, size in sizes.items() if takes_keyword(target, key)}
            arguments |= custom_code.instantiate_arguments(config.arguments, "model")
            validate_call_arguments(target, name, **arguments)
            module = target(**arguments)
        if not isinstance(module, nn.Module):
            raise UserError(f"{name} must return an nn.Module, got {type(module).__name__}.")
        module.to("cpu", dtype)
        if any(map(nn.parameter.is_lazy, module.parameters())):  # An input sets their shapes.
            x, row_format = torch.zeros(2, encoder.feature_count, dtype=dtype), encoder.input_format
            module.eval()(restore_tensor(x, row_format, dtype) if row_format else x)
        return module


def takes_keyword(target: Any, name: str) -> bool:
    parameters = inspect.signature(target).parameters if callable(target) else {}
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def _copy_module(original: nn.Module) -> nn.Module:
    """Copy a module with its parameters' hooks and attributes, which `deepcopy` drops."""
    module = copy.deepcopy(original)
    for source, parameter in zip(original.parameters(), module.parameters(), strict=True):
        vars(parameter).update(vars(source))
        for hook in (source._backward_hooks or {}).values():
            parameter.register_hook(hook)
        for hook in (source._post_accumulate_grad_hooks or {}).values():
            parameter.register_post_accumulate_grad_hook(hook)
    return module


def validate_call_arguments(
    target: object, name: str, /, *positional: object, **arguments: object
) -> None:
    """Raise a `UserError` about `name` unless the signature of `target` accepts the arguments."""
    if not callable(target):
        raise UserError(f"{name} must be a class or a function, got {type(target).__name__}.")
    try:
        inspect.signature(target).bind(*positional, **arguments)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be called with {', '.join(arguments) or 'no arguments'}: {error}. "
            "Its arguments are the keys beside its _target_."
        ) from None
