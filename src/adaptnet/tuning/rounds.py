"""Runs the rounds of a tune as an ordinary sweep in `search/`.

That sweep's manifest records each decision, so resuming a tune is running it again.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from adaptnet.inference.verdict import NewEntityPredictions
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, REFIT_DIRECTORY
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.distributed import call_on_leader, get_rank
from adaptnet.sweeps.finalization import build_full_data_job
from adaptnet.sweeps.job_results import JobResult
from adaptnet.sweeps.new_entities import predict_new_entities
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.runner import AddJobsRequest, run_sweep
from adaptnet.tuning.bracket import REFITS_PER_RECIPE, Bracket, Round
from adaptnet.tuning.budget import TimeBudget
from adaptnet.tuning.ensemble_builder import EnsembleBuilder, EnsembleFit, EnsembleJobs
from adaptnet.tuning.training_length import compute_length_factor

SEARCH_DIRECTORY = "search"
_MAX_NEW_ENTITY_FOLD_COUNT = 3


class SearchRunner:
    """Under torchrun every rank trains, and rank 0 makes all decisions."""

    def __init__(
        self,
        bracket: Bracket,
        started_jobs: list[Job],
        datasets: DatasetCache,
        reporter: Reporter,
        start_time: float,
    ) -> None:
        self._bracket, self._datasets, self._reporter = bracket, datasets, reporter
        self._sweep = Sweep(bracket.job.run_directory / SEARCH_DIRECTORY, started_jobs)
        self._builder = EnsembleBuilder(bracket.job, datasets, bracket.has_linear_member)
        self._budget = TimeBudget.load(bracket, datasets, start_time) if get_rank() == 0 else None
        self._is_ensemble_saved = (bracket.job.run_directory / BEST_CHECKPOINT_FILE).exists()
        self._active_recipes = list(range(bracket.rounds[0].recipe_count))
        self._job_results: list[JobResult] = []
        self._length_factors: dict[int, float] = {}  # by finalist recipe

    def run(self) -> None:
        bracket, builder = self._bracket, self._builder
        self._reporter.on_search_start(self._datasets[bracket.job].source_dataset.description)
        for number, search_round in enumerate(bracket.rounds, start=1):
            last_folds = self._train_round(number, search_round)

        # Folds that selected their best epoch would make the ensemble overconfident, so they are
        # left out if at least two folds kept their last epoch.
        has_unbiased_folds = bracket.should_keep_last_epoch and len(last_folds) > 1
        fit_folds = last_folds if has_unbiased_folds else range(last_folds.stop)
        fit = call_on_leader(builder.fit_ensemble, self._active_recipes, fit_folds, last_folds)
        refit_jobs, all_rows_jobs = self._refit_recipes(fit, last_folds)
        new_entities = call_on_leader(self._predict_new_entities, fit, last_folds)
        jobs = EnsembleJobs(self._sweep.jobs, refit_jobs, all_rows_jobs)
        call_on_leader(builder.save_ensemble, fit, jobs, new_entities)

    def _train_round(self, number: int, search_round: Round) -> range:
        """Return the folds that were trained, which the time budget may cut short."""
        bracket, groups = self._bracket, self._bracket.group_folds(search_round)
        for index, folds in enumerate(groups):
            jobs = [job for job in self._sweep.jobs if job.config.data.fold in folds]
            # Once the ensemble is saved, a missing group is one that the time budget skipped.
            was_skipped = index > 0 and bracket.config.seconds and self._is_ensemble_saved
            if not jobs and not was_skipped:
                jobs = call_on_leader(self._create_group_jobs, search_round, groups[index:])
                for job in jobs:
                    _append_job(self._sweep, job)
            if not jobs:
                return range(search_round.folds.start, folds.start)
            if index == 0:
                recipe_count, fold_count = len(jobs) // len(folds), len(search_round.folds)
                self._reporter.on_round_start(number, len(bracket.rounds), recipe_count, fold_count)
            self._train_fold_group(jobs)
        return search_round.folds

    def _train_fold_group(self, jobs: list[Job]) -> None:
        self._datasets.evict_unused_datasets([self._bracket.job, *jobs])
        request = AddJobsRequest(jobs, self._job_results, is_tune=True)
        with self._budget.time_fold_group(jobs) if self._budget else nullcontext():
            self._job_results = run_sweep(self._sweep, request, self._datasets, self._reporter)
            self._active_recipes = call_on_leader(self._builder.collect_predictions, jobs)

    def _create_group_jobs(self, search_round: Round, groups: Sequence[range]) -> list[Job]:
        """Create the jobs of the first of the round's remaining fold `groups`."""
        bracket, budget, folds = self._bracket, self._budget, groups[0]
        is_first_group, recipes = folds.start == search_round.folds.start, self._active_recipes
        if is_first_group and folds.start > 0:
            recipes = self._select_promoted_recipes(search_round)
        if search_round != bracket.rounds[-1]:
            return [bracket.create_job(recipe, fold) for fold in folds for recipe in recipes]
        scale = 1.0
        if budget:
            scale = budget.select_length_scale(self._create_typical_jobs(recipes, groups), groups)
        jobs = [self._create_finalist(recipe, fold, scale) for fold in folds for recipe in recipes]
        return jobs if is_first_group or not budget or budget.has_time_for(jobs) else []

    def _select_promoted_recipes(self, search_round: Round) -> list[int]:
        bracket, budget, count = self._bracket, self._budget, search_round.recipe_count
        ranked = self._builder.rank_recipes(self._active_recipes, range(search_round.folds.start))
        if budget and search_round == bracket.rounds[-1]:
            groups = bracket.group_folds(search_round)
            count = budget.select_finalist_count(self._create_typical_jobs(ranked, groups), groups)
        elif budget:
            jobs = [bracket.create_job(recipe, bracket.config.folds // 2) for recipe in ranked]
            count = budget.select_semifinalist_count(jobs)
        return sorted(ranked[:count])

    def _create_typical_jobs(self, recipes: Sequence[int], groups: Sequence[range]) -> list[Job]:
        """Create each finalist's job on the middle fold of `groups`, for a time estimate."""
        fold = (groups[0].start + groups[-1].stop) // 2
        return [self._create_finalist(recipe, fold) for recipe in recipes]

    def _create_finalist(self, recipe: int, fold: int, length_scale: float = 1.0) -> Job:
        bracket, keep_last = self._bracket, self._bracket.should_keep_last_epoch
        if recipe not in self._length_factors:
            results = self._get_recipe_results(recipe, range(bracket.rounds[-1].folds.start))
            self._length_factors[recipe] = compute_length_factor(results, keep_last)
        length_factor = length_scale * self._length_factors[recipe]
        return bracket.create_job(recipe, fold, length_factor, keep_last)

    def _get_recipe_results(self, recipe: int, folds: range) -> list[JobResult]:
        results = (result for result in self._job_results if result.job.config.data.fold in folds)
        return [result for result in results if result.job.swept_values["recipe"] == recipe]

    def _refit_recipes(self, fit: EnsembleFit, last_folds: range) -> tuple[list[Job], list[Job]]:
        """Retrain the ensemble's recipes with the settings of their latest folds.

        Return the jobs without the test rows, and any further jobs that train on those too.
        """
        config, refits = self._bracket.job.config, {}
        sweep = Sweep(self._bracket.job.run_directory / REFIT_DIRECTORY, [])
        for has_test_rows, is_needed in enumerate(
            (config.should_refit, config.refits_on_test_rows)
        ):
            first_index = len(sweep.jobs)
            for recipe in fit.trained_recipes if is_needed else ():
                for result in self._get_recipe_results(recipe, last_folds)[-REFITS_PER_RECIPE:]:
                    epoch_count = result.metrics["best_epoch"]
                    job = build_full_data_job(result.job, epoch_count, bool(has_test_rows))
                    job.swept_values["seed"] = job.config.seed
                    _append_job(sweep, job)
            refits[has_test_rows] = sweep.jobs[first_index:]
        if sweep.jobs:
            self._reporter.on_refit_start(len(fit.trained_recipes))
            run_sweep(
                sweep, AddJobsRequest(sweep.jobs, is_tune=True), self._datasets, self._reporter
            )
        return refits[False], refits[True]

    def _predict_new_entities(
        self, fit: EnsembleFit, last_folds: range
    ) -> NewEntityPredictions | None:
        """Represent each recipe of the ensemble by the job of its last fold."""
        members = [
            (self._get_recipe_results(recipe, last_folds)[-1].job, fit.weights[recipe])
            for recipe in fit.trained_recipes
        ] or [(self._sweep.jobs[-1], 0.0)]
        max_fold_count = 1 if self._bracket.config.seconds else _MAX_NEW_ENTITY_FOLD_COUNT
        return predict_new_entities(members, self._datasets, self._reporter, max_fold_count)


def _append_job(sweep: Sweep, job: Job) -> None:
    job.run_directory = sweep.sweep_directory / str(len(sweep.jobs))
    sweep.jobs.append(job)
