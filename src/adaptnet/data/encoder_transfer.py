"""Reuses the encoder of the run in `model.init_from`, so that its network can be fine-tuned."""

from dataclasses import fields, replace

import numpy as np

from adaptnet.data.encoder import Encoder, Input
from adaptnet.data.source import Column, DataSource, Label, find_name_indices
from adaptnet.errors import UserError, format_override

# The pretrained target scaling is kept if the RMS of the scaled targets is within this factor of 1.
_MAX_TARGET_SCALE_RATIO = 10.0
_CONFIG_KEY_BY_COLUMN_TYPE = {"category": "data.categories", "date": "data.dates"}


def find_input_indices(pretrained: Encoder, source: DataSource) -> list[int] | None:
    """Return the source column index of each pretrained input, or None if any is missing."""
    names = [column.name for column in source.columns]
    indices = find_name_indices([item.name for item in pretrained.inputs], names)
    return None if None in indices else [index for index in indices if index is not None]


def transfer_inputs(
    pretrained: Encoder, source: DataSource, column_indices: list[int], training_rows: np.ndarray
) -> tuple[Input, ...]:
    """Adapt the pretrained inputs to `source`, and widen their ranges to cover `training_rows`."""
    inputs = []
    for item, index in zip(pretrained.inputs, column_indices, strict=True):
        item = _adapt_input(item, source.columns[index])
        if item.low is not None and item.high is not None:
            values = source.main.x[training_rows, index].astype(np.float64)
            values = np.append(values[np.isfinite(values)], [item.low, item.high])
            item = replace(item, low=float(values.min()), high=float(values.max()))
        inputs.append(item)
    return tuple(inputs)


def _adapt_input(item: Input, column: Column) -> Input:
    """Combine the encoding of the pretrained `item` with the parsing options of `column`."""
    kinds = item.kind, column.kind
    if kinds == ("boolean", "category") and (levels := _infer_boolean_levels(column)):
        return replace(item, name=column.name, levels=levels)
    if column.kind != item.kind and set(kinds) != {"number", "boolean"}:
        key = _CONFIG_KEY_BY_COLUMN_TYPE.get(item.kind, "data.numbers")
        raise UserError(
            f"The run in model.init_from took {item.name!r} as a {item.kind}, and here it is read "
            f"as a {column.kind}. Add {format_override(key, column.name)}"
        )
    options = {field.name: getattr(column, field.name) for field in fields(Column)}
    options["levels"] = _match_level_spelling(item, column)
    if item.other:
        known = dict.fromkeys((*item.pooled_levels, *column.levels))
        options["pooled_levels"] = tuple(level for level in known if level not in options["levels"])
    if item.effect_names:  # A level that is new to the pretrained model has no effect.
        indices = {level: i for i, level in enumerate(item.pooled_levels, len(item.levels))}
        order = [*range(len(item.levels)), *(indices.get(x, -1) for x in options["pooled_levels"])]
        options["effects"] = tuple(item.effect_table[order].ravel().tolist())
    return replace(item, **options)


def _infer_boolean_levels(column: Column) -> tuple[Label, ...]:
    """Return both levels of a boolean that was read as a category because only one occurs."""
    from adaptnet.data.parsing.strings import BOOLEAN_LITERAL_PAIRS

    for pair in BOOLEAN_LITERAL_PAIRS if len(column.levels) == 1 else ():
        if (literal := str(column.levels[0]).lower()) in pair:
            return tuple(column.levels[0] if other == literal else other for other in pair)
    return ()


def _match_level_spelling(item: Input, column: Column) -> tuple[Label, ...]:
    """Respell `item.levels` as in `column`. As in prediction, case matters only if ambiguous."""
    old, new = list(map(str, item.levels)), list(map(str, column.levels))
    if item.exact:
        indices = [new.index(level) if level in new else None for level in old]
    else:
        indices = find_name_indices(old, new)
    pairs = zip(item.levels, indices, strict=True)
    return tuple(level if index is None else column.levels[index] for level, index in pairs)


def has_same_inputs(pretrained: Encoder, encoder: Encoder) -> bool:
    has_same_center = np.array_equal(pretrained.center, encoder.center)
    return has_same_center and np.array_equal(pretrained.scale, encoder.scale)


def has_same_outputs(pretrained: Encoder, encoder: Encoder) -> bool:
    indices = find_name_indices(pretrained.target_names, encoder.target_names)
    has_same_task = pretrained.task == encoder.task and pretrained.classes == encoder.classes
    return has_same_task and indices == list(range(len(encoder.targets)))


def drop_targets_on_link_change(pretrained: Encoder, has_log_link: bool) -> Encoder:
    """Clear the targets if the link differs, since the outputs then have another meaning."""
    has_same_link = (pretrained.link == "log") == has_log_link
    return pretrained if has_same_link else replace(pretrained, targets=())


def transfer_target_scaling(pretrained: Encoder, encoder: Encoder, y: np.ndarray) -> Encoder:
    """Give `encoder` the pretrained target scaling, if that suits its training targets `y`."""
    if encoder.task != "regression" or not has_same_outputs(pretrained, encoder):
        return encoder
    center, scale = pretrained.target_center, pretrained.target_scale
    rms = np.hypot(encoder.target_center - center, encoder.target_scale) / scale
    if (rms > _MAX_TARGET_SCALE_RATIO).any() or (rms < 1 / _MAX_TARGET_SCALE_RATIO).any():
        return encoder
    encoder = replace(encoder, target_mean=tuple(encoder.target_center.tolist()))
    if pretrained.link == "log":  # `apply_link_and_bounds` takes the unit from `target_center`.
        return replace(encoder, target_center=scale)
    bounds = encoder.target_bounds  # empty under data.keep_sign=false, or for mixed signs
    if bounds and all(
        (low is None or low <= values.min()) and (high is None or values.max() <= high)
        for (low, high), values in zip(pretrained.target_bounds, y.T, strict=False)
    ):
        bounds = pretrained.target_bounds
    return replace(encoder, target_center=center, target_scale=scale, target_bounds=bounds)
