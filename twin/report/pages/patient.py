"""The patient page, a self-contained HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from twin.core.protocols import ModelInfo
from twin.report import status_text
from twin.report.formatting import format_quality_status
from twin.report.pages.rendering import encode_figure_url, render_template
from twin.report.plots.volumes import plot_volume_history
from twin.review.alerts import collect_alerts
from twin.review.quality_checks import run_quality_checks
from twin.review.review import Review
from twin.stores.schema.records import ForecastRecord, ModelRecord


@dataclass(frozen=True)
class ModelProvenance:
    """A model that produced the results. `info` is None if it is no longer installed."""

    role: str
    record: ModelRecord
    info: ModelInfo | None


def render_patient_page(
    review: Review,
    forecast: ForecastRecord | None,
    viewer: Mapping[str, Any],
    provenance: list[ModelProvenance],
    stamp: str,
) -> str:
    """Return the HTML of the patient page.

    Args:
        review: The patient's review, with at least one visit.
        forecast: The forecast from the latest visit, if any.
        viewer: The document from `build_viewer_data`.
        provenance: The models that produced the results.
        stamp: The digest of the page's inputs, which `read_page_digest` reads back.
    """
    plot = plot_volume_history(review, forecast)
    return render_template(
        "patient.html",
        script="viewer.js",
        stamp=stamp,
        summary=review.summary,
        follow_up=review.follow_up,
        status=status_text.format_current_status(review),
        alerts=collect_alerts(review),
        checks=list(run_quality_checks(review)),
        plot=plot and encode_figure_url(plot),
        forecast=forecast,
        format_outcome=partial(status_text.format_forecast_outcome, review),
        viewer=viewer,
        provenance=provenance,
        format_growth_rate=status_text.format_growth_rate,
        format_quality_status=format_quality_status,
        criteria=review.follow_up.criteria_name,
        version=version("glioma-twin"),
    )
