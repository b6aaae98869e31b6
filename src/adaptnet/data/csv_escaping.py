"""Prevents formula injection in the CSV files that adaptnet writes."""

import re

# A number, with either decimal mark and any thousands separators, or a lone sign.
_SAFE_NUMBER_PATTERN = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+|%)?|[+-]")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it. Numbers are kept."""
    is_formula = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(tuple("=+-@"))
    return f"'{cell}" if is_formula and not _SAFE_NUMBER_PATTERN.fullmatch(cell) else cell
