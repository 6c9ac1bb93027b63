"""SimpleITK, whose reader ITK-SNAP and 3D Slicer share, is the oracle for voxel positions."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from phantoms import AFFINE, make_lesion_labels, save_nifti, write_session
from raw_sessions import sample_rigid_transform

OBLIQUE_ROTATION = sample_rigid_transform(np.random.default_rng(0), 20, 0, np.zeros(3))
# With LPS axes the rotation is near 180 degrees, where the qform's quaternion is least precise.
SMALL_ROTATION = sample_rigid_transform(np.random.default_rng(1), 0.05, 0, np.zeros(3))
ORIENTATIONS = {
    "oblique": (OBLIQUE_ROTATION, [[0, 1], [1, 1], [2, 1]]),
    "left-handed": (np.eye(4), [[0, -1], [1, 1], [2, 1]]),
    "oblique sagittal": (OBLIQUE_ROTATION, [[2, 1], [0, -1], [1, -1]]),
    "nearly LPS": (SMALL_ROTATION, [[0, -1], [1, -1], [2, 1]]),
}


def get_corners_mm(image):
    last_index = np.array(image.GetSize()) - 1
    indices = (last_index * corner for corner in np.ndindex(2, 2, 2))
    return np.array([image.TransformIndexToPhysicalPoint(index.tolist()) for index in indices])


def compute_centroid_mm(image):
    shape_statistics = sitk.LabelShapeStatisticsImageFilter()
    shape_statistics.Execute(image)
    return np.array(shape_statistics.GetCentroid(1))


@pytest.mark.parametrize(("rotation", "axes"), ORIENTATIONS.values(), ids=ORIENTATIONS)
def test_exported_labels_and_proxy_overlay_source_scan(tmp_path, twin, rotation, axes):
    directory = write_session(
        tmp_path / "day-0", make_lesion_labels(12), mask=False, sequences=["t1c"]
    )
    voxels = np.asarray(nibabel.load(directory / "t1c.nii.gz").dataobj)
    stored = nibabel.Nifti1Image(voxels, rotation @ AFFINE).as_reoriented(np.array(axes))
    save_nifti(directory / "t1c.nii.gz", np.asarray(stored.dataobj), stored.affine)
    visit = twin.ingest(directory, observer="threshold", model="persistence")
    twin.export(tmp_path / "source")
    twin.export(tmp_path / "twin", space="twin")

    scan = sitk.ReadImage(directory / "t1c.nii.gz")
    paths = [tmp_path / "source" / visit.id / f"{name}.nii.gz" for name in ("labels", "proxy")]
    labels, proxy = map(sitk.ReadImage, paths)
    for image, path in zip((labels, proxy), paths, strict=True):
        assert image.GetSize() == scan.GetSize()
        assert get_corners_mm(image) == pytest.approx(get_corners_mm(scan), abs=1e-3)
        header = nibabel.load(path).header
        assert (header["qform_code"], header["sform_code"]) == (1, 1)
        far_corner = [*header.get_data_shape(), 1]
        assert header.get_qform() @ far_corner == pytest.approx(
            header.get_sform() @ far_corner, abs=0.25
        )
    bright = sitk.GetArrayFromImage(scan) > 200
    assert np.array_equal(sitk.GetArrayFromImage(labels) == 3, bright)
    assert np.array_equal(sitk.GetArrayFromImage(proxy) > 0.5, bright)
    twin_space_labels = sitk.ReadImage(tmp_path / "twin" / visit.id / "labels.nii.gz")
    assert compute_centroid_mm(twin_space_labels == 3) == pytest.approx(
        compute_centroid_mm(scan > 200), abs=0.3
    )
