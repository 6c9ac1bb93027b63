"""Validate label schemes and the T1c assignment against the measured contrast enhancement."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.labels import Tissue
from twin.core.quality import QualityFinding
from twin.core.sampling import get_nearest_values, sample_nonzero_points, sample_nonzero_values
from twin.observers.formats.label_map import LabelMap
from twin.observers.formats.label_schemes import (
    LABEL_SCHEMES,
    TISSUE_NAMES,
    LabelScheme,
    find_compatible_schemes,
    format_scheme_remedy,
)
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session

# The unit is the standard deviation of the brain's intensity.
ENHANCEMENT_MARGIN_SD = 0.6
_MIN_LABEL_ML = 0.1
# Enhancing vessels give a T1c histogram a long upper tail; see `compute_tail_ratio`.
MIN_CONTRAST_TAIL_RATIO = 2.0


def check_label_scheme(session: Session) -> Iterator[QualityFinding]:
    """Refuse a scheme under which another label enhances clearly more than the enhancing class.

    Without T1n, a bright label may be blood. Only a bright cavity is then a contradiction, and
    only in a mask that has no enhancing label.
    """
    mask, images = session.label_map, session.images
    if not (mask and session.scheme and "t1c" in images):
        return
    scheme = LabelScheme.from_string(session.scheme)
    has_enhancing_label = any(scheme.tissues[v] is Tissue.ENHANCING for v in mask.values)
    if Tissue.ENHANCING not in scheme.known or (has_enhancing_label and "t1n" not in images):
        return
    enhancement_by_label = {
        label: enhancement
        for label, enhancement in measure_enhancement_by_label(
            mask, images["t1c"], images.get("t1n")
        ).items()
        if "t1n" in images or scheme.tissues[label] is Tissue.CAVITY
    }
    label, excess_sd = _find_most_enhancing_label(scheme.tissues, enhancement_by_label)
    if label is None:
        return
    plausible = [
        name
        for name in find_compatible_schemes(mask.values)
        if _find_most_enhancing_label(LABEL_SCHEMES[name], enhancement_by_label)[1]
        <= ENHANCEMENT_MARGIN_SD
    ]
    yield QualityFinding.from_measurement(
        "label-scheme",
        excess_sd,
        "refused" if excess_sd > ENHANCEMENT_MARGIN_SD else "passed",
        f"The mask contradicts the scheme {scheme.name}: label {label} would be "
        f"{TISSUE_NAMES[scheme.tissues[label]]}, yet it is the one that enhances in T1c. "
        f"{format_scheme_remedy(plausible)}",
        MASK_ROLE,
    )


def check_contrast_assignment(images: Mapping[str, Volume], paths: Mapping[str, Path]) -> None:
    """Raise `InputError` unless T1c, inferred from acquisition order, alone shows contrast."""
    has_contrast = {
        sequence: compute_tail_ratio(images[sequence]) >= MIN_CONTRAST_TAIL_RATIO
        for sequence in ("t1c", "t1n")
        if sequence in images
    }
    if not has_contrast["t1c"] or has_contrast.get("t1n"):
        raise InputError(
            f"Neither the headers nor the intensities determine whether {paths['t1c']} is the only "
            "post-contrast T1. Select the series, as in --series t1c=9,t1n=3; either may be none."
        )


def compute_tail_ratio(brain: Volume) -> float:
    """Return (99.5th percentile - upper quartile) / interquartile range of non-zero voxels."""
    lower_quartile, upper_quartile, tail = np.percentile(
        sample_nonzero_values(brain), (25, 75, 99.5)
    )
    return float((tail - upper_quartile) / (upper_quartile - lower_quartile or 1))


def measure_enhancement_by_label(
    mask: LabelMap, t1c: Volume, t1n: Volume | None
) -> dict[int, float]:
    """Return the median z-score increase from T1n to T1c of each label of at least 0.1 mL.

    Without `t1n`, it is the z-score in `t1c`.
    """
    if mask.cropped is None:
        return {}
    brain_points = sample_nonzero_points(t1c)
    enhancement_by_label = {}
    for value in mask.values:
        region = Volume(mask.cropped.data == value, mask.cropped.grid)
        points = sample_nonzero_points(region)
        enhancement = _sample_z_scores(t1c, points, brain_points)
        if t1n:
            # Contrast widens T1c's variance, which raises fluid's z-score, so T1n's is clipped.
            enhancement -= np.maximum(_sample_z_scores(t1n, points, brain_points), 0)
        enhancement = enhancement[np.isfinite(enhancement)]
        if (
            enhancement.size
            and np.count_nonzero(region.data) * region.grid.voxel_ml >= _MIN_LABEL_ML
        ):
            enhancement_by_label[value] = float(np.median(enhancement))
    return enhancement_by_label


def _sample_z_scores(image: Volume, points_mm: np.ndarray, brain_mm: np.ndarray) -> np.ndarray:
    """Return z-scores at `points_mm`, relative to `brain_mm`. NaN outside the foreground."""
    values, brain = (
        get_nearest_values(image, points).astype(float) for points in (points_mm, brain_mm)
    )
    brain = brain[brain != 0]
    if not brain.size or not brain.std():
        return np.full(len(values), np.nan)
    return np.where(values != 0, (values - brain.mean()) / brain.std(), np.nan)


def _find_most_enhancing_label(
    tissues: Mapping[int, Tissue | None], enhancement_by_label: Mapping[int, float]
) -> tuple[int | None, float]:
    """Return the most enhancing other label, and its excess over the enhancing class and brain."""
    others = {
        label: enhancement
        for label, enhancement in enhancement_by_label.items()
        if tissues[label] not in (Tissue.ENHANCING, None)
    }
    threshold = max(
        [
            0,
            *(
                enhancement
                for label, enhancement in enhancement_by_label.items()
                if tissues[label] is Tissue.ENHANCING
            ),
        ]
    )
    label = max(others, key=others.__getitem__, default=None)
    return label, 0 if label is None else others[label] - threshold
