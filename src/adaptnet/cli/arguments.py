"""Arguments that commands share: a model's directory, an input file, and its reader options."""

__lazy_modules__ = ["adaptnet.hydra_app.overrides", "adaptnet.inference.model"]

import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptnet.config import DataConfig, parse_section
from adaptnet.errors import UserError
from adaptnet.hydra_app.overrides import parse_key_value
from adaptnet.inference.model import Model

_READER_OPTIONS = {
    "separator": {"help": "comma, semicolon, tab, pipe, space or any one character"},
    "decimal": {"choices": ["point", "comma"], "help": "the decimal mark"},
    "encoding": {"help": "such as utf-8 or cp1252"},
    "header_line": {"type": int, "metavar": "N", "help": "the line of column names; 0 for none"},
    "pad_rows": {"action": "store_true", "help": "treat a short row's last cells as missing"},
    "sheet": {"metavar": "NAME", "help": "the sheet of a workbook"},
    "date_format": {"metavar": "FORMAT", "help": "day_first, month_first, or such as %%d.%%m.%%Y"},
    "missing": {"action": "append", "metavar": "MARK", "help": "a missing-value marker"},
}


def add_model_arguments(parser: ArgumentParser, code_types: str = "module or activation") -> None:
    """Add DIR, and --trust for the `code_types` that the command may need to run."""
    parser.add_argument("directory", type=Path, metavar="DIR", help="a run, a sweep or a tune")
    parser.add_argument(
        "--trust",
        action="store_true",
        help=f"import and run any {code_types} that DIR names; only for runs that you trust",
    )


def create_inference_parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"adaptnet {command}", description=description)
    add_model_arguments(parser, "module, activation or objective")
    parser.add_argument("file", metavar="FILE", help="CSV, TSV, xlsx, Parquet, npz or IDX data")
    group = parser.add_argument_group("classification")
    group.add_argument(
        "--positive-class",
        metavar="LABEL",
        help="the class of interest; default: of two classes, a rare one, or else the second",
    )
    group.add_argument(
        "--threshold",
        type=_parse_threshold,
        metavar="P",
        help="predict the positive class from this probability on; f1 takes the one with the best "
        "F1 on the validation rows",
    )
    group = parser.add_argument_group("reading FILE (default: inferred from FILE and the model)")
    for name, options in _READER_OPTIONS.items():
        group.add_argument(_to_option_flag(name), **options)  # type: ignore[arg-type]
    group.add_argument("--test", action="store_true", help="read x_test and y_test as x and y")
    return parser


def _parse_threshold(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:  # The model rejects anything but f1.
        return text.lower()


def _to_option_flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


@contextmanager
def use_reader_options(arguments: Namespace) -> Iterator[DataConfig]:
    """Yield the reader's config, and rewrite the body's errors to name flags instead of keys."""
    values = {name: getattr(arguments, name) for name in _READER_OPTIONS}
    try:
        yield parse_section(DataConfig, {k: v for k, v in values.items() if v is not None}, "data.")
    except UserError as error:
        raise UserError(_replace_overrides_with_flags(str(error))) from None


def _replace_overrides_with_flags(message: str) -> str:
    """Replace each quoted or bare override of a reader key in `message` with its flags."""
    key = rf"data\.(?:{'|'.join(_READER_OPTIONS)})\b"
    pattern = rf""""{key}=[^"]*"|'{key}=(?:'"'"'|[^'])*'|\b{key}(?:=[\w-]+)?"""
    return re.sub(pattern, lambda match: _format_as_flags(shlex.split(match[0])[0]), message)


def _format_as_flags(override: str) -> str:
    key, _, text = override.partition("=")
    flag = _to_option_flag(key.removeprefix("data."))
    if not text or key == "data.pad_rows":
        return flag
    value = parse_key_value(override)[1]
    values = value if isinstance(value, list) else [value]
    # Flags are never interpolated, so `${` needs no escaping.
    texts = [str(item).replace("\\${", "${") for item in values]
    return " ".join(f"{flag}={shlex.quote(text)}" for text in texts)


def print_sweep_warning(model: Model) -> None:
    """For a sweep that has no best job, print which one is used."""
    if model.sweep and model.sweep.incomparable_keys:
        print_warnings([f"Using the job {model.folder}. {model.sweep.format_incomparability()}"])


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"Note: {_replace_overrides_with_flags(message)}", file=sys.stderr)
