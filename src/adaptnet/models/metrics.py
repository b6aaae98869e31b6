"""The definition of each built-in metric: a term for each row, and a function of the terms' mean.

Training, the verdict and `evaluate` all score with these functions.
"""

import math
import sys
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

# As in scikit-learn, a probability counts as at least float64's machine epsilon.
MAX_LOG_LOSS = -math.log(sys.float_info.epsilon)
MAXIMIZED_METRICS = ("accuracy",)


def compute_regression_terms(error: Tensor) -> dict[str, Tensor]:
    return {"rmse": error * error, "mae": error.abs()}


def compute_classification_terms(is_correct: Tensor, cross_entropy: Tensor) -> dict[str, Tensor]:
    log_loss = torch.where(cross_entropy > MAX_LOG_LOSS, MAX_LOG_LOSS, cross_entropy)
    return {"accuracy": is_correct, "log_loss": log_loss}


def is_predicted_class(scores: Tensor, target: Tensor) -> Tensor:
    """Compare `target` with the best class along dimension 1. The first class wins a tie."""
    return scores.max(1, keepdim=True).indices == target


def finalize_metrics[Values: (Tensor, np.ndarray)](
    means: Mapping[str, Values],
) -> dict[str, Values]:
    """Convert the mean of each metric's terms to the metric."""
    return {name: mean**0.5 if name == "rmse" else mean for name, mean in means.items()}
