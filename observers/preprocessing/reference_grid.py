"""Create a twin's grid, and resample a session to it."""

from dataclasses import replace

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import POSITION_TOLERANCE_MM, Grid, Volume
from twin.core.resample import (
    crop_to_nonzero,
    get_outer_corners_mm,
    is_same_lattice,
    reorient_to_ras,
    resample_volume,
)
from twin.core.sampling import is_inside_grid, sample_nonzero_points
from twin.core.scan import Scan
from twin.observers.preprocessing.sanitization import reduce_float_precision
from twin.observers.session.types import Session

WHOLE_BRAIN_EXTENT_MM = np.array([160, 196, 160])
GRID_MARGIN_MM = 12
MAX_EXTENT_MM = 400
# The fraction of an image that may fall outside the grid: the tip of the brainstem, stray voxels.
MAX_OUTSIDE_GRID_FRACTION = 0.005

_OUTSIDE_GRID_REMEDY = (
    "Register this visit to the twin's first scan, or check that it is the same patient's."
)


def create_twin_grid(session: Session) -> Grid:
    """Return a 1 mm RAS grid that holds a whole brain, even if `session` shows only a part.

    Raises:
        InputError: If the session spans more than `MAX_EXTENT_MM`.
    """
    volumes = list(session.images.values())
    if volumes and (tumour := _crop_tumour(session)):
        volumes.append(tumour)
    grids = [volume.grid for volume in volumes] or [session.source_grid]
    corners = np.vstack([get_outer_corners_mm(grid) for grid in grids])
    low, high = corners.min(axis=0), corners.max(axis=0)
    if (high - low).max() > MAX_EXTENT_MM:
        raise InputError(
            f"{session.directory}: the scan spans {(high - low).max():.0f} mm, and the limit for a "
            f"head is {MAX_EXTENT_MM} mm. Check the voxel size in its headers, or crop it."
        )
    lattice_corner = _find_lattice_corner(session.source_grid)
    start = np.floor(
        np.minimum(low, high - WHOLE_BRAIN_EXTENT_MM)
        - GRID_MARGIN_MM
        - lattice_corner
        + POSITION_TOLERANCE_MM
    )
    stop = np.ceil(
        np.maximum(high, low + WHOLE_BRAIN_EXTENT_MM)
        + GRID_MARGIN_MM
        - lattice_corner
        - POSITION_TOLERANCE_MM
    )
    affine = np.eye(4)
    affine[:3, 3] = lattice_corner + start + 0.5
    return Grid(tuple(int(size) for size in stop - start), affine)


def resample_to_grid(session: Session, grid: Grid, transform: np.ndarray | None = None) -> Scan:
    """Return `session` as a scan on `grid`. The mask is moved, but keeps its own voxels.

    Args:
        session: A preprocessed session.
        grid: The twin's grid.
        transform: The 4 x 4 session-to-twin transform in RAS mm. None for identity.

    Raises:
        InputError: If a labelled voxel, or more than `MAX_OUTSIDE_GRID_FRACTION` of an image,
            falls outside `grid`.
    """
    if transform is not None:
        session = replace(
            session,
            images={
                name: image.apply_transform(transform) for name, image in session.images.items()
            },
            mask=session.mask
            and replace(session.mask, grid=session.mask.grid.apply_transform(transform)),
        )
    if (tumour := _crop_tumour(session)) and not _contains_grid(grid, tumour.grid):
        points = tumour.grid.to_world(np.argwhere(tumour.data))
        if outside_count := np.count_nonzero(~is_inside_grid(grid, points)):
            raise InputError(
                f"{session.directory}: {outside_count:,} of the mask's {len(points):,} labelled "
                f"voxels fall outside the twin's grid. {_OUTSIDE_GRID_REMEDY}"
            )
    for sequence, image in session.images.items():
        if not _contains_grid(grid, image.grid):
            fraction = 1 - is_inside_grid(grid, sample_nonzero_points(image)).mean()
            if fraction > MAX_OUTSIDE_GRID_FRACTION:
                raise InputError(
                    f"{session.directory}: {fraction:.1%} of the {sequence} image falls outside "
                    f"the twin's grid. {_OUTSIDE_GRID_REMEDY}"
                )
    images = {sequence: _resample_image(image, grid) for sequence, image in session.images.items()}
    return Scan(grid, images, session.mask)


def _resample_image(image: Volume, grid: Grid) -> np.ndarray:
    values = resample_volume(image, grid, labels=False)
    if is_same_lattice(image.grid, grid):
        return values
    # Interpolating the brain's support as well undoes the darkening of its edge by the background.
    support = resample_volume(Volume(image.data != 0, image.grid), grid, labels=False)
    values = np.divide(values, support, out=np.zeros_like(values), where=support >= 0.5)
    # Precision beyond the scanner's quantization would only enlarge the store.
    is_integer = image.data.dtype.kind in "iu"
    return (
        np.rint(values).astype(image.data.dtype) if is_integer else reduce_float_precision(values)
    )


def _find_lattice_corner(source: Grid) -> np.ndarray:
    """Return a voxel corner of `source` in mm, or -0.5 mm on each axis if it is oblique."""
    ras_grid = reorient_to_ras(Volume(np.broadcast_to(0, source.shape), source)).grid
    diagonal_affine = ras_grid.affine.copy()
    diagonal_affine[:3, :3] = np.diag(ras_grid.spacing_mm)
    if not ras_grid.is_close_to(Grid(ras_grid.shape, diagonal_affine)):
        return np.full(3, -0.5)
    return np.round(get_outer_corners_mm(ras_grid)[0], 3)


def _crop_tumour(session: Session) -> Volume | None:
    return crop_to_nonzero(Volume(session.mask.labels, session.mask.grid)) if session.mask else None


def _contains_grid(grid: Grid, other: Grid) -> bool:
    return bool(is_inside_grid(grid, other.corners_mm).all())
