"""`experiment=pinn` and `experiment=superposition`, from the command line."""

import re

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import adaptnet
from adaptnet.experiments import solve_oscillator


@pytest.fixture
def run_experiment(cli, tmp_path):
    def run_and_read_report(name, *overrides):
        cli("train", f"experiment={name}", "seed=0", *overrides, f"hydra.sweep.dir={tmp_path}/out")
        model = adaptnet.load(tmp_path / "out", trust=True)
        assert model.metrics["backend"] == "native"
        return model, (tmp_path / "out" / "report.html").read_text("utf-8")

    return run_and_read_report


@pytest.mark.parametrize("damping", [0, 0.1, 1, 2.5])
def test_analytic_solution_matches_numerical_integration(damping):
    def compute_derivatives(_, state):
        return state[1], -2 * damping * 20 * state[1] - 20**2 * state[0]

    t = np.linspace(0, 1, 50)
    expected = solve_ivp(compute_derivatives, (0, 1), (1, 0), t_eval=t, rtol=1e-9, atol=1e-9).y[0]
    np.testing.assert_allclose(solve_oscillator(torch.tensor(t), 20, damping), expected, atol=1e-6)


def test_pinn_solves_the_oscillator(run_experiment):
    overrides = "trainer.objective_arguments.frequency=8", "trainer.steps=3000"
    model, page = run_experiment("pinn", *overrides)
    assert re.search('<h2 id="(.*?)"', page)[1] == "pinn"
    t = torch.linspace(0, 1, 100)[:, None]
    assert (model.to_torch()(t) - solve_oscillator(t, 8, 0.1)).abs().max() < 1e-2


def test_sparse_features_outnumber_the_dimensions(run_experiment):
    model, page = run_experiment("superposition", "data.arguments.sparsity=0.95")
    assert re.search('<h2 id="(.*?)"', page)[1] == "superposition"
    assert (model.to_torch().directions.norm(dim=0) > 0.5).sum() >= 4


def test_superposition_figure_requires_two_dimensions(run_experiment):
    overrides = "data.arguments.sparsity=0.9", "model.hidden=3", "trainer.steps=10"
    assert "requires model.hidden=2, got 3" in run_experiment("superposition", *overrides)[1]
