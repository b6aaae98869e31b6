"""The epochs that end with an evaluation, apart from a job's last one.

They do not depend on the job's length, so an extended job has the curves of a longer one, and the
members of a pack evaluate together.
"""

import bisect
from dataclasses import dataclass

LOG_EVALUATIONS_PER_DECADE = 20
# 1, 2, ..., 10, 11, 13, 14, 16, 18, 20, 22, 25, ..., beyond the limit of `trainer.steps`.
_LOG_MULTIPLES = sorted(
    {round(10 ** (i / LOG_EVALUATIONS_PER_DECADE)) for i in range(11 * LOG_EVALUATIONS_PER_DECADE)}
)


@dataclass(frozen=True, slots=True)
class EvaluationSchedule:
    interval: int  # `trainer.eval_every`
    is_logarithmic: bool

    def get_epoch(self, epoch: int) -> int:
        """Return the first scheduled epoch from `epoch` on."""
        if self.is_logarithmic:
            return _LOG_MULTIPLES[self.count_evaluations(epoch) - 1] * self.interval
        return epoch + -epoch % self.interval

    def count_evaluations(self, epoch: int) -> int:
        """Count the scheduled epochs up to and including `get_epoch(epoch)`."""
        multiple = -(-epoch // self.interval)
        return bisect.bisect_left(_LOG_MULTIPLES, multiple) + 1 if self.is_logarithmic else multiple
