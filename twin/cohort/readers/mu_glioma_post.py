"""Reader of MU-Glioma-Post, whose scan days and treatments are in a clinical workbook."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from twin.cohort.readers.cell_parsers import is_missing_value
from twin.cohort.readers.directories import PatientDirectory, read_sessions
from twin.cohort.readers.patients import build_patient, sort_treatments
from twin.cohort.types import CohortPatient, Problem
from twin.core.errors import InputError
from twin.core.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, TableRow, read_table
from twin.core.treatment import Treatment

_TIMEPOINT_PATTERN = re.compile(r"timepoint_(\d+)$", re.IGNORECASE)

# Each pair is reported to be one person, and has identical scan days.
_DUPLICATE_PATIENT_IDS = (
    ("PatientID_0060", "PatientID_0062"),
    ("PatientID_0113", "PatientID_0132"),
)
_ORIGIN_BY_PATIENT = {patient: ids[0] for ids in _DUPLICATE_PATIENT_IDS for patient in ids}


@dataclass(frozen=True)
class _TreatmentColumns:
    """Regular expressions for one treatment's columns, some of whose headers are misspelt.

    `kind` applies if the agent's name matches no known kind.
    """

    kind: str
    start: str
    end: str | None = None
    name: str | None = None


_TREATMENT_COLUMN_PATTERNS = (
    _TreatmentColumns("surgery", "to_first_surgery"),
    _TreatmentColumns(
        "chemotherapy", "chemo_therapy_start", "chemo_therapy_end", "^name_of_initial_chemo"
    ),
    _TreatmentColumns(
        "radiotherapy", "radiation_therapy_start", "radiation_therapy_end", "^radiation"
    ),
    _TreatmentColumns("other", "to_new_treatment", name="^treatment_started_after"),
    _TreatmentColumns(
        "chemotherapy", "starting_additional", "complete_additional", "^additional_therapy"
    ),
    _TreatmentColumns(
        "chemotherapy", "starting_2nd_additional", "complete_2nd", "^2nd_additional_therapy"
    ),
    _TreatmentColumns(
        "immunotherapy", "start_immunotherapy", "complete_immunotherapy", "^immuno_therapy"
    ),
    _TreatmentColumns("brachytherapy", "insertion_of_brachytherapy", name="^brachy_therapy"),
    _TreatmentColumns(
        "other", "start_other_additional", "complete_other_additional", "^other_types?_of"
    ),
)

# The agent determines the kind, not the column: most of the "immunotherapy" is bevacizumab.
_AGENT_PATTERNS = {
    "surgery": r"surgery|\blitt\b",
    "radiotherapy": r"radiation|proton|\bsrs\b|cyberknife",
    "chemotherapy": r"temozolomide|temodar|lomustine|\bpcv\b|carbopl?atin|irinotecan",
    "immunotherapy": r"keytruda|retifanlimab",
    "antiangiogenic": r"avastin|bevacizumab",
    "ttfields": r"optune",
    "other": r"ivos(id)?enib|dabrafenib|everolimus",
}


def find_workbook(
    directories: Iterable[Path], problems: list[Problem]
) -> dict[str, TableRow] | None:
    """Return the rows by patient ID of the first clinical workbook in `directories`, or None.

    Raises:
        InputError: If that workbook's directory contains several.
    """
    for directory in directories:
        rows_by_path = dict(_iterate_clinical_tables(directory, problems))
        if len(rows_by_path) > 1:
            raise InputError(
                f"{directory} contains {len(rows_by_path)} clinical workbooks: "
                f"{', '.join(path.name for path in rows_by_path)}. Keep one there."
            )
        for rows in rows_by_path.values():
            return {row["patient_id"]: row for row in rows if row["patient_id"]}
    return None


def read_workbook_patients(
    directories: Sequence[PatientDirectory],
    rows: dict[str, TableRow],
    problems: list[Problem],
    *,
    is_complete: bool,
) -> list[CohortPatient]:
    """Read `directories` with the days and treatments of the workbook's `rows`.

    If `is_complete`, a workbook patient without a directory is appended to `problems`.
    """
    if is_complete:
        for patient in sorted(rows.keys() - {directory.id for directory in directories}):
            message = f"{rows[patient].location}: {patient} has no scan directory, and is excluded."
            problems.append(Problem(patient, None, "not-downloaded", message))
    return [_read_patient(directory, rows.get(directory.id), problems) for directory in directories]


def add_workbook_treatments(patient: CohortPatient, rows: dict[str, TableRow]) -> CohortPatient:
    """Return `patient` with the workbook's treatments, except those without a start day."""
    workbook_treatments = _iterate_treatments(rows[patient.id], []) if patient.id in rows else ()
    treatments = sort_treatments((*patient.treatments, *workbook_treatments))
    return replace(
        patient, treatments=treatments, origin=_ORIGIN_BY_PATIENT.get(patient.id, patient.origin)
    )


def _iterate_clinical_tables(
    directory: Path, problems: list[Problem]
) -> Iterator[tuple[Path, list[TableRow]]]:
    for path in sorted(directory.glob("[!.~]*.*")):
        has_clinical_name = "clinical" in path.name.casefold()
        if path.suffix.lower() not in (TABLE_SUFFIXES if has_clinical_name else WORKBOOK_SUFFIXES):
            continue
        try:
            rows = read_table(path, {"patient_id": ()})
        except InputError as error:
            if has_clinical_name:
                problems.append(Problem(None, None, "unreadable-workbook", str(error)))
            continue
        if rows and any(map(_TIMEPOINT_PATTERN.search, rows[0])):
            yield path, rows


def _read_patient(
    directory: PatientDirectory, row: TableRow | None, problems: list[Problem]
) -> CohortPatient:
    days = _read_scan_days(directory, row, problems) if row else {}
    sessions = [
        # A session.json is the user's correction, so it overrides the workbook.
        (name, files if files.day is not None else replace(files, day=days.get(name)))
        for name, files in read_sessions(directory, problems)
    ]
    return replace(
        build_patient(directory.id, sessions, problems),
        treatments=sort_treatments(_iterate_treatments(row, problems)) if row else (),
        origin=_ORIGIN_BY_PATIENT.get(directory.id),
    )


def _read_scan_days(
    directory: PatientDirectory, row: TableRow, problems: list[Problem]
) -> dict[str, int]:
    """Return the scan days by visit name, omitting absent visits and out-of-order days."""
    days = {
        f"Timepoint_{timepoint[1]}": day
        for column, cell in row.items()
        if (timepoint := _TIMEPOINT_PATTERN.search(column))
        and (day := _parse_day(cell)) is not None
    }
    for name in sorted(days.keys() - {visit.name for visit in directory.visits}):
        day = days.pop(name)
        message = (
            f"{row.location} lists a scan on day {day}, but {directory.path / name} has no scan."
        )
        problems.append(Problem(directory.id, name, "not-downloaded", message))

    # Both days of an out-of-order pair are dropped, because either may be wrong.
    pairs = itertools.combinations(days, 2)
    out_of_order = {name for pair in pairs if days[pair[0]] > days[pair[1]] for name in pair}
    formatted_days = ", ".join(map(str, days.values()))
    for name in sorted(out_of_order):
        message = (
            f"{row.location}: the scan days of {directory.id} decrease ({formatted_days}), "
            f"so {name} is "
            "left undated. Correct its day in the workbook or in a manifest."
        )
        problems.append(Problem(directory.id, name, "days-run-backwards", message))
    return {name: day for name, day in days.items() if name not in out_of_order}


def _iterate_treatments(row: TableRow, problems: list[Problem]) -> Iterator[Treatment]:
    for columns in _TREATMENT_COLUMN_PATTERNS:
        start, end, name = (
            _find_cell(row, pattern) for pattern in (columns.start, columns.end, columns.name)
        )
        if not start and not name:
            continue
        # "295, 331" beside "Avastin, Everolimus" is two treatments.
        starts = start.split(", ")
        ends, names = (_split_cell(cell, len(starts)) for cell in (end, name))
        for day, end_day, agent in zip(
            map(_parse_day, starts), map(_parse_day, ends), names, strict=True
        ):
            note = "" if agent.casefold() == "yes" else agent
            if day is None:
                message = (
                    f"{row.location}: {note or columns.kind} has no start day, so it is excluded. "
                    "If you know the day, add the treatment in a manifest."
                )
                problems.append(Problem(row["patient_id"], None, "no-treatment-day", message))
                continue
            kinds = [
                kind
                for kind, pattern in _AGENT_PATTERNS.items()
                if re.search(pattern, agent.casefold())
            ]
            for kind in kinds or [columns.kind]:
                yield Treatment(
                    kind, day, None if end_day is None or end_day < day else end_day, note
                )


def _find_cell(row: TableRow, header_pattern: str | None) -> str:
    cell = next(
        (row[column] for column in row if header_pattern and re.search(header_pattern, column)), ""
    )
    return "" if is_missing_value(cell) else cell


def _split_cell(cell: str, part_count: int) -> list[str]:
    parts = cell.split(", ")
    return parts if len(parts) == part_count else [cell] * part_count


def _parse_day(cell: str) -> int | None:
    """Return `cell` as an integer, or None for text: NA, Ongoing or LTF (lost to follow-up)."""
    return int(cell) if re.fullmatch(r"-?\d+", cell) else None
