"""Maps the classes in pickles of formats 1 and 2 to today's, and upgrades their attributes."""

import pkgutil
from typing import Any

from adaptnet.models.activations import gaussian
from adaptnet.models.tasks import TASKS_BY_HEAD

# By released name, which is unique without its module: today's path in `adaptnet`, and the new
# names of any attributes.
_BASIS_ATTRIBUTES = {"n_curved": "continuous_count", "n_features": "feature_count"}
_MOVED_NAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Model": ("inference.model:Model", {}),
    "SeedEnsemble": ("inference.seed_ensemble:SeedEnsemble", {}),
    "Results": ("sweeps.ranking:Results", {}),
    "Setting": (
        "sweeps.ranking:ReplicateGroup",
        {"n_jobs": "job_count", "trouble": "unfinished_summary", "pruned_score": "pruned_cost"},
    ),
    "Regions": ("reporting.regions.result:Regions", {"_cells": "_polygon_batch"}),
    "Affine": ("reporting.regions.partition:AffineLayer", {}),
    "Polygons": (
        "reporting.regions.polygons:PolygonBatch",
        {"corners": "vertices", "sizes": "vertex_counts"},
    ),
    # The layers of a module from `to_torch`.
    "gaussian": ("models.activations:gaussian", {}),
    "Elementwise": ("models.activations:Elementwise", {}),
    "GaussianModule": ("models.activations:Elementwise", {}),
    "Sine": ("models.activations:Sine", {}),
    "SineModule": ("models.activations:Sine", {}),
    "PolynomialBasis": ("models.basis:PolynomialBasis", _BASIS_ATTRIBUTES),
    "RBFBasis": ("models.basis:RBFBasis", _BASIS_ATTRIBUTES),
    "FourierBasis": ("models.basis:FourierBasis", _BASIS_ATTRIBUTES),
    "TableInputs": ("models.input_transform:TabularTransform", {"n_features": "feature_count"}),
    "InputScales": ("models.layers:InputScales", {}),
    "ScaleModule": ("models.layers:InputScales", {}),
    "CosineFeatures": ("models.layers:CosineFeatures", {}),
    "CosineModule": ("models.layers:CosineFeatures", {}),
    "Residual": ("models.layers:Residual", {}),
    "Continuation": ("models.extrapolation:LinearExtrapolation", {}),
    "Rescale": ("models.ensemble:Rescale", {}),
    "Relink": (
        "models.ensemble:LinkConversion",
        {"from_log": "is_source_log", "to_log": "is_target_log"},
    ),
    "Ensemble": ("models.ensemble:Ensemble", {"blend": "head"}),
}
_DEFAULT_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "GaussianModule": {"function": gaussian},
    "SineModule": {"frequency": 1.0},
}
# A format 2 ensemble refers to its task's static method `blend`, which identifies the head.
_HEADS_BY_TASK = {
    "Regression": "linear",
    "LogLinkRegression": "log",
    "_YesOrNo": "sigmoid",
    "Multiclass": "softmax",
}


def resolve_released_name(module_name: str, name: str) -> Any:
    """Return what unpickling needs for `name`, which a release defined in `module_name`."""
    if name not in _MOVED_NAMES:
        if name[0].islower():
            raise AttributeError(f"The module {module_name} has been removed, with its {name}.")
        # A placeholder only receives attributes, which a migration may read.
        return type(name, (), {"blend": _HEADS_BY_TASK.get(name)})
    path, attribute_names = _MOVED_NAMES[name]
    target = pkgutil.resolve_name(f"adaptnet.{path}")
    if not attribute_names and name not in _DEFAULT_ATTRIBUTES:
        return target

    def upgrade_instance(instance: Any, state: dict[str, Any]) -> None:
        state = {attribute_names.get(key, key): value for key, value in state.items()}
        if name == "Ensemble":
            state["aggregate_outputs"] = TASKS_BY_HEAD[state.pop("head")].aggregate_outputs
            if "continuation" not in state["_modules"]:
                state["continuation"] = None
        instance.__class__ = target
        vars(instance).update(_DEFAULT_ATTRIBUTES.get(name, {}) | state)

    return type(name, (), {"__setstate__": upgrade_instance})
