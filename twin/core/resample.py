"""Resampling and reorientation of volumes in world space."""

import itertools
from collections.abc import Sequence

import numpy as np

from twin.core.boxes import bounding_box, crop_with_padding, paste_into_zeros
from twin.core.grid import Box, Grid, Volume

# This offset makes nearest-neighbour ties independent of floating-point error.
_TIE_BREAK_VOXELS = 1e-3


def resample_volume(volume: Volume, target: Grid, *, labels: bool) -> np.ndarray:
    """Resample `volume` onto the grid `target`.

    Args:
        volume: The source data and its grid.
        target: The output grid.
        labels: Whether to use nearest-neighbour interpolation, which preserves the dtype. Otherwise
            interpolation is linear and yields float32.

    Returns:
        A C-contiguous array of shape `target.shape`, zero outside the source's field of view. If
        `is_same_lattice` holds, it is an exact copy in the source dtype.
    """
    if not is_same_lattice(volume.grid, target):
        return _interpolate_volume(reorient_to_ras(volume), target, labels=labels)
    aligned = _reorient_like(volume, target.affine)
    starts = np.rint(aligned.grid.to_index(target.affine[:3, 3])).astype(int).tolist()
    box = tuple(slice(start, start + n) for start, n in zip(starts, target.shape, strict=True))
    return crop_with_padding(aligned.data, box)


def is_same_lattice(source: Grid, target: Grid) -> bool:
    """Return whether the grids differ only in axis order, flips, extent and whole-voxel shifts."""
    index_transform = np.rint(_compute_index_transform(source, target))
    permutation = index_transform[:3, :3]
    if not np.array_equal(permutation @ permutation.T, np.eye(3)):
        return False
    return target.is_close_to(Grid(target.shape, source.affine @ index_transform))


def reorient_to_ras(volume: Volume) -> Volume:
    """Return a view of `volume` with its axes permuted and flipped to be closest to RAS."""
    return _reorient_like(volume, np.eye(4))


def crop_to_nonzero(volume: Volume, margin: int = 0) -> Volume | None:
    """Return a view of the non-zero bounding box plus `margin` voxels; None if all are zero."""
    box = bounding_box(volume.data, margin=margin)
    return None if box is None else Volume(volume.data[box], volume.grid.crop(box))


def get_outer_corners_mm(grid: Grid) -> np.ndarray:
    """Return the (8, 3) corners of the field of view, half a voxel beyond `Grid.corners_mm`."""
    return grid.to_world(np.array(list(itertools.product(*((-0.5, n - 0.5) for n in grid.shape)))))


def _compute_index_transform(source: Grid, target: Grid) -> np.ndarray:
    """Return the 4 x 4 affine from a `target` index to the `source` index of the same point."""
    return np.linalg.solve(source.affine, target.affine)


def _reorient_like(volume: Volume, reference_affine: np.ndarray) -> Volume:
    """Permute and flip the axes of `volume` to align best with those of `reference_affine`."""
    cosines = np.linalg.solve(reference_affine[:3, :3], volume.grid.affine[:3, :3])
    cosines /= np.linalg.norm(cosines, axis=0)

    def score_axis_order(order: Sequence[int]) -> float:
        return float(np.abs(cosines[:, order].diagonal()).sum())

    order = max(itertools.permutations(range(3)), key=score_axis_order)
    data = volume.data.transpose(order)
    affine = volume.grid.affine[:, [*order, 3]].astype(float)
    for axis, source_axis in enumerate(order):
        if cosines[axis, source_axis] < 0:
            data = np.flip(data, axis)
            affine[:, 3] += affine[:, axis] * (data.shape[axis] - 1)
            affine[:, axis] *= -1
    return Volume(data, Grid(data.shape, affine))


def _compute_footprint(source: Grid, target: Grid) -> Box:
    """Return the box of `target` that covers the field of view of `source`."""
    corners = target.to_index(get_outer_corners_mm(source))
    starts = np.clip(np.floor(corners.min(axis=0)), 0, target.shape).astype(int)
    stops = np.clip(np.ceil(corners.max(axis=0)) + 1, 0, target.shape).astype(int)
    return tuple(map(slice, starts.tolist(), stops.tolist(), strict=True))


def _interpolate_volume(volume: Volume, target: Grid, *, labels: bool) -> np.ndarray:
    import SimpleITK as sitk  # slow to import, and most scans never need it

    dtype = volume.data.dtype if labels else np.dtype(np.float32)
    source = crop_to_nonzero(volume, margin=1)
    if source is None:
        return np.zeros(target.shape, dtype)
    box = _compute_footprint(source.grid, target)
    output_grid = target.crop(box)
    if 0 in output_grid.shape:
        return np.zeros(target.shape, dtype)

    # ITK receives only indices, so its LPS convention is irrelevant. Its axis order is reversed.
    index_transform = _compute_index_transform(source.grid, output_grid)
    transform = sitk.AffineTransform(
        index_transform[2::-1, 2::-1].ravel().tolist(),
        (index_transform[2::-1, 3] + (_TIE_BREAK_VOXELS if labels else 0)).tolist(),
    )
    itk_dtype = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("=")
    resampled = sitk.Resample(
        sitk.GetImageFromArray(np.ascontiguousarray(source.data, dtype=itk_dtype)),
        output_grid.shape[::-1],
        transform,
        sitk.sitkNearestNeighbor if labels else sitk.sitkLinear,
    )
    return paste_into_zeros(
        sitk.GetArrayViewFromImage(resampled).astype(dtype, copy=False), box, target.shape
    )
