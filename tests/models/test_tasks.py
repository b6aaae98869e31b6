import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.models.tasks import create_task

RNG = np.random.default_rng(0)
ROW_COUNT, MEMBER_COUNT = 60, 3
TARGETS = {
    "regression": RNG.normal(5, [1, 30], (ROW_COUNT, 2)),
    "binary": np.array(["no", "yes"])[np.arange(ROW_COUNT) % 2],
    "multiclass": np.array(["a", "b", "c"])[np.arange(ROW_COUNT) % 3],
    "multilabel": RNG.integers(0, 2, (ROW_COUNT, 4)),
}


def create_example(task_name):
    """Return the task, (M, N, K) outputs and (N, K or 1) encoded targets."""
    config = DataConfig(name="memory", val_fraction=0, test_fraction=0)
    dataset = prepare_dataset(
        create_memory_source(RNG.normal(size=ROW_COUNT), TARGETS[task_name], config),
        config,
        "float64",
    )
    task = create_task(dataset.encoder)
    outputs = RNG.normal(size=(MEMBER_COUNT, ROW_COUNT, task.output_count))
    return task, outputs, dataset.train.y.reshape(ROW_COUNT, -1)


def decode_with_numpy(task_name, outputs):
    if task_name == "regression":
        return outputs * TARGETS[task_name].std(0) + TARGETS[task_name].mean(0)
    if task_name == "binary":
        return np.concatenate([expit(-outputs), expit(outputs)], axis=-1)
    return expit(outputs) if task_name == "multilabel" else softmax(outputs, axis=-1)


@pytest.mark.parametrize(
    ("task_name", "head", "output_count"),
    [
        ("regression", "linear", 2),
        ("binary", "sigmoid", 1),
        ("multiclass", "softmax", 3),
        ("multilabel", "sigmoid", 4),
    ],
)
def test_ensemble_decodes_to_weighted_mean_of_members(task_name, head, output_count):
    task, outputs, _ = create_example(task_name)
    assert (task.head, task.output_count) == (head, output_count)
    weights = np.array([0.5, 0.2, 0.3])
    aggregated = task.aggregate_outputs(torch.tensor(outputs), torch.tensor(weights))
    expected = np.average(decode_with_numpy(task_name, outputs), axis=0, weights=weights)
    np.testing.assert_allclose(task.decode(aggregated), expected)


@pytest.mark.parametrize("task_name", TARGETS)
def test_metrics_match_scikit_learn(task_name):
    task, outputs, y = create_example(task_name)
    scales = RNG.uniform(1, 9, (MEMBER_COUNT, task.output_count))
    scores = task.compute_metrics(
        torch.tensor(outputs).mT, torch.tensor(y).T, torch.tensor(scales)[..., None]
    )
    assert tuple(scores) == task.metric_names
    for member, decoded in enumerate(decode_with_numpy(task_name, outputs)):
        if task_name == "regression":
            pair = y * scales[member], outputs[member] * scales[member]
            expected = metrics.mean_squared_error(*pair) ** 0.5, metrics.mean_absolute_error(*pair)
        else:
            if task_name == "multilabel":
                decoded = np.stack([1 - decoded.ravel(), decoded.ravel()], axis=1)
            accuracy = metrics.accuracy_score(y.ravel(), decoded.argmax(1))
            expected = accuracy, metrics.log_loss(y.ravel(), decoded)
        assert [float(score[member]) for score in scores.values()] == pytest.approx(expected)
