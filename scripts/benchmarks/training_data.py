"""The synthetic datasets of the `training` workload."""

from pathlib import Path

import numpy as np

from benchmarks.peers.workload import Workload

Arrays = tuple[np.ndarray, np.ndarray]


def apply_random_network(rng: np.random.Generator, x: np.ndarray, output_count: int) -> np.ndarray:
    hidden = np.tanh(x @ rng.normal(size=(x.shape[1], 8)) * 2 / x.shape[1] ** 0.5)
    return hidden @ rng.normal(size=(8, output_count))


def standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def generate_teacher_data(workload: Workload, rng: np.random.Generator) -> Arrays:
    """Generate Gaussian rows, labeled by a random network plus noise."""
    x = rng.normal(size=(workload.row_count, workload.input_count)).astype(np.float32)
    z = apply_random_network(rng, x, workload.output_count)
    z += rng.normal(size=z.shape)
    return x, z.argmax(1) if workload.is_classification else standardize_values(z)


def generate_categorical_data(workload: Workload, rng: np.random.Generator) -> Arrays:
    """Generate id columns followed by numeric columns. Each id stands for a latent value."""
    x = rng.normal(size=(workload.row_count, workload.input_count))
    latent = x.copy()
    for column, category_count in enumerate(workload.module.arguments["category_counts"]):
        ids = rng.integers(category_count, size=len(x))
        x[:, column], latent[:, column] = ids, rng.normal(size=category_count)[ids]
    z = apply_random_network(rng, latent, workload.output_count)
    return x, standardize_values(z + rng.normal(size=z.shape))


def generate_manifold_data(workload: Workload, rng: np.random.Generator) -> Arrays:
    """Generate noisy rows near a 6-dimensional manifold. The targets are the inputs."""
    x = apply_random_network(rng, rng.normal(size=(workload.row_count, 6)), workload.input_count)
    x = standardize_values(x + rng.normal(size=x.shape))
    return x, x


def generate_bimodal_data(workload: Workload, rng: np.random.Generator) -> Arrays:
    """Generate a target with two modes, and enough noise for a positive negative log-likelihood."""
    x = rng.normal(size=(workload.row_count, workload.input_count))
    modes = apply_random_network(rng, x, 2)
    z = np.take_along_axis(modes, rng.integers(2, size=(len(x), 1)), axis=1)
    return x, standardize_values(z + rng.normal(size=z.shape))


def generate_image_data(workload: Workload, rng: np.random.Generator) -> Arrays:
    """Generate coordinates in [-1, 1], labeled by a sum of plane waves plus noise."""
    x = rng.uniform(-1, 1, (workload.row_count, workload.input_count))
    phases = x @ rng.normal(0, 10, (workload.input_count, 16)) + rng.uniform(0, 2 * np.pi, 16)
    z = np.sin(phases) @ rng.normal(size=(16, workload.output_count))
    return x, standardize_values(z + rng.normal(size=z.shape))


GENERATORS = {
    "teacher": generate_teacher_data,
    "categorical": generate_categorical_data,
    "manifold": generate_manifold_data,
    "bimodal": generate_bimodal_data,
    "image": generate_image_data,
}


def save_dataset(workload: Workload, directory: Path) -> None:
    x, y = GENERATORS[workload.dataset](workload, np.random.default_rng(0))
    y = y if workload.is_classification else y.astype(np.float32)
    np.savez(directory / "data.npz", x=x.astype(np.float32), y=y)
