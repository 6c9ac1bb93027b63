"""Axis-aligned voxel boxes, which restrict computation to the region around a tumour."""

import math
from collections.abc import Sequence

import numpy as np

from twin.core.grid import Box

# The fallback for an empty mask, where the caller requires a non-empty box.
SINGLE_VOXEL_BOX: Box = (slice(0, 1),) * 3


def bounding_box(*arrays: np.ndarray, margin: int = 0) -> Box | None:
    """Return the smallest box that contains the non-zero voxels of all `arrays`.

    Args:
        *arrays: One or more (x, y, z) arrays of equal shape.
        margin: Voxels to add on each side, clipped to the array bounds.

    Returns:
        One slice per axis, or None if every voxel is zero.
    """
    shape = arrays[0].shape
    occupied = [np.zeros(size, dtype=bool) for size in shape]
    for array in arrays:
        nonzero = array if array.dtype == bool else array != 0
        projection = np.asarray(nonzero.any(axis=0))
        occupied[0] |= nonzero.any(axis=(1, 2))
        occupied[1] |= projection.any(axis=1)
        occupied[2] |= projection.any(axis=0)
    if not occupied[0].any():
        return None
    tight_box = tuple(
        slice(int(indices[0]), int(indices[-1]) + 1) for indices in map(np.flatnonzero, occupied)
    )
    return expand_box(tight_box, margin, shape)


def expand_box(box: Box, margin: float, shape: Sequence[int]) -> Box:
    """Return `box` expanded by `ceil(margin)` voxels on each side, clipped to `shape`."""
    margin_voxels = math.ceil(margin)
    return tuple(
        slice(max(axis_slice.start - margin_voxels, 0), min(axis_slice.stop + margin_voxels, size))
        for axis_slice, size in zip(box, shape, strict=True)
    )


def make_centred_box(centre: Sequence[float] | np.ndarray, shape: Sequence[int]) -> Box:
    """Return a box of `shape` centred on the voxel coordinates `centre`.

    The box may exceed the array bounds; `crop_with_padding` and `paste_into_zeros` accept that.
    """
    starts = [round(float(c) - (size - 1) / 2) for c, size in zip(centre, shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def get_box_centre(box: Box) -> np.ndarray:
    """Return the centre of `box` in voxel coordinates, which may be fractional."""
    return np.array([(axis_slice.start + axis_slice.stop - 1) / 2 for axis_slice in box])


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Return the voxel count of `box` along each axis."""
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


def crop_with_padding(array: np.ndarray, box: Box) -> np.ndarray:
    """Return a copy of `box` from the first three axes of `array`, zero-padded out of bounds."""
    patch = np.zeros(get_box_shape(box) + array.shape[3:], dtype=array.dtype)
    array_box, patch_box = _intersect_with_array(box, array.shape)
    patch[patch_box] = array[array_box]
    return patch


def paste_into_zeros(patch: np.ndarray, box: Box, shape: Sequence[int]) -> np.ndarray:
    """Return a zero array of `shape` with `patch` at `box`; the inverse of `crop_with_padding`."""
    array = np.zeros(tuple(shape), dtype=patch.dtype)
    array_box, patch_box = _intersect_with_array(box, shape)
    array[array_box] = patch[patch_box]
    return array


def _intersect_with_array(box: Box, shape: Sequence[int]) -> tuple[Box, Box]:
    """Return the in-bounds part of `box`, in array indices and in indices relative to `box`."""
    array_box, patch_box = [], []
    for axis_slice, size in zip(box, shape[:3], strict=True):
        start = max(axis_slice.start, 0)
        stop = max(min(axis_slice.stop, size), start)
        array_box.append(slice(start, stop))
        patch_box.append(slice(start - axis_slice.start, stop - axis_slice.start))
    return tuple(array_box), tuple(patch_box)
