"""A cohort as HDF5, chunked so that a random patch costs a few small reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from scipy import ndimage

from twin.core.atomic_write import write_atomically
from twin.core.boxes import crop_with_padding
from twin.core.grid import Box
from twin.core.labels import REGIONS, Tissue, is_mostly_non_enhancing, make_tissue_mask
from twin.core.tissue_levels import TissueLevels

# Part of the cache's file name. Increment it when the layout changes.
CACHE_FORMAT = 2
CHUNK_SHAPE = (32, 32, 32)
# Holds one chunk per array. With less, HDF5 reads a patch row by row.
CHUNK_CACHE_BYTES = 300_000
LANDMARKS_PER_CLASS = 200


@dataclass(frozen=True, eq=False)
class TrainingVisit:
    """`images` is (x, y, z, sequence) in z-scores; both arrays cover the patient's whole brain.

    `newly_treated` is true if a treatment began, or a cavity appeared, since the previous visit.
    """

    name: str
    images: np.ndarray
    labels: np.ndarray
    day: int | None
    known: frozenset[Tissue]
    scan_digests: tuple[str, ...]
    newly_treated: bool


class CachedVisit:
    """A `TrainingVisit` whose voxels stay on disk. Reads are zero outside its `shape`."""

    def __init__(self, group: h5py.Group) -> None:
        self._images, self._labels = group["images"], group["labels"]
        self.name = str(group.attrs["name"])
        self.shape: tuple[int, ...] = self._labels.shape
        self.day = int(group.attrs["day"]) if "day" in group.attrs else None
        self.known = frozenset(map(Tissue, group.attrs["known"]))
        self.scan_digests = tuple(str(group.attrs["scan_digests"]).split())
        self.has_mri = bool(group.attrs["has_mri"])
        self.has_cavity = bool(group.attrs["has_cavity"])
        self.newly_treated = bool(group.attrs["newly_treated"])
        self.low_grade = bool(group.attrs["low_grade"])
        # Voxel indices to centre patches on, as many of a small class as of a large one.
        self.landmarks: np.ndarray = group["landmarks"][()]
        self.levels = TissueLevels(*group["levels"][()])
        self.lesion_centre: np.ndarray = group.attrs["lesion_centre"]
        self.core_radius_mm = float(group.attrs["core_radius_mm"])

    def read_images(self, box: Box) -> np.ndarray:
        return crop_with_padding(self._images, box)

    def read_labels(self, box: Box) -> np.ndarray:
        return crop_with_padding(self._labels, box)


def write_training_cache(path: Path, patients: Iterable[tuple[str, list[TrainingVisit]]]) -> None:
    """Write each patient ID's visits, in time order, to a new HDF5 file at `path`."""
    with (
        write_atomically(path, temporary_name=f"{path.name}.partial") as temporary_path,
        h5py.File(temporary_path, "w") as file,
    ):
        for patient_index, (patient_id, visits) in enumerate(patients):
            group = file.create_group(f"{patient_index:05d}")
            group.attrs["id"] = patient_id
            for visit_index, visit in enumerate(visits):
                _write_visit(group.create_group(f"{visit_index:04d}"), visit)


def read_training_cache(path: Path) -> dict[str, list[CachedVisit]]:
    """Return the visits of each patient who has any, in time order, by patient ID."""
    file = h5py.File(path, rdcc_nbytes=CHUNK_CACHE_BYTES)
    return {
        str(patient.attrs["id"]): [CachedVisit(visit) for visit in patient.values()]
        for patient in file.values()
        if len(patient)
    }


def _write_visit(group: h5py.Group, visit: TrainingVisit) -> None:
    chunk = tuple(map(min, CHUNK_SHAPE, visit.labels.shape, strict=True))
    for name, array in (("images", visit.images.astype(np.float16)), ("labels", visit.labels)):
        shape = array.shape
        dataset = group.create_dataset(name, shape, array.dtype, chunks=chunk + shape[3:])
        for box in dataset.iter_chunks():
            if array[box].any():  # a chunk that is never written takes no space, and reads as zeros
                dataset[box] = array[box]
    landmarks = [np.empty((0, 3), dtype=int)]
    labelled = np.argwhere(visit.labels)
    for tissue in Tissue:
        voxels = labelled[visit.labels[tuple(labelled.T)] == tissue.value]
        if len(voxels):
            landmarks.append(
                voxels[np.linspace(0, len(voxels) - 1, LANDMARKS_PER_CLASS, dtype=int)]
            )
    group["landmarks"] = np.concatenate(landmarks)
    group["levels"] = np.array(TissueLevels.from_scan(visit.images, visit.labels))
    lesion_centre, core_radius_mm = _locate_main_lesion(visit.labels)
    group.attrs.update(
        lesion_centre=lesion_centre,
        core_radius_mm=core_radius_mm,
        name=visit.name,
        known=sorted(visit.known),
        scan_digests=" ".join(visit.scan_digests),
        has_mri=visit.images.any(),
        has_cavity=(visit.labels == Tissue.CAVITY.value).any(),
        newly_treated=visit.newly_treated,
        low_grade=is_mostly_non_enhancing(visit.labels),
    )
    if visit.day is not None:
        group.attrs["day"] = visit.day


def _locate_main_lesion(labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the centre voxel and the equivalent radius in mm of the largest core component.

    Without a core, the centre is that of the labels, or else of the array, and the radius is 0.
    """
    coarse = labels[::2, ::2, ::2]
    components, count = ndimage.label(make_tissue_mask(coarse, REGIONS["core"]))
    if count == 0:
        voxels = np.argwhere(coarse)
        return (2 * voxels.mean(axis=0) if len(voxels) else np.divide(labels.shape, 2)), 0.0
    voxels = np.argwhere(components == 1 + np.bincount(components.ravel())[1:].argmax())
    return 2 * voxels.mean(axis=0), float(2 * np.cbrt(3 * len(voxels) / (4 * np.pi)))
