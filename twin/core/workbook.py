"""Read the non-empty cells of an xlsx workbook, in memory that does not grow with empty cells."""

import datetime
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from twin.core.errors import InputError

MAX_TABLE_BYTES = 32 * 2**20
MAX_TABLE_CELLS = 2_000_000
_MAX_SHEET_ROWS = 2**20  # The limit of the xlsx format.

# Rows of cell text, each with its 1-based line number.
NumberedRows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows of a worksheet, or of a text file, whose `name` is None."""

    name: str | None
    rows: NumberedRows
    is_hidden: bool = False


def check_table_size(path: Path, *, byte_count: int = 0, cell_count: int = 0) -> None:
    """Raise `InputError` if a count exceeds `MAX_TABLE_BYTES` or `MAX_TABLE_CELLS`."""
    if byte_count > MAX_TABLE_BYTES or cell_count > MAX_TABLE_CELLS:
        raise InputError(
            f"{path} exceeds the limit of {MAX_TABLE_BYTES >> 20} MiB uncompressed and "
            f"{MAX_TABLE_CELLS:,} cells. Copy the table's own rows and columns to a new file."
        )


def read_workbook_sheets(path: Path) -> list[Sheet]:
    """Return every worksheet at `path`. A row ends at its last non-empty cell.

    Raises:
        InputError: If `path` is not a workbook, or exceeds the limits of `check_table_size`.
        OSError: If `path` cannot be opened.
    """
    from openpyxl.reader.excel import ExcelReader  # slow to import

    try:
        # openpyxl warns of unsupported styles.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            members = zipfile.ZipFile(file).infolist()
            check_table_size(
                path, byte_count=sum(m.file_size for m in members if "/media/" not in m.filename)
            )
            reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            reader.read()
            member_by_title = {
                sheet.name: part.target for sheet, part in reader.parser.find_sheets()
            }
            sheets, cell_count = [], 0
            for worksheet in reader.wb.worksheets:
                cells_by_line = _read_cells(worksheet)
                with reader.archive.open(member_by_title[worksheet.title]) as sheet_xml:
                    formulas, merged_ranges = _scan_sheet_xml(sheet_xml)
                for (line_number, column), formula in formulas.items():
                    cells_by_line.setdefault(line_number, {})[column] = formula
                _fill_merged_cells(cells_by_line, merged_ranges)
                cell_count += sum(map(max, cells_by_line.values()))
                check_table_size(path, cell_count=cell_count)
                rows = [
                    (line_number, [cells.get(column, "") for column in range(1, max(cells) + 1)])
                    for line_number, cells in sorted(cells_by_line.items())
                ]
                sheets.append(Sheet(worksheet.title, rows, worksheet.sheet_state != "visible"))
            return sheets
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not an xlsx workbook. Save it again, or as CSV.") from error


def _read_cells(worksheet: Any) -> dict[int, dict[int, str]]:
    """Return the text of each non-empty cell, by 1-based line number and column number."""
    worksheet.reset_dimensions()  # Otherwise, each row is padded to the declared range.
    cells_by_line = {}
    rows = worksheet.iter_rows(max_row=_MAX_SHEET_ROWS, values_only=True)
    for line_number, row in enumerate(rows, start=1):
        if row and (value_count := len(row) - row.count(None)):
            cells = (cell for cell in enumerate(row, start=1) if cell[1] is not None)
            texts = {column: _format_cell(value) for column, value in islice(cells, value_count)}
            if any(texts.values()):
                cells_by_line[line_number] = {
                    column: text for column, text in texts.items() if text
                }
    return cells_by_line


def _scan_sheet_xml(sheet_xml: IO[bytes]) -> tuple[dict[tuple[int, int], str], list[str]]:
    """Return the formulas without a saved result, by line and column, and the merged ranges.

    openpyxl's read-only mode reads the former as empty cells, and omits the latter.
    """
    from openpyxl.utils import coordinate_to_tuple

    formulas, merged_ranges = {}, []
    for _, element in iterparse(sheet_xml):
        match element.tag.rpartition("}")[2]:
            case "c" if element.get("t") != "str" and not element.findtext("{*}v"):
                if (formula := element.findtext("{*}f")) is not None:
                    formulas[coordinate_to_tuple(element.attrib["r"])] = f"={formula}"
            case "mergeCell":
                merged_ranges.append(element.attrib["ref"])
            case "row":
                element.clear()
    return formulas, merged_ranges


def _fill_merged_cells(cells_by_line: dict[int, dict[int, str]], merged_ranges: list[str]) -> None:
    """Copy each vertically merged cell, such as a patient ID, to its other non-empty rows."""
    from openpyxl.utils import range_boundaries

    line_numbers = sorted(cells_by_line)
    for column, first_line, _, last_line in map(range_boundaries, merged_ranges):
        if text := cells_by_line.get(first_line, {}).get(column):
            start = bisect_left(line_numbers, first_line)
            for line_number in line_numbers[start : bisect_right(line_numbers, last_line)]:
                cells_by_line[line_number][column] = text


def _format_cell(cell: object) -> str:
    if isinstance(cell, datetime.datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    return "" if cell is None else str(cell).strip()
