"""`adaptnet export`: writes a model that runs without adaptnet."""

__lazy_modules__ = ["adaptnet.api", "adaptnet.inference.export"]

import argparse
from pathlib import Path

from adaptnet.api import load
from adaptnet.cli.arguments import add_model_arguments, print_sweep_warning
from adaptnet.inference.export import export_model


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="adaptnet export",
        description="Write a model, scaling included, that runs without adaptnet. FILE.json "
        "describes how to build its input columns.",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="ends in .onnx or .pt2 (torch.export); default: DIR/model.onnx",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "float64"],
        help="of the input and output; default: float32, unless that would lose precision",
    )
    arguments = parser.parse_args(argv)

    path = arguments.output or arguments.directory / "model.onnx"
    model = load(arguments.directory, trust=arguments.trust)
    print_sweep_warning(model)
    encoding_path, encoding = export_model(model, path, arguments.dtype)
    print(f"Model: {path}")
    outputs = encoding.get("outputs") or [encoding["output"]]
    for side, tensor in [("input", encoding["input"]), *(("output", x) for x in outputs)]:
        shape = tensor["shape"] if "shape" in tensor else ("rows", len(tensor["columns"]))
        dtype = tensor.get("dtype", encoding["dtype"])
        print(f"  {side} {tensor['name']}: {dtype}, shape ({', '.join(map(str, shape))})")
    print(f"Column encoding: {encoding_path}")
