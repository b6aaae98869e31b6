"""The monotone map from a classifier's outputs to calibrated logits."""

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.models.tasks import clamp_values


def compute_segments(outputs: Tensor, knots: Tensor, is_softmax: bool) -> list[Tensor]:
    """Return the part of (N, K) `outputs` that lies between each pair of consecutive `knots`.

    A softmax head's outputs are centered first. Every segment is 0 at an output of 0, so any
    positive combination of them keeps the predicted class.
    """
    if is_softmax:
        outputs = outputs - outputs.mean(-1, keepdim=True)
    lows, highs = knots[:-1], knots[1:]
    origins = clamp_values(torch.zeros_like(lows), lows, highs)
    return [clamp_values(outputs, lows[i], highs[i]) - origins[i] for i in range(lows.shape[0])]


class ProbabilityMap(nn.Module):
    """An increasing piecewise linear function that all K outputs share, plus K offsets."""

    knots: Tensor  # (S + 1,)
    slopes: Tensor  # (S,)
    offsets: Tensor  # (K,)

    def __init__(
        self, knots: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, is_softmax: bool
    ) -> None:
        super().__init__()
        self.is_softmax = is_softmax
        for name, values in (("knots", knots), ("slopes", slopes), ("offsets", offsets)):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, outputs: Tensor) -> Tensor:
        logits, slopes = self.offsets.to(outputs.dtype), self.slopes.to(outputs.dtype)
        segments = compute_segments(outputs, self.knots.to(outputs.dtype), self.is_softmax)
        for index, segment in enumerate(segments):
            logits = logits + slopes[index] * segment
        return logits
