"""`UserError`, and helpers that format its messages."""

import difflib
import importlib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the key, column or line, and the fix."""


def format_error(error: BaseException) -> str:
    """Format `error` for the user, without a traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Suggest the `candidates` closest to a misspelled `name`, or else list the first 20."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=3, cutoff=0.6)
    if matches:
        return f"Did you mean {' or '.join(repr(by_casefold[match]) for match in matches)}?"
    names = list(by_casefold.values())
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` items, with an ellipsis if there are more."""
    text = ", ".join(map(str, items[:max_count]))
    return f"{text}, ..." if len(items) > max_count else text


def format_override(key: str, *values: str) -> str:
    """Format `key=value` or `key=[values]`, quoted for Hydra and for a POSIX shell."""
    literals = [_format_hydra_literal(value) for value in dict.fromkeys(values)]
    override = f"{key}={literals[0]}" if len(literals) == 1 else f"{key}=[{','.join(literals)}]"
    if "'" in override and not re.search(r'["$`!\\]', override):
        return f'"{override}"'
    return shlex.quote(override)


def _format_hydra_literal(text: str) -> str:
    """Quote `text` if Hydra's override grammar requires it."""
    if re.fullmatch(r"(?ai)(?!(true|false|null|nan|inf)$)[a-z]\w*|-?[1-9]\d*", text):
        return text
    # Backslashes are escapes only before an interpolation or a quote.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\+)('|$)", r"\1\1\2", text)
    return "'" + text.replace("'", "\\'") + "'"


def get_choice[Choice](choices: Mapping[str, Choice], name: str, key: str) -> Choice:
    """Return `choices[name]`, or raise with a suggestion for the config `key`."""
    if name not in choices:
        raise UserError(f"{key} cannot be {name!r}. {format_suggestion(name, choices)}")
    return choices[name]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package {error.name}. In adaptnet's source directory, run: "
            f"pip install '.[{extra}]'"
        ) from None
