"""The review of a twin: its summary, response assessment and forecast verification."""

from dataclasses import asdict, dataclass
from typing import Any

from twin.core.surgery import Surgery, locate_surgeries
from twin.response import Criteria, FollowUp, MeasurementMethod, Timepoint, follow_up
from twin.response.types import ResponseRegion
from twin.review.forecast_verification import ScoredForecast, score_forecasts
from twin.review.stored_lesions import read_lesions
from twin.review.summary import TwinSummary, build_summary
from twin.stores.schema.records import TwinIndex
from twin.stores.zarr.timeline import Snapshot


@dataclass(frozen=True)
class Review:
    """A twin's summary, with the lesions and response at each visit and the forecast scores.

    `state_keys` has one key per visit, which changes whenever that visit's stored content does.
    """

    summary: TwinSummary
    follow_up: FollowUp
    scored_forecasts: tuple[ScoredForecast, ...]
    state_keys: tuple[str, ...]

    @property
    def surgeries(self) -> tuple[Surgery, ...]:
        return locate_surgeries(self.summary.visits, self.summary.treatments)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `twin show --json` prints."""
        assessment = self.follow_up
        return self.summary.model_dump(mode="json") | {
            **asdict(assessment.rules),
            "responses": [
                {"visit": visit.id} | asdict(response)
                for visit, response in zip(assessment.visits, assessment.responses, strict=True)
            ],
            "times_to_progression": [
                {
                    "baseline": time.baseline.id,
                    "end": time.end.id,
                    "days": time.days,
                    "status": time.status,
                }
                for time in assessment.times_to_progression
            ],
            "operations": [asdict(surgery) for surgery in self.surgeries],
            "scored_forecasts": [score.model_dump(mode="json") for score in self.scored_forecasts],
        }


def build_review(
    store: Snapshot,
    index: TwinIndex,
    patient: str,
    region: ResponseRegion | None = None,
    criteria: Criteria = "rano-2.0",
    measurement: MeasurementMethod = "volume",
) -> Review:
    """Build the review from metadata. The last three arguments are those of `follow_up`."""
    summary = build_summary(store, index, patient)
    stored_lesions = (read_lesions(store, visit) for visit in index.visits)
    timepoints = [
        Timepoint(visit.id, visit.day, visit.volumes_ml, visit.after_surgery, lesions)
        for visit, lesions in zip(summary.visits, stored_lesions, strict=True)
    ]
    assessment = follow_up(
        timepoints, summary.treatments, region=region, criteria=criteria, measurement=measurement
    )
    return Review(
        summary, assessment, score_forecasts(summary), tuple(visit.state for visit in index.visits)
    )
