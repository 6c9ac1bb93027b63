"""Parsers of days, dates, volumes and choices in table cells. Ambiguous values are rejected."""

import contextlib
import datetime
import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from twin.core.errors import InputError
from twin.core.tables import TableRow, normalize_column_name

PATIENT_HEADERS = (
    "patient_id",
    "patientid",
    "case",
    "case_id",
    "subject",
    "subject_id",
    "participant_id",
)

_MISSING_VALUES = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"})
_INTEGER_PATTERN = re.compile(
    r"([+-]?)(\d+|[1-9]\d{0,2}(?:[ '\u2019,.]\d{3})+)(?:[.,]0*)?(?: ?d(?:ays?)?)?"
)
_AMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Spreadsheets round this notation to three digits, so 1.23E+03 is inexact and is rejected.
_SCIENTIFIC_PATTERN = re.compile(r"[+-]?\d((\.\d+)?e\+?0?[012]|\.\d{3,}e\+?0?3)")
_MAX_ABSOLUTE_DAYS = 36_525  # More than a century is a date serial number or a typo.
_VOLUME_PATTERN = re.compile(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?) ?(?:ml|cc|cm3)?")
_MAX_VOLUME_ML = 2000  # This exceeds the intracranial volume.
_TIME_OF_DAY_PATTERN = re.compile(r"[T ]\s*\d{1,2}:\d\d.*")
_SPREADSHEET_EPOCH = datetime.date(1899, 12, 30)
_UNAMBIGUOUS_DATE_FORMATS = (
    "%Y %m %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
    "%Y%m%d",
)
_MONTH_COUNT = 12
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")


class CellError(InputError):
    """One cell is invalid, and the rest of its table is usable. `reason` is the problem's slug."""

    def __init__(
        self, row: TableRow, column: str, detail: str, *, reason: str | None = None
    ) -> None:
        super().__init__(f"{row.location}: {column} {row[column]!r} {detail}")
        self.reason = reason or f"bad-{column.replace('_', '-')}"


def is_missing_value(text: str) -> bool:
    """Return whether `text` is empty or a missing-value marker such as NA."""
    return text.casefold() in _MISSING_VALUES


def normalize_identifier(text: str) -> str:
    """Return `text` in NFC form, with whitespace collapsed and unprintable characters removed."""
    normalized_text = " ".join(unicodedata.normalize("NFC", text).split())
    return "".join(filter(str.isprintable, normalized_text)).strip()


def parse_day_cell(row: TableRow, column: str) -> int | None:
    """Return the cell as a whole number of days, or None if it is missing.

    Raises:
        CellError: If the value is ambiguous, is not an integer, or exceeds a century.
    """
    text = unicodedata.normalize("NFKC", row[column]).replace("\u2212", "-").casefold()
    if is_missing_value(text):
        return None
    if _AMBIGUOUS_SEPARATOR_PATTERN.fullmatch(text):
        without_separator = re.sub("[.,]", "", text)
        raise CellError(
            row,
            column,
            f"is ambiguous: thousands or decimals? Write a whole number, as {without_separator}.",
        )
    if _SCIENTIFIC_PATTERN.fullmatch(text):
        text = f"{float(text):f}"
    if match := _INTEGER_PATTERN.fullmatch(text):
        day_count = float(match[1] + re.sub(r"\D", "", match[2]))  # int() limits the digit count
        if abs(day_count) <= _MAX_ABSOLUTE_DAYS:
            return int(day_count)
    raise CellError(row, column, "is not a whole number of days. Write it as 90 or -14.")


def parse_volume_cell(row: TableRow, column: str) -> float | None:
    """Return the cell as a volume in mL, or None if it is missing.

    No tumour reaches a litre, so the comma in 1,234 is a decimal separator.

    Raises:
        CellError: If the value is not a non-negative number.
        InputError: If it exceeds 2000 mL, which suggests that the whole table is in mm3.
    """
    text = unicodedata.normalize("NFKC", row[column]).casefold()
    if is_missing_value(text):
        return None
    if not (match := _VOLUME_PATTERN.fullmatch(text)):
        raise CellError(row, column, "is not a volume. Write it in mL, as 12.5 or 0.")
    volume_ml = float(match[1].replace(",", "."))
    if volume_ml > _MAX_VOLUME_ML:  # Reject the table: its other cells may be in mm3 too.
        raise InputError(
            f"{row.location}: {column} {row[column]!r} exceeds {_MAX_VOLUME_ML} mL. Give "
            "the volumes "
            "in mL, which is mm3 divided by 1000, and no row of totals."
        )
    return volume_ml


def parse_choice_cell(
    row: TableRow, column: str, choices: Mapping[str, Sequence[str]]
) -> str | None:
    """Return the key of `choices` that the cell matches, or None if the cell is missing.

    Raises:
        CellError: If the cell matches neither a key nor one of its aliases.
    """
    if is_missing_value(row[column]):
        return None
    for name, aliases in choices.items():
        if normalize_column_name(row[column]) in (name, *aliases):
            return name
    raise CellError(row, column, f"is not known. Use one of {', '.join(choices)}.")


class DateParser:
    """A parser of one table's dates.

    A date such as 01/02/2024 is accepted only if another date in `columns` of the same sheet
    determines the order of day and month. The constructor raises `CellError` for an ambiguous date.
    """

    def __init__(self, rows: Sequence[TableRow], *columns: str) -> None:
        cells_by_sheet: dict[str | None, list[_DateCell]] = {}
        for row, column in itertools.product(rows, columns):
            if not is_missing_value(row[column]):
                cell = _DateCell(row, column, *_parse_both_date_orders(row[column]))
                cells_by_sheet.setdefault(row.sheet, []).append(cell)
        self._is_day_first_by_sheet = {}
        for sheet, cells in cells_by_sheet.items():
            _check_two_digit_years(cells)
            self._is_day_first_by_sheet[sheet] = _infer_day_first(cells)
            if sheet is not None:
                _check_partly_converted_dates(cells)

    def __call__(self, row: TableRow, column: str) -> datetime.date | None:
        if is_missing_value(row[column]):
            return None
        day_first_date, month_first_date = _parse_both_date_orders(row[column])
        if (
            date := (day_first_date or month_first_date)
            if self._is_day_first_by_sheet[row.sheet]
            else (month_first_date or day_first_date)
        ):
            return date
        raise CellError(row, column, "is not a date. Write it as YYYY-MM-DD.")


@dataclass(frozen=True)
class _DateCell:
    """A cell with its day-first and month-first readings. An invalid reading is None."""

    row: TableRow
    column: str
    day_first: datetime.date | None
    month_first: datetime.date | None

    @property
    def text(self) -> str:
        return _TIME_OF_DAY_PATTERN.sub("", self.row[self.column])

    @property
    def has_one_reading(self) -> bool:
        return bool(self.day_first) != bool(self.month_first)

    def make_error(self, first: object, second: object, cause: str = "") -> CellError:
        detail = f"is ambiguous: {first} or {second}? {cause}Write the dates as YYYY-MM-DD."
        return CellError(self.row, self.column, detail)


def _infer_day_first(cells: Sequence[_DateCell]) -> bool:
    """Return whether the day precedes the month. Raises `CellError` if that is undetermined."""
    orders = {bool(cell.day_first) for cell in cells if cell.has_one_reading}
    for cell in cells:
        if cell.has_one_reading or cell.day_first == cell.month_first:
            continue
        # Dots are the separator of day-first locales, so they contradict month-first dates.
        if (False in orders) if "." in cell.text else len(orders) != 1:
            raise cell.make_error(cell.day_first, cell.month_first)
    return False not in orders


def _check_two_digit_years(cells: Sequence[_DateCell]) -> None:
    """Raise `CellError` if dates such as 24-03-01 may begin with the year.

    With slashes or dots the year is normally last, unless year-first dates span less time.
    """
    short_cells = [cell for cell in cells if re.fullmatch(r"\d\d?(\W\d\d?){2}", cell.text)]
    year_first_dates, year_last_dates = [], []
    for cell in short_cells:
        year_first = next(_iterate_parsed_dates(re.sub(r"\W", " ", cell.text), ["%y %m %d"]), None)
        if year_first is None:
            return
        year_first_dates.append(year_first)
        year_last_dates.append(cell.day_first or cell.month_first or year_first)
    if year_first_dates == year_last_dates:
        return
    year_first_span, year_last_span = (
        max(dates) - min(dates) for dates in (year_first_dates, year_last_dates)
    )
    if "-" in short_cells[0].text or year_first_span < year_last_span:
        raise short_cells[0].make_error(year_first_dates[0], year_last_dates[0])


def _check_partly_converted_dates(cells: Sequence[_DateCell]) -> None:
    """Raise `CellError` if a spreadsheet in another locale may have swapped days and months.

    It converts 01/02/2024 to a date cell in its own order, and leaves 25/03/2024 as text.
    """
    text_cells = [cell for cell in cells if cell.has_one_reading and "." not in cell.text]
    dates = [(c, c.day_first) for c in cells if c.day_first and c.text == c.day_first.isoformat()]
    if not text_cells or any(date.day > _MONTH_COUNT for _, date in dates):
        return
    for cell, date in dates:
        if date.day != date.month:
            cause = (
                f"{text_cells[0].text!r} in the same sheet is text, so the spreadsheet may have "
                "swapped day and month. "
            )
            raise cell.make_error(date, date.replace(month=date.day, day=date.month), cause)


def _parse_both_date_orders(text: str) -> tuple[datetime.date | None, datetime.date | None]:
    """Return `text` parsed day-first and month-first, with None for an invalid reading."""
    text = _TIME_OF_DAY_PATTERN.sub("", text)
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        date = _SPREADSHEET_EPOCH + datetime.timedelta(days=int(text[:5]))
        return date, date
    normalized_text = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)))
    # strptime would also accept seven digits, such as 2024111.
    if normalized_text.isdigit() and len(normalized_text) != len("YYYYMMDD"):
        return None, None
    for date in _iterate_parsed_dates(normalized_text, _UNAMBIGUOUS_DATE_FORMATS):
        return date, date
    return next(_iterate_parsed_dates(normalized_text, _DAY_FIRST_FORMATS), None), next(
        _iterate_parsed_dates(normalized_text, _MONTH_FIRST_FORMATS), None
    )


def _iterate_parsed_dates(normalized_text: str, formats: Sequence[str]) -> Iterator[datetime.date]:
    for date_format in formats:
        with contextlib.suppress(ValueError):
            yield datetime.datetime.strptime(normalized_text, date_format).date()
