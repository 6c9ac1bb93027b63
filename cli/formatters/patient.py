"""Terminal output for a twin's visits, response assessments, treatments and forecasts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from twin.cli.console import UNKNOWN_CELL_TEXT, format_number, print_line, print_table
from twin.report.formatting import format_interval, format_quality_status, format_volume_ml

if TYPE_CHECKING:
    from twin.review.review import Review
    from twin.stores.schema.records import VisitSummary

VOLUME_HEADERS = ("Enhancing", "Core", "Whole", "Cavity")


def format_volume_cells(volumes_ml: Mapping[str, float | None]) -> list[str | None]:
    return [
        None if volume_ml is None else format_volume_ml(volume_ml)
        for volume_ml in volumes_ml.values()
    ]


def print_visits(title: str, visits: Sequence[VisitSummary]) -> None:
    print_table(
        f"{title} (volumes in mL; {UNKNOWN_CELL_TEXT} is unknown)",
        ("Visit", "Day", "Observer", *VOLUME_HEADERS, "Innovation", "Quality"),
        (
            (
                visit.id,
                "undated" if visit.day is None else visit.day,
                visit.observer,
                *format_volume_cells(visit.volumes_ml),
                format_number(visit.innovation, 4),
                format_quality_status(visit),
            )
            for visit in visits
        ),
    )


def print_review(review: Review) -> None:
    """Print the output of `twin show`."""
    from twin.report import status_text
    from twin.review.quality_checks import run_quality_checks

    summary, follow_up = review.summary, review.follow_up
    title = f"{summary.patient}{', simulated' if summary.simulated else ''}"
    if not summary.visits:
        print_line(f"{title} has no visit yet.")
    else:
        print_visits(title, summary.visits)
        assessments = zip(follow_up.visits, follow_up.responses, strict=True)
        print_table(
            f"Response ({follow_up.criteria_name})",
            ("Timepoint", "Category", "Reason"),
            (
                (visit.time_label, response.label, response.reason)
                for visit, response in assessments
            ),
        )
    for time_to_progression in follow_up.times_to_progression:
        print_line(f"Time to progression: {time_to_progression.description}.")
    for warning in run_quality_checks(review):
        print_line(warning)
    if summary.treatments:
        rows = (
            (treatment.kind, treatment.day, treatment.end_day, treatment.note)
            for treatment in summary.treatments
        )
        print_table("Treatments", ("Kind", "Day", "End day", "Note"), rows)
    if summary.forecasts:
        print_table(
            "Forecasts (mL)",
            ("From visit", "Horizon (days)", "Model", "Region", "80% interval", "Outcome"),
            (
                (
                    *(
                        forecast.visit,
                        forecast.days,
                        f"{forecast.model}, {forecast.assimilation}",
                        region,
                    ),
                    *(
                        format_interval(interval_ml),
                        status_text.format_forecast_outcome(review, forecast, region),
                    ),
                )
                for forecast in summary.forecasts
                for region, interval_ml in forecast.intervals_ml.items()
            ),
        )
    if summary.evaluable_visits and (parameters := summary.evaluable_visits[-1].parameters):
        estimates = (
            (name, f"{estimate['mean']:.3g}", f"{estimate['sd']:.2g}")
            for name, estimate in parameters.items()
        )
        print_table("Growth parameters", ("Name", "Mean", "Standard deviation"), estimates)
    if models := summary.models:
        heading = "Pinned models" if summary.pinned else "Models"
        print_line(f"{heading}: {', '.join(record.label for _, record in models)}.")
