"""Parses and formats overrides in Hydra's grammar."""

import copy
import functools
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, Transformer
from hydra.errors import HydraException
from omegaconf import OmegaConf

from adaptnet.config import Config, to_primitives
from adaptnet.errors import UserError

_INTEGER_OVERRIDE_PATTERN = re.compile(r"([\w.]+)=(0|[1-9]\d*)", re.ASCII)
_LIST_ITEM_PATTERN = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+?))\s*(?:,|$)""")


@functools.lru_cache(maxsize=4096)
def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise UserError(_format_parse_error(text, str(error))) from None


def get_task_overrides(hydra: Any) -> list[str]:
    """Return the overrides verbatim. Indexing the list would resolve their interpolations."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def parse_key_value(text: str) -> tuple[str, Any]:
    """Return an override's key, including any +, ~ or @, and its value."""
    key, value = pair = _parse_key_value_cached(text)
    return (key, copy.deepcopy(value)) if isinstance(value, list | dict) else pair


@functools.lru_cache(maxsize=1024)
def _parse_key_value_cached(text: str) -> tuple[str, Any]:
    if match := _INTEGER_OVERRIDE_PATTERN.fullmatch(text):  # fast path for a range of seeds
        return match[1], int(match[2])
    override = parse_override(text)
    return override.get_key_element(), override.value()


def format_sweep_values(override: Override) -> Iterator[str]:
    """Yield each swept value as text, restoring the quotes that Hydra's choice() drops."""

    def format_value(value: Any) -> str:
        if isinstance(value, str) and not re.fullmatch(r"[\w./@:${}+-]+", value, re.ASCII):
            return _quote_string(value)
        return str(Transformer.encode(value))

    return cast(Iterator[str], override.sweep_iterator(transformer=format_value))


def to_override(key: str, value: Any) -> str:
    return f"{key}={_format_literal(value)}"


def to_sweep_override(key: str, values: Iterable[Any]) -> str:
    values = list(values)
    listing = ",".join(map(_format_literal, values))
    has_null = any(value is None for value in values)  # Hydra's choice() rejects null.
    return f"{key}={listing}" if has_null else f"{key}=choice({listing})"


def expand_globs(arguments: Iterable[str], loader: ConfigLoader) -> list[str]:
    """Replace each `group=glob(...)` with a choice among the group's matching configs."""
    expanded = []
    for text in arguments:
        override = parse_override(text)
        if isinstance(pattern := override.value(), Glob):
            names = pattern.filter(loader.get_group_options(override.key_or_group))
            if not names:
                raise UserError(f"{text} matches no config. adaptnet train --help lists them.")
            text = to_sweep_override(override.get_key_element(), names)
        expanded.append(text)
    return expanded


def _format_literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_format_literal(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value).replace("NaN", "nan").replace("Infinity", "inf")
    if hasattr(value, "tolist"):
        return _format_literal(value.tolist())
    text = str(value).replace("${", "\\${")
    is_bare = re.fullmatch(r"(?ai)(?!(true|false|null|nan|inf)$)[a-z]\w*", text)
    return text if is_bare else _quote_string(text)


def _format_parse_error(text: str, cause: str) -> str:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[+~]*[\w./@]+", key):
        return (
            f"{text!r} is not of the form key=value. If it is the rest of a value with a space in "
            "it, put quotes around the whole override."
        )
    if "while evaluating" in cause and "Unknown function" not in cause:
        return f"Cannot evaluate {text}: {cause.splitlines()[0]}"
    if _is_numeric_key(key.lstrip("+~")):
        return f"Hydra cannot parse {text}. Give a number, a list as [64,32], or a sweep as 1,2,3."
    message = f"Hydra cannot parse {text}. Quote the value, and type: "
    if value.startswith("[") and value.endswith("]"):
        return message + _quote_for_shell(f"{key}=[{_quote_list_items(value[1:-1])}]")
    message += _quote_for_shell(f"{key}={_quote_string(value)}")
    if "," in value:
        sweep_override = _quote_for_shell(f"{key}={_quote_list_items(value)}")
        message += f" (or, to sweep over it: {sweep_override})"
    return message


def _is_numeric_key(key: str) -> bool:
    section, _, name = key.partition(".")
    default = to_primitives(Config()).get(section)
    if isinstance(default, dict):
        default = default.get(name)
    return isinstance(default, int | float)


def _quote_string(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_list_items(text: str) -> str:
    return ",".join(_quote_string("".join(groups)) for groups in _LIST_ITEM_PATTERN.findall(text))


def _quote_for_shell(override: str) -> str:
    """Quote with double quotes, which are more readable, unless the shell would expand them."""
    return shlex.quote(override) if re.search(r'["$`!\\]', override) else f'"{override}"'
