"""Builds, saves and loads checkpoints.

They contain only tensors, numbers and JSON text, so loading one executes no code.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.state import History, TrainingState, compute_history_steps
from adaptnet.config import Config, to_primitives
from adaptnet.errors import UserError
from adaptnet.models.factory import build_model_state_dict
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.module_state import complete_state_dict
from adaptnet.storage.files import (
    FORMAT_VERSION,
    Chunk,
    Record,
    validate_format_version,
    write_atomically,
)
from adaptnet.storage.migrations.checkpoints import migrate_checkpoint, migrate_training_state
from adaptnet.storage.torch_archive import VectorStack, serialize_archive
from adaptnet.training.fingerprints import compute_fingerprints
from adaptnet.training.member import Member

_ZIP_DIRECTORY_FLAG = 0x10  # in `ZipInfo.external_attr`
_EAGER_STATE_FIELDS = (
    *("python_state", "best_python_state", "snapshot_python_states"),
    *("generators", "gradients"),
)
_latest_sections: dict[str, tuple[Any, str]] = {}  # a config section and its JSON, by name


def save_checkpoint(path: Path, checkpoint: Record) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, serialize_to_chunks(checkpoint))


def load_checkpoint(path: Path) -> Record:
    return deserialize_checkpoint(path.read_bytes(), path)


def serialize_checkpoint(checkpoint: Record) -> bytes:
    return b"".join(serialize_to_chunks(checkpoint))


def serialize_to_chunks(checkpoint: Record) -> list[Chunk]:
    return serialize_archive({"format": FORMAT_VERSION, **checkpoint})


def deserialize_checkpoint(data: bytes, path: Path | str) -> Record:
    """Verify, load and migrate a checkpoint. `path` is used only in error messages."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        # torch.load skips the checksums, and does not read a tensor that is flagged as a directory.
        has_directory = any(entry.external_attr & _ZIP_DIRECTORY_FLAG for entry in archive.filelist)
        if has_directory or archive.testzip():
            raise ValueError(path)
        checkpoint = dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception:  # Corruption raises many exception types.
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain data, so it was not loaded. "
            "Restore it from a backup, or delete it and resume the run to train it again."
        ) from None
    return migrate_checkpoint(validate_format_version(checkpoint, path))


def _serialize_config(config: Config) -> str:
    """Return `json.dumps(to_primitives(config))`."""
    items = []
    for name in config.__dataclass_fields__:
        # Consecutive jobs of a sweep share most of their sections.
        section, entry = getattr(config, name), _latest_sections.get(name)
        if entry is None or entry[0] is not section:
            entry = _latest_sections[name] = section, json.dumps(to_primitives(section))
        items.append(f'"{name}": {entry[1]}')
    return f"{{{', '.join(items)}}}"


def build_best_checkpoint(member: Member) -> Record:
    """Build `best.pt`, which has everything that inference needs."""
    dataset, network, state = member.spec.dataset, member.spec.network, member.state
    state_dict = build_model_state_dict(network, dataset.transform, state.best_weights)
    checkpoint: Record = {
        "config": _serialize_config(member.spec.config),
        "encoder": dataset.encoder_json,
        "knots": dataset.knots,
        "epoch": state.best_epoch,
        "state_dict": state_dict,
    }
    if (python_state := state.best_python_state) is not None:
        state_dict = complete_state_dict(state_dict, cast(ModuleNetwork, network), python_state)
        checkpoint |= {"state_dict": state_dict, "python_state": python_state}
    if member.spec.config.custom_code_paths and state.best_epoch:
        checkpoint["fingerprints"] = compute_fingerprints(member)
    return checkpoint


def build_last_checkpoint(member: Member, best_checkpoint: Record) -> Record:
    """Build `last.pt` for resuming. It repeats the best weights, to be consistent on its own.

    The result has a `VectorStack` for each group of weights, and must be saved or expanded before
    training continues.
    """
    state, network = member.state, member.spec.network
    training = [state.weights, state.best_weights, *state.moments.unbind()]
    has_every_epoch = len(state.history_epochs) == state.epoch
    history = state.history.to_array().reshape(-1, len(member.spec.history_columns))
    ema_weights, snapshots = state.ema_weights, list(state.snapshots.values())
    eager_fields = () if state.python_state is None else _EAGER_STATE_FIELDS
    return {
        **{key: best_checkpoint[key] for key in ("config", "encoder", "knots")},
        "epoch": state.epoch,
        "steps": state.step_count,
        "average": {} if ema_weights is None else VectorStack(network, [ema_weights]),
        "history_epochs": None if has_every_epoch else state.history_epochs,
        "steps_per_epoch": member.spec.steps_per_epoch,
        "partial_epoch_steps": state.partial_epoch_steps,
        "counts_steps": member.spec.counts_steps,
        "training": VectorStack(network, training),
        "own_optimizer": fetch()
        if (fetch := state.fetch_optimizer_state)
        else state.optimizer_state,
        "best_epoch": state.best_epoch,
        "best_score": state.best_score,
        "stopped_at_limit": state.callback_stop_epoch_limit,
        "columns": member.spec.history_columns,
        "history": torch.from_numpy(history),
        "snapshot_epochs": list(state.snapshots),
        "snapshots": VectorStack(network, snapshots) if snapshots else {},
        **{name: getattr(state, name) for name in eager_fields},
    }


def get_history_epochs(checkpoint: Record) -> list[int]:
    """Return the epoch of each history row. They are stored only if some epochs have no row."""
    return checkpoint.get("history_epochs") or list(range(1, len(checkpoint["history"]) + 1))


def build_history(checkpoint: Record) -> dict[str, np.ndarray]:
    """Return each evaluation's `epoch`, its `step` if that is known, and its values by tag."""
    history = {"epoch": np.array(epochs := get_history_epochs(checkpoint), int)}
    if steps_per_epoch := checkpoint.get("steps_per_epoch"):
        partial_steps = checkpoint["partial_epoch_steps"]
        history["step"] = compute_history_steps(epochs, steps_per_epoch, partial_steps)
    columns = np.asarray(checkpoint["history"]).T
    return history | dict(zip(checkpoint["columns"], columns, strict=True))


def build_state_from_checkpoint(checkpoint: Record, member: Member) -> TrainingState:
    """Invert `build_last_checkpoint`."""
    checkpoint, network = migrate_training_state(checkpoint, member), member.spec.network

    def flatten_tensors(key: str) -> Tensor:
        count = len(next(iter(checkpoint[key].values())))
        vectors = torch.zeros(count, network.vector_size, dtype=member.spec.dataset.dtype)
        return network.fill_vector(vectors, checkpoint[key])

    training, epochs = flatten_tensors("training"), checkpoint["snapshot_epochs"]
    return TrainingState(
        weights=training[0],
        best_weights=training[1],
        moments=training[2:, : network.trainable_size],
        ema_weights=flatten_tensors("average")[0] if checkpoint["average"] else None,
        step_count=checkpoint["steps"],
        epoch=checkpoint["epoch"],
        history_epochs=get_history_epochs(checkpoint),
        partial_epoch_steps=checkpoint["partial_epoch_steps"],
        best_epoch=checkpoint["best_epoch"],
        best_score=checkpoint["best_score"],
        history=History(checkpoint["history"].tolist()),
        snapshots=dict(zip(epochs, flatten_tensors("snapshots"), strict=True)) if epochs else {},
        optimizer_state=checkpoint["own_optimizer"],
        callback_stop_epoch_limit=checkpoint["stopped_at_limit"],
        **{name: checkpoint[name] for name in _EAGER_STATE_FIELDS if name in checkpoint},
    )
