import itertools
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from twin.core.grid import Grid, Volume
from twin.core.resample import reorient_to_ras, resample_volume

ORIENTATIONS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]


def make_grid(shape, spacing=1.0, origin=(0, 0, 0), degrees=(0, 0, 0)):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return Grid(shape, nib.affines.from_matvec(rotation * spacing, origin))


def make_random_volume(grid):
    return Volume(np.random.default_rng(0).integers(1, 99, grid.shape, dtype=np.int16), grid)


def reorient_volume(volume, orientation):
    image = nib.Nifti1Image(volume.data, volume.grid.affine).as_reoriented(orientation)
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


def compute_world_coordinates(grid):
    return grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1))


@pytest.mark.parametrize("degrees", [(0, 0, 0), (10, -20, 30)])
def test_every_axis_order_is_copied_exactly(degrees):
    volume = make_random_volume(make_grid((4, 5, 6), (1, 2, 3), (3.3, -7, 1), degrees))
    for orientation in ORIENTATIONS:
        reoriented = reorient_volume(volume, orientation)
        copy = resample_volume(reoriented, volume.grid, labels=False)
        np.testing.assert_array_equal(copy, volume.data, strict=True)
        assert copy.flags.c_contiguous
        assert not np.shares_memory(copy, reoriented.data)
        assert reorient_to_ras(reoriented).grid.is_close_to(volume.grid)


def test_whole_voxel_shift_within_tolerance_pads_and_crops():
    volume = make_random_volume(make_grid((4, 4, 4)))
    resampled = resample_volume(
        volume, make_grid((4, 6, 4), origin=(2 + 1e-5, -1, 0)), labels=False
    )
    expected = np.zeros((4, 6, 4), dtype=np.int16)
    expected[:2, 1:5] = volume.data[2:]
    np.testing.assert_array_equal(resampled, expected, strict=True)


def test_oblique_interpolation_preserves_linear_field():
    source = make_grid((40, 30, 20), (1, 1.5, 2.5), (-20, -22, -24), (5, 10, -15))
    target = make_grid((8, 9, 10), origin=(0.3, -4, -9))
    slope = np.array([1.0, -2.0, 3.0])
    resampled = resample_volume(
        Volume(compute_world_coordinates(source) @ slope + 500, source), target, labels=False
    )
    assert resampled.dtype == np.float32
    np.testing.assert_allclose(
        resampled, compute_world_coordinates(target) @ slope + 500, atol=1e-3
    )


def test_upsampling_preserves_outer_half_of_thick_slices():
    volume = make_random_volume(make_grid((3, 3, 3), (1, 1, 5)))
    upsampled = resample_volume(volume, make_grid((3, 3, 17), origin=(0, 0, -3)), labels=True)
    expected = np.pad(volume.data.repeat(5, axis=2), [(0, 0), (0, 0), (1, 1)])
    np.testing.assert_array_equal(upsampled, expected, strict=True)


def test_label_ties_are_independent_of_axis_order():
    volume = make_random_volume(make_grid((4, 5, 6), 2.0, (0.1, 0.2, 0.3)))
    target = make_grid((12, 14, 16), origin=(-1.9, -1.8, -1.7))
    first, *others = (
        resample_volume(reorient_volume(volume, orientation), target, labels=True)
        for orientation in ORIENTATIONS
    )
    assert np.count_nonzero(first) == 8 * volume.data.size
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("origin", [(100, 0, 0), (-100.5, 0, 0), (100.5, 0, 0)])
def test_outside_the_field_of_view_is_zero(origin):
    resampled = resample_volume(
        make_random_volume(make_grid((4, 4, 4))), make_grid((5, 5, 5), origin=origin), labels=True
    )
    np.testing.assert_array_equal(resampled, np.zeros((5, 5, 5), np.int16), strict=True)


def test_exact_copy_imports_no_heavy_libraries():
    script = """
import sys, numpy as np
from twin.core.resample import Grid, Volume, resample_volume
grid = Grid((2, 2, 2), np.eye(4))
resample_volume(Volume(np.ones(grid.shape), grid), grid, labels=False)
assert not {"SimpleITK", "scipy", "nibabel", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
