"""The plan of one patient's import. Making it reads voxels, and writes nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from twin.cohort.reconciliation.changes import (
    Change,
    ChangeAction,
    describe_unlisted_treatment,
    describe_unlisted_visit,
    format_day,
    iterate_enrolment_changes,
)
from twin.cohort.reconciliation.matching import (
    Candidate,
    count_shared_images,
    match_by_content,
    match_visits,
)
from twin.cohort.reconciliation.time_axis import TimeAxis, resolve_time_axis
from twin.cohort.types import CohortPatient, CohortVisit, Problem
from twin.core.errors import InputError, RepeatedScanError
from twin.core.treatment import Treatment
from twin.engine.dates import shift_day, shift_index, shift_treatment
from twin.engine.enrolment import merge_treatments
from twin.engine.ingest.corrected_day import is_day_superseded
from twin.engine.ingest.listed_visit import (
    ListedVisit,
    compute_name_key,
    compute_source_key,
    is_other_scan,
    is_unchanged_listing,
)
from twin.engine.ingest.matching import find_exported_visit, find_matching_visit
from twin.engine.ingest.merge import is_repeat
from twin.engine.ingest.pipeline import identify_input
from twin.observers.session.discovery import SessionFiles
from twin.stores.schema.records import Enrolment, TwinIndex, VisitRecord

ImportStep = tuple[CohortVisit, ListedVisit | Problem]

# After one of these problems, a treatment that the cohort lacks may not have been deleted.
_UNREAD_TREATMENT_REASONS = frozenset(
    {"bad-treatment", "bad-rating", "no-ratings-table", "no-workbook", "unreadable-workbook"}
)


@dataclass
class ImportPlan:
    """What an import does to one twin.

    Attributes:
        axis: The twin's time axis afterwards.
        enrolment: The cohort's metadata and treatments, on that axis.
        steps: The input of each visit or the reason to refuse it, in the order of execution.
        problems: The treatments that are refused.
        changes: The differences between the cohort and the twin.
    """

    axis: TimeAxis
    enrolment: Enrolment
    steps: list[ImportStep] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


def make_visit_problem(patient_id: str, visit: CohortVisit, error: InputError) -> Problem:
    """Return the problem of a visit that was refused with `error`."""
    if isinstance(error, RepeatedScanError):
        message = f"{patient_id}, {visit.name} repeats an image of an earlier visit."
        return Problem(patient_id, visit.name, "duplicate-scan", message)
    return Problem(patient_id, visit.name, "unusable-visit", str(error))


def plan_import(
    index: TwinIndex,
    patient: CohortPatient,
    labels: str | None,
    *,
    simulated: bool,
    cohort_problems: Sequence[Problem] = (),
) -> ImportPlan:
    """Compare `patient` with the twin's `index`. Voxels are read only if the twin has visits.

    `cohort_problems` tell an input that the cohort's reader excluded from one that was deleted.

    Raises:
        InputError: If the cohort's dates cannot be converted to the twin's days.
    """
    candidates, errors, exported_visits = _identify_visits(index, patient, labels)
    day_pairs = [
        (day, visit.day)
        for position, visit in match_by_content(candidates, index.visits).items()
        if (day := candidates[position].day) is not None and visit.day is not None
    ]
    axis = resolve_time_axis(index, patient, day_pairs)
    old_index = index
    index = shift_index(index, axis.twin_offset_days).model_copy(update={"day_zero": axis.day_zero})
    candidates = {
        position: replace(candidate, day=shift_day(candidate.day, axis.cohort_offset_days))
        for position, candidate in candidates.items()
    }
    # A visit whose files cannot be read is still listed, so no other visit may replace it.
    reserved_ids = {visit.id for visit in exported_visits.values()} | {
        visit.id
        for visit in index.visits
        for position in errors
        if visit.listing and visit.listing.name == compute_name_key(patient.visits[position].name)
    }
    reserved_ids -= {visit.id for visit in match_by_content(candidates, index.visits).values()}
    available_visits = [visit for visit in index.visits if visit.id not in reserved_ids]
    matches = match_visits(candidates, available_visits)
    unlisted_visits = [visit for visit in available_visits if visit not in matches.values()]
    problems = [problem for problem in cohort_problems if problem.patient in (None, patient.id)]
    plan = _plan_enrolment(
        old_index,
        patient,
        axis,
        simulated=simulated,
        is_incremental=bool(index.visits) and index.visits[0] in unlisted_visits,
        has_new_visits=len(matches) < len(candidates),
        has_unread_treatments=any(p.reason in _UNREAD_TREATMENT_REASONS for p in problems),
    )

    planner = _VisitPlanner(index, patient, candidates, matches, unlisted_visits)
    updates: list[ImportStep] = []
    additions: list[ImportStep] = []
    for position, visit in enumerate(patient.visits):
        step: ListedVisit | Problem
        try:
            if position in errors:
                raise errors[position]
            step = planner.place_visit(position, shift_day(visit.day, axis.cohort_offset_days))
            if position not in exported_visits:
                plan.changes += planner.iterate_changes(position, step)
            else:
                message = f"{patient.id}, {visit.name}: apply the labels of this export."
                plan.changes.append(Change(patient.id, visit.name, "correct", message))
        except InputError as error:
            step = make_visit_problem(patient.id, visit, error)
            plan.changes.append(Change(patient.id, visit.name, "refuse", step.message))
        (updates if position in matches else additions).append((visit, step))
    # Updates come first, so that no new visit collides with an outdated one. In reverse order,
    # they make room for an inserted visit without reordering the others in between.
    plan.steps = [*reversed(updates), *additions]
    has_invalid_input = any(problem.is_failure for problem in problems)
    plan.changes += [
        describe_unlisted_visit(patient.id, visit, has_invalid_input=has_invalid_input)
        for visit in unlisted_visits
    ]
    return plan


def _identify_visits(
    index: TwinIndex, patient: CohortPatient, labels: str | None
) -> tuple[dict[int, Candidate], dict[int, InputError], dict[int, VisitRecord]]:
    """Return the candidates, the read errors and the twin's exports, by position in `patient`."""
    candidates, errors, exported_visits = {}, {}, {}
    for position, visit in enumerate(patient.visits if index.visits else ()):
        try:
            visit_input = visit.require_voxel_input()
            if isinstance(visit_input, SessionFiles) and (
                exported_visit := find_exported_visit(index, visit_input, has_explicit_time=False)
            ):
                exported_visits[position] = exported_visit
                continue
            source, session = identify_input(index, visit_input, labels)
        except InputError as error:
            errors[position] = error
            continue
        candidates[position] = Candidate(
            visit.name, visit.day, source, session, visit.is_manifest_row, visit.is_named
        )
    return candidates, errors, exported_visits


def _plan_enrolment(
    index: TwinIndex,
    patient: CohortPatient,
    axis: TimeAxis,
    *,
    simulated: bool,
    is_incremental: bool,
    has_new_visits: bool,
    has_unread_treatments: bool,
) -> ImportPlan:
    """Return a plan with the day zero, the metadata and the treatments, but no visits.

    A cohort that omits the twin's first visit (`is_incremental`) may list only what is new, so it
    clears no treatment, split or origin.
    """
    index = shift_index(index, axis.twin_offset_days)
    treatments: list[Treatment] = []
    problems, changes = [], []
    if index.day_zero not in (None, axis.day_zero):
        shift_text = (
            f", and every day by {axis.twin_offset_days:+}" if axis.twin_offset_days else ""
        )
        message = (
            f"{patient.id}: change day zero from {index.day_zero} to {axis.day_zero}{shift_text}."
        )
        changes.append(Change(patient.id, None, "correct", message))
    if axis.cohort_offset_days:
        message = (
            f"{patient.id}: day 0 remains {axis.day_zero}, so the cohort's earliest date, "
            f"{patient.day_zero}, is day {axis.cohort_offset_days}."
        )
        changes.append(Change(patient.id, None, "keep", message))
    known_starts = {(t.kind, t.day) for t in (*index.treatments, *index.enrolment.treatments)}
    for treatment in patient.treatments:
        shifted = shift_treatment(treatment, axis.cohort_offset_days)
        if shifted == treatment or treatment in patient.dated_treatments:
            treatments.append(shifted)
        # A day without a date may count from either day zero, unless the twin has the record.
        elif known := [t for t in (treatment, shifted) if (t.kind, t.day) in known_starts]:
            treatments.append(known[0])
        else:
            message = (
                f"{patient.id}: day {treatment.day} of {treatment.kind} may count from the twin's "
                f"day zero, {axis.day_zero}, or from the cohort's earliest date, "
                f"{patient.day_zero}, so it is excluded. Give its date, or day_zero in a manifest."
            )
            problems.append(Problem(patient.id, None, "bad-treatment", message))
            changes.append(Change(patient.id, None, "refuse", message))
    if is_incremental or has_unread_treatments or problems:
        unlisted = _list_unlisted_treatments(
            index, treatments, allow_moves=not (is_incremental and has_new_visits)
        )
        changes += [describe_unlisted_treatment(patient.id, t) for t in unlisted]
        treatments += unlisted
    defaults = index.enrolment if is_incremental else Enrolment()
    enrolment = Enrolment(
        simulated=simulated or defaults.simulated,
        split=patient.split or defaults.split,
        origin=patient.origin or defaults.origin,
        treatments=tuple(treatments),
    )
    merged_treatments = merge_treatments(index, enrolment.treatments)
    changes += iterate_enrolment_changes(patient.id, index, enrolment, merged_treatments)
    return ImportPlan(axis, enrolment, problems=problems, changes=changes)


def _list_unlisted_treatments(
    index: TwinIndex, listed: Sequence[Treatment], *, allow_moves: bool
) -> list[Treatment]:
    """Return the imported treatments of `index` that no treatment in `listed` repeats or edits.

    A new record edits the nearest unlisted one of its kind; on another day only if `allow_moves`.
    """
    imported = index.enrolment.treatments
    unlisted = [old for old in imported if old not in listed]
    for new in (treatment for treatment in listed if treatment not in imported):
        distances_days = {old: abs(old.day - new.day) for old in unlisted if old.kind == new.kind}
        nearest = min(distances_days, key=distances_days.__getitem__, default=None)
        if nearest and (allow_moves or nearest.day == new.day):
            unlisted.remove(nearest)
    return unlisted


@dataclass
class _VisitPlanner:
    """Plans a patient's visits. Call `place_visit` in the cohort's order.

    `candidates` and `matches` are keyed by position in `patient.visits`.
    """

    index: TwinIndex
    patient: CohortPatient
    candidates: Mapping[int, Candidate]
    matches: Mapping[int, VisitRecord]
    unlisted_visits: list[VisitRecord]
    visit_counts_by_day: Counter[int] = field(default_factory=Counter)
    previous_day: int | None = None
    previous_rank: int = -1

    def place_visit(self, position: int, listed_day: int | None) -> ListedVisit:
        """Return the visit at `position` with its final day, and its order among its neighbours."""
        visit, stored = self.patient.visits[position], self.matches.get(position)
        visit_input, day = visit.require_voxel_input(), listed_day
        if stored and (listed_day is None or self._is_day_corrected(position, stored, listed_day)):
            day = stored.day
        self.previous_rank += 1
        if day is not None:
            self.visit_counts_by_day[day] += 1
            self.previous_day, self.previous_rank = day, self.visit_counts_by_day[day]
        return ListedVisit(
            input=replace(visit_input, day=day, date=None, rank=self.previous_rank),
            name=visit.name,
            listed_day=listed_day,
            visit_id=stored.id if stored else None,
            # A cohort that lists only some visits does not determine their order among the rest.
            sets_order=bool(self.matches) and not self.unlisted_visits,
            after_day=self.previous_day if day is None else None,
            identified_session=self.candidates[position].session if stored else None,
        )

    def iterate_changes(self, position: int, listed: ListedVisit) -> Iterator[Change]:
        """Yield what ingesting `listed` changes. Raises `InputError` if it must be refused."""
        stored = self.matches.get(position)
        descriptions = (
            self._describe_update(self.candidates[position], listed, stored)
            if stored
            else self._describe_addition(self.candidates.get(position), listed)
        )
        for action, text in list(descriptions):
            yield Change(
                self.patient.id, listed.name, action, f"{self._name_visit(listed)}: {text}."
            )

    def _name_visit(self, listed: ListedVisit) -> str:
        return f"{self.patient.id}, {listed.name}"

    def _is_day_corrected(self, position: int, stored: VisitRecord, listed_day: int) -> bool:
        """Return whether the twin's day is a correction of `listed_day`, and so prevails."""
        if stored.listing:
            return stored.listing.day == listed_day
        visit = self.patient.visits[position]
        if visit.is_manifest_row:
            return stored.superseded_day == listed_day
        source = self.candidates[position].source
        return is_day_superseded(stored, visit.require_voxel_input(), source, listed_day)

    def _describe_addition(
        self, candidate: Candidate | None, listed: ListedVisit
    ) -> Iterator[tuple[ChangeAction, str]]:
        day = listed.input.day
        if candidate:
            updated_visits = [
                visit.model_copy(
                    update={
                        "source": self.candidates[position].source,
                        "day": self.candidates[position].day,
                    }
                )
                for position, visit in self.matches.items()
            ]
            if repeated := find_matching_visit(
                self.index.model_copy(update={"visits": (*updated_visits, *self.unlisted_visits)}),
                listed.input.location,
                candidate.source,
                day,
                is_empty_mask=candidate.is_empty_mask,
            ):
                yield "keep", f"it is the same scan as visit {repeated.id}"
                return
        for visit in self.unlisted_visits:
            if day is not None and visit.day == day:
                raise InputError(
                    f"{self._name_visit(listed)} may replace visit {visit.id}, which is also on "
                    f"day {day} and is not in the cohort. To replace it, run `twin ingest` with "
                    f"--visit {visit.id}. To keep both, ingest it without --visit."
                )
        yield "add", f"add the visit ({format_day(day)})"

    def _describe_update(
        self, candidate: Candidate, listed: ListedVisit, stored: VisitRecord
    ) -> Iterator[tuple[ChangeAction, str]]:
        new, old, day = candidate.source, stored.source, listed.input.day
        if not (is_unchanged_listing(stored, new) or is_repeat(old, new, is_explicit=False)):
            self._check_replacement(candidate, listed, stored)
            roles = sorted({role for role, _ in new.digests.items() ^ old.delivered.items()})
            yield "correct", f"replace {', '.join(roles) or 'the brain mask'} of visit {stored.id}"
        if day != stored.day:
            days_text = f"from {format_day(stored.day)} to {format_day(day)}"
            yield "correct", f"move visit {stored.id} {days_text}"
        elif day != listed.listed_day:
            yield (
                "keep",
                f"visit {stored.id} keeps its corrected {format_day(day)}, although the cohort "
                f"has it as {format_day(listed.listed_day)}",
            )
        elif listed.sets_order and stored.listing and listed.input.rank != stored.rank:
            yield "correct", f"order visit {stored.id} as in the cohort"

    def _check_replacement(
        self, candidate: Candidate, listed: ListedVisit, stored: VisitRecord
    ) -> None:
        """Raise `InputError` if the replacement would duplicate an image or discard user's work."""
        new, old = candidate.source, stored.source
        if any(count_shared_images(new, visit.source) for visit in self.unlisted_visits):
            raise RepeatedScanError(
                f"{self._name_visit(listed)} repeats an image of another visit."
            )
        is_edited = old.digests != old.delivered or (
            stored.listing is not None and stored.listing.content != compute_source_key(old)
        )
        drops_sequences = (
            (stored.listing is None or is_edited)
            and new.folder != old.folder
            and new.sequence_digests
            and old.sequence_digests.keys() - new.sequence_digests.keys()
        )
        if drops_sequences or (is_edited and is_other_scan(stored, new)):
            raise InputError(
                f"{self._name_visit(listed)} would replace labels or images that `twin ingest` "
                f"added to visit {stored.id}. To replace them, run `twin ingest` with "
                f"--visit {stored.id}."
            )
