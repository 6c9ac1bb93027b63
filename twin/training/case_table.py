"""Read the case table: per-patient training settings that the masks do not specify."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.readers.cell_parsers import (
    PATIENT_HEADERS,
    CellError,
    is_missing_value,
    parse_choice_cell,
)
from twin.cohort.readers.patients import group_rows_by_patient
from twin.cohort.types import CohortPatient
from twin.core.errors import InputError
from twin.core.tables import TableRow, read_table
from twin.training.config import CaseSettings

_COLUMNS = {
    "patient": PATIENT_HEADERS,
    "pre_operative": ("preoperative", "pre_op", "preop"),
    "convention": (),
    "weight": (),
}
_BOOLEANS = {"yes": ("y", "true", "1"), "no": ("n", "false", "0")}
_CONVENTIONS = {"2018": ("2018_0",), "2021": ("2021_0",)}
MAX_WEIGHT = 100


def read_case_table(path: Path, patients: Sequence[CohortPatient]) -> dict[str, CaseSettings]:
    """Return the settings of each listed patient, by ID.

    `pre_operative` describes the first visit, so it is False if that visit has no mask.

    Raises:
        InputError: If a cell is invalid, a row names no patient of the cohort, a patient has rows
            that differ, or the table sets nothing.
    """
    rows = read_table(path, _COLUMNS)
    if not any(row[column] for row in rows for column in _COLUMNS if column != "patient"):
        raise InputError(f"{path} has no value under pre_operative, convention or weight.")
    rows_by_patient, _ = group_rows_by_patient(rows, patients)
    matched_locations = {row.location for matched in rows_by_patient.values() for row in matched}
    for row in rows:
        if row.location not in matched_locations:
            raise CellError(row, "patient", "is not in the cohort. Correct or remove the row.")
    settings: dict[str, CaseSettings] = {}
    for patient_id, patient_rows in rows_by_patient.items():
        for row in patient_rows:
            if settings.setdefault(patient_id, parsed := _parse_row(row)) != parsed:
                raise InputError(f"{row.location} contradicts an earlier row of {patient_id}.")
    # Training reads only visits with a mask, and the first of those may follow the operation.
    for patient in patients:
        if patient.id in settings and not any(visit.has_mask for visit in patient.visits[:1]):
            settings[patient.id] = replace(settings[patient.id], pre_operative=False)
    return settings


def _parse_row(row: TableRow) -> CaseSettings:
    return CaseSettings(
        pre_operative=parse_choice_cell(row, "pre_operative", _BOOLEANS) == "yes",
        early_convention=parse_choice_cell(row, "convention", _CONVENTIONS) == "2018",
        weight=_parse_weight(row),
    )


def _parse_weight(row: TableRow) -> float:
    if is_missing_value(row["weight"]):
        return 1.0
    try:
        weight = float(row["weight"].replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 < weight <= MAX_WEIGHT:
        raise CellError(row, "weight", f"must be a number above 0 and at most {MAX_WEIGHT}.")
    return weight
