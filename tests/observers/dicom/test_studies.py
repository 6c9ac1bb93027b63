"""Round-trip tests: pydicom writes a study, and dcm2niix reads it back."""

import copy
import datetime
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.uid import EnhancedMRImageStorage, RLELossless
from raw_sessions import (
    IDENTIFIER_FRAGMENTS,
    T1_TAGS,
    T2_TAGS,
    TAGS_BY_SEQUENCE,
    write_dicom_series,
    write_dicom_study,
)

from twin.core.errors import InputError
from twin.core.resample import resample_volume
from twin.core.scan import SEQUENCES
from twin.engine.ingest.pipeline import read_session
from twin.observers.preprocessing.brain_extraction import has_skull
from twin.observers.session.discovery import find_session
from twin.observers.session.loader import load_session

SERIES_NUMBERS = {"t1c": 9, "t1n": 3, "flair": 5, "t2w": 4}


@pytest.fixture
def images(phantom):
    affine = phantom.affine @ np.diag([1, 1, 3, 1])
    return {
        sequence: nibabel.Nifti1Image(phantom.arrays[sequence][:, :, ::3], affine)
        for sequence in SEQUENCES
    }


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "temporary_directory").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary_directory"))
    return tmp_path / "temporary_directory"


def get_series_numbers(directory, overrides=None):
    return {
        role: entry.number
        for role, entry in find_session(directory, overrides).study.selected_series.items()
    }


def update_tags(paths, **tags):
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.update(tags)
        dataset.save_as(path)


def assert_reads_as(directory, images, phantom):
    clean = phantom.read_session("clean", **dict.fromkeys(phantom.arrays) | images)
    assert read_session(find_session(directory)).digests == clean.digests


def test_study_selects_four_sequences_and_lists_skipped_series(
    tmp_path, images, phantom, temporary_directory
):
    write_dicom_study(tmp_path / "v", images)
    shutil.copytree(tmp_path / "v/DICOM/SE0004", tmp_path / "v/a/copy/of/one")
    for unrelated in (".DS_Store", "DICOM/._1", "README.txt", "DICOM/viewer.exe"):
        (tmp_path / "v" / unrelated).write_text("unrelated")
    files = find_session(tmp_path / "v")
    assert get_series_numbers(tmp_path / "v") == SERIES_NUMBERS
    assert files.date == datetime.date(2024, 3, 1)
    assert files.study.skipped == (
        "series 1 (localiser)",
        "series 6 (echo-planar)",
        "series 7 (susceptibility)",
        "series 10 (subtraction)",
        "series 11 (derived)",
    )
    assert_reads_as(tmp_path / "v", images, phantom)
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("axes", [(1, 2, 0), (0, 2, 1)], ids=["sagittal", "coronal"])
def test_oblique_sagittal_and_coronal_slices_keep_world_coordinates(tmp_path, phantom, axes):
    rotation = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15))
    image = nibabel.Nifti1Image(phantom.arrays["t2w"], rotation @ phantom.affine)
    sliced = nibabel.Nifti1Image(image.dataobj.transpose(axes), image.affine[:, [*axes, 3]])
    write_dicom_series(tmp_path / "v", sliced, **TAGS_BY_SEQUENCE["t2w"])
    actual = read_session(find_session(tmp_path / "v")).images["t2w"]
    grid = phantom.read_session(
        make_image=phantom.make_transformed_factory(rotation[:3, :3])
    ).source_grid
    np.testing.assert_array_equal(
        resample_volume(actual, grid, labels=False), phantom.arrays["t2w"]
    )


def test_rle_compressed_series_equals_nifti(tmp_path, images, phantom):
    for path in write_dicom_series(tmp_path / "v", images["t2w"], **TAGS_BY_SEQUENCE["t2w"]):
        dataset = pydicom.dcmread(path)
        dataset.compress(RLELossless)
        dataset.save_as(path)
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)


def make_dicom_sequence(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def write_multi_frame_file(tmp_path, volumes, *, compress=False, **modifier_tags):
    """Write v/IM1 with interleaved `volumes`, each an (image, echo in ms, component) tuple."""
    frames = [
        (position, volume_index, pydicom.dcmread(path), echo_ms, component)
        for volume_index, (image, echo_ms, component) in enumerate(volumes, start=1)
        for position, path in enumerate(write_dicom_series(tmp_path / "slices", image), start=1)
    ]
    frames.sort(key=lambda frame: frame[:2])
    slices = [frame[2] for frame in frames]
    multi_frame = copy.deepcopy(slices[0])
    multi_frame.SOPClassUID = multi_frame.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    multi_frame.SharedFunctionalGroupsSequence = make_dicom_sequence(
        MRTimingAndRelatedParametersSequence=make_dicom_sequence(RepetitionTime=9000),
        MRModifierSequence=make_dicom_sequence(**modifier_tags),
    )
    multi_frame.PerFrameFunctionalGroupsSequence = [
        make_dicom_sequence(
            MREchoSequence=make_dicom_sequence(EffectiveEchoTime=echo_ms),
            MRImageFrameTypeSequence=make_dicom_sequence(ComplexImageComponent=component),
            FrameContentSequence=make_dicom_sequence(
                InStackPositionNumber=position, DimensionIndexValues=[1, position, volume_index]
            ),
            PlanePositionSequence=make_dicom_sequence(
                ImagePositionPatient=entry.ImagePositionPatient
            ),
            PlaneOrientationSequence=make_dicom_sequence(
                ImageOrientationPatient=entry.ImageOrientationPatient
            ),
            PixelMeasuresSequence=make_dicom_sequence(
                PixelSpacing=entry.PixelSpacing, SliceThickness=3
            ),
        )[0]
        for position, volume_index, entry, echo_ms, component in frames
    ]
    del (
        multi_frame.ImagePositionPatient,
        multi_frame.ImageOrientationPatient,
        multi_frame.PixelSpacing,
    )
    multi_frame.set_pixel_data(np.stack([entry.pixel_array for entry in slices]), "MONOCHROME2", 16)
    if compress:
        multi_frame.compress(RLELossless)
    (tmp_path / "v").mkdir()
    multi_frame.save_as(tmp_path / "v/IM1")


def test_enhanced_multi_frame_file_equals_nifti(tmp_path, images, phantom):
    write_multi_frame_file(tmp_path, [(images["flair"], 100.0, "MAGNITUDE")], InversionTimes=2500.0)
    assert_reads_as(tmp_path / "v", {"flair": images["flair"]}, phantom)


@pytest.mark.parametrize("compress", [False, True])
def test_enhanced_file_yields_long_echo_magnitude(tmp_path, images, phantom, compress):
    volumes = [
        (images["t1n"], 12.0, "MAGNITUDE"),
        (images["flair"], 100.0, "PHASE"),
        (images["t2w"], 100.0, "MAGNITUDE"),
    ]
    write_multi_frame_file(tmp_path, volumes, compress=compress)
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesDescription": "Ax T2 09-05-19"},
        {"SeriesDescription": "", "ProtocolName": "other"},
        {"EchoTime": 101.3},
        {"ImageType": ["ORIGINAL", "PRIMARY", "M", "NORM"]},
    ],
    ids=lambda tags: "+".join(tags),
)
def test_attribute_that_varies_along_series_does_not_split_it(tmp_path, images, phantom, tags):
    paths = write_dicom_series(tmp_path / "v", images["t2w"], **TAGS_BY_SEQUENCE["t2w"])
    update_tags(paths[9:], **tags)
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)


@pytest.mark.parametrize(
    ("image_types", "series_uid"),
    [(("WATER", "IN_PHASE", "OUT_PHASE", "FAT"), None), (("W", "IP", "OP", "F"), "1.2.3")],
    ids=["four series", "one series"],
)
def test_dixon_acquisition_yields_only_water(tmp_path, images, phantom, image_types, series_uid):
    for index, image_type in enumerate(image_types):
        tags = {"SeriesInstanceUID": series_uid} if series_uid else {"SeriesNumber": index + 1}
        write_dicom_series(
            tmp_path / "v" / image_type,
            images["flair" if index else "t1n"],
            ImageType=["ORIGINAL" if index == 1 else "DERIVED", "PRIMARY", "DIXON", image_type],
            **T1_TAGS | tags,
        )
    assert_reads_as(tmp_path / "v", {"t1n": images["t1n"]}, phantom)


def test_mp2rage_yields_uniform_image(tmp_path, images):
    for number, suffix in enumerate(("INV1", "UNI_Images", "T1_Images", "INV2"), start=1):
        write_dicom_series(
            tmp_path,
            images["t1n"].slicer[:2, :2],
            SeriesNumber=number,
            SeriesDescription=f"t1_mp2rage_{suffix}",
            ImageType=["ORIGINAL" if "INV" in suffix else "DERIVED", "PRIMARY", "M"],
            **GRADIENT_ECHO_TAGS,
        )
    assert get_series_numbers(tmp_path) == {"t1n": 2}


def test_ge_private_element_separates_phase_from_magnitude(tmp_path, images, phantom):
    tags = TAGS_BY_SEQUENCE["t2w"] | {"SeriesInstanceUID": "1.2.3"}
    for code, sequence in enumerate(("t2w", "t1n")):
        for path in write_dicom_series(tmp_path / "v" / sequence, images[sequence], **tags):
            dataset = pydicom.dcmread(path)
            dataset.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", code)
            dataset.save_as(path)
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)


def test_intact_series_that_fails_conversion_is_not_called_corrupt(tmp_path, images):
    for path in write_dicom_series(tmp_path, images["t2w"], **TAGS_BY_SEQUENCE["t2w"]):
        dataset = pydicom.dcmread(path)
        dataset.compress(RLELossless)
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML
        dataset.save_as(path)
    with pytest.raises(InputError, match="does not support its compression") as exception_info:
        read_session(find_session(tmp_path))
    assert "corrupt" not in str(exception_info.value)


def test_remind_study_selects_both_series_and_removes_skull(real_data):
    files = find_session(real_data / "remind")
    assert get_series_numbers(real_data / "remind") == {"t1c": 1, "t2w": 2}
    assert all(map(has_skull, load_session(files).images.values()))
    for image in read_session(files).images.values():
        assert not has_skull(image)
        # The range of adult intracranial volumes; a whole head exceeds 3,000 mL.
        assert 1000 < np.count_nonzero(image.data) * image.grid.voxel_ml < 1900


GRADIENT_ECHO_TAGS = {"ScanningSequence": "GR", "RepetitionTime": 8, "EchoTime": 3}
NO_TIMING_TAGS = dict.fromkeys(("RepetitionTime", "EchoTime"))


@pytest.mark.parametrize(
    ("description", "tags", "role"),
    [
        (
            "t1_mpr_tra_iso",
            GRADIENT_ECHO_TAGS | {"RepetitionTime": 1900, "InversionTime": 900},
            "t1n",
        ),
        ("AX 3D BRAVO +C", GRADIENT_ECHO_TAGS, "t1c"),
        ("sT1W_3D_TFE GADO", GRADIENT_ECHO_TAGS, "t1c"),
        ("Ax T1 C-", T1_TAGS | {"ContrastBolusAgent": "Gadovist"}, "t1n"),
        ("Ax T1 post op", T1_TAGS | {"ContrastBolusAgent": "NONE"}, "t1n"),
        ("Ax T1", T1_TAGS | {"ContrastBolusAgent": "0.0 ml"}, "t1n"),
        ("Ax T1", T1_TAGS | {"ContrastBolusAgent": "0.1 mmol/kg Gadovist"}, "t1c"),
        ("Ax T1", T1_TAGS | {"ContrastBolusAgent": "(Dotarem)"}, "t1c"),
        ("Ax T1 FLAIR", T1_TAGS | {"RepetitionTime": 2200, "InversionTime": 860}, "t1n"),
        ("Ax FLAIR post Gd", T2_TAGS, "flair"),
        ("", T2_TAGS | {"InversionTime": 1650}, "flair"),
        ("Brain and orbits T2", NO_TIMING_TAGS, "t2w"),
        ("Cor STIR", T2_TAGS | {"InversionTime": 180}, None),
        ("Ax PD", T2_TAGS | {"EchoTime": 12}, None),
        ("Ax GRE", GRADIENT_ECHO_TAGS | {"RepetitionTime": 600, "EchoTime": 20}, None),
        ("TOF_3D_multi-slab", GRADIENT_ECHO_TAGS, None),
        ("gre_field_mapping", GRADIENT_ECHO_TAGS | {"RepetitionTime": 400, "EchoTime": 5}, None),
        ("Ax 3D FIESTA-C", GRADIENT_ECHO_TAGS, None),
        ("ASSET Cal", GRADIENT_ECHO_TAGS, None),
        ("3D DIR", T2_TAGS | {"InversionTime": 3000}, None),
        ("Sag T2 C-spine", T2_TAGS, None),
        ("T1", T1_TAGS | {"Modality": "CT"}, None),
    ],
)
def test_series_is_classified_by_timing_and_description(tmp_path, images, description, tags, role):
    write_dicom_series(
        tmp_path, images["t1n"].slicer[:2, :2, :8], SeriesDescription=description, **tags
    )
    if role:
        assert list(get_series_numbers(tmp_path)) == [role]
    else:
        with pytest.raises(InputError, match="no T1, T2 or FLAIR series"):
            find_session(tmp_path)


def test_selection_prefers_t2_echo_thinner_slices_and_latest_repeat(tmp_path, images, phantom):
    dual_echo_tags = T2_TAGS | {"SeriesNumber": 4, "SeriesInstanceUID": "1.2.3"}
    write_dicom_series(tmp_path / "v/a", images["t1n"], **dual_echo_tags | {"EchoTime": 15})
    write_dicom_series(tmp_path / "v/b", images["t2w"], **dual_echo_tags)
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)
    thin = nibabel.Nifti1Image(phantom.arrays["t1n"][:2, :2, :10], phantom.affine)
    for number, image in ((5, thin), (6, thin), (7, images["t1n"])):
        write_dicom_series(
            tmp_path / "v", image, **TAGS_BY_SEQUENCE["flair"] | {"SeriesNumber": number}
        )
    assert get_series_numbers(tmp_path / "v") == {"flair": 6, "t2w": 4}


@pytest.mark.parametrize("agent", [None, "Dotarem"], ids=["no tag", "a tag on every series"])
def test_untagged_t1_order_is_accepted_only_if_intensities_confirm_it(tmp_path, images, agent):
    changes = {name: {"ContrastBolusAgent": agent} for name in ("t1c", "t1n")}
    pair = {"t1n": images["t1n"], "t1c": images["t1c"]}
    write_dicom_study(tmp_path / "v", pair, decoys=False, changes=changes)
    assert get_series_numbers(tmp_path / "v") == {"t1c": 9, "t1n": 3}
    assert list(read_session(find_session(tmp_path / "v")).images) == ["t1c", "t1n"]

    pair = {"t1n": images["t1c"], "t1c": images["t1n"]}
    write_dicom_study(tmp_path / "w", pair, decoys=False, changes=changes)
    with pytest.raises(InputError, match=r"determine whether .*series 9 .* --series"):
        read_session(find_session(tmp_path / "w"))
    assert read_session(find_session(tmp_path / "w", {"t1c": 3, "t1n": 9}))


def test_series_overrides_take_precedence(tmp_path, images):
    write_dicom_study(tmp_path, images)
    (tmp_path / "session.json").write_text(json.dumps({"series": {"t1c": 11, "t2w": None}}))
    assert get_series_numbers(tmp_path) == {"t1c": 11, "t1n": 3, "flair": 5}
    assert get_series_numbers(tmp_path, {"t1c": 9, "t2w": 6}) == SERIES_NUMBERS | {"t2w": 6}
    with pytest.raises(
        InputError, match=r"no series 2 to use as t1n. Choose one of its MR series: 1, 3, 4"
    ):
        get_series_numbers(tmp_path, {"t1n": 2})
    (tmp_path / "session.json").write_text(json.dumps({"series": {"t1ce": 11}}))
    with pytest.raises(InputError, match="number, or none, for some of t1c"):
        get_series_numbers(tmp_path)


def delete_slice(directory, paths, image):
    paths["flair"][5].unlink()


def truncate_slice(directory, paths, image):
    paths["flair"][5].write_bytes(paths["flair"][5].read_bytes()[:-900])


def set_oversized_dimensions(directory, paths, image):
    update_tags(paths["flair"], Rows=60_000, Columns=60_000)


def delete_pixel_spacing(directory, paths, image):
    update_tags(paths["flair"], PixelSpacing=None)


def displace_slice(directory, paths, image):
    x, y, z = pydicom.dcmread(paths["flair"][5]).ImagePositionPatient
    update_tags(paths["flair"][5:6], ImagePositionPatient=[x, y, z + 0.5])


def shear_stack(directory, paths, image):
    for slice_index, path in enumerate(paths["flair"]):
        update_tags([path], ImagePositionPatient=[0, slice_index / 2, 3 * slice_index])


def add_second_patient(directory, paths, image):
    write_dicom_series(directory / "more", image, **TAGS_BY_SEQUENCE["t2w"], PatientID="OTHER")


def add_second_date(directory, paths, image):
    write_dicom_series(directory / "more", image, **TAGS_BY_SEQUENCE["t2w"], date="20240601")


def add_undated_study(directory, paths, image):
    write_dicom_series(directory / "more", image, **TAGS_BY_SEQUENCE["t2w"], date="19000101")


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (delete_slice, "series 5, the flair image, has a slice missing.* 5 and 6 of 11 are 6.0 mm"),
        (truncate_slice, "series 5 cannot be converted.* truncated"),
        (set_oversized_dimensions, "series 5, the flair image, claims 43,200,000,000 voxels"),
        (displace_slice, "misplaced: slices 5 and 6 of 12 are 3.5 mm"),
        (delete_pixel_spacing, r"series 5 \(no position or pixel size\)"),
        (shear_stack, r"series 5 \(slices stacked at a slant\)"),
        (add_second_patient, "2 patients"),
        (add_second_date, "2 studies"),
        (add_undated_study, "2 studies"),
    ],
)
def test_invalid_study_error_names_series_and_omits_identifiers(
    tmp_path, images, temporary_directory, inject_fault, message
):
    paths = write_dicom_study(tmp_path / "v", {"flair": images["flair"]}, decoys=False)
    inject_fault(tmp_path / "v", paths, images["t2w"])
    with pytest.raises(InputError, match=message) as exception_info:
        read_session(find_session(tmp_path / "v"))
    assert not [
        identifier
        for identifier in IDENTIFIER_FRAGMENTS
        if identifier in str(exception_info.value).lower()
    ]
    assert not list(temporary_directory.iterdir())


def test_sheared_series_raises_despite_override(tmp_path, images):
    paths = write_dicom_study(tmp_path, {"flair": images["flair"]}, decoys=False)
    shear_stack(None, paths, None)
    with pytest.raises(InputError, match="the flair image, has slices stacked at a slant"):
        get_series_numbers(tmp_path, {"flair": 5})


def test_series_tolerates_varying_repetition_time_and_name_padding(tmp_path, images, phantom):
    paths = write_dicom_series(tmp_path / "v", images["t2w"], **TAGS_BY_SEQUENCE["t2w"])
    update_tags(paths[::2], RepetitionTime=4520, PatientName="ZYXWV^QPONM^^^")
    assert_reads_as(tmp_path / "v", {"t2w": images["t2w"]}, phantom)


def test_second_study_of_same_date_may_repeat_only_one_sequence(tmp_path, images):
    write_dicom_study(tmp_path, images, decoys=False)
    second_study_tags = {"StudyInstanceUID": "2.25.2"}
    write_dicom_series(
        tmp_path,
        images["t1c"],
        **TAGS_BY_SEQUENCE["t1c"] | second_study_tags | {"SeriesNumber": 20},
    )
    assert get_series_numbers(tmp_path) == SERIES_NUMBERS | {"t1c": 20}
    write_dicom_series(
        tmp_path,
        images["flair"],
        **TAGS_BY_SEQUENCE["flair"] | second_study_tags | {"SeriesNumber": 21},
    )
    with pytest.raises(InputError, match="studies of one date"):
        get_series_numbers(tmp_path)


def test_fuzzed_header_is_parsed_or_raises_input_error(tmp_path, images):
    path = write_dicom_series(
        tmp_path, images["t2w"].slicer[:2, :2, :8], **TAGS_BY_SEQUENCE["t2w"]
    )[3]
    original, rng, rejected_count = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = original.copy()
        damaged[rng.integers(132, len(original), 3)] = rng.integers(0, 256, 3)
        damaged.tofile(path)
        try:
            assert get_series_numbers(tmp_path) == {"t2w": 4}
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 60


def test_zip_is_read_without_extracting_entry_paths(tmp_path, images, phantom, temporary_directory):
    paths = write_dicom_series(tmp_path / "loose", images["t2w"], **TAGS_BY_SEQUENCE["t2w"])
    (tmp_path / "v").mkdir()
    with zipfile.ZipFile(tmp_path / "v/Export.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, path in enumerate(paths):
            name = ("../escaped", f"{tmp_path}/escaped", "Zoë/ü")[number % 3]
            archive.writestr(f"{name}{number}", path.read_bytes())
        archive.writestr("__MACOSX/._0", b"unrelated")
    assert_reads_as(tmp_path / "v/Export.ZIP", {"t2w": images["t2w"]}, phantom)
    assert get_series_numbers(tmp_path / "v") == {"t2w": 4}
    assert not [*tmp_path.rglob("escaped*"), *temporary_directory.iterdir()]

    (tmp_path / "cut.zip").write_bytes((tmp_path / "v/Export.ZIP").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut.zip is truncated"):
        find_session(tmp_path / "cut.zip")


def test_public_diffusion_series_is_excluded(real_data, tmp_path):
    for path in real_data.glob("formats/*.dcm"):
        shutil.copy(path, tmp_path)
    with pytest.raises(InputError, match=r"only series 12 \(diffusion\)"):
        find_session(tmp_path)


MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from twin.core.errors import InputError
from twin.engine.ingest.pipeline import read_session
from twin.observers.session.discovery import find_session
import twin.observers.dicom.selection

mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 2**29,) * 2)
for source_path in sys.argv[1:]:
    try:
        read_session(find_session(Path(source_path)))
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_input_is_rejected_within_512_mib(tmp_path, images):
    paths = write_dicom_study(tmp_path / "series", {"flair": images["flair"]}, decoys=False)
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as archive:
        archive.write(paths["flair"][0], "0")
        archive.getinfo("0").file_size = 2**40
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        archive.write(paths["flair"][0], "0")
        archive.filelist *= 70_000
    set_oversized_dimensions(None, paths, None)
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "nifti").mkdir()
    (tmp_path / "nifti/t1c.nii").write_bytes(header.binaryblock + bytes(1000))

    source_paths = [tmp_path / name for name in ("large.zip", "many.zip", "series", "nifti")]
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *source_paths]
    output_lines = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    limits = ("16 GiB", "50,000", "134,217,728", "134,217,728")
    assert [limit in line for limit, line in zip(limits, output_lines, strict=True)] == [True] * 4
