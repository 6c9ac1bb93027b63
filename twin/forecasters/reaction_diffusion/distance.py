"""Geodesic distance from a contour. A Euclidean distance would seed tumour across a cavity."""

import math

import numpy as np
from scipy.ndimage import binary_dilation

from twin.core.jit import compile_kernel

# The sentinel distance, in cells, of a cell that no path reaches.
UNREACHABLE_DISTANCE = 1000.0


def compute_geodesic_distance(inside_fraction: np.ndarray, passable: np.ndarray) -> np.ndarray:
    """Return the signed geodesic distance, in cells, from a region's boundary; negative inside.

    Args:
        inside_fraction: The (X, Y, Z) fraction of each cell that the region occupies.
        passable: The (X, Y, Z) mask of the cells that a path may cross.
    """
    inside, outside = passable & (inside_fraction >= 0.5), passable & (inside_fraction < 0.5)
    boundary = (inside & binary_dilation(outside)) | (outside & binary_dilation(inside))
    distance = np.pad(
        np.where(boundary, np.abs(inside_fraction - 0.5), UNREACHABLE_DISTANCE),
        1,
        constant_values=UNREACHABLE_DISTANCE,
    )
    _run_fast_sweeping(distance, np.pad(passable & ~boundary, 1))
    return np.where(inside, -1, 1).astype(np.float32) * distance[1:-1, 1:-1, 1:-1]


@compile_kernel(error_model="numpy")
def _run_fast_sweeping(distance: np.ndarray, update_mask: np.ndarray) -> None:
    """Solve |grad distance| = 1 in place on `update_mask`, sweeping along the eight diagonals."""
    nx, ny, nz = distance.shape
    sweep_index, converged_sweep_count = 0, 0
    while sweep_index < 8 or converged_sweep_count < 2:
        converged_sweep_count += 1
        for x in range(1, nx - 1):
            i = nx - 1 - x if sweep_index & 1 else x
            for y in range(1, ny - 1):
                j = ny - 1 - y if sweep_index & 2 else y
                for z in range(1, nz - 1):
                    k = nz - 1 - z if sweep_index & 4 else z
                    if not update_mask[i, j, k]:
                        continue
                    a = min(distance[i - 1, j, k], distance[i + 1, j, k])
                    b = min(distance[i, j - 1, k], distance[i, j + 1, k])
                    c = min(distance[i, j, k - 1], distance[i, j, k + 1])
                    # No update adds less than 1 / sqrt(3).
                    if min(a, b, c) + 0.57 < distance[i, j, k]:
                        candidate = _compute_upwind_distance(
                            np.float64(a), np.float64(b), np.float64(c)
                        )
                        if candidate < distance[i, j, k] - 0.5:
                            converged_sweep_count = 0
                        distance[i, j, k] = min(distance[i, j, k], candidate)
        sweep_index += 1


@compile_kernel(error_model="numpy", inline="always")
def _compute_upwind_distance(a: float, b: float, c: float) -> float:
    """Return the Godunov upwind update, given the smaller neighbour distance on each axis."""
    low, high = min(a, b, c), max(a, b, c)
    middle, high = a + b + c - high - 2 * low, high - low
    if middle >= 1:
        return low + 1
    planar_solution = (middle + math.sqrt(2 - middle**2)) / 2
    if planar_solution <= high:
        return low + planar_solution
    total = middle + high
    return low + (total + math.sqrt(total**2 - 3 * (middle**2 + high**2 - 1))) / 3
