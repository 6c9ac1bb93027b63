"""Measure the lesions in a visit's labels. This runs once per visit, at ingest."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
from scipy import ndimage

from twin.core.boxes import SINGLE_VOXEL_BOX, bounding_box, crop_with_padding
from twin.core.grid import Box, Grid
from twin.core.labels import REGIONS, Segmentation, make_tissue_mask
from twin.response.diameters import Chord, find_largest_diameter_pair
from twin.response.types import (
    LESION_MATCH_DISTANCE_MM,
    MIN_LESION_ML,
    Diameter,
    Lesion,
    LesionMeasurements,
    PointMm,
    RegionLesions,
    ResponseRegion,
    Side,
)

MAX_LISTED_LESIONS = 20
# A centroid within this distance of the midline has no laterality, which allows for head tilt.
MIDLINE_TOLERANCE_MM = 5


def measure_lesions(
    current: Segmentation, previous: Segmentation | None = None, image: np.ndarray | None = None
) -> LesionMeasurements:
    """Measure the volume, position and diameters of the lesions in each known region.

    Args:
        current: The visit's segmentation, on a 1 mm RAS grid.
        previous: The previous visit's segmentation on the same grid, for lesion overlaps.
        image: Any MRI on that grid, zero outside the brain. Without it, laterality is unknown,
            because the origin of a scan's coordinates need not lie on the midline.

    Raises:
        ValueError: If the grids differ, or are not 1 mm RAS.
    """
    if previous and not previous.grid.is_close_to(current.grid):
        raise ValueError(
            f"previous and current must share one grid; got shapes {previous.grid.shape} and "
            f"{current.grid.shape}, and affines {previous.grid.affine.tolist()} and "
            f"{current.grid.affine.tolist()}. "
            "Resample both to the twin's grid."
        )
    if not np.allclose(current.grid.affine[:3, :3], np.eye(3)):
        raise ValueError(
            f"current must be on a 1 mm RAS grid; got affine {current.grid.affine.tolist()}. "
            "Resample it to the twin's grid."
        )
    box = bounding_box(current.labels, *([previous.labels] if previous else [])) or SINGLE_VOXEL_BOX
    labels, grid = current.labels[box], current.grid.crop(box)
    midline_mm = None if image is None else _estimate_midline_mm(image, current.grid)
    regions = {}
    for region in get_args(ResponseRegion):
        if current.volumes_ml[region] is None:
            continue
        previous_ranks = None
        if previous and previous.volumes_ml[region] is not None:
            previous_ranks = _label_lesions_by_size(previous.labels[box], region, grid)[0]
        ranks, lesion_count = _label_lesions_by_size(labels, region, grid)
        region_crop = _RegionCrop(ranks, previous_ranks, grid, box[2].start, midline_mm)
        lesion_boxes = (
            ndimage.find_objects(ranks, min(lesion_count, MAX_LISTED_LESIONS))
            if lesion_count
            else []
        )
        regions[region] = RegionLesions(
            lesions=tuple(
                region_crop.measure_lesion(rank, lesion_box)
                for rank, lesion_box in enumerate(lesion_boxes, start=1)
            ),
            unlisted=lesion_count - len(lesion_boxes),
            spans_core=region == "whole",
        )
    return LesionMeasurements(regions=regions)


def remeasure_lesions(stored: LesionMeasurements, segmentation: Segmentation) -> LesionMeasurements:
    """Return `stored` with the diameters and heights of its `segmentation`.

    Sides and overlaps, which need the MRI and the previous labels, are kept.
    """
    regions = {}
    for region, current in measure_lesions(segmentation).regions.items():
        lesions = tuple(
            new.model_copy(update={"side": old.side, "overlaps_ml": old.overlaps_ml})
            for new, old in zip(current.lesions, stored.regions[region].lesions, strict=True)
        )
        regions[region] = current.model_copy(update={"lesions": lesions})
    return LesionMeasurements(regions=regions)


def _label_lesions_by_size(
    labels: np.ndarray, region: ResponseRegion, grid: Grid
) -> tuple[np.ndarray, int]:
    """Return lesion ranks (1 is the largest) and their count. Unlisted lesions share a rank."""
    mask = make_tissue_mask(labels, REGIONS[region])
    ranks = np.zeros(labels.shape, dtype=np.uint8)
    box = bounding_box(mask)
    if box is None:
        return ranks, 0
    mask = mask[box]
    components = ndimage.label(mask, np.ones((3, 3, 3)))[0][mask]
    sizes = np.bincount(components)
    retained_components = np.flatnonzero(sizes >= round(MIN_LESION_ML / grid.voxel_ml))
    rank_by_component = np.zeros(len(sizes), dtype=np.uint8)
    sorted_components = retained_components[np.argsort(-sizes[retained_components], kind="stable")]
    rank_by_component[sorted_components] = (
        np.minimum(np.arange(len(retained_components)), MAX_LISTED_LESIONS) + 1
    )
    ranks[box][mask] = rank_by_component[components]
    return ranks, len(retained_components)


@dataclass(frozen=True, eq=False)
class _RegionCrop:
    """One region's lesion ranks at two visits, cropped to `grid` from slice `first_slice`."""

    ranks: np.ndarray
    previous_ranks: np.ndarray | None
    grid: Grid
    first_slice: int
    midline_mm: float | None

    def measure_lesion(self, rank: int, box: Box) -> Lesion:
        mask, grid = self.ranks[box] == rank, self.grid.crop(box)
        diameters, height = find_largest_diameter_pair(mask)
        profiles = [mask.sum(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1))]
        centre_mm = _index_to_point(
            grid, [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
        )
        return Lesion(
            volume_ml=round(profiles[0].sum() * grid.voxel_ml, 6),
            centre_mm=centre_mm,
            box_mm=(
                _index_to_point(grid, [-0.5] * 3),
                _index_to_point(grid, [size - 0.5 for size in mask.shape]),
            ),
            side=self._classify_side(centre_mm[0]),
            slice_index=self.first_slice + box[2].start + diameters.slice_index,
            longest=_chord_to_diameter(diameters.longest, diameters.slice_index, grid),
            perpendicular=_chord_to_diameter(diameters.perpendicular, diameters.slice_index, grid),
            height_mm=height,
            overlaps_ml=self._compute_overlaps_ml(mask, box),
        )

    def _compute_overlaps_ml(self, mask: np.ndarray, box: Box) -> dict[int, float] | None:
        if self.previous_ranks is None:
            return None
        overlap_counts = np.bincount(self.previous_ranks[box][mask])[1:]
        if overlap_counts.any():
            return {
                int(previous_index): round(overlap_counts[previous_index] * self.grid.voxel_ml, 6)
                for previous_index in np.flatnonzero(overlap_counts)
            }
        previous_neighbourhood = crop_with_padding(
            self.previous_ranks,
            tuple(
                slice(
                    axis_slice.start - LESION_MATCH_DISTANCE_MM,
                    axis_slice.stop + LESION_MATCH_DISTANCE_MM,
                )
                for axis_slice in box
            ),
        )
        dilated_mask = ndimage.maximum_filter(
            np.pad(mask, LESION_MATCH_DISTANCE_MM), 2 * LESION_MATCH_DISTANCE_MM + 1
        )
        return {
            int(previous_index): 0.0
            for previous_index in np.flatnonzero(
                np.bincount(previous_neighbourhood[dilated_mask])[1:]
            )
        }

    def _classify_side(self, x_mm: float) -> Side | None:
        if self.midline_mm is None:
            return None
        if abs(x_mm - self.midline_mm) <= MIDLINE_TOLERANCE_MM:
            return "midline"
        return "right" if x_mm > self.midline_mm else "left"


def _estimate_midline_mm(image: np.ndarray, grid: Grid) -> float | None:
    profile = np.count_nonzero(image[:, ::4, ::4], axis=(1, 2))
    if not profile.any():
        return None
    return _index_to_point(grid, [np.average(np.arange(len(profile)), weights=profile), 0, 0])[0]


def _chord_to_diameter(chord: Chord, z: int, grid: Grid) -> Diameter:
    start, stop = (_index_to_point(grid, [*end, z]) for end in chord.ends)
    return Diameter(length_mm=chord.length, ends_mm=(start, stop))


def _index_to_point(grid: Grid, index: list[float]) -> PointMm:
    x, y, z = grid.to_world(np.array(index)).round(2).tolist()
    return x, y, z
