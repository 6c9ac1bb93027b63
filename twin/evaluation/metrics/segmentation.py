"""Metrics that compare an observer's labels with a reference mask. All masks have 1 mm voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, spatial

from twin.core.boxes import SINGLE_VOXEL_BOX, bounding_box
from twin.evaluation.metrics.forecast import compute_dice

# Components closer than twice this radius are merged. Lesions below MIN_LESION_MM3 are ignored.
LESION_MERGE_RADIUS_MM = 2
MIN_LESION_MM3 = 50
VOLUME_FLOOR_ML = 0.5


@dataclass(frozen=True)
class RegionScores:
    """A predicted mask's agreement with the true one. `hd95_mm` is None if either is empty."""

    dice: float
    hd95_mm: float | None
    volumetric_similarity: float
    predicted_ml: float
    true_ml: float
    lesions: int
    lesions_found: int
    false_lesions: int


def score_region(predicted: np.ndarray, true: np.ndarray) -> RegionScores:
    """Score `predicted` against `true`, two boolean (x, y, z) masks of 1 mm voxels."""
    box = bounding_box(predicted, true, margin=LESION_MERGE_RADIUS_MM) or SINGLE_VOXEL_BOX
    predicted, true = predicted[box], true[box]
    predicted_voxel_count, true_voxel_count = int(predicted.sum()), int(true.sum())
    true_lesion_count, detected_lesion_count = _count_overlapping_lesions(true, predicted)
    predicted_lesion_count, matched_lesion_count = _count_overlapping_lesions(predicted, true)
    return RegionScores(
        dice=compute_dice(predicted, true),
        hd95_mm=compute_hausdorff_95(predicted, true),
        volumetric_similarity=1
        - abs(predicted_voxel_count - true_voxel_count)
        / max(predicted_voxel_count + true_voxel_count, 1),
        predicted_ml=predicted_voxel_count / 1000,
        true_ml=true_voxel_count / 1000,
        lesions=true_lesion_count,
        lesions_found=detected_lesion_count,
        false_lesions=predicted_lesion_count - matched_lesion_count,
    )


def compute_hausdorff_95(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the symmetric 95th-percentile Hausdorff distance in mm. None if a mask is empty."""
    if not (first.any() and second.any()):
        return None
    first_surface, second_surface = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in (first, second)
    )
    return max(
        float(np.percentile(spatial.KDTree(target).query(source)[0], 95))
        for source, target in ((first_surface, second_surface), (second_surface, first_surface))
    )


def compute_temporal_variance(
    predicted_ml: Sequence[float], true_ml: Sequence[float]
) -> float | None:
    """Return the standard deviation of the relative volume error, in %. None below two visits."""
    if len(true_ml) < 2:
        return None
    error = np.subtract(predicted_ml, true_ml)
    return 100 * float(np.std(error / np.maximum(true_ml, VOLUME_FLOOR_ML)))


def compute_fluctuation(predicted_ml: Sequence[float], true_ml: Sequence[float]) -> float | None:
    """Return the mean absolute error of the volume change between visits.

    The unit is percent of the later true volume. The result is None below two visits.
    """
    if len(true_ml) < 2:
        return None
    error = np.abs(np.diff(predicted_ml) - np.diff(true_ml))
    return 100 * float(np.mean(error / np.maximum(true_ml[1:], VOLUME_FLOOR_ML)))


def _count_overlapping_lesions(mask: np.ndarray, other: np.ndarray) -> tuple[int, int]:
    """Return the lesion count of `mask`, and the number of its lesions that `other` overlaps."""
    component_labels, _ = ndimage.label(
        ndimage.maximum_filter(mask, 2 * LESION_MERGE_RADIUS_MM + 1)
    )
    lesions = np.flatnonzero(np.bincount(component_labels[mask]) >= MIN_LESION_MM3)
    return len(lesions), int(np.isin(lesions, component_labels[mask & other]).sum())
