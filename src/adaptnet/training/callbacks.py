"""Runs the user's `trainer.callbacks` after each evaluation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet import custom_code
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.models.factory import prepend_transform
from adaptnet.models.module_state import restore_module
from adaptnet.training.member import Member


class CallbackRunner:
    """One job's callbacks. A class among them is instantiated for that job."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._functions: dict[str, Callable[..., Any]] = {}
        for path in member.spec.config.trainer.callbacks:
            callback = custom_code.locate(path, "trainer.callbacks")
            with custom_code.wrap_custom_code_errors(f"the callback {path}"):
                self._functions[path] = callback() if isinstance(callback, type) else callback

    def __bool__(self) -> bool:
        return bool(self._functions)

    def run_callbacks(self, process_group: ProcessGroup) -> None:
        """Run the callbacks on rank 0, and stop the job on every rank if one returns True."""
        if process_group.all_reduce_any(process_group.rank == 0 and self._call_functions()):
            self._member.stop_early()

    def _call_functions(self) -> bool:
        spec, state = self._member.spec, self._member.state
        scores = dict(zip(spec.history_columns, state.history[-1], strict=True))
        weights, seed = state.evaluation_weights, spec.config.seed
        module = restore_module(spec.network, weights, seed, state.python_state)
        module = prepend_transform(spec.dataset.transform, module)
        should_stop = False
        for path, function in self._functions.items():
            with custom_code.wrap_custom_code_errors(f"the callback {path}"):
                return_value = function(spec.config, state.epoch, dict(scores), module)
            should_stop |= _is_stop_request(return_value)
        return should_stop


def _is_stop_request(return_value: Any) -> bool:
    """Accept only a boolean, since a callback that ends by calling a logger may return anything."""
    is_boolean_tensor = isinstance(return_value, Tensor) and return_value.dtype == torch.bool
    return (is_boolean_tensor or isinstance(return_value, bool | np.bool_)) and bool(return_value)
