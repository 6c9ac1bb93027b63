"""Layout detection and loading of a cohort from a directory, a manifest or a store."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.manifest import read_manifest
from twin.cohort.readers import lumiere, mu_glioma_post, volume_table
from twin.cohort.readers.directories import PatientDirectory, find_patient_directories, read_patient
from twin.cohort.readers.store import read_store_cohort
from twin.cohort.readers.table_checks import check_identifier_case
from twin.cohort.readers.treatments import apply_treatment_table
from twin.cohort.splits import apply_split_table, find_split_leaks
from twin.cohort.types import Cohort, Problem
from twin.core.errors import InputError
from twin.core.tables import TABLE_SUFFIXES

_MU_GLIOMA_POST_LAYOUT = "mu-glioma-post"
# The prefixes of the patient IDs and of the visit names in each public collection.
_NAME_PREFIXES_BY_LAYOUT: dict[str, tuple[str, str | tuple[str, ...]]] = {
    _MU_GLIOMA_POST_LAYOUT: ("patientid_", "timepoint_"),
    "lumiere": ("patient-", "week-"),
    "brats": ("brats", "brats"),
    "bids": ("sub-", ("ses-", "sub-")),
}
_WORKBOOK_SEARCH_PARENT_COUNT = 2
_UNDATED_REASONS = {"days-run-backwards", "days-and-dates-mixed", "day-contradicts-date"}


def read_cohort(path: Path, *, splits: Path | None = None, volumes_suffice: bool = False) -> Cohort:
    """Discover the patients, visits, days and treatments at `path`, without reading voxels.

    Args:
        path: A cohort directory, a patient directory, a manifest, a volume table or a store.
        splits: A table that replaces the cohort's own splits.
        volumes_suffice: Whether to accept a volume table, which has no images.

    Returns:
        The cohort. Its `problems` list every input that was excluded or is incomplete.

    Raises:
        InputError: If `path` is missing or has no usable visit, or a metadata file is invalid.
    """
    path = Path(os.path.normpath(path.absolute()))
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a cohort directory, or a manifest.")
    cohort = read_store_cohort(path) or (
        _read_cohort_directory(path) if path.is_dir() else read_manifest(path)
    )
    if cohort.layout == volume_table.VOLUME_TABLE_LAYOUT:
        if not volumes_suffice:
            raise InputError(
                f"{path} is a volume table without images, which only `twin replay` and "
                "`twin calibrate` can "
                "use. Give a cohort directory, or a manifest that lists their files."
            )
        cohort = _add_workbook_treatments(cohort, path.parent)
    cohort = _drop_empty_patients(cohort, path)
    if splits is not None:
        cohort = _drop_empty_patients(apply_split_table(cohort, splits), path)
    return replace(
        cohort,
        problems=(
            *cohort.problems,
            *_report_missing_fields(cohort),
            *find_split_leaks(cohort.patients),
        ),
    )


def _read_cohort_directory(root: Path) -> Cohort:
    problems: list[Problem] = []
    patient_directories = find_patient_directories(root, problems)
    if not patient_directories:
        return Cohort("folders", (), tuple(problems))
    check_identifier_case((directory.id, str(directory.path)) for directory in patient_directories)
    layout = _detect_layout(patient_directories)
    # Metadata files are in the patients' parent directory, or in an ancestor of it up to `root`.
    # If `root` is a single patient's directory, they may also describe other patients.
    parent_directory = Path(
        os.path.commonpath([directory.path.parent for directory in patient_directories])
    )
    is_complete = parent_directory.is_relative_to(root)
    search_directories = [
        p for p in (parent_directory, *parent_directory.parents) if p.is_relative_to(root)
    ] or [root, parent_directory]
    ancestors = search_directories[-1].parents[:_WORKBOOK_SEARCH_PARENT_COUNT]

    if layout == _MU_GLIOMA_POST_LAYOUT:
        rows = mu_glioma_post.find_workbook([*search_directories, *ancestors], problems)
        if rows is None:
            message = (
                f"{parent_directory} and its parent directories contain no clinical workbook, "
                "so the scan days and treatments are unknown. "
                "Put MU-Glioma-Post_ClinicalData*.xlsx there."
            )
            problems.append(Problem(None, None, "no-workbook", message))
        patients = mu_glioma_post.read_workbook_patients(
            patient_directories, rows or {}, problems, is_complete=is_complete
        )
    else:
        patients = [read_patient(directory, problems) for directory in patient_directories]

    cohort = Cohort(layout, tuple(patients), tuple(problems), _is_simulated(search_directories))
    if table_path := _find_metadata_file(search_directories, "treatments", TABLE_SUFFIXES):
        cohort = apply_treatment_table(cohort, table_path, is_complete=is_complete)
    if layout == "lumiere":
        cohort = lumiere.add_rated_operations(cohort, [*search_directories, *ancestors])
    if table_path := _find_metadata_file(search_directories, "splits", TABLE_SUFFIXES):
        cohort = apply_split_table(cohort, table_path, is_complete=is_complete)
    return cohort


def _add_workbook_treatments(cohort: Cohort, directory: Path) -> Cohort:
    """Add the treatments of the workbook in `directory` to an MU-Glioma-Post volume table."""
    prefix, _ = _NAME_PREFIXES_BY_LAYOUT[_MU_GLIOMA_POST_LAYOUT]
    if not any(patient.id.casefold().startswith(prefix) for patient in cohort.patients):
        return cohort
    problems = list(cohort.problems)
    rows = mu_glioma_post.find_workbook([directory], problems) or {}
    patients = tuple(
        mu_glioma_post.add_workbook_treatments(patient, rows) for patient in cohort.patients
    )
    return replace(cohort, patients=patients, problems=tuple(problems))


def _detect_layout(patient_directories: Sequence[PatientDirectory]) -> str:
    for layout, (patient_prefix, visit_prefix) in _NAME_PREFIXES_BY_LAYOUT.items():
        match_count = sum(
            directory.id.casefold().startswith(patient_prefix)
            and directory.visits[0].name.casefold().startswith(visit_prefix)
            for directory in patient_directories
        )
        if match_count > len(patient_directories) / 2:
            return layout
    return "folders"


def _find_metadata_file(
    search_directories: Sequence[Path], stem: str, suffixes: Sequence[str]
) -> Path | None:
    names = {stem + suffix for suffix in suffixes}
    for directory in search_directories:
        matches = sorted(path for path in directory.glob("*.*") if path.name.casefold() in names)
        if len(matches) > 1:
            raise InputError(
                f"{directory} contains both {matches[0].name} and {matches[1].name}. Remove one."
            )
        if matches:
            return matches[0]
    return None


def _is_simulated(search_directories: Sequence[Path]) -> bool:
    path = _find_metadata_file(search_directories, "cohort", [".json"])
    if path is None:
        return False
    remedy = 'Write it as in {"simulated": true}.'
    try:
        metadata = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). {remedy}") from error
    simulated = metadata.get("simulated", False) if isinstance(metadata, dict) else False
    if not isinstance(simulated, bool):
        raise InputError(f'{path}: "simulated" must be true or false; got {simulated!r}. {remedy}')
    return simulated


def _drop_empty_patients(cohort: Cohort, path: Path) -> Cohort:
    patients = tuple(patient for patient in cohort.patients if patient.visits)
    if not patients:
        causes = sorted(cohort.problems, key=lambda problem: problem.is_unread_input)
        cause = (
            causes[0].message
            if causes
            else "Arrange the files as PATIENT/VISIT/t1c.nii.gz, or list the files in a manifest."
        )
        raise InputError(f"{path} contains no usable visit. {cause}")
    exclusions = (
        Problem(
            patient.id, None, "no-visits", f"{patient.id} has no usable visit, and is excluded."
        )
        for patient in cohort.patients
        if not patient.visits
    )
    return replace(cohort, patients=patients, problems=(*cohort.problems, *exclusions))


def _report_missing_fields(cohort: Cohort) -> Iterator[Problem]:
    """Yield a problem for each included patient or visit that lacks a split, day or mask."""
    if any(patient.split for patient in cohort.patients):
        for patient_id in (patient.id for patient in cohort.patients if not patient.split):
            message = f"{patient_id} has no split, unlike other patients. Assign it a split."
            yield Problem(patient_id, None, "no-split", message)

    reported_visits = {
        (p.patient, p.visit) for p in cohort.problems if p.reason in _UNDATED_REASONS
    }
    visits = [(patient, visit) for patient in cohort.patients for visit in patient.visits]
    has_any_day = any(visit.day is not None for _, visit in visits)
    has_any_mask = any(visit.has_mask for _, visit in visits)
    day_source = (
        "its row"
        if cohort.layout == volume_table.VOLUME_TABLE_LAYOUT
        else "session.json or in a manifest"
    )
    for patient, visit in visits:
        needs_day = (has_any_day or len(patient.visits) > 1) and (
            patient.id,
            visit.name,
        ) not in reported_visits
        if visit.day is None and needs_day:
            message = (
                f"{patient.id}, {visit.name} has no day, so its intervals are unknown. Give one "
                f"in {day_source}."
            )
            yield Problem(patient.id, visit.name, "no-day", message)
        if not visit.has_mask and has_any_mask:
            message = f"{patient.id}, {visit.name} has no mask, so the observer must label it."
            yield Problem(patient.id, visit.name, "no-mask", message)
