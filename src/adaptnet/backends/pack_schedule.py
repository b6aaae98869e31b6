"""The learning rates, and any other scheduled hyperparameters, of members that step together."""

from collections.abc import Sequence

import numpy as np

from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.optim.schedules import Schedule


class PackSchedule:
    """Computes each distinct schedule once."""

    def __init__(
        self,
        specs: Sequence[TrainingSpec],
        states: Sequence[TrainingState],
        peak_rates: Sequence[float],
    ) -> None:
        """`peak_rates` apply if the members have no `group_schedule`."""
        self._is_grouped = specs[0].group_schedule is not None
        keys = [
            (spec.group_schedule or Schedule.from_spec(spec), state.plateau)
            for spec, state in zip(specs, states, strict=True)
        ]
        positions = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        self._sources, self.source_indices = list(positions), np.array([positions[k] for k in keys])
        scales = np.ones(len(specs)) if self._is_grouped else np.array(peak_rates)
        self.scales = scales[:, None, None]
        self.is_constant = all(isinstance(x, Schedule) and x.is_constant for x, _ in positions)

    def compute_sources(self, steps: np.ndarray) -> np.ndarray:
        """Return (schedules, rows, n) values, to be indexed by `source_indices` and scaled."""
        return np.stack(
            [
                schedule.compute_factor(steps)[None]
                if isinstance(schedule, Schedule)
                else schedule.compute_inputs(steps, plateau)
                for schedule, plateau in self._sources
            ]
        )

    def compute_inputs(self, steps: np.ndarray) -> np.ndarray:
        """Return the (M, rows, n) values at zero-based `steps`. Row 0 is the logged rate."""
        return self.compute_sources(steps)[self.source_indices] * self.scales
