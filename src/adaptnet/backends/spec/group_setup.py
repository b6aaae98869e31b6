"""Resolves a job's `optimizer.groups` and `optimizer.scheduler` against its network and length."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.equivalence.traits import CustomCodeTraits
from adaptnet.config import Config
from adaptnet.errors import UserError, format_suggestion
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.network import Network
from adaptnet.models.randomness import seed_global_generators
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker
from adaptnet.optim.custom_optimizer import CustomOptimizer
from adaptnet.optim.group_schedule import GroupSchedule
from adaptnet.optim.lr_schedulers import GroupOptions
from adaptnet.optim.parameter_groups import ParameterGroup, build_param_groups
from adaptnet.optim.schedules import ScheduleSpec


def create_group_schedule(
    spec: ScheduleSpec, dataset: EncodedDataset, network: Network
) -> GroupSchedule | None:
    """Return None for a job with neither key. Jobs that differ only in their seed share one."""
    config, optimizer = spec.config, spec.config.optimizer
    if config.is_closed_form or not (optimizer.scheduler or optimizer.groups):
        return None
    names = tuple(name for name, slot in network.slots.items() if slot.is_trainable)
    probe = partial(_probe_options, config, cast(ModuleNetwork, network))
    schedule = dataset.get_cached(
        ("groups", repr(optimizer), names, spec.total_steps, spec.steps_per_epoch),
        lambda: GroupSchedule(spec, names, probe, dataset.get_cached),
    )
    if schedule.is_plateau and "val" not in dataset.splits:
        raise UserError("ReduceLROnPlateau requires validation rows. Raise data.val_fraction.")
    return schedule


def _probe_options(
    config: Config, network: ModuleNetwork, groups: Sequence[ParameterGroup]
) -> GroupOptions:
    with seed_global_generators(0), StateTracker(locate_training_code(config)).preserve():
        parameters = dict(network.build_initial_module(0).named_parameters())
        param_groups = build_param_groups(groups, parameters)
        optimizer = CustomOptimizer(config.optimizer, list(parameters.values()), param_groups)
        known_names = [*getattr(optimizer.instance, "defaults", ()), *config.optimizer.arguments]
        for group in groups:
            for name in (name for name in group.options if name not in known_names):
                raise UserError(
                    f"{group.key}.{name} is not an option of {config.optimizer._target_}. "
                    f"{format_suggestion(name, known_names)}"
                )
            # PyTorch validates a constructor's arguments, but not a group's.
            if group.options and str(config.optimizer._target_).startswith("torch.optim."):
                CustomOptimizer(group.config, [parameters[name] for name in group.names])
    return [
        {name: value for name, value in group.items() if name != "params"}
        for group in optimizer.instance.param_groups
    ]


def add_batching_reason(
    traits: CustomCodeTraits, config: Config, schedule: GroupSchedule | None
) -> CustomCodeTraits:
    """Return `traits` with the reason, if any, why `schedule` cannot run on stacked weights."""
    if schedule is None or traits.batching_reason:
        return traits
    reason = None
    if traits.unused_parameters and (config.optimizer.groups or config.optimizer._target_):
        name = min(traits.unused_parameters)
        reason = f"its parameter {name} gets no gradient, so its optimizer skips it"
    if len({rule.update for rule in schedule.rules}) != 1:
        reason = "its optimizer's groups and scheduler require the real parameters"
    return replace(traits, batching_reason=reason)
