"""A snapshot of a twin's metadata. Building it reads no array."""

from twin.core.schema import Record
from twin.core.treatment import Treatment
from twin.stores.schema.records import ForecastRecord, TwinIndex, TwinModels, VisitSummary
from twin.stores.schema.serialization import summarize_visits
from twin.stores.zarr.timeline import Snapshot


class TwinSummary(Record):
    patient: str
    simulated: bool
    models: TwinModels | None
    pinned: bool = False
    visits: tuple[VisitSummary, ...]
    treatments: tuple[Treatment, ...]
    forecasts: tuple[ForecastRecord, ...]

    @property
    def evaluable_visits(self) -> tuple[VisitSummary, ...]:
        """The visits that failed no quality check."""
        return tuple(visit for visit in self.visits if visit.evaluable)


def build_summary(store: Snapshot, index: TwinIndex, patient: str) -> TwinSummary:
    return TwinSummary(
        patient=patient,
        simulated=index.enrolment.simulated,
        models=index.models,
        pinned=index.pinned,
        visits=summarize_visits(store, index),
        treatments=index.treatments,
        forecasts=index.forecasts,
    )
