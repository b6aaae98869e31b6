"""Validates a job's config against its data, builds its network and probes its custom code."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from adaptnet import custom_code
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.equivalence.module_probe import ModuleProbe
from adaptnet.backends.equivalence.optimizer_probe import get_optimizer_eager_reason
from adaptnet.backends.equivalence.traits import CustomCodeTraits
from adaptnet.config import Config
from adaptnet.errors import UserError, get_choice
from adaptnet.models.factory import build_mlp, build_module_network
from adaptnet.models.losses import CustomLoss, Loss, squared_error
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.network import Network
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker, format_variable
from adaptnet.optim.custom_optimizer import is_elementwise
from adaptnet.optim.optimizers import OPTIMIZERS
from adaptnet.optim.torch_optimizers import resolve_torch_optimizer


def validate_job_config(config: Config, dataset: EncodedDataset, loss: Loss) -> None:
    trainer, task = config.trainer, dataset.task
    if not config.optimizer._target_:
        get_choice(OPTIMIZERS | {"lstsq": None}, config.optimizer.name, "optimizer.name")
    if config.is_closed_form and loss.function is not squared_error:
        raise UserError(
            "optimizer=lstsq minimizes squared error, so it needs a regression task and "
            "trainer.loss=mse. Use optimizer=adam for this job."
        )
    if not dataset.encoder.has_predictions and (
        trainer.metrics or trainer.keep == "accuracy" or trainer.loss != "auto"
    ):
        key = (
            "trainer.metrics"
            if trainer.metrics
            else "trainer.keep"
            if trainer.keep == "accuracy"
            else "trainer.loss"
        )
        raise UserError(
            f"{key} needs targets, and an output of (batch, n_out) that estimates them. Remove it, "
            "and return that score from the objective, as a named term."
        )
    if trainer.objective and dataset.encoder.input_format and dataset.transform:
        raise UserError(
            "model.basis, model.bins and model.clip transform x before trainer.objective gets it, "
            "but raw tensors must reach it as they are. Remove them, and compute those features "
            "in a custom module."
        )
    if config.data.is_sampled and config.should_refit:
        raise UserError(
            "trainer.refit would have no effect, since a sampler holds no rows out of training. "
            "Remove it."
        )
    if config.data.is_sampled and trainer.class_weight:
        raise UserError(
            "trainer.class_weight cannot weigh a sampler's rows. Weigh them in a trainer.objective."
        )
    if trainer.keep == "accuracy" and "accuracy" not in task.metric_names:
        raise UserError("trainer.keep=accuracy needs classes. Use trainer.keep=loss.")
    is_weighted = trainer.class_weight or dataset.has_row_weights
    if trainer.objective and is_weighted:
        key = "trainer.class_weight" if trainer.class_weight else "data.weight"
        raise UserError(
            f"{key} cannot weigh the examples inside a trainer.objective. "
            "Remove it, and weigh them there."
        )
    if is_weighted and isinstance(loss, CustomLoss) and loss.has_batch_reduction:
        raise UserError(
            f"trainer.loss={trainer.loss} reduces a whole batch, so rows cannot be weighted. "
            "Create it with reduction='none'."
        )
    for path in trainer.callbacks:
        custom_code.locate(path, "trainer.callbacks")


def has_custom_step_code(config: Config) -> bool:
    has_custom_loss = config.trainer.objective or custom_code.is_import_path(config.trainer.loss)
    has_hooks = config.data.is_sampled or config.trainer.post_step
    return bool(
        config.model.custom_code_paths or config.optimizer._target_ or has_custom_loss or has_hooks
    )


def create_network(config: Config, dataset: EncodedDataset) -> Network:
    if has_custom_step_code(config):
        return get_module_network(config, dataset)
    return build_mlp(config.model, dataset.encoder, dataset.transform)


def get_module_network(config: Config, dataset: EncodedDataset) -> ModuleNetwork:
    network = dataset.get_cached(
        ("network", repr(config.model)),
        lambda: build_module_network(
            config.model, dataset.encoder, dataset.transform, dataset.dtype
        ),
    )
    is_muon = config.optimizer.name == "muon"
    if is_muon and len(network.get_weight_matrices(torch.empty(network.vector_size))) < 2:
        raise UserError(
            "optimizer=muon steps each trained weight matrix but the last, and this model has no "
            "other. Use optimizer=adamw."
        )
    return network


def has_batch_norm(config: Config, network: Network) -> bool:
    if config.model._target_:
        return cast(ModuleNetwork, network).has_batch_norm
    return config.model.norm == "batch" and config.model.freeze < len(config.model.hidden_widths)


def probe_custom_code(
    config: Config, dataset: EncodedDataset, network: Network, batch_sizes: tuple[int, ...]
) -> CustomCodeTraits:
    """Probe the job's custom code. The results are cached for other jobs with the same code."""
    if not has_custom_step_code(config):
        return CustomCodeTraits()
    trainer, optimizer = config.trainer, config.optimizer
    network = get_module_network(config, dataset)
    key: tuple[object, ...] = (
        repr(config.model),
        trainer.loss,
        trainer.objective,
        trainer.post_step,
        batch_sizes,
    )
    key += (format_argument_kinds(trainer.objective_arguments),)
    traits = dataset.get_cached(
        key, lambda: ModuleProbe(config, dataset, network, batch_sizes).run()
    )

    unused, reason = traits.unused_parameters, None
    if optimizer._target_ and (unused or isinstance(resolve_torch_optimizer(optimizer), str)):
        probe = partial(get_optimizer_eager_reason, config, network, unused, dataset.dtype)
        reason = dataset.get_cached((key, repr(optimizer)), probe)
    elif unused and optimizer.weight_decay:
        reason = f"its parameter {min(unused)} gets no gradient, so weight decay skips it"
    traits = replace(traits, batching_reason=traits.batching_reason or reason)

    if trainer.callbacks and not traits.state_reason:
        callback_key = ("callbacks", config.custom_code_paths, repr(config.model))
        reason = dataset.get_cached(callback_key, lambda: _get_callback_reason(config))
        traits = replace(traits, state_reason=reason)
    return traits


def format_argument_kinds(arguments: Mapping[str, Any]) -> str:
    """Return a key that ignores the value of each float, except whether it is 0."""
    return repr({name: (x == 0,) if type(x) is float else x for name, x in arguments.items()})


def _get_callback_reason(config: Config) -> str | None:
    """Return a reason to train eagerly if a callback shares a variable with the step's code."""
    paths = config.trainer.callbacks
    callbacks = {path: custom_code.locate(path, "trainer.callbacks") for path in paths}
    reachable = StateTracker(callbacks).baseline
    for variable, (value, _) in StateTracker(locate_training_code(config)).baseline.items():
        is_code = callable(value) or isinstance(value, ModuleType) or variable[1].startswith("__")
        if variable in reachable and not is_code:
            return f"a callback may change the variable {format_variable(variable)}"
    return None


def compute_lr_multipliers(
    config: Config, dataset: EncodedDataset, network: Network
) -> Tensor | None:
    """Return the learning-rate multiplier of each trainable weight, or None if all are 1."""
    if config.model.init != "mup" and not config.model.freeze:
        return None
    mlp = build_mlp(config.model, dataset.encoder, dataset.transform)
    multipliers = mlp.compute_lr_multipliers(config.optimizer.name)
    vector = torch.zeros(network.trainable_size, dtype=dataset.dtype)
    for name, view in network.get_named_views(vector).items():
        view.fill_(multipliers.get(name, multipliers.get(name.rpartition(".")[0], 1.0)))
    return vector


def requires_unsharded_batches(config: Config, network: Network, traits: CustomCodeTraits) -> bool:
    """Return whether sharding a batch across ranks could change the result."""
    has_buffers = network.vector_size > network.trainable_size
    if traits.eager_reason or traits.has_cross_row_loss or has_buffers:
        return True
    return bool(config.optimizer._target_) and not is_elementwise(config.optimizer)
