"""Dimension names for xarray, which requires one size per name within a group."""

from collections.abc import Mapping

import numpy as np

from twin.core.grid import Grid


def assign_dimension_names(
    arrays: Mapping[str, np.ndarray], grids: Mapping[str, Grid]
) -> dict[str, list[str]]:
    """Return each array's dimension names.

    The first distinct grid has x, y, z, the second x2, y2, z2, and so on. Any other axis is named
    NAME_dimN.

    Raises:
        ValueError: If a grid has no array or a different shape from it, or if an array has the name
            of a dimension.
    """
    if unmatched_names := grids.keys() - arrays.keys():
        raise ValueError(f"There are grids but no arrays for {sorted(unmatched_names)}")
    distinct_grids: list[Grid] = []
    dimension_names = {}
    for name, array in arrays.items():
        dimension_names[name] = [f"{name}_dim{axis}" for axis in range(array.ndim)]
        if (grid := grids.get(name)) is None:
            continue
        if array.shape[:3] != tuple(grid.shape):
            raise ValueError(f"{name} has shape {array.shape}, but its grid has {grid.shape}")
        if not any(map(grid.is_close_to, distinct_grids)):
            distinct_grids.append(grid)
        grid_number = 1 + [grid.is_close_to(other) for other in distinct_grids].index(True)
        dimension_names[name][:3] = [
            axis if grid_number == 1 else f"{axis}{grid_number}" for axis in "xyz"
        ]
    if conflicting_names := arrays.keys() & {
        axis for axes in dimension_names.values() for axis in axes
    }:
        raise ValueError(f"{sorted(conflicting_names)} would name both an array and a dimension")
    return dimension_names
