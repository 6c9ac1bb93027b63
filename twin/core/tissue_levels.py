"""The typical z-score of each tissue in one scan, for painting simulated lesions into it."""

from typing import NamedTuple, Self

import numpy as np

from twin.core.labels import Tissue
from twin.core.scan import SEQUENCES

T1C, T1N, FLAIR, T2W = range(len(SEQUENCES))

# Z-scores by sequence, for a class with fewer than MIN_CLASS_VOXELS voxels in the scan.
DEFAULT_TUMOUR_LEVELS = {
    Tissue.NON_ENHANCING: (-0.8, -1.2, 1.4, 1.9),
    Tissue.FLAIR: (-0.2, -0.3, 2.2, 1.1),
    Tissue.ENHANCING: (2.6, -0.4, 1.7, 0.8),
}
MIN_CLASS_VOXELS = 1000
_SAMPLING_STRIDE = 7


class TissueLevels(NamedTuple):
    """Each field has one z-score per sequence. `signal_void` is the level of air."""

    white_matter: np.ndarray
    csf: np.ndarray
    signal_void: np.ndarray
    non_enhancing: np.ndarray
    flair: np.ndarray
    enhancing: np.ndarray

    @classmethod
    def from_scan(cls, images: np.ndarray, labels: np.ndarray) -> Self:
        """Estimate the levels from z-scored `images` (x, y, z, sequence) and `labels` (x, y, z).

        The normal-tissue levels are zero if the scan has no unlabelled brain voxel.
        """
        normal = images[images.any(axis=-1) & (labels == 0)][::_SAMPLING_STRIDE]
        if not len(normal):
            normal = np.zeros((1, len(SEQUENCES)), np.float32)
        t1n, fluid_scores = normal[:, T1N], compute_fluid_score(normal.T)

        def estimate_class_level(tissue: Tissue) -> np.ndarray:
            voxels = images[labels == tissue.value]
            if len(voxels) > MIN_CLASS_VOXELS:
                return np.median(voxels, axis=0)
            return np.array(DEFAULT_TUMOUR_LEVELS[tissue])

        return cls(
            np.median(normal[t1n >= np.quantile(t1n, 0.65)], axis=0),
            np.median(normal[fluid_scores >= np.quantile(fluid_scores, 0.98)], axis=0),
            np.quantile(normal, 0.001, axis=0),
            *map(estimate_class_level, DEFAULT_TUMOUR_LEVELS),
        )


def compute_fluid_score[Array](channels: Array) -> Array:
    """Return T2w - FLAIR - T1n, which is highest in CSF. The first axis is the sequence."""
    return channels[T2W] - channels[FLAIR] - channels[T1N]  # type: ignore[index]
