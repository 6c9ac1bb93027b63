"""The quality checks of a visit that is registered to the twin."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from twin.core.grid import Volume
from twin.core.labels import Segmentation
from twin.core.quality import QualityFinding
from twin.core.registration import Registration
from twin.observers.quality.coverage import (
    check_brain_coverage,
    check_previous_tumour_coverage,
    check_tumour_coverage,
)
from twin.observers.quality.mask import check_mask_coverage

# The checks that run only if there is a previous visit.
PREVIOUS_VISIT_CHECKS = ("previous-tumour-coverage", "mask-coverage")


@dataclass(frozen=True, eq=False)
class PreviousVisit:
    """The last evaluable visit before the one that is checked, in the twin's world coordinates.

    Attributes:
        brain: Any of its images. None if it has only a mask.
        labels: Its segmentation, if it has one.
        is_before_surgery: Whether an operation is recorded between the two visits.
    """

    brain: Volume | None = None
    labels: Segmentation | None = None
    is_before_surgery: bool = False


def check_registered_visit(
    images: Mapping[str, Volume],
    mask: Segmentation | None,
    registration: Registration,
    previous: PreviousVisit,
) -> Iterator[QualityFinding]:
    """Yield the findings on a visit's `images` and `mask`, in the twin's world coordinates."""
    if images:
        yield QualityFinding.from_measurement(
            "registration",
            registration.score,
            "failed" if registration.doubtful else "passed",
            "The registration is doubtful: the scan, or one of its sequences, may be misaligned "
            "or another patient's. Inspect it with `twin report`. If the twin's reference has "
            "changed since, ingest it again.",
        )
    after_surgery = previous.is_before_surgery
    yield from check_brain_coverage(images, mask, previous.brain, is_after_surgery=after_surgery)
    # A mask without images was not registered, so its position in these images is unknown.
    if previous.labels and previous.brain:
        yield from check_previous_tumour_coverage(
            images, mask, previous.labels, is_after_surgery=after_surgery
        )
    if mask:
        yield from check_tumour_coverage(images, mask, has_mask=True)
        yield from check_mask_coverage(mask, images.values(), previous.labels)
