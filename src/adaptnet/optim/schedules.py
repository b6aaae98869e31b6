"""Learning-rate schedules, as multipliers that are computed on the host."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adaptnet.config import Config


class ScheduleSpec(Protocol):
    """A job's config, with its training length resolved to steps."""

    config: Config
    total_steps: int
    steps_per_epoch: int


@dataclass(frozen=True)
class Schedule:
    name: str
    total_steps: int
    warmup_steps: int
    steps_per_decay: int
    decay_factor: float

    @classmethod
    def from_spec(cls, spec: ScheduleSpec) -> "Schedule":
        config, steps = spec.config.optimizer, spec.total_steps
        period = config.step_epochs * spec.steps_per_epoch
        return cls(config.schedule, steps, int(config.warmup * steps), period, config.step_factor)

    @property
    def is_constant(self) -> bool:
        return self.name == "constant" and not self.warmup_steps

    def compute_factor(self, step: np.ndarray) -> np.ndarray:
        """Return the learning rate's multiplier at each zero-based `step`."""
        factor = np.minimum((step + 1) / max(self.warmup_steps, 1), 1)
        if self.name == "step":
            return factor * self.decay_factor ** (step // self.steps_per_decay)
        if self.name == "cosine":
            decay_steps = self.total_steps - self.warmup_steps
            progress = np.maximum(step - self.warmup_steps, 0) / decay_steps
            return factor * (1 + np.cos(np.pi * progress)) / 2
        return factor
