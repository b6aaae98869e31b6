"""JAX with `jit`, `scan` and `vmap`. It neither validates nor writes anything."""

import os
import sys
import time

import numpy as np
from workload import WEIGHT_DECAY, run_stacked_peer


def train(workload, x, y, shape, jobs):
    os.environ["JAX_PLATFORMS"] = workload.device
    import jax  # after the fork, so that it sees the cores that this process is pinned to
    import jax.numpy as jnp
    import optax
    from jax_models import create_model

    if jax.default_backend() != {"cpu": "cpu", "cuda": "gpu"}[workload.device]:
        raise RuntimeError(f"JAX backend is {jax.default_backend()}, expected {workload.device}.")
    # On a GPU, JAX rounds the factors of a matmul to TF32 by default.
    if workload.dtype == "float32" and "--tf32" not in sys.argv:
        jax.config.update("jax_default_matmul_precision", "highest")

    x, y, model = jnp.asarray(x), jnp.asarray(y), create_model(workload, shape)

    def compute_loss(parameters, buffers, rows, key):
        return model.compute_loss(parameters, buffers, x[rows].astype(workload.dtype), y[rows], key)

    def create_optimizer(lr):
        if workload.optimizer == "RMSprop":
            return optax.rmsprop(lr, decay=0.99, eps_in_sqrt=False)  # as in `torch.optim`
        return optax.adamw(lr, weight_decay=WEIGHT_DECAY)

    def train_epoch(state, lr, batches, seed):
        optimizer = create_optimizer(lr)

        def train_step(state, rows):
            parameters, buffers, moments, step = state
            key = jax.random.fold_in(jax.random.key(seed), step)
            gradients, buffers = jax.grad(compute_loss, has_aux=True)(
                parameters, buffers, rows, key
            )
            updates, moments = optimizer.update(gradients, moments, parameters)
            return (optax.apply_updates(parameters, updates), buffers, moments, step + 1), None

        return jax.lax.scan(train_step, state, batches)[0]

    rng, job_count = np.random.default_rng(0), len(jobs)
    parameters, buffers = jax.tree.map(
        lambda *arrays: jax.device_put(np.stack(arrays, dtype=np.float32)),
        *[(model.initialize_parameters(rng), model.initialize_buffers()) for _ in jobs],
    )
    moments = jax.jit(jax.vmap(create_optimizer(1.0).init))(parameters)
    state = (parameters, buffers, moments, jax.device_put(np.zeros(job_count, np.int32)))
    learning_rates, seeds = (np.array(column) for column in zip(*jobs, strict=True))
    train_all_jobs = jax.jit(jax.vmap(train_epoch), donate_argnums=0)
    order = np.tile(np.arange(workload.train_row_count, dtype=np.int32), (job_count, 1))
    if workload.device == "cuda":
        order = jnp.asarray(rng.permuted(order, axis=1))
    for epoch in range(workload.epoch_count):
        if workload.device == "cpu":
            order = rng.permuted(order, axis=1)  # NumPy shuffles far faster than XLA sorts.
        else:  # As adaptnet does. The GPU would wait for the host to shuffle every job's rows.
            order = order[:, rng.permutation(workload.train_row_count)]
        state = train_all_jobs(
            state, learning_rates, order.reshape(job_count, -1, workload.batch_size), seeds
        )
        if epoch == 0:
            jax.block_until_ready(state)
            start_time = time.perf_counter()
    jax.block_until_ready(state)
    seconds = time.perf_counter() - start_time
    losses, _ = jax.jit(jax.vmap(compute_loss))(*state[:2], order[:, :2048], None)
    return losses.tolist(), seconds


if __name__ == "__main__":
    run_stacked_peer(train)
