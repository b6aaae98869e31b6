import shutil

import pytest
from training_helpers import assert_same_run, read_metrics, read_results

import adaptnet
from adaptnet.backends import devices
from adaptnet.sweeps import executor, halving

SETTINGS = ["data.rows=120", "model.width=6", "trainer.epochs=18", "optimizer.schedule=cosine"]
RATES = [1e-4, 3e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1]


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)


def train_sweep(directory, factor=3, *overrides, seeds=(0, 1), rates=RATES):
    sweep = {"optimizer.lr": rates, "seed": seeds}
    return adaptnet.train(
        overrides=[*SETTINGS, *overrides],
        sweep=sweep,
        halving=factor,
        folder=directory,
        verbose=False,
    )


@pytest.fixture(scope="module")
def halving_results(tmp_path_factory):
    return train_sweep(tmp_path_factory.mktemp("halved")).sweep


def index_outcomes(results):
    columns = ("status", "epochs", "val.rmse")
    return {(row["optimizer.lr"], row["seed"]): [row[c] for c in columns] for row in results.rows}


def test_best_settings_survive_and_match_a_sweep_without_halving(halving_results, tmp_path):
    curves = train_sweep(tmp_path, None).sweep.curves()
    survivors, pruned_epochs = RATES, {}
    for epoch, survivor_count in ((2, 3), (6, 1)):
        visible = curves[(curves.epoch <= epoch) & curves["optimizer.lr"].isin(survivors)]
        best = visible.groupby(["optimizer.lr", "seed"])["rmse/val"].min()
        ranked = list(best.groupby("optimizer.lr").mean().sort_values().index)
        survivors, pruned_epochs = (
            ranked[:survivor_count],
            pruned_epochs | dict.fromkeys(ranked[survivor_count:], epoch),
        )
    for row in read_results(halving_results.folder):
        rate = float(row["optimizer.lr"])
        if rate in survivors:
            assert_same_run(halving_results.folder / row["job"], tmp_path / row["job"])
        else:
            assert (row["status"], int(row["epochs"])) == ("pruned", pruned_epochs[rate])


class SimulatedCrash(BaseException):
    pass


@pytest.mark.parametrize(
    ("module", "name", "call_count"),
    [(executor, "train_jobs", 1), (halving, "advance_rung", 1), (halving, "write_json", 3)],
    ids=["before a rung", "before the scores are stored", "while marking pruned jobs"],
)
def test_crash_changes_no_pruning_decision(
    halving_results, tmp_path, monkeypatch, module, name, call_count
):
    original, remaining_calls = getattr(module, name), iter(range(call_count))

    def crash_after_calls(*arguments, **options):
        if next(remaining_calls, None) is None:
            raise SimulatedCrash
        return original(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(module, name, crash_after_calls)
        train_sweep(tmp_path)
    assert adaptnet.resume(tmp_path, verbose=False).sweep.rows == halving_results.rows
    for row in halving_results.rows:
        assert_same_run(tmp_path / row["folder"], halving_results.folder / row["folder"])


def test_extended_sweep_prunes_like_a_full_sweep(halving_results, tmp_path):
    first = train_sweep(tmp_path, seeds=[0], rates=RATES[:4])
    before, first_winner = index_outcomes(first.sweep), first.config.optimizer.lr
    assert index_outcomes(halving_results)[first_winner, 1][0] == "pruned"
    values = {"optimizer.lr": RATES, "seed": [0, 1]}
    grown = index_outcomes(adaptnet.resume(tmp_path, sweep=values, verbose=False).sweep)
    for job, outcome in index_outcomes(halving_results).items():
        if job[0] == first_winner:  # A finalist's new seed trains to completion.
            assert grown[job][0] == "finished"
        else:
            trained_longer = job in before and before[job][1] > outcome[1]
            assert grown[job] == (before[job] if trained_longer else outcome)


def test_resume_skips_pruned_jobs_unless_selected(halving_results, cli, tmp_path):
    directory = shutil.copytree(halving_results.folder, tmp_path / "sweep")
    stdout = cli("resume", "sweep").out
    assert "Training" not in stdout
    assert "16 pruned, 2 finished" in stdout
    assert "pruned 12 after epoch 2, 4 after epoch 6" in stdout
    cli("resume", "sweep/0")
    cli("resume", "sweep", "trainer.epochs=20")
    epoch_counts = sorted(int(row["epochs"]) for row in read_results(directory))
    assert epoch_counts == [2] * 11 + [6] * 4 + [20] * 3
    assert read_metrics(directory / "0")["status"] == "finished"


def test_pruning_is_per_dataset_and_ranks_divergence_last(cli, tmp_path):
    swept = ["data=line,wave", "optimizer=sgd", "optimizer.lr=1e9,1e-5,0.05", "data.folds=2"]
    cli("train", "-m", *SETTINGS, *swept, "hydra.sweeper.halving=3", "hydra.sweep.dir=sweep")
    statuses = [row["status"] for row in read_results(tmp_path / "sweep")]
    assert statuses == (["diverged"] * 2 + ["pruned"] * 2 + ["finished"] * 2) * 2


def test_early_stopping_moves_rungs_earlier(tmp_path):
    rows = train_sweep(tmp_path, 3, "trainer.epochs=72", "trainer.patience=7", seeds=[0]).sweep.rows
    assert {row["epochs"] for row in rows if row["status"] == "pruned"} == {2, 6}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train hydra.sweeper.halving=3", "-m"),
        ("train -m seed=0,1 hydra.sweeper.halving=3", "only one"),
        ("train -m model.width=2,3 hydra.sweeper.halving=1", "2 or more"),
        ("train -m model.width=2,3 hydra.sweeper.halving=3 hydra/launcher=basic", "packed"),
        ("train -m model.width=2,3 hydra.sweeper.halving=3 hydra/sweeper=basic", "grid"),
    ],
)
def test_halving_is_rejected_where_it_cannot_apply(cli, tmp_path, command, message):
    error = cli(*command.split(), status=1).err
    assert "hydra.sweeper.halving" in error
    assert message in error
    assert not list(tmp_path.rglob("*.json"))
