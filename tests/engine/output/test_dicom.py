"""DICOM-SEG files are read with pydicom alone, and located by the standard's own equation."""

import gzip
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from phantoms import read_directory_contents, run_twin_json, save_nifti
from raw_sessions import (
    IDENTIFIER_FRAGMENTS,
    IDENTIFIERS,
    TAGS_BY_SEQUENCE,
    compute_centroid,
    sample_rigid_transform,
    write_dicom_series,
)

from twin import Twin
from twin.core import InputError

INGEST_OPTIONS = {"observer": "masks-only", "model": "persistence", "labels": "brats2023"}
LABELS_BY_CODE = {"C81175": 1, "79654002": 2, "C113842": 3}


@pytest.fixture(scope="module")
def ingested_twin_directory(real_data, tmp_path_factory):
    """Ingest three visits of a real head.

    The second has its mask on an oblique sagittal FLAIR, and head motion before its T1c. The
    third has no images.
    """
    root, rng = tmp_path_factory.mktemp("hospital"), np.random.default_rng(0)
    case = real_data / "brats/BraTS-GLI-00000-000"
    t1c, flair, mask = (
        nibabel.load(next(case.glob(f"*-{name}.nii.gz"))).slicer[41:196:2, 30:222:3, 0:150:2]
        for name in ("t1c", "t2f", "seg")
    )
    visit_motion, sequence_motion = (
        sample_rigid_transform(rng, 10, 12, compute_centroid(t1c)),
        sample_rigid_transform(rng, 3, 5, compute_centroid(t1c)),
    )

    def transform_image(image, transform):
        image = nibabel.Nifti1Image(image.dataobj, transform @ image.affine)
        return image.as_reoriented([[2, 1], [0, 1], [1, -1]])

    write_dicom_series(root / "pacs/first/source", t1c, **TAGS_BY_SEQUENCE["t1c"])
    later = {"date": "20240601"}
    write_dicom_series(
        root / "pacs/later/source",
        transform_image(flair, visit_motion),
        **TAGS_BY_SEQUENCE["flair"] | later,
    )
    write_dicom_series(
        root / "pacs/later/other",
        transform_image(t1c, sequence_motion @ visit_motion),
        **TAGS_BY_SEQUENCE["t1c"] | later,
    )
    twin = Twin.open("p", root / "twins")
    for name, labels in (
        ("pacs/first", mask),
        ("pacs/later", transform_image(mask, visit_motion)),
        ("day-200", mask),
    ):
        save_nifti(root / name / "mask.nii.gz", np.asarray(labels.dataobj), labels.affine)
        twin.ingest(root / name, **INGEST_OPTIONS)
    return root


@pytest.fixture
def twin(ingested_twin_directory, tmp_path):
    shutil.copytree(ingested_twin_directory, tmp_path, dirs_exist_ok=True)
    return Twin.open("p", tmp_path / "twins")


def get_points_by_code(segmentation):
    """Return each segment's pixel positions in LPS mm, by segment code."""
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    row_direction, column_direction = np.reshape(
        shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3)
    )
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    codes = [s.SegmentedPropertyTypeCodeSequence[0].CodeValue for s in segmentation.SegmentSequence]
    points = {code: [] for code in codes}
    frames = segmentation.PerFrameFunctionalGroupsSequence
    for frame, pixels in zip(frames, segmentation.pixel_array, strict=True):
        corner = np.array(frame.PlanePositionSequence[0].ImagePositionPatient)
        code = codes[frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        points[code] += list(
            corner + np.argwhere(pixels) @ [row_mm * column_direction, column_mm * row_direction]
        )
    return points


def assert_matches_mask(segmentation, path):
    mask = sitk.ReadImage(path)
    voxels = sitk.GetArrayFromImage(mask).T
    labels = np.zeros_like(voxels)
    for code, points in get_points_by_code(segmentation).items():
        voxel_indices = np.array(
            [mask.TransformPhysicalPointToContinuousIndex(p.tolist()) for p in points]
        )
        assert np.abs(voxel_indices - np.rint(voxel_indices)).max(initial=0) < 0.001
        labels[*np.rint(voxel_indices).astype(int).reshape(-1, 3).T] = LABELS_BY_CODE[code]
    assert np.array_equal(labels, voxels)


def test_dicom_seg_overlays_source_series_and_is_only_file_with_identifiers(tmp_path, twin):
    shutil.make_archive(tmp_path / "later", "zip", tmp_path / "pacs/later")
    directories = ("--dicom", "pacs/first", "--dicom", "later.zip")
    written = run_twin_json(
        "export", "p", "--out", "out", "--space", "twin", *directories, cwd=tmp_path
    )
    assert list(written["dicom"]) == written["visits"][:2]
    assert twin.summary().visits[1].registered

    for name, path in zip(("first", "later"), written["dicom"].values(), strict=True):
        segmentation = pydicom.dcmread(tmp_path / path)
        assert_matches_mask(segmentation, tmp_path / "pacs" / name / "mask.nii.gz")
        images = map(pydicom.dcmread, (tmp_path / "pacs" / name / "source").iterdir())
        images = {image.SOPInstanceUID: image for image in images}
        for frame in segmentation.PerFrameFunctionalGroupsSequence:
            (reference,) = frame.DerivationImageSequence[0].SourceImageSequence
            image = images[reference.ReferencedSOPInstanceUID]
            assert image.ImagePositionPatient == frame.PlanePositionSequence[0].ImagePositionPatient
        for keyword in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
            assert segmentation[keyword] == image[keyword]
        assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == image.SeriesInstanceUID
        assert [s.SegmentAlgorithmType for s in segmentation.SegmentSequence] == ["MANUAL"] * 3

    for path, content in read_directory_contents(tmp_path / "out").items():
        text = (gzip.decompress(content) if path.suffix == ".gz" else content).lower()
        has_identifier = any(
            identifier.encode() in text
            for identifier in (*IDENTIFIER_FRAGMENTS, "20240301", "2024-03")
        )
        assert has_identifier == (path.parts[0] == "dicom")
    twin.export(tmp_path / "out")
    assert not (tmp_path / "out/dicom").exists()


def test_observer_labels_are_marked_automatic(tmp_path, twin):
    visit = twin.ingest(tmp_path / "pacs/later", observer="threshold", labels="brats2023")
    twin.export(tmp_path / "out", dicom=[tmp_path / "pacs"])
    segmentation = pydicom.dcmread(tmp_path / f"out/dicom/{visit.id}.dcm")
    assert len(list((tmp_path / "out/dicom").iterdir())) == 2
    assert {
        (s.SegmentAlgorithmType, s.SegmentAlgorithmName) for s in segmentation.SegmentSequence
    } == {("AUTOMATIC", "threshold")}


def test_empty_correction_is_exported(tmp_path, twin):
    first = twin.summary().visits[0].id
    mask = nibabel.load(tmp_path / "pacs/first/mask.nii.gz")
    save_nifti(tmp_path / "edit/mask.nii.gz", np.zeros(mask.shape, np.uint8), mask.affine)
    twin.ingest(tmp_path / "edit", visit=first, labels="1=undivided-core,2=flair")
    twin.export(tmp_path / "out", dicom=[tmp_path / "pacs/first"])
    segmentation = pydicom.dcmread(tmp_path / f"out/dicom/{first}.dcm")
    assert get_points_by_code(segmentation) == {"108369006": [], "79654002": []}


def test_reingest_records_new_series_uid(tmp_path, twin):
    directory = tmp_path / "pacs/first"
    for path in directory.glob("source/*"):
        image = pydicom.dcmread(path)
        image.SeriesInstanceUID = "2.25.1"
        image.save_as(path)
    visit = twin.ingest(directory, **INGEST_OPTIONS)
    assert visit.outcome == "unchanged"
    twin.export(tmp_path / "out", dicom=str(directory))
    segmentation = pydicom.dcmread(tmp_path / f"out/dicom/{visit.id}.dcm")
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == "2.25.1"


def test_invalid_dicom_path_raises_and_writes_nothing(tmp_path, twin):
    def assert_export_raises(directory, message):
        with pytest.raises(InputError, match=message) as error:
            twin.export(tmp_path / "out", dicom=[tmp_path / "pacs/later", directory])
        assert not any(value in str(error.value) for value in IDENTIFIERS.values())
        assert not read_directory_contents(tmp_path / "out")

    mask = nibabel.load(tmp_path / "pacs/first/mask.nii.gz")
    write_dicom_series(
        tmp_path / "other", mask.slicer[:, :, :4], **TAGS_BY_SEQUENCE["t1c"], PatientID="other"
    )
    assert_export_raises(
        tmp_path / "other", "other holds the source series of none.*this patient's"
    )
    assert_export_raises(tmp_path / "day-200", "none of this twin's visits")
    assert_export_raises(tmp_path / "nowhere", "does not exist")

    directory = tmp_path / "pacs/first"
    slices = sorted(
        directory.glob("source/*"), key=lambda p: pydicom.dcmread(p).ImagePositionPatient[2]
    )
    slices.pop(35).unlink()
    assert_export_raises(directory, "series 9.*slices missing")
    for path in slices[35:]:
        path.unlink()
    assert_export_raises(directory, "series 9.*slices missing")
