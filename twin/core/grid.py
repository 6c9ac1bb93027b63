"""Voxel grids and their mapping to world coordinates."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

Box = tuple[slice, ...]

POSITION_TOLERANCE_MM = 0.01


def transform_points(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the 4 x 4 affine `transform` to `points` of shape (..., 3)."""
    return points @ transform[:3, :3].T + transform[:3, 3]


@dataclass(frozen=True, eq=False)
class Grid:
    """A 3D voxel lattice in world space. Compare grids with `is_close_to`.

    Attributes:
        shape: The voxel counts along (x, y, z).
        affine: The 4 x 4 matrix that maps a voxel index to its centre in RAS mm.
    """

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel size along each axis in mm, with shape (3,)."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel in mL."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def corners_mm(self) -> np.ndarray:
        """The centres of the corner voxels in RAS mm, with shape (8, 3)."""
        return self.to_world(np.array(list(itertools.product(*((0, n - 1) for n in self.shape)))))

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Convert voxel `indices` of shape (..., 3) to RAS mm."""
        return transform_points(self.affine, indices)

    def to_index(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert RAS `points_mm` of shape (..., 3) to fractional voxel indices."""
        return (points_mm - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def is_close_to(self, other: Grid) -> bool:
        """Return whether the shapes match and all voxels agree within `POSITION_TOLERANCE_MM`."""
        return self.shape == other.shape and bool(
            np.abs(self.corners_mm - other.corners_mm).max() <= POSITION_TOLERANCE_MM
        )

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, whose slices must have explicit bounds."""
        affine = self.affine.astype(float)
        affine[:3, 3] = self.to_world(np.array([axis_slice.start for axis_slice in box]))
        return Grid(tuple(axis_slice.stop - axis_slice.start for axis_slice in box), affine)

    def apply_transform(self, transform: np.ndarray) -> Grid:
        """Return the grid moved by the 4 x 4 world-to-world `transform`, in RAS mm."""
        return Grid(self.shape, transform @ self.affine)

    def to_json(self) -> dict[str, Any]:
        """Return `shape` and `affine` as JSON-serializable lists."""
        return {"shape": [int(n) for n in self.shape], "affine": self.affine.tolist()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Grid:
        """Return the grid that `to_json` serialized as `record`."""
        return cls(tuple(record["shape"]), np.array(record["affine"], dtype=float))


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array with its position in world space.

    Attributes:
        data: The voxel values, with shape `grid.shape`.
        grid: The lattice on which `data` is sampled.
    """

    data: np.ndarray
    grid: Grid

    def apply_transform(self, transform: np.ndarray | None) -> Volume:
        """Return the same data on a grid moved by the 4 x 4 `transform`; None is the identity."""
        return (
            self if transform is None else Volume(self.data, self.grid.apply_transform(transform))
        )
