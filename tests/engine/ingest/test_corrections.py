"""An export is corrected as ITK-SNAP or 3D Slicer would save it, and ingested again."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from phantoms import read_directory_contents, save_nifti
from raw_sessions import compute_centroid, sample_rigid_transform

from twin import Twin
from twin.core import InputError

INGEST_OPTIONS = {"observer": "masks-only", "model": "persistence", "labels": "brats2023"}


@pytest.fixture(scope="module")
def exported_twin_directory(real_data, tmp_path_factory):
    """Ingest and export a real head at 2 mm, a rigidly moved copy, and its unmoved mask alone."""
    root = tmp_path_factory.mktemp("exported_twin")
    case = real_data / "brats/BraTS-GLI-00000-000"
    images = {
        name: nibabel.load(next(case.glob(f"*-{name}.nii.gz"))).slicer[::2, ::2, ::2]
        for name in ("t1c", "t2f", "seg")
    }
    transform = sample_rigid_transform(
        np.random.default_rng(0), 10, 12, compute_centroid(images["t1c"])
    )
    twin = Twin.open("p", root / "twins")
    for day, names in ((0, ["t1c", "seg"]), (90, images), (180, ["seg"])):
        for name in names:
            affine = transform @ images[name].affine if day == 90 else images[name].affine
            save_nifti(root / f"day-{day}/{name}.nii.gz", np.asarray(images[name].dataobj), affine)
        twin.ingest(root / f"day-{day}", **INGEST_OPTIONS)
    for space in ("source", "twin"):
        twin.export(root / space, space=space)
    return root


@pytest.fixture
def twin(exported_twin_directory, tmp_path):
    shutil.copytree(exported_twin_directory, tmp_path, dirs_exist_ok=True)
    return Twin.open("p", tmp_path / "twins")


@pytest.fixture
def registered_visit(twin):
    """Return the visit that was moved by registration."""
    return twin.summary().visits[1]


def read_labels_without_oedema(directory):
    labels = sitk.ReadImage(directory / "labels.nii.gz")
    return sitk.ChangeLabel(labels, {2: 0})


def orient_to_lps(image):
    return sitk.DICOMOrient(image, "LPS")


def crop_to_labels(image):
    shape_statistics = sitk.LabelShapeStatisticsImageFilter()
    shape_statistics.Execute(image != 0)
    box = shape_statistics.GetBoundingBox(1)
    return sitk.RegionOfInterest(image, box[3:], box[:3])


def assert_ingest_removes_only_oedema(twin, original, directory):
    labels_before = twin.observation(original.id).segmentation.labels
    result = twin.ingest(directory)
    assert (result.id, result.outcome, result.recomputed) == (original.id, "corrected", 1)
    assert (result.day, result.sequences) == (90, ("t1c", "flair"))
    assert result.volumes_ml["whole"] == pytest.approx(original.volumes_ml["core"], rel=0.005)
    assert result.volumes_ml["cavity"] is None
    labels = twin.observation(original.id).segmentation.labels
    expected = np.where(labels_before == 2, 0, labels_before)
    assert np.count_nonzero(labels != expected) < 0.005 * np.count_nonzero(expected)
    review = twin.review()
    assert review.summary.visits[2].innovation > 0.002
    oedema_ml = original.volumes_ml["whole"] - original.volumes_ml["core"]
    assert review.follow_up.growth["whole"][2].change_ml == pytest.approx(oedema_ml, rel=0.02)


SAVE_FORMATS = {
    "source, uint16, LPS": ("source", sitk.sitkUInt16, orient_to_lps),
    "source, float, cropped": ("source", sitk.sitkFloat32, crop_to_labels),
    "twin, int16, LPS": ("twin", sitk.sitkInt16, orient_to_lps),
    "twin, cropped": ("twin", sitk.sitkUInt8, crop_to_labels),
}


@pytest.mark.parametrize(
    ("space", "pixel_type", "convert"), SAVE_FORMATS.values(), ids=SAVE_FORMATS
)
def test_overwritten_export_mask_replaces_labels(
    tmp_path, twin, registered_visit, space, pixel_type, convert
):
    directory = tmp_path / space / registered_visit.id
    sitk.WriteImage(
        sitk.Cast(convert(read_labels_without_oedema(directory)), pixel_type),
        directory / "labels.nii.gz",
    )
    assert_ingest_removes_only_oedema(twin, registered_visit, directory)


def test_cropped_correction_is_exported_on_full_source_grid(tmp_path, twin, registered_visit):
    directory = tmp_path / "source" / registered_visit.id
    labels = read_labels_without_oedema(directory)
    sitk.WriteImage(crop_to_labels(labels), directory / "labels.nii.gz")
    twin.ingest(directory)
    twin.export(tmp_path / "again")
    exported, proxy = (
        sitk.ReadImage(tmp_path / "again" / registered_visit.id / f"{name}.nii.gz")
        for name in ("labels", "proxy")
    )
    # ITK refuses to combine images that do not lie on one grid.
    assert not sitk.GetArrayFromImage(exported != labels).any()
    scan = sitk.ReadImage(tmp_path / "day-90/t1c.nii.gz")
    assert sitk.GetArrayFromImage(sitk.Mask(scan, exported)).any()
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(proxy > 0.45, labels > 0)
    assert overlap.GetDiceCoefficient() > 0.98


def test_label_outside_exported_scheme_requires_explicit_scheme(tmp_path, twin, registered_visit):
    directory = tmp_path / "source" / registered_visit.id
    labels = sitk.ChangeLabel(sitk.ReadImage(directory / "labels.nii.gz"), {1: 4})
    sitk.WriteImage(labels, directory / "labels.nii.gz")
    with pytest.raises(InputError, match=r"has no 4.*--labels.*brats2024"):
        twin.ingest(directory)
    necrosis_ml = registered_visit.volumes_ml["core"] - registered_visit.volumes_ml["enhancing"]
    cavity_ml = twin.ingest(directory, labels="brats2024").volumes_ml["cavity"]
    assert cavity_ml == pytest.approx(necrosis_ml, rel=1e-4)


@pytest.mark.parametrize(
    ("space", "name"),
    [
        ("source", "Segmentation-label.nii.gz"),
        ("source", "Segmentation.seg.nrrd"),
        ("twin", "second look.nii"),
    ],
)
def test_additional_mask_takes_precedence_over_exported_labels(
    tmp_path, twin, registered_visit, space, name
):
    directory = tmp_path / space / registered_visit.id
    sitk.WriteImage(
        crop_to_labels(read_labels_without_oedema(directory)), directory / name, useCompression=True
    )
    assert_ingest_removes_only_oedema(twin, registered_visit, directory)


def test_renamed_export_with_source_image_corrects_visit(tmp_path, twin, registered_visit):
    directory = (tmp_path / "source" / registered_visit.id).rename(tmp_path / "checked")
    shutil.copy(tmp_path / "day-90/t1c.nii.gz", directory)
    sitk.WriteImage(read_labels_without_oedema(directory), directory / "labels.nii.gz")
    assert_ingest_removes_only_oedema(twin, registered_visit, directory)


def test_segment_name_overrides_label_value(tmp_path, twin, registered_visit):
    directory = tmp_path / "source" / registered_visit.id
    labels = sitk.ChangeLabel(read_labels_without_oedema(directory), {3: 2})
    for number, (value, name) in enumerate({1: "Segment_1", 2: "Enhancing"}.items()):
        labels.SetMetaData(f"Segment{number}_LabelValue", str(value))
        labels.SetMetaData(f"Segment{number}_Name", name)
    sitk.WriteImage(labels, directory / "Segmentation.seg.nrrd")
    assert_ingest_removes_only_oedema(twin, registered_visit, directory)


def test_ambiguous_or_truncated_correction_is_rejected(tmp_path, twin, registered_visit):
    directory, contents_before = (
        tmp_path / "source" / registered_visit.id,
        read_directory_contents(twin.path),
    )
    labels, path = (
        crop_to_labels(read_labels_without_oedema(directory)),
        directory / "Segmentation.seg.nrrd",
    )
    sitk.WriteImage(sitk.Compose(labels, labels), path)
    with pytest.raises(InputError, match="segments overlap"):
        twin.ingest(directory)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="truncated"):
        twin.ingest(directory)
    sitk.WriteImage(labels, directory / "labels.nii.gz")
    with pytest.raises(InputError, match=r"Segmentation\.seg\.nrrd, labels\.nii\.gz"):
        twin.ingest(directory)
    assert read_directory_contents(twin.path) == contents_before


def test_renumbered_labels_raise_with_suggested_scheme(tmp_path, make_session):
    twin = Twin.open("q", tmp_path / "twins")
    visit = twin.ingest(make_session("day-0", 12), model="persistence")
    twin.export(tmp_path / "out")
    directory = tmp_path / "out" / visit.id
    labels = sitk.ChangeLabel(sitk.ReadImage(directory / "labels.nii.gz"), {2: 1, 3: 2})
    sitk.WriteImage(labels, directory / "Segmentation-label.nii.gz")
    with pytest.raises(InputError, match="--labels 1=flair,2=enhancing,3=non-enhancing,4=cavity"):
        twin.ingest(directory)
    result = twin.ingest(directory, labels="1=flair,2=enhancing,3=non-enhancing,4=cavity")
    assert (result.outcome, result.volumes_ml) == ("unchanged", visit.volumes_ml)


def test_empty_slicer_segmentation_clears_labels(tmp_path, twin, registered_visit):
    directory = tmp_path / "source" / registered_visit.id
    sitk.WriteImage(sitk.Image(1, 1, 1, sitk.sitkUInt8), directory / "Segmentation.seg.nrrd")
    assert twin.ingest(directory).volumes_ml["whole"] == 0
