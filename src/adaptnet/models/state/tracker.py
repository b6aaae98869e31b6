"""Captures, compares, restores and exports the variables that custom code can reach."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from adaptnet.errors import UserError
from adaptnet.models.state.codec import CPU, Codec, Encoded, find_opaque
from adaptnet.models.state.namespaces import HOOKS, UNBOUND, NamespaceFinder

type Variable = tuple[str, str]  # the path of a namespace, and a name in it
type Snapshot = dict[Variable, tuple[Any, Encoded]]  # each value, and its content at the time
# Plain data: each variable's content, and whether it is still the original object. None if deleted.
type StoredVariables = dict[Variable, tuple[Encoded, bool] | None]


def format_variable(variable: Variable) -> str:
    return ".".join(variable)


def is_structural_variable(variable: Variable) -> bool:
    """Return whether `variable` lists a module's submodules or hooks."""
    return variable[1] in ("_modules", HOOKS)


def create_storage_error(name: str, description: str) -> UserError:
    return UserError(
        f"Training changes {name}, and a checkpoint cannot store {description} safely. Keep such "
        "state in buffers, or in numbers, text, tensors and arrays of up to 4 MB, random "
        "generators, and lists, sets and dictionaries of those."
    )


class StateTracker:
    """Tracks the variables that were reachable when it was created."""

    def __init__(
        self,
        custom_code: Mapping[str, Any],
        instances: Mapping[str, Any] | None = None,
        device: torch.device = CPU,
    ) -> None:
        """Find the variables, and capture them as the baseline.

        Args:
            custom_code: The functions and classes that a config names, by config key.
            instances: The objects that one job creates: its `model`, `loss` and `optimizer`.
            device: The device of the job's tensors.
        """
        instances = instances or {}
        self._codec = Codec(device)
        network: nn.Module | None = instances.get("model")
        finder = NamespaceFinder(self._codec, custom_code.values(), network)
        for roots, is_global in ((custom_code, True), (instances, False)):
            for path, root in roots.items():
                finder.visit(root, path, is_global)
        self._namespaces = finder.namespaces
        self.baseline = self.capture()
        self._loaded: StoredVariables = {}

    def is_global(self, variable: Variable) -> bool:
        return self._namespaces[variable[0]].is_global

    def capture(self) -> Snapshot:
        return {
            (path, name): (value, self._codec.encode(value))
            for path, namespace in self._namespaces.items()
            for name, value in namespace.read().items()
        }

    def list_changes(self, snapshot: Snapshot | None = None) -> list[Variable]:
        """Return the variables that differ from the baseline: now, or in `snapshot`."""
        return list_differences(self.baseline, self.capture() if snapshot is None else snapshot)

    def assign(self, variable: Variable, value: Any) -> None:
        self._namespaces[variable[0]].write(variable[1], value)

    def roll_back(self, snapshot: Snapshot, only_globals: bool = False) -> None:
        """Bind each variable to its object in `snapshot`, with the content that it had then."""
        current = self.capture()
        for variable in {**current, **snapshot}:
            if only_globals and not self.is_global(variable):
                continue
            value, encoded = snapshot.get(variable, (UNBOUND, UNBOUND))
            current_value, current_encoded = current.get(variable, (UNBOUND, UNBOUND))
            if current_value is value and current_encoded == encoded:
                continue
            if value is not UNBOUND and self._codec.encode(value) != encoded:
                value = self._codec.decode(encoded, value)
            self.assign(variable, value)

    @contextmanager
    def preserve(self) -> Iterator[None]:
        """Undo every change that the body makes."""
        snapshot = self.capture()
        try:
            yield
        finally:
            self.roll_back(snapshot)

    def export_changes(
        self, optional: Collection[Variable] = (), include_attributes: bool = False
    ) -> StoredVariables:
        """Return the changed variables as plain data, or raise for one that cannot be stored.

        Args:
            optional: Variables that are left out if they cannot be stored.
            include_attributes: Whether to include the instances' unchanged attributes too.
        """
        snapshot, stored = self.capture(), dict(self._loaded)
        changes = dict.fromkeys([*self.list_changes(snapshot), *self._loaded])
        attributes = [v for v in snapshot if not self.is_global(v)] if include_attributes else []
        for variable in (*changes, *attributes):
            if variable not in snapshot:
                stored[variable] = None
                continue
            value, encoded = snapshot[variable]
            if description := self._describe_unstorable(variable, encoded):
                if variable in changes and variable not in optional:
                    raise create_storage_error(format_variable(variable), description)
                continue
            was_rebound = (self._loaded.get(variable) or (None, True))[1] is False
            is_original = value is self.baseline.get(variable, (UNBOUND,))[0] and not was_rebound
            stored[variable] = encoded, is_original
        return stored

    def list_unstorable(self, variables: Iterable[Variable]) -> dict[Variable, str]:
        """Return a description of each of `variables` whose current value cannot be stored."""
        snapshot = self.capture()
        return {
            variable: description
            for variable in variables
            if variable in snapshot
            and (description := self._describe_unstorable(variable, snapshot[variable][1]))
        }

    def _describe_unstorable(self, variable: Variable, encoded: Encoded) -> str | None:
        if opaque := find_opaque(encoded):
            is_structural = is_structural_variable(variable)
            return "a new submodule or hook" if is_structural else opaque.describe()
        if variable[1] == HOOKS and not set(encoded[1]) <= set(self.baseline[variable][1][1]):
            return "a new hook"
        return None

    def select_globals(self, stored: StoredVariables) -> StoredVariables:
        return {
            variable: entry
            for variable, entry in stored.items()
            if variable[0] in self._namespaces and self.is_global(variable)
        }

    def assign_globals(self, stored: StoredVariables) -> None:
        """Assign the `stored` globals, without counting them as changes to export."""
        loaded = dict(self._loaded)
        self.load(self.select_globals(stored))
        self._loaded = loaded

    def load(self, stored: StoredVariables, include_globals: bool = True) -> None:
        """Assign those of the `stored` variables that belong to the tracked namespaces."""
        for variable, entry in stored.items():
            namespace = self._namespaces.get(variable[0])
            if namespace is None or (namespace.is_global and not include_globals):
                continue
            self._loaded[variable] = entry
            if entry is None:
                self.assign(variable, UNBOUND)
                continue
            encoded, is_original = entry
            current = namespace.read().get(variable[1], UNBOUND)
            if self._codec.encode(current) == encoded:
                continue
            try:
                self.assign(variable, self._codec.decode(encoded, current if is_original else None))
            except KeyError as error:
                raise UserError(
                    f"The saved {format_variable(variable)} refers to {error}, which no longer "
                    "exists. Restore the code that the run was trained with."
                ) from None


def list_differences(before: Snapshot, after: Snapshot) -> list[Variable]:
    unbound = (UNBOUND, UNBOUND)
    return [
        variable
        for variable in {**before, **after}
        if before.get(variable, unbound)[1] != after.get(variable, unbound)[1]
    ]
