"""Upgrades the job records in `run.json` and `sweep.json`. It must not import torch."""

from collections.abc import Sequence
from pathlib import Path

from adaptnet.storage.files import Record


def migrate_job_records(records: Sequence[tuple[Path, Record]], format_version: int) -> None:
    """Upgrade the (run directory, record) pairs of one run or sweep in place."""
    for _, record in records:
        if "chosen" not in record:
            record["chosen"] = [item.partition("=")[0].lstrip("+") for item in record["overrides"]]
        data = record["settings"].get("data", {})
        if "reader_version" not in record and data.get("name") in ("table", "custom", "memory"):
            record["settings"]["data"] = {"target_encoding": False, **data, "reader_version": 2}
        trainer = record["settings"].setdefault("trainer", {})
        if "refit" not in trainer:  # Only time-ordered folds were refitted, never on test rows.
            has_folds = "data.fold" in record["varied"] or "tune" in record["settings"]
            trainer["refit"] = (
                "without_test" if has_folds and data.get("split") == "time" else False
            )
        if format_version < 3:
            record["settings"] = upgrade_settings_to_format3(record["settings"])
    if format_version == 1:
        # Only a checkpoint can reproduce the legacy reader's fingerprint. Data that no job has
        # trained on is parsed by the current reader.
        trained = {r["data_fingerprint"] for path, r in records if any(path.rglob("best.pt"))}
        for _, record in records:
            if record["data_fingerprint"] not in trained:
                record["data_fingerprint"] = None


def upgrade_settings_to_format3(settings: Record) -> Record:
    """Preserve the earlier meaning of `data.scaling=none`, which standardized the targets."""
    if settings.get("data", {}).get("scaling") != "none":
        return settings
    return {**settings, "data": {**settings["data"], "target_scaling": "standard"}}
