"""Upsampling of a contour's displacement from the 2 mm solver grid to the 1 mm proxy."""

import numpy as np

from twin.core.jit import compile_kernel
from twin.forecasters.reaction_diffusion.contours import ProxyCrop

# The half-width of a contour's transition, which approximates the proxy's smoothing.
CONTOUR_BLUR_MM = 2.5
# A contour affects no voxel of a cell that is further from it than this.
NARROW_BAND_MM = 6.0


def apply_contour_change(
    proxy: np.ndarray,
    crop: ProxyCrop,
    layer: tuple[float, float],
    initial_distance_mm: np.ndarray,
    final_distance_mm: np.ndarray,
    passable: np.ndarray,
    origin: np.ndarray,
) -> None:
    """Add the change in one layer to `proxy`, in place.

    A voxel gains the fraction of its empty part that the contour has covered, or loses the fraction
    of its full part that the contour has uncovered. A stationary contour therefore preserves the
    observed values, and a moving contour leaves no residue.

    Args:
        proxy: The 1 mm proxy crop to update.
        crop: The growth domain and attenuation on the same crop.
        layer: The lower and upper proxy level of the layer.
        initial_distance_mm: Each cell's signed distance from the contour before the change.
        final_distance_mm: The same distance after the change.
        passable: The mask of the cells inside the growth domain.
        origin: The index in `proxy` of the first voxel of the first cell.
    """
    changed = initial_distance_mm != final_distance_mm
    changed = changed[1:] | changed[:-1]
    changed = changed[:, 1:] | changed[:, :-1]
    changed = changed[:, :, 1:] | changed[:, :, :-1]
    corners = np.ascontiguousarray(np.argwhere(changed))
    _apply_contour_change_kernel(
        proxy,
        *crop,
        *layer,
        initial_distance_mm,
        final_distance_mm,
        np.ascontiguousarray(passable),
        corners,
        origin + 1,
    )


@compile_kernel(error_model="numpy")
def _apply_contour_change_kernel(
    proxy: np.ndarray,
    tissue: np.ndarray,
    attenuation: np.ndarray,
    corrected_proxy: np.ndarray,
    lower_level: float,
    upper_level: float,
    initial_distance_mm: np.ndarray,
    final_distance_mm: np.ndarray,
    passable: np.ndarray,
    corners: np.ndarray,
    voxel_offset: np.ndarray,
) -> None:
    """Update the eight voxels between the cell centres of each 2 x 2 x 2 block in `corners`."""
    nx, ny, nz = proxy.shape
    for n in range(len(corners)):
        i, j, k = corners[n, 0], corners[n, 1], corners[n, 2]
        for voxel in range(8):
            a, b, c = voxel >> 2, voxel >> 1 & 1, voxel & 1
            x, y, z = (
                voxel_offset[0] + 2 * i + a,
                voxel_offset[1] + 2 * j + b,
                voxel_offset[2] + 2 * k + c,
            )
            if not (0 <= x < nx and 0 <= y < ny and 0 <= z < nz):
                continue
            weight_sum, initial, final = 0.0, 0.0, 0.0
            for corner in range(8):
                p, q, r = corner >> 2, corner >> 1 & 1, corner & 1
                weight = (1 + 2 * (p == a)) * (1 + 2 * (q == b)) * (1 + 2 * (r == c))
                weight *= passable[i + p, j + q, k + r]
                weight_sum += weight
                initial += weight * initial_distance_mm[i + p, j + q, k + r]
                final += weight * final_distance_mm[i + p, j + q, k + r]
            if weight_sum == 0:
                continue
            initial, final = (
                _compute_coverage(initial / weight_sum),
                _compute_coverage(final / weight_sum),
            )
            layer_value = min(max(corrected_proxy[x, y, z], lower_level), upper_level)
            if final < initial:
                proxy[x, y, z] -= (
                    attenuation[x, y, z] * (layer_value - lower_level) * (initial - final) / initial
                )
            elif final > initial and tissue[x, y, z]:
                proxy[x, y, z] += (
                    attenuation[x, y, z]
                    * (upper_level - layer_value)
                    * (final - initial)
                    / (1 - initial)
                )


@compile_kernel()
def _compute_coverage(distance_mm: float) -> float:
    fraction = min(max(0.5 - distance_mm / (2 * CONTOUR_BLUR_MM), 0.0), 1.0)
    return fraction * fraction * (3 - 2 * fraction)
