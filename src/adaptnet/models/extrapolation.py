"""An ensemble's linear extrapolation outside the range of its training inputs."""

import torch
from torch import Tensor, nn

# The trend extends for this many training ranges. A more distant value is probably a typo, so its
# effect tapers off, and at twice the distance it is treated as the end of the range.
EXTRAPOLATION_RANGE_FACTOR = 3.0


class LinearExtrapolation(nn.Module):
    """Clamps the networks' inputs to the training range, and adds a linear trend outside it.

    Bins and clipping saturate there, and the networks have no training data there.
    """

    ends: Tensor  # (2, D) the lowest and the highest encoded input; infinite where there is none
    reach: Tensor  # (D,) the distance from the range at which the trend starts to taper
    slopes: Tensor  # (2, D, K) of the outputs, below the range and above it

    def __init__(self, ends: Tensor, slopes: Tensor) -> None:
        super().__init__()
        self.register_buffer("ends", ends.clone())
        max_distance = EXTRAPOLATION_RANGE_FACTOR * (ends[1] - ends[0])
        self.register_buffer("reach", max_distance.nan_to_num(posinf=0))
        self.register_buffer("slopes", slopes.clone())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, D) clamped inputs, and the (N, K) trend to add to the outputs."""
        clamped = torch.minimum(torch.maximum(x, self.ends[0]), self.ends[1])
        below, above = self._taper_distance(clamped - x), self._taper_distance(x - clamped)
        return clamped, above @ self.slopes[1] - below @ self.slopes[0]

    def _taper_distance(self, distance: Tensor) -> Tensor:
        return torch.minimum(distance, 2 * self.reach - distance).relu()
