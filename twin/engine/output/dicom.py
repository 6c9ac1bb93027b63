"""Find each visit's source series in the user's DICOM, and write a DICOM-SEG for it.

No message quotes a header value or a DICOM file's name, since either may identify the patient.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.resample import resample_volume
from twin.core.sampling import is_inside_grid, sample_nonzero_points
from twin.observers.dicom.archive import open_members
from twin.observers.dicom.headers import read_series
from twin.observers.dicom.series import DicomSeries
from twin.observers.preprocessing.reference_grid import MAX_OUTSIDE_GRID_FRACTION
from twin.report.plots.slices import TISSUE_COLOURS
from twin.stores.export.dicom_seg import SourceFrames, write_dicom_seg
from twin.stores.export.nifti import NativeLabels
from twin.stores.schema.records import VisitRecord
from twin.stores.zarr.timeline import Snapshot


@dataclass(frozen=True)
class SourceSeries:
    """The series on which a visit's labels are defined, in the directory or zip `source_path`."""

    visit: VisitRecord
    source_path: Path
    series: DicomSeries

    def write_segmentation(self, path: Path, store: Snapshot, *, simulated: bool) -> None:
        """Write the visit's labels to `path` as a DICOM-SEG that references this series.

        Raises:
            InputError: If the series has missing or repeated slices, or lacks a required header.
        """
        source, native_labels = self.visit.source, NativeLabels.from_visit(store, self.visit)
        # The libraries' warnings quote non-conforming header values, which may be identifiers.
        with warnings.catch_warnings(action="ignore"):
            try:
                frames = SourceFrames.from_headers(self._read_headers())
                if frames is None or not self._covers_labels(frames.grid, native_labels):
                    raise self._make_error("has slices missing or repeated")
                registered_grid = frames.grid.apply_transform(source.transform_to_twin)
                labels = resample_volume(native_labels.labels, registered_grid, labels=True)
                write_dicom_seg(
                    path, frames, labels, native_labels, TISSUE_COLOURS, simulated=simulated
                )
            except AttributeError, LookupError, TypeError, ValueError:
                raise self._make_error(
                    "lacks a valid header that a DICOM-SEG requires, such as a FrameOfReferenceUID "
                    "that anonymisation removed"
                ) from None

    def _read_headers(self) -> list[pydicom.Dataset]:
        files = open_members(self.series.members)
        return [pydicom.dcmread(file, stop_before_pixels=True, force=True) for _, file in files]

    def _covers_labels(self, grid: Grid, native_labels: NativeLabels) -> bool:
        """Return whether `grid` contains the labels. Even spacing does not rule out truncation."""
        source = self.visit.source
        labels = resample_volume(native_labels.labels, source.registered_grid, labels=True)
        points = sample_nonzero_points(Volume(labels, Grid.from_json(source.grid)))
        return bool(
            np.count_nonzero(~is_inside_grid(grid, points))
            <= MAX_OUTSIDE_GRID_FRACTION * len(points)
        )

    def _make_error(self, problem: str) -> InputError:
        return InputError(
            f"{self.source_path}: {self.series.name}, the source of visit {self.visit.id}, "
            f"{problem}. Pass the complete, unmodified series to --dicom, or export without it."
        )


def find_source_series(
    visits: Sequence[VisitRecord], dicom_paths: Sequence[Path]
) -> list[SourceSeries]:
    """Return the source series of each visit that has one in `dicom_paths` (directories or zips).

    Raises:
        InputError: If no visit came from DICOM, or a path is missing or holds no source series.
    """
    visits_by_series_digest = {
        digest: v for v in visits if (digest := v.source.series.get(v.source.anchor or ""))
    }
    if not visits_by_series_digest:
        raise InputError(
            "No visit of this twin was ingested from DICOM, so a segmentation has no series to "
            "refer to. Ingest the DICOM itself, or omit --dicom."
        )
    matches = []
    for dicom_path in dicom_paths:
        if not dicom_path.exists():
            raise InputError(
                f"{dicom_path} does not exist. Pass a DICOM directory or zip to --dicom."
            )
        matching_series = [
            series
            for series in read_series(dicom_path)[0]
            if series.digest in visits_by_series_digest
        ]
        if not matching_series:
            raise InputError(
                f"{dicom_path} holds the source series of none of this twin's visits. Check that "
                "it is this patient's, and pass the DICOM that was ingested, because anonymising "
                "it again changes the series UID."
            )
        matches += [
            SourceSeries(visits_by_series_digest[series.digest], dicom_path, series)
            for series in matching_series
        ]
    # The copy with the most slices sorts last, so it overwrites the others in the dict.
    matches.sort(key=lambda match: len(match.series.depths_mm))
    return list({match.visit.id: match for match in matches}.values())
