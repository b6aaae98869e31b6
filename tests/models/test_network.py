"""Built-in and custom modules as weight vectors."""

import pickle

import own_parts
import pytest
import torch

from adaptnet.config import ModelConfig
from adaptnet.errors import UserError
from adaptnet.models.mlp import MLP
from adaptnet.models.module_network import ModuleNetwork

ALL_LAYERS = ModelConfig(
    name="mlp", width=(4, 4), norm="batch", residual=True, dropout=0.1, cosines=2, input_scale=True
)
NETWORK_FACTORIES = {
    "built_in": lambda: MLP(ALL_LAYERS, 3, 2, continuous_count=2),
    "custom": lambda: ModuleNetwork(lambda _: own_parts.Residual(3, 2).double(), {}, 3, None, ""),
}


def test_parameter_count_excludes_padding():
    assert MLP(ModelConfig(width=3), 1, 1).parameter_count == 10


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_weights_round_trip_through_a_pickled_module(name):
    network = NETWORK_FACTORIES[name]()
    weights = network.create_initial_weights(1, torch.float64)
    module = pickle.loads(pickle.dumps(network.create_module(weights)))
    module(torch.rand(5, 3, dtype=torch.float64))  # updates the BatchNorm statistics
    network.store_weights(module, weights)

    state_dict = network.state_dict(weights)
    assert list(state_dict) == list(module.state_dict())
    torch.testing.assert_close(state_dict, dict(module.state_dict()), rtol=0, atol=0)
    assert torch.equal(network.from_state_dict(state_dict, 1, torch.float64), weights)


def test_built_in_layout_is_the_one_that_kernels_and_format_1_use():
    network = MLP(ModelConfig(name="linear", cosines=2, input_scale=True), 1, 2, continuous_count=1)
    views = network.get_named_views(torch.arange(network.vector_size))
    assert {name: view.tolist() for name, view in views.items()} == {
        "0.frequency": [[0, 2]],
        "0.phase": [[1, 3]],
        "2.weight": [[32, 34, 36], [33, 35, 37]],
        "2.bias": [38, 39],
        "1.stored": [40, 41, 42],
    }


@pytest.mark.parametrize("width", [10**10, 10**20])
def test_width_that_overflows_a_tensor_size_is_rejected(width):
    with pytest.raises(UserError, match=r"model\.width"):
        MLP(ModelConfig(name="mlp", width=width, depth=2), 1, 1)
