"""Fixed basis expansions for `model=linear`.

Each expands the continuous inputs, mapped from their training range to [−1, 1]. Binary and
one-hot inputs pass through unchanged.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor, nn

from adaptnet.errors import UserError

MAX_FEATURE_COUNT = 20_000


class Basis(nn.Module):
    """Maps (N, D) encoded inputs to (N, feature_count). `input_range` is (2, D): min and max."""

    # These names are state-dict keys.
    curved: Tensor  # the indices of the continuous inputs
    plain: Tensor  # the indices of the other inputs
    middle: Tensor
    radius: Tensor

    def __init__(self, degree: int, continuous_mask: np.ndarray, input_range: Tensor) -> None:
        super().__init__()
        self.degree, self.continuous_count = degree, int(continuous_mask.sum())
        other_count = len(continuous_mask) - self.continuous_count
        self.feature_count = self.count_basis_functions() + other_count
        if self.feature_count > MAX_FEATURE_COUNT:
            raise UserError(
                f"model.degree={degree} on {self.continuous_count} inputs gives more than "
                f"{MAX_FEATURE_COUNT:,} basis functions. Lower it, or choose fewer data.features."
            )
        self.register_buffer("curved", torch.from_numpy(np.flatnonzero(continuous_mask)))
        self.register_buffer("plain", torch.from_numpy(np.flatnonzero(~continuous_mask)))
        low, high = input_range[:, self.curved]
        self.register_buffer("middle", (low + high) / 2)
        self.register_buffer("radius", torch.where(high > low, (high - low) / 2, 1))

    def count_basis_functions(self) -> int:
        raise NotImplementedError

    def evaluate_basis_functions(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        u = (x.index_select(1, self.curved) - self.middle) / self.radius
        return torch.cat([self.evaluate_basis_functions(u), x.index_select(1, self.plain)], dim=1)

    def _build_grid(self, levels: Sequence[float]) -> Tensor:
        """Return the Cartesian product of `levels` over the inputs: (levels ** inputs, inputs)."""
        points = list(itertools.product(levels, repeat=self.continuous_count))
        return torch.tensor(points, dtype=self.middle.dtype)


class PolynomialBasis(Basis):
    """Products of Chebyshev polynomials: the span of the monomials, but well conditioned."""

    def count_basis_functions(self) -> int:
        return math.comb(self.continuous_count + self.degree, self.degree) - 1

    def _list_terms(self) -> list[Counter[int]]:
        """Return, for each feature, its Chebyshev order in each input that it involves."""
        indices = range(self.continuous_count)
        return [
            Counter(inputs)
            for degree in range(1, self.degree + 1)
            for inputs in itertools.combinations_with_replacement(indices, degree)
        ]

    def evaluate_basis_functions(self, u: Tensor) -> Tensor:
        orders = [torch.ones_like(u), u]
        for _ in range(self.degree - 1):
            orders.append(2 * u * orders[-1] - orders[-2])
        table = torch.cat(orders, dim=1)  # column k·inputs + i is Tₖ(uᵢ); column 0 is 1
        count = self.continuous_count
        terms = [[k * count + i for i, k in term.items()] for term in self._list_terms()]
        factors = itertools.zip_longest(*terms, fillvalue=0)
        first, *rest = (table.index_select(1, torch.tensor(columns)) for columns in factors)
        return math.prod(rest, start=first)

    def compute_monomial_coefficients(
        self, weights: np.ndarray, center: np.ndarray, scale: np.ndarray
    ) -> dict[tuple[tuple[int, int], ...], float]:
        """Expand the weighted features as a polynomial in v, where x = (v − center) / scale.

        A key lists (input, power) pairs, and the empty key is the constant.
        """
        indices = self.curved.tolist()
        middle = center[indices] + scale[indices] * self.middle.double().numpy()
        radius = scale[indices] * self.radius.double().numpy()
        coefficients: dict[tuple[tuple[int, int], ...], float] = defaultdict(float)
        for term, weight in zip(self._list_terms(), weights, strict=False):
            factors = []
            for i, order in term.items():
                u = Polynomial([-middle[i] / radius[i], 1 / radius[i]])
                expansion = Chebyshev.basis(order)(u).coef.tolist()
                factors.append([(indices[i], power, c) for power, c in enumerate(expansion)])
            for product in itertools.product(*factors):
                key = tuple((i, power) for i, power, _ in product if power)
                coefficients[key] += weight * math.prod(c for _, _, c in product)
        return coefficients


class RBFBasis(Basis):
    """Gaussians on a grid of degree + 1 centers along each input, with a width of one grid step."""

    def count_basis_functions(self) -> int:
        return (self.degree + 1) ** self.continuous_count

    def evaluate_basis_functions(self, u: Tensor) -> Tensor:
        centers = self._build_grid(np.linspace(-1, 1, self.degree + 1).tolist())
        squared = sum((u[:, i, None] - centers[:, i]) ** 2 for i in range(self.continuous_count))
        return torch.exp(-torch.as_tensor(squared) * (self.degree / 2) ** 2)


class FourierBasis(Basis):
    """Sines and cosines of up to `degree` half-periods over each input's range.

    The period is twice the range, so the fit may differ between the two ends of the range.
    """

    def count_basis_functions(self) -> int:
        return (2 * self.degree + 1) ** self.continuous_count - 1

    def evaluate_basis_functions(self, u: Tensor) -> Tensor:
        frequencies = self._build_grid(range(-self.degree, self.degree + 1))
        # k and −k span the same functions.
        angles = u @ frequencies[len(frequencies) // 2 + 1 :].T * (math.pi / 2)
        return torch.cat([angles.sin(), angles.cos()], dim=1)


BASES = {"polynomial": PolynomialBasis, "rbf": RBFBasis, "fourier": FourierBasis}
