"""The values that the figures show, compared with independent references."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, log_loss
from torch import nn

import adaptnet
from adaptnet.errors import UserError
from adaptnet.reporting.figures import loss_surface, one_input, prediction_quality, two_inputs
from adaptnet.reporting.figures.replicates import aggregate_curves
from adaptnet.reporting.figures.style import use_report_style
from adaptnet.reporting.importance import compute_permutation_importance
from adaptnet.reporting.input_slice import (
    create_column_slice,
    create_full_input_slice,
    create_pca_slice,
)
from adaptnet.reporting.layer_analysis import count_units_by_state


@pytest.mark.parametrize(
    "settings",
    [
        {"model__width": 5},
        {"model": "mlp", "model__activation": "tanh", "model__dropout": 0.2},
        {"model": "linear", "model__basis": "rbf"},
    ],
)
def test_unit_contributions_sum_to_prediction(train_run, settings):
    run = train_run(["age"], **settings)
    input_slice = create_full_input_slice(run.model.encoder)
    x, parts = one_input.decompose_along_slice(
        run, replace(input_slice, box=input_slice.get_padded_box(0.5))
    )
    expected = run.model.predict(x[:, None])
    np.testing.assert_allclose(parts.bias + parts.contributions.sum(1), expected, rtol=1e-9)


def test_loss_surface_marks_optimum_and_saved_model(train_run, table):
    run = train_run(["age"], model="linear")
    snapshots, input_slice = (
        dict(run.model.load_snapshots()),
        create_full_input_slice(run.model.encoder),
    )
    with use_report_style():
        plot = loss_surface.plot_loss_surface(run, input_slice, snapshots)
    _, trajectory, saved, minimum = (line.get_xydata() for line in plot.figure.axes[0].lines)
    rows = table.iloc[run.data.train.row_indices]
    np.testing.assert_allclose(minimum[0], np.polyfit(rows.age, rows.price, 1)[::-1], rtol=1e-5)
    np.testing.assert_allclose(saved[0], list(run.model.coefficients()["price"].values()))
    assert len(trajectory) == len(snapshots) > 2


def test_pre_activation_is_zero_on_hinge(train_run):
    run = train_run(["age", "km"], model__width=6)
    input_slice = create_full_input_slice(run.model.encoder)
    hinges = [
        two_inputs.compute_hinge_segment(plane)
        for plane in two_inputs.compute_first_layer_planes(run.network, input_slice)
    ]
    assert any(len(endpoints) == 2 for endpoints in hinges)
    for unit, endpoints in enumerate(hinges):
        x = torch.tensor(input_slice.box[:, 0] + endpoints * np.diff(input_slice.box).T)
        np.testing.assert_allclose(run.network[0](x).detach()[:, unit], 0, atol=1e-12)


def test_dead_and_saturated_units_are_counted():
    x = np.linspace(-1, 1, 101)[:, None]
    relu = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)).requires_grad_(False)
    relu[0].weight[:], relu[0].bias[:] = 1, torch.tensor([-9, 0, 9, -0.99])
    assert count_units_by_state(relu, x, "relu") == {"working": [2], "always on": [1], "dead": [1]}
    tanh = nn.Sequential(relu[0], nn.Tanh(), relu[2])
    assert count_units_by_state(tanh, x, "tanh") == {"working": [2], "saturated": [2]}


@pytest.mark.parametrize("settings", [{}, {"model": "linear", "model__basis": "polynomial"}])
@pytest.mark.parametrize("target", ["price", "band"])
def test_importance_matches_shuffled_dataframe(train_run, table, target, settings):
    run = train_run(["unused", "age", "fuel"], target, trainer__epochs=40, **settings)
    rows, model = table.iloc[run.data.train.row_indices], run.model

    def compute_error(frame):
        if target == "band":
            return log_loss(rows.band, model.predict_proba(frame))
        return np.sqrt(np.mean((model.predict(frame) - rows.price) ** 2))

    result = compute_permutation_importance(run, run.data.train)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).numpy()
    shuffled = [rows.assign(**{name: rows[name].to_numpy()[order]}) for name in result.column_names]
    expected = [compute_error(frame) - compute_error(rows) for frame in shuffled]
    np.testing.assert_allclose(result.error_increases[:, 0], expected, atol=1e-4 * max(expected))
    assert result.column_names[result.error_increases.mean(1).argmax()] == "age"


def test_confusion_and_calibration_match_sklearn():
    rng = np.random.default_rng(0)
    actual, predicted, probabilities = *rng.integers(0, 4, (2, 300)), rng.random(300) ** 2
    matrix = prediction_quality.compute_confusion_matrix(actual, predicted, 4)
    np.testing.assert_array_equal(matrix, confusion_matrix(actual, predicted))
    frequency, mean = calibration_curve(actual == 0, probabilities, n_bins=10, strategy="uniform")
    np.testing.assert_allclose(
        prediction_quality.compute_calibration(probabilities, actual == 0)[:2], [mean, frequency]
    )


def test_curve_aggregation_extends_stopped_job():
    long = {"epoch": np.array([1, 2, 3]), "loss": np.array([4.0, 2, 1])}
    short = {"epoch": np.array([1, 2]), "loss": np.array([6.0, 5])}
    expected = [[1, 2, 3], [5, 3.5, 3], [4, 2, 1], [6, 5, 5]]
    np.testing.assert_allclose(aggregate_curves([long, short], "loss"), expected)


def test_column_slice_fixes_other_columns_at_mean_or_mode(train_run, table):
    run = train_run(["age", "km", "unused", "fuel"], model="mlp", model__width=8)
    rows = table.iloc[run.data.train.row_indices]
    input_slice = create_column_slice(run.model.encoder, ["km", "age"])
    result = adaptnet.regions(run.model, inputs=["km", "age"])
    np.testing.assert_allclose(
        input_slice.to_data_units(result.box.T), rows[["km", "age"]].agg(["min", "max"])
    )
    centers = pd.DataFrame(input_slice.to_data_units(result.centers), columns=["km", "age"])
    centers = centers.assign(unused=rows.unused.mean(), fuel=rows.fuel.mode()[0])
    outputs = np.einsum("nod,nd->no", result.slopes, result.centers) + result.offsets
    np.testing.assert_allclose(run.model.decode(outputs)[:, 0], run.model.predict(centers))
    for inputs, message in (("fuel", "number columns"), ("agee", "Did you mean 'age'")):
        with pytest.raises(UserError, match=message):
            adaptnet.regions(run.model, inputs=inputs)


def test_date_slice_matches_training_encoding(train_run, table):
    table["day"] = pd.date_range("2021-03-01", periods=len(table))
    run = train_run(["day"], trainer__dtype="float64")
    input_slice, x = create_full_input_slice(run.model.encoder), run.data.train.x
    assert not input_slice.is_affine
    np.testing.assert_allclose(input_slice.to_encoded_inputs(x[:, :1]), x, atol=1e-9)


def test_pca_slice_reconstructs_rank_two_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 2)) @ rng.normal(size=(2, 40)) + 3
    input_slice = create_pca_slice(x)
    np.testing.assert_allclose(
        input_slice.to_encoded_inputs(input_slice.project_rows(x)), x, atol=1e-9
    )
