"""Collects the held-out predictions of a tune's jobs, and fits and saves their ensemble."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends import devices
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.config import to_primitives
from adaptnet.data.source import sample_indices
from adaptnet.errors import UserError
from adaptnet.inference.held_out import HeldOutPredictions
from adaptnet.inference.model import Model
from adaptnet.inference.saved_network import Checkpoint, load_best_checkpoint
from adaptnet.inference.scores import Scores
from adaptnet.inference.verdict import (
    NewEntityPredictions,
    Verdict,
    evaluate_and_calibrate,
    write_verdict,
)
from adaptnet.models.extrapolation import LinearExtrapolation
from adaptnet.storage import files
from adaptnet.storage.checkpoints import load_checkpoint, save_checkpoint
from adaptnet.storage.held_out_results import write_held_out_predictions
from adaptnet.storage.job import Job
from adaptnet.storage.refit_directory import (
    OWN_RUN_NAME,
    REFIT_ENSEMBLE_DIRECTORY,
    REFIT_SOURCE_KEY,
)
from adaptnet.storage.resume_hints import format_retry_hint
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.tuning.checkpoint_cleanup import delete_unused_checkpoints
from adaptnet.tuning.ensemble_scoring import EnsembleScorer
from adaptnet.tuning.ensemble_selection import EnsembleSelector, compute_out_of_fold_outputs
from adaptnet.tuning.folds import FoldPredictions, select_targets
from adaptnet.tuning.linear_member import LinearMember, create_linear_job

_Members = list[tuple[Job, float]]  # each with its weight

_LINEAR_RECIPE = -1  # the recipe index of the linear member
_MAX_STORED_HELD_OUT_VALUES = 200_000

# The rounding of a reduction, and hence the selection, must not depend on the number of cores.
_run_single_threaded = devices.configure_compute_thread(torch_thread_count=1)


@dataclass(frozen=True)
class EnsembleFit:
    weights: dict[int, float]  # by recipe, in descending order, and all positive
    temperature: float
    val_scores: Scores
    val_row_count: int

    @property
    def trained_recipes(self) -> list[int]:
        return [recipe for recipe in self.weights if recipe != _LINEAR_RECIPE]


@dataclass(frozen=True)
class EnsembleJobs:
    search: Sequence[Job]
    refit: Sequence[Job]  # trained on all rows outside the test set
    all_rows: Sequence[Job]  # trained on the test rows too

    @property
    def all(self) -> list[Job]:
        return [*self.search, *self.refit, *self.all_rows]


class EnsembleBuilder:
    """All outputs and targets have the scaling of the encoder that is fitted on all rows."""

    def __init__(self, job: Job, datasets: DatasetCache, has_linear_member: bool = False) -> None:
        self._job, self._datasets = job, datasets
        spec = TrainingSpec(job.config, datasets[job])
        self._full_dataset, self._scorer = spec.dataset, EnsembleScorer(spec)
        self._linear_recipes = [_LINEAR_RECIPE] if has_linear_member else []
        self._folds: dict[int, FoldPredictions] = {}
        self._diverged_recipes: set[int] = set()
        self._ensemble_outputs: dict[int, Tensor] = {}  # by scored fold

    @_run_single_threaded
    def collect_predictions(self, jobs: Sequence[Job]) -> list[int]:
        """Predict the held-out rows of `jobs`. Return their recipes that have never diverged."""
        for job, status in zip(jobs, self._read_statuses(jobs), strict=True):
            recipe = job.swept_values["recipe"]
            if status == "diverged":
                self._diverged_recipes.add(recipe)
                continue
            checkpoint = load_best_checkpoint(job.run_directory)
            val_split = self._datasets[job].source_dataset.val
            self._get_or_create_fold(job).add_recipe_outputs(recipe, checkpoint, val_split)
        if recipes := {job.swept_values["recipe"] for job in jobs} - self._diverged_recipes:
            return sorted(recipes)
        raise UserError("Every recipe diverged. Lower optimizer.lr.")

    def _read_statuses(self, jobs: Sequence[Job]) -> list[str]:
        statuses = [job.read_metrics()["status"] for job in jobs]
        if set(statuses) - {"finished", "diverged"}:
            hint = format_retry_hint(self._job.run_directory, self._job.config)
            raise UserError(f"A job failed. {hint}")
        return statuses

    def _get_or_create_fold(self, job: Job) -> FoldPredictions:
        index = job.swept_values["data.fold"]
        if index not in self._folds:
            dataset = self._datasets[job]
            linear, extrapolation = self._fit_linear_parts(dataset)
            variant = dataset.get_job_variant(self._job.config)
            self._folds[index] = fold = FoldPredictions(variant, self._full_dataset, extrapolation)
            if linear:
                val_split = dataset.source_dataset.val
                fold.add_recipe_outputs(_LINEAR_RECIPE, linear.build_checkpoint(), val_split)
        return self._folds[index]

    def _fit_linear_parts(
        self, dataset: EncodedDataset
    ) -> tuple[LinearMember | None, LinearExtrapolation | None]:
        if not self._linear_recipes:
            return None, None
        linear = LinearMember(dataset, self._job)
        # Time-ordered folds validate each recipe's own extrapolation, so it is not replaced.
        return linear, None if self._job.config.data.split == "time" else linear.fit_extrapolation()

    def _create_selector(self, recipes: Sequence[int], fold_index: int) -> EnsembleSelector:
        fold, head = self._folds[fold_index], self._full_dataset.task.head
        outputs = torch.stack([fold.outputs[recipe] for recipe in recipes]).double()
        linear_index = recipes.index(_LINEAR_RECIPE) if _LINEAR_RECIPE in recipes else None
        loss, cost = self._scorer.compute_loss, self._scorer.compute_cost
        # Custom code may constrain the outputs, and time-ordered folds confound scale with drift.
        config = self._job.config
        is_constrained = config.model._target_ or config.trainer.objective
        can_scale = linear_index is not None and not is_constrained and config.data.split != "time"
        options = linear_index, cost, can_scale
        return EnsembleSelector(outputs, fold.y, head, loss, fold.weight, *options)

    @_run_single_threaded
    def rank_recipes(self, recipes: Sequence[int], folds: range) -> list[int]:
        """Sort `recipes` by their contribution to an ensemble that includes any linear member."""
        candidates = [*recipes, *self._linear_recipes]
        selectors = [self._create_selector(candidates, fold) for fold in folds]
        order = EnsembleSelector.concatenate(selectors).rank_recipes()
        return [candidates[index] for index in order if candidates[index] != _LINEAR_RECIPE]

    @_run_single_threaded
    def fit_ensemble(
        self, recipes: Sequence[int], fit_folds: range, score_folds: range
    ) -> EnsembleFit:
        """Fit the weights on `fit_folds`, and cross-validate them on the subset `score_folds`."""
        candidates = [*recipes, *self._linear_recipes]
        selectors = [self._create_selector(candidates, fold) for fold in fit_folds]
        weights, temperature = EnsembleSelector.concatenate(selectors).fit_weights_and_temperature()
        outputs = compute_out_of_fold_outputs(selectors, list(map(fit_folds.index, score_folds)))
        self._ensemble_outputs = dict(zip(score_folds, outputs, strict=True))
        rows = np.concatenate([self._folds[fold].row_indices for fold in score_folds])
        y, row_weights = select_targets(self._full_dataset.splits["train"], rows)
        scores = self._scorer.compute_scores(torch.cat(outputs), y, row_weights)
        ranked = sorted(zip(weights.tolist(), candidates, strict=True), reverse=True)
        weights_by_recipe = {recipe: weight for weight, recipe in ranked if weight}
        return EnsembleFit(weights_by_recipe, temperature, scores, len(y))

    def _assign_member_weights(self, fit: EnsembleFit, jobs: Sequence[Job]) -> _Members:
        """Split each recipe's weight equally among its finished jobs."""
        pairs, members = zip(jobs, self._read_statuses(jobs), strict=True), []
        finished = [job for job, status in pairs if status == "finished"]
        for recipe in fit.trained_recipes:
            recipe_jobs = [job for job in finished if job.swept_values["recipe"] == recipe]
            if not recipe_jobs:
                raise UserError(f"Recipe {recipe} diverged on the full data. Lower optimizer.lr.")
            members += [(job, fit.weights[recipe] / len(recipe_jobs)) for job in recipe_jobs]
        return members

    @_run_single_threaded
    def save_ensemble(
        self, fit: EnsembleFit, jobs: EnsembleJobs, new_entities: NewEntityPredictions | None
    ) -> None:
        """Write the tune's run directory. The members are any `jobs.refit`, or else the folds."""
        member_jobs = jobs.refit or jobs.search
        if self._job.config.data.split == "time" and not jobs.refit:  # Others lack recent rows.
            latest = jobs.search[-1].config.data.fold
            member_jobs = [job for job in jobs.search if job.config.data.fold == latest]
        model, metrics, used_jobs = self._save_model(fit, member_jobs, jobs.search)
        val_folds = self._save_held_out_predictions(model)
        dataset, fold = self._full_dataset.source_dataset, self._datasets[jobs.search[-1]]
        evidence = val_folds, fold.source_dataset, new_entities
        verdict = evaluate_and_calibrate(self._job, model, dataset, *evidence)
        if self._job.config.refits_on_test_rows:
            used_jobs += self._save_all_rows_ensemble(fit, jobs, val_folds, verdict)
        delete_unused_checkpoints(jobs.all, used_jobs)
        self._write_metrics(metrics, jobs.all)

    def _save_all_rows_ensemble(
        self,
        fit: EnsembleFit,
        jobs: EnsembleJobs,
        val_folds: Sequence[HeldOutPredictions],
        verdict: Verdict,
    ) -> list[Job]:
        """Write the ensemble that has also trained on the test rows. Return the jobs it uses."""
        job = self._job.replace_values({"data.test_fraction": 0.0, REFIT_SOURCE_KEY: OWN_RUN_NAME})
        job.run_directory = self._job.run_directory / REFIT_ENSEMBLE_DIRECTORY
        builder = EnsembleBuilder(job, self._datasets, bool(self._linear_recipes))
        model, metrics, used_jobs = builder._save_model(fit, jobs.all_rows, jobs.search)
        model.calibrate(builder._full_dataset.source_dataset, val_folds)
        write_verdict(job, model, verdict)
        builder._write_metrics(metrics, jobs.all_rows)
        return used_jobs

    def _save_model(
        self, fit: EnsembleFit, member_jobs: Sequence[Job], search_jobs: Sequence[Job]
    ) -> tuple[Model, files.Record, list[Job]]:
        """Write the config and `best.pt`. Return the model, its metrics and the jobs it uses."""
        directory, members = self._job.run_directory, self._assign_member_weights(fit, member_jobs)
        trained_jobs = [job for job, _ in members]
        # The ensemble takes its history and environment from this job. A linear member has neither.
        candidates = (*trained_jobs, *search_jobs)
        reference = next(job for job in candidates if job.read_metrics()["status"] == "finished")
        linear, extrapolation = self._fit_linear_parts(self._datasets[self._job])
        if linear and (weight := fit.weights.get(_LINEAR_RECIPE)):
            members.append((self._save_linear_member(linear, reference), weight))
        checkpoint = self._build_checkpoint(members, fit.temperature, reference)
        if extrapolation:
            # The ensemble divides the trend by the temperature, but a fitted slope is not shrunk.
            factor = fit.temperature if self._full_dataset.task.is_regression else 1
            stored = {"ends": extrapolation.ends, "slopes": factor * extrapolation.slopes}
            checkpoint["blend"]["continuation"] = stored
        model = Model(checkpoint, trust=True)
        scores = {"train": self._scorer.score_split(model, "train"), "val": fit.val_scores}
        if "test" in self._full_dataset.splits:
            scores["test"] = self._scorer.score_split(model, "test")

        reference_record = files.read_json(reference.run_directory / files.RUN_FILE)
        self._job.save_config(reference_record["environment"])
        save_checkpoint(directory / files.BEST_CHECKPOINT_FILE, checkpoint)
        paths = (job.run_directory.relative_to(directory, walk_up=True) for job, _ in members)
        metrics = {
            "parameters": model.parameter_count,
            **scores,
            "val_rows": fit.val_row_count,
            "temperature": fit.temperature,
            "members": {path.as_posix(): w for path, (_, w) in zip(paths, members, strict=True)},
        }
        if all("target" in job.read_metrics() for job in trained_jobs):  # They trained compiled.
            metrics["target"] = reference.read_metrics().get("target")
        return model, metrics, [reference, *trained_jobs]

    def _write_metrics(self, metrics: files.Record, jobs: Sequence[Job]) -> None:
        """Write `metrics.json`, which marks the ensemble as finished, with the totals of `jobs`."""
        job_metrics = [job.read_metrics() for job in jobs]
        totals = {key: sum(record[key] for record in job_metrics) for key in ("epochs", "steps")}
        content = {"status": "finished", **totals, **metrics}
        files.write_json(self._job.run_directory / files.METRICS_FILE, content, indent=1)

    def _save_linear_member(self, linear: LinearMember, reference: Job) -> Job:
        """Write a run directory that loads like that of any other member."""
        directory = self._job.run_directory / "linear"
        job = replace(create_linear_job(self._job), run_directory=directory)
        job.save_config()
        save_checkpoint(directory / files.BEST_CHECKPOINT_FILE, linear.build_checkpoint())
        model = Model(self._build_checkpoint([(job, 1.0)], 1.0, reference))
        scores = self._scorer.score_split(model, "train")
        metrics = {"status": "finished", "epochs": 1, "steps": 1, "best_epoch": 1}
        metrics |= {"parameters": model.parameter_count, "train": scores}
        files.write_json(directory / files.METRICS_FILE, metrics, indent=1)
        return job

    def _save_held_out_predictions(self, model: Model) -> list[HeldOutPredictions]:
        """Write the out-of-fold outputs behind the `val` score, and return them by fold."""
        by_fold, directory = self._ensemble_outputs, self._job.run_directory
        rows = np.concatenate([self._folds[fold].row_indices for fold in by_fold])
        outputs = torch.cat(list(by_fold.values())).float().numpy()
        sample = sample_indices(len(rows), 1 + _MAX_STORED_HELD_OUT_VALUES // outputs.shape[1])
        write_held_out_predictions(directory, model.epoch, rows[sample], outputs[sample])
        return [
            self._folds[fold].to_held_out_predictions(model.decode(z.numpy()), len(by_fold))
            for fold, z in by_fold.items()
        ]

    def _build_checkpoint(self, members: _Members, temperature: float, job: Job) -> Checkpoint:
        """Build the ensemble's `best.pt`, with the history of `job`."""
        last = load_checkpoint(job.run_directory / files.LAST_CHECKPOINT_FILE)
        return {
            "config": json.dumps(to_primitives(self._job.config)),
            "encoder": self._full_dataset.encoder.to_json(),
            "members": [load_best_checkpoint(member.run_directory) for member, _ in members],
            "blend": {"weights": [weight for _, weight in members], "temperature": temperature},
            **{key: last[key] for key in ("epoch", "columns", "history")},
            "history_epochs": last.get("history_epochs"),
            **{key: last[key] for key in last.keys() & {"steps_per_epoch", "partial_epoch_steps"}},
            **{key: last[key] for key in last.keys() & {"steps_per_epoch", "partial_epoch_steps"}},
        }
