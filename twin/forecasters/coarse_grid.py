"""The coarse grid of 2 mm cells on which forecasts are computed, and the growth domain mask."""

import numpy as np

from twin.core.boxes import crop_with_padding
from twin.core.grid import Box
from twin.core.scan import Observation

CELL_MM = 2


def downsample_to_cells(voxels: np.ndarray) -> np.ndarray:
    """Return the mean of each 2 x 2 x 2 block of `voxels`, whose dimensions must all be even."""
    voxels = voxels.view(np.uint8) if voxels.dtype == bool else voxels
    voxels = voxels[::2] + voxels[1::2]
    voxels = voxels[:, ::2] + voxels[:, 1::2]
    return (voxels[..., ::2] + voxels[..., 1::2]) * np.float32(1 / 8)


def make_growth_domain_mask(observation: Observation, box: Box) -> np.ndarray:
    """Return the mask of the brain, excluding the cavity, within `box`.

    Without MRI the brain boundary is unknown, and the grid boundary is used instead.
    """
    tissue = crop_with_padding(observation.segmentation.labels, box) != 0
    for image in observation.scan.images.values() or [
        np.broadcast_to(True, observation.scan.grid.shape)
    ]:
        tissue |= crop_with_padding(image, box) != 0
    return tissue & ~crop_with_padding(observation.cavity, box)
