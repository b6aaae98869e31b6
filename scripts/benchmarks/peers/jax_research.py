"""The PINN and the online run of `research_workloads.py` in JAX, with `jit`, `scan` and `vmap`.

    python jax_research.py NAME JOB_COUNT STEP_COUNT BATCH_SIZE

Each core trains its part of the jobs in a pinned process. It neither validates nor writes anything.
"""

import math
import multiprocessing
import os
import sys
import time
from itertools import pairwise

from workload import get_available_cores, print_result


def train(name, core, job_count, step_count, batch_size):
    os.sched_setaffinity(0, [core])
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax  # after the fork, so that it sees only this core
    import jax.numpy as jnp
    import optax

    teacher = jax.random.normal(jax.random.key(0), (20, 4)) / 20**0.5

    def predict(layers, x):
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def compute_poisson_loss(layers, key):
        x = jax.random.uniform(key, (batch_size, 1))

        def differentiate(function):  # Forward mode is the fastest for one input.
            return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

        d2u = differentiate(differentiate(lambda x: predict(layers, x)))(x)
        equation = jnp.square(d2u + math.pi**2 * jnp.sin(math.pi * x)).mean()
        return equation + 10 * jnp.square(predict(layers, jnp.array([[0.0], [1.0]]))).mean()

    def compute_student_loss(layers, key):
        x = jax.random.normal(key, (batch_size, 20))
        return jnp.square(predict(layers, x)[:, 0] - jnp.tanh(x @ teacher).sum(1)).mean()

    widths, compute_loss, optimizer = {
        "pinn": ([1, 32, 32, 1], compute_poisson_loss, optax.adamw(0.004, weight_decay=0.1)),
        "online": ([20, 16, 1], compute_student_loss, optax.sgd(lambda t: 0.05 * 0.9999**t)),
    }[name]

    def train_job(key):
        keys = jax.random.split(key, len(widths))
        layers = [
            (jax.random.normal(keys[i], shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for i, shape in enumerate(pairwise(widths))
        ]

        def train_step(state, step):
            layers, moments = state
            loss, gradients = jax.value_and_grad(compute_loss)(
                layers, jax.random.fold_in(keys[-1], step)
            )
            updates, moments = optimizer.update(gradients, moments, layers)
            return (optax.apply_updates(layers, updates), moments), loss

        return jax.lax.scan(train_step, (layers, optimizer.init(layers)), jnp.arange(step_count))[
            1
        ][-1]

    keys = jax.random.split(jax.random.key(core), job_count)
    train_jobs = jax.jit(jax.vmap(train_job)).lower(keys).compile()
    start_time = time.perf_counter()
    return train_jobs(keys).tolist(), time.perf_counter() - start_time


if __name__ == "__main__":
    job_count, *sizes = map(int, sys.argv[2:])
    cores = get_available_cores()[:job_count]
    tasks = [
        (sys.argv[1], core, len(range(i, job_count, len(cores))), *sizes)
        for i, core in enumerate(cores)
    ]
    with multiprocessing.get_context("fork").Pool(len(cores)) as pool:
        losses, durations = zip(*pool.starmap(train, tasks, chunksize=1), strict=True)
    print_result([loss for part in losses for loss in part], max(durations))
