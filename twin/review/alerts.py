"""Alerts that rank patients for review."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from twin.core.quality import list_checks
from twin.core.volume_distribution import VolumeDistribution, classify_against_interval
from twin.forecasters.uncertainty.calibration import Calibration
from twin.response import ResponseCategory
from twin.review.forecast_verification import build_volume_series, get_outdated_reason
from twin.review.review import Review
from twin.review.summary import TwinSummary


class AlertSeverity(IntEnum):
    """Powers of two, so that a sum of distinct severities ranks by the most severe alert."""

    FAILED = 128
    PROGRESSION = 64
    PRELIMINARY_PROGRESSION = 32
    NEW_LESION = 16
    NO_BASELINE = 8
    ABOVE_FORECAST = 4
    QUALITY = 2
    BELOW_FORECAST = 1


@dataclass(frozen=True)
class Alert:
    severity: AlertSeverity
    message: str


def collect_alerts(review: Review) -> list[Alert]:
    """Return the patient's alerts in descending order of severity."""
    alerts = [
        *_iterate_progression_alerts(review),
        *_iterate_lesion_alerts(review),
        *_iterate_forecast_alerts(review.summary),
        *_iterate_quality_alerts(review),
    ]
    return sorted(alerts, key=lambda alert: -alert.severity)


def _iterate_progression_alerts(review: Review) -> Iterator[Alert]:
    """Yield an alert if the latest evaluable visit shows progression."""
    pairs = zip(review.follow_up.visits, review.follow_up.responses, strict=True)
    assessed = [
        pair
        for pair in pairs
        if pair[1].category is not ResponseCategory.NOT_EVALUABLE or pair[1].baseline
    ]
    for visit, response in assessed[-1:]:
        if response.category is ResponseCategory.PROGRESSION:
            is_confirmed = not response.preliminary
            severity = (
                AlertSeverity.PROGRESSION if is_confirmed else AlertSeverity.PRELIMINARY_PROGRESSION
            )
            yield Alert(severity, f"{response.label} at {visit.time_label}")
        elif response.category is ResponseCategory.NOT_EVALUABLE:
            message = f"disease at {visit.time_label}, with no post-operative baseline"
            yield Alert(AlertSeverity.NO_BASELINE, message)


def _iterate_lesion_alerts(review: Review) -> Iterator[Alert]:
    """Yield an alert if the latest visit whose enhancing lesions are known has new ones."""
    pairs = zip(review.follow_up.visits, review.follow_up.responses, strict=True)
    measured = [pair for pair in pairs if pair[0].get_region_lesions("enhancing")]
    for visit, response in measured[-1:]:
        if names := response.new_lesions:
            noun = "lesion" if len(names) == 1 else "lesions"
            message = f"new enhancing {noun} {', '.join(names)} at {visit.time_label}"
            yield Alert(AlertSeverity.NEW_LESION, message)


def _iterate_forecast_alerts(summary: TwinSummary) -> Iterator[Alert]:
    """Yield an alert for each latest volume outside its 80% forecast interval.

    The forecast starts from the last visit of an earlier day. If no valid forecast was issued from
    that visit, the default calibration supplies the interval.
    """
    visits = summary.evaluable_visits
    if not visits or (latest_day := visits[-1].day) is None:
        return
    earlier = [
        (index, visit.day)
        for index, visit in enumerate(visits)
        if visit.day is not None and visit.day < latest_day
    ]
    for index, day in earlier[-1:]:
        series = build_volume_series(visits, summary.treatments)
        has_surgery = series.has_surgery_between(index, len(visits) - 1)
        distribution = _find_issued_distribution(summary, visits[index].id)
        # A forecast that assumed a cancelled operation is not valid.
        if not distribution or (
            distribution.has_surgery_within(latest_day - day) and not has_surgery
        ):
            distribution = Calibration.load_or_default().predict_distribution(
                series.get_history(index, len(visits) - 1)
            )
        for region in distribution.legs:
            volume_ml = visits[-1].volumes_ml[region]
            interval_ml = distribution.compute_interval_ml(region, latest_day - day)
            if volume_ml is None or interval_ml is None:
                continue
            position = classify_against_interval(volume_ml, interval_ml)
            message = f"{region} volume {position} the 80% interval from day {day}"
            if position == "above":
                yield Alert(AlertSeverity.ABOVE_FORECAST, message)
            elif position == "below" and not has_surgery:  # A resection explains a decrease.
                yield Alert(AlertSeverity.BELOW_FORECAST, message)


def _find_issued_distribution(summary: TwinSummary, visit_id: str) -> VolumeDistribution | None:
    forecasts = (forecast for forecast in reversed(summary.forecasts) if forecast.visit == visit_id)
    return next(
        (forecast.outlook for forecast in forecasts if not get_outdated_reason(summary, forecast)),
        None,
    )


def _iterate_quality_alerts(review: Review) -> Iterator[Alert]:
    """Yield one alert for each combination of findings that needs review."""
    time_labels_by_text = defaultdict[str, list[str]](list)
    for visit, timepoint in zip(review.summary.visits, review.follow_up.visits, strict=True):
        if not visit.evaluable:
            text = f"not evaluable ({', '.join(list_checks(visit.quality, 'failed'))})"
        elif visit.registration.doubtful:
            text = "doubtful registration"
        elif checks := list_checks(visit.quality, "warning"):
            text = f"quality warning ({', '.join(checks)})"
        else:
            continue
        time_labels_by_text[text].append(timepoint.time_label)
    for text, time_labels in time_labels_by_text.items():
        yield Alert(AlertSeverity.QUALITY, f"{text} at {', '.join(time_labels)}")
