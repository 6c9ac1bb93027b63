import itertools

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.resample import get_outer_corners_mm, resample_volume
from twin.observers.mask import MaskObserver
from twin.observers.preprocessing.reference_grid import create_twin_grid, resample_to_grid

OBLIQUE = Rotation.from_euler("xyz", (12, -8, 20), degrees=True).as_matrix()
T1C_ONLY = dict.fromkeys(["t1n", "flair", "t2w"])


def compute_centroid_mm(array, grid):
    return grid.to_world(np.argwhere(array)).mean(axis=0)


@pytest.mark.parametrize("matrix", [np.eye(3), OBLIQUE * (0.9, 0.9, 2.5)], ids=["1mm", "oblique"])
def test_all_48_orientations_give_same_grid_and_digests(phantom, matrix):
    make_image = phantom.make_transformed_factory(matrix)
    clean = phantom.read_session(make_image=make_image, **T1C_ONLY)
    flips = itertools.product((1, -1), repeat=3)
    for index, orientation in enumerate(itertools.product(itertools.permutations(range(3)), flips)):
        images = {
            role: make_image(phantom.arrays[role], phantom.affine).as_reoriented(
                np.transpose(orientation)
            )
            for role in ("t1c", "mask")
        }
        session = phantom.read_session(str(index), **images, **T1C_ONLY)
        assert session.digests == clean.digests
        assert create_twin_grid(session).is_close_to(create_twin_grid(clean))
        np.testing.assert_array_equal(session.mask.labels, images["mask"].dataobj)
        np.testing.assert_allclose(session.source_grid.affine, images["mask"].affine, atol=1e-4)


def test_1_mm_scan_is_resampled_without_interpolation(phantom):
    session = phantom.read_session(
        make_image=phantom.make_transformed_factory(np.diag([-1, -1, 1]))
    )
    scan = resample_to_grid(session, create_twin_grid(session))
    np.testing.assert_array_equal(scan.grid.affine[:3, :3], np.eye(3))
    for sequence, image in scan.images.items():
        round_trip = resample_volume(Volume(image, scan.grid), session.source_grid, labels=False)
        np.testing.assert_array_equal(round_trip, phantom.arrays[sequence], strict=True)


@pytest.mark.parametrize("with_mri", [True, False])
def test_grid_of_cropped_scan_fits_whole_brain(phantom, with_mri):
    session = phantom.read_session() if with_mri else phantom.read_session(t1c=None, **T1C_ONLY)
    points_mm = np.argwhere(phantom.brain | (not with_mri)) + phantom.affine[:3, 3]
    low, high = points_mm.min(axis=0) - 0.5, points_mm.max(axis=0) + 0.5
    corners = get_outer_corners_mm(create_twin_grid(session))
    np.testing.assert_allclose(corners[0], high - (160, 196, 160) - 12)
    np.testing.assert_allclose(corners[-1], low + (160, 196, 160) + 12)


@pytest.mark.parametrize("matrix", [OBLIQUE, np.diag([0.5, 0.5, 5])], ids=["oblique", "thick"])
def test_interpolation_preserves_centroid_volume_and_edge_intensity(phantom, matrix):
    session = phantom.read_session(make_image=phantom.make_transformed_factory(matrix), **T1C_ONLY)
    scan = resample_to_grid(session, create_twin_grid(session))
    t1c, source = scan.images["t1c"], session.source_grid
    assert t1c.dtype == np.int16
    assert t1c[t1c != 0].min() >= phantom.arrays["t1c"][phantom.brain].min()
    brain_ml = phantom.brain.sum() * source.voxel_ml
    assert np.count_nonzero(t1c) / 1000 == pytest.approx(brain_ml, rel=0.05)

    observed = MaskObserver().observe(scan, {}).segmentation
    enhancing = phantom.arrays["mask"] == 3
    assert observed.grid is scan.grid
    assert observed.volumes_ml["enhancing"] == pytest.approx(enhancing.sum() * source.voxel_ml)
    for resampled in (observed.labels == 3, t1c > 800):
        np.testing.assert_allclose(
            compute_centroid_mm(resampled, scan.grid),
            compute_centroid_mm(enhancing, source),
            atol=0.3,
        )


def test_interpolated_floats_keep_11_bits_and_match_integers(phantom):
    resampled = []
    for name, t1c in (("whole", phantom.arrays["t1c"]), ("floats", phantom.arrays["t1c"] / 1000)):
        session = phantom.read_session(
            name, make_image=phantom.make_transformed_factory(OBLIQUE), t1c=t1c, **T1C_ONLY
        )
        resampled.append(resample_to_grid(session, create_twin_grid(session)).images["t1c"])
    integers, floats = resampled
    assert not (np.frexp(floats)[0] * 2**11 % 1).any()
    np.testing.assert_allclose(1000 * floats, integers, atol=1)


@pytest.mark.parametrize(("scale", "limit_mm"), [((15, 1, 1), 400), ((19, 19, 19), 600)])
def test_excessive_extent_raises(phantom, scale, limit_mm):
    with pytest.raises(InputError, match=f"limit.* is {limit_mm} mm"):
        create_twin_grid(
            phantom.read_session(
                make_image=phantom.make_transformed_factory(np.diag(scale)), mask=None
            )
        )


def test_single_labelled_voxel_outside_grid_raises(phantom):
    mask = phantom.arrays["mask"].copy()
    mask[39, 0, 0] = 2
    session = phantom.read_session(mask=mask)
    resample_to_grid(session, session.source_grid)
    with pytest.raises(InputError, match=r"visit: 1 of the mask's .* outside"):
        resample_to_grid(session, session.source_grid.crop(np.s_[0:39, 0:46, 0:36]))


def test_image_outside_grid_raises_only_above_max_fraction(phantom):
    session = phantom.read_session()
    scan = resample_to_grid(session, session.source_grid.crop(np.s_[0:40, 4:40, 0:36]))
    assert 0 < phantom.brain.sum() - np.count_nonzero(scan.images["t1c"]) < 90
    with pytest.raises(InputError, match="of the t1c image falls outside"):
        resample_to_grid(session, session.source_grid.crop(np.s_[0:40, 0:36, 0:36]))


def test_mask_observer_preserves_unknown_classes_and_memory(phantom):
    mask = nib.Nifti1Image((phantom.arrays["mask"] == 3).astype(np.uint8), phantom.affine)
    session, memory = phantom.read_session(mask=mask, labels="enhancing"), {"tokens": np.ones(2)}
    observation = MaskObserver().observe(resample_to_grid(session, session.source_grid), memory)
    assert observation.segmentation.partial
    assert observation.segmentation.volumes_ml["whole"] is None
    assert observation.memory is memory


def test_mask_observer_raises_without_mask(phantom):
    session = phantom.read_session(mask=None)
    with pytest.raises(InputError, match="no tumour mask"):
        MaskObserver().observe(resample_to_grid(session, session.source_grid), {})
