"""Labels stay aligned when a registered visit is corrected, copied or cached."""

import nibabel
import numpy as np
import pytest
import raw_sessions
from nibabel.affines import from_matvec
from phantoms import AFFINE, make_lesion_labels, save_nifti

from twin import Twin
from twin.cohort.importing import import_cohort
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.core.progress import ignore_progress
from twin.engine.model_selection import ModelSelection
from twin.training.dataset import load_cached_patients

MASKS_ONLY = {"observer": "masks-only", "model": "persistence"}
SHIFT = from_matvec(np.eye(3), (10, 0, -6))


def transform_session(directory, transform=SHIFT):
    for path in directory.glob("*.nii.gz"):
        image = nibabel.load(path)
        save_nifti(path, np.asarray(image.dataobj), transform @ image.affine)
    return directory


def compute_label_centroid(labels):
    return np.argwhere(labels).mean(axis=0)


def compute_visit_centroids(twin):
    return [
        compute_label_centroid(twin.observation(v.id).segmentation.labels)
        for v in twin.summary().visits
    ]


@pytest.fixture
def session_directories(make_session):
    """Return two sessions of a growing lesion, with head motion between them."""
    first = make_session("cohort/p/day-0", 8, sequences=("t1c",))
    return first, transform_session(make_session("cohort/p/day-90", 12, sequences=("t1c",)))


def test_training_cache_holds_registered_visits(tmp_path, session_directories):
    (visits,) = load_cached_patients(
        read_cohort(tmp_path / "cohort").patients, None, tmp_path, ignore_progress
    ).values()
    full_box = tuple(slice(0, size) for size in visits[0].shape)
    first, later = (compute_label_centroid(visit.read_labels(full_box)) for visit in visits)
    assert np.isfinite(first).sum() == 3
    np.testing.assert_allclose(first, later, atol=1.5)


def test_copied_store_exports_in_source_coordinates(tmp_path, twin, session_directories):
    assert [
        twin.ingest(directory, **MASKS_ONLY).registered for directory in session_directories
    ] == [False, True]
    options = {"choices": ModelSelection(*MASKS_ONLY.values()), "workers": Workers(1)}
    import_cohort(read_cohort(twin.path.parent), tmp_path / "copy", **options)
    _, later = Twin.open("p", tmp_path / "copy").export(tmp_path / "out")
    exported = nibabel.load(tmp_path / "out" / later / "labels.nii.gz")
    np.testing.assert_allclose(exported.affine, SHIFT @ AFFINE, atol=1e-4)
    np.testing.assert_array_equal(exported.dataobj, make_lesion_labels(12))


def test_corrected_mask_follows_registration_of_later_image(tmp_path, twin, session_directories):
    first, later = session_directories
    twin.ingest(first, **MASKS_ONLY)
    image = (later / "t1c.nii.gz").rename(tmp_path / "t1c.nii.gz")
    visit = twin.ingest(later).id
    twin.export(tmp_path / "out")
    save_nifti(tmp_path / "out" / visit / "labels.nii.gz", make_lesion_labels(14), SHIFT @ AFFINE)
    corrected = twin.ingest(tmp_path / "out" / visit)
    image.rename(later / image.name)
    assert twin.ingest(later).volumes_ml == corrected.volumes_ml
    np.testing.assert_allclose(*compute_visit_centroids(twin), atol=1.5)


def test_mask_correction_after_motion_between_sequences_needs_its_images(real_data, tmp_path, twin):
    case = real_data / "brats/BraTS-GLI-00000-000"
    t1c, flair, mask = (
        nibabel.load(next(case.glob(f"*-{name}.nii.gz"))).slicer[::2, ::2, ::2]
        for name in ("t1c", "t2f", "seg")
    )

    def shift_image(image):
        """Shift the head by 6 mm along x, on the same grid."""
        return nibabel.Nifti1Image(np.roll(image.dataobj, 3, axis=0), image.affine)

    options = MASKS_ONLY | {"labels": "brats2023"}
    directory = raw_sessions.save_images(
        tmp_path / "v", {"t1c": t1c, "flair": shift_image(flair), "mask": mask}
    )
    visit = twin.ingest(directory, **options).id
    (before,) = compute_visit_centroids(twin)

    mask_directory = raw_sessions.save_images(
        tmp_path / "w", {"mask": shift_image(mask).slicer[:, :, ::2]}
    )
    with pytest.raises(InputError, match="mask's position is ambiguous"):
        twin.ingest(mask_directory, visit=visit, **options)

    (directory / "t1c.nii").unlink()
    twin.ingest(raw_sessions.save_images(directory, {"mask": shift_image(mask)}), **options)
    np.testing.assert_allclose(*compute_visit_centroids(twin), before, atol=1)
