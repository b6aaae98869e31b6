"""Detection of a delimited text file's encoding, separator and header line."""

import codecs
import contextlib
import csv
import gzip
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import chardet

from adaptnet.config import DataConfig
from adaptnet.data.readers.layout_detection import (
    count_matching_names,
    find_header_index,
    is_number,
)
from adaptnet.errors import UserError

_SEPARATORS = {"tab": "\t", "\\t": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
# Unicode and the common Windows code pages. Other candidates only cause misdetections.
_CANDIDATE_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp932", "gb18030", "cp949"),
]
_MAX_NULL_BYTE_FRACTION = 1 / 8  # More indicates UTF-16 or UTF-32.
_SAMPLE_CHARACTER_COUNT, _MIN_SAMPLE_LINE_COUNT = 2**18, 20  # for separator detection
_MIN_CONSISTENT_ROW_FRACTION = 0.9  # of rows as long as the header, to accept a space separator


def open_binary_file(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def detect_encoding(path: Path, config: DataConfig) -> str:
    name = config.encoding
    if name is None:
        sample = _read_encoding_sample(path)
        result = chardet.detect(sample, include_encodings=_CANDIDATE_ENCODINGS, compat_names=False)
        name = result["encoding"] or "utf-8"
    try:
        "".encode(name)  # Rejects codecs that are not text encodings.
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UserError(f"data.encoding={name} is unknown. Try utf-8 or cp1252.") from None


def _read_encoding_sample(path: Path) -> bytes:
    """Return the words of the first non-ASCII block. Digits would dominate the statistics."""
    with open_binary_file(path) as file:
        block = file.read(2**16)
        if block.count(0) > _MAX_NULL_BYTE_FRACTION * len(block):
            return block
        while block and block.isascii():
            block = file.read(2**16)
        block += file.readline(2**20)
    return b" ".join(dict.fromkeys(re.findall(rb"[A-Za-z\x80-\xff][@-\xff]*", block)))


def create_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def split_header_and_body(
    lines: list[str], separator: str, config: DataConfig, expected_names: Sequence[str]
) -> tuple[list[str], int, list[list[str]]]:
    """Return the header, the number of its last line, and the rows after it."""
    offset = max(0, (config.header_line or 0) - 1)
    reader = create_csv_reader(lines[offset:], separator)
    rows, end_lines = [], []
    with contextlib.suppress(csv.Error):  # `CsvReader` reports it with its line number.
        for row in reader:
            rows.append(row)
            end_lines.append(offset + reader.line_num)
    if not rows:
        raise UserError(f"There is no header on line {offset + 1}. Check data.header_line.")
    if config.header_line == 0:
        return [""] * max(map(len, rows)), 0, rows
    index = 0 if config.header_line else find_header_index(rows, expected_names)
    return rows[index] or [""], end_lines[index], [row for row in rows[index + 1 :] if row]


def detect_separator(lines: list[str], config: DataConfig, expected_names: Sequence[str]) -> str:
    if config.separator is not None:
        separator = _SEPARATORS.get(config.separator, config.separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            raise UserError(
                "data.separator must be comma, semicolon, tab, pipe, space or one ASCII "
                f"character, got {config.separator!r}."
            )
        return separator

    def score_separator(separator: str) -> tuple[int, bool, float]:
        header, _, body = split_header_and_body(lines, separator, config, expected_names)
        consistent_fraction = sum(len(row) == len(header) for row in body) / max(1, len(body))
        return count_matching_names(header, expected_names), len(header) > 1, consistent_fraction

    line_count = _SAMPLE_CHARACTER_COUNT * len(lines) // sum(map(len, lines))
    lines = lines[: (config.header_line or 0) + max(_MIN_SAMPLE_LINE_COUNT, line_count)]
    text = "".join(lines)
    # One separator that does not occur represents a single-column file.
    candidates = [s for s in "\t;|," if s in text] + [s for s in ",;\t" if s not in text][:1]
    scores = {separator: score_separator(separator) for separator in candidates}
    best = max(scores, key=scores.__getitem__)
    match_count, has_several_columns, _ = scores[best]
    if match_count or has_several_columns or " " not in text:
        return best
    return " " if score_separator(" ")[-1] > _MIN_CONSISTENT_ROW_FRACTION else best


def has_unnamed_index_column(header: list[str], body: list[list[str]]) -> bool:
    """Check for row names that have no header cell, as R's write.table writes them."""
    if len(body) < 2 or any(len(row) != len(header) + 1 for row in body):
        return False
    index = [row[0] for row in body]
    is_sequence = index == [str(number + 1) for number in range(len(body))]
    has_unique_names = len(set(index)) == len(index) and not any(map(is_number, index))
    return any(row[-1].strip() for row in body) and (is_sequence or has_unique_names)
