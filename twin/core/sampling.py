"""Deterministic voxel subsampling, for statistics that do not require every voxel."""

import numpy as np

from twin.core.grid import Grid, Volume

_SAMPLE_SIZE = 5000


def sample_nonzero_points(volume: Volume) -> np.ndarray:
    """Return up to 5000 evenly strided non-zero voxel positions, as (n, 3) in RAS mm."""
    nonzero_indices = np.flatnonzero(volume.data != 0)
    sampled_indices = nonzero_indices[:: len(nonzero_indices) // _SAMPLE_SIZE + 1]
    return volume.grid.to_world(
        np.column_stack(np.unravel_index(sampled_indices, volume.data.shape))
    )


def sample_nonzero_values(volume: Volume) -> np.ndarray:
    """Return the non-zero values at stride 3, or at stride 1 if that yields fewer than 5000."""
    strided = volume.data[::3, ::3, ::3]
    data = strided if np.count_nonzero(strided) >= _SAMPLE_SIZE else volume.data
    return data[data != 0]


def get_nearest_values(volume: Volume, points_mm: np.ndarray) -> np.ndarray:
    """Return the nearest voxel value for each of (n, 3) `points_mm`; zero outside the grid."""
    is_inside = is_inside_grid(volume.grid, points_mm)
    values = np.zeros(len(points_mm), dtype=volume.data.dtype)
    values[is_inside] = volume.data[*_get_nearest_indices(volume.grid, points_mm[is_inside]).T]
    return values


def compute_overlap_fraction(volume: Volume, *others: Volume) -> float:
    """Estimate the fraction of the non-zero voxels of `volume` that overlap any of `others`."""
    points_mm = sample_nonzero_points(volume)
    return float(
        np.any([get_nearest_values(other, points_mm) != 0 for other in others], axis=0).mean()
    )


def is_inside_grid(grid: Grid, points_mm: np.ndarray) -> np.ndarray:
    """Return whether each of (n, 3) `points_mm` lies in the field of view of `grid`."""
    indices = _get_nearest_indices(grid, points_mm)
    return np.logical_and.reduce((indices >= 0) & (indices < grid.shape), axis=1)


def _get_nearest_indices(grid: Grid, points_mm: np.ndarray) -> np.ndarray:
    return np.rint(grid.to_index(points_mm)).astype(int)
