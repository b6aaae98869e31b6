"""Reads what calamine omits from an xlsx sheet: hidden rows and columns, and uncached formulas."""

import posixpath
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

_WORKBOOK_PART = "xl/workbook.xml"
_HIDDEN_ATTRIBUTE = rb'(?=[^>]* hidden="(?:1|true)")'
_HIDDEN_ROW_PATTERN = re.compile(rb"<row" + _HIDDEN_ATTRIBUTE + rb'[^>]* r="(\d+)"')
_HIDDEN_COLUMN_PATTERN = re.compile(
    rb"<col" + _HIDDEN_ATTRIBUTE + rb'(?=[^>]* min="(\d+)")[^>]* max="(\d+)"'
)
_FORMULA_PATTERN = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f\b[^>]*(?:/>|>[^<]*</f>)\s*(?:<v(?: [^>]*)?>([^<]*))?'
)


@dataclass(frozen=True)
class SheetMarkup:
    """Rows are 1-based, as in messages, and columns are 0-based."""

    may_have_merged_cells: bool = True
    hidden_rows: list[int] = field(default_factory=list)
    hidden_column_ranges: list[slice] = field(default_factory=list)
    uncached_rows_by_column: dict[int, list[int]] = field(default_factory=dict)


def read_sheet_markup(path: Path, sheet_name: str) -> SheetMarkup:
    """Scan the sheet's XML. For a format other than xlsx, report nothing."""
    if not zipfile.is_zipfile(path):
        return SheetMarkup()
    with zipfile.ZipFile(path) as archive:
        if _WORKBOOK_PART not in archive.namelist():
            # calamine has no merged cells for OpenDocument.
            return SheetMarkup(may_have_merged_cells="content.xml" not in archive.namelist())
        workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PART))
        xml = archive.read(_find_sheet_part(archive, workbook, sheet_name))
    has_hidden = b" hidden=" in xml
    rows = _HIDDEN_ROW_PATTERN.findall(xml) if has_hidden else []
    columns = _HIDDEN_COLUMN_PATTERN.findall(xml) if has_hidden else []
    return SheetMarkup(
        b"mergeCell" in xml,
        list(map(int, rows)),
        [slice(int(first) - 1, int(last)) for first, last in columns],
        _find_uncached_formulas(xml, workbook) if b"</f>" in xml else {},
    )


def _find_sheet_part(archive: zipfile.ZipFile, workbook: ElementTree.Element, name: str) -> str:
    sheet = next(item for item in workbook.iterfind(".//{*}sheet") if item.get("name") == name)
    identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == identifier)
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _find_uncached_formulas(xml: bytes, workbook: ElementTree.Element) -> dict[int, list[int]]:
    formulas = _FORMULA_PATTERN.findall(xml)
    # XlsxWriter stores 0 for every formula, and requests a recalculation.
    is_stale = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    is_stale = is_stale and all(value == b"0" for *_, value in formulas)
    rows_by_column: dict[int, list[int]] = {}
    for letters, row, attributes, value in formulas:
        if is_stale or not (value or b't="str"' in attributes):  # A text result may be empty.
            number = sum((code - ord("@")) * 26**i for i, code in enumerate(reversed(letters)))
            rows_by_column.setdefault(number - 1, []).append(int(row))
    return rows_by_column
