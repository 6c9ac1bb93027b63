"""Validate a label scheme against the geometry of its classes, which needs no image."""

from collections.abc import Iterator

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.labels import Segmentation, Tissue
from twin.core.quality import QualityFinding
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session

# Limits of `measure_exposed_fractions`. docs/quality.md gives their derivation.
MIN_FLAIR_EXPOSED_FRACTION = 0.15
MAX_CORE_EXPOSED_FRACTION = 0.5
_MIN_CLASS_ML = 0.5


def check_label_geometry(session: Session) -> Iterator[QualityFinding]:
    """Refuse a mask whose FLAIR class is enclosed, while its non-enhancing core is outermost.

    An edited export is exempt: `check_label_numbering` compares it with the exported labels.
    """
    if session.mask is None or (session.label_map and session.label_map.is_correction):
        return
    fractions = measure_exposed_fractions(session.mask)
    if len(fractions) < 2:
        return
    flair_fraction, core_fraction = fractions[Tissue.FLAIR], fractions[Tissue.NON_ENHANCING]
    is_inverted = (
        flair_fraction < MIN_FLAIR_EXPOSED_FRACTION and core_fraction > MAX_CORE_EXPOSED_FRACTION
    )
    yield QualityFinding.from_measurement(
        "label-geometry",
        flair_fraction,
        "refused" if is_inverted else "passed",
        f"The mask contradicts the scheme {session.scheme}: its FLAIR abnormality would lie inside "
        f"the tumour core. {flair_fraction:.0%} of that class's surface borders the background, "
        f"against {core_fraction:.0%} of the non-enhancing core's. Check whether the two classes "
        "are exchanged, as between decathlon and brats2023, and pass --labels SCHEME.",
        MASK_ROLE,
    )


def measure_exposed_fractions(mask: Segmentation) -> dict[Tissue, float]:
    """Return the fraction of each class's voxel faces that border the background.

    Only the FLAIR abnormality and the non-enhancing core are measured, each if it has 0.5 mL.
    """
    box = bounding_box(mask.labels)
    if box is None:
        return {}
    labels, fractions = np.pad(mask.labels[box], 1), {}
    for tissue in (Tissue.FLAIR, Tissue.NON_ENHANCING):
        is_tissue = labels == tissue.value
        if np.count_nonzero(is_tissue) * mask.grid.voxel_ml < _MIN_CLASS_ML:
            continue
        neighbours = np.concatenate(
            [np.roll(labels, shift, axis)[is_tissue] for axis in range(3) for shift in (-1, 1)]
        )
        fractions[tissue] = float(np.mean(neighbours[neighbours != tissue.value] == 0))
    return fractions
