"""Loads the checkpoint that `model.init_from` names.

A run or a sweep stores a copy, named by its digest, so that resuming does not depend on the source.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from adaptnet.config import DataConfig, parse_section, to_primitives
from adaptnet.data import Dataset, DataSource, Encoder, prepare_dataset
from adaptnet.data.encoder_transfer import has_same_inputs
from adaptnet.data_warnings import suppress_data_warnings
from adaptnet.errors import UserError
from adaptnet.inference.model import load_run
from adaptnet.inference.saved_network import (
    Checkpoint,
    load_best_checkpoint,
    parse_checkpoint_config,
)
from adaptnet.models.transfer import PretrainedNetwork
from adaptnet.storage.checkpoints import load_checkpoint, save_checkpoint
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, RUN_FILE
from adaptnet.storage.job import Job
from adaptnet.storage.refit_directory import find_finished_refit
from adaptnet.storage.sweep_manifest import is_sweep_directory
from adaptnet.sweeps.ranking import read_results


class PretrainedCheckpoint:
    """`checkpoint` is a `best.pt` plus `trained_on`, the data of that run and of its ancestors."""

    def __init__(self, digest: str, checkpoint: Checkpoint) -> None:
        self.digest, self.checkpoint = digest, checkpoint
        self.config = config = parse_checkpoint_config(checkpoint)
        encoder, knots = Encoder.from_json(checkpoint["encoder"]), checkpoint["knots"]
        state_dict = checkpoint["state_dict"]
        tensors = {name: x for name, x in state_dict.items() if not name.endswith("_extra_state")}
        extra_states = checkpoint.get("python_state", {}).get("extra_states", {})
        self.network = PretrainedNetwork(config.model, encoder, knots, tensors, extra_states)

    def validate_encoding(self, config: DataConfig, encoder: Encoder) -> None:
        """Reject options of `config` that conflict with the inherited encoding."""
        if not has_same_inputs(self.network.encoder, encoder):
            return
        for name in ("scaling", "max_levels", "target_encoding"):
            value = getattr(config, name)
            if value not in (getattr(DataConfig, name), getattr(self.config.data, name)):
                raise UserError(
                    f"data.{name} would have no effect, since the columns are encoded as in "
                    "model.init_from. Remove it."
                )

    def get_leakage_warning(
        self, source: DataSource, config: DataConfig, dataset: Dataset
    ) -> str | None:
        """Return a warning if the network has, or may have, trained on held-out rows."""
        trained_rows, is_same_file = [np.empty(0, int)], False
        for fingerprint, settings in json.loads(self.checkpoint["trained_on"]):
            ancestor = parse_section(DataConfig, settings, "data.")
            if fingerprint != source.fingerprint:
                is_same_file |= bool(config.path) and ancestor.path == config.path
            elif ancestor != config:
                with suppress_data_warnings():
                    train = prepare_dataset(source, ancestor, "float32").train
                trained_rows.append(train.row_indices)
        held_out = {"validation": dataset.val.row_indices, "test": dataset.test.row_indices}
        overlaps = []
        for name, rows in held_out.items():
            if count := np.isin(rows, np.concatenate(trained_rows)).sum():
                overlaps.append(f"{count:,} of the {len(rows):,} {name} rows")
        if overlaps:
            return (
                f"the network in model.init_from has trained on {' and '.join(overlaps)}, so their "
                "scores may be optimistic. Split the data as that run did, or give data.test_path"
            )
        if is_same_file and any((rows < len(source.main)).any() for rows in held_out.values()):
            return (
                f"the network in model.init_from has trained on {config.path} with other rows or "
                "settings, so scores on rows held out from it may be optimistic. Give new rows in "
                "data.val_path and data.test_path"
            )
        return None


class PretrainedCheckpointCache:
    def __init__(self) -> None:
        self._by_digest: dict[str, PretrainedCheckpoint] = {}
        self._by_directory: dict[str, PretrainedCheckpoint] = {}

    def load_for_job(self, job: Job) -> PretrainedCheckpoint | None:
        """Return the job's checkpoint. The first call sets `job.init_checkpoint_digest`."""
        directory, digest = job.config.model.init_from, job.init_checkpoint_digest
        if not directory or job.config.is_closed_form:
            return None
        if digest in self._by_digest:
            return self._by_digest[digest]
        pretrained = _load_saved_copy(job) or self._load_from_directory(directory)
        if digest and digest != pretrained.digest:
            raise UserError(
                f"The model in model.init_from={directory} has changed since the run began, and "
                f"its copy, {_get_copy_path(Path(), digest)}, is missing. Restore either one."
            )
        job.init_checkpoint_digest = pretrained.digest
        self._by_digest[pretrained.digest] = pretrained
        return pretrained

    def _load_from_directory(self, directory: str) -> PretrainedCheckpoint:
        if directory not in self._by_directory:
            try:
                self._by_directory[directory] = _load_source_run(Path(directory))
            except UserError as error:
                raise UserError(f"model.init_from: {error}") from None
        return self._by_directory[directory]

    def save_copies(self, jobs: Iterable[Job], output_directory: Path) -> None:
        for pretrained in filter(None, set(map(self.load_for_job, jobs))):
            if not (path := _get_copy_path(output_directory, pretrained.digest)).exists():
                save_checkpoint(path, pretrained.checkpoint)


def _get_copy_path(directory: Path, digest: str) -> Path:
    return directory / "init_from" / f"{digest}.pt"


def _load_saved_copy(job: Job) -> PretrainedCheckpoint | None:
    """Search the job's directory and its ancestors, which include that of its sweep."""
    if digest := job.init_checkpoint_digest:
        for directory in (job.run_directory, *job.run_directory.absolute().parents):
            if (path := _get_copy_path(directory, digest)).exists():
                return PretrainedCheckpoint(digest, load_checkpoint(path))
    return None


def _load_source_run(directory: Path) -> PretrainedCheckpoint:
    if is_sweep_directory(directory):
        directory = read_results(directory).get_served_run_directory()
    directory = find_finished_refit(directory) or directory
    load_run(directory)  # raises a specific error if there is no model
    checkpoint, trained_on = load_best_checkpoint(directory), []
    if "members" in checkpoint:
        raise UserError(
            f"{directory} is a tune, whose model is an ensemble of several networks. Give the "
            "directory of one run, such as a job in its search directory."
        )
    if (directory / RUN_FILE).exists():
        job = Job.from_directory(directory)
        trained_on.append([job.data_fingerprint, to_primitives(job.config.data)])
        with suppress(UserError):  # A damaged copy only costs a leakage warning.
            if ancestor := _load_saved_copy(job):
                trained_on += json.loads(ancestor.checkpoint["trained_on"])
    digest = hashlib.sha256((directory / BEST_CHECKPOINT_FILE).read_bytes()).hexdigest()[:16]
    return PretrainedCheckpoint(digest, {**checkpoint, "trained_on": json.dumps(trained_on)})
