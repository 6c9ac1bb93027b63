"""The cohort page, which lists a store's patients in descending order of alert severity."""

from collections.abc import Sequence
from dataclasses import dataclass

from twin.report.pages.rendering import render_template
from twin.review.alerts import Alert
from twin.review.review import Review

SPARKLINE_SIZE = (90, 22)


@dataclass(frozen=True)
class CohortPageRow:
    """One patient's row.

    Attributes:
        review: None if the twin cannot be read.
        link: The URL of the patient's page, or None if there is none.
        error: A failure message for the terminal only, because it may contain local paths.
    """

    patient: str
    review: Review | None
    link: str | None
    alerts: list[Alert]
    error: str | None = None

    @property
    def severity(self) -> int:
        return sum({alert.severity for alert in self.alerts})

    @property
    def sparkline(self) -> str:
        """The SVG polyline points of the enhancing volumes, scaled from zero to their maximum."""
        visits = self.review.summary.visits if self.review else ()
        points = [
            (visit.day, volume_ml)
            for visit in visits
            if visit.day is not None and (volume_ml := visit.volumes_ml["enhancing"]) is not None
        ]
        if len(points) < 2:
            return ""
        (first_day, _), (last_day, _) = points[0], points[-1]
        max_ml, (width, height) = max(1, *(volume_ml for _, volume_ml in points)), SPARKLINE_SIZE
        return " ".join(
            f"{width * (day - first_day) / (last_day - first_day or 1):.1f},"
            f"{height * (1 - volume_ml / max_ml):.1f}"
            for day, volume_ml in points
        )


def render_cohort_page(rows: Sequence[CohortPageRow]) -> str:
    return render_template(
        "cohort.html",
        script="sorting.js",
        rows=rows,
        criteria=next((row.review.follow_up.criteria_name for row in rows if row.review), None),
        sparkline=SPARKLINE_SIZE,
    )
