"""A multi-resolution image pyramid at 2, 4 and 8 mm, with trilinear interpolation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twin.core.grid import Grid, Volume
from twin.core.sampling import sample_nonzero_values

LEVEL_SPACINGS_MM = (2, 4, 8)
_PADDING_VOXELS = 2


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """One resolution of an image.

    Attributes:
        weighted_intensity: The normalized intensity times `support`.
        support: The fraction of each voxel that is foreground.
        spacing_mm: The nominal voxel size.
    """

    weighted_intensity: np.ndarray
    support: np.ndarray
    grid: Grid
    spacing_mm: int

    @cached_property
    def interior_image(self) -> Volume:
        """The intensity divided by the support, which removes the edge at the outline."""
        return Volume(
            self.weighted_intensity / np.maximum(self.support, np.float32(1e-3)), self.grid
        )

    @cached_property
    def outline_image(self) -> Volume:
        """The intensity plus the support, which makes the outline the strongest edge."""
        return Volume(self.weighted_intensity + self.support, self.grid)

    def sample_points(self, point_count: int, min_support: float) -> np.ndarray:
        """Return (point_count, 3) seeded random points in mm with at least `min_support`.

        The points are jittered, because lattice points would favour whole-voxel translations.
        """
        rng = np.random.default_rng(0)
        flat_indices = np.flatnonzero(self.support >= min(min_support, self.support.max()))
        sampled_indices = np.unravel_index(
            np.sort(rng.choice(flat_indices, point_count)), self.grid.shape
        )
        return self.grid.to_world(
            np.column_stack(sampled_indices) + rng.uniform(-0.5, 0.5, (point_count, 3))
        )

    def contains_points(self, points_mm: np.ndarray, min_support: float) -> np.ndarray:
        """Return whether the voxel nearest to each of (n, 3) `points_mm` has `min_support`."""
        nearest_indices = np.rint(self.grid.to_index(points_mm)).astype(int)
        return (
            self.support[*np.clip(nearest_indices, 0, np.array(self.grid.shape) - 1).T]
            >= min_support
        )


def build_pyramid(image: Volume) -> dict[int, PyramidLevel]:
    """Return the levels of `image` by spacing in mm, with intensities scaled to [0, 1]."""
    foreground = image.data != 0
    low, high = np.percentile(sample_nonzero_values(image).astype(float), (0.5, 99.5))
    # Clipping keeps bright vessels from dominating the intensity range.
    weighted_intensity = image.data.astype(np.float32)
    weighted_intensity -= np.float32(low)
    weighted_intensity /= np.float32(high - low or 1)
    np.clip(weighted_intensity, 0, 1, out=weighted_intensity)
    weighted_intensity *= foreground
    level, levels = PyramidLevel(weighted_intensity, foreground, image.grid, 0), {}
    for spacing_mm in LEVEL_SPACINGS_MM:
        levels[spacing_mm] = level = _downsample_level(level, spacing_mm)
    return levels


def interpolate_with_gradient(
    volume: Volume, points_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return trilinear values (n,) and gradients per mm (n, 3) at the (n, 3) `points_mm`.

    Points outside `volume` are clamped to its border.
    """
    shape = np.array(volume.grid.shape)
    position = np.clip(volume.grid.to_index(points_mm), 0, shape - 1.001)
    corner = position.astype(int)
    x, y, z = (position - corner).T.astype(np.float32)
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    offsets = np.moveaxis(np.indices((2, 2, 2)), 0, -1) @ strides
    cube = volume.data.ravel()[offsets[..., None] + corner @ strides]
    x_difference = cube[1] - cube[0]
    square = cube[0] + x * x_difference
    x_difference = x_difference[0] + y * (x_difference[1] - x_difference[0])
    y_difference = square[1] - square[0]
    line = square[0] + y * y_difference
    xy_gradients = [pair[0] + z * (pair[1] - pair[0]) for pair in (x_difference, y_difference)]
    gradient = np.column_stack([*xy_gradients, line[1] - line[0]])
    return line[0] + z * gradient[:, 2], gradient @ np.linalg.inv(volume.grid.affine[:3, :3])


def _downsample_level(level: PyramidLevel, spacing_mm: int) -> PyramidLevel:
    factors = np.maximum(np.rint(spacing_mm / level.grid.spacing_mm), 1).astype(int)
    arrays = [level.weighted_intensity, level.support]
    for axis, factor in enumerate(factors):
        blur = level.grid.spacing_mm[axis] < 1.5 * spacing_mm  # Thick slices are already blurred.
        arrays = [_downsample_axis(array, axis, factor, blur) for array in arrays]
    to_finer = np.diag([*factors, 1.0])
    to_finer[:3, 3] = (factors - 1) / 2 - _PADDING_VOXELS * factors
    weighted_intensity, support = map(np.ascontiguousarray, arrays)
    return PyramidLevel(
        weighted_intensity,
        support,
        Grid(weighted_intensity.shape, level.grid.affine @ to_finer),
        spacing_mm,
    )


def _downsample_axis(array: np.ndarray, axis: int, factor: int, blur: bool) -> np.ndarray:
    shape = list(array.shape)
    shape[axis] = -(-shape[axis] // factor) + 2 * _PADDING_VOXELS
    result = np.zeros(shape, np.float32)
    source, sums = np.moveaxis(array, axis, 0), np.moveaxis(result, axis, 0)
    for phase in range(factor):
        phase_slices = source[phase::factor]
        sums[_PADDING_VOXELS : _PADDING_VOXELS + len(phase_slices)] += phase_slices
    if blur:
        sums[1:-1] += (sums[:-2] + sums[2:]) / 2
    result /= factor * (2 if blur else 1)
    return result
