"""The probability map and the expected proxy, which distribute the forecast volume in space.

Cells are ranked by depth: their signed distance in mm outside the current region. For one volume,
the probability of a cell is

    capacity / (1 + exp((depth - front) / blur))

where the front is chosen so that the probabilities sum to that volume, and the blur is the
uncertainty of the boundary's position. The map is the mean over the volume quantiles, so it sums to
the mean volume.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.ndimage import distance_transform_edt

from twin.core.boxes import bounding_box, crop_with_padding, expand_box, paste_into_zeros
from twin.core.grid import Box
from twin.core.labels import REGIONS, TUMOUR_TISSUES, Tissue, make_tissue_mask
from twin.core.proxy import PROXY_WEIGHTS, SMOOTHING_SIGMA_MM
from twin.core.scan import Observation
from twin.core.state import Proposal, State
from twin.core.volume_distribution import (
    QUANTILE_WEIGHTS,
    SUPPORT_THRESHOLD,
    VolumeDistribution,
    compute_horizon_scale,
)
from twin.forecasters.coarse_grid import CELL_MM, downsample_to_cells, make_growth_domain_mask
from twin.forecasters.uncertainty.volume_model import VolumeModel

CELL_ML = CELL_MM**3 / 1000
DEPTH_STEP_MM = 0.125
MIN_PROBABILITY = 1e-4
BISECTION_ITERATIONS = 22

# The probability is zero beyond this margin around the tumour's bounding box.
DOMAIN_MARGIN_MM = 40
# At any horizon, the boundary in the next scan may differ by one voxel.
RESCAN_BLUR_MM = 1.0


def upsample_to_voxels(cells: np.ndarray) -> np.ndarray:
    """Return `cells` at twice the resolution, by linear interpolation.

    It preserves the integral. After `downsample_to_cells`, it approximates the proxy's smoothing.
    """
    for axis in (2, 1, 0):
        shape = list(cells.shape)
        shape[axis] *= 2
        voxels = np.empty(shape, np.float32)
        fine, near, far = (np.moveaxis(a, axis, 0) for a in (voxels, 0.75 * cells, 0.25 * cells))
        np.add(near[1:], far[:-1], out=fine[2::2])
        np.add(near[:-1], far[1:], out=fine[1:-1:2])
        fine[[0, -1]] = near[[0, -1]] + far[[0, -1]]
        cells = voxels
    return cells


def compute_signed_depth_mm(occupancy: np.ndarray) -> np.ndarray:
    """Return each cell's distance outside a region, negative inside, from its cell `occupancy`."""
    box = bounding_box(occupancy, margin=1)
    if box is None:
        return np.zeros(occupancy.shape, np.float32)
    depth = _compute_outside_distance(occupancy)
    inner = -_compute_outside_distance(1 - np.pad(occupancy[box], 1))[1:-1, 1:-1, 1:-1]
    depth[box] = np.where(occupancy[box] == 1, inner, depth[box])
    return CELL_MM * depth


def _compute_outside_distance(occupancy: np.ndarray) -> np.ndarray:
    """Return the distance in cells to the nearest occupied cell, refined by its `occupancy`."""
    distance, nearest = distance_transform_edt(occupancy == 0, return_indices=True)
    return distance.astype(np.float32) + 0.5 - occupancy[tuple(nearest)]


def compute_cell_probabilities(
    depth: np.ndarray,
    capacity: np.ndarray,
    volumes_ml: np.ndarray,
    blurs_mm: np.ndarray,
    margins_mm: tuple[float, ...],
) -> list[np.ndarray]:
    """Return, per margin, the probability that each cell is within that margin of the region.

    Args:
        depth: The (X, Y, Z) signed distance of each cell from the current region, in mm.
        capacity: The (X, Y, Z) fraction of each cell that tumour can occupy. The probabilities
            refer to this fraction.
        volumes_ml: The region's volume at each of `QUANTILE_LEVELS`.
        blurs_mm: The boundary blur for each volume.
        margins_mm: The distances by which to expand the region.
    """
    rank = np.rint((depth - depth.min()) / DEPTH_STEP_MM).astype(np.intp)
    capacity_ml = np.bincount(rank.ravel(), capacity.ravel()) * CELL_ML
    depths = np.arange(len(capacity_ml)) * DEPTH_STEP_MM

    def compute_profiles(fronts: np.ndarray) -> np.ndarray:
        return 0.5 - 0.5 * np.tanh((depths - fronts[:, None]) / (2 * blurs_mm[:, None]))

    low, high = -20 * blurs_mm, depths[-1] + 20 * blurs_mm
    for _ in range(BISECTION_ITERATIONS):
        fronts = (low + high) / 2
        is_too_small = compute_profiles(fronts) @ capacity_ml < volumes_ml
        low, high = np.where(is_too_small, fronts, low), np.where(is_too_small, high, fronts)
    mixtures = (QUANTILE_WEIGHTS @ compute_profiles(fronts + margin) for margin in margins_mm)
    # Half precision suffices for a probability, and halves the size of a stored map.
    rounded = (np.where(m < MIN_PROBABILITY, 0, m).astype(np.float16) for m in mixtures)
    return [mixture.astype(np.float32)[rank] for mixture in rounded]


@dataclass(frozen=True)
class SpatialUncertaintyConfig:
    """The constants that distribute a volume in space.

    `benchmarks/spatial_uncertainty.py` selected the defaults on simulated series.

    Attributes:
        horizon_blur_mm: The boundary blur at a horizon of 90 days.
        blur_per_displacement: The additional blur per mm of boundary displacement.
        new_lesion_blur_mm: The blur of the recurrence site, if the region is empty.
        proposal_shift_mm: The decrease in depth of a cell that the process model fills, and the
            increase for a cell that it empties.
        post_surgery_capacity: The fraction of the core that remains available after surgery, to
            residual tumour and to tissue that collapses into the cavity.
    """

    horizon_blur_mm: float = 1.0
    blur_per_displacement: float = 1.0
    new_lesion_blur_mm: float = 8.0
    proposal_shift_mm: float = 5.0
    post_surgery_capacity: float = 0.3

    def compute_blurs_mm(self, observed_ml: float, volumes_ml: np.ndarray, days: int) -> np.ndarray:
        """Return the boundary blur for a change from `observed_ml` to each of `volumes_ml`."""
        stationary_blur_mm = np.hypot(
            RESCAN_BLUR_MM, self.horizon_blur_mm * compute_horizon_scale(days)
        )
        displacement_mm = _compute_sphere_radius_mm(volumes_ml) - _compute_sphere_radius_mm(
            np.array(observed_ml)
        )
        return np.hypot(
            stationary_blur_mm if observed_ml else self.new_lesion_blur_mm,
            self.blur_per_displacement * displacement_mm,
        )


@dataclass(frozen=True, eq=False)
class ForecastMaps:
    """The probability that each voxel's proxy is at least 0.2, and its `expected` proxy."""

    probability: np.ndarray
    expected: np.ndarray


@dataclass(frozen=True, eq=False)
class _TissueLayer:
    """The tissues whose proxy is `weight` or more, with the quantiles of their volume."""

    weight: float
    depth_mm: np.ndarray
    observed_ml: float
    volumes_ml: np.ndarray


class ForecastDomain:
    """The region in which tumour may appear: the voxels of `growth_mask` within `box`.

    `whole_model` forecasts the total of the known classes if the whole tumour volume is unknown.
    """

    def __init__(
        self,
        latest: Observation,
        state: State,
        proposal: Proposal,
        distribution: VolumeDistribution,
        whole_model: VolumeModel,
    ) -> None:
        self.box = box = _compute_domain_box(latest, state)
        labels = crop_with_padding(latest.segmentation.labels, box)
        self.growth_mask = make_growth_domain_mask(latest, box)
        self._capacity, self._days = downsample_to_cells(self.growth_mask), proposal.days
        resected = (
            REGIONS["core"] if distribution.has_surgery_within(proposal.days) else frozenset()
        )
        self._resected = downsample_to_cells(make_tissue_mask(labels, resected))
        change = crop_with_padding(proposal.proxy, box) - crop_with_padding(state.proxy, box)
        if proposal.change_probability is not None:
            change *= crop_with_padding(proposal.change_probability, box)
        self._change = downsample_to_cells(change)
        self._layers = []
        for tissues, observed_ml, volumes_ml in _iterate_nested_layers(
            latest, labels, distribution, self._days, whole_model
        ):
            seed = (
                make_tissue_mask(labels, tissues)
                if observed_ml
                else _find_recurrence_site(labels, state, box)
            )
            weight = min(PROXY_WEIGHTS[tissue] for tissue in tissues)
            self._layers.append(
                _TissueLayer(
                    weight,
                    compute_signed_depth_mm(downsample_to_cells(seed)),
                    observed_ml,
                    volumes_ml,
                )
            )

    def compute_cell_maps(self, config: SpatialUncertaintyConfig) -> ForecastMaps:
        """Return the maps on the 2 mm grid, for the part of each cell inside `growth_mask`."""
        available_fraction = 1 - np.float32(1 - config.post_surgery_capacity) * self._resected
        capacity = self._capacity * available_fraction
        expected, probability = np.zeros((2, *capacity.shape), np.float32)
        outer_weight, outer_probability = 0.0, np.ones(capacity.shape, np.float32)
        for layer in self._layers:
            depth = layer.depth_mm - config.proposal_shift_mm * np.clip(
                self._change / layer.weight, -1, 1
            )
            # Smoothing extends the support of a high-weight class slightly beyond its boundary.
            support_margin_mm = SMOOTHING_SIGMA_MM * NormalDist().inv_cdf(
                1 - SUPPORT_THRESHOLD / layer.weight
            )
            blurs_mm = config.compute_blurs_mm(layer.observed_ml, layer.volumes_ml, self._days)
            layer_probability, support_probability = compute_cell_probabilities(
                depth, capacity, layer.volumes_ml, blurs_mm, (0, support_margin_mm)
            )
            if not outer_weight:
                probability = support_probability
            outer_probability = np.minimum(layer_probability, outer_probability)
            expected += (layer.weight - outer_weight) * outer_probability
            outer_weight = layer.weight
        return ForecastMaps(probability * available_fraction, expected * available_fraction)


def compute_forecast_maps(
    latest: Observation,
    state: State,
    proposal: Proposal,
    distribution: VolumeDistribution,
    whole_model: VolumeModel,
) -> ForecastMaps:
    """Return the probability map and the expected proxy on the twin's grid.

    Args:
        latest: The observation of the latest visit.
        state: The state from which `proposal` was made.
        proposal: The process model's proposal, which sets the horizon and biases the location.
        distribution: The calibrated volume distribution.
        whole_model: The volume model to apply if the whole tumour volume is unknown.
    """
    domain = ForecastDomain(latest, state, proposal, distribution, whole_model)
    cells = domain.compute_cell_maps(SpatialUncertaintyConfig())
    probability, expected = (
        paste_into_zeros(
            upsample_to_voxels(values) * domain.growth_mask, domain.box, state.grid.shape
        )
        for values in (cells.probability, cells.expected)
    )
    return ForecastMaps(probability, expected)


def _iterate_nested_layers(
    latest: Observation,
    labels: np.ndarray,
    distribution: VolumeDistribution,
    days: int,
    whole_model: VolumeModel,
) -> Iterator[tuple[frozenset[Tissue], float, np.ndarray]]:
    """Yield each layer's tissues, observed volume and quantiles after `days`, outermost first.

    A class with no distribution of its own keeps its fraction of the whole tumour.
    """
    known = latest.segmentation.known & TUMOUR_TISSUES

    def measure_volume_ml(tissues: frozenset[Tissue]) -> float:
        return np.count_nonzero(make_tissue_mask(labels, tissues)) * latest.scan.grid.voxel_ml

    whole_distribution = distribution
    if "whole" not in distribution.legs:
        whole_distribution = VolumeDistribution(
            {"whole": (whole_model.predict_segment([(None, measure_volume_ml(known))]),)}
        )
    whole_ml, observed_whole_ml = (
        whole_distribution.compute_quantiles_ml("whole", days),
        whole_distribution.get_observed_ml("whole"),
    )
    for tissue in sorted(known, key=PROXY_WEIGHTS.__getitem__):
        tissues = frozenset(t for t in known if PROXY_WEIGHTS[t] >= PROXY_WEIGHTS[tissue])
        non_enhancing = tissues - {Tissue.ENHANCING}
        if tissues == TUMOUR_TISSUES or (non_enhancing == known and not observed_whole_ml):
            volumes_ml = whole_ml
        else:
            volumes_ml = whole_ml * (
                measure_volume_ml(non_enhancing) / observed_whole_ml if observed_whole_ml else 0
            )
            if Tissue.ENHANCING in tissues:
                volumes_ml += distribution.compute_quantiles_ml("enhancing", days)
        yield tissues, measure_volume_ml(tissues), volumes_ml


def _compute_sphere_radius_mm(volume_ml: np.ndarray) -> np.ndarray:
    return np.cbrt(volume_ml * 750 / np.pi)


def _find_recurrence_site(labels: np.ndarray, state: State, box: Box) -> np.ndarray:
    """Return the mask of the cavity, else other tumour, else the last tumour's centre.

    The mask is empty if none exists, which makes all locations equally likely.
    """
    for site_mask in (labels == Tissue.CAVITY.value, labels != 0):
        if site_mask.any():
            return site_mask
    if state.focus_mm is not None:
        site_mask[tuple(_get_focus_index(state) - [axis_slice.start for axis_slice in box])] = True
    return site_mask


def _get_focus_index(state: State) -> np.ndarray:
    index = state.grid.to_index(np.array(state.focus_mm))
    return np.clip(np.rint(index).astype(int), 0, np.array(state.grid.shape) - 1)


def _compute_domain_box(latest: Observation, state: State) -> Box:
    """Return the domain's box. Its dimensions are even, so it may exceed the grid by one voxel."""
    box = bounding_box(latest.segmentation.labels)
    if box is None and state.focus_mm is not None:
        box = tuple(slice(index, index + 1) for index in _get_focus_index(state))
    shape = state.grid.shape
    box = (
        expand_box(box, DOMAIN_MARGIN_MM, shape) if box else tuple(slice(0, size) for size in shape)
    )
    return tuple(
        slice(axis_slice.start, axis_slice.stop + (axis_slice.stop - axis_slice.start) % 2)
        for axis_slice in box
    )
