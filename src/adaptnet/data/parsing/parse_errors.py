"""Collects a table's parse errors, to report all of them in one exception."""

from collections import defaultdict
from collections.abc import Hashable

from adaptnet.config import DataConfig
from adaptnet.errors import UserError, format_list

_MAX_REPORTED_COUNT = 12  # of errors, and of line numbers per error


class ParseErrorCollector:
    def __init__(self) -> None:
        self._errors: dict[Hashable, tuple[str, set[int]]] = {}  # key -> (message, line numbers)
        # Values for data.numbers, data.dates or data.missing that make the invalid cells missing.
        self.suggested_values: dict[str, list[str]] = defaultdict(list)
        self.can_suggest_overrides = True  # False in `Model.predict`, which takes no overrides

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add_error(self, key: Hashable, message: str, line_numbers: list[int]) -> None:
        """Record an error. Later calls with the same `key` only add line numbers."""
        _, recorded_lines = self._errors.setdefault(key, (message, set()))
        if len(recorded_lines) < _MAX_REPORTED_COUNT:
            recorded_lines.update(line_numbers[:_MAX_REPORTED_COUNT])

    def raise_if_errors(self, config: DataConfig) -> None:
        if not self._errors:
            return
        messages = []
        for message, line_numbers in list(self._errors.values())[:_MAX_REPORTED_COUNT]:
            others = sorted(line_numbers)[1:]
            messages.append(f"{message} (Also at {format_list(others)})" if others else message)
        if len(self._errors) > _MAX_REPORTED_COUNT:
            messages.append(f"There are {len(self._errors) - _MAX_REPORTED_COUNT:,} more errors.")
        if self.suggested_values and self.can_suggest_overrides:
            messages.append(self._format_suggestion(config))
        raise UserError(("\n  " if len(self._errors) > 1 else " ").join(messages))

    def _format_suggestion(self, config: DataConfig) -> str:
        overrides = " ".join(
            config.format_append_override(key, *values)
            for key, values in self.suggested_values.items()
        )
        suggestion = f"Correct such cells, or add {overrides} to count them as missing"
        names = [*self.suggested_values["numbers"], *self.suggested_values["dates"]]
        if names and not set(names) & set(config.target or ()):
            override = config.format_append_override("categories", *names)
            suggestion += f", or {override} to read labels"
        return f"{suggestion}."
