"""Coverage, orientation, mask geometry and export origin, mostly on a real case at 2 mm."""

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from phantoms import AFFINE, make_lesion_labels, read_directory_contents, save_nifti

from twin import Twin
from twin.core import InputError
from twin.core.boxes import bounding_box
from twin.core.quality import list_checks

OPTIONS = {"observer": "masks-only", "model": "persistence", "labels": "brats2023"}


@pytest.fixture(scope="module")
def case(real_data):
    """Return the arrays by role, cropped tightly around the brain, and their affine."""
    directory = real_data / "brats/BraTS-GLI-00000-000"
    images = {
        role: nibabel.load(next(directory.glob(f"*-{name}.nii.gz"))).slicer[::2, ::2, ::2]
        for role, name in (("t1c", "t1c"), ("t1n", "t1n"), ("flair", "t2f"), ("mask", "seg"))
    }
    box = bounding_box(np.asarray(images["t1c"].dataobj))
    arrays = {
        role: image.slicer[box].get_fdata().astype(np.int16) for role, image in images.items()
    }
    return arrays, images["t1c"].slicer[box].affine


@pytest.fixture
def ingest_case(tmp_path, twin, case):
    """Return a function that ingests the case after `corrupt` has changed the arrays of `roles`."""
    arrays, affine = case

    def ingest(day, corrupt=lambda data: data, roles=tuple(arrays), mask_affine=affine):
        for role, data in arrays.items():
            data = data if role == "mask" else data + day * (data != 0).astype(np.int16)
            save_nifti(
                tmp_path / f"day-{day}/{role}.nii",
                corrupt(data) if role in roles else data,
                mask_affine if role == "mask" else affine,
            )
        return twin.ingest(tmp_path / f"day-{day}", **OPTIONS)

    return ingest


def make_corruptions(case):
    """Return functions that remove anatomy, with the check that must detect each."""
    mask = case[0]["mask"]
    indices, centre = np.indices(mask.shape), np.argwhere(mask).mean(axis=0).round()
    offsets_mm = 2 * (np.moveaxis(indices, 0, -1) - centre)
    return {
        "missing top": (lambda data: data[:, :, :-20], "coverage"),
        "missing bottom": (lambda data: data * (indices[2] > 28), "coverage"),
        "oblique slab": (lambda data: data * (abs(offsets_mm @ (0, 0.4, 0.9)) < 35), "coverage"),
        "zeroed slices": (lambda data: data * (abs(offsets_mm[..., 2]) > 3), "zeroed-slices"),
        "lesion removed": (
            lambda data: data * (np.linalg.norm(offsets_mm, axis=-1) > 22),
            "brain-extraction",
        ),
    }


@pytest.mark.parametrize(
    "name", ["missing top", "missing bottom", "oblique slab", "zeroed slices", "lesion removed"]
)
def test_first_visit_with_missing_anatomy_is_not_evaluable(case, ingest_case, name):
    corrupt, check = make_corruptions(case)[name]
    result = ingest_case(0, corrupt)
    assert check in list_checks(result.quality, "failed")
    assert set(result.volumes_ml.values()) == {None}


def test_sound_visit_after_failed_first_visit_is_the_baseline(case, twin, ingest_case):
    ingest_case(0, make_corruptions(case)["missing top"][0])
    result = ingest_case(90)
    assert {finding.outcome for finding in result.quality} == {"passed"}
    assert result.registration.status == "reference"
    assert twin.review().follow_up.responses[-1].category == "baseline"


@pytest.mark.parametrize(("sequence", "is_evaluable"), [("flair", False), ("t1n", True)])
def test_cropped_sequence_fails_only_if_the_mask_depends_on_it(
    case, ingest_case, sequence, is_evaluable
):
    result = ingest_case(0, make_corruptions(case)["oblique slab"][0], roles=[sequence])
    assert result.evaluable == is_evaluable
    assert {f.sequence for f in result.quality if f.outcome != "passed"} == {sequence}


def test_removed_lesion_fails_at_follow_up_unless_surgery_is_recorded(case, twin, ingest_case):
    remove_lesion, _ = make_corruptions(case)["lesion removed"]
    ingest_case(0)
    assert "previous-tumour-coverage" in list_checks(
        ingest_case(9, remove_lesion).quality, "failed"
    )
    twin.treat("surgery", day=7)
    assert twin.summary().visits[-1].evaluable
    twin.treat("surgery", day=7, remove=True)
    assert twin.review().follow_up.responses[-1].category == "not evaluable"


def test_failed_mirrored_first_visit_cannot_bypass_registration(tmp_path, case, twin, ingest_case):
    remove_lesion, _ = make_corruptions(case)["lesion removed"]
    assert not ingest_case(0, lambda data: remove_lesion(data)[::-1]).evaluable
    assert ingest_case(90).registration.status == "reference"
    twin.treat("surgery", day=-1)
    assert list_checks(twin.summary().visits[0].quality, "failed") == ["registration"]
    with pytest.raises(InputError, match="is mirrored relative to the twin"):
        twin.ingest(tmp_path / "day-0", override_checks=["brain-extraction"], **OPTIONS)


def test_failed_first_visit_is_evaluable_after_it_is_registered(case, twin, ingest_case):
    remove_lesion, _ = make_corruptions(case)["lesion removed"]
    ingest_case(0, remove_lesion)
    ingest_case(90)
    twin.treat("surgery", day=-1)
    result = ingest_case(0, remove_lesion)
    assert result.evaluable
    assert result.registration.score > 0.9


def test_exchanged_core_and_flair_are_refused_without_images(tmp_path, case, twin):
    arrays, affine = case
    decathlon_labels = np.array([0, 2, 1, 3], np.uint8)[arrays["mask"]]
    save_nifti(tmp_path / "day-0/mask.nii", decathlon_labels, affine)
    with pytest.raises(InputError, match=r"inside the tumour core.*label-geometry"):
        twin.ingest(tmp_path / "day-0", **OPTIONS | {"labels": "brats2024"})
    result = twin.ingest(tmp_path / "day-0", **OPTIONS | {"labels": "decathlon"})
    assert result.volumes_ml["core"] == pytest.approx(np.isin(arrays["mask"], (1, 3)).sum() * 0.008)


@pytest.mark.parametrize("axis", range(3))
def test_mirrored_follow_up_is_refused(twin, ingest_case, axis):
    ingest_case(0)
    expected_files = read_directory_contents(twin.path)
    with pytest.raises(InputError, match="is mirrored relative to the twin"):
        ingest_case(90, lambda data: np.flip(data, axis))
    assert read_directory_contents(twin.path) == expected_files


def test_mirrored_sequence_is_refused(ingest_case):
    with pytest.raises(InputError, match=r"t1n\.nii is mirrored relative to .*t1c"):
        ingest_case(0, lambda data: data[::-1], roles=["t1n"])


@pytest.mark.parametrize(
    "index_transform",
    [np.diag([0.9, 0.9, 0.9, 1]), np.diag([1, 1, 1.1, 1]), from_matvec(np.eye(3), (2, 0, 0))],
)
def test_mask_with_image_shape_and_other_geometry_is_refused(case, ingest_case, index_transform):
    with pytest.raises(InputError, match="has the images' shape"):
        ingest_case(0, mask_affine=case[1] @ index_transform)


def test_reversed_mask_is_refused_unless_its_affine_is_reversed_too(case, ingest_case):
    arrays, affine = case
    with pytest.raises(InputError, match="its reflection does"):
        ingest_case(0, lambda data: data[::-1], roles=["mask"])
    reversal = from_matvec(np.diag([-1, 1, 1]), (len(arrays["mask"]) - 1, 0, 0))
    result = ingest_case(0, lambda data: data[::-1], roles=["mask"], mask_affine=affine @ reversal)
    assert result.volumes_ml["whole"] == pytest.approx(np.count_nonzero(arrays["mask"]) * 0.008)


def test_corrected_mask_is_checked_against_stored_visit(tmp_path, case, twin, ingest_case):
    (arrays, affine), visit_id = case, ingest_case(0).id
    save_nifti(tmp_path / "scaled/mask.nii", arrays["mask"], affine @ np.diag([0.9, 0.9, 0.9, 1]))
    with pytest.raises(InputError, match="has the images' shape"):
        twin.ingest(tmp_path / "scaled", visit=visit_id, labels="brats2023")
    save_nifti(tmp_path / "scheme/mask.nii", arrays["mask"], affine)
    with pytest.raises(InputError, match="contradicts the scheme lumiere"):
        twin.ingest(tmp_path / "scheme", visit=visit_id, labels="lumiere")


def test_mask_cropped_to_a_shrunken_lesion_is_evaluable(tmp_path, twin, make_session):
    twin.ingest(make_session("day-0", 16), **OPTIONS)
    labels = make_lesion_labels(8)
    cropped = nibabel.Nifti1Image(labels, AFFINE).slicer[bounding_box(labels)]
    save_nifti(tmp_path / "day-90/mask.nii", np.asarray(cropped.dataobj), cropped.affine)
    assert twin.ingest(tmp_path / "day-90", **OPTIONS).evaluable


def test_export_is_accepted_only_by_its_own_twin_or_a_copy(tmp_path, twin, make_session):
    twin.ingest(make_session("own/day-0", 8), **OPTIONS)
    other_twin, copy = (Twin.open(name, twin.path.parent) for name in ("other", "copy"))
    for day, radius_mm in ((0, 12), (90, 16)):
        other_twin.ingest(make_session(f"other/day-{day}", radius_mm), **OPTIONS)
    first, second = (tmp_path / "out" / name for name in other_twin.export(tmp_path / "out"))
    with pytest.raises(InputError, match=r"another patient's.*--same-patient"):
        twin.ingest(second)
    assert twin.ingest(second, same_patient=True).outcome == "added"
    assert [copy.ingest(path, **OPTIONS).outcome for path in (first, second)] == ["added"] * 2
