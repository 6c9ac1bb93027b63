"""The tumour proxy: a smooth scalar map in [0, 1] derived from a label map."""

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.grid import Grid
from twin.core.labels import TUMOUR_TISSUES, Tissue

PROXY_WEIGHTS = {Tissue.NON_ENHANCING: 0.7, Tissue.FLAIR: 0.4, Tissue.ENHANCING: 1.0}
SMOOTHING_SIGMA_MM = 1.0
SMOOTHING_RADIUS_MM = 4

# The minimum absolute proxy difference at which a voxel counts as changed.
CHANGE_THRESHOLD = 0.05


def compute_tumour_proxy(
    labels: np.ndarray, tissues: frozenset[Tissue] = TUMOUR_TISSUES
) -> np.ndarray:
    """Return the Gaussian-smoothed `PROXY_WEIGHTS` of `labels`, as float32 in [0, 1].

    Args:
        labels: An (x, y, z) array of `Tissue` values on a 1 mm grid.
        tissues: The classes to include. All others, and the cavity, have weight zero.
    """
    from scipy.ndimage import gaussian_filter  # slow to import, and `twin show` never needs it

    proxy = np.zeros(labels.shape, dtype=np.float32)
    box = bounding_box(labels, margin=SMOOTHING_RADIUS_MM)
    if box is None:
        return proxy
    weight_by_label = np.zeros(len(Tissue) + 1, dtype=np.float32)
    for tissue in tissues & TUMOUR_TISSUES:
        weight_by_label[tissue] = PROXY_WEIGHTS[tissue]
    smoothed = gaussian_filter(
        weight_by_label[labels[box]],
        SMOOTHING_SIGMA_MM,
        mode="constant",
        radius=SMOOTHING_RADIUS_MM,
    )
    proxy[box] = np.clip(smoothed / max(smoothed.max(), 1), 0, 1)
    return proxy


def integrate_proxy_ml(proxy: np.ndarray, grid: Grid) -> float:
    """Return the integral of `proxy` over `grid` in mL: a volume weighted by `PROXY_WEIGHTS`."""
    return float(proxy.sum(dtype=np.float64)) * grid.voxel_ml
