"""Data types of a cohort: patients, visits, problems and triplets. None contains voxels."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from twin.core.errors import InputError
from twin.core.surgery import is_treatment_certain
from twin.core.treatment import Treatment
from twin.engine.ingest.stored_visit import StoredVisit
from twin.engine.ingest.types import VisitInput
from twin.observers.session.discovery import SessionFiles
from twin.observers.session.filenames import MASK_ROLE

UNREAD_INPUT_REASONS = ("unknown-column", "unread-sheet")


@dataclass(frozen=True)
class Problem:
    """A record of input that was excluded or is incomplete.

    `reason` is a stable slug that can be counted, and `message` is the text for the user.
    """

    patient: str | None
    visit: str | None
    reason: str
    message: str

    @property
    def is_failure(self) -> bool:
        """Whether supplied input was unusable, as opposed to absent."""
        return self.reason.startswith(("bad-", "unusable-", "unreadable-")) or self.reason in (
            "no-file",
            "no-folder",
        )

    @property
    def is_unread_input(self) -> bool:
        """Whether a column or a sheet of a table was ignored."""
        return self.reason in UNREAD_INPUT_REASONS


@dataclass(frozen=True)
class VolumeRow:
    """A visit that is one row of the volume table at `table_path`, and has no voxels.

    `volumes_ml` is by region, with None for unknown. `after_surgery` is True for a Post-Op row.
    """

    table_path: Path
    day: int | None
    date: datetime.date | None
    volumes_ml: Mapping[str, float | None]
    after_surgery: bool

    @property
    def rank(self) -> int:
        """Always 0, so that rows of one day keep the table's order."""
        return 0

    @property
    def cache_key_parts(self) -> list[object]:
        """JSON that changes when the row does."""
        return [self.day, dict(self.volumes_ml), self.after_surgery]


@dataclass(frozen=True)
class CohortVisit:
    """One visit of a cohort. Its `input` is files, a visit of a store, or a row of volumes.

    Attributes:
        is_manifest_row: Whether a row of a table lists it.
        is_named: Whether that row's `visit` cell gives `name`.
    """

    name: str
    input: SessionFiles | StoredVisit | VolumeRow
    is_manifest_row: bool = field(default=False, compare=False)
    is_named: bool = field(default=False, compare=False)

    @property
    def day(self) -> int | None:
        return self.input.day

    @property
    def paths(self) -> dict[str, Path]:
        """The file or stored array of each sequence, and of "mask"."""
        if isinstance(self.input, VolumeRow):
            return {}
        return self.input.paths_by_role

    @property
    def has_images(self) -> bool:
        return any(role != MASK_ROLE for role in self.paths)

    @property
    def has_mask(self) -> bool:
        return MASK_ROLE in self.paths

    @property
    def scheme(self) -> str | None:
        """The label scheme of the mask, if the input states one."""
        return None if isinstance(self.input, VolumeRow) else self.input.scheme

    def require_voxel_input(self) -> VisitInput:
        """Return `input` for the ingest pipeline. Raises `InputError` if it is a row of volumes."""
        if isinstance(self.input, VolumeRow):
            raise InputError(
                f"{self.input.table_path} has neither an image nor a mask. Give at least one."
            )
        return self.input


@dataclass(frozen=True)
class CohortPatient:
    """A patient's visits and treatments, both in time order.

    Attributes:
        day_zero: The date of day 0, if any date is known.
        origin: The source case or person, where several patient IDs share one.
        is_day_zero_inferred: Whether `day_zero` is only the earliest date of a visit.
        dated_treatments: The treatments whose start was given as a date.
    """

    id: str
    visits: tuple[CohortVisit, ...]
    treatments: tuple[Treatment, ...] = ()
    split: str | None = None
    day_zero: datetime.date | None = None
    origin: str | None = None
    is_day_zero_inferred: bool = field(default=False, compare=False)
    dated_treatments: frozenset[Treatment] = field(default=frozenset(), compare=False)

    @property
    def cache_key_parts(self) -> list[object]:
        """The inputs of the cache key. They change with the patient's files, days or treatments."""
        treatments = [
            (
                treatment.kind,
                treatment.day,
                treatment.end_day,
                *filter(None, [treatment.same_day_scan]),
            )
            for treatment in self.treatments
        ]
        return [
            self.id,
            [[visit.name, visit.input.cache_key_parts] for visit in self.visits],
            treatments,
        ]


@dataclass(frozen=True)
class Cohort:
    """The patients that were read, the name of the detected layout, and the input problems."""

    layout: str
    patients: tuple[CohortPatient, ...]
    problems: tuple[Problem, ...]
    simulated: bool = False

    @property
    def failures(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.is_failure]


@dataclass(frozen=True)
class Triplet:
    """Three consecutive dated visits of one patient.

    Attributes:
        new_treatment: Whether the treatment records alone put a treatment between the first and
            third scans. Replay adds the operations that only the labels can locate.
    """

    visit_indices: tuple[int, int, int]
    new_treatment: bool


def find_triplets(days: Sequence[int | None], treatments: Sequence[Treatment]) -> list[Triplet]:
    """Return every three consecutive visits whose `days` are known and strictly increasing.

    An undated visit is not skipped: the twin has assimilated it, so a forecast across it would
    depend on an unknown interval.
    """
    return [
        Triplet(
            (index, index + 1, index + 2), is_treatment_certain(treatments, first_day, third_day)
        )
        for index, (first_day, second_day, third_day) in enumerate(
            zip(days, days[1:], days[2:], strict=False)
        )
        if first_day is not None
        and second_day is not None
        and third_day is not None
        and first_day < second_day < third_day
    ]


def count_triplets(cohort: Cohort) -> dict[str, int]:
    """Count all triplets, those without a new treatment, and the patients with such a triplet."""
    counts = {"candidates": 0, "no_new_treatment": 0, "patients": 0}
    for patient in cohort.patients:
        triplets = find_triplets([visit.day for visit in patient.visits], patient.treatments)
        eligible_count = sum(not triplet.new_treatment for triplet in triplets)
        counts["candidates"] += len(triplets)
        counts["no_new_treatment"] += eligible_count
        counts["patients"] += eligible_count > 0
    return counts
