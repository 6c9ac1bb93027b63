"""Read and write user-facing tables in CSV, TSV and xlsx. Written text round-trips."""

import csv
import datetime
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twin.core.cell_escaping import escape_cell, unescape_cell
from twin.core.errors import InputError
from twin.core.workbook import NumberedRows, Sheet, check_table_size, read_workbook_sheets

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)

# Maps each canonical column name to its alternative headers.
ColumnAliases = Mapping[str, Sequence[str]]
Cell = str | float | datetime.date | None

_MAX_HEADER_SEARCH_LINES = 30


class TableRow(dict[str, str]):
    """Cell text by column name.

    Attributes:
        location: The file, sheet and line, for error messages.
        sheet: The name of the worksheet. None in a text file.
    """

    def __init__(self, cells: Mapping[str, str], location: str, sheet: str | None = None) -> None:
        super().__init__(cells)
        self.location = location
        self.sheet = sheet


class Table(list[TableRow]):
    """The rows of the table at `path`.

    Attributes:
        unknown_columns: The headers, as written, that match no expected column.
        unread_sheets: The non-empty sheets that are hidden or have other columns.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.unknown_columns: list[str] = []
        self.unread_sheets: list[Sheet] = []


@dataclass(frozen=True)
class _Header:
    """A header row: its index in `Sheet.rows`, its column names, and the expected ones."""

    row_index: int
    names: list[str]
    expected_names: frozenset[str]

    @property
    def score(self) -> tuple[int, int]:
        return len(self.expected_names), sum(map(bool, self.names))

    @property
    def signature(self) -> frozenset[str]:
        """Equal for sheets of one table. An ID column alone does not identify a table."""
        return self.expected_names if len(self.expected_names) > 1 else frozenset(self.names) - {""}


def normalize_column_name(header: str) -> str:
    """Return `header` in snake case: ' End day ' becomes 'end_day'."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", header).casefold()))


def read_table(path: Path, columns: ColumnAliases | None = None) -> Table:
    """Read the rows below a table's header, skipping title lines and empty rows.

    Args:
        path: A workbook, or a UTF-8 text file with delimited cells.
        columns: The expected columns and their aliases. The first is required; any other that is
            absent reads as "" in every row. The visible sheet with most of them is read, and so is
            every visible sheet with the same ones.

    Returns:
        The rows as stripped text, keyed by `normalize_column_name` of each header.

    Raises:
        InputError: If the file is unreadable, empty, malformed or too large, lacks the required
            column, or has a duplicate column.
    """
    columns = columns or {}
    sheets = [sheet for sheet in _read_sheets(path) if sheet.rows]
    headers = [None if sheet.is_hidden else _find_header(sheet, columns) for sheet in sheets]
    best_header = max(filter(None, headers), key=lambda header: header.score, default=None)
    if best_header is None:
        raise InputError(
            f"{path} has no {next(iter(columns))!r} column. "
            f"Add a header row from: {', '.join(columns)}."
            if columns
            else f"{path} is empty. Add a header row and the data rows."
        )
    table = Table(path)
    for sheet, header in zip(sheets, headers, strict=True):
        if header and header.signature == best_header.signature:
            source = f"{path}, sheet {sheet.name!r}" if len(sheets) > 1 else str(path)
            _append_rows(table, sheet, header, columns, source)
        else:
            table.unread_sheets.append(sheet)
    return table


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write a new table in the format of the suffix of `path`, with strings preserved as text.

    Raises:
        InputError: If the suffix is not .csv, .tsv or .xlsx, or `path` exists or is not writable.
    """
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".xlsx"):
        raise InputError(
            f"{path} has the unsupported table suffix {suffix!r}. Use .csv, .tsv or .xlsx."
        )
    lines = [header, *rows]
    content = (
        _serialize_workbook(lines) if suffix == ".xlsx" else _serialize_text_table(lines, suffix)
    )
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError as error:
        raise InputError(f"{path} already exists. Remove it, or choose another name.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Check the path.") from error


def _find_header(sheet: Sheet, columns: ColumnAliases) -> _Header | None:
    """Return the best-matching header row of `sheet`. None if none has the required column."""
    name_by_alias = {
        header: name for name, aliases in columns.items() for header in (name, *aliases)
    }
    required_column = next(iter(columns), None)
    candidates = []
    for row_index, (_, cells) in enumerate(sheet.rows[:_MAX_HEADER_SEARCH_LINES]):
        names = [normalize_column_name(cell) for cell in cells]
        # A canonical column name takes precedence over its aliases.
        canonical_names = columns.keys() & names
        names = [
            name if name_by_alias.get(name) in canonical_names else name_by_alias.get(name, name)
            for name in names
        ]
        if required_column is None or required_column in names:
            candidates.append(_Header(row_index, names, frozenset(columns.keys() & names)))
            if required_column is None and sum(map(bool, names)) > 1:
                break
    return max(candidates, key=lambda header: header.score, default=None)


def _append_rows(
    table: Table, sheet: Sheet, header: _Header, columns: ColumnAliases, source: str
) -> None:
    """Append the rows below `header` to `table`. `source` names the sheet in messages."""
    names, header_cells = header.names, sheet.rows[header.row_index][1]
    body = sheet.rows[header.row_index + 1 :]
    check_table_size(table.path, cell_count=(len(table) + len(body)) * len(names))
    for name, count in Counter(filter(None, names)).items():
        if count > 1 and (name in columns or not columns):
            raise InputError(f"{source} has two columns named {name!r}. Rename or remove one.")
    unknown_columns = (
        cell for name, cell in zip(names, header_cells, strict=True) if name and name not in columns
    )
    table.unknown_columns = list(dict.fromkeys([*table.unknown_columns, *unknown_columns]))
    empty_row = dict.fromkeys([*filter(None, names), *columns], "")
    for line_number, cells in body:
        location = f"{source}, line {line_number}"
        if sheet.name is None and any(cells[len(names) :]):
            raise InputError(
                f"{location} has more cells ({len(cells)}) than the header ({len(names)}). "
                "Quote any cell that contains the delimiter."
            )
        cells_by_column = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if any(cells_by_column.values()) and cells != header_cells:
            table.append(TableRow(empty_row | cells_by_column, location, sheet.name))


def _read_sheets(path: Path) -> list[Sheet]:
    """Return the sheets of the table at `path`. A text file counts as one sheet."""
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return read_workbook_sheets(path)
        check_table_size(path, byte_count=path.stat().st_size)
        return [Sheet(None, [row for row in _read_text_rows(path) if any(row[1])])]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def _read_text_rows(path: Path) -> NumberedRows:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # The appended empty line parses as an empty row unless a quote is unterminated.
        reader = csv.reader(
            io.StringIO(f"{text}\n\n"), delimiter=_detect_delimiter(text), skipinitialspace=True
        )
        rows, line_number, cell_count = [], 1, 0
        for cells in reader:
            cell_count += len(cells) or 1
            check_table_size(path, cell_count=cell_count)
            rows.append((line_number, [*map(unescape_cell, cells)]))
            line_number = reader.line_num + 1
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{path} is not a table of UTF-8 text ({error}). Save it as CSV UTF-8 or as xlsx."
        ) from error
    if rows[-1][1]:
        raise InputError(
            f"{path}, line {rows[-1][0]} has an unterminated quote. Add the closing quote."
        )
    return rows


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that occurs on most lines, which excludes decimal commas and notes.

    Those are absent from the header line, whereas the delimiter is present.
    """
    lines = text.split("\n", _MAX_HEADER_SEARCH_LINES)[:_MAX_HEADER_SEARCH_LINES]
    return max(
        ",;\t|",
        key=lambda delimiter: (sum(delimiter in line for line in lines), text.count(delimiter)),
    )


def _serialize_text_table(lines: Iterable[Sequence[Cell]], suffix: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
    writer.writerows(
        [escape_cell(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    return text.getvalue().encode()


def _serialize_workbook(lines: Iterable[Sequence[Cell]]) -> bytes:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    workbook = openpyxl.Workbook()
    for line_number, line in enumerate(lines, start=1):
        for column, value in enumerate(line, start=1):
            cell = workbook.active.cell(line_number, column)
            cell.value = ILLEGAL_CHARACTERS_RE.sub(" ", value) if isinstance(value, str) else value
            if isinstance(value, str):
                cell.data_type, cell.number_format = "s", "@"
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()
