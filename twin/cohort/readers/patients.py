"""Assembly of a patient's timeline from sessions, independent of the cohort's layout."""

import datetime
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from twin.cohort.readers.cell_parsers import normalize_identifier
from twin.cohort.types import CohortPatient, CohortVisit, Problem, VolumeRow
from twin.core.errors import InputError
from twin.core.tables import TableRow
from twin.core.treatment import Treatment
from twin.engine.dates import MAX_ABSOLUTE_DAYS, compute_day_zero
from twin.observers.session.discovery import SessionFiles

NamedSession = tuple[str, SessionFiles]


def build_patient(
    patient_id: str,
    sessions: Sequence[tuple[str, SessionFiles | VolumeRow]],
    problems: list[Problem],
    day_zero: datetime.date | None = None,
) -> CohortPatient:
    """Convert the dates of `sessions` to days, and sort the dated sessions by day.

    An undated session keeps its index. A session whose date conflicts with the days becomes
    undated, and one more than a century from day 0 is excluded. Both are appended to `problems`.
    """
    is_inferred = day_zero is None and all(visit_input.day is None for _, visit_input in sessions)
    day_zero = day_zero or _infer_day_zero([visit_input for _, visit_input in sessions])
    visits = []
    for name, visit_input in sessions:
        if visit_input.date is not None:
            day = None if day_zero is None else (visit_input.date - day_zero).days
            if day is None or visit_input.day not in (None, day):
                problems.append(_report_date_conflict(patient_id, name, visit_input, day_zero))
                visit_input = replace(visit_input, day=None, date=None)
            else:
                visit_input = replace(visit_input, day=day)
        if abs(visit_input.day or 0) > MAX_ABSOLUTE_DAYS:
            message = (
                f"{patient_id}, {name} is more than {MAX_ABSOLUTE_DAYS} days from day 0, so it is "
                "excluded. Check the patient's days and dates."
            )
            problems.append(Problem(patient_id, name, "bad-day", message))
            continue
        visits.append(CohortVisit(name, visit_input))

    sorted_dated_visits = iter(
        sorted((v for v in visits if v.day is not None), key=lambda v: (v.day, v.input.rank))
    )
    ordered_visits = tuple(
        visit if visit.day is None else next(sorted_dated_visits) for visit in visits
    )
    return CohortPatient(
        patient_id, ordered_visits, day_zero=day_zero, is_day_zero_inferred=is_inferred
    )


def sort_treatments(treatments: Iterable[Treatment]) -> tuple[Treatment, ...]:
    """Return the distinct `treatments`, sorted by start day."""
    return tuple(sorted(dict.fromkeys(treatments), key=lambda treatment: treatment.day))


def group_rows_by_patient(
    rows: Iterable[TableRow], patients: Sequence[CohortPatient]
) -> tuple[dict[str, list[TableRow]], list[Problem]]:
    """Return `rows` by patient ID, and a problem for each row that matches no single patient.

    A row may name a visit, as lists of BraTS cases do. Case and leading zeros, which spreadsheets
    change, are significant only where they distinguish patients.
    """
    rows_by_patient: dict[str, list[TableRow]] = {patient.id: [] for patient in patients}
    ids_by_normalized_name: dict[str, set[str]] = {}
    for patient in patients:
        for name in (patient.id, *(visit.name for visit in patient.visits)):
            ids_by_normalized_name.setdefault(_normalize_patient_id(name), set()).add(patient.id)

    unmatched_row_problems = []
    for row in rows:
        name = row["patient"]
        matching_ids = (
            {name}
            if name in rows_by_patient
            else ids_by_normalized_name.get(_normalize_patient_id(name), set())
        )
        if len(matching_ids) == 1:
            rows_by_patient[min(matching_ids)].append(row)
        else:
            message = (
                f"{row.location}: the cohort has no patient {name!r}, so the row is ignored. "
                "Spell the ID as the patient's directory does."
            )
            unmatched_row_problems.append(Problem(name or None, None, "unknown-patient", message))
    return rows_by_patient, unmatched_row_problems


def _normalize_patient_id(name: str) -> str:
    return re.sub(r"^0+(?=.)", "", normalize_identifier(name).casefold())


def _infer_day_zero(sessions: Sequence[SessionFiles | VolumeRow]) -> datetime.date | None:
    """Return the date of day 0, from the first session that has both a day and a date.

    Without such a session, return the earliest date, or None if any session has a day.
    """
    for visit_input in sessions:
        if visit_input.day is not None and visit_input.date is not None:
            with suppress(InputError):  # `build_patient` reports this session
                return compute_day_zero(visit_input.date, visit_input.day)
    if any(visit_input.day is not None for visit_input in sessions):
        return None
    return min(
        (visit_input.date for visit_input in sessions if visit_input.date is not None), default=None
    )


def _report_date_conflict(
    patient_id: str,
    visit_name: str,
    visit_input: SessionFiles | VolumeRow,
    day_zero: datetime.date | None,
) -> Problem:
    path = visit_input.table_path if isinstance(visit_input, VolumeRow) else visit_input.directory
    if day_zero is None and visit_input.day is None:
        return Problem(
            patient_id,
            visit_name,
            "days-and-dates-mixed",
            f"{path} has a date, but other visits of {patient_id} have days, so it is left "
            "undated. Give one visit both a day and a date.",
        )
    return Problem(
        patient_id,
        visit_name,
        "day-contradicts-date",
        f"{path} has day {visit_input.day} and date {visit_input.date}, but day 0 of "
        f"{patient_id} is {day_zero or 'then outside the calendar'}, so it is left undated. "
        "Correct one of the two.",
    )
