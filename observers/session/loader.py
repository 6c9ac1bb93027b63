"""Read a session's files into memory."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.resample import is_same_lattice
from twin.core.scan import SEQUENCES
from twin.observers.formats.label_map import LabelMap
from twin.observers.formats.nifti import align_qform_mask_to_sform, read_nifti
from twin.observers.preprocessing.brain_extraction import has_skull
from twin.observers.preprocessing.sanitization import (
    canonicalize_volume,
    fill_non_finite,
    sanitize_image,
)
from twin.observers.session.digests import compute_volume_digest
from twin.observers.session.discovery import EXPORTED_LABELS_FILENAME, SessionFiles
from twin.observers.session.filenames import FILE_ROLES
from twin.observers.session.types import Session


def load_session(files: SessionFiles) -> Session:
    """Read the images, the tumour mask and, if an image has a skull, the brain mask of `files`.

    Raises:
        InputError: If `files` has neither an image nor a mask, or a file cannot be read as one.
    """
    if not files.images and not files.mask:
        raise InputError(f"{files.directory} has neither an image nor a mask. Give at least one.")
    with ThreadPoolExecutor(len(FILE_ROLES)) as pool:
        image_futures = {
            sequence: pool.submit(_read_image, files, sequence)
            for sequence in SEQUENCES
            if sequence in files.images
        }
        mask_future = pool.submit(_read_label_map, files.mask, files) if files.mask else None
    images, grids, digests = {}, {}, {}
    for sequence, future in image_futures.items():
        images[sequence], grids[sequence], digests[sequence] = future.result()
    label_map = mask_future.result() if mask_future else None
    mask_grid = label_map.grid if label_map else None
    brain_mask = _read_brain_mask(files, images)
    dicom_series = files.study.selected_series if files.study else {}
    return Session(
        directory=files.directory,
        paths=files.paths_by_role,
        images=images,
        source_grid=mask_grid or next(iter(grids.values())),
        digests=digests,
        anchor=find_sequence_on_grid(images, mask_grid) if images else None,
        label_map=label_map,
        scheme=files.scheme if label_map else None,
        brain_mask=brain_mask,
        brain_mask_digest=compute_volume_digest(canonicalize_volume(brain_mask))
        if brain_mask
        else None,
        series_digests={
            sequence: series.digest
            for sequence, series in dicom_series.items()
            if sequence in images
        },
        is_contrast_inferred=bool(files.study and files.study.is_contrast_inferred),
        supplied_grids=grids,
        overridden_checks=files.overridden_checks,
        preprocessing=("converted from DICOM",) if dicom_series else (),
    )


def find_sequence_on_grid(images: Mapping[str, Volume], grid: Grid | None) -> str:
    """Return the first sequence on the lattice of `grid`, else the first of `images`."""
    matches = (name for name, image in images.items() if grid and is_same_lattice(image.grid, grid))
    return next(matches, next(iter(images)))


def _read_image(files: SessionFiles, sequence: str) -> tuple[Volume, Grid, str]:
    """Return the sanitized image, its grid as supplied, and its digest."""
    path = files.images[sequence]
    if files.study:
        from twin.observers.dicom.conversion import convert_series  # Imports dcm2niix.

        supplied = convert_series(files.study.selected_series[sequence], path)
    else:
        supplied = read_nifti(path)
    image = sanitize_image(supplied, path)
    return image, supplied.grid, compute_volume_digest(image)


def _read_label_map(path: Path, files: SessionFiles) -> LabelMap:
    volume, segment_names = _read_mask_volume(path, files)
    label_map = LabelMap.from_volume(volume, path)
    exported_path = files.directory / EXPORTED_LABELS_FILENAME
    if files.export and segment_names and exported_path.is_file():
        exported = LabelMap.from_volume(read_nifti(exported_path), exported_path)
        label_map = replace(label_map, exported_values=exported.values)
    return replace(label_map, segment_names=segment_names, is_correction=bool(files.export))


def _read_brain_mask(files: SessionFiles, images: Mapping[str, Volume]) -> Volume | None:
    paths = files.brain_masks
    if not (paths and any(map(has_skull, images.values()))):
        return None
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"{files.directory} holds {len(paths)} brain masks: {names}. Keep one.")
    volume, _ = _read_mask_volume(paths[0], files)
    data = fill_non_finite(volume.data, paths[0])
    # The values may be 0 and 1, 0 and 255, a probability, or FreeSurfer's stripped image.
    return Volume(data > min(data.max() / 2, 0.5), volume.grid)


def _read_mask_volume(path: Path, files: SessionFiles) -> tuple[Volume, dict[int, str]]:
    """Return the mask and its segment names, which only NRRD has."""
    if path.suffix.lower() == ".nrrd":
        from twin.observers.formats.nrrd import read_nrrd  # SimpleITK is slow to import.

        volume, segment_names = read_nrrd(path)
    else:
        volume, segment_names = read_nifti(path), {}
    if not files.study:
        volume = align_qform_mask_to_sform(volume, files.images.values())
    return volume, segment_names
