"""The volume model of one region. With y = log(volume_ml + 0.5):

    y(days) = y + compute_horizon_scale(days) (drift + spread * inflation * z)

The drift and the log spread are linear in features of the volume history. The inflation depends on
the patient's past residuals. The quantiles of z are those of the residuals of held-out patients.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from twin.core.schema import Record
from twin.core.volume_distribution import (
    QUANTILE_LEVELS,
    ForecastSegment,
    compute_horizon_scale,
    to_log_volume,
)
from twin.core.volume_series import VolumeSeries

# A region's (day, volume in mL) pairs since the last operation.
VolumeHistory = Sequence[tuple[int | None, float]]

DRIFT_FEATURES = ("constant", "size", "first_scan", "above_own_level")
SPREAD_FEATURES = DRIFT_FEATURES[:3]
TYPICAL_LOG_VOLUME = 2.0
# The weight of a visit relative to the next visit, in the patient's mean log volume.
HISTORY_DECAY = 0.5
# The weight of the cohort's spread, as a number of the patient's residuals. Among 2, 4, 8 and no
# inflation, this scored best on held-out patients of MU-Glioma-Post.
PRIOR_RESIDUAL_COUNT = 4

Coefficient = Annotated[float, Field(ge=-20, le=20)]


def compute_features(history: VolumeHistory) -> np.ndarray:
    """Return the values of `DRIFT_FEATURES` at the last visit of `history`."""
    *earlier, latest = to_log_volume([volume_ml for _, volume_ml in history])
    weights = HISTORY_DECAY ** np.arange(len(earlier))[::-1]
    patient_mean = np.average(earlier, weights=weights) if earlier else latest
    return np.array([1, latest - TYPICAL_LOG_VOLUME, not earlier, latest - patient_mean])


def compute_normalized_change(before_ml: float, after_ml: float, days: int) -> float:
    """Return the change in log volume over `days`, rescaled to a 90-day interval."""
    return float(to_log_volume(after_ml) - to_log_volume(before_ml)) / compute_horizon_scale(days)


class DriftRegression(Record):
    """Regression coefficients by feature name. The spread is the mean absolute error."""

    drift: dict[str, Coefficient]
    log_spread: dict[str, Coefficient]

    @model_validator(mode="after")
    def _validate_feature_names(self) -> Self:
        if (set(self.drift), set(self.log_spread)) != (set(DRIFT_FEATURES), set(SPREAD_FEATURES)):
            raise ValueError(
                f"drift must have the features {list(DRIFT_FEATURES)} and log_spread "
                f"{list(SPREAD_FEATURES)}; got {list(self.drift)} and {list(self.log_spread)}"
            )
        return self

    def predict_drift_and_spread(self, history: VolumeHistory) -> tuple[float, float]:
        """Return the drift, and the spread rescaled by the patient's past residuals."""
        residuals = []
        for visit_count, ((day, before_ml), (next_day, after_ml)) in enumerate(
            pairwise(history), start=1
        ):
            if day is not None and next_day is not None:
                drift, spread = self._predict_cohort_drift_and_spread(history[:visit_count])
                residuals.append(
                    abs(compute_normalized_change(before_ml, after_ml, next_day - day) - drift)
                    / spread
                )
        drift, spread = self._predict_cohort_drift_and_spread(history)
        return drift, spread * (PRIOR_RESIDUAL_COUNT + sum(residuals)) / (
            PRIOR_RESIDUAL_COUNT + len(residuals)
        )

    def _predict_cohort_drift_and_spread(self, history: VolumeHistory) -> tuple[float, float]:
        features = dict(zip(DRIFT_FEATURES, compute_features(history).tolist(), strict=True))
        drift, log_spread = (
            sum(coefficient * features[name] for name, coefficient in coefficients.items())
            for coefficients in (self.drift, self.log_spread)
        )
        return drift, float(np.exp(log_spread))


class VolumeModel(DriftRegression):
    """A drift regression with its residual distribution.

    Attributes:
        errors: The quantiles of z at `QUANTILE_LEVELS`.
        largest_gain_ml: The largest volume increase between two visits in the training data.
        kept_by_surgery: The fraction of the volume that remains after an operation.
    """

    errors: tuple[Annotated[float, Field(allow_inf_nan=False)], ...]
    largest_gain_ml: float = Field(ge=0, allow_inf_nan=False)
    kept_by_surgery: float = Field(ge=0, le=1)

    @model_validator(mode="after")
    def _validate_errors(self) -> Self:
        if len(self.errors) != len(QUANTILE_LEVELS) or list(self.errors) != sorted(self.errors):
            raise ValueError(
                f"errors must be {len(QUANTILE_LEVELS)} quantiles in ascending order; "
                f"got {len(self.errors)} values, starting with {list(self.errors[:3])}"
            )
        return self

    def predict_segments(self, series: VolumeSeries, region: str) -> tuple[ForecastSegment, ...]:
        """Return a segment from the latest visit, and one from each planned operation.

        The volume of `region` must be known at the latest visit. An operation restarts the history.
        """
        segments = [self.predict_segment(series.get_volumes_since_surgery(region))]
        for days in series.get_days_until_surgeries():
            segments.append(
                self.predict_segment([(None, segments[-1].start_ml * self.kept_by_surgery)], days)
            )
        return tuple(segments)

    def predict_segment(self, history: VolumeHistory, from_days: int = 0) -> ForecastSegment:
        """Return the segment that continues `history`, starting `from_days` into the horizon."""
        drift, spread = self.predict_drift_and_spread(history)
        scaled_errors = tuple(round(spread * error, 4) for error in self.errors)
        return ForecastSegment(
            from_days, history[-1][1], round(drift, 4), scaled_errors, self.largest_gain_ml
        )
