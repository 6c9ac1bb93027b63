"""The descriptions of what an import changes, keeps or finds unlisted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from twin.core.treatment import Treatment
from twin.stores.schema.records import Enrolment, TwinIndex, VisitRecord

ChangeAction = Literal["add", "correct", "remove", "keep", "unlisted", "refuse"]


@dataclass(frozen=True)
class Change:
    """One difference between a cohort and a store.

    Attributes:
        patient: The patient ID.
        visit: The visit's name in the cohort, or its ID if it is unlisted. None for a treatment or
            an attribute of the patient.
        action: What the import does. Only a treatment is ever removed; "keep" means that the twin's
            value prevails.
        message: The text for the user.
    """

    patient: str
    visit: str | None
    action: ChangeAction
    message: str


def format_day(day: int | None) -> str:
    """Return "day 90", or "undated" for None."""
    return "undated" if day is None else f"day {day}"


def describe_unlisted_visit(
    patient_id: str, visit: VisitRecord, *, has_invalid_input: bool
) -> Change:
    """Return the report of a stored visit that the cohort does not list, or lists invalidly."""
    remedy = (
        "It may be in the input that was excluded, so correct that first."
        if has_invalid_input
        else f"To delete it, run `twin remove` with --visit {visit.id}."
    )
    message = (
        f"{patient_id}: visit {visit.id} ({format_day(visit.day)}) is not in the cohort, and is "
        f"kept. {remedy}"
    )
    return Change(patient_id, visit.id, "unlisted", message)


def describe_unlisted_treatment(patient_id: str, treatment: Treatment) -> Change:
    """Return the report of an imported treatment that an incomplete cohort does not list."""
    message = (
        f"{patient_id}: {_format_treatment(treatment)} is not in the cohort, and is not removed, "
        "because the cohort is incomplete."
    )
    return Change(patient_id, None, "unlisted", message)


def iterate_enrolment_changes(
    patient_id: str, index: TwinIndex, enrolment: Enrolment, treatments: set[Treatment]
) -> Iterator[Change]:
    """Yield the changes from `index` to `enrolment`. `treatments` are the twin's afterwards."""
    old_treatments = set(index.treatments)
    retained_starts = {(treatment.kind, treatment.day) for treatment in treatments}
    removed_by_user = {t for t in enrolment.treatments if (t.kind, t.day) not in retained_starts}
    groups: tuple[tuple[ChangeAction, set[Treatment], str], ...] = (
        ("remove", old_treatments - treatments, "remove {}"),
        ("add", treatments - old_treatments, "add {}"),
        ("keep", removed_by_user, "{} was removed with `twin treat`, and is not restored"),
    )
    for action, group, template in groups:
        for treatment in index.with_treatments(group).treatments:
            message = f"{patient_id}: {template.format(_format_treatment(treatment))}."
            yield Change(patient_id, None, action, message)
    for name in ("split", "origin", "simulated") if index.visits else ():
        old, new = getattr(index.enrolment, name), getattr(enrolment, name)
        if old != new:
            message = f"{patient_id}: change {name} from {old} to {new}."
            yield Change(patient_id, None, "correct", message)


def _format_treatment(treatment: Treatment) -> str:
    end_text = "" if treatment.end_day is None else f" to {treatment.end_day}"
    details = ", ".join(filter(None, (treatment.note, treatment.same_day_scan)))
    return f"{treatment.kind} on day {treatment.day}{end_text}" + (
        f" ({details})" if details else ""
    )
