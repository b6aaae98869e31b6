"""The cases of the `training` workload: what to train, and which peers to compare with."""

from dataclasses import replace

import numpy as np

from benchmarks.peers.workload import CustomModule, Workload

Case = tuple[Workload, list[str]]

LEARNING_RATES = [1e-3, 2e-3, 3e-3, 5e-3]
SWEEP_PEERS = ["jax", "stacked", "loop"]
SINGLE_RUN_PEERS = ["jax", "loop", "lightning", "sklearn"]
MODULE_RUN_STEP_COUNT = 20_000


def create_random_case(seed: int) -> Case:
    """Create a sweep with random shapes, for which no implementation was tuned."""
    rng = np.random.default_rng(seed)
    shapes = [rng.integers(9, 150, rng.integers(1, 4)).tolist() for _ in range(1 + seed % 3)]
    workload = Workload(
        input_count=int(rng.integers(3, 60)),
        shapes=shapes,
        output_count=[1, 37, 3][seed % 3],
        batch_size=int(rng.integers(24, 160)),
        steps_per_epoch=60,
        epoch_count=30,
        learning_rates=LEARNING_RATES,
        seed_count=8 // len(shapes),
        activation=["tanh", "sigmoid", "relu"][seed % 3],
        dropout=[0.1, 0, 0.2][seed % 3],
    )
    return workload, SWEEP_PEERS


def create_single_run_case(sweep: Workload) -> Case:
    """Create one job of `sweep`, with about `MODULE_RUN_STEP_COUNT` steps."""
    epoch_count = MODULE_RUN_STEP_COUNT // sweep.steps_per_epoch
    learning_rates = sweep.learning_rates[:1]
    workload = replace(sweep, learning_rates=learning_rates, seed_count=1, epoch_count=epoch_count)
    return workload, ["loop"]


RESIDUAL = CustomModule(
    "Residual", {"hidden": 32, "dropout": 0.1}, [(11, 32), *[(32, 32)] * 4, (32, 1)]
)
SWIGLU = CustomModule(
    "SwiGLU",
    {"width": 32, "hidden": 64, "block_count": 2},
    [(16, 32), *[(32, 64), (32, 64), (64, 32)] * 2, (32, 1)],
)
EMBEDDING = CustomModule(
    "EmbeddingMLP",
    {"category_counts": [12, 30, 100, 300], "embedding_size": 8, "widths": [64, 64]},
    [(40, 64), (64, 64), (64, 1)],
)
AUTOENCODER = CustomModule(
    "TiedAutoencoder",
    {"hidden": 64, "code_size": 16},
    [(32, 64), (64, 16), (16, 64), (64, 32)],
    "compute_reconstruction_loss",
)
MIXTURE = CustomModule(
    "MixtureDensity",
    {"hidden": 64, "component_count": 5},
    [(8, 64), (64, 64), (64, 15)],
    "compute_mixture_loss",
)
SIREN = CustomModule(
    "Siren", {"widths": [48] * 3, "omega": 30.0}, [(2, 48), (48, 48), (48, 48), (48, 1)]
)
SEQUENTIAL = CustomModule("create_sequential", {"widths": [64, 64]}, [(8, 64), (64, 64), (64, 1)])

# Workload's positional fields: input_count, shapes, output_count, batch_size, steps_per_epoch,
# epoch_count, learning_rates, seed_count, activation.
SMALL_SWEEP = Workload(8, [[64, 64]], 1, 128, 60, 30, LEARNING_RATES, 16)
MODULE_SWEEPS = {
    "residual": Workload(
        11, [[]], 1, 96, 64, 40, LEARNING_RATES, 12, optimizer="RMSprop", module=RESIDUAL
    ),
    "swiglu": Workload(16, [[]], 1, 64, 100, 32, LEARNING_RATES, 8, module=SWIGLU),
    "embedding": Workload(
        12, [[]], 1, 128, 100, 30, LEARNING_RATES, 10, dataset="categorical", module=EMBEDDING
    ),
    "autoencoder": Workload(
        32, [[]], 32, 128, 60, 45, LEARNING_RATES, 12, dataset="manifold", module=AUTOENCODER
    ),
    "mixture": Workload(
        8, [[]], 1, 128, 60, 50, LEARNING_RATES, 10, dataset="bimodal", module=MIXTURE
    ),
    "siren": Workload(
        2, [[]], 1, 128, 60, 60, [1e-4, 2e-4, 3e-4, 5e-4], 8, dataset="image", module=SIREN
    ),
}
CPU_CASES: dict[str, Case] = {
    "sweep": (
        Workload(11, [[56, 56]], 1, 96, 64, 80, LEARNING_RATES, 12),
        ["jax", "stacked", "hydra", "joblib"],
    ),
    "tiny_sweep": (Workload(1, [[16]], 1, 32, 100, 300, LEARNING_RATES, 64), SWEEP_PEERS),
    "small_sweep": (SMALL_SWEEP, SWEEP_PEERS),
    "sequential": (replace(SMALL_SWEEP, module=SEQUENTIAL), ["jax"]),
    "class_sweep": (Workload(40, [[100, 100]], 10, 100, 60, 24, LEARNING_RATES, 8), SWEEP_PEERS),
    "silu_sweep": (Workload(8, [[64, 64]], 1, 128, 60, 30, LEARNING_RATES, 8, "silu"), ["jax"]),
    "custom_activation": (
        Workload(8, [[64, 64]], 1, 128, 60, 30, LEARNING_RATES, 8, "custom_activation.swish"),
        [],
    ),
    "narrow_sweep": (Workload(20, [[48, 48]], 1, 64, 100, 40, LEARNING_RATES, 12), SWEEP_PEERS),
    "medium_sweep": (Workload(30, [[192] * 3], 1, 128, 50, 10, LEARNING_RATES, 4), SWEEP_PEERS),
    "widest_sweep": (Workload(64, [[1024] * 2], 10, 256, 20, 4, [1e-4, 2e-4], 2), SWEEP_PEERS),
    "wide_sweep": (Workload(784, [[256, 256]], 10, 256, 100, 4, [2e-4, 3e-4], 4), SWEEP_PEERS),
    "small_run": (Workload(8, [[64, 64]], 1, 128, 200, 150, [1e-3]), SINGLE_RUN_PEERS),
    "wide_run": (Workload(784, [[256, 256]], 10, 256, 200, 6, [2e-4]), SINGLE_RUN_PEERS),
    **{f"random{seed}": create_random_case(seed) for seed in range(3)},
    **{name: (sweep, ["jax", "hydra"]) for name, sweep in MODULE_SWEEPS.items()},
    **{f"{name}_run": create_single_run_case(sweep) for name, sweep in MODULE_SWEEPS.items()},
}
GPU_SWEEP_SIZE = {"steps_per_epoch": 100, "epoch_count": 20, "seed_count": 256, "backend": "native"}
GPU_SWEEP = replace(SMALL_SWEEP, **GPU_SWEEP_SIZE)
GPU_CASES: dict[str, Case] = {
    "gpu_sweep": (GPU_SWEEP, ["jax", "jax_tf32"]),
    **{
        f"gpu_{name}": (replace(MODULE_SWEEPS[name], **GPU_SWEEP_SIZE), ["jax", "jax_tf32"])
        for name in ("residual", "siren")
    },
    "gpu_run": (Workload(8, [[64, 64]], 1, 128, 200, 30, [1e-3]), ["loop"]),
    "gpu_wide": (
        Workload(4096, [[4096] * 3], 16, 4096, 10, 20, [1e-4], dtype="bfloat16"),
        ["loop"],
    ),
}


def get_case(name: str) -> Case:
    """Return a listed case, or `randomN` for any seed N."""
    return (CPU_CASES | GPU_CASES).get(name) or create_random_case(int(name.removeprefix("random")))
