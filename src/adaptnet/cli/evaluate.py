"""`adaptnet evaluate`: scores a model on a file with known targets."""

__lazy_modules__ = [
    "adaptnet.api",
    "adaptnet.inference.evaluation",
    "adaptnet.inference.input_reader",
    "adaptnet.inference.prediction",
]

import json

from adaptnet.api import load
from adaptnet.cli.arguments import (
    create_inference_parser,
    print_sweep_warning,
    print_warnings,
    use_reader_options,
)
from adaptnet.inference.evaluation import format_report
from adaptnet.inference.input_reader import InputReader
from adaptnet.inference.prediction import evaluate_file


def main(argv: list[str]) -> None:
    parser = create_inference_parser("evaluate", "Score a model on rows whose targets are known.")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    arguments = parser.parse_args(argv)

    model = load(arguments.directory, trust=arguments.trust)
    print_sweep_warning(model)
    rule = model.create_decision_rule(arguments.positive_class, arguments.threshold)
    with use_reader_options(arguments) as config:
        reader = InputReader(
            arguments.file, model.encoder, config, with_targets=True, use_test_arrays=arguments.test
        )
        report = evaluate_file(model, reader, rule)
    print(json.dumps(report, indent=1) if arguments.json else format_report(report))
    print_warnings(report["notes"])
