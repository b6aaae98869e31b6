"""`adaptnet predict`: writes a prediction for each row of a file."""

__lazy_modules__ = [
    "adaptnet.api",
    "adaptnet.inference.input_reader",
    "adaptnet.inference.output",
    "adaptnet.inference.prediction",
]

import sys
from pathlib import Path

from adaptnet.api import load
from adaptnet.cli.arguments import (
    create_inference_parser,
    print_sweep_warning,
    print_warnings,
    use_reader_options,
)
from adaptnet.errors import UserError
from adaptnet.inference.input_reader import InputReader
from adaptnet.inference.output import open_output_file
from adaptnet.inference.prediction import write_predictions


def main(argv: list[str]) -> None:
    parser = create_inference_parser("predict", "Predict a file's rows, matching columns by name.")
    parser.add_argument(
        "-o", "--output", type=Path, help="a .csv, .tsv or .parquet file (default: standard output)"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column of FILE, such as an id, verbatim; may be repeated",
    )
    parser.add_argument(
        "--interval",
        type=float,
        metavar="LEVEL",
        help="add TARGET_low and TARGET_high, an interval with this coverage, such as 0.9",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add a baseline and each input column's contribution, which sum to the prediction",
    )
    parser.add_argument(
        "--notes",
        action="store_true",
        help="add a column that names each row's far, unseen or unexpectedly missing values",
    )
    arguments = parser.parse_args(argv)
    output = arguments.output
    suffix = output.suffix.lower() if output else ".csv"
    if suffix in (".xlsx", ".xls", ".ods", ".npz", ".npy", ".json", ".gz", ".zip"):
        raise UserError(f"Cannot write {suffix} files. Give -o a .csv, .tsv or .parquet name.")

    model = load(arguments.directory, trust=arguments.trust)
    print_sweep_warning(model)
    rule = model.create_decision_rule(arguments.positive_class, arguments.threshold)
    columns = model.create_prediction_columns(
        rule, arguments.interval, arguments.explain, arguments.notes
    )
    with use_reader_options(arguments) as config:
        reader = InputReader(
            arguments.file,
            model.encoder,
            config,
            use_test_arrays=arguments.test,
            keep=arguments.keep,
        )
        if output is None:
            novelty = write_predictions(model, reader, sys.stdout.buffer, suffix, columns)
            sys.stdout.buffer.flush()
        else:
            with open_output_file(output, model, [reader.path]) as file:
                novelty = write_predictions(model, reader, file, suffix, columns)
            print(f"Wrote predictions for {novelty.row_count:,} rows to {output}", file=sys.stderr)
    if rule.thresholds is not None:
        print(f"Predicted {rule.describe_thresholds()}.", file=sys.stderr)
    if arguments.explain:
        print(columns.describe_explanation(), file=sys.stderr)
    warnings = [*reader.warnings.values(), *novelty.format_warnings()]
    if arguments.positive_class is not None and rule.thresholds is None and not arguments.explain:
        warnings.append("--positive-class changes no prediction without --threshold")
    print_warnings([*warnings, *model.collect_output_warnings()])
