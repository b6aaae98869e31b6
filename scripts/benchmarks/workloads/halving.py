"""The steps and best score of five searches of 81 settings, with and without successive halving."""

import argparse
import tempfile

import adaptnet
from benchmarks.markdown import print_header, print_row

FIXED_EPOCHS = ["trainer.epochs=160", "trainer.patience=null"]
SAMPLED_LR = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "hydra.sweeper.samples=81"]
# By data set.
SEARCHES = {
    "wave": [
        *("model=mlp", "model.width=8,16,32", "model.depth=1,2,3"),
        *("optimizer.lr=0.003,0.01,0.03", "model.activation=relu,tanh,silu", *FIXED_EPOCHS),
    ],
    "surface": [
        *("model=mlp", "model.width=24", "model.depth=2", *SAMPLED_LR),
        "optimizer.weight_decay=tag(log,interval(1e-4,1))",
    ],
    "jagged": [
        *("model=mlp", "model.width=24", "model.depth=2", "optimizer=sgd"),
        *("optimizer.lr=0.01,0.03,0.1", "optimizer.momentum=0.5,0.9,0.95"),
        *("trainer.batch_size=32,64,128", "optimizer.warmup=0,0.03,0.1"),
        *("optimizer.schedule=cosine", *FIXED_EPOCHS),
    ],
    "spirals": [
        *("data.noise=0.25", "model=mlp", "model.depth=2", "model.width=8,16,32"),
        *("optimizer.lr=0.003,0.01,0.03", "model.dropout=0,0.05,0.2"),
        *("optimizer.weight_decay=0,0.03,0.3", "optimizer.schedule=cosine", *FIXED_EPOCHS),
    ],
    "moons": [
        *("data.noise=0.3", "model.width=4,16,64", *SAMPLED_LR),
        *("model.activation=relu,tanh,gelu", *FIXED_EPOCHS),
    ],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))


def run_search(overrides: list[str], halving: int | None) -> tuple[int, float]:
    """Return the total step count of the search's jobs, and its best validation score."""
    with tempfile.TemporaryDirectory() as output:
        model = adaptnet.train(overrides=overrides, halving=halving, folder=output, verbose=False)
    results = model.sweep
    assert len(results.rows) == 81
    return sum(row["steps"] for row in results.rows), results.ranking()[0].mean


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("search", "seed", "fraction of steps", "best score", "with halving", "worse by")
    for seed in options.seeds:
        seeds = [f"{key}={seed}" for key in ("seed", "data.seed", "hydra.sweeper.seed")]
        for name in options.searches:
            overrides = [f"data={name}", *SEARCHES[name], *seeds]
            full_step_count, full_score = run_search(overrides, halving=None)
            step_count, score = run_search(overrides, halving=3)
            fraction = f"{step_count / full_step_count:.1%}"
            scores = f"{full_score:.4f}", f"{score:.4f}", f"{score / full_score - 1:.1%}"
            print_row(name, seed, fraction, *scores)
