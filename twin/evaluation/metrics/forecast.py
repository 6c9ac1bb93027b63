"""Metrics that compare a forecast proxy with the observed proxy."""

from dataclasses import dataclass

import numpy as np

from twin.assimilation.innovation import REFERENCE_VOLUME_ML
from twin.core.volume_distribution import SUPPORT_THRESHOLD

DENSE_THRESHOLD = 0.5
FORECAST_METRICS = ("rmse", "dice_02", "dice_05", "fp_02", "fn_02", "brier")
LOWER_IS_BETTER = ("rmse", "brier", "fp_02", "fn_02")

# The smallest change that counts, as a fraction of the larger of the two volumes.
TRAJECTORY_THRESHOLD = 0.1
TRAJECTORY_CATEGORIES = (
    "non-monotonic",
    "mixed or mild",
    "increase-like",
    "stable-like",
    "decrease-like",
)


@dataclass(frozen=True)
class ProxyScores:
    """A forecast's scores. The suffixes 02 and 05 are the proxy thresholds 0.2 and 0.5.

    `fp_02` and `fn_02` count voxels. `both_empty_*` is 1 if both masks are empty, else 0.
    """

    brier: float
    rmse: float
    dice_02: float
    dice_05: float
    fp_02: int
    fn_02: int
    both_empty_02: int
    both_empty_05: int


def compute_dice(predicted: np.ndarray, observed: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean masks, or 1 if both are empty."""
    voxel_count = np.count_nonzero(predicted) + np.count_nonzero(observed)
    return 2 * np.count_nonzero(predicted & observed) / voxel_count if voxel_count else 1.0


def score_proxy(
    forecast: np.ndarray, target: np.ndarray, probability: np.ndarray | None = None
) -> ProxyScores:
    """Score `forecast` against `target`, two proxies of equal shape with 1 mm voxels.

    Means are normalised by 128^3 voxels, so that empty space cannot lower them. `probability` is
    each voxel's probability of being in the support. If it is None, the Brier score uses the
    forecast's binary support.
    """
    support, true_support = forecast >= SUPPORT_THRESHOLD, target >= SUPPORT_THRESHOLD
    dense, true_dense = forecast >= DENSE_THRESHOLD, target >= DENSE_THRESHOLD
    squared_error = np.square(forecast - target).sum(dtype=np.float64)
    if probability is None:
        brier_sum = float(np.count_nonzero(support ^ true_support))
    else:
        brier_sum = float(np.square(probability - true_support).sum(dtype=np.float64))
    return ProxyScores(
        brier=brier_sum / (1000 * REFERENCE_VOLUME_ML),
        rmse=float(np.sqrt(squared_error / (1000 * REFERENCE_VOLUME_ML))),
        dice_02=compute_dice(support, true_support),
        dice_05=compute_dice(dense, true_dense),
        fp_02=int(np.count_nonzero(support & ~true_support)),
        fn_02=int(np.count_nonzero(true_support & ~support)),
        both_empty_02=int(not (support.any() or true_support.any())),
        both_empty_05=int(not (dense.any() or true_dense.any())),
    )


def compute_relative_change(before: float, after: float) -> float:
    """Return the change between two voxel counts as a fraction of the larger, in [-1, 1]."""
    return (after - before) / max(before, after, 1)


def classify_trajectory(first_change: float, second_change: float) -> str:
    """Return the one of `TRAJECTORY_CATEGORIES` that describes two successive relative changes."""
    directions = {
        np.sign(change) * (abs(change) >= TRAJECTORY_THRESHOLD)
        for change in (first_change, second_change)
    }
    if len(directions) == 1:
        return {1: "increase-like", 0: "stable-like", -1: "decrease-like"}[directions.pop()]
    return "mixed or mild" if 0 in directions else "non-monotonic"
