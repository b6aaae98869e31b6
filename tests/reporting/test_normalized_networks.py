"""Reports on networks with norms and residual blocks, and with tracked curves."""

import numpy as np
import pytest
import torch

import adaptnet
from adaptnet.config import ModelConfig
from adaptnet.models.mlp import MLP
from adaptnet.reporting import layer_analysis


def create_network(n_in, **settings):
    mlp = MLP(ModelConfig(name="mlp", width=6, depth=3, **settings), n_in, 1)
    vector = torch.rand(
        mlp.vector_size, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    vector[: mlp.trainable_size] -= 0.5  # A running variance must stay positive.
    return mlp.create_module(vector).eval()


def test_layer_analysis_uses_pre_activations_after_norm():
    network = create_network(1, norm="layer", residual=True)
    x, captured = np.linspace(-2, 2, 50)[:, None], []
    relus = [module for module in network.modules() if isinstance(module, torch.nn.ReLU)]
    hooks = [relu.register_forward_pre_hook(lambda _, z: captured.append(z[0])) for relu in relus]
    outputs = layer_analysis.forward_in_batches(network, x)
    for hook in hooks:
        hook.remove()

    expected = [int((z <= 0).all(0).sum()) for z in captured]
    unit_counts = layer_analysis.count_units_by_state(network, x, "relu")
    assert unit_counts["dead"] == expected != [0, 0, 0]
    parts = layer_analysis.decompose_first_output(network, x)
    np.testing.assert_allclose(parts.pre_activations, captured[-1])
    np.testing.assert_allclose(parts.bias + parts.contributions.sum(1), outputs[:, 0])


def test_regions_fuse_batch_norm_and_reject_residual_blocks():
    network = create_network(2, norm="batch")
    regions = adaptnet.regions(network, box=[[-5, 5], [-5, 5]])
    affine = (regions.slopes[:, 0] * regions.centers).sum(1) + regions.offsets[:, 0]
    assert regions.count > 5
    np.testing.assert_allclose(
        affine, layer_analysis.forward_in_batches(network, regions.centers)[:, 0], atol=1e-12
    )
    with pytest.raises(adaptnet.UserError, match="has Residual"):
        adaptnet.regions(create_network(2, residual=True))


def test_report_shows_tracked_curves_and_omission_warnings(cli, tmp_path):
    network = ["model=mlp", "model.width=4", "model.norm=rms", "model.residual=true"]
    training = ["trainer.steps=9", "trainer.eval_every=2", "trainer.track=[test,weight_norm]"]
    cli("train", "data=moons", "data.rows=100", *network, *training, "hydra.run.dir=run")
    report = adaptnet.inspect("run").read_text()
    figures = {path.stem for path in tmp_path.glob("run/figures/*.svg")}
    assert {"weight_norm", "health", "network"} <= figures and "planes" not in figures
    assert ">test<" in (tmp_path / "run/figures/loss.svg").read_text()
    assert "2-4-4-4-1, relu, rms norm, residual" in report and "no linear regions" in report
