"""Turns a source into a dataset: selects rows and columns, fits the encoder, and encodes."""

from dataclasses import replace
from typing import Literal

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data import encoder_transfer
from adaptnet.data.column_screening import find_uninformative_columns
from adaptnet.data.dataset import Dataset, Split
from adaptnet.data.diagnostics.leakage import get_time_order_warning
from adaptnet.data.diagnostics.outliers import collect_outlier_warnings
from adaptnet.data.diagnostics.target_leakage import get_target_leak_warning
from adaptnet.data.encoder import Encoder
from adaptnet.data.encoder_fitting import fit_inputs
from adaptnet.data.raw_tensors import prepare_raw_dataset
from adaptnet.data.row_selection import RowSelection, select_rows
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import DataSource, RawRows, gather_submatrix, iterate_blocks
from adaptnet.data.summary import format_dataset_summary, format_excluded_columns
from adaptnet.data.target_encoding import add_level_effects, write_out_of_fold_effects
from adaptnet.data.target_transforms import fit_targets
from adaptnet.data.task_inference import get_class_labels
from adaptnet.data_warnings import emit_data_warnings
from adaptnet.errors import UserError
from adaptnet.memory import require_memory
from adaptnet.parallel import map_in_threads, start_in_thread

_MAX_ENCODED_MAGNITUDE = 1e15  # The square of a much larger value overflows float32.
_MIN_BACKGROUND_HASH_BYTES = 2**22


def prepare_dataset(
    source: DataSource,
    config: DataConfig,
    dtype: Literal["float32", "float64"],
    pretrained_encoder: Encoder | None = None,
) -> Dataset:
    """Split the rows, fit the encoder on the training split, and encode every split.

    Args:
        source: The rows, from `read_source` or `create_memory_source`.
        config: The split and encoding options. With `folds` but no `fold`, fold 0 is used.
        dtype: The dtype of the design matrices and of float targets.
        pretrained_encoder: The encoder of the run in `model.init_from`. It is reused for the
            inputs and for the targets, wherever they are compatible.
    """
    if source.input_format:
        return prepare_raw_dataset(source, config, dtype)
    is_large = source.main.x.nbytes > _MIN_BACKGROUND_HASH_BYTES
    fingerprint = start_in_thread(lambda: source.fingerprint) if is_large else None
    messages = list(source.warning_messages)
    rows = select_rows(source, config, messages)
    encoder, columns, excluded = _fit_encoder(source, rows, config, pretrained_encoder)
    if all(item.kind == "category" and not item.levels for item in encoder.inputs):
        messages.append("no input value occurs twice, so the model can only predict a constant")
    messages += collect_outlier_warnings(source, encoder, config, rows.outliers)
    emit_data_warnings([*format_excluded_columns(excluded), *messages])
    messages += rows.row_groups.format_copy_messages()
    if config.label_noise:
        messages.append(f"{100 * config.label_noise:g}% of the training labels are made wrong")

    sizes = len(rows.train), len(rows.val), len(rows.test)
    require_memory(
        sum(sizes) * (encoder.feature_count + 1 + len(source.targets)) * np.dtype(dtype).itemsize,
        f"Encoding {sum(sizes):,} rows as {encoder.feature_count:,} columns",
        "Use fewer rows, fewer data.features or a lower data.max_levels.",
    )

    def encode_split(raw: RawRows | None, indices: np.ndarray, y: np.ndarray | None) -> Split:
        groups = rows.groups[indices] if raw is None and rows.groups is not None else None
        raw, offset = (source.main, 0) if raw is None else (raw, len(source.main))
        y = raw.y[indices] if y is None else y
        design = _build_design_matrix(source, raw.x, indices, columns, encoder, dtype)
        weight = select_weights(raw.weight, indices)
        if weight is None and source.main.weight is not None:
            weight = np.ones(len(indices))
        if rows.task == "classification":
            labels = np.searchsorted(rows.classes, y[:, 0])
            return Split(design, labels, indices + offset, weight, groups=groups)
        scaled = (y - encoder.target_center) / encoder.target_scale
        _validate_encoded_magnitude(scaled, encoder.target_names, indices)
        unscaled = np.asarray(y, np.float64) if rows.task == "regression" else None
        scaled = np.ascontiguousarray(scaled, dtype)
        return Split(design, scaled, indices + offset, weight, unscaled, groups)

    time_order_warning, is_regression = None, rows.task == "regression"
    if rows.is_split and not (config.is_split_by_column or rows.row_groups.identifiers):
        time_order_warning = get_time_order_warning(source, is_regression)
    independent_rows = rows.row_groups.select_independent_rows(rows.usable)
    recurring_entity = rows.row_groups.recurring_entity
    train = encode_split(None, rows.train, rows.train_targets)
    write_out_of_fold_effects(train.design_matrix, encoder, source, rows, columns)
    return Dataset(
        train,
        encode_split(source.val, rows.val, None),
        encode_split(source.test, rows.test, None),
        encoder,
        fingerprint.result() if fingerprint else source.fingerprint,
        format_dataset_summary(source, encoder, sizes, rows.task_reason, excluded, messages),
        source.is_tabular,
        time_order_warning,
        get_target_leak_warning(source, independent_rows, columns, is_regression, config),
        recurring_entity.name if recurring_entity else None,
    )


def _fit_encoder(
    source: DataSource, rows: RowSelection, config: DataConfig, pretrained: Encoder | None
) -> tuple[Encoder, list[int], list[tuple[str, str]]]:
    """Return the encoder, its inputs' column indices, and each excluded (column, reason)."""
    all_columns = range(len(source.columns))
    inherited = encoder_transfer.find_input_indices(pretrained, source) if pretrained else None
    if inherited:
        unused = sorted(set(all_columns) - set(inherited))
        reasons = dict.fromkeys(unused, "not an input of the run in model.init_from")
    else:
        identifiers = [entity.input_index for entity in rows.row_groups.identifiers]
        reasons = find_uninformative_columns(source, rows.non_test, config, identifiers)
    columns = inherited or [index for index in all_columns if index not in reasons]
    excluded = list(source.excluded_columns)
    excluded += [(source.columns[index].name, reason) for index, reason in reasons.items()]
    if not columns:
        details = "; ".join(f"{name}: {reason}" for name, reason in excluded[:10]) or "it has none"
        raise UserError(f"{source.origin} has no usable input column ({details}).")

    if pretrained and inherited:
        inputs = encoder_transfer.transfer_inputs(pretrained, source, columns, rows.train)
        scaling = pretrained.center, pretrained.scale, pretrained.continuous
    else:
        inputs, scaling = fit_inputs(source, columns, rows.non_test, rows.train, config)
    classes = get_class_labels(source.targets[0], rows.classes)
    y, weight = rows.train_targets, select_weights(source.main.weight, rows.train)
    targets = fit_targets(rows.task, y, weight, rows.classes, config, source.is_tabular)
    encoder = Encoder(
        rows.task, inputs, source.targets, classes, *scaling, **targets, weight=source.weight_column
    )
    encoder = replace(encoder, reader=config.reader_version)
    if config.target_encoding and not inherited:
        encoder = add_level_effects(encoder, source, rows, columns, config.max_levels)
    if pretrained and config.should_scale_targets:
        encoder = encoder_transfer.transfer_target_scaling(pretrained, encoder, y)
    return encoder, columns, excluded


def _build_design_matrix(
    source: DataSource,
    x: np.ndarray,
    rows: np.ndarray,
    columns: list[int],
    encoder: Encoder,
    dtype: str,
) -> np.ndarray:
    # The source has a code for every level in the file, and the encoder only for those it kept.
    code_maps = {}
    for index, item in enumerate(encoder.inputs):
        if (column := source.columns[columns[index]]).kind == "category":
            kept = {level: code for code, level in enumerate(item.levels + item.pooled_levels)}
            codes = [kept.get(level, len(kept)) for level in column.levels]
            code_maps[index] = np.array([*codes, len(kept), np.nan])
    design = np.empty((len(rows), encoder.feature_count + 1), dtype)
    column_indices = np.array(columns)

    def encode_block(block: slice) -> None:
        values = gather_submatrix(x, rows[block], column_indices)
        for index, code_map in code_maps.items():
            values[:, index] = code_map[np.nan_to_num(values[:, index], nan=-1).astype(np.intp)]
        encoded = encoder.encode(values)
        _validate_encoded_magnitude(encoded, encoder.feature_names, rows[block])
        design[block, :-1] = encoded
        design[block, -1] = 1

    map_in_threads(encode_block, list(iterate_blocks(*design.shape)))
    return design


def _validate_encoded_magnitude(
    encoded: np.ndarray, names: tuple[str, ...], rows: np.ndarray
) -> None:
    if encoded.size and max(encoded.max(), -encoded.min()) > _MAX_ENCODED_MAGNITUDE:
        row, column = np.argwhere(np.abs(encoded) > _MAX_ENCODED_MAGNITUDE)[0]
        raise UserError(
            f"The value of {names[column]!r} in data row {rows[row] + 1:,} is too large to train "
            f"on: {encoded[row, column]:.3g} after scaling. Correct or empty that cell."
        )
