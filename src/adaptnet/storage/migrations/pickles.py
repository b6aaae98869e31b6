"""Upgrades the attributes of a `Model` that format 1 or 2 pickled.

The nested objects may be placeholders, so only their `vars` are read.
"""

import json
from typing import Any

import numpy as np

from adaptnet.storage.files import Record
from adaptnet.storage.migrations.checkpoints import migrate_checkpoint

_CACHED_PROPERTIES = ("feature_names", "span")  # of format 1's encoder and inputs


def upgrade_model_attributes(attributes: Record) -> tuple[Record, Record | None, Record]:
    """Return the best checkpoint, any last checkpoint, and the remaining attributes."""
    calibration = attributes.get("calibration")
    record = {"trust": False, "verdict": None, **attributes}
    record["calibration"] = calibration and vars(calibration)
    version = 2 if "_members" in attributes else 1
    last = attributes["_last"]
    if last is not None:  # A checkpoint that was never written to a file has no "format".
        last = migrate_checkpoint({"format": version, **last})
    if attributes["_blend"]:  # A tune has one checkpoint, which is its `_last`.
        return last, None, record
    best = attributes["_members"][0] if version == 2 else _build_format1_checkpoint(attributes)
    return migrate_checkpoint({"format": version, **best}), last, record


def _build_format1_checkpoint(attributes: Record) -> Record:
    network = vars(attributes["_networks"][0])
    return {
        "config": json.dumps(network["config"], default=_to_json_value),
        "encoder": json.dumps(network["encoder"], default=_to_json_value),
        "knots": network["_knots"],
        "epoch": attributes["metrics"].get("best_epoch", 0),
        "weights": network["weights"],
    }


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return {k: v for k, v in vars(value).items() if k[0] != "_" and k not in _CACHED_PROPERTIES}
