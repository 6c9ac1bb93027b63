"""Reading and writing of manifests: tables with one row per visit and per treatment."""

import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.readers import store, volume_table
from twin.cohort.readers.cell_parsers import (
    PATIENT_HEADERS,
    CellError,
    DateParser,
    is_missing_value,
    normalize_identifier,
    parse_choice_cell,
    parse_day_cell,
)
from twin.cohort.readers.patients import NamedSession, build_patient
from twin.cohort.readers.table_checks import (
    check_identifier_case,
    check_patient_sheets,
    report_unread_input,
)
from twin.cohort.readers.treatments import TREATMENT_COLUMNS, apply_treatment_rows
from twin.cohort.splits import SPLIT_COLUMNS, apply_split_rows
from twin.cohort.types import Cohort, CohortPatient, Problem, VolumeRow
from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.core.tables import Cell, TableRow, read_table, write_table
from twin.observers.formats.label_schemes import LabelScheme, infer_scheme_from_path
from twin.observers.session.directory_listing import list_volume_files
from twin.observers.session.discovery import SessionFiles, find_session
from twin.observers.session.filenames import FILE_ROLES, MASK_ROLE, parse_rank_from_name
from twin.stores.output_directory import check_outside_store

_MANIFEST_COLUMNS = {
    "patient": PATIENT_HEADERS,
    "visit": ("session", "session_id", "timepoint"),
    "day": ("days",),
    "date": ("scan_date", "study_date"),
    "folder": ("path", "directory", "dir"),
    "t1c": ("t1ce", "t1gd", "ct1", "t1_post"),
    "t1n": ("t1", "t1w", "t1_pre"),
    "flair": ("t2f", "t2_flair"),
    "t2w": ("t2",),
    MASK_ROLE: ("seg", "segmentation"),
    "labels": ("scheme",),
    "source": (),
    "same_patient": (),
    "treatment": (),
    **{
        column: TREATMENT_COLUMNS[column]
        for column in ("end_day", "end_date", "note", "same_day_scan")
    },
    **SPLIT_COLUMNS,
    "day_zero": (),
    "simulated": (),
}
_PATH_COLUMNS = ("folder", *FILE_ROLES)
_OPTIONAL_OUTPUT_COLUMNS = {
    "date",
    "same_patient",
    "end_date",
    "same_day_scan",
    "origin",
    "day_zero",
    "simulated",
}
_BOOLEAN_ALIASES = {"yes": ("true", "1"), "no": ("false", "0")}


def read_manifest(path: Path) -> Cohort:
    """Read the manifest at `path`. One that has volumes and no file paths is a volume table.

    Raises:
        InputError: If the table is unreadable, has ambiguous dates or IDs, or lists neither scans
            nor volumes. An invalid row becomes a problem of the cohort instead.
    """
    rows = read_table(path, _MANIFEST_COLUMNS | volume_table.VOLUME_TABLE_COLUMNS)
    is_volume_table = not any(map(_has_file_paths, rows))
    if is_volume_table and not any(map(volume_table.has_volumes, rows)):
        raise InputError(
            f"{path} lists no scans. Give each visit a row with a 'folder', or with paths under "
            f"{', '.join(FILE_ROLES)}; or give its volumes under enhancing_ml and whole_ml."
            + "".join(f" {problem.message}" for problem in report_unread_input(rows))
        )
    date_parser = DateParser(rows, "date", "end_date", "day_zero")
    for column in ("patient", "origin"):
        check_identifier_case((row[column], row.location) for row in rows)
    problems = report_unread_input(rows)
    rows_by_patient: dict[str, list[TableRow]] = {}
    for row in rows:
        if row["patient"]:
            rows_by_patient.setdefault(normalize_identifier(row["patient"]), []).append(row)
        else:
            message = (
                f"{row.location} names no patient, so it is excluded. Put the ID on every row."
            )
            problems.append(Problem(None, None, "no-patient", message))
    patients = [
        _read_patient(patient_rows, path, date_parser, problems, is_volume_table=is_volume_table)
        for patient_rows in rows_by_patient.values()
    ]
    simulated = any(parse_choice_cell(row, "simulated", _BOOLEAN_ALIASES) == "yes" for row in rows)
    layout = volume_table.VOLUME_TABLE_LAYOUT if is_volume_table else "manifest"
    return Cohort(layout, tuple(filter(None, patients)), tuple(problems), simulated)


def write_manifest(cohort: Cohort, path: Path) -> None:
    """Write `cohort` to `path` as a manifest that reads back as the same patients.

    Raises:
        InputError: If `path` exists, or `cohort` was read from a store or a volume table.
    """
    if cohort.layout == store.STORE_LAYOUT:
        raise InputError("A store has no files for a manifest to list. Give the store itself.")
    if cohort.layout == volume_table.VOLUME_TABLE_LAYOUT:
        raise InputError("A table of volumes has no files for a manifest to list. Edit the table.")
    check_outside_store(path)
    base_directory = path.parent.resolve()
    rows = [
        {**row, "simulated": "yes" if cohort.simulated else None}
        for patient in cohort.patients
        for row in _iterate_patient_rows(patient, base_directory)
    ]
    empty_columns = {
        name for name in _OPTIONAL_OUTPUT_COLUMNS if not any(row.get(name) for row in rows)
    }
    header = [name for name in _MANIFEST_COLUMNS if name not in empty_columns]
    write_table(path, header, ([row.get(name) for name in header] for row in rows))


def _has_file_paths(row: TableRow) -> bool:
    return not all(is_missing_value(row[column]) for column in _PATH_COLUMNS)


def _is_treatment_row(row: TableRow) -> bool:
    return not (
        _has_file_paths(row) or volume_table.has_volumes(row) or is_missing_value(row["treatment"])
    )


def _parse_day_zero(rows: Sequence[TableRow], date_parser: DateParser) -> datetime.date | None:
    day_zero = None
    for row in rows:
        date = date_parser(row, "day_zero")
        if date and day_zero and date != day_zero:
            raise CellError(
                row, "day_zero", f"contradicts {day_zero} in an earlier row. Correct one of them."
            )
        day_zero = day_zero or date
    return day_zero


def _read_patient(
    rows: Sequence[TableRow],
    path: Path,
    date_parser: DateParser,
    problems: list[Problem],
    *,
    is_volume_table: bool,
) -> CohortPatient | None:
    patient_id = rows[0]["patient"]
    try:
        day_zero = _parse_day_zero(rows, date_parser)
    except CellError as error:
        problems.append(
            Problem(patient_id, None, error.reason, f"{error} {patient_id} is excluded.")
        )
        return None

    treatment_rows = [row for row in rows if _is_treatment_row(row)]
    visit_rows = [row for row in rows if not _is_treatment_row(row)]
    problems += check_patient_sheets(visit_rows)
    problems += [
        _report_treatment_in_scan_row(row)
        for row in visit_rows
        if not is_missing_value(row["treatment"])
    ]
    sessions: Sequence[tuple[str, SessionFiles | VolumeRow]]
    if is_volume_table:
        sessions = volume_table.read_measurements(visit_rows, path, date_parser, problems)
    else:
        sessions = _read_sessions(visit_rows, path.parent.resolve(), date_parser, problems)
    patient = build_patient(patient_id, sessions, problems, day_zero)
    names = {row["visit"] for row in visit_rows}
    visits = (replace(v, is_manifest_row=True, is_named=v.name in names) for v in patient.visits)
    patient = replace(patient, visits=tuple(visits))
    patient = volume_table.add_implied_surgeries(
        apply_treatment_rows(patient, treatment_rows, date_parser, problems)
    )
    return apply_split_rows(patient, rows, problems)


def _read_sessions(
    rows: Sequence[TableRow], base_directory: Path, date_parser: DateParser, problems: list[Problem]
) -> list[NamedSession]:
    sessions: dict[str, SessionFiles] = {}
    for row_number, row in enumerate(rows, start=1):
        name = row["visit"]
        try:
            files = _read_session_files(row, base_directory, date_parser)
            if not name:
                can_use_directory_name = row["folder"] and files.directory.name not in sessions
                name = files.directory.name if can_use_directory_name else f"visit-{row_number}"
            if name in sessions or any(
                _have_same_files(files, earlier_files) for earlier_files in sessions.values()
            ):
                message = (
                    f"{row.location} repeats an earlier visit's name or files, so it is excluded."
                )
                problems.append(Problem(row["patient"], name, "duplicate-visit", message))
                continue
        except InputError as error:
            reason = error.reason if isinstance(error, CellError) else "unusable-visit"
            message = str(error) if isinstance(error, CellError) else f"{row.location}: {error}"
            problems.append(Problem(row["patient"], name or None, reason, message))
            continue
        sessions[name] = replace(files, rank=parse_rank_from_name(name))
    return list(sessions.items())


def _report_treatment_in_scan_row(row: TableRow) -> Problem:
    message = (
        f"{row.location}: a visit row gives no start day for treatment {row['treatment']!r}, "
        "so the treatment is excluded. Put it in a separate row."
    )
    return Problem(row["patient"], row["visit"] or None, "bad-treatment", message)


def _have_same_files(first: SessionFiles, second: SessionFiles) -> bool:
    return (first.images, first.mask) == (second.images, second.mask)


def _read_session_files(
    row: TableRow, base_directory: Path, date_parser: DateParser
) -> SessionFiles:
    day, date = parse_day_cell(row, "day"), date_parser(row, "date")
    paths = {
        name: _parse_path_cell(row, name, base_directory)
        for name in _PATH_COLUMNS
        if not is_missing_value(row[name])
    }
    if not paths:
        raise CellError(
            row, "folder", "is missing. Give a directory or a file path.", reason="no-folder"
        )
    directory = paths.pop("folder", None)
    if directory and not paths.keys() & set(SEQUENCES):
        files = find_session(directory)
        if paths.get(MASK_ROLE, files.mask) != files.mask:
            skipped = tuple(path for path in files.skipped if path != paths[MASK_ROLE])
            files = replace(
                files, mask=paths[MASK_ROLE], scheme=None, mask_naming_digest="", skipped=skipped
            )
            files = replace(files, has_own_directory=False)
    else:
        files = _build_session_from_paths(paths, directory)

    if day is not None or date is not None:
        files = replace(files, day=day, date=date)
    scheme = files.scheme or (infer_scheme_from_path(files.mask) if files.mask else None)
    if not is_missing_value(row["labels"]):
        scheme = LabelScheme.from_string(row["labels"]).name
    if same_patient := parse_choice_cell(row, "same_patient", _BOOLEAN_ALIASES):
        files = replace(files, same_patient=same_patient == "yes")
    return replace(
        files, scheme=scheme, mask_naming_digest=row["source"] or files.mask_naming_digest
    )


def _build_session_from_paths(paths: Mapping[str, Path], directory: Path | None) -> SessionFiles:
    volume_paths = list_volume_files(directory) if directory else []
    return SessionFiles(
        directory=directory or next(iter(paths.values())).parent,
        images={name: paths[name] for name in SEQUENCES if name in paths},
        mask=paths.get(MASK_ROLE),
        skipped=tuple(path for path in volume_paths if path not in paths.values()),
        has_own_directory=False,
    )


def _parse_path_cell(row: TableRow, column: str, base_directory: Path) -> Path:
    path_exists = os.path.exists if column == "folder" else os.path.isfile  # It may be a ZIP file.
    path = Path(os.path.normpath(base_directory / row[column]))
    if path_exists(path):
        return path
    kind = "folder" if column == "folder" else "file"
    detail = (
        f"is not a {'directory' if column == 'folder' else 'file'}. Give an absolute path, or "
        f"one relative to {base_directory}."
    )
    raise CellError(row, column, detail, reason=f"no-{kind}")


def _iterate_patient_rows(
    patient: CohortPatient, base_directory: Path
) -> Iterator[dict[str, Cell]]:
    patient_cells: dict[str, Cell] = {
        "patient": patient.id,
        "split": patient.split,
        "origin": patient.origin,
        "day_zero": patient.day_zero,
    }
    for visit in patient.visits:
        files = visit.input
        assert isinstance(files, SessionFiles)  # `write_manifest` rejects the other layouts.
        paths = {} if files.study else dict(files.images)
        paths |= {MASK_ROLE: files.mask} if files.mask else {}
        if files.study or files.skipped or {p.parent for p in paths.values()} != {files.directory}:
            paths["folder"] = files.directory
        yield {
            **patient_cells,
            "visit": visit.name,
            # Omit the day of a dated visit, so that an edited date cannot contradict it.
            "day": None if files.date else visit.day,
            "date": files.date,
            **{
                column: _format_relative_path(path, base_directory)
                for column, path in paths.items()
            },
            "labels": files.scheme,
            "source": files.mask_naming_digest,
            "same_patient": "yes" if files.same_patient else None,
        }
    for treatment in patient.treatments:
        yield {
            **patient_cells,
            "treatment": treatment.kind,
            "day": treatment.day,
            "end_day": treatment.end_day,
            "note": treatment.note,
            "same_day_scan": treatment.same_day_scan,
        }


def _format_relative_path(path: Path, base_directory: Path) -> str:
    """Return `path` relative to `base_directory`, or absolute if they share only the root."""
    path = path.absolute()
    common_ancestors = [
        directory
        for directory in (base_directory, *base_directory.parents)
        if path.is_relative_to(directory)
    ]
    return Path(
        os.path.relpath(path, base_directory) if len(common_ancestors) > 1 else path
    ).as_posix()
