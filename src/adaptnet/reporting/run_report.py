"""Selects the sections of a run's report, and adds a warning for each omitted one."""

import json
from dataclasses import replace

import numpy as np

from adaptnet.config import ModelConfig
from adaptnet.inference.scores import build_class_score_rows
from adaptnet.reporting.context import ReportContext, sample_rows
from adaptnet.reporting.figures import loss_surface, network, one_input, training, two_inputs
from adaptnet.reporting.figures.animation import build_training_animation
from adaptnet.reporting.figures.prediction_quality import plot_prediction_quality
from adaptnet.reporting.formatting import SPLIT_NAMES, format_model_name, format_number
from adaptnet.reporting.html_page import ReportPage, Table
from adaptnet.reporting.importance import PermutationImportance, compute_permutation_importance
from adaptnet.reporting.input_slice import (
    InputSlice,
    create_column_slice,
    create_full_input_slice,
    create_pca_slice,
)
from adaptnet.reporting.layer_analysis import count_parameters, count_units_by_state
from adaptnet.reporting.regions.result import Regions

_MAX_EQUATIONS = 20
_MAX_SLICE_REGIONS = 50_000  # More region edges than this render as solid gray.
# With more columns, as in images, no pair of them gives an informative slice.
_MAX_COLUMNS_FOR_COLUMN_SLICE = 32
_UNIT_STATE_BUDGET = 1e11  # rows times parameters
_MIN_UNIT_STATE_ROWS = 1000
_MAX_PCA_ELEMENTS, _MIN_PCA_ROWS = 2**21, 100
_MAX_LISTED_LAYER_SIZES = 8


def add_run_sections(context: ReportContext, page: ReportPage) -> None:
    """Add a run's summary fields, figures and `regions.json` content to `page`."""
    model = context.model
    page.summary_fields |= _build_summary_fields(context)
    if not all(parameter.isfinite().all() for parameter in context.torch_module.parameters()):
        page.warnings.append("The weights are not finite, so only the loss is shown.")
        _add_training_plots(context, page)
        return
    if context.network_count > 1:
        page.warnings.append(
            f"This model averages {context.network_count} networks. Figures of predictions show "
            "the average, those of layers and units show the first one, and regions are left out."
        )
    if reason := _get_omitted_plots_reason(model.config.model):
        page.warnings.append(reason)
    page.equations = model.equations()[:_MAX_EQUATIONS]
    # The figures of outputs draw the rows' targets too, wherever they are given the data.
    output_context = context if model.encoder.has_predictions else replace(context, data=None)
    can_slice = _check_output_plots(context, page)
    input_slice = create_full_input_slice(model.encoder) if can_slice else None
    if input_slice:
        _add_input_space_plots(output_context, input_slice, page)
    _add_training_plots(context, page)
    importance = None
    if output_context.data is not None:
        plot, class_scores = plot_prediction_quality(context)
        page.sections.append(plot)
        if class_scores:
            header, *rows = build_class_score_rows("class", class_scores)
            page.sections.append(Table("Scores by class", header, [[*row] for row in rows]))
        split_name, split = context.get_nonempty_splits("val", "test", "train")[0]
        importance = compute_permutation_importance(context, split)
        page.sections.append(network.plot_permutation_importance(importance, split_name))
    if can_slice and input_slice is None and model.encoder.has_predictions:
        _add_slice_plot(context, importance, page)
    if model.is_custom_module:
        page.warnings.append("The model is your own module, so figures of its units are left out.")
        page.sections.append(_build_parameter_table(context))
    else:
        _add_layer_plots(context, page)


def _check_output_plots(context: ReportContext, page: ReportPage) -> bool:
    """Return whether outputs can be drawn against the inputs. Add a warning for what cannot."""
    encoder = context.model.encoder
    if not encoder.has_predictions:
        page.warnings.append(
            "Only trainer.objective scores this model's outputs, so the quality of predictions and "
            "input importance are left out."
        )
    if encoder.has_integer_inputs:
        page.warnings.append("The inputs are integers, so outputs are not drawn between them.")
        return False
    with page.warn_on_error("Figures of the outputs are left out."):
        return bool(context.series_names) and (
            encoder.has_predictions or context.task.is_regression
        )
    return False


def _get_omitted_plots_reason(config: ModelConfig) -> str:
    reasons = []
    if config.hidden_widths and config.norm:
        reasons.append("Planes and hinge lines are left out, since a norm comes before each unit.")
    if config.hidden_widths and config.activation in ("relu", "leaky_relu"):
        if config.norm in ("layer", "rms"):
            reasons.append("There are no linear regions, since that norm curves the output.")
        elif config.residual_layer_indices:
            reasons.append("Linear regions are left out, since the network has residual blocks.")
    return " ".join(reasons)


def _add_layer_plots(context: ReportContext, page: ReportPage) -> None:
    page.sections.append(network.plot_network_diagram(context))
    if context.data is not None and context.has_hidden_layers:
        activation = context.model.config.model.activation
        row_budget = int(_UNIT_STATE_BUDGET / count_parameters(context.network))
        x, _ = sample_rows(context.data.train, max(_MIN_UNIT_STATE_ROWS, row_budget))
        unit_counts = count_units_by_state(context.copy_first_network(), x, activation)
        page.sections.append(network.plot_unit_states(unit_counts, len(x)))


def _build_parameter_table(context: ReportContext) -> Table:
    rows: list[list[object]] = []
    for name, parameter in context.network.named_parameters():
        shape = " × ".join(map(str, parameter.shape)) or "scalar"
        rows.append([name, shape, parameter.numel(), float(parameter.detach().norm())])
    title = f"The network: {count_parameters(context.network):,} parameters"
    return Table(title, ["tensor", "shape", "size", "norm"], rows, "A tied weight is listed once.")


def _format_architecture(context: ReportContext) -> str:
    config, sizes = context.model.config.model, context.layer_sizes
    if context.model.is_custom_module:
        return format_model_name(config)
    shape = "-".join(map(str, sizes))
    if len(sizes) > _MAX_LISTED_LAYER_SIZES:
        shape = f"{len(sizes) - 2} hidden layers"
    if not context.has_hidden_layers:
        return f"{shape}, linear"
    norm = [f"{config.norm} norm"] if config.norm else []
    residual = ["residual"] if config.residual_layer_indices else []
    return ", ".join([shape, config.activation, *norm, *residual])


def _build_summary_fields(context: ReportContext) -> dict[str, str]:
    metrics = context.model.metrics
    fields = {"network": _format_architecture(context)}
    fields["parameters"] = f"{count_parameters(context.torch_module):,}"
    fields |= {key: str(metrics[key]) for key in ("status", "epochs") if metrics.get(key)}
    for split, split_name in SPLIT_NAMES.items():
        scores = metrics.get(split) or {}
        if context.task.is_regression and scores.get("rmse") is not None:
            fields[f"{split_name} RMSE"] = format_number(scores["rmse"])
        elif scores.get("accuracy") is not None:
            fields[f"{split_name} accuracy"] = f"{scores['accuracy']:.1%}"
        for metric, score in scores.items():
            is_objective = metric == "loss" and context.model.has_objective
            if (is_objective or _is_custom_metric(context, metric)) and score is not None:
                fields[f"{split_name} {metric}"] = format_number(score)
    return fields


def _is_custom_metric(context: ReportContext, name: str) -> bool:
    built_in = context.task.metric_names if context.model.encoder.has_predictions else ()
    return name not in ("loss", *built_in)


def _add_training_plots(context: ReportContext, page: ReportPage) -> None:
    history, x_axis = context.model.history(), training.CurveAxis.from_model(context.model)
    if training.has_curve(history, "loss/train"):
        tag_parts = (tag.rpartition("/") for tag in history)
        metrics = dict.fromkeys(name for name, _, split in tag_parts if split in SPLIT_NAMES)
        custom_metrics = [name for name in metrics if _is_custom_metric(context, name)]
        best_epoch = context.model.metrics.get("best_epoch")
        page.sections.append(training.plot_loss_curves(history, best_epoch, custom_metrics, x_axis))
    if training.has_curve(history, "weight_norm"):
        page.sections.append(training.plot_weight_norms(history, x_axis))


def _compute_regions_or_warn(
    context: ReportContext, input_slice: InputSlice, page: ReportPage, limit: int | None = None
) -> Regions | None:
    with page.warn_on_error("The linear regions are left out."):
        return context.compute_regions(input_slice, limit)
    return None


def _add_input_space_plots(
    context: ReportContext, input_slice: InputSlice, page: ReportPage
) -> None:
    """Add the figures of a model with one or two inputs, all of which `input_slice` spans."""
    if regions := _compute_regions_or_warn(context, input_slice, page):
        page.regions_json = _serialize_regions(regions)
    if regions and not context.model.is_linear:
        bound = f" of at most {regions.maximum:,} (Zaslavsky)" if regions.maximum else ""
        page.summary_fields["linear regions in the training range"] = f"{regions.count:,}{bound}"
    model = context.model
    snapshots = {epoch: model.flatten_module(module) for epoch, module in model.load_snapshots()}
    if len(input_slice.axis_names) == 2:
        page.sections.append(two_inputs.plot_output_surface(context, input_slice, regions))
        if context.has_affine_first_layer and input_slice.is_affine:
            page.sections.append(two_inputs.plot_first_layer_planes(context, input_slice))
    else:
        box = one_input.compute_extrapolation_box(context, input_slice)
        padded_slice = replace(input_slice, box=box)
        box_regions = regions and _compute_regions_or_warn(context, padded_slice, page)
        page.sections.append(one_input.plot_fit(context, input_slice, box, box_regions))
        if loss_surface.is_simple_linear_regression(context, input_slice):
            page.sections.append(loss_surface.plot_loss_surface(context, input_slice, snapshots))
        elif not (context.model.is_custom_module or context.is_single_linear_layer):
            page.sections.append(one_input.plot_unit_contributions(context, input_slice, regions))
    if len(snapshots) > 1:
        page.sections.append(build_training_animation(context, input_slice, snapshots))


def _serialize_regions(regions: Regions) -> bytes:
    """Encode `regions.json`. Its box has a pair per encoded input; a missing-value flag is 0."""
    box = regions.origin[:, None] + regions.directions.T @ regions.box
    content = {"count": regions.count, "box": box.tolist(), "zaslavsky_maximum": regions.maximum}
    return json.dumps(content).encode() + b"\n"


def _add_slice_plot(
    context: ReportContext, importance: PermutationImportance | None, page: ReportPage
) -> None:
    encoder = context.model.encoder
    columns = list(encoder.inputs)
    if importance:
        columns = [columns[index] for index in np.argsort(-importance.error_increases.mean(1))]
    names = [c.name for c in columns if encoder.continuous[c.start] and not c.cycles][:2]
    if len(names) == 2 and len(columns) <= _MAX_COLUMNS_FOR_COLUMN_SLICE:
        input_slice = create_column_slice(encoder, names)
        choice = "two most important" if importance else "first two"
        note = f"Along the {choice} number columns, with every other column at a typical value."
    elif context.data is not None and min(context.data.train.x.shape) > 1:
        row_count = max(_MIN_PCA_ROWS, _MAX_PCA_ELEMENTS // encoder.feature_count)
        input_slice = create_pca_slice(sample_rows(context.data.train, row_count)[0])
        note = "On the plane through the encoded inputs that passes closest to the training rows."
    else:
        return
    regions = _compute_regions_or_warn(context, input_slice, page, _MAX_SLICE_REGIONS)
    page.sections.append(two_inputs.plot_output_surface(context, input_slice, regions, note))
