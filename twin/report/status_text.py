"""Text that describes a patient's status, shared by the terminal output and the HTML pages."""

from twin.report.formatting import format_count, format_interval, format_volume_ml
from twin.response import FollowUp, GrowthRate, ResponseCategory
from twin.review.forecast_verification import get_outdated_reason
from twin.review.review import Review
from twin.stores.schema.records import ForecastRecord


def format_current_status(review: Review) -> str:
    """Return one sentence with the latest visit's volumes and response category."""
    visit, response = review.summary.visits[-1], review.follow_up.responses[-1]
    whole_ml, enhancing_ml = visit.volumes_ml["whole"], visit.volumes_ml["enhancing"]
    if not visit.evaluable:
        volume_phrase = "the scan failed a quality check"
    elif whole_ml == 0:
        volume_phrase = "no tumour is labelled"
    elif whole_ml is not None:
        volume_phrase = f"the tumour measures {format_volume_ml(whole_ml)} mL, " + (
            "and its enhancement is unknown"
            if enhancing_ml is None
            else f"of which {format_volume_ml(enhancing_ml)} mL enhances"
        )
    elif enhancing_ml is not None:
        volume_phrase = f"{format_volume_ml(enhancing_ml)} mL of tumour enhances"
    else:
        volume_phrase = "the enhancing and whole volumes are unknown"
    time_phrase = (
        "At the latest visit, which is undated," if visit.day is None else f"On day {visit.day},"
    )
    assessment = (
        f"{response.label} ({response.reason}){_format_earlier_progression(review.follow_up)}"
    )
    return f"{time_phrase} {volume_phrase}: {assessment}."


def _format_earlier_progression(follow_up: FollowUp) -> str:
    """Describe a progression since the last baseline that the latest category does not show."""
    for time in follow_up.times_to_progression[-1:]:
        if (
            time.status != "censored"
            and follow_up.responses[-1].category is not ResponseCategory.PROGRESSION
        ):
            qualifier = "preliminary " if time.status == "preliminary" else ""
            return f", after {qualifier}progression at {time.end.time_label}"
    return ""


def format_growth_rate(growth: GrowthRate | None) -> str | None:
    """Return the volume change with its doubling or halving time, or None if it is unknown."""
    if growth is None:
        return None
    text = f"{growth.change_ml:+z.1f} mL in {format_count(growth.interval_days, 'day')}"
    for change, days in (("doubling", growth.doubling_days), ("halving", growth.halving_days)):
        if days:
            return f"{text}, {change} in {format_count(max(round(days), 1), 'day')}"
    return text


def format_forecast_outcome(review: Review, forecast: ForecastRecord, region: str) -> str | None:
    """Describe the forecast's verification and whether it is outdated. None if neither applies."""
    parts = []
    score = next(
        (score for score in review.scored_forecasts if score.forecast == forecast.id), None
    )
    if score and (region_score := score.regions[region]):
        parts.append(
            f"{format_volume_ml(region_score.observed_ml)} after {score.elapsed_days} days, "
            f"{region_score.position} {format_interval(region_score.interval_ml)}"
            f"{', after surgery' if score.unforeseen_surgery else ''}"
        )
    if reason := get_outdated_reason(review.summary, forecast):
        parts.append(f"outdated, as {reason}")
    return "; ".join(parts) or None
