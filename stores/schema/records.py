"""The records of a twin's index. Their field names are part of the store format."""

import datetime
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from twin.core.grid import Grid
from twin.core.hashing import compute_content_key
from twin.core.quality import QualityFinding, is_evaluable
from twin.core.registration import Registration
from twin.core.schema import Record
from twin.core.treatment import Treatment
from twin.core.volume_distribution import FORECAST_REGIONS, VolumeDistribution

SupersededCause = Literal["observer", "correction"]


class ModelRecord(Record):
    """A plug-in's name, its argument (such as a checkpoint or rule file) and its fingerprint."""

    name: str
    argument: str | None = None
    fingerprint: str = ""

    @property
    def identity(self) -> tuple[str, str]:
        """The values that determine the results. Moving a model's file does not change them."""
        return self.name, self.fingerprint or self.argument or ""

    @property
    def label(self) -> str:
        """The display name, which omits an argument that is inline JSON."""
        return f"{self.name} (own settings)" if "{" in (self.argument or "") else str(self)

    def without_directory(self) -> ModelRecord:
        """Return a record for export, whose argument is a file name instead of an absolute path."""
        if not (self.argument and Path(self.argument).is_absolute()):
            return self
        fingerprint = self.fingerprint or compute_content_key(self.argument)
        file_name = Path(self.argument).name
        return self.model_copy(update={"argument": file_name, "fingerprint": fingerprint})

    def __str__(self) -> str:
        return f"{self.name}:{self.argument}" if self.argument else self.name


class TwinModels(Record):
    """A twin's observer, process model (`model`) and assimilator (`assimilation`)."""

    observer: ModelRecord
    model: ModelRecord
    assimilation: ModelRecord

    def map_records(self, transform: Callable[[ModelRecord], ModelRecord]) -> TwinModels:
        """Return the models with `transform` applied to each record."""
        return TwinModels(**{role: transform(record) for role, record in self})


class ForecastRecord(Record):
    """An issued forecast with its provenance. An unknown value is None.

    Attributes:
        id: The identifier, which also names the forecast's group.
        visit: The ID of the visit that the forecast starts from.
        state: The group of the initial state.
        planned: The treatments that start within the horizon.
        day: The day of `visit`.
        days: The forecast horizon.
        target_day: The sum of `day` and `days`.
        made_by: The plug-ins that produced the forecast, each `without_directory`.
        observed_proxy_ml: The integral of the initial proxy.
        proxy_ml: The integral of the point forecast.
        point_ml: The volume of the one region, if any, that the point forecast delineates.
        intervals_ml: The volume quantiles of each region at the horizon.
        growth_chance: The probability that each region grows by at least 40% and 0.5 mL.
        outlook: The distribution that gives `intervals_ml` and `growth_chance` at any horizon.
        partial: Whether a tumour class is unknown at `visit`.
    """

    id: str
    visit: str
    state: str
    planned: tuple[Treatment, ...]
    day: int | None
    days: int
    target_day: int | None
    model: str
    preset: str | None
    trained_on: str | None
    assimilation: str
    made_by: TwinModels
    tier: str
    reason: str
    innovation: float | None
    change_burden: float | None
    observed_proxy_ml: float
    proxy_ml: float
    expected_proxy_ml: float
    probability_ml: float
    point_ml: dict[str, float]
    intervals_ml: dict[str, dict[str, float] | None]
    growth_chance: dict[str, float | None]
    calibration: str
    outlook: VolumeDistribution
    partial: bool
    caveats: tuple[str, ...]

    def get_inputs(self) -> tuple[object, ...]:
        """Return the JSON-serializable values that determine the forecast, without prose."""
        models = self.made_by.map_records(ModelRecord.without_directory)
        return (
            self.state,
            # State keys exclude planned treatments.
            [treatment.get_key_fields() for treatment in self.planned],
            (models.model.identity, models.assimilation.identity),
            asdict(self.outlook),
            self.calibration,
            self.days,
        )

    def matches_initial_volumes(self, volumes_ml: Mapping[str, float | None]) -> bool:
        """Return whether the forecast started from `volumes_ml`; false after a mask correction."""
        known_volumes_ml = {
            region: volume_ml
            for region in FORECAST_REGIONS
            if (volume_ml := volumes_ml[region]) is not None
        }
        return known_volumes_ml == {
            region: self.outlook.get_observed_ml(region) for region in self.outlook.legs
        }

    @property
    def group(self) -> str:
        """The path of the Zarr group that holds the forecast's arrays."""
        return f"forecasts/{self.id}"


class VisitSource(Record):
    """A visit's provenance. It stores digests and no paths, which may identify a person.

    Attributes:
        folder: The content key of the session's location.
        naming: The digest of the mask's file-naming pattern.
        scheme: The label scheme of the mask, if any.
        delivered: The digest of each image and mask in the session, by role.
        digests: The same for the visit. They differ if a mask came from another session.
        grid: The source grid, in the world space of the `anchor` sequence.
        transform: The 4 x 4 transform from that space to the twin's; None for the identity.
        registration: The outcome of registering the visit to the twin.
        preprocessing: A short description of each preprocessing step.
        series: The series digest of each sequence that was read from DICOM.
        brain_mask: The digest of the user's brain mask, if one was needed.
        anchor: The sequence that defines the world space of `grid`.
        realigned: The sequences that were registered to `anchor`.
        quality: The findings of the quality checks. Empty for a visit that was never checked.
        overridden_checks: The quality checks whose failure the user accepted.
        exported_from: If the session was an export, the visit IDs of the exporting twin.
    """

    folder: str
    naming: str
    scheme: str | None
    delivered: dict[str, str]
    digests: dict[str, str]
    grid: dict[str, Any]
    transform: list[list[float]] | None = None
    registration: Registration = Registration()
    preprocessing: tuple[str, ...] = ()
    series: dict[str, str] = Field(default_factory=dict)
    brain_mask: str | None = None
    anchor: str | None = None
    realigned: tuple[str, ...] = ()
    quality: tuple[QualityFinding, ...] = ()
    overridden_checks: tuple[str, ...] = ()
    exported_from: tuple[str, ...] = ()

    @property
    def transform_to_twin(self) -> np.ndarray:
        """The 4 x 4 source-to-twin transform in RAS mm."""
        return np.array(self.transform or np.eye(4))

    @property
    def registered_grid(self) -> Grid:
        """The source grid in the twin's world space."""
        return Grid.from_json(self.grid).apply_transform(self.transform_to_twin)

    @property
    def sequence_digests(self) -> dict[str, str]:
        """The digest of each MRI sequence, excluding the mask."""
        return {role: digest for role, digest in self.digests.items() if role != "mask"}


class VisitListing(Record):
    """A visit as the most recent import listed it, which tells a cohort's edits from the user's.

    Attributes:
        name: The digest of its name in the cohort.
        day: Its day in the cohort; None if it was undated.
        content: The digest of the voxels that the cohort supplied.
    """

    name: str
    day: int | None
    content: str


class SupersededLabels(Record):
    """A visit's earlier observation, which another one replaced.

    Attributes:
        cause: "observer" for new weights or another observer; "correction" for new input files.
        observer: The observer that produced the labels, `without_directory`.
        observation: The group that holds them.
        scan: The visit's scan group at that time. It differs after a correction.
        mask: The group that holds the supplied mask on its own grid. None for an observer's labels.
        grid: The visit's `source.grid` at that time.
        transform: The visit's `source.transform` at that time.
        volumes_ml: Their volumes by region.
        after_surgery: The visit's stored surgery flag at that time.
        forecasts: The IDs of the forecasts issued by then, which are scored on these labels. Empty
            if `cause` is "correction".
    """

    cause: SupersededCause
    observer: ModelRecord
    observation: str
    scan: str
    mask: str | None
    grid: dict[str, Any]
    transform: list[list[float]] | None
    volumes_ml: dict[str, float | None]
    after_surgery: bool
    forecasts: tuple[str, ...]


class VisitRecord(Record):
    """A visit's entry in the timeline.

    Attributes:
        id: The visit ID.
        day: The day of the visit; None if it is undated.
        after_day: For an undated visit, the day whose visits it follows.
        rank: The order among visits with the same position in time.
        source: The provenance of the visit's files.
        observer: The observer that was selected for this visit only, if any.
        scan: The group of the scan.
        observation: The group of the observation.
        state: The group of the state.
        superseded_day: The day that the visit's session states, if `day` corrects it.
        listing: The visit's entry in a cohort, if it was imported.
        superseded: The observations that `observation` replaced, oldest first.
    """

    id: str
    day: int | None
    after_day: int | None = None
    rank: int = 0
    source: VisitSource
    observer: ModelRecord | None = None
    scan: str
    observation: str = ""
    state: str = ""
    superseded_day: int | None = Field(default=None, exclude_if=lambda value: value is None)
    listing: VisitListing | None = Field(default=None, exclude_if=lambda value: value is None)
    superseded: tuple[SupersededLabels, ...] = ()

    @property
    def evaluable(self) -> bool:
        """Whether the visit failed no quality check."""
        return is_evaluable(self.source.quality)


class Enrolment(Record):
    """A patient's cohort metadata. `treatments` are those of the most recent import."""

    simulated: bool = False
    split: str | None = None
    origin: str | None = None
    treatments: tuple[Treatment, ...] = ()


class TwinIndex(Record):
    """The index of a twin. `visits` are in time order; the first sets `grid` and `models`.

    The models of a `pinned` twin change only on request.
    """

    grid: dict[str, Any] | None = None
    day_zero: datetime.date | None = None
    models: TwinModels | None = None
    enrolment: Enrolment = Enrolment()
    visits: tuple[VisitRecord, ...] = ()
    treatments: tuple[Treatment, ...] = ()
    forecasts: tuple[ForecastRecord, ...] = ()
    pinned: bool = False

    def get_live_groups(self) -> set[str]:
        """Return the paths of all groups that the visits and forecasts reference."""
        visit_groups = {group for v in self.visits for group in (v.scan, v.observation, v.state)}
        superseded_groups = {
            group
            for visit in self.visits
            for labels in visit.superseded
            for group in (labels.observation, labels.mask)
            if group
        }
        return visit_groups | superseded_groups | {forecast.group for forecast in self.forecasts}

    def map_model_records(self, transform: Callable[[ModelRecord], ModelRecord]) -> TwinIndex:
        """Return the index with `transform` applied to `models` and to each visit's `observer`."""
        visits = tuple(
            visit.model_copy(update={"observer": visit.observer and transform(visit.observer)})
            for visit in self.visits
        )
        models = self.models and self.models.map_records(transform)
        return self.model_copy(update={"models": models, "visits": visits})

    def with_evaluable_visits(self) -> TwinIndex:
        """Return the index without the visits that failed a quality check. Never commit it."""
        return self.model_copy(update={"visits": tuple(v for v in self.visits if v.evaluable)})

    def get_interval_days_before(self, visit: VisitRecord) -> int | None:
        """Return the days since the previous visit; None at the first, or if either is undated."""
        visit_index = [other.id for other in self.visits].index(visit.id)
        previous_day = self.visits[visit_index - 1].day if visit_index else None
        return None if previous_day is None or visit.day is None else visit.day - previous_day

    def with_treatments(self, treatments: Iterable[Treatment]) -> TwinIndex:
        """Return the index with `treatments` replacing its own, deduplicated and sorted."""
        ordered = sorted(
            set(treatments),
            key=lambda t: (t.day, t.kind, t.note, t.end_day or t.day, t.same_day_scan or ""),
        )
        return self.model_copy(update={"treatments": tuple(ordered)})

    def with_visit(self, updated_visit: VisitRecord) -> TwinIndex:
        """Return the index with `updated_visit` replacing the visit of the same ID."""
        visits = (updated_visit if v.id == updated_visit.id else v for v in self.visits)
        return self.model_copy(update={"visits": tuple(visits)})

    def without_visit(self, removed_visit: VisitRecord) -> TwinIndex:
        """Return the index without the visit, its forecasts, or a grid or day zero now unused."""
        visits = tuple(visit for visit in self.visits if visit.id != removed_visit.id)
        needs_day_zero = self.treatments or any(visit.day is not None for visit in visits)
        return self.model_copy(
            update={
                "visits": visits,
                "grid": self.grid if visits else None,
                "day_zero": self.day_zero if needs_day_zero else None,
                "forecasts": tuple(f for f in self.forecasts if f.visit != removed_visit.id),
            }
        )

    def get_treatments_started_by(self, day: int | None) -> tuple[Treatment, ...]:
        """Return the treatments that start on or before `day`; none if `day` is None."""
        return tuple(t for t in self.treatments if day is not None and t.day <= day)


class VisitSummary(Record):
    """The user-facing summary of one visit. An unknown value is None, never zero.

    Attributes:
        registered: Whether a transform was applied to align the visit with the twin.
        partial: Whether a tumour class is unknown.
        known: The names of the known tumour classes.
        superseded: The visit's earlier labels, oldest first. After a correction of the visit, their
            `forecasts` are empty.
        parameters: The ensemble mean and standard deviation of each fitted parameter.
        preprocessing: A short description of each preprocessing step.
        evaluable: False if a quality check failed. Its volumes and innovation are then unknown.
        quality: The findings of the quality checks.
    """

    id: str
    day: int | None
    observer: str
    volumes_ml: dict[str, float | None]
    innovation: float | None
    after_surgery: bool
    registered: bool
    partial: bool
    known: tuple[str, ...]
    parameters: dict[str, dict[str, float]]
    sequences: tuple[str, ...]
    preprocessing: tuple[str, ...]
    registration: Registration
    evaluable: bool = True
    quality: tuple[QualityFinding, ...] = ()
    superseded: tuple[SupersededLabels, ...] = ()
