"""Packs of networks on random data, for the GPU backends' benchmarks.

A shape is written `8-64-64-1/128/relu`: the layer widths, the batch size, the activation and
optionally the dropout. More than one output means classification. The name of a benchmark module,
such as `residual`, may replace a shape.
"""

from dataclasses import replace

import numpy as np

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.config import Config, parse_section
from adaptnet.data import create_memory_source, prepare_dataset
from benchmarks.peers.workload import Workload
from benchmarks.training_cases import MODULE_SWEEPS
from benchmarks.training_data import GENERATORS

DEFAULT_SHAPES = [
    "1-16-1/32/relu",
    "8-64-64-1/128/relu",
    "11-56-56-1/96/tanh",
    "40-100-100-10/100/gelu",
    "20-128-128-128-128-1/256/silu",
    "784-128-10/64/relu",
    "57-81-115-37/57/sigmoid/0.2",
]


def create_specs(
    shape: str,
    member_count: int = 1,
    steps_per_epoch: int = 4,
    backend: str = "triton",
    dtype: str = "float32",
) -> list[TrainingSpec]:
    workload = replace(
        MODULE_SWEEPS.get(shape) or parse_shape(shape), steps_per_epoch=steps_per_epoch
    )
    task = "classification" if workload.is_classification else "regression"
    model = {"name": "mlp", "width": workload.shapes[0], "activation": workload.activation}
    settings = {
        "data": {"val_fraction": 0.15, "test_fraction": 0, "task": task},
        "model": model | {"dropout": workload.dropout},
        "optimizer": {"lr": 1e-3, "weight_decay": 0.01},
        "trainer": {"batch_size": workload.batch_size, "dtype": dtype, "epochs": 10**6},
    }
    if module := workload.module:
        prefix = "benchmarks.peers.custom_modules."
        settings["model"] = {"name": "own", "_target_": prefix + module.constructor}
        settings["model"]["arguments"] = module.arguments
        settings["data"]["scaling"] = "none"
        settings["trainer"]["objective"] = module.objective and prefix + module.objective
    configs = [parse_section(Config, {**settings, "seed": seed}) for seed in range(member_count)]
    x, y = GENERATORS[workload.dataset](workload, np.random.default_rng(0))
    data = configs[0].data
    dataset = prepare_dataset(create_memory_source(x, y, data), data, configs[0].precision)
    encoded_dataset = EncodedDataset(dataset, configs[0].model)
    return [TrainingSpec(config, encoded_dataset, backend) for config in configs]


def parse_shape(shape: str) -> Workload:
    widths, batch_size, activation, *dropout = shape.split("/")
    input_count, *hidden_widths, output_count = map(int, widths.split("-"))
    workload = Workload(input_count, [hidden_widths], output_count, int(batch_size), 1, 1, [1e-3])
    return replace(workload, activation=activation, dropout=float(dropout[0]) if dropout else 0.0)
