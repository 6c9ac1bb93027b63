"""The input and the result of the ingest pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from twin.engine.dates import DateLike
from twin.engine.ingest.listed_visit import ListedVisit
from twin.engine.ingest.stored_visit import StoredVisit
from twin.engine.model_selection import ModelSelection
from twin.observers.session.discovery import SessionFiles
from twin.review.forecast_verification import ScoredForecast
from twin.stores.schema.records import VisitSummary

# Where a visit's voxels are read from.
VisitInput = SessionFiles | StoredVisit

IngestOutcome = Literal["added", "corrected", "unchanged"]


@dataclass(frozen=True, kw_only=True)
class IngestRequest:
    """The arguments of `Twin.ingest`, which documents them. `visit_id` is its `visit`."""

    session: str | Path | VisitInput | ListedVisit
    day: int | None
    date: DateLike | None
    day_zero: DateLike | None
    labels: str | None
    visit_id: str | None
    series: str | Mapping[str, int | None] | None
    same_patient: bool
    override_checks: tuple[str, ...]
    model_selection: ModelSelection


class IngestResult(VisitSummary):
    """A visit, with the effect of ingesting it.

    Attributes:
        outcome: Whether the visit is new, changed an existing one, or repeated one.
        recomputed: The number of other visits whose state changed.
        last_forecast: The score of the latest forecast that this visit verifies, if any.
        scan_digests: As in `Session`. They identify the same scan under another name.
        chosen: The DICOM series that was selected for each sequence.
        skipped: The volumes and DICOM series that were not used.
    """

    outcome: IngestOutcome
    recomputed: int
    last_forecast: ScoredForecast | None
    scan_digests: tuple[str, ...] = Field(exclude=True)
    chosen: dict[str, str]
    skipped: tuple[str, ...]
