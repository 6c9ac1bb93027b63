"""Parsing of treatments from the rows of `treatments.csv` or of a manifest."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from twin.cohort.readers.cell_parsers import (
    PATIENT_HEADERS,
    CellError,
    DateParser,
    parse_choice_cell,
    parse_day_cell,
)
from twin.cohort.readers.patients import group_rows_by_patient, sort_treatments
from twin.cohort.readers.table_checks import report_unread_input
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.core.tables import TableRow, read_table
from twin.core.treatment import TREATMENT_KINDS, SameDayScan, Treatment
from twin.engine.dates import MAX_ABSOLUTE_DAYS

TREATMENT_COLUMNS = {
    "treatment": ("kind", "type"),
    "day": ("days", "start_day"),
    "date": ("start_date",),
    "end_day": (),
    "end_date": (),
    "note": ("notes",),
    "same_day_scan": (),
}
_TREATMENT_ALIASES = dict.fromkeys(TREATMENT_KINDS, tuple[str, ...]()) | {
    "surgery": ("resection",),
    "radiotherapy": ("radiation", "radiation_therapy", "rt"),
    "chemotherapy": ("chemo",),
    "antiangiogenic": ("anti_angiogenic",),
    "ttfields": ("ttf",),
}
_SAME_DAY_SCAN_ALIASES = {
    order: (prefix, f"{prefix}op", f"{prefix}_op", f"{prefix}_operative")
    for order, prefix in (("preoperative", "pre"), ("postoperative", "post"))
} | {"between": ()}


def apply_treatment_table(cohort: Cohort, path: Path, *, is_complete: bool = True) -> Cohort:
    """Return `cohort` with the treatments of the table at `path` added.

    If `is_complete` is False, the cohort is a subset, and rows of other patients are ignored.
    """
    rows = read_table(path, {"patient": PATIENT_HEADERS, **TREATMENT_COLUMNS})
    date_parser = DateParser(rows, "date", "end_date")
    rows_by_patient, unmatched_row_problems = group_rows_by_patient(rows, cohort.patients)
    problems = [*cohort.problems, *report_unread_input(rows)]
    problems += unmatched_row_problems if is_complete else ()
    patients = tuple(
        apply_treatment_rows(p, rows_by_patient[p.id], date_parser, problems)
        for p in cohort.patients
    )
    return replace(cohort, patients=patients, problems=tuple(problems))


def apply_treatment_rows(
    patient: CohortPatient,
    rows: Iterable[TableRow],
    date_parser: DateParser,
    problems: list[Problem],
) -> CohortPatient:
    """Return `patient` with the treatments of `rows` added. Append invalid rows to `problems`."""
    treatments, dated_treatments = list(patient.treatments), set(patient.dated_treatments)
    for row in rows:
        try:
            treatments.append(_parse_treatment(row, patient, date_parser))
            if date_parser(row, "date"):
                dated_treatments.add(treatments[-1])
        except CellError as error:
            message = f"{error} The treatment is excluded."
            problems.append(Problem(patient.id, None, "bad-treatment", message))
    return replace(
        patient,
        treatments=sort_treatments(treatments),
        dated_treatments=frozenset(dated_treatments),
    )


def _parse_treatment(row: TableRow, patient: CohortPatient, date_parser: DateParser) -> Treatment:
    def resolve_day(day_column: str, date_column: str) -> int | None:
        day, date = parse_day_cell(row, day_column), date_parser(row, date_column)
        if date is None:
            return day
        if patient.day_zero is None:
            if day is None:
                detail = (
                    f"cannot be converted to a day: no visit of {patient.id} has a date. Give a "
                    "day."
                )
                raise CellError(row, date_column, detail)
            return day
        day_of_date = (date - patient.day_zero).days
        if abs(day_of_date) > MAX_ABSOLUTE_DAYS:
            raise CellError(row, date_column, "is more than a century from day 0. Correct it.")
        if day not in (None, day_of_date):
            raise CellError(row, day_column, f"contradicts {date}, day {day_of_date}. Keep one.")
        return day_of_date

    kind = parse_choice_cell(row, "treatment", _TREATMENT_ALIASES)
    if kind is None:
        raise CellError(row, "treatment", f"is missing. Use one of {', '.join(TREATMENT_KINDS)}.")
    day, end_day = resolve_day("day", "date"), resolve_day("end_day", "end_date")
    if day is None:
        raise CellError(row, "treatment", "has no start. Give its day or its date.")
    if end_day is not None and end_day < day:
        raise CellError(
            row, "treatment", f"ends before it starts (day={day}, end_day={end_day}). Correct one."
        )
    same_day_scan = parse_choice_cell(row, "same_day_scan", _SAME_DAY_SCAN_ALIASES)
    if same_day_scan and kind != "surgery":
        raise CellError(row, "same_day_scan", f"applies only to surgery, not {kind}. Clear it.")
    return Treatment(kind, day, end_day, row["note"], cast("SameDayScan | None", same_day_scan))
