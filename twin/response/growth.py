"""Volumetric growth rates between visits."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from twin.core.thresholds import MIN_MEASURABLE_VOLUME_ML
from twin.response.types import Timepoint


@dataclass(frozen=True)
class GrowthRate:
    """The volume change since the visit `reference_visit_id`.

    `rate_per_day` is ln(V2 / V1) / `interval_days`. It is None unless both volumes are measurable.
    """

    reference_visit_id: str
    interval_days: int
    change_ml: float
    rate_per_day: float | None

    @property
    def ml_per_day(self) -> float:
        return self.change_ml / self.interval_days

    @property
    def doubling_days(self) -> float | None:
        rate = self.rate_per_day or 0
        return math.log(2) / rate if rate > 0 else None

    @property
    def halving_days(self) -> float | None:
        rate = self.rate_per_day or 0
        return math.log(2) / -rate if rate < 0 else None


def compute_growth_rates(
    visits: Sequence[Timepoint],
    volumes_ml: Sequence[float | None],
    postoperative_indices: Container[int],
) -> list[GrowthRate | None]:
    """Return each visit's growth since the last known volume of an earlier day.

    An entry is None if the visit's day or volume is unknown, or it has no such reference. No rate
    spans an operation; `postoperative_indices` holds the first visit index after each.
    """
    measurements: list[tuple[str, int, float]] = []
    rates: list[GrowthRate | None] = []
    for visit_index, (visit, volume_ml) in enumerate(zip(visits, volumes_ml, strict=True)):
        if visit_index in postoperative_indices:
            measurements.clear()
        rates.append(None)
        if visit.day is None or volume_ml is None:
            continue
        if earlier := [entry for entry in measurements if entry[1] < visit.day]:
            reference_id, reference_day, reference_ml = earlier[-1]
            interval_days = visit.day - reference_day
            is_measurable = min(reference_ml, volume_ml) >= MIN_MEASURABLE_VOLUME_ML
            rate = math.log(volume_ml / reference_ml) / interval_days if is_measurable else None
            rates[visit_index] = GrowthRate(
                reference_id, interval_days, volume_ml - reference_ml, rate
            )
        measurements.append((visit.id, visit.day, volume_ml))
    return rates
