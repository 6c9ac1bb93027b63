import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from twin.core.errors import InputError
from twin.core.resample import resample_volume
from twin.engine.ingest.pipeline import read_session
from twin.observers.session.discovery import find_session


def make_big_endian_image(array, affine):
    header = nib.Nifti1Header(endianness=">")
    return nib.Nifti1Image(array, affine, header, dtype=np.int16)


def make_scaled_image(array, affine):
    image = nib.Nifti1Image((array.astype(np.int16) - 100) * 2, affine)
    image.header.set_slope_inter(0.5, 100)
    return image


def make_unit_factory(unit, per_mm):
    def make_image(array, affine):
        image = nib.Nifti1Image(array, np.diag([per_mm] * 3 + [1]) @ affine)
        image.header.set_xyzt_units(unit, "sec")
        return image

    return make_image


def make_image_with_extension(array, affine):
    image = nib.Nifti1Image(array, affine)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note" * 99))
    return image


IMAGE_FACTORIES = {
    "big-endian": make_big_endian_image,
    "nifti-2": nib.Nifti2Image,
    "scaled": make_scaled_image,
    "metres": make_unit_factory("meter", 0.001),
    "microns": make_unit_factory("micron", 1000),
    "extension": make_image_with_extension,
    "float64": lambda array, affine: nib.Nifti1Image(array.astype(float), affine),
    "int32": lambda array, affine: nib.Nifti1Image(array.astype(np.int32), affine),
    "one-frame": lambda array, affine: nib.Nifti1Image(array[..., None], affine),
    "origin-1e-5-off": lambda array, affine: nib.Nifti2Image(array, affine + 1e-5 * np.eye(4, k=3)),
    "rounded-affine": lambda array, affine: nib.Nifti1Image(array, affine + 1e-6 * np.eye(4, k=1)),
}


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("encoding", IMAGE_FACTORIES)
def test_file_encoding_does_not_change_session(phantom, encoding, suffix):
    clean, session = (
        phantom.read_session("clean"),
        phantom.read_session(make_image=IMAGE_FACTORIES[encoding], suffix=suffix),
    )
    assert session.digests == clean.digests
    assert session.mask.volumes_ml == pytest.approx(clean.mask.volumes_ml)
    t1c = resample_volume(session.images["t1c"], clean.source_grid, labels=False)
    np.testing.assert_array_equal(t1c, phantom.arrays["t1c"], strict=True)
    np.testing.assert_array_equal(session.mask.labels, phantom.arrays["mask"], strict=True)


def test_itk_mask_saved_under_qform_is_aligned_to_sform(phantom):
    def make_coregistered_image(array, affine):
        """Keep the scanner's qform beside a different sform, as SPM's co-registration does."""
        image = nib.Nifti1Image(array, affine)
        image.set_qform(nib.affines.from_matvec(np.eye(3), (3, 0, -2)) @ affine, "scanner")
        return image

    session_directory = phantom.write_session(make_image=make_coregistered_image)
    itk_mask = sitk.GetImageFromArray(phantom.arrays["mask"].T)
    itk_mask.CopyInformation(sitk.ReadImage(session_directory / "t1c.nii.gz"))
    sitk.WriteImage(itk_mask, session_directory / "mask.nii.gz")
    assert not np.allclose(nib.load(session_directory / "mask.nii.gz").affine, phantom.affine)
    assert (
        read_session(find_session(session_directory)).digests
        == phantom.read_session("clean").digests
    )


def test_scan_digests_differ_between_scans(phantom):
    clean = phantom.read_session("clean")
    flair = phantom.arrays["flair"].copy()
    flair[20, 20, 20] += 1
    swapped = {"flair": phantom.arrays["t2w"], "t2w": phantom.arrays["flair"]}
    others = [
        phantom.read_session("one voxel", flair=flair),
        phantom.read_session("moved", make_image=phantom.make_transformed_factory(shift=(0, 1, 0))),
        phantom.read_session("swapped", **swapped),
        phantom.read_session("fewer", t2w=None),
    ]
    assert len({session.scan_digests for session in [clean, *others]}) == 5


def test_edited_mask_or_file_subset_shares_scan_digests(phantom):
    edited = np.where(phantom.arrays["mask"] == 4, 0, phantom.arrays["mask"])
    clean, corrected = phantom.read_session("a"), phantom.read_session("b", mask=edited)
    assert clean.scan_digests[:4] == corrected.scan_digests[:4]
    assert clean.digests["mask"] != corrected.digests["mask"]
    no_mri = dict.fromkeys(clean.images)
    assert set(phantom.read_session("c", **no_mri).scan_digests) < set(clean.scan_digests)
    assert phantom.read_session("d", mask=0 * edited, **no_mri).scan_digests == ()


def test_session_loads_without_one_sequence_and_mask(phantom):
    session = phantom.read_session(t1c=None, mask=None)
    assert list(session.images) == ["t1n", "flair", "t2w"]
    assert (session.mask, session.scheme) == (None, None)
    assert session.source_grid.shape == phantom.brain.shape


def test_float_labels_are_rounded(phantom):
    float_labels = phantom.arrays["mask"] * np.float32(0.99997) + np.float32(1e-6)
    assert phantom.read_session(mask=float_labels).digests == phantom.read_session("clean").digests


def test_empty_mask_has_zero_volume_only_for_known_classes(phantom):
    session = phantom.read_session(mask=np.zeros_like(phantom.arrays["mask"]), labels="brats2021")
    assert session.mask.volumes_ml == {"enhancing": 0, "core": 0, "whole": 0, "cavity": None}


def test_sparse_non_finite_voxels_are_interpolated(phantom):
    t1c, mask = (phantom.arrays[role].astype(np.float32) for role in ("t1c", "mask"))
    t1c[22:25, 30:33, 8:11] = t1c[0, 0, 0] = mask[16, 26, 18] = mask[2, 2, 2] = np.nan
    t1c[20, 10, 17] = np.inf
    session = phantom.read_session(t1c=t1c, mask=mask)
    filled = resample_volume(session.images["t1c"], session.source_grid, labels=False)
    np.testing.assert_array_equal(filled != 0, phantom.brain)
    np.testing.assert_allclose(filled, phantom.arrays["t1c"], atol=120)
    np.testing.assert_array_equal(session.mask.labels, phantom.arrays["mask"])


def test_nan_background_equals_zero_background(phantom):
    arrays = {role: np.where(array != 0, array, np.nan) for role, array in phantom.arrays.items()}
    assert phantom.read_session(**arrays).digests == phantom.read_session("clean").digests


@pytest.mark.parametrize("background", ["shifted", "zero"])
def test_z_scored_images_keep_foreground(phantom, background):
    def compute_z_scores(array):
        return (array - array[phantom.brain].mean()) / array[phantom.brain].std()

    foreground = phantom.brain if background == "zero" else 1
    session = phantom.read_session(
        **{
            sequence: compute_z_scores(phantom.arrays[sequence]) * foreground
            for sequence in ("t1c", "t1n")
        }
    )
    t1c = resample_volume(session.images["t1c"], session.source_grid, labels=False)
    np.testing.assert_array_equal(t1c != 0, phantom.brain)
    expected = compute_z_scores(phantom.arrays["t1c"])
    np.testing.assert_allclose(
        compute_z_scores(t1c)[phantom.brain], expected[phantom.brain], atol=1e-4
    )


INVALID_SESSIONS = {
    "interpolated": (
        lambda phantom: {"mask": gaussian_filter(phantom.arrays["mask"].astype(float), 0.5)},
        "mask.nii.gz .* interpolated",
    ),
    "image as mask": (lambda phantom: {"mask": phantom.arrays["t2w"]}, "mask.nii.gz is an image"),
    "float image as mask": (lambda phantom: {"mask": phantom.arrays["t2w"] / 7.77}, "is an image"),
    "mask as image": (
        lambda phantom: {"t2w": phantom.brain.astype(np.uint8)},
        "t2w.nii.gz is a mask",
    ),
    "mask twice": (
        lambda phantom: {"t2w": phantom.arrays["mask"]},
        "t2w.nii.gz and .*mask.nii.gz hold",
    ),
    "brain mask": (lambda phantom: {"mask": phantom.brain.astype(np.uint8)}, "is a brain mask"),
    "brain mask alone": (
        lambda phantom: (
            dict.fromkeys(phantom.arrays)
            | {
                "mask": phantom.make_transformed_factory(4 * np.eye(3))(
                    phantom.brain.astype(np.uint8), phantom.affine
                )
            }
        ),
        "is a brain mask",
    ),
    "stray label": (
        lambda phantom: {"mask": phantom.arrays["mask"] * 2},
        "brats2024 has no 6 or 8",
    ),
    "blank": (lambda phantom: {"flair": np.zeros(phantom.brain.shape)}, "flair.nii.gz is blank"),
    "constant": (
        lambda phantom: {"flair": np.full(phantom.brain.shape, 7.0)},
        "flair.nii.gz is blank",
    ),
    "nan brain": (
        lambda phantom: {"t2w": np.where(phantom.brain, np.nan, 0)},
        "too many to fill in",
    ),
    "nan mask": (
        lambda phantom: {"mask": np.full(phantom.brain.shape, np.nan)},
        "too many to fill in",
    ),
    "same image twice": (
        lambda phantom: {"t1n": phantom.arrays["t1c"].astype(np.float32)},
        "t1c.nii.gz and .*t1n.nii.gz hold the same voxels",
    ),
    "mask elsewhere": (
        lambda phantom: {"mask": nib.Nifti1Image(phantom.arrays["mask"], np.eye(4))},
        "mask.nii.gz does not overlap",
    ),
    "image elsewhere": (
        lambda phantom: {"t2w": nib.Nifti1Image(phantom.arrays["t2w"], np.eye(4))},
        "t2w.nii.gz do not overlap",
    ),
}


@pytest.mark.parametrize("case_name", INVALID_SESSIONS)
def test_invalid_session_raises_with_cause(phantom, case_name):
    make_arrays, message = INVALID_SESSIONS[case_name]
    with pytest.raises(InputError, match=message):
        phantom.read_session(labels="brats2024", **make_arrays(phantom))


def test_sequence_with_partial_coverage_is_accepted(phantom):
    slab = nib.Nifti1Image(phantom.arrays["t1n"], phantom.affine).slicer[:, :, 15:20]
    assert phantom.read_session(t1n=slab).images["t1n"].data.shape[2] == 5
