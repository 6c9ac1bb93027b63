"""Predictive distributions of tumour volume at any horizon, compact enough for a JSON record.

Change is modelled in log(volume_ml + 0.5), which is multiplicative for large tumours and
approximately additive for very small ones.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

FORECAST_REGIONS = ("enhancing", "whole")
REPORTED_QUANTILES = {f"q{percent:02}": percent / 100 for percent in (5, 10, 25, 50, 75, 90, 95)}
# A distribution is stored as quantiles, each weighted by the probability mass nearest to it.
QUANTILE_LEVELS = np.array([1, *range(5, 100, 5), 99]) / 100
QUANTILE_WEIGHTS = np.diff([0, *(QUANTILE_LEVELS[:-1] + QUANTILE_LEVELS[1:]) / 2, 1])

# The probability map gives the probability that the proxy is at least this value.
SUPPORT_THRESHOLD = 0.2
LOG_VOLUME_OFFSET_ML = 0.5
GROWTH_THRESHOLD_FRACTION = 0.4
# This minimum keeps a few voxels on a very small lesion from counting as growth.
MIN_GROWTH_ML = 0.5

REFERENCE_HORIZON_DAYS = 90
# The onset of change is assumed, not fitted: few scans are less than a week apart.
ONSET_TIME_CONSTANT_DAYS = 7
# In MU-Glioma-Post, change scales with the interval to the power 0.17 to 0.20 over all visit pairs,
# and is independent of it over consecutive visits, because progression prompts earlier scans.
HORIZON_SCALE_EXPONENT = 0.15

IntervalPosition = Literal["below", "inside", "above"]


def to_log_volume(volume_ml: ArrayLike) -> np.ndarray:
    """Return log(`volume_ml` + `LOG_VOLUME_OFFSET_ML`), elementwise."""
    return np.log(np.add(volume_ml, LOG_VOLUME_OFFSET_ML))


def compute_horizon_scale(days: int) -> float:
    """Return the scale of log-volume change after `days`: 0 at 0, 1 at 90, then sublinear."""
    onset_fraction = -math.expm1(-days / ONSET_TIME_CONSTANT_DAYS)
    return math.sqrt(onset_fraction) * (days / REFERENCE_HORIZON_DAYS) ** HORIZON_SCALE_EXPONENT


@dataclass(frozen=True)
class ForecastSegment:
    """One region's volume distribution, from the latest visit or from a later operation.

    Attributes:
        from_days: The start of the segment, in days after the latest visit.
        start_ml: The volume at the start.
        drift: The systematic change in log volume over 90 days.
        scatter: The quantiles of the 90-day log-volume error at `QUANTILE_LEVELS`.
        largest_gain_ml: The maximum 90-day increase. Without it, the growth ratios of very small
            lesions would give large tumours impossible volumes.
    """

    from_days: int
    start_ml: float
    drift: float
    scatter: tuple[float, ...]
    largest_gain_ml: float

    def compute_quantiles_ml(self, days: int) -> np.ndarray:
        """Return the volumes at `QUANTILE_LEVELS`, `days` after the latest visit."""
        horizon_scale = compute_horizon_scale(days - self.from_days)
        # The residual volume after an operation is uncertain even at zero elapsed days.
        error_scale = max(horizon_scale, 1) if self.from_days else horizon_scale
        log_volumes = (
            to_log_volume(self.start_ml)
            + horizon_scale * self.drift
            + error_scale * np.array(self.scatter)
        )
        ceiling_ml = self.start_ml + error_scale * self.largest_gain_ml
        return np.clip(np.exp(log_volumes) - LOG_VOLUME_OFFSET_ML, 0, ceiling_ml)


@dataclass(frozen=True)
class VolumeDistribution:
    """The predictive volume distribution of each known region.

    Every `days` argument counts from the latest visit.

    Attributes:
        legs: The segments of each known region, in time order.
    """

    legs: dict[str, tuple[ForecastSegment, ...]]

    def get_observed_ml(self, region: str) -> float:
        """Return the volume of `region` at the latest visit. Raises `KeyError` if it is unknown."""
        return self.legs[region][0].start_ml

    def has_surgery_within(self, days: int) -> bool:
        """Return whether a planned operation starts a segment within `days`."""
        return any(
            0 < segment.from_days <= days for segments in self.legs.values() for segment in segments
        )

    def compute_quantiles_ml(self, region: str, days: int) -> np.ndarray:
        """Return the volumes of `region` at `QUANTILE_LEVELS`; "enhancing" is capped by "whole"."""
        segment = [segment for segment in self.legs[region] if segment.from_days <= days][-1]
        if region == "enhancing" and "whole" in self.legs:
            return np.minimum(
                segment.compute_quantiles_ml(days), self.compute_quantiles_ml("whole", days)
            )
        return segment.compute_quantiles_ml(days)

    def compute_interval_ml(self, region: str, days: int) -> dict[str, float] | None:
        """Return the `REPORTED_QUANTILES` of `region` after `days`; None if it is unknown."""
        if region not in self.legs:
            return None
        volumes_ml = np.interp(
            list(REPORTED_QUANTILES.values()),
            QUANTILE_LEVELS,
            self.compute_quantiles_ml(region, days),
        )
        return dict(zip(REPORTED_QUANTILES, volumes_ml.round(4).tolist(), strict=True))

    def compute_growth_probability(self, region: str, days: int) -> float | None:
        """Return the probability that `region` grows by at least 40% and 0.5 mL after `days`.

        The result is clipped to [0.01, 0.99], the range of `QUANTILE_LEVELS`. It is None if the
        volume of `region` is unknown.
        """
        if region not in self.legs:
            return None
        log_volumes = to_log_volume(self.compute_quantiles_ml(region, days))
        log_threshold = to_log_volume(compute_growth_threshold_ml(self.get_observed_ml(region)))
        return round(1 - float(np.interp(log_threshold, log_volumes, QUANTILE_LEVELS)), 3)


def classify_against_interval(volume_ml: float, interval_ml: dict[str, float]) -> IntervalPosition:
    """Return the position of `volume_ml` relative to the closed 80% interval [q10, q90]."""
    if volume_ml < interval_ml["q10"]:
        return "below"
    return "above" if volume_ml > interval_ml["q90"] else "inside"


def compute_growth_threshold_ml(volume_ml: float) -> float:
    """Return the minimum volume that counts as growth from `volume_ml`."""
    return volume_ml + max(GROWTH_THRESHOLD_FRACTION * volume_ml, MIN_GROWTH_ML)
