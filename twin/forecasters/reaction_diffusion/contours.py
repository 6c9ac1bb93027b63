"""Extraction of a proxy's contours as geodesic distance fields on the 2 mm grid."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from twin.core.boxes import crop_with_padding
from twin.core.grid import Box
from twin.core.labels import Tissue
from twin.core.proxy import PROXY_WEIGHTS, SMOOTHING_RADIUS_MM, SMOOTHING_SIGMA_MM
from twin.core.state import State
from twin.forecasters.coarse_grid import CELL_MM, downsample_to_cells, make_growth_domain_mask
from twin.forecasters.reaction_diffusion.distance import compute_geodesic_distance

# The cell densities, as fractions of the carrying capacity, at which each class is assumed to
# become visible on MRI.
FLAIR_DENSITY, CORE_DENSITY = 0.16, 0.8


@dataclass(frozen=True, eq=False)
class Contour:
    """The boundary of the proxy layer between `lower_level` and `upper_level`.

    Attributes:
        density: The tumour cell density on the contour.
        distance_mm: The geodesic distance of each 2 mm cell from the contour, negative inside.
    """

    lower_level: float
    upper_level: float
    density: float
    distance_mm: np.ndarray


class ProxyCrop(NamedTuple):
    """A crop of a state's proxy, corrected for smoothing at the boundary of the growth domain.

    Attributes:
        tissue: The growth domain mask: the brain, excluding the cavity.
        attenuation: The factor by which smoothing lowers the proxy near the domain boundary, where
            it would otherwise be misread as a lower class.
        corrected_proxy: The proxy divided by `attenuation`.
    """

    tissue: np.ndarray
    attenuation: np.ndarray
    corrected_proxy: np.ndarray

    @classmethod
    def from_state(cls, state: State, box: Box) -> ProxyCrop:
        tissue = make_growth_domain_mask(state.anchor, box)
        smoothed_tissue = gaussian_filter(
            tissue.astype(np.float32), SMOOTHING_SIGMA_MM, radius=SMOOTHING_RADIUS_MM
        )
        attenuation = np.where(tissue, smoothed_tissue, 1)
        return cls(
            tissue,
            attenuation,
            crop_with_padding(state.proxy, box).astype(np.float32) / attenuation,
        )


def extract_contours(state: State, box: Box) -> tuple[list[Contour], np.ndarray]:
    """Return the contours of the known, present classes in `box`, and the passable cell mask."""
    crop = ProxyCrop.from_state(state, box)
    tissue_fraction = downsample_to_cells(crop.tissue)
    passable = tissue_fraction >= 0.5
    contours = []
    for lower_level, threshold, upper_level, density in _list_proxy_layers(state, box):
        inside_fraction = downsample_to_cells(
            (crop.corrected_proxy >= threshold) & crop.tissue
        ) / np.maximum(tissue_fraction, CELL_MM**-3)
        if (inside_fraction[passable] >= 0.5).any():
            distance_mm = compute_geodesic_distance(inside_fraction, passable) * np.float32(CELL_MM)
            contours.append(Contour(lower_level, upper_level, density, distance_mm))
    return contours, passable


def _list_proxy_layers(state: State, box: Box) -> list[tuple[float, float, float, float]]:
    """Return each layer's lower level, contour threshold, upper level and contour density."""
    segmentation, layers, lower_level = state.anchor.segmentation, [], 0.0
    if Tissue.FLAIR in segmentation.known:
        lower_level = PROXY_WEIGHTS[Tissue.FLAIR]
        layers.append((0.0, lower_level / 2, lower_level, FLAIR_DENSITY))
    labels = crop_with_padding(segmentation.labels, box)
    core_tissues = segmentation.known & {Tissue.NON_ENHANCING, Tissue.ENHANCING}
    if weights := [
        PROXY_WEIGHTS[tissue] for tissue in core_tissues if (labels == tissue.value).any()
    ]:
        layers.append((lower_level, (lower_level + min(weights)) / 2, max(weights), CORE_DENSITY))
    return layers
