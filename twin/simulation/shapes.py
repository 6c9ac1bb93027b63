"""Approximate signed distances to simple shapes, in mm. They are negative inside."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

# The x, y and z coordinates in mm, as arrays that broadcast to one volume.
Coordinates = Sequence[np.ndarray]


def compute_norm(components: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Euclidean norm, kept above zero so that it can be a divisor."""
    return np.sqrt(reduce(np.add, map(np.square, components)) + 1e-12)


def compute_ellipsoid_distance(
    coordinates: Coordinates, centre_mm: Sequence[float], radii_mm: Sequence[float]
) -> np.ndarray:
    """Return the distance to an axis-aligned ellipsoid, exact to first order at its surface."""
    scaled = [(p - c) / r for p, c, r in zip(coordinates, centre_mm, radii_mm, strict=True)]
    level = compute_norm(scaled)
    slope = compute_norm([axis / radius for axis, radius in zip(scaled, radii_mm, strict=True)])
    return (level - 1) * level / slope


def compute_tube_distance(coordinates: Coordinates, nodes: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the distance to a tube along a polyline. Each node is (x, y, z, radius) in mm."""
    distances = []
    for start, end in pairwise(np.array(nodes, np.float32)):
        step = end - start
        offsets = [axis - origin for axis, origin in zip(coordinates, start[:3], strict=True)]
        projection = sum(offset * length for offset, length in zip(offsets, step[:3], strict=True))
        fraction = np.clip(projection / (step[:3] @ step[:3]), 0, 1)
        residuals = [o - fraction * length for o, length in zip(offsets, step[:3], strict=True)]
        distances.append(compute_norm(residuals) - start[3] - fraction * step[3])
    return reduce(np.minimum, distances)


def compute_smooth_minimum(first: np.ndarray, second: np.ndarray, blend_mm: float) -> np.ndarray:
    """Return the minimum, rounded where the two are within `blend_mm`: the shapes' union."""
    overlap = np.maximum(blend_mm - np.abs(first - second), 0)
    return np.minimum(first, second) - overlap**2 / (4 * blend_mm)
