import shlex
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LinearRegression
from tensorboard.plugins.hparams import metadata
from training_helpers import TINY, assert_same_run, read_events, read_metrics, read_results

import adaptnet
from adaptnet.backends import devices
from adaptnet.backends.batched.autograd import AutogradStepper
from adaptnet.storage import job_source
from adaptnet.sweeps import executor
from adaptnet.sweeps.ranking import ReplicateGroup

SWEEP = ["train", "-m", "hydra.sweep.dir=sweep", *TINY]


def test_best_job_matches_its_rerun_command(cli, tmp_path):
    mixed = ["model=linear,mlp", "optimizer=sgd,adam", "data=curve,wave", "trainer.batch_size=9,32"]
    stdout = cli(*SWEEP, *mixed, "model.dropout=0.1", "seed=0,1").out
    rows = read_results(tmp_path / "sweep")
    assert [row["job"] for row in rows] == [str(index) for index in range(32)]
    assert {row["status"] for row in rows} == {"finished"}
    assert {"model", "optimizer", "data", "trainer.batch_size", "seed", "test.rmse"} < set(rows[0])

    command = shlex.split(stdout.partition("Rerun the best: adaptnet ")[2].splitlines()[0])
    cli(*command, "hydra.run.dir=again")
    rerun_metrics = read_metrics(tmp_path / "again")
    (best_row,) = [row for row in rows if float(row["val.rmse"]) == rerun_metrics["val"]["rmse"]]
    assert_same_run(tmp_path / "again", tmp_path / "sweep" / best_row["job"])
    assert adaptnet.load("sweep").folder.name == best_row["job"]


def test_tensorboard_runs_have_labels_and_uniform_hparams(cli, tmp_path):
    cli(*SWEEP, "optimizer.clip_norm=null,0.5", "seed=3,4")
    assert list((tmp_path / "sweep/2/clip_norm=0.5,seed=3").glob("events.out.tfevents.*"))
    sessions = [
        metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)
        for event in read_events(tmp_path / "sweep")
        for value in event.summary.value
        if value.tag == metadata.SESSION_START_INFO_TAG
    ]
    assert len({info.group_name for info in sessions}) == 6
    values = [{key: value.number_value for key, value in info.hparams.items()} for info in sessions]
    clipped = {"optimizer.clip_norm": 0.5}
    assert values[:4] == [{"seed": 3}, {"seed": 4}, {"seed": 3} | clipped, {"seed": 4} | clipped]
    assert values[4:] == [clipped, {}]  # the mean runs


def test_interpolation_resolves_per_job(cli):
    cli(*SWEEP, "model.width=3,5", "seed=${model.width}")
    assert [adaptnet.load(f"sweep/{job}").config.seed for job in (0, 1)] == [3, 5]


def test_data_is_read_once(cli, monkeypatch):
    reads, read = [], job_source.read_source
    monkeypatch.setattr(job_source, "read_source", lambda data: reads.append(data) or read(data))
    cli(*SWEEP, "seed=0,1", "data.split_seed=0,1", "model=linear,shallow")
    assert len(reads) == 1


def test_dry_run_lists_jobs_and_packs_and_writes_nothing(cli, tmp_path):
    stdout = cli(*SWEEP, "model.width=3,5", "seed=range(3)", "--dry-run").out
    assert "width=5,seed=2" in stdout
    assert "1-5-1 relu" in stdout
    assert "of memory" in stdout
    assert not list(tmp_path.iterdir())


def test_folds_share_a_pack_and_match_scikit_learn(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    assert "5 jobs as 1 pack" in cli("train", *TINY, "data.rows=121", "data.folds=5").out

    exact = ["model=linear", "optimizer=lstsq", "data.test_fraction=0", "hydra.run.dir=cv"]
    assert "±" in cli("train", "data.rows=50", "data.folds=3", *exact).out
    held_out = []
    for row in read_results(tmp_path / "cv"):
        model = adaptnet.load(tmp_path / "cv" / row["folder"])
        data = model.load_dataset()
        assert data.train.x.mean() == pytest.approx(0, abs=1e-12)  # scaled on this fold alone
        errors = LinearRegression().fit(data.train.x, data.train.y).predict(data.val.x) - data.val.y
        rmse = np.sqrt(np.mean(errors**2)) * model.encoder.target_scale[0]
        assert float(row["val.rmse"]) == pytest.approx(rmse)
        held_out += data.val.row_indices.tolist()
    assert sorted(held_out) == list(range(50))


def test_only_failed_jobs_set_the_exit_status(cli, tmp_path):
    np.savez("good", x=np.linspace(0, 1, 50), y=np.linspace(0, 2, 50))
    jobs = ["data=arrays", "optimizer=sgd", "optimizer.lr=0.01,1e9", *TINY[1:]]
    cli("train", "-m", *jobs, "data.path=good.npz", "hydra.sweep.dir=a")
    outcome = cli(
        "train", "-m", "data.path=good.npz,gone.npz", *jobs, "hydra.sweep.dir=b", status=1
    )
    statuses = [row["status"] for row in read_results(tmp_path / "b")]
    assert statuses == ["finished", "diverged", "failed", "failed"]
    assert "gone.npz" in outcome.err


def test_failed_pack_does_not_affect_other_packs(cli, tmp_path, monkeypatch):
    train_jobs = executor.train_jobs

    def fail_for_width_three(jobs, *rest):
        if any(job.config.model.width == 3 for job in jobs.values()):
            raise MemoryError("Out of memory.")
        return train_jobs(jobs, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(devices, "get_core_count", lambda: 2)
        patch.setattr(executor, "train_jobs", fail_for_width_three)
        assert "memory" in cli(*SWEEP, "model.width=3,4,5", status=1).err
    assert [r["status"] for r in read_results(tmp_path / "sweep")] == ["failed", *["finished"] * 2]
    modification_time = (tmp_path / "sweep/1/checkpoints/last.pt").stat().st_mtime_ns
    cli("resume", "sweep")
    assert {row["status"] for row in read_results(tmp_path / "sweep")} == {"finished"}
    assert (tmp_path / "sweep/1/checkpoints/last.pt").stat().st_mtime_ns == modification_time


def test_out_of_memory_pack_is_split_and_retried(cli, tmp_path, monkeypatch):
    cli(*SWEEP, "seed=range(6)", "hydra.sweep.dir=reference")
    train_jobs, sizes = executor.train_jobs, []

    def fail_for_large_packs(jobs, *rest):
        sizes.append(len(jobs))
        if len(jobs) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return train_jobs(jobs, *rest)

    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    monkeypatch.setattr(executor, "train_jobs", fail_for_large_packs)
    cli(*SWEEP, "seed=range(6)")
    assert sizes == [6, 3, 1, 2, 3, 1, 2]
    assert read_results(tmp_path / "sweep") == read_results(tmp_path / "reference")


def test_results_csv_escapes_formulas(cli, tmp_path):
    cli(*SWEEP, "+note='=1+1',plain")
    assert [row["note"] for row in read_results(tmp_path / "sweep")] == ["'=1+1", "plain"]


@pytest.mark.parametrize("seed_count", [2, 3, 6, 15, 40])
def test_significance_test_matches_paired_t_test(seed_count):
    rng = np.random.default_rng(seed_count)
    rows = [{"seed": seed} for seed in range(seed_count)]
    for _ in range(200):
        best = rng.normal(size=seed_count)
        other = best + rng.normal(size=seed_count) + 3 / seed_count**0.5
        test = stats.ttest_rel(other, best, alternative="greater")
        if abs(test.pvalue - 0.025) > 0.001:
            is_significant = ReplicateGroup(
                {}, rows, list(other), seed_count
            ).is_significantly_worse_than(ReplicateGroup({}, rows, list(best), seed_count))
            assert is_significant == (test.pvalue < 0.025)


def test_out_of_memory_during_construction_frees_the_pack(cli, monkeypatch):
    buffers, live_counts = [], []
    bind_epoch = AutogradStepper._bind_epoch

    def bind_and_fail(backend, *arguments):
        live_counts.append(sum(reference() is not None for reference in buffers))
        bind_epoch(backend, *arguments)
        if len(backend._grads) > 1:
            buffers.append(weakref.ref(backend._grads))
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    monkeypatch.setattr(AutogradStepper, "_bind_epoch", bind_and_fail)
    cli(*SWEEP, "seed=0,1", "trainer.backend=torch")
    assert live_counts == [0, 0, 0]
