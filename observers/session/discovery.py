"""Discover a session's files. This module reads no voxels and imports no slow library."""

import datetime
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from twin.core.errors import InputError
from twin.core.hashing import compute_file_digest
from twin.core.scan import SEQUENCES
from twin.observers.dicom.archive import MAX_DIRECTORY_DEPTH, contains_dicom, is_zip, list_members
from twin.observers.dicom.series import SERIES_OVERRIDE_REMEDY, DicomStudy, SeriesOverrides
from twin.observers.formats.label_schemes import infer_scheme_from_path
from twin.observers.session.acquisition_sidecar import refine_roles
from twin.observers.session.directory_listing import (
    NIFTI_SUFFIX_PATTERN,
    VOLUME_SUFFIX_PATTERN,
    iterate_subdirectories,
    list_directory,
    list_subdirectories,
    list_volume_files,
)
from twin.observers.session.filenames import (
    BRAIN_MASK_ROLE,
    FILE_ROLES,
    MASK_ROLE,
    choose_preferred_image,
    classify_filename,
    parse_date_from_name,
    parse_day_from_name,
    parse_rank_from_name,
    read_bids_date,
    resolve_t1_flair,
)
from twin.observers.session.sidecar import SIDECAR_FILENAME, ExportMetadata, read_sidecar

EXPORTED_LABELS_FILENAME = "labels.nii.gz"
_FILE_NAMING_REMEDY = (
    f"Name the files {', '.join(FILE_ROLES)} (.nii or .nii.gz), or say which is which in "
    f"{SIDECAR_FILENAME}, "
    'as in {"files": {"t1c": "scan7.nii.gz", "t2w": null}}.'
)


@dataclass(frozen=True)
class SessionFiles:
    """The input files of one visit.

    Attributes:
        images: The path of each sequence. If `study` is set, these are only display names, such as
            "visit/series 9".
        scheme: The name of the mask's label scheme, if session.json or its path gives one.
        rank: The sort key for visits with the same day or with none.
        mask_naming_digest: A digest of the mask's file name pattern, which is equal for masks from
            one tool or collection.
        skipped: The unused volume files.
        has_own_directory: False if a manifest lists the files, so visits may share `directory`.
        stated_time: The `day` and `date` of the session itself, before a cohort overrides them.
        overridden_checks: The quality checks whose failure the user accepts.
    """

    directory: Path
    images: Mapping[str, Path]
    mask: Path | None = None
    scheme: str | None = None
    day: int | None = None
    date: datetime.date | None = None
    rank: int = 0
    mask_naming_digest: str = ""
    skipped: tuple[Path, ...] = ()
    has_own_directory: bool = field(default=True, compare=False)
    study: DicomStudy | None = None
    same_patient: bool = False
    overridden_checks: tuple[str, ...] = ()
    export: ExportMetadata | None = field(default=None, compare=False)
    stated_time: tuple[int | None, datetime.date | None] = field(
        default=(None, None), compare=False
    )

    @property
    def brain_masks(self) -> list[Path]:
        """The brain masks in `skipped`. They are used only if an image has a skull."""
        return [
            path
            for path in self.skipped
            if classify_filename(NIFTI_SUFFIX_PATTERN.sub("", path.name)) == BRAIN_MASK_ROLE
        ]

    @property
    def paths(self) -> list[Path]:
        return list(self.paths_by_role.values())

    @property
    def paths_by_role(self) -> dict[str, Path]:
        """The path of each sequence, and of "mask" if there is one."""
        return {**self.images, **({MASK_ROLE: self.mask} if self.mask else {})}

    @property
    def location(self) -> Path:
        """The resolved path that identifies this session among others."""
        return (self.directory if self.has_own_directory else self.paths[0]).resolve()

    @property
    def cache_key_parts(self) -> list[object]:
        """Metadata that changes whenever the session does. No voxel is read."""
        selected = self.study.selected_series.values() if self.study else ()
        slice_paths = dict.fromkeys(member.path for series in selected for member in series.members)
        files = stat_paths((*self.paths, *self.brain_masks, *slice_paths))
        roles = [[role, path.name] for role, path in self.images.items()]
        settings = [self.scheme, self.mask_naming_digest, self.day, self.rank]
        return [roles, files, *settings, *self.overridden_checks]

    def without_images(self) -> SessionFiles:
        return replace(self, images={}, study=None, skipped=(*self.skipped, *self.images.values()))


def find_session(source_path: Path, overrides: SeriesOverrides | None = None) -> SessionFiles:
    """Classify a visit's files or series, and read its day, date and label scheme if stated.

    Args:
        source_path: A directory of NIfTI or DICOM files, or a zip archive of DICOM files.
        overrides: DICOM series numbers, which take precedence over those in session.json.

    Raises:
        InputError: If `source_path` has no usable input, a file's role is ambiguous, or
            session.json is invalid.
    """
    if not (source_path.is_dir() or is_zip(source_path)):
        problem = "is a file" if source_path.exists() else "does not exist"
        raise InputError(
            f"{source_path} {problem}. Give the directory that holds one visit's NIfTI or DICOM "
            "files, or a zip of DICOM."
        )
    visit_directory = _get_visit_directory(source_path)
    sidecar = read_sidecar(source_path)
    roles = resolve_t1_flair(refine_roles(_classify_files(source_path)))
    explicit_paths = dict(sidecar.files)
    if sidecar.export and MASK_ROLE not in explicit_paths:
        explicit_paths[MASK_ROLE] = _find_corrected_mask(source_path, sidecar.export, roles)
    selected = _select_files(source_path, roles, explicit_paths)
    skipped = {path: role for path, role in roles.items() if path not in selected.values()}
    omitted = dict.fromkeys(
        sequence for sequence in SEQUENCES if sidecar.files.get(sequence, sequence) is None
    )
    study = _find_study(source_path, selected, {**sidecar.series, **(overrides or {})}, omitted)
    if study:
        selected |= {
            role: source_path / series.name for role, series in study.selected_series.items()
        }
    else:
        _check_unclassified_files(source_path, {*selected, *sidecar.files}, skipped)
    if not selected:
        skipped_text = f", only {_join_filenames(skipped)}" if skipped else ""
        remedy = (
            "A zip must hold DICOM. Unpack a zip of NIfTI files first."
            if is_zip(source_path)
            else _FILE_NAMING_REMEDY
        )
        raise InputError(
            f"{source_path} holds no T1, T2 or FLAIR image and no tumour mask{skipped_text}. "
            f"{remedy}"
        )
    mask = selected.get(MASK_ROLE)
    day, date = sidecar.day, sidecar.date
    if day is None and date is None:
        day = parse_day_from_name(visit_directory.name)
        # A day in the name takes precedence, because anonymisation may shift the study date.
        study_date = study.date if study and day is None else None
        date = (
            study_date
            or read_bids_date(visit_directory)
            or parse_date_from_name(visit_directory.name)
        )
    return SessionFiles(
        directory=source_path,
        images={sequence: selected[sequence] for sequence in SEQUENCES if sequence in selected},
        mask=mask,
        scheme=sidecar.scheme or (infer_scheme_from_path(mask) if mask else None),
        day=day,
        date=date,
        stated_time=(day, date),
        rank=parse_rank_from_name(visit_directory.name),
        mask_naming_digest=_compute_mask_naming_digest(mask, visit_directory) if mask else "",
        skipped=tuple(skipped),
        export=sidecar.export,
        study=study,
        same_patient=sidecar.same_patient,
        overridden_checks=sidecar.override_checks,
    )


def contains_session(directory: Path) -> bool:
    """Return whether `directory` appears to be one session. `find_session` may still reject it."""
    roles = set(_classify_files(directory).values())
    if roles.intersection(FILE_ROLES) or (directory / SIDECAR_FILENAME).is_file():
        return True
    # An unclassified file beside patient directories does not make a cohort a session.
    return not list_subdirectories(directory) and (None in roles or contains_dicom(directory))


def stat_paths(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Return the path, size in bytes and modification time in ns of each path that exists."""
    # A missing file is reported by the loader.
    return [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()
    ]


def _find_corrected_mask(
    directory: Path, export: ExportMetadata, roles: Mapping[Path, str | None]
) -> Path | None:
    """Return the mask saved in an export's `directory` since the export, else the exported one."""
    exported = directory / EXPORTED_LABELS_FILENAME
    unmodified = exported if compute_file_digest(exported) == export.sha256 else None
    candidates = [
        path for path, role in roles.items() if role in (MASK_ROLE, None) and path != unmodified
    ]
    if len(candidates) > 1:
        raise InputError(
            f"{directory} holds {len(candidates)} files that may be the corrected labels: "
            f"{_join_filenames(candidates)}. Keep one, and move the others away."
        )
    return candidates[0] if candidates else unmodified


def _find_study(
    directory: Path, selected: Collection[str], overrides: SeriesOverrides, omitted: SeriesOverrides
) -> DicomStudy | None:
    """Return the DICOM study. None if there is no DICOM, or NIfTI images are present."""
    if set(selected) - {MASK_ROLE} or not any(
        map(contains_dicom, _iterate_dicom_candidates(directory))
    ):
        if overrides:
            raise InputError(
                f"{directory} is not read as DICOM, so it has no series to choose from. Remove "
                f"--series, or the series key of {SIDECAR_FILENAME}."
            )
        return None
    from twin.observers.dicom.selection import find_study  # Imports pydicom.

    if MASK_ROLE not in selected:
        _check_no_zipped_mask(directory)
    study = find_study(directory, {**omitted, **overrides})
    if study.selected_series:
        return study
    if selected and not study.skipped:  # The only DICOM is the mask's DICOM-SEG.
        return None
    detail = (
        f"only {', '.join(study.skipped)}. {SERIES_OVERRIDE_REMEDY}"
        if study.skipped
        else "nor any MR. Export the visit's MR series."
    )
    raise InputError(f"{directory} holds no T1, T2 or FLAIR series, {detail}")


def _check_no_zipped_mask(directory: Path) -> None:
    """Reject a mask inside a zip, which would otherwise be ignored in favour of an observer."""
    names = (Path(member.entry).name for member in list_members(directory) if member.entry)
    if any(
        VOLUME_SUFFIX_PATTERN.search(name)
        and classify_filename(VOLUME_SUFFIX_PATTERN.sub("", name)) == MASK_ROLE
        for name in names
    ):
        raise InputError(
            f"{directory} has a tumour mask inside a zip, where only DICOM is read. Unpack the "
            "zip, or put the mask beside it in a directory."
        )


def _iterate_dicom_candidates(directory: Path) -> Iterator[Path]:
    for candidate in itertools.chain(
        [directory], iterate_subdirectories(directory, MAX_DIRECTORY_DEPTH)
    ):
        yield candidate
        yield from filter(is_zip, list_directory(candidate))


def _get_visit_directory(directory: Path) -> Path:
    """Return the path whose name identifies the visit. Symlinks are not resolved."""
    directory = Path(os.path.normpath(directory.absolute()))
    if is_zip(directory):
        return directory.with_suffix("")
    return directory.parent if directory.name == "anat" else directory


def _classify_files(directory: Path) -> dict[Path, str | None]:
    visit_directory = _get_visit_directory(directory)
    directory_names = (visit_directory.parent.name, visit_directory.name)
    return {
        path: classify_filename(VOLUME_SUFFIX_PATTERN.sub("", path.name), directory_names)
        for path in list_volume_files(directory)
    }


def _select_files(
    directory: Path, roles: Mapping[Path, str | None], explicit_paths: Mapping[str, Path | None]
) -> dict[str, Path]:
    selected = {role: path for role, path in explicit_paths.items() if path}
    unassigned = {path: role for path, role in roles.items() if path not in selected.values()}
    for role in (role for role in FILE_ROLES if role not in explicit_paths):
        candidates = [path for path in unassigned if unassigned[path] == role]
        readable_paths = [path for path in candidates if NIFTI_SUFFIX_PATTERN.search(path.name)]
        if role == MASK_ROLE and not readable_paths:
            readable_paths = [
                path for path in candidates if path.name.lower().endswith(".seg.nrrd")
            ]
        stems = [NIFTI_SUFFIX_PATTERN.sub("", path.name) for path in readable_paths]
        if stems and (preferred_index := choose_preferred_image(stems, role)) is not None:
            readable_paths = [readable_paths[preferred_index]]
        if len(readable_paths) > 1:
            raise InputError(
                f"{directory} holds {len(readable_paths)} candidates for {role}: "
                f"{_join_filenames(readable_paths)}. Keep "
                f"one, or choose in {SIDECAR_FILENAME}: "
                f'{{"files": {{"{role}": "{readable_paths[0].name}"}}}}. '
                "If they are different visits, give each its own directory."
            )
        if readable_paths:
            selected[role] = readable_paths[0]
        elif candidates:
            raise InputError(f"{candidates[0]} is not NIfTI. Convert it to .nii or .nii.gz.")
    return selected


def _check_unclassified_files(
    directory: Path, resolved_roles: Collection[str], skipped: Mapping[Path, str | None]
) -> None:
    """Raise `InputError` if a missing sequence may be in a subdirectory or unclassified file."""
    if not resolved_roles and (
        visit_directory := next(filter(list_volume_files, iterate_subdirectories(directory)), None)
    ):
        raise InputError(
            f"{directory} is not a visit: its volumes are in subdirectories. "
            f"Give one visit at a time, such as {_get_visit_directory(visit_directory)}."
        )
    missing = [sequence for sequence in SEQUENCES if sequence not in resolved_roles]
    unclassified = [path for path, role in skipped.items() if role is None]
    if missing and unclassified:
        raise InputError(
            f"{directory}: cannot tell from the name what is in {_join_filenames(unclassified)}, "
            f"and found no {', '.join(missing)}. {_FILE_NAMING_REMEDY}"
        )


def _compute_mask_naming_digest(mask: Path, visit_directory: Path) -> str:
    name = NIFTI_SUFFIX_PATTERN.sub("", mask.name).replace(visit_directory.name, "")
    pattern = re.sub(r"[\W\d_]", "", name.lower())
    return hashlib.sha256(pattern.encode()).hexdigest()[:8]


def _join_filenames(paths: Iterable[Path]) -> str:
    return ", ".join(path.name for path in paths)
