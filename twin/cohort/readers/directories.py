"""Discovery of sessions in a directory tree, and their grouping by patient."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from twin.cohort.readers.patients import NamedSession, build_patient
from twin.cohort.types import CohortPatient, Problem
from twin.core.errors import InputError
from twin.observers.dicom.archive import (
    MAX_DIRECTORY_DEPTH,
    contains_dicom,
    find_first_dicom,
    is_zip,
)
from twin.observers.session.directory_listing import (
    iterate_subdirectories,
    list_directory,
    list_subdirectories,
    list_volume_files,
)
from twin.observers.session.discovery import contains_session, find_session
from twin.observers.session.filenames import parse_date_from_name
from twin.stores.catalog import make_natural_sort_key

# This allows two wrapper directories, a group such as HGG, the patient and the visit.
_MAX_SEARCH_DEPTH = 5
_IGNORED_DIRECTORY_PATTERN = re.compile(r".*\.zarr|derivatives|sourcedata|code")
_BRATS_VISIT_PATTERN = re.compile(r"(BraTS-[A-Z]+-\d+|BraTSReg_\d+)[-_][\d_]+", re.IGNORECASE)
_PATIENT_NAME_PATTERN = re.compile(
    r"(patient|patientid|subject|case|pat|pt|p)[-_ ]*\d|sub-", re.IGNORECASE
)
_VISIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])((time_?point|tp|session|visit|day|week|month|fu)[-_ ]*\d|ses-|baseline|follow"
    r"|(pre|post)[-_ ]?op|\d{4}-\d\d-\d\d)|^v\d+$",
    re.IGNORECASE,
)

# Names of the intermediate directories between a visit and its series on discs and in archives.
_WRAPPER_DIRECTORY_PATTERN = re.compile(
    r"dicom\w*|dcm|images?|scans|(st|se|series)[-_ ]?\d+", re.IGNORECASE
)


@dataclass(frozen=True)
class PatientDirectory:
    """A patient's session paths.

    `path` is the directory that contains them, or the first session if the patient has none.
    """

    id: str
    path: Path
    visits: list[Path]


def find_patient_directories(root: Path, problems: list[Problem]) -> list[PatientDirectory]:
    """Return the patients under `root` in natural order. Append exclusions to `problems`."""
    sessions_by_parent: dict[Path, list[Path]] = {}
    for session in _iterate_sessions(root, 0, problems):
        sessions_by_parent.setdefault(session.parent, []).append(session)

    patients_by_id: dict[str, PatientDirectory] = {}
    for parent, sessions in sessions_by_parent.items():
        for patient in _group_sessions_by_patient(parent, sessions, root):
            existing = patients_by_id.setdefault(patient.id, patient)
            if existing is patient:
                continue
            is_loose_visit = _get_session_name(patient.path) != patient.id
            if is_loose_visit and patient.path.name not in (
                visit.name for visit in existing.visits
            ):
                existing.visits.append(patient.path)
                continue
            message = f"{patient.path} is excluded: {existing.path} has the same name. Rename one."
            problems.append(Problem(patient.id, None, "duplicate-patient", message))
    problems += _report_empty_directories(root, list(patients_by_id.values()))
    return sorted(patients_by_id.values(), key=lambda patient: make_natural_sort_key(patient.id))


def read_sessions(patient: PatientDirectory, problems: list[Problem]) -> list[NamedSession]:
    """Return the usable sessions in natural name order. Append the others to `problems`."""
    sessions = []
    for directory in sorted(patient.visits, key=lambda visit: make_natural_sort_key(visit.name)):
        try:
            sessions.append((_get_session_name(directory), find_session(directory)))
        except InputError as error:
            problems.append(
                Problem(patient.id, _get_session_name(directory), "unusable-visit", str(error))
            )
    return sessions


def read_patient(patient: PatientDirectory, problems: list[Problem]) -> CohortPatient:
    """Read the sessions of `patient` into a timeline. Append exclusions to `problems`."""
    sessions = read_sessions(patient, problems)
    # Undated visits sort last, because a name does not order them relative to dated ones.
    sessions.sort(key=lambda session: session[1].day is None and session[1].date is None)
    return build_patient(patient.id, sessions, problems)


def _list_data_directories(directory: Path) -> list[Path]:
    return [
        child
        for child in list_subdirectories(directory)
        if not _IGNORED_DIRECTORY_PATTERN.fullmatch(child.name)
    ]


def _get_session_name(session: Path) -> str:
    return session.stem if is_zip(session) else session.name


def _is_visit_name(name: str) -> bool:
    return bool(_VISIT_NAME_PATTERN.search(name) or parse_date_from_name(name))


def _is_patient_name(name: str) -> bool:
    return bool(_PATIENT_NAME_PATTERN.match(name)) or _is_brats_case_name(name)


def _is_brats_case_name(name: str) -> bool:
    return name.casefold().startswith("brats")


def _iterate_sessions(directory: Path, depth: int, problems: list[Problem]) -> Iterator[Path]:
    try:
        children = _list_data_directories(directory)
        zip_paths = find_zipped_sessions(directory)
        if _is_dicom_session(directory, zip_paths, depth):
            yield directory
            return
        if contains_session(directory):
            if not any(map(_is_patient_or_visit, children)):
                yield directory
                return
            message = (
                f"{directory} contains both subdirectories and images, so the images are excluded. "
                "If they are a visit, move them to their own directory."
            )
            problems.append(Problem(None, None, "loose-images", message))
    except InputError as error:
        problems.append(Problem(None, None, "unreadable-folder", str(error)))
        return
    yield from zip_paths
    for child in children if depth < _MAX_SEARCH_DEPTH else ():
        yield from _iterate_sessions(child, depth + 1, problems)


def _is_dicom_session(directory: Path, zip_paths: list[Path], depth: int) -> bool:
    has_visit_name = _is_visit_name(directory.name)
    if zip_paths:  # A single ZIP file marks a visit's directory, unless it is a patient's.
        is_visit_directory = has_visit_name or (depth > 1 and not _is_patient_name(directory.name))
        return is_visit_directory and len(zip_paths) == 1 and not _is_visit_name(zip_paths[0].stem)
    return is_single_study_directory(directory, has_visit_name=has_visit_name)


def _is_patient_or_visit(directory: Path) -> bool:
    has_matching_name = _is_visit_name(directory.name) or _is_patient_name(directory.name)
    return has_matching_name and any(
        map(contains_session, [directory, *_list_data_directories(directory)])
    )


def _group_sessions_by_patient(
    parent: Path, sessions: list[Path], root: Path
) -> Iterator[PatientDirectory]:
    """Group sibling sessions as one patient's visits, or by the patient ID in each name."""
    if _are_visits_of_one_patient(parent, sessions, root):
        yield PatientDirectory(parent.name, parent, sessions)
        return
    for session in sessions:
        name = _get_session_name(session)
        yield PatientDirectory(_parse_patient_id(name) or name, session, [session])


def _parse_patient_id(name: str) -> str | None:
    """Return the patient ID in a name such as BraTS-GLI-00005-100 or P12_day90, or None."""
    if brats_match := _BRATS_VISIT_PATTERN.fullmatch(name):
        return brats_match[1]
    visit_match = _VISIT_NAME_PATTERN.search(name)
    prefix = name[: visit_match.start()].rstrip("-_ ") if visit_match else ""
    return prefix if re.match(r"[^\W\d].*\d", prefix) else None


def _are_visits_of_one_patient(parent: Path, sessions: list[Path], root: Path) -> bool:
    names = [_get_session_name(session) for session in sessions]
    if any(map(_is_brats_case_name, names)):
        return False
    if _PATIENT_NAME_PATTERN.match(parent.name):
        return True
    if any(_is_patient_name(name) and not name.startswith(parent.name) for name in names):
        return False
    is_below_root = root in parent.parents
    if any(map(_is_visit_name, names)):
        return is_below_root or not all(map(_parse_patient_id, names))
    # Default: children of `root` are patients, as is a directory whose name prefixes its files.
    return is_below_root and not all(
        any(file.name.startswith(session.name) for file in list_volume_files(session))
        for session in sessions
    )


def _report_empty_directories(root: Path, patients: list[PatientDirectory]) -> Iterator[Problem]:
    """Yield a problem for each directory without a scan whose siblings are visits or patients."""
    visits = [visit for patient in patients for visit in patient.visits]
    used_directories = {directory for visit in visits for directory in (visit, *visit.parents)}
    patient_id_by_path = {patient.path: patient.id for patient in patients}
    parents = dict.fromkeys(path.parent for p in patients for path in (p.path, *p.visits))
    for parent in parents:
        for directory in _list_data_directories(parent) if parent.is_relative_to(root) else ():
            if directory not in used_directories:
                patient_id = patient_id_by_path.get(parent)
                yield Problem(
                    patient_id or directory.name,
                    directory.name if patient_id else None,
                    "no-images",
                    f"{directory} contains no MRI sequence and no mask, so it is excluded.",
                )


def find_zipped_sessions(directory: Path) -> list[Path]:
    """Return the ZIP files in `directory` that are DICOM sessions."""

    def is_zipped_session(path: Path) -> bool:
        try:
            return contains_dicom(path)
        except InputError:
            # An unreadable ZIP file beside directories is taken as their source archive.
            # Otherwise it is a session, whose error is reported later.
            return not list_subdirectories(directory)

    return [path for path in list_directory(directory) if is_zip(path) and is_zipped_session(path)]


def is_single_study_directory(directory: Path, *, has_visit_name: bool) -> bool:
    """Return whether `directory` is the session directory of a single DICOM study.

    The directory of a patient with one visit also contains one study. `has_visit_name` rules that
    case out.
    """
    study_digests, branches = set(), set()
    for subdirectory in itertools.chain(
        [directory], iterate_subdirectories(directory, MAX_DIRECTORY_DEPTH)
    ):
        if list_volume_files(subdirectory):
            return False
        if dicom_file := find_first_dicom(subdirectory):
            from twin.observers.dicom.headers import (
                read_study_digest,  # Imported here: NIfTI input does not need pydicom.
            )

            study_digests.add(read_study_digest(dicom_file))
            branches.add(next(iter(subdirectory.relative_to(directory).parts), ""))
            if len(study_digests - {None}) > 1 and not has_visit_name:
                return False
    if len(branches) != 1:
        return bool(branches)
    (branch,) = branches
    return has_visit_name or not branch or bool(_WRAPPER_DIRECTORY_PATTERN.fullmatch(branch))
