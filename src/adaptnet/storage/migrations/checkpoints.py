"""Upgrades checkpoints, one format version at a time."""

import json
import math

import torch
from torch import Tensor

from adaptnet.config import Config, parse_section
from adaptnet.data import Encoder
from adaptnet.errors import UserError
from adaptnet.models.factory import build_mlp, build_model_state_dict
from adaptnet.models.input_transform import create_input_transform
from adaptnet.storage.files import Record
from adaptnet.storage.migrations.jobs import upgrade_settings_to_format3
from adaptnet.training.member import Member


def migrate_checkpoint(checkpoint: Record) -> Record:
    for version, upgrade in ((1, _upgrade_to_format2), (2, _upgrade_to_format3)):
        if checkpoint["format"] == version:
            checkpoint = upgrade(checkpoint)
    return checkpoint


def _upgrade_to_format2(checkpoint: Record) -> Record:
    """Convert format 1's weight vectors, which concatenate the layers, to named tensors."""
    checkpoint = {**checkpoint, "format": 2}
    if "members" in checkpoint:
        return {**checkpoint, "members": list(map(_upgrade_to_format2, checkpoint["members"]))}

    model = parse_section(Config, json.loads(checkpoint["config"])).model
    if names := model.custom_code_paths:  # `build_mlp` would import it before the trust check.
        raise UserError(f"Format 1 cannot name code, but this checkpoint names {names[0]}.")
    encoder = Encoder.from_json(checkpoint["encoder"])
    transform = create_input_transform(model, encoder.continuous, checkpoint["knots"])
    network = build_mlp(model, encoder, transform)

    def pad_layers(compact: Tensor) -> Tensor:
        vector = compact.new_zeros(*compact.shape[:-1], network.vector_size)
        segments = compact.split([layer.parameter_count for layer in network.layers], dim=-1)
        for view, segment in zip(network.split_by_layer(vector), segments, strict=True):
            view.copy_(segment)
        return vector

    weights = checkpoint.pop("weights")
    if "moments" not in checkpoint:  # best.pt
        checkpoint["state_dict"] = build_model_state_dict(network, transform, pad_layers(weights))
        return checkpoint
    rows = [weights[None], checkpoint.pop("best_weights")[None], checkpoint.pop("moments")]
    snapshots = checkpoint["snapshots"]
    return {
        **checkpoint,
        "training": network.get_named_views(pad_layers(torch.cat(rows))),
        "snapshots": {} if snapshots is None else network.get_named_views(pad_layers(snapshots)),
        "own_optimizer": None,
        "stopped_at_limit": None,
    }


def _upgrade_to_format3(checkpoint: Record) -> Record:
    settings = upgrade_settings_to_format3(json.loads(checkpoint["config"]))
    checkpoint = {**checkpoint, "format": 3, "config": json.dumps(settings)}
    checkpoint["keeps_raw_probabilities"] = True  # Earlier versions calibrated none.
    if "members" in checkpoint:
        checkpoint["members"] = list(map(_upgrade_to_format3, checkpoint["members"]))
    return checkpoint


def add_step_counts(checkpoint: Record, steps_per_epoch: int) -> Record:
    """Add what gives each evaluation's step, to a `last.pt` that was saved without it."""
    step_count = checkpoint.get("steps", checkpoint["epoch"] * steps_per_epoch)
    partial_steps = [step_count] if step_count % steps_per_epoch else []
    defaults = {"steps_per_epoch": steps_per_epoch, "partial_epoch_steps": partial_steps}
    return {"steps": step_count, **defaults, **checkpoint}


def migrate_training_state(checkpoint: Record, member: Member) -> Record:
    """Apply the upgrades of a `last.pt` that depend on the `member` that resumes from it."""
    checkpoint = {"average": {}} | add_step_counts(checkpoint, member.spec.steps_per_epoch)
    stored_columns, columns = checkpoint["columns"], member.spec.history_columns
    if not member.spec.config.trainer.objective or stored_columns == columns:
        return checkpoint
    # Under `trainer.objective`, format 2 recorded `trainer.loss` as `loss/val` and selected the
    # best epoch by it. That score is not comparable with the objective's.
    stored_names = {f"{member.spec.loss_name}/{s}": f"loss/{s}" for s in ("train", "val", "test")}
    indices = [stored_columns.index(stored_names.get(name, name)) for name in columns]
    history = checkpoint["history"][:, indices]
    if f"{member.spec.loss_name}/train" in columns:  # The stored `loss/train` is the objective.
        history[:, columns.index(f"{member.spec.loss_name}/train")] = math.nan
    if json.loads(checkpoint["config"])["trainer"]["keep"] == "loss":
        checkpoint["best_score"] = math.inf
    return {**checkpoint, "columns": list(columns), "history": history}
