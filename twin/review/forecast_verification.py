"""Verify forecasts against later visits, from a twin's summary and without reading arrays."""

from collections.abc import Iterable

from twin.core.schema import Record
from twin.core.treatment import Treatment
from twin.core.volume_distribution import (
    FORECAST_REGIONS,
    IntervalPosition,
    classify_against_interval,
)
from twin.core.volume_series import Measurement, VolumeSeries
from twin.review.summary import TwinSummary
from twin.stores.schema.records import ForecastRecord, VisitSummary


class RegionScore(Record):
    """An observed volume and its `position` relative to `q10` and `q90` of `interval_ml`."""

    observed_ml: float
    interval_ml: dict[str, float]
    position: IntervalPosition


class ScoredForecast(Record):
    """A forecast of `days` from `from_visit`, verified at `visit`, `elapsed_days` later.

    Attributes:
        regions: The scores against the intervals for `elapsed_days`. A region is None if either
            visit lacks its volume or a day.
        unforeseen_surgery: Whether an operation that the forecast did not account for lies between
            the two visits.
    """

    forecast: str
    from_visit: str
    visit: str
    days: int
    elapsed_days: int | None
    regions: dict[str, RegionScore | None]
    unforeseen_surgery: bool


def score_forecasts(summary: TwinSummary) -> tuple[ScoredForecast, ...]:
    """Score each verifiable forecast at the later visit nearest to its target day."""
    scores_by_forecast = (
        _score_at_later_visits(summary, forecast) for forecast in summary.forecasts
    )
    return tuple(
        min(reversed(scores), key=_get_horizon_error_days)
        for scores in scores_by_forecast
        if scores
    )


def score_last_forecast(summary: TwinSummary, visit_id: str) -> ScoredForecast | None:
    """Score the latest forecast before `visit_id` at that visit. Return None if there is none.

    For a trajectory, the horizon nearest to the elapsed time is used.
    """
    visit_ids = [visit.id for visit in summary.visits]
    scores = [
        score
        for forecast in reversed(summary.forecasts)
        for score in _score_at_later_visits(summary, forecast)
        if score.visit == visit_id
    ]
    if not scores:
        return None
    latest_origin_id = max((score.from_visit for score in scores), key=visit_ids.index)
    # Treatments or the calibration may have changed between two forecasts from one visit.
    distribution_by_id = {forecast.id: forecast.outlook for forecast in summary.forecasts}
    latest_scores = [score for score in scores if score.from_visit == latest_origin_id]
    latest_distribution = distribution_by_id[latest_scores[0].forecast]
    return min(
        (
            score
            for score in latest_scores
            if distribution_by_id[score.forecast] == latest_distribution
        ),
        key=_get_horizon_error_days,
    )


def build_volume_series(
    visits: Iterable[VisitSummary], treatments: tuple[Treatment, ...]
) -> VolumeSeries:
    return VolumeSeries(
        tuple(Measurement(visit.day, visit.volumes_ml, visit.after_surgery) for visit in visits),
        treatments,
    )


def _restore_issued_labels(visit: VisitSummary, forecast: ForecastRecord) -> VisitSummary:
    """Return `visit` with the first labels that were superseded after `forecast` was issued."""
    for labels in visit.superseded:
        if forecast.id in labels.forecasts:
            return visit.model_copy(
                update={"volumes_ml": labels.volumes_ml, "after_surgery": labels.after_surgery}
            )
    return visit


def _score_at_later_visits(summary: TwinSummary, forecast: ForecastRecord) -> list[ScoredForecast]:
    """Return a score at each later visit for which the forecast's assumptions still hold.

    They fail if the origin's volumes were corrected or a planned operation was cancelled. Visits on
    the origin's own day, and those that are not evaluable, are skipped. An upgrade of the observer
    changes no score.
    """
    visits = tuple(_restore_issued_labels(visit, forecast) for visit in summary.visits)
    summary = summary.model_copy(update={"visits": visits})
    origin_index = [visit.id for visit in summary.visits].index(forecast.visit)
    origin, distribution = summary.visits[origin_index], forecast.outlook
    if not (origin.evaluable and forecast.matches_initial_volumes(origin.volumes_ml)):
        return []
    scores, series = [], build_volume_series(summary.visits, summary.treatments)
    for index, visit in enumerate(summary.visits[origin_index + 1 :], start=origin_index + 1):
        elapsed_days = None if origin.day is None or visit.day is None else visit.day - origin.day
        has_surgery = series.has_surgery_between(origin_index, index)
        is_surgery_cancelled = (
            elapsed_days is not None
            and distribution.has_surgery_within(elapsed_days)
            and not has_surgery
        )
        if visit.evaluable and elapsed_days != 0 and not is_surgery_cancelled:
            scores.append(_score_at_visit(forecast, visit, elapsed_days, has_surgery=has_surgery))
    return scores


def _score_at_visit(
    forecast: ForecastRecord, visit: VisitSummary, elapsed_days: int | None, *, has_surgery: bool
) -> ScoredForecast:
    regions: dict[str, RegionScore | None] = dict.fromkeys(FORECAST_REGIONS)
    for region in FORECAST_REGIONS:
        interval_ml = (
            forecast.outlook.compute_interval_ml(region, elapsed_days) if elapsed_days else None
        )
        if interval_ml and (volume_ml := visit.volumes_ml[region]) is not None:
            position = classify_against_interval(volume_ml, interval_ml)
            regions[region] = RegionScore(
                observed_ml=volume_ml, interval_ml=interval_ml, position=position
            )
    is_surgery_planned = forecast.outlook.has_surgery_within(elapsed_days or forecast.days)
    return ScoredForecast(
        forecast=forecast.id,
        from_visit=forecast.visit,
        visit=visit.id,
        days=forecast.days,
        elapsed_days=elapsed_days,
        regions=regions,
        unforeseen_surgery=has_surgery and not is_surgery_planned,
    )


def _get_horizon_error_days(score: ScoredForecast) -> float:
    return float("inf") if score.elapsed_days is None else abs(score.elapsed_days - score.days)


def get_outdated_reason(summary: TwinSummary, forecast: ForecastRecord) -> str | None:
    """Return why `forecast` is outdated, or None if it is current.

    Superseded labels and changed treatments outdate only a forecast from the latest evaluable
    visit.
    """
    origin = next(visit for visit in summary.visits if visit.id == forecast.visit)
    issued_volumes_ml = _restore_issued_labels(origin, forecast).volumes_ml
    if forecast.day != origin.day or not forecast.matches_initial_volumes(issued_volumes_ml):
        return "its visit has changed"
    is_latest = origin in summary.evaluable_visits[-1:]
    if is_latest and not forecast.matches_initial_volumes(origin.volumes_ml):
        return "its visit's labels were superseded"
    if is_latest and origin.day is not None:
        planned_treatments = {
            treatment
            for treatment in summary.treatments
            if 0 < treatment.day - origin.day <= forecast.days
        }
        if planned_treatments != set(forecast.planned):
            return "the treatments ahead have changed"
        days_ahead = build_volume_series(
            summary.evaluable_visits, summary.treatments
        ).get_days_until_surgeries()
        is_operation_ahead = any(days <= forecast.days for days in days_ahead)
        if (
            forecast.outlook.legs
            and forecast.outlook.has_surgery_within(forecast.days) != is_operation_ahead
        ):
            return "the order of its scan and that day's surgery has changed"
    return None
