"""Paired comparisons in which the sampling unit is the person, not the scan."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

BOOTSTRAP_RESAMPLES = 10_000
# With fewer clusters, even a unanimous sign is not significant (2 / 2^5 > 5%).
MIN_BOOTSTRAP_CLUSTERS = 6


def compute_bootstrap_interval(
    differences: np.ndarray, clusters: np.ndarray, *, seed: int, widen: bool = True
) -> tuple[float, float] | None:
    """Compute a 95% cluster-bootstrap interval for the mean of `differences`.

    Args:
        differences: Paired differences, of shape (n,).
        clusters: The cluster of each difference, of shape (n,).
        seed: The seed of the resampling.
        widen: Expand the percentiles by Student's t, as plain ones undercover in small samples.

    Returns:
        The bounds, or None if fewer than `MIN_BOOTSTRAP_CLUSTERS` clusters have a nonzero sum.
    """
    _, cluster_indices = np.unique(clusters, return_inverse=True)
    sums, counts = np.bincount(cluster_indices, differences), np.bincount(cluster_indices)
    cluster_count = len(counts)
    if np.count_nonzero(sums) < MIN_BOOTSTRAP_CLUSTERS:
        return None
    resampled_indices = np.random.default_rng(seed).integers(
        cluster_count, size=(BOOTSTRAP_RESAMPLES, cluster_count)
    )
    means = sums[resampled_indices].sum(axis=1) / counts[resampled_indices].sum(axis=1)
    tail_probability = 0.025
    if widen:
        tail_probability = stats.norm.cdf(
            np.sqrt(cluster_count / (cluster_count - 1))
            * stats.t.ppf(tail_probability, cluster_count - 1)
        )
    low, high = np.quantile(means, (tail_probability, 1 - tail_probability))
    return float(low), float(high)


def classify_difference(
    differences: np.ndarray, interval: tuple[float, float] | None, lower_is_better: bool
) -> str:
    """Return the verdict on `differences`, given the confidence `interval` of their mean."""
    if not differences.any():
        return "identical"
    if interval is None:
        return "too few to tell"
    if interval[0] <= 0 <= interval[1]:
        return "within noise"
    return "better" if (interval[1] < 0) == lower_is_better else "worse"


@dataclass(frozen=True)
class PairedTests:
    """The p-values and `effect_size` are None unless there are differences that vary."""

    pairs: int
    mean_difference: float | None
    t_p: float | None
    wilcoxon_p: float | None
    effect_size: float | None


def run_paired_tests(first: np.ndarray, second: np.ndarray) -> PairedTests:
    """Return two-sided t and Wilcoxon tests, and Cohen's d_z, of `first` minus `second`.

    Both arrays have one value per person.
    """
    differences = first - second
    is_testable = len(differences) > 1 and np.ptp(differences) > 1e-12
    return PairedTests(
        pairs=len(differences),
        mean_difference=float(differences.mean()) if len(differences) else None,
        t_p=float(stats.ttest_rel(first, second).pvalue) if is_testable else None,
        wilcoxon_p=float(stats.wilcoxon(differences).pvalue) if is_testable else None,
        effect_size=float(differences.mean() / differences.std(ddof=1)) if is_testable else None,
    )
