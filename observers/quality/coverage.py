"""Check that the images show the whole brain and tumour: what is not imaged is unknown."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from twin.core.grid import Volume
from twin.core.labels import REGIONS, Segmentation, make_tissue_mask
from twin.core.quality import QualityFinding, QualityOutcome
from twin.core.resample import crop_to_nonzero
from twin.core.sampling import get_nearest_values, sample_nonzero_points
from twin.observers.quality.outline import (
    PlanarFace,
    find_concavity_points,
    find_planar_faces,
    is_covered,
    is_imaged,
    measure_slice_gap_mm,
)
from twin.observers.session.types import Session

# The natural outline of a brain has no planar face of this area.
MIN_CUT_AREA_CM2 = 30
# The limits of a face's area over (imaged volume)^(2/3), which is 1 for a cube. Routine scans
# often omit the base of the cerebellum, so an inferior face may be larger.
MAX_CUT_RATIO = 0.6
MAX_INFERIOR_CUT_RATIO = 0.75
MAX_SLICE_GAP_MM = 2
MAX_CONCAVITY_ML = 3
MAX_MISSING_BRAIN_FRACTION = 0.08
MAX_MISSING_TUMOUR_FRACTION = 0.05
# A tumour is truncated if more than this fraction lies within `_CUT_MARGIN_MM` of a cut.
MAX_TUMOUR_FRACTION_AT_CUT = 0.05
_CUT_MARGIN_MM = 3
_MIN_REGION_ML = 0.1
_MAX_INFERIOR_NORMAL = -0.6
_REMEDY = "Supply the complete image, or omit that sequence."


@dataclass(frozen=True, eq=False)
class RegionSample:
    """Evenly spread voxel positions of a tumour region.

    Attributes:
        name: The region's name in a message.
        points_mm: RAS coordinates with shape (n, 3).
    """

    name: str
    points_mm: np.ndarray


def sample_tumour_regions(labels: Segmentation) -> list[RegionSample]:
    """Sample the enhancing and the whole tumour, each only if it has at least 0.1 mL."""
    cropped = crop_to_nonzero(Volume(labels.labels, labels.grid))
    if cropped is None:
        return []
    masks = {
        name: Volume(make_tissue_mask(cropped.data, REGIONS[region]), cropped.grid)
        for region, name in (("enhancing", "enhancing tumour"), ("whole", "tumour"))
    }
    return [
        RegionSample(name, sample_nonzero_points(mask))
        for name, mask in masks.items()
        if np.count_nonzero(mask.data) * mask.grid.voxel_ml >= _MIN_REGION_ML
    ]


def check_coverage(session: Session) -> Iterator[QualityFinding]:
    """Yield findings on each sequence's field of view and on its zeroed slices."""
    for sequence, image in session.images.items():
        outcome = _get_failure_outcome(sequence, session.images, has_mask=bool(session.mask))
        imaged_cm3 = np.count_nonzero(image.data) * image.grid.voxel_ml
        faces = find_planar_faces(image)
        area_cm2 = max(face.area_cm2 for face in faces)
        yield QualityFinding.from_measurement(
            "coverage",
            area_cm2,
            outcome if any(_is_large_cut(face, imaged_cm3) for face in faces) else "passed",
            f"The {sequence} image shows only part of the brain, which ends in a planar cut of "
            f"{area_cm2:.0f} cm². {_REMEDY}",
            sequence,
        )
        gap_mm = measure_slice_gap_mm(image)
        yield QualityFinding.from_measurement(
            "zeroed-slices",
            gap_mm,
            outcome if gap_mm > MAX_SLICE_GAP_MM else "warning" if gap_mm else "passed",
            f"The {sequence} image has {gap_mm:.0f} mm of zeroed slices in the brain. {_REMEDY}",
            sequence,
        )


def check_tumour_coverage(
    images: Mapping[str, Volume], labels: Segmentation, *, has_mask: bool
) -> Iterator[QualityFinding]:
    """Yield, for each sequence, the fraction of the visit's own tumour at or beyond a cut.

    Args:
        images: The skull-stripped images, in the world coordinates of `labels`.
        labels: The supplied mask, or the observer's segmentation.
        has_mask: Whether `labels` was supplied. It may then extend beyond a brain extraction.
    """
    regions = sample_tumour_regions(labels)
    for sequence, image in images.items() if regions else ():
        cuts = [face for face in find_planar_faces(image) if face.area_cm2 >= MIN_CUT_AREA_CM2]
        fractions = {}
        for region in regions:
            is_unknown = np.zeros(len(region.points_mm), bool)
            if not has_mask:
                is_unknown = ~is_imaged(image, region.points_mm)
            for cut in cuts:
                is_unknown |= region.points_mm @ cut.normal > cut.offset_mm - _CUT_MARGIN_MM
            fractions[region.name] = float(is_unknown.mean())
        name = max(fractions, key=fractions.__getitem__)
        yield QualityFinding.from_measurement(
            "tumour-coverage",
            fractions[name],
            _get_failure_outcome(sequence, images, has_mask=has_mask)
            if fractions[name] > MAX_TUMOUR_FRACTION_AT_CUT
            else "passed",
            f"{fractions[name]:.0%} of the {name} lies at or beyond the border of the {sequence} "
            f"image, so its extent is unknown. {_REMEDY}",
            sequence,
        )


def check_brain_coverage(
    images: Mapping[str, Volume],
    mask: Segmentation | None,
    previous_brain: Volume | None,
    *,
    is_after_surgery: bool,
) -> Iterator[QualityFinding]:
    """Yield findings on brain that a sequence lacks, and on a region that all of them lack.

    Args:
        images: The skull-stripped images, in the twin's world coordinates.
        mask: The supplied mask. A region that it labels is known.
        previous_brain: An image of the previous visit. Without one, the reference is the sequence
            with the largest volume.
        is_after_surgery: Whether an operation since that visit can explain a missing region.
    """
    if not images:
        return
    largest = max(images.values(), key=lambda v: np.count_nonzero(v.data) * v.grid.voxel_ml)
    brain_points_mm = sample_nonzero_points(previous_brain or largest)
    reference_text = "at the previous visit" if previous_brain else "in another sequence"
    for sequence, image in images.items():
        fraction = 1 - is_imaged(image, brain_points_mm).mean()
        yield QualityFinding.from_measurement(
            "brain-coverage",
            fraction,
            _get_failure_outcome(sequence, images, has_mask=bool(mask))
            if fraction > MAX_MISSING_BRAIN_FRACTION
            else "passed",
            f"The {sequence} image lacks {fraction:.0%} of the brain that is visible "
            f"{reference_text}. {_REMEDY}",
            sequence,
        )
    points_mm, point_ml = find_concavity_points(largest)
    for image in images.values():  # Fluid can be zero in a single sequence.
        points_mm = points_mm[get_nearest_values(image, points_mm) == 0]
    if previous_brain:
        points_mm = points_mm[get_nearest_values(previous_brain, points_mm) != 0]
    if mask:
        points_mm = points_mm[~is_covered(Volume(mask.labels, mask.grid), points_mm)]
    volume_ml = len(points_mm) * point_ml
    outcome: QualityOutcome = "warning" if is_after_surgery else "failed"
    yield QualityFinding.from_measurement(
        "brain-extraction",
        volume_ml,
        outcome if volume_ml > MAX_CONCAVITY_ML else "passed",
        f"A region of {volume_ml:.0f} mL within the brain's outline is zero in every sequence, as "
        "when brain extraction removes a lesion. Supply the images with the skull, or, if it is a "
        "resection cavity, record the surgery.",
    )


def check_previous_tumour_coverage(
    images: Mapping[str, Volume],
    mask: Segmentation | None,
    previous_labels: Segmentation,
    *,
    is_after_surgery: bool,
) -> Iterator[QualityFinding]:
    """Yield, for each sequence, the fraction of the previous visit's tumour that it lacks.

    The arguments are as in `check_brain_coverage`.
    """
    regions = sample_tumour_regions(previous_labels)
    for sequence, image in images.items() if regions else ():
        fractions = {}
        for region in regions:
            is_known = is_imaged(image, region.points_mm)
            if mask:
                is_known |= is_covered(Volume(mask.labels, mask.grid), region.points_mm)
            fractions[region.name] = float(1 - is_known.mean())
        name = max(fractions, key=fractions.__getitem__)
        outcome: QualityOutcome = "passed"
        if fractions[name] > MAX_MISSING_TUMOUR_FRACTION:
            outcome = _get_failure_outcome(sequence, images, has_mask=bool(mask))
            if is_after_surgery and not _is_cut_off(image, regions):
                outcome = "warning"
        yield QualityFinding.from_measurement(
            "previous-tumour-coverage",
            fractions[name],
            outcome,
            f"The {sequence} image lacks {fractions[name]:.0%} of the region of the previous "
            f"visit's {name}. {_REMEDY}",
            sequence,
        )


def _is_cut_off(image: Volume, regions: list[RegionSample]) -> bool:
    """Return whether a region extends beyond a planar cut, which surgery does not explain."""
    return any(
        (region.points_mm @ face.normal > face.offset_mm).mean() > MAX_MISSING_TUMOUR_FRACTION
        for face in find_planar_faces(image)
        if face.area_cm2 >= MIN_CUT_AREA_CM2
        for region in regions
    )


def _is_large_cut(face: PlanarFace, imaged_cm3: float) -> bool:
    max_ratio = MAX_INFERIOR_CUT_RATIO if face.normal[2] < _MAX_INFERIOR_NORMAL else MAX_CUT_RATIO
    return bool(face.area_cm2 >= max(MIN_CUT_AREA_CM2, max_ratio * imaged_cm3 ** (2 / 3)))


def _get_failure_outcome(
    sequence: str, images: Mapping[str, Volume], *, has_mask: bool
) -> QualityOutcome:
    """A supplied mask is drawn on T1c and FLAIR, so a defect of T1n or T2w does not affect it."""
    is_auxiliary = {"t1n": "t1c", "t2w": "flair"}.get(sequence) in images
    return "warning" if has_mask and is_auxiliary else "failed"
