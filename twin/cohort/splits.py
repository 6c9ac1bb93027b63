"""Assignment of patients to the train, validation and test splits, grouped by person."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.readers.cell_parsers import (
    PATIENT_HEADERS,
    CellError,
    is_missing_value,
    parse_choice_cell,
)
from twin.cohort.readers.patients import group_rows_by_patient
from twin.cohort.readers.table_checks import check_identifier_case, report_unread_input
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.core.errors import InputError
from twin.core.tables import TableRow, read_table

SPLIT_FRACTIONS = {"train": 0.70, "validation": 0.15, "test": 0.15}
SPLIT_COLUMNS = {"split": ("set", "subset", "partition"), "origin": ()}
_SPLIT_ALIASES = {"train": ("training",), "validation": ("val", "valid"), "test": ("testing",)}


def assign_splits(cohort: Cohort, *, seed: int = 0) -> Cohort:
    """Assign the patients without a split in the ratio 70/15/15. Existing splits are kept.

    The result depends on `seed` and on the set of patients, not on their order.
    """
    split_by_person = {
        _get_person_id(patient): patient.split for patient in cohort.patients if patient.split
    }
    unassigned = {_get_person_id(patient) for patient in cohort.patients} - split_by_person.keys()
    shuffled = sorted(
        unassigned, key=lambda person_id: hashlib.sha256(f"{seed}/{person_id}".encode()).digest()
    )
    for split in ("test", "validation"):
        # With at least three people, every split is non-empty.
        split_size = max(
            round(SPLIT_FRACTIONS[split] * len(unassigned)),
            int(len(unassigned) >= len(SPLIT_FRACTIONS)),
        )
        split_by_person |= {shuffled.pop(): split for _ in range(split_size)}
    patients = (
        replace(
            patient, split=patient.split or split_by_person.get(_get_person_id(patient), "train")
        )
        for patient in cohort.patients
    )
    return replace(cohort, patients=tuple(patients))


def apply_split_table(cohort: Cohort, path: Path, *, is_complete: bool = True) -> Cohort:
    """Return `cohort` with its splits replaced by those of the table at `path`.

    If `is_complete` is False, the cohort is a subset, and rows of other patients are ignored.

    Raises:
        InputError: If the table has no split or origin, or matches no patient of a complete cohort.
    """
    rows = read_table(path, {"patient": PATIENT_HEADERS, **SPLIT_COLUMNS})
    if not any(row["split"] or row["origin"] for row in rows):
        raise InputError(
            f"{path} gives no split. Add a 'split' column: {', '.join(SPLIT_FRACTIONS)}."
        )
    check_identifier_case((row["origin"], row.location) for row in rows)
    rows_by_patient, unmatched_row_problems = group_rows_by_patient(rows, cohort.patients)
    if is_complete and not any(rows_by_patient.values()):
        raise InputError(
            f"{path} names no patient of this cohort. Use IDs such as {cohort.patients[0].id!r}."
        )
    problems = [*cohort.problems, *report_unread_input(rows)]
    problems += unmatched_row_problems if is_complete else ()
    patients = [
        apply_split_rows(patient, rows_by_patient[patient.id], problems)
        for patient in cohort.patients
    ]
    return replace(cohort, patients=tuple(filter(None, patients)), problems=tuple(problems))


def apply_split_rows(
    patient: CohortPatient, rows: Sequence[TableRow], problems: list[Problem]
) -> CohortPatient | None:
    """Return `patient` with the split and origin that `rows` specify.

    If a value is invalid or contradictory, append to `problems` and return None, so that a typo
    cannot move a test patient into training.
    """
    values_by_column: dict[str, str] = {}
    try:
        for row in rows:
            origin = None if is_missing_value(row["origin"]) else row["origin"]
            for column, value in (
                ("split", parse_choice_cell(row, "split", _SPLIT_ALIASES)),
                ("origin", origin),
            ):
                if value and values_by_column.setdefault(column, value) != value:
                    raise CellError(
                        row,
                        column,
                        f"contradicts {values_by_column[column]!r} in an earlier row. "
                        "Correct one of them.",
                    )
    except CellError as error:
        problems.append(
            Problem(patient.id, None, error.reason, f"{error} {patient.id} is excluded.")
        )
        return None
    return replace(
        patient,
        split=values_by_column.get("split"),
        origin=values_by_column.get("origin", patient.origin),
    )


def find_split_leaks(patients: Iterable[CohortPatient]) -> list[Problem]:
    """Return a problem for each patient whose origin also occurs in another split."""
    first_patient_by_person: dict[str, CohortPatient] = {}
    return [
        Problem(
            patient.id,
            None,
            "origin-in-two-splits",
            f"{patient.id} ({patient.split}) and {first.id} ({first.split}) have the same origin, "
            f"{_get_person_id(patient)}. Put them in one split.",
        )
        for patient in patients
        if patient.split
        and (first := first_patient_by_person.setdefault(_get_person_id(patient), patient)).split
        != patient.split
    ]


def _get_person_id(patient: CohortPatient) -> str:
    return patient.origin or patient.id
