"""A row with a weight of 3 counts as three rows, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_error
from training_helpers import create_config, train_to_completion

from adaptnet import custom_code
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.errors import UserError
from adaptnet.training.member import Member

RNG = np.random.default_rng(0)
X, COUNTS = RNG.normal(size=(60, 3)), RNG.integers(0, 5, size=60)
TARGETS = {"regression": X[:, 0] * X[:, 1], "classification": np.digitize(X[:, 0], [-0.5, 0.4])}


def create_member(config, task, backend, repeated):
    """Create a member that validates on its training rows."""
    data = replace(config.data, task=task, val_fraction=0, test_fraction=0)
    rows = np.repeat(np.arange(len(X)), COUNTS) if repeated else slice(None)
    source = create_memory_source(X[rows], TARGETS[task][rows], data, None if repeated else COUNTS)
    dataset = prepare_dataset(source, data, "float64")
    return Member(
        config, EncodedDataset(replace(dataset, val=dataset.train), config.model), backend
    )


@pytest.mark.parametrize(
    ("backend", "task", "changes"),
    [
        *((name, "regression", {"model__bins": 4}) for name in ("native", "torch")),
        *(
            (name, "classification", {"trainer__class_weight": "balanced"})
            for name in ("native", "torch")
        ),
        ("triton", "classification", {}),
        ("native", "regression", {"model__name": "linear", "optimizer__name": "lstsq"}),
        (
            "native",
            "regression",
            {"trainer__metrics": [custom_code.get_import_path(mean_absolute_error)]},
        ),
    ],
)
def test_integer_weights_match_repeated_rows_with_full_batches(backend, task, changes):
    if backend == "triton" and (not pytest.importorskip("triton") or torch.cuda.device_count()):
        pytest.skip("requires Triton's interpreter")
    config = create_config(trainer__batch_size=None, trainer__epochs=3, **changes)
    weighted, repeated = (
        train_to_completion([create_member(config, task, backend, r)])[0] for r in (False, True)
    )
    torch.testing.assert_close(
        weighted.state.best_weights, repeated.state.best_weights, rtol=0, atol=1e-9
    )
    np.testing.assert_allclose(weighted.state.history, repeated.state.history, atol=1e-9)
    for split, scores in repeated.metrics.items():
        assert weighted.metrics[split] == pytest.approx(scores, abs=1e-9)


def test_metric_without_sample_weight_raises_user_error():
    with pytest.raises(UserError, match="sample_weight"):
        create_member(
            create_config(trainer__metrics=["own_parts.squared"]), "regression", "torch", False
        )
