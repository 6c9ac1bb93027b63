"""Measure the outline of a skull-stripped image for signs of missing anatomy."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from twin.core.grid import Grid, Volume
from twin.core.sampling import get_nearest_values, is_inside_grid

_SAMPLE_SPACING_MM = 3
_MIN_PLANE_TOLERANCE_MM = 1.2
# The slope step and the added tolerance in mm of each pass of the coarse-to-fine plane search.
_PLANE_SEARCH_PASSES = ((0.25, 5.0), (0.06, 1.0), (0.015, 0.0))
_SLOPE_OFFSETS = np.array(list(itertools.product(range(-4, 5), repeat=2)), np.float32)
# Outlines of one brain differ by this much between sequences, visits and extraction tools.
OUTLINE_TOLERANCE_MM = 4
_NEIGHBOUR_DIRECTIONS = np.vstack([np.eye(3), -np.eye(3)])
# A line enters a skull-stripped brain about once.
MAX_RUNS_PER_LINE = 2


@dataclass(frozen=True, eq=False)
class PlanarFace:
    """A planar part of an outline, such as the border of a field of view leaves.

    Attributes:
        area_cm2: The area of the outline that lies in the plane.
        normal: The outward unit normal in RAS, with shape (3,).
        offset_mm: The dot product of `normal` with any point of the plane.
    """

    area_cm2: float
    normal: np.ndarray
    offset_mm: float


def find_planar_faces(image: Volume) -> tuple[PlanarFace, ...]:
    """Return the largest planar face of the non-zero voxels on each of the six sides of `image`.

    A face may be oblique to the voxel axes, as after resampling to an atlas.
    """
    grid = image.grid
    packed_foreground = np.packbits(image.data != 0).tobytes()
    return _fit_planar_faces(packed_foreground, grid.shape, tuple(grid.affine.ravel().round(6)))


def measure_slice_gap_mm(image: Volume) -> float:
    """Return the total thickness of the mostly zero slices that have brain on both sides."""
    gaps_mm, strides = [], _get_sample_strides(image)
    for axis, spacing_mm in enumerate(image.grid.spacing_mm):
        counts = np.count_nonzero(_sample_columns(image, axis, strides), axis=(0, 1))
        envelope = np.minimum(
            np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1]
        )
        is_gap = (counts < 0.25 * envelope) & (envelope > 0.2 * counts.max())
        gaps_mm.append(float(np.count_nonzero(is_gap) * spacing_mm))
    return max(gaps_mm)


def find_concavity_points(image: Volume) -> tuple[np.ndarray, float]:
    """Sample the zero region that the brain encloses along two axes, without its outer 3 mm.

    The brain encloses the sella in this way, so the inferior midline is omitted. A windowed image
    has no such region.

    Returns:
        The points in RAS mm with shape (n, 3), and the volume in mL that each represents.
    """
    strides = _get_sample_strides(image)
    foreground = image.data[*(slice(None, None, stride) for stride in strides)] != 0
    if not foreground.any() or is_windowed(image):
        return np.empty((0, 3)), 0
    enclosing_axis_count = sum(
        (
            np.logical_or.accumulate(foreground, axis)
            & np.flip(np.logical_or.accumulate(np.flip(foreground, axis), axis), axis)
        ).astype(np.uint8)
        for axis in range(3)
    )
    points_mm = image.grid.to_world(
        np.argwhere(~foreground & (enclosing_axis_count >= 2)) * strides
    )
    offsets_mm = points_mm - image.grid.to_world(np.argwhere(foreground).mean(axis=0) * strides)
    points_mm = points_mm[(np.abs(offsets_mm[:, 0]) > 28) | (offsets_mm[:, 2] > -5)]
    point_ml = float(strides.prod() * image.grid.voxel_ml)
    return points_mm[~is_covered(image, points_mm, _SAMPLE_SPACING_MM)], point_ml


def is_covered(
    image: Volume, points_mm: np.ndarray, tolerance_mm: float = OUTLINE_TOLERANCE_MM
) -> np.ndarray:
    """Return whether `image` is non-zero at each of (n, 3) `points_mm`, or `tolerance_mm` away."""
    is_inside = get_nearest_values(image, points_mm) != 0
    for offset_mm in tolerance_mm * _NEIGHBOUR_DIRECTIONS:
        is_inside[~is_inside] = get_nearest_values(image, points_mm[~is_inside] + offset_mm) != 0
    return is_inside


def is_imaged(image: Volume, points_mm: np.ndarray) -> np.ndarray:
    """As `is_covered`, but all of a windowed image's bounding box counts, since zero is a value."""
    is_known = is_covered(image, points_mm)
    if not is_known.all() and is_windowed(image):
        is_known |= is_inside_grid(image.grid, points_mm)
    return is_known


def is_windowed(image: Volume) -> bool:
    """Return whether fluid is clipped to zero, so that the sulci fragment the foreground."""
    return measure_runs_per_line(image) > MAX_RUNS_PER_LINE


def measure_runs_per_line(image: Volume) -> float:
    """Return the mean number of foreground runs along the second axis, where there is any."""
    columns = _sample_columns(image, 1, _get_sample_strides(image))
    run_count = np.count_nonzero(np.diff(columns, axis=-1, prepend=False) & columns)
    return float(run_count / max(int(np.count_nonzero(columns.any(axis=-1))), 1))


def _get_sample_strides(image: Volume) -> np.ndarray:
    return np.maximum(np.rint(_SAMPLE_SPACING_MM / image.grid.spacing_mm), 1).astype(int)


def _sample_columns(image: Volume, axis: int, strides: np.ndarray) -> np.ndarray:
    """Return the foreground with `axis` last and complete, and the other two axes strided."""
    first_stride, second_stride = np.delete(strides, axis)
    return np.moveaxis(image.data, axis, -1)[::first_stride, ::second_stride] != 0


@lru_cache(maxsize=8)  # A visit's sequences often share one outline, and several checks use it.
def _fit_planar_faces(
    packed_foreground: bytes, shape: tuple[int, ...], affine: tuple[float, ...]
) -> tuple[PlanarFace, ...]:
    foreground = np.unpackbits(np.frombuffer(packed_foreground, np.uint8), count=math.prod(shape))
    image = Volume(foreground.reshape(shape), Grid(shape, np.reshape(affine, (4, 4))))
    strides = _get_sample_strides(image)
    return tuple(
        _fit_planar_face(image, axis, sign, strides) for axis in range(3) for sign in (-1, 1)
    )


def _fit_planar_face(image: Volume, axis: int, sign: int, strides: np.ndarray) -> PlanarFace:
    """Find the supporting plane with the most points of the height map along `sign` * `axis`."""
    columns = _sample_columns(image, axis, strides)[..., ::-sign]
    spacing_mm = image.grid.spacing_mm
    lateral_mm = np.delete(spacing_mm, axis)
    column_mm = lateral_mm * np.delete(strides, axis)
    has_foreground = columns.any(axis=-1)
    directions = image.grid.affine[:3, :3] / spacing_mm
    if not has_foreground.any():
        return PlanarFace(0, sign * directions[:, axis], 0)
    positions_mm = (np.argwhere(has_foreground) * column_mm).astype(np.float32)
    heights_mm = (-columns.argmax(axis=-1)[has_foreground] * spacing_mm[axis]).astype(np.float32)
    outlier_count = len(heights_mm) // 100  # Stray voxels must not displace the plane.
    slope, point_count = np.zeros(2, np.float32), 0
    for step, added_tolerance_mm in _PLANE_SEARCH_PASSES:
        slopes = slope + np.float32(step) * _SLOPE_OFFSETS
        residuals_mm = heights_mm - slopes @ positions_mm.T
        plane_mm = -np.partition(-residuals_mm, outlier_count, axis=1)[:, [outlier_count]]
        tolerance_mm = max(_MIN_PLANE_TOLERANCE_MM, 0.9 * spacing_mm.min()) + added_tolerance_mm
        counts = np.count_nonzero(np.abs(residuals_mm - plane_mm) <= tolerance_mm, axis=1)
        best_index = counts.argmax()
        slope, point_count = slopes[best_index], counts[best_index]
    normal = directions @ np.insert(-slope, axis, sign)
    secant = float(np.linalg.norm(normal))
    plane_index = np.zeros(3)
    plane_index[axis] = -plane_mm[best_index, 0] / spacing_mm[axis] - 0.5
    if sign > 0:
        plane_index[axis] = image.grid.shape[axis] - 1 - plane_index[axis]
    return PlanarFace(
        area_cm2=float(point_count * column_mm.prod() * secant / 100),
        normal=normal / secant,
        offset_mm=float(image.grid.to_world(plane_index) @ normal / secant),
    )
