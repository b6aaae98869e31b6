"""Generates the small, seeded built-in datasets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from adaptnet.config import DataConfig, Task
from adaptnet.data.readers.arrays import generate_column_names
from adaptnet.data.source import Column, DataSource, RawRows, require_name_indices
from adaptnet.memory import require_memory

_JAGGED_HEIGHTS = (0.1, 0.9, -0.6, 0.4, 0.2, -1.0, 0.7, -0.3, 1.0, -0.8, -0.1, 0.6, -0.5)

# The input count, and the noise-free target as a function of (rows, inputs) in [-1, 1].
_REGRESSION_FUNCTIONS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "line": (1, lambda x: 0.5 + 1.5 * x[:, 0]),
    "curve": (1, lambda x: np.sin(4 * x[:, 0]) + 0.8 * x[:, 0] ** 2),
    "staircase": (1, lambda x: np.floor(2.5 * (x[:, 0] + 1)) / 2 - 1),
    "wave": (1, lambda x: np.sin(4 * np.pi * x[:, 0])),
    "jagged": (1, lambda x: np.interp(x[:, 0], np.linspace(-1, 1, 13), _JAGGED_HEIGHTS)),
    "surface": (2, lambda x: np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1]) + 0.5 * x[:, 1]),
}


def _to_cartesian(radius: np.ndarray | float, angle: np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)


def _sample_xor(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sign = rng.choice([-1, 1], len(labels))
    quadrant = np.stack([sign, sign * (1 - 2 * labels)], axis=1)
    return quadrant * rng.uniform(0.2, 1, quadrant.shape)


def _sample_circles(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _to_cartesian(1 - 0.55 * labels, rng.uniform(0, 2 * np.pi, len(labels)))


def _sample_moons(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle = np.pi * (labels + rng.random(len(labels)))
    return _to_cartesian(1.0, angle) + np.outer(labels, [1.0, 0.5])


def _sample_spirals(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    t = np.sqrt(rng.uniform(0.01, 1, len(labels)))  # uniform in arc length
    return _to_cartesian(2.5 * t, np.pi * (3 * t + labels))


def _sample_blobs(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _to_cartesian(1.0, 2 * np.pi * labels / 3) + rng.normal(0, 0.25, (len(labels), 2))


def _sample_clusters(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Offset each class along one of 20 axes. In 20 dimensions, any labels are easy to memorize."""
    return 3 * np.eye(20)[labels] + rng.normal(0, 1, (len(labels), 20))


# The class count, and the sampler of inputs given labels, before data.noise is added.
_CLASSIFICATION_SAMPLERS = {
    "xor": (2, _sample_xor),
    "circles": (2, _sample_circles),
    "moons": (2, _sample_moons),
    "spirals": (2, _sample_spirals),
    "blobs": (3, _sample_blobs),
    "clusters": (4, _sample_clusters),
}
DATASET_NAMES = (*_REGRESSION_FUNCTIONS, *_CLASSIFICATION_SAMPLERS, "modular_addition")


def generate_source(config: DataConfig) -> DataSource:
    if config.name == "modular_addition":
        x, y = _generate_modular_addition(config.modulus)
        names = [f"{operand}{value}" for operand in "ab" for value in range(config.modulus)]
        key = f"{config.name} {config.modulus}"
    else:
        x, y = _sample_rows(config)
        names = generate_column_names("x", x.shape[1])
        key = f"{config.name} {config.rows} {config.noise} {config.seed}"
    task: Task = "regression" if config.name in _REGRESSION_FUNCTIONS else "classification"
    columns, rows = tuple(map(Column, names)), RawRows(x, y.astype(np.float64)[:, None])
    source = DataSource(config.name, columns, (Column("y"),), rows, task=task, generator_key=key)
    if config.split_column is None:
        return source
    (index,) = require_name_indices([config.split_column], names, "data.split_column")
    return replace(source, split_values=x[:, index].astype(np.float64))


def _generate_modular_addition(modulus: int) -> tuple[np.ndarray, np.ndarray]:
    require_memory(4 * modulus**3, f"Generating {modulus**2:,} pairs", "Lower data.modulus.")
    a, b = np.divmod(np.arange(modulus**2), modulus)
    one_hot = np.eye(modulus, dtype=np.uint8)
    return np.hstack([one_hot[a], one_hot[b]]), (a + b) % modulus


def _sample_rows(config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    byte_count = config.rows * (500 if config.name == "clusters" else 80)
    require_memory(byte_count, f"Generating {config.rows:,} rows", "Lower data.rows.")
    rng = np.random.default_rng(config.seed)
    if config.name in _REGRESSION_FUNCTIONS:
        input_count, function = _REGRESSION_FUNCTIONS[config.name]
        x = rng.uniform(-1, 1, (config.rows, input_count))
        return x, function(x) + rng.normal(0, config.noise, config.rows)
    class_count, sample_inputs = _CLASSIFICATION_SAMPLERS[config.name]
    labels = rng.permutation(config.rows) % class_count
    x = sample_inputs(labels, rng)
    x += rng.normal(0, config.noise, x.shape)
    return x, labels
