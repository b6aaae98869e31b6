"""Averages the models of one setting's seeds and folds."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch import nn

from adaptnet import pickling
from adaptnet.errors import UserError
from adaptnet.inference.model import Model
from adaptnet.models.data_units import create_data_units_model


class SeedEnsemble:
    """Each member encodes the rows itself, since the folds' encoders may differ."""

    def __init__(self, members: Sequence[Model]) -> None:
        self.members, self.encoder = list(members), members[0].encoder
        if any(member.encoder.classes != self.encoder.classes for member in members):
            raise UserError("These jobs learned different classes, so they cannot be averaged.")
        # Without its data, only the sweep's best job has a calibration. The others share its loss.
        stored = next(filter(None, (member.calibration for member in members)), None)
        for member in members:
            if member.needs_probability_map:
                member.calibration = member.calibration or stored

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore, ("ensemble", self.members)

    @classmethod
    def from_pickle(cls, members: Sequence[Model]) -> Self:
        return cls(members)

    def __repr__(self) -> str:
        return f"<adaptnet ensemble for {self.members[0].subject}: {len(self.members)} models>"

    def predict(self, rows: Any, **options: Any) -> Any:
        """Predict as `Model.predict` does. Intervals and thresholds are the best member's."""
        return self.members[0].predict_jointly(self.members, rows, **options)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Average the members' `Model.predict_proba`."""
        return np.mean([member.predict_proba(rows) for member in self.members], axis=0)

    def to_torch(self, include_scaling: bool = False) -> nn.Module:
        """Return a new module that averages the members' `to_torch(include_scaling=True)`."""
        if not include_scaling:
            raise UserError(
                "An ensemble's members each scale their own inputs and outputs. Pass "
                "include_scaling=True, or call to_torch on each of `members`."
            )
        return create_data_units_model([member.build_scaled_network() for member in self.members])
