"""Exports a model to ONNX or `torch.export`, with a JSON description of its column encoding."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from adaptnet.custom_code import CustomCodeError
from adaptnet.data import Encoder, Input
from adaptnet.data.encoder import CYCLE_SECONDS
from adaptnet.errors import UserError, import_extra
from adaptnet.inference.model import Model
from adaptnet.inference.output import open_output_file
from adaptnet.models.data_units import ScaledNetwork, TensorNetwork
from adaptnet.models.raw_tensors import restore_tensor
from adaptnet.models.tasks import create_task

ENCODING_FORMAT = 1
# If |center| / scale is larger, the float32 rounding error exceeds 1e-4 of the scale.
_MAX_FLOAT32_OFFSET = 2000
_FLOAT32_SCALE_RANGE = 1e-30, 1e30  # well inside the range of float32
_EXAMPLE_ROW_COUNT = 3  # The exporters treat a size of 0 or 1 as static.


def export_model(model: Model, path: Path, dtype: str | None = None) -> tuple[Path, dict[str, Any]]:
    """Write the model and its encoding. Return the encoding's path and content.

    Args:
        model: The model to export.
        path: The output file, whose suffix selects the format: `.onnx` or `.pt2`.
        dtype: That of the input and output. By default, float64 only where it is needed.
    """
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        hint = " PyTorch has replaced TorchScript (.pt) with .pt2." if suffix == ".pt" else ""
        raise UserError(f"{path.name} must end in .onnx (ONNX) or .pt2 (torch.export).{hint}")
    dtype = dtype or _select_export_dtype(model)
    network_dtype = _select_network_dtype(model, dtype, suffix)
    module = model.build_scaled_network(getattr(torch, dtype), network_dtype).requires_grad_(False)
    example = _create_example(model, module)
    encoding = _describe_encoding(model.encoder, dtype)
    if isinstance(module, TensorNetwork):
        encoding = _describe_tensors(model, module, example, encoding)
    outputs = encoding.get("outputs") or [encoding["output"]]
    if (offsets := model.create_decision_rule().offsets) is not None:
        encoding["output"]["logit_offsets"] = offsets.tolist()
    json_path = path.with_name(f"{path.name}.json")
    with open_output_file(path, model) as file, open_output_file(json_path, model) as json_file:
        file.write(_serialize_module(model, module, example, suffix, [x["name"] for x in outputs]))
        json_file.write(json.dumps(encoding, indent=1, ensure_ascii=False).encode() + b"\n")
    return json_path, encoding


def _create_example(model: Model, module: ScaledNetwork) -> Tensor:
    if row_format := model.encoder.input_format:
        rows = model.example_row.repeat(_EXAMPLE_ROW_COUNT, 1)
        return restore_tensor(rows, row_format, module.center.dtype)
    return module.center.repeat(_EXAMPLE_ROW_COUNT, 1)


def _describe_tensors(
    model: Model, module: nn.Module, example: Tensor, encoding: dict[str, Any]
) -> dict[str, Any]:
    """Return `encoding` with the format of a raw input, and of each output."""

    def describe(tensor: Tensor, has_rows: bool = True) -> dict[str, Any]:
        shape = ["rows", *tensor.shape[1:]] if has_rows else list(tensor.shape)
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}

    if model.encoder.input_format:
        encoding = encoding | {"input": {"name": "x", **describe(example)}}
    outputs = None if model.encoder.has_predictions else model.module_outputs
    try:
        with model.wrap_custom_code_errors():
            leaves = tree_leaves(module(example))
    except CustomCodeError as error:
        if not (model.encoder.input_format and model.encoder.input_format.requires_grad):
            raise
        raise UserError(
            "This model's forward needs x.requires_grad, but an exported model has no autograd. "
            "In Python, use predict or to_torch()."
        ) from error
    if outputs is None:
        return encoding | {"output": encoding["output"] | describe(leaves[0])}
    triples = zip(outputs.names, leaves, outputs.has_rows, strict=True)
    tensors = [{"name": n, **describe(x, rows)} for n, x, rows in triples if isinstance(x, Tensor)]
    return {k: v for k, v in encoding.items() if k not in ("task", "output")} | {"outputs": tensors}


def _serialize_module(
    model: Model, module: nn.Module, example: Tensor, suffix: str, output_names: list[str]
) -> bytes:
    with _suppress_exporter_warnings():
        with model.wrap_custom_code_errors():
            module(example)  # An error here is the network's, and one below is the exporter's.
        try:
            if suffix == ".onnx":
                return _serialize_onnx(module, example, output_names)
            torch.export.save(_export_program(module, example), buffer := io.BytesIO())
            return buffer.getvalue()
        except Exception as error:
            if not model.custom_code:
                raise
            cause = str(error).strip().partition("\n")[0]  # The rest is about the exporter.
            raise UserError(
                f"PyTorch cannot export this model's custom code as {suffix}. Its forward must "
                "run the same tensor operations for any rows: use torch.where for an `if` on "
                f"values, and x.shape[0] for len(x). Exporter error: {cause}"
            ) from error


def _select_network_dtype(model: Model, dtype: str, suffix: str) -> torch.dtype:
    if suffix == ".onnx" and not model.is_linear:
        return torch.float32  # ONNX Runtime has no float64 kernel for most activations.
    # Custom code may hold constants that work only in the training dtype.
    return model.dtype if model.custom_code else getattr(torch, dtype)


def _select_export_dtype(model: Model) -> str:
    encoder = model.encoder
    centers = np.abs(np.concatenate([encoder.center, encoder.target_center]))
    scales = np.concatenate([encoder.scale, encoder.target_scale])
    low, high = _FLOAT32_SCALE_RANGE
    fits = (centers <= _MAX_FLOAT32_OFFSET * scales) & (scales > low) & (scales < high)
    return model.config.precision if fits.all() else "float64"


def _describe_encoding(encoder: Encoder, dtype: str) -> dict[str, Any]:
    """Describe how to build each input column of the exported model, and its output."""
    name = "prediction" if create_task(encoder).is_regression else "probabilities"
    columns = [column for item in encoder.inputs for column in _describe_input_columns(item)]
    pairs = zip(encoder.feature_names, columns, strict=True)
    return {
        "format": ENCODING_FORMAT,
        "task": encoder.task,
        "dtype": dtype,
        "input": {"name": "x", "columns": [{"name": n, **column} for n, column in pairs]},
        "levels": {item.name: item.levels for item in encoder.inputs if item.kind == "category"},
        "output": {"name": name, "columns": list(encoder.classes or encoder.target_names)},
    }


def _describe_input_columns(input_column: Input) -> Iterator[dict[str, Any]]:
    source = {"source": input_column.name}
    if input_column.kind == "category":
        for level, fill in zip(input_column.one_hot_levels, input_column.fill, strict=False):
            unseen = 0.0 if input_column.other else fill
            yield source | {"rule": "level", "level": level, "fill": fill, "unseen": unseen}
        if input_column.other:
            yield source | {"rule": "other", "fill": input_column.fill[-1], "unseen": 1.0}
        levels = input_column.levels + input_column.pooled_levels
        for index in range(len(input_column.effect_names)):
            values = input_column.effect_table[:-1, index].tolist()
            yield source | {"rule": "effect", "levels": levels, "values": values}
    else:
        rule: dict[str, Any] = {"rule": input_column.kind, "fill": input_column.fill[0]}
        rule |= {"low": input_column.low, "high": input_column.high}
        for name in ("unit", "local_time", "marker_dates"):
            if value := getattr(input_column, name):
                rule[name] = value
        yield source | rule
        for cycle in input_column.cycles:
            for wave in ("sin", "cos"):
                yield source | {"rule": wave, "period": CYCLE_SECONDS[cycle]}
    if input_column.flagged:
        yield source | {"rule": "missing"}


def _export_program(module: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    shapes = ({0: torch.export.Dim("rows")},)
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    except Exception:  # Strict tracing is slower, but does not treat len(x) as a constant.
        program = torch.export.export(module, (example,), dynamic_shapes=shapes, strict=True)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would embed local paths in the file.
    return program


def _serialize_onnx(module: nn.Module, example: Tensor, output_names: list[str]) -> bytes:
    import_extra("onnxscript", "onnx")
    program = _export_program(module, example)
    onnx = torch.onnx.export(program, input_names=["x"], output_names=output_names, verbose=False)
    assert onnx is not None
    return onnx.model_proto.SerializeToString()


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Silence the exporters' warnings about their internals, which a user cannot act on."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
