"""Repeats the checks of custom code while a pack trains, at a bounded cost."""

__lazy_modules__ = ["adaptnet.backends.native.verification"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from adaptnet.backends.equivalence.module_probe import ModuleProbe
from adaptnet.backends.equivalence.side_effects import get_construction_reason
from adaptnet.backends.equivalence.traits import EquivalenceError
from adaptnet.backends.native.verification import get_mismatch_reason
from adaptnet.backends.resource_estimates import estimate_step_flops
from adaptnet.backends.spec import job_setup
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.randomness import global_state_lock
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker, format_variable
from adaptnet.training.member import Member

# The work before the first repeated check is some 30 times the check's own.
_MIN_BATCHED_STEPS, _MIN_COMPILED_FLOPS = 1024, 3e10
_INTERVAL_GROWTH = 8


@dataclass
class _CheckSchedule:
    """The packs that run the same code share it, so that many short ones are checked too."""

    next_check_step: int
    step_count: int = 0


class EquivalenceVerifier:
    """Checks a batched or compiled pack. A failed check raises an `EquivalenceError`."""

    def __init__(self, members: Sequence[Member]) -> None:
        spec = members[0].spec
        self._is_compiled, self._interval = spec.is_compiled, _MIN_BATCHED_STEPS
        if self._is_compiled:
            self._interval = max(1, int(_MIN_COMPILED_FLOPS / estimate_step_flops(spec)))
        self._last_step_counts = {member: member.state.step_count for member in members}
        self._unchecked_step_count = 0
        key = ("verification", spec.backend, spec.config.custom_code_paths, repr(spec.config.model))
        self._schedule = spec.dataset.get_cached(key, lambda: _CheckSchedule(self._interval))
        self._running_members = set(members)
        self._has_callbacks = any(member.spec.config.trainer.callbacks for member in members)
        with global_state_lock:
            self._tracker = StateTracker(locate_training_code(spec.config))
        for member in members:
            self._check_initial_state(member)

    def _check_initial_state(self, member: Member) -> None:
        if member.state.python_state is not None:
            raise EquivalenceError("it has trained eagerly so far", member.spec.config)
        spec, variables = member.spec, member.spec.traits.scratch_variables
        network, seed = cast(ModuleNetwork, spec.network), spec.config.seed
        if reason := get_construction_reason(network, seed, spec.dataset.dtype, variables):
            raise EquivalenceError(reason)

    def check_members(self, members: Sequence[Member]) -> None:
        """Call with the members that have just completed an epoch, before they are saved."""
        if not members:
            return
        member = members[0]
        new_step_count = member.state.step_count - self._last_step_counts[member]
        self._schedule.step_count += new_step_count
        self._unchecked_step_count += new_step_count
        self._last_step_counts |= {member: member.state.step_count for member in members}
        stopped_members = {member for member in members if member.status != "running"}
        self._running_members -= stopped_members
        is_due = self._schedule.step_count >= self._schedule.next_check_step
        if not self._running_members:
            is_due |= self._unchecked_step_count >= self._interval
        if is_due or stopped_members or self._has_callbacks:
            self._check_globals()
        if self._is_compiled and member.status == "diverged":  # Compiled code may be the cause.
            self._check_step(member.spec, member.state.best_weights)
        elif is_due and member.status != "diverged":
            self._unchecked_step_count = 0
            self._schedule.next_check_step = _INTERVAL_GROWTH * self._schedule.step_count
            self._check_step(member.spec, member.state.weights)

    def _check_globals(self) -> None:
        with global_state_lock:
            if changes := self._tracker.list_changes():
                self._tracker.roll_back(self._tracker.baseline)  # The jobs start again.
                raise EquivalenceError(f"the variable {format_variable(changes[0])} has changed")

    def _check_step(self, spec: TrainingSpec, weights: Tensor) -> None:
        if self._is_compiled:
            reason = get_mismatch_reason(spec, weights.cpu())
        else:
            network = job_setup.get_module_network(spec.config, spec.dataset)
            probe = ModuleProbe(spec.config, spec.dataset, network, spec.batch_sizes, weights)
            reason = probe.run().eager_reason
        if reason:
            raise EquivalenceError(reason)
