import shutil

import nibabel
import numpy as np
import pytest
from phantoms import BRAIN, read_directory_contents, save_nifti
from scipy.spatial.transform import Rotation

from twin.core import InputError

INGEST_OPTIONS = {"observer": "masks-only", "model": "persistence", "labels": "brats2023"}


def make_rigid_transform(degrees, shift_mm):
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    centre = np.array([-120, 120, 75])
    transform[:3, 3] = centre - transform[:3, :3] @ centre + shift_mm
    return transform


@pytest.mark.parametrize(
    ("transform", "sequence"),
    [
        (make_rigid_transform((0, 0, 0), (3, 0, 1)), "t1c"),
        (make_rigid_transform((9, -8, 9), (10, -12, 12)), "t2f"),
    ],
)
def test_head_motion_causes_no_innovation(real_data, tmp_path, twin, transform, sequence):
    for directory, image, visit_transform in (
        ("day-0", "t1c", np.eye(4)),
        ("day-90", sequence, transform),
    ):
        for name in (image, "seg"):
            source = nibabel.load(next(real_data.glob(f"brats/*00000-000/*-{name}.nii.gz")))
            save_nifti(
                tmp_path / directory / f"{name}.nii.gz",
                np.asarray(source.dataobj),
                visit_transform @ source.affine,
            )
    first, second = (
        twin.ingest(tmp_path / directory, **INGEST_OPTIONS) for directory in ("day-0", "day-90")
    )
    assert (first.registered, second.registered) == (False, True)
    assert second.volumes_ml["whole"] == pytest.approx(first.volumes_ml["whole"], rel=1e-4)
    assert second.innovation < 0.0005

    before = read_directory_contents(twin.path)
    twin.export(tmp_path / "out")
    exported = nibabel.load(tmp_path / "out" / second.id / "labels.nii.gz")
    supplied = nibabel.load(tmp_path / "day-90/seg.nii.gz")
    assert np.allclose(exported.affine, supplied.affine, atol=1e-4)
    assert np.array_equal(exported.dataobj, supplied.dataobj)
    twin.ingest(tmp_path / "day-90", **INGEST_OPTIONS)
    assert read_directory_contents(twin.path) == before
    assert twin.ingest(tmp_path / "out" / second.id).innovation == pytest.approx(second.innovation)


def test_differently_cropped_visits_are_registered(real_data, tmp_path, twin):
    directories = shutil.copytree(
        real_data / "lumiere/unaligned/Patient-006", tmp_path / "p"
    ).iterdir()
    visits = [
        twin.ingest(f, observer="masks-only", model="persistence") for f in sorted(directories)
    ]
    assert [visit.registered for visit in visits] == [False, True, True]
    # These images are windowed, so their ventricles are zero.
    assert {finding.outcome for visit in visits for finding in visit.quality} == {"passed"}


def test_dissimilar_scan_is_rejected(twin, make_session):
    twin.ingest(
        make_session("day-0", 8, sequences=("t1c",)), observer="masks-only", model="scaled-dilation"
    )
    directory = make_session("day-9", 0)
    slab = np.zeros(BRAIN.shape, np.int16)
    slab[:, 22:27] = np.random.default_rng(0).integers(50, 99, slab[:, 22:27].shape)
    slab[:2] = slab[-2:] = slab[:, :, :2] = slab[:, :, -2:] = 0
    save_nifti(directory / "t1c.nii.gz", slab)
    with pytest.raises(InputError, match="cannot be registered"):
        twin.ingest(directory)
