"""Ridge and logistic regression in NumPy, fast enough to run after every fit.

Shapes: N rows, D columns, K outputs, and R principal components. Sample weights are normalized to
a mean of 1, so that the effect of a penalty does not depend on their unit.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_RIDGE_PENALTIES = 10.0 ** np.arange(-3, 4.1, 0.5)
_EPSILON = 1e-12  # relative to the largest eigenvalue
_INTERCEPT_PENALTY = 1e-3  # keeps the intercept finite for a class with no rows
_MAX_ITERATIONS, _LBFGS_HISTORY_SIZE = 60, 10
_TOLERANCE = 1e-4  # on the predicted decrease of the next step, relative to the loss
_ARMIJO_CONSTANT, _MIN_STEP_SIZE = 1e-4, 1e-8


@dataclass(frozen=True, eq=False)
class LinearModel:
    coefficients: np.ndarray  # (D, K)
    intercept: np.ndarray  # (K,)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coefficients + self.intercept


class _PrincipalComponents:
    """The columns, centered and decorrelated by a rotation, which preserves an L2 penalty."""

    def __init__(self, x: np.ndarray, weight: np.ndarray | None) -> None:
        self.weight = np.ones(len(x)) if weight is None else weight / weight.mean()
        self._mean = self.weight @ x / len(x)
        centered = x - self._mean
        scaled = centered if weight is None else centered * np.sqrt(self.weight)[:, None]
        is_wide = x.shape[1] > len(x)
        values, vectors = np.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
        is_nonzero = values > _EPSILON * values.max(initial=0)
        self.eigenvalues, vectors = values[is_nonzero], vectors[:, is_nonzero]
        self._axes = scaled.T @ vectors / np.sqrt(self.eigenvalues) if is_wide else vectors
        self.projections = centered @ self._axes  # (N, D) @ (D, R)

    def to_linear_model(self, coefficients: np.ndarray, intercept: np.ndarray) -> LinearModel:
        """Convert (R, K) `coefficients` of the components to a model of the original columns."""
        coefficients = self._axes @ coefficients
        return LinearModel(coefficients, intercept - self._mean @ coefficients)


def compute_max_rows(multiplication_count: float, column_count: int) -> float:
    """Return the N at which a fit's Gram matrix, N × D × min(N, D), costs that much."""
    per_column = multiplication_count / column_count
    return max(multiplication_count / column_count**2, math.sqrt(per_column))


def fit_ridge(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None
) -> tuple[LinearModel, np.ndarray]:
    """Return the model of (N, K) `y` and its (N, K) leave-one-out (LOO) predictions.

    Each target gets the penalty with the lowest LOO error.
    """
    components = _PrincipalComponents(x, weight)
    z, weight = components.projections, components.weight
    mean = weight @ y / len(y)
    moments = z.T @ ((y - mean) * weight[:, None])  # (R, K)
    shrinkage = 1 / (components.eigenvalues + _RIDGE_PENALTIES[:, None])  # (penalties, R)
    leverage = (shrinkage @ (z * z).T + 1 / len(y)) * weight  # (penalties, N)
    loo_divisor = (1 - leverage).clip(_EPSILON)

    coefficients, loo = np.empty_like(moments), np.empty(y.shape)
    for k, centered in enumerate((y - mean).T):
        candidates = shrinkage * moments[:, k]
        errors = (centered - candidates @ z.T) / loo_divisor
        best = (errors**2 @ weight).argmin()
        coefficients[:, k], loo[:, k] = candidates[best], y[:, k] - errors[best]
    return components.to_linear_model(coefficients, mean), loo


def fit_logistic(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None, softmax: bool = False
) -> LinearModel:
    """Fit the logits of (N, K) 0/1 `y`: K independent labels, or with `softmax` K classes.

    The objective is scikit-learn's default: the summed log loss + ‖coefficients‖² / 2.
    """
    components = _PrincipalComponents(x, weight)
    # float32 halves the time of a step, and is far finer than the tolerance.
    weight, y = components.weight.astype(np.float32), np.ascontiguousarray(y.T, np.float32)
    frequencies = (y @ weight + 0.5) / (len(x) + 1)
    prior = np.log(frequencies if softmax else frequencies / (1 - frequencies))[:, None]
    z = np.vstack([components.projections.T, np.ones(len(x))], dtype=np.float32)  # (R + 1, N)
    penalty = np.append(np.ones(len(components.eigenvalues)), _INTERCEPT_PENALTY)
    weighted_y = y * weight

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters.astype(np.float32) @ z + prior  # (K, N)
        normalizer = compute_log_normalizer(logits, softmax)
        loss = float((normalizer * weight).sum() - (logits * weighted_y).sum())
        error = np.exp(logits - normalizer) * weight - weighted_y
        return loss + (penalty * parameters**2).sum() / 2, error @ z.T + penalty * parameters

    variance = (frequencies * (1 - frequencies))[:, None]
    hessian_diagonal = variance * np.append(components.eigenvalues, len(x)) + penalty  # at zero
    parameters = minimize_lbfgs(compute_loss_and_gradient, hessian_diagonal)
    return components.to_linear_model(parameters[:, :-1].T, parameters[:, -1] + prior[:, 0])


def compute_log_normalizer(logits: np.ndarray, softmax: bool) -> np.ndarray:
    """Return the (1, N) logsumexp of (K, N) `logits`, or without `softmax` their softplus."""
    if not softmax:
        return logits.clip(0) + np.log1p(np.exp(-np.abs(logits)))
    maximum = logits.max(axis=0, keepdims=True)
    return maximum + np.log(np.exp(logits - maximum).sum(axis=0))


def minimize_lbfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    hessian_diagonal: np.ndarray,
    tolerance: float = _TOLERANCE,
) -> np.ndarray:
    """Run L-BFGS from zero, preconditioned by an estimate of the Hessian's diagonal.

    A typical fit takes under 10 ms. Importing `scipy.optimize` takes 0.4 s, and constructing
    `torch.optim.LBFGS` takes over 1 s because it imports dynamo.
    """
    point = np.zeros_like(hessian_diagonal)
    value, gradient = objective(point)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_LBFGS_HISTORY_SIZE)
    scaling = 1 / hessian_diagonal
    for _ in range(_MAX_ITERATIONS):
        # The two-loop recursion, over steps `s` and gradient changes `y`.
        direction, alphas = -gradient, []
        for s, y, curvature in reversed(history):
            alphas.append(np.vdot(s, direction) / curvature)
            direction = direction - alphas[-1] * y
        direction = direction * scaling
        for s, y, curvature in history:
            direction = direction + (alphas.pop() - np.vdot(y, direction) / curvature) * s

        step_size, derivative = 1.0, np.vdot(gradient, direction)
        if -derivative <= tolerance * value:
            break
        while True:
            new_value, new_gradient = objective(point + step_size * direction)
            if new_value <= value + _ARMIJO_CONSTANT * step_size * derivative:
                break
            step_size /= 2
            if step_size < _MIN_STEP_SIZE:
                return point
        s, y = step_size * direction, new_gradient - gradient
        if not np.vdot(s, y) > 0:  # The loss is flat within rounding.
            return point + s
        history.append((s, y, float(np.vdot(s, y))))
        scaling = history[-1][2] / np.vdot(y, y / hessian_diagonal) / hessian_diagonal
        point, value, gradient = point + s, new_value, new_gradient
    return point
