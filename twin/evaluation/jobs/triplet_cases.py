"""Sequential ingest that computes the proposals of each triplet before its target is read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twin.assimilation.baselines import OpenLoopAssimilator
from twin.cohort.types import CohortPatient, Problem, Triplet, find_triplets
from twin.core.protocols import ProcessModel
from twin.core.state import Proposal, State
from twin.core.volume_series import VolumeSeries
from twin.engine.ingest.types import IngestResult
from twin.engine.model_selection import MASKS_ONLY_OBSERVER, ModelSelection
from twin.engine.plugins import MODEL_REGISTRY
from twin.engine.recomputation import assimilate_visits
from twin.engine.step import compute_proposal
from twin.engine.twin import Twin
from twin.evaluation.jobs.runner import PatientResult, ingest_evaluable_visits


@dataclass(eq=False)
class TripletCase:
    """A triplet's visits, the state and volume series at each, and proposals for the third.

    `proposals` has `direct`, from the second visit. With `without_assimilation` it also has
    `initial`, from the first visit, and `rollout`, which does not assimilate the second.
    """

    triplet: Triplet
    visits: list[IngestResult] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    series: list[VolumeSeries] = field(default_factory=list)
    proposals: dict[str, Proposal] = field(default_factory=dict)


def select_eligible_triplets(
    patient: CohortPatient, *, keep_treated: bool
) -> tuple[list[Triplet], list[Problem]]:
    """Return the triplets to score, and an exclusion for any other three consecutive visits."""
    candidates = find_triplets([visit.day for visit in patient.visits], patient.treatments)
    triplets_by_first_index = {triplet.visit_indices[0]: triplet for triplet in candidates}
    if len(patient.visits) < 3:
        return [], [Problem(patient.id, None, "too-few-visits", f"{patient.id} has no triplet.")]
    eligible, exclusions = [], []
    for first_index in range(len(patient.visits) - 2):
        triplet = triplets_by_first_index.get(first_index)
        if triplet and (keep_treated or not triplet.new_treatment):
            eligible.append(triplet)
        elif triplet:
            exclusions.append(
                _make_exclusion(patient, first_index, "new-treatment", "a treatment starts in it")
            )
        elif any(visit.day is None for visit in patient.visits[first_index : first_index + 3]):
            exclusions.append(
                _make_exclusion(patient, first_index, "undated", "a visit has no day")
            )
        else:
            exclusions.append(
                _make_exclusion(patient, first_index, "same-day", "two visits share a day")
            )
    return eligible, exclusions


def iterate_triplet_cases(
    patient: CohortPatient,
    triplets: list[Triplet],
    scratch_directory: Path,
    patient_result: PatientResult[Any],
    *,
    labels: str | None,
    choices: ModelSelection,
    without_assimilation: bool,
    keep_treated: bool = False,
) -> Iterator[TripletCase]:
    """Ingest `patient` into a temporary twin, and yield each triplet once it is complete.

    Args:
        patient: The patient to ingest.
        triplets: The eligible triplets.
        scratch_directory: The store of the temporary twin.
        patient_result: Receives the visits, the failures and the excluded triplets.
        labels: The label scheme of the masks.
        choices: The observer and the process model.
        without_assimilation: Also compute the `initial` and `rollout` proposals.
        keep_treated: Also yield triplets that may span an operation.
    """
    choices = select_mask_observer(choices, patient)
    twin = Twin.open("replayed", scratch_directory)
    model = MODEL_REGISTRY.load_plugin(choices.resolve_model(None))
    days = [visit.day or 0 for visit in patient.visits]  # Triplet days are never None.
    pending_cases = [TripletCase(triplet) for triplet in triplets]
    for visit_index, visit in enumerate(ingest_evaluable_visits(twin, patient, labels, choices)):
        current_cases = [
            case for case in pending_cases if visit_index in case.triplet.visit_indices
        ]
        patient_result.record_visit(visit)
        for case in current_cases:
            first_index, second_index, third_index = case.triplet.visit_indices
            if exclusion := _find_exclusion_reason(case, visit):
                patient_result.exclusions.append(_make_exclusion(patient, first_index, *exclusion))
                pending_cases.remove(case)
                continue
            assert isinstance(visit, IngestResult)
            case.visits.append(visit)
            case.states.append(twin.state())
            case.series.append(patient_result.get_volume_series(patient))
            first_state = case.states[0]
            # The twin caches its last proposal, which the next ingest reuses.
            if visit_index == first_index and without_assimilation:
                case.proposals["initial"] = compute_proposal(
                    model, first_state, days[third_index] - days[visit_index]
                )
                case.proposals["rollout"] = twin.propose(days[second_index] - days[visit_index])
            elif visit_index == second_index:
                case.proposals["direct"] = twin.propose(days[third_index] - days[visit_index])
                if without_assimilation:
                    case.proposals["rollout"] = _extend_rollout(
                        case, model, days[third_index] - days[visit_index]
                    )
            elif visit_index == third_index:
                pending_cases.remove(case)
                if any(state.maybe_after_surgery for state in case.states[1:]):
                    case.triplet = replace(case.triplet, new_treatment=True)
                    if not keep_treated:
                        cause = "an operation lies between its scans"
                        patient_result.exclusions.append(
                            _make_exclusion(patient, first_index, "new-treatment", cause)
                        )
                        continue
                yield case


def _extend_rollout(case: TripletCase, model: ProcessModel, days: int) -> Proposal:
    """Carry the rollout through the second visit in open loop, and propose `days` beyond it."""
    first, second = case.states
    observed_visits = [(second.anchor, second.day, second.treatments)]
    (state,) = assimilate_visits(
        first,
        observed_visits,
        model,
        OpenLoopAssimilator(),
        propose=lambda *_: case.proposals["rollout"],
    )
    return compute_proposal(model, state.with_planned_treatments(second.planned), days)


def select_mask_observer(choices: ModelSelection, patient: CohortPatient) -> ModelSelection:
    """Default to the masks-only observer if every visit has a mask, as no memory is then needed."""
    if choices.observer is None and all(visit.has_mask for visit in patient.visits):
        return ModelSelection(MASKS_ONLY_OBSERVER.name, choices.model)
    return choices


def _find_exclusion_reason(
    case: TripletCase, visit: IngestResult | Problem
) -> tuple[str, str] | None:
    if isinstance(visit, Problem):
        is_stored = visit.reason == "not-evaluable"
        return (
            visit.reason,
            f"a visit {'is not evaluable' if is_stored else 'could not be ingested'}",
        )
    if visit.outcome != "added":
        return "duplicate-scan", "a visit repeats an earlier one"
    if case.visits and (visit.observer, visit.known) != (
        case.visits[0].observer,
        case.visits[0].known,
    ):
        return "labels-differ", "its visits differ in observer or in the tumour classes known"
    return None


def _make_exclusion(patient: CohortPatient, first_index: int, reason: str, cause: str) -> Problem:
    target_name = patient.visits[first_index + 2].name
    return Problem(
        patient.id, target_name, reason, f"{patient.id}, the triplet up to {target_name}: {cause}."
    )
