from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import PolynomialFeatures
from training_helpers import create_config

from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.sweeps.job_training import train_in_memory

ALL_ROWS = {"data__val_fraction": 0, "data__test_fraction": 0, "model__name": "linear"}
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * [1, 1e3, 1e-3] + [0, 1e6, 5]
Y = X @ [2, 0.003, -400] + rng.normal(size=60)


def fit_linear_model(x, y, optimizer="lstsq", task="regression", **changes):
    config = create_config(optimizer__name=optimizer, data__task=task, **ALL_ROWS, **changes)
    return train_in_memory(
        config,
        prepare_dataset(create_memory_source(x, y, config.data), config.data, config.precision),
    )


def get_coefficients(model):
    (terms,) = model.coefficients().values()
    return list(terms.values())


def test_wampler1_certified_coefficients():
    """NIST's Wampler1 is 1 + x + ... + x⁵ at x = 0..20, so every coefficient is exactly 1."""
    x = np.arange(21.0)
    model = fit_linear_model(
        x, sum(x**k for k in range(6)), model__basis="polynomial", model__degree=5
    )
    assert get_coefficients(model) == pytest.approx([1] * 6, rel=1e-8)


def test_degree_ten_polynomial():
    expected = [Fraction((-1) ** k * (k + 1), 3**k) for k in range(11)]
    points = [Fraction(-200 + 9 * i, 100) for i in range(82)]
    y = [float(sum(c * point**k for k, c in enumerate(expected))) for point in points]
    model = fit_linear_model(
        np.array(points, float), y, model__basis="polynomial", model__degree=10
    )
    assert get_coefficients(model) == pytest.approx([float(c) for c in expected], rel=1e-8)


def test_float32_coefficients_are_in_data_units():
    reference = LinearRegression(tol=0).fit((X - X.mean(0)) / X.std(0), Y)
    slopes = reference.coef_ / X.std(0)
    expected = [reference.intercept_ - slopes @ X.mean(0), *slopes]
    assert get_coefficients(fit_linear_model(X, Y, trainer__dtype="float32")) == pytest.approx(
        expected, rel=1e-9
    )


def test_cross_terms():
    x = rng.normal(size=(50, 2)) + 3
    y = np.sin(x[:, 0] * x[:, 1])
    reference = LinearRegression(fit_intercept=False).fit(PolynomialFeatures(3).fit_transform(x), y)
    model = fit_linear_model(x, y, model__basis="polynomial", model__degree=3)
    assert get_coefficients(model) == pytest.approx(reference.coef_, rel=1e-6)


def test_collinear_columns_share_their_weight():
    doubled = np.column_stack([X, X[:, 0]])
    plain, collinear = fit_linear_model(X, Y), fit_linear_model(doubled, Y)
    np.testing.assert_allclose(collinear.predict(doubled), plain.predict(X), rtol=1e-10)
    assert get_coefficients(collinear)[1] == pytest.approx(get_coefficients(plain)[1] / 2)


def test_weight_decay_is_ridge_regression():
    model = fit_linear_model(X, Y, optimizer__weight_decay=0.1)
    standard = (X - X.mean(0)) / X.std(0)
    expected = Ridge(alpha=0.1 * len(X) / 2).fit(standard, Y).predict(standard)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-9)


FULL_BATCH_SGD = {"trainer__batch_size": None, "optimizer__lr": 0.3, "optimizer__momentum": 0.8}


def test_gradient_descent_reaches_the_exact_solution():
    sgd_model = fit_linear_model(X, Y, "sgd", trainer__epochs=300, **FULL_BATCH_SGD)
    assert get_coefficients(sgd_model) == pytest.approx(
        get_coefficients(fit_linear_model(X, Y)), rel=1e-8
    )


def test_classification_matches_logistic_regression():
    x = rng.normal(size=(200, 2)) + 1
    labels = (x @ [1, -2] + rng.logistic(size=200) > 0).astype(int)
    reference = minimize(lambda w: log_loss(labels, expit(w[0] + x @ w[1:])), np.zeros(3), tol=1e-9)
    model = fit_linear_model(
        x, labels, "sgd", "classification", trainer__epochs=500, **FULL_BATCH_SGD
    )
    assert get_coefficients(model) == pytest.approx(reference.x, rel=1e-4)


@pytest.mark.parametrize("basis", ["polynomial", "rbf", "fourier"])
def test_basis_expansion_fits_nonlinear_surface(basis):
    x = np.random.default_rng(1).uniform(-2, 2, size=(400, 2))
    y = np.sin(x[:, 0]) * x[:, 1]
    model = fit_linear_model(x[:300], y[:300], model__basis=basis, model__degree=6)
    assert np.std(model.predict(x[300:]) - y[300:]) < 0.05 * y.std()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_swept_weight_averaging_does_not_replace_solution(backend):
    model = fit_linear_model(X, Y, optimizer__ema=0.9, trainer__backend=backend)
    assert get_coefficients(model) == get_coefficients(fit_linear_model(X, Y))
