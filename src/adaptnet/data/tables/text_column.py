"""A dictionary-encoded column that reports errors and warnings at its location in a table."""

import numpy as np
import pyarrow as pa

from adaptnet.data.parsing.strings import DictionaryEncodedColumn
from adaptnet.data.readers.table import Table

AMBIGUOUS_NUMBER_MESSAGE = (
    "may have a decimal mark or a thousands separator. Add data.decimal=point or "
    "data.decimal=comma to specify the file's decimal mark."
)
AMBIGUOUS_DATE_MESSAGE = (
    "may start with the day or the month. Add data.date_format=day_first or "
    "data.date_format=month_first to specify the order."
)


class TextColumn(DictionaryEncodedColumn):
    def __init__(self, cells: pa.Array, name: str, table: Table, line_numbers: np.ndarray) -> None:
        super().__init__(cells)
        self.name, self.table, self.line_numbers = name, table, line_numbers

    def find_example(self, mask: np.ndarray) -> tuple[str, str]:
        """Return the text and the formatted location of the first cell whose value is in `mask`."""
        row, text = self.find_first_occurrence(mask)
        return text, self.table.format_location(self.line_numbers[row])

    def record_errors(self, mask: np.ndarray, reason: str) -> None:
        """Record a parse error for the values in `mask`, if there are any."""
        if mask.any():
            text, location = self.find_example(mask)
            message = f"{location}: {text[:60]!r} in the column {self.name!r} {reason}"
            line_numbers = self.line_numbers[mask[self.codes]].tolist()
            self.table.parse_errors.add_error((self.name, reason), message, line_numbers)
