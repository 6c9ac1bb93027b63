"""Tissue classes, the regions that they compose, and segmentations with their volumes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from twin.core.grid import Grid


class Tissue(IntEnum):
    """The label values used internally and in exports. Zero is background or normal tissue.

    Attributes:
        NON_ENHANCING: Non-enhancing or necrotic tumour core.
        FLAIR: FLAIR abnormality around the core.
        ENHANCING: Contrast-enhancing tumour.
        CAVITY: Resection cavity, which is not tumour.
    """

    NON_ENHANCING = 1
    FLAIR = 2
    ENHANCING = 3
    CAVITY = 4

    @property
    def scheme_name(self) -> str:
        """The name of this class in an explicit label scheme, such as "non-enhancing"."""
        return self.name.lower().replace("_", "-")


# The label-scheme name of a core that is not split into enhancing and non-enhancing parts.
UNDIVIDED_CORE = "undivided-core"

ALL_TISSUES = frozenset(Tissue)
TUMOUR_TISSUES = ALL_TISSUES - {Tissue.CAVITY}

REGIONS = {
    "enhancing": frozenset({Tissue.ENHANCING}),
    "core": frozenset({Tissue.ENHANCING, Tissue.NON_ENHANCING}),
    "whole": TUMOUR_TISSUES,
    "cavity": frozenset({Tissue.CAVITY}),
}


def make_tissue_mask(labels: np.ndarray, tissues: frozenset[Tissue]) -> np.ndarray:
    """Return the boolean mask of the voxels of `labels` that belong to any of `tissues`."""
    mask = np.zeros(labels.shape, dtype=bool)
    for tissue in tissues:
        mask |= labels == tissue.value
    return mask


def is_mostly_non_enhancing(labels: np.ndarray) -> bool:
    """Return whether enhancing volume is below 10% of non-enhancing, as in low-grade tumours."""
    enhancing_count = np.count_nonzero(labels == Tissue.ENHANCING.value)
    return bool(enhancing_count < 0.1 * np.count_nonzero(labels == Tissue.NON_ENHANCING.value))


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A label map with the classes that its source distinguishes. Create one with `measure`.

    Attributes:
        labels: uint8 `Tissue` values, or zero, with shape `grid.shape`.
        grid: The grid of `labels`.
        known: The classes that the source can label. A known class without voxels measures 0 mL;
            any other class is unknown.
        volumes_ml: The volume of "enhancing", "core", "whole" and "cavity"; None for a region that
            includes an unknown class. Volumes are measured once, on the native grid of the labels,
            and resampling does not change them.
    """

    labels: np.ndarray
    grid: Grid
    known: frozenset[Tissue]
    volumes_ml: Mapping[str, float | None]

    @classmethod
    def measure(
        cls,
        labels: np.ndarray,
        grid: Grid,
        known: frozenset[Tissue] = ALL_TISSUES,
        *,
        undivided_core: bool = False,
    ) -> Segmentation:
        """Return a segmentation with its region volumes computed from `labels`.

        Args:
            labels: uint8 `Tissue` values, or zero, with shape `grid.shape`.
            grid: The grid of `labels`, which determines the voxel volume.
            known: The classes that the source of `labels` can label.
            undivided_core: Whether label 1 denotes the entire core. If so, "whole" is known
                whenever `Tissue.FLAIR` is.
        """
        is_whole_known = undivided_core and Tissue.FLAIR in known
        voxel_counts = np.bincount(labels[labels != 0], minlength=len(Tissue) + 1)
        volumes_ml = {
            region: round(sum(int(voxel_counts[t]) for t in tissues) * grid.voxel_ml, 6)
            if tissues <= known or (region == "whole" and is_whole_known)
            else None
            for region, tissues in REGIONS.items()
        }
        return cls(labels, grid, known, volumes_ml)

    @property
    def partial(self) -> bool:
        """Whether any tumour class is unknown, and therefore absent from the proxy."""
        return not self.known >= TUMOUR_TISSUES
