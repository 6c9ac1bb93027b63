import gzip
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from raw_sessions import TAGS_BY_SEQUENCE, write_dicom_series

from twin.core.grid import Grid, Volume
from twin.core.labels import Tissue
from twin.core.resample import resample_volume
from twin.stores.export.dicom_seg import SourceFrames, write_dicom_seg
from twin.stores.export.nifti import NativeLabels

CORNER_RAS = np.array([-31.0, 9.0, 12.0])
SIDES_MM = np.array([12, 20, 30])


def export_cavity_block(path, images):
    """Export a cuboid cavity at a known RAS position, and read the segmentation back."""
    grid = Grid(tuple(SIDES_MM), nibabel.affines.from_matvec(np.eye(3), CORNER_RAS + 0.5))
    native_labels = NativeLabels(
        Volume(np.full(grid.shape, 4, np.uint8), grid), {Tissue(4): "cavity"}, "net"
    )
    frames = SourceFrames.from_headers(images)
    labels = resample_volume(native_labels.labels, frames.grid, labels=True)
    write_dicom_seg(path, frames, labels, native_labels, {Tissue(4): "#56B4E9"}, simulated=True)
    return highdicom.seg.segread(path)


def assert_matches_cavity_block(segmentation):
    volume = segmentation.get_volume(combine_segments=True)
    points = volume.map_indices_to_reference(np.argwhere(volume.array)) * (-1, -1, 1)
    assert np.all((points > CORNER_RAS - 0.01) & (points < CORNER_RAS + SIDES_MM + 0.01))
    assert 0.95 < len(points) * np.prod(volume.spacing) / SIDES_MM.prod() < 1.05


@pytest.mark.filterwarnings("ignore:.*person name")
def test_enhanced_source_is_referenced_per_frame(tmp_path):
    with gzip.open(
        Path(nibabel.__file__).parent / "nicom/tests/data/philips_mprage.dcm.gz"
    ) as file:
        image = pydicom.dcmread(file, stop_before_pixels=True)
    segmentation = export_cavity_block(tmp_path / "seg.dcm", [image])
    assert_matches_cavity_block(segmentation)
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        frame_number = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        source = image.PerFrameFunctionalGroupsSequence[frame_number - 1]
        assert frame.PlanePositionSequence[0] == source.PlanePositionSequence[0]


def test_anonymized_unordered_headers_are_accepted(tmp_path):
    affine = nibabel.affines.from_matvec(np.diag([1, -2, -3]), [-40.5, 40, 55.5])
    image = nibabel.Nifti1Image(np.zeros((30, 21, 20), np.int16), affine)
    removed_tags = dict.fromkeys(("PatientName", "PatientID", "PatientBirthDate", "SliceThickness"))
    paths = write_dicom_series(tmp_path, image, **TAGS_BY_SEQUENCE["t1c"] | removed_tags)
    images = [pydicom.dcmread(path) for path in sorted(paths)]
    images[3].ImageOrientationPatient[1] = 1e-7
    segmentation = export_cavity_block(tmp_path / "seg.dcm", images)
    assert_matches_cavity_block(segmentation)
    assert "simulated, automatic" in segmentation.SeriesDescription
