"""Reader of the operations in LUMIERE's table of expert ratings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.readers.cell_parsers import PATIENT_HEADERS, is_missing_value
from twin.cohort.readers.patients import group_rows_by_patient, sort_treatments
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.core.errors import InputError
from twin.core.tables import TABLE_SUFFIXES, TableRow, normalize_column_name, read_table
from twin.core.treatment import SameDayScan, Treatment

_TABLE_STEM = "lumiere_expertrating"
_VISIT_PATTERN = re.compile(r"week[-_ ]?(\d{1,4})(?:[-_](\d+))?", re.IGNORECASE)
# The download's header of this column continues with a legend of its values.
_RATING_HEADER_PATTERN = re.compile(r"rating(?!_rationale)(_.*)?")
_RESPONSE_RATINGS = ("cr", "pr", "sd", "pd")

# A visit's day, and its ordinal within the week (0 if the week has one visit).
_VisitTime = tuple[int, int]


def add_rated_operations(cohort: Cohort, search_directories: Sequence[Path]) -> Cohort:
    """Return `cohort` with the operations of the first ratings table in `search_directories`.

    The response ratings are not imported. An operation that is already recorded is not repeated.

    Raises:
        InputError: If the table is unreadable or lacks a column, or a directory contains two.
    """
    path = _find_ratings_table(search_directories)
    if path is None:
        if any(t.kind == "surgery" for patient in cohort.patients for t in patient.treatments):
            return cohort
        message = (
            f"{search_directories[0]} and its parent directories contain no ratings table, so the "
            "operations are unknown, and a resection may be assessed as a response. Put "
            "LUMIERE-ExpertRating.csv there, or list the operations in treatments.csv."
        )
        problem = Problem(None, None, "no-ratings-table", message)
        return replace(cohort, problems=(*cohort.problems, problem))
    rows = read_table(path, {"patient": PATIENT_HEADERS, "date": ("visit", "timepoint")})
    rating_columns = [*filter(_RATING_HEADER_PATTERN.fullmatch, rows[0] if rows else ())]
    if len(rating_columns) != 1 or not any(row["date"] for row in rows):
        raise InputError(
            f"{path} must have rows with one Patient, one Date and one Rating column. Restore the "
            "table from the LUMIERE download."
        )
    # The table also lists the patients that were not downloaded.
    rows_by_patient, _ = group_rows_by_patient(rows, cohort.patients)
    patients, problems = [], list(cohort.problems)
    for patient in cohort.patients:
        if not rows_by_patient[patient.id]:
            message = (
                f"{path} has no row for {patient.id}, whose operations are therefore unknown. "
                "List them in treatments.csv."
            )
            problems.append(Problem(patient.id, None, "no-ratings", message))
        ratings = _parse_ratings(patient, rows_by_patient[patient.id], rating_columns[0], problems)
        for time, is_after_scan in _iterate_operation_times(ratings):
            patient = _add_operation(patient, time, is_after_scan=is_after_scan)
        patients.append(patient)
    return replace(cohort, patients=tuple(patients), problems=tuple(problems))


def _find_ratings_table(search_directories: Sequence[Path]) -> Path | None:
    for directory in search_directories:
        matches = sorted(
            path
            for path in directory.glob("[Ll]*.*")
            if path.suffix.casefold() in TABLE_SUFFIXES
            and normalize_column_name(path.stem).startswith(_TABLE_STEM)
        )
        if len(matches) > 1:
            raise InputError(
                f"{directory} contains both {matches[0].name} and {matches[1].name}. Remove one."
            )
        if matches:
            return matches[0]
    return None


def _parse_visit_time(name: str) -> _VisitTime | None:
    match = _VISIT_PATTERN.fullmatch(name)
    return (7 * int(match[1]), int(match[2] or 0)) if match else None


def _parse_ratings(
    patient: CohortPatient, rows: Sequence[TableRow], rating_column: str, problems: list[Problem]
) -> list[tuple[_VisitTime, str]]:
    """Return the distinct (time, rating) pairs in order. Append invalid rows to `problems`."""
    ratings = set()
    for row in rows:
        time, cell = _parse_visit_time(row["date"]), row[rating_column]
        rating = "" if is_missing_value(cell) else normalize_column_name(cell).replace("_", "")
        if time is None or rating not in ("", "preop", "postop", *_RESPONSE_RATINGS):
            message = (
                f"{row.location} has the date {row['date']!r} and the rating {cell!r}, so it is "
                "ignored. Write a date such as week-012, and Pre-Op, Post-Op, CR, PR, SD or PD."
            )
            problems.append(Problem(patient.id, None, "bad-rating", message))
        else:
            ratings.add((time, rating))
    return sorted(ratings)


def _iterate_operation_times(
    ratings: Sequence[tuple[_VisitTime, str]],
) -> Iterator[tuple[_VisitTime, bool]]:
    """Yield the scan next to each operation, and whether the operation follows that scan.

    One precedes each Post-Op scan. One follows a Pre-Op scan whose Post-Op scan is not rated.
    """
    for index, (time, rating) in enumerate(ratings):
        next_rating = next((later for _, later in ratings[index + 1 :] if later), None)
        if rating == "postop":
            yield time, False
        elif rating == "preop" and next_rating not in ("preop", "postop"):
            yield time, True


def _add_operation(
    patient: CohortPatient, time: _VisitTime, *, is_after_scan: bool
) -> CohortPatient:
    """Record an operation on the day of the scan at `time`, unless a record lies next to it."""
    day, ordinal = time
    visit_times = [t for visit in patient.visits if (t := _parse_visit_time(visit.name))]
    is_preoperative = {
        other_ordinal < ordinal + is_after_scan
        for other_day, other_ordinal in visit_times
        if other_day == day
    }
    timing: SameDayScan | None = None
    if len(is_preoperative) == 2:
        timing = "between"
    elif is_preoperative:
        timing = "preoperative" if True in is_preoperative else "postoperative"
    first_day = last_day = day
    if timing != "between" and is_after_scan:
        last_day = min((d - 1 for d, _ in visit_times if d > day), default=day)
    elif timing != "between":
        first_day = max((d + 1 for d, _ in visit_times if d < day), default=day)
    records = [
        treatment
        for treatment in patient.treatments
        if treatment.kind == "surgery" and first_day <= treatment.day <= last_day
    ] or [Treatment("surgery", day)]
    others = (treatment for treatment in patient.treatments if treatment not in records)
    timed = (replace(t, same_day_scan=timing) if t.day == day else t for t in records)
    return replace(patient, treatments=sort_treatments((*others, *timed)))
