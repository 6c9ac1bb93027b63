"""Find the stored visits whose quality findings a change to the timeline outdates."""

import math
from collections.abc import Callable, Iterable

from twin.core.treatment import Treatment
from twin.stores.schema.records import TwinIndex, VisitRecord
from twin.stores.zarr.timeline import Snapshot


def recheck_visits(
    store: Snapshot,
    old_index: TwinIndex,
    index: TwinIndex,
    recompute: Callable[[TwinIndex], TwinIndex],
    checked_id: str | None = None,
) -> TwinIndex:
    """Check each visit again whose labels, previous visit or recorded surgery has changed.

    The findings thus do not depend on the order of the changes.

    Args:
        store: Holds the observations of `index`.
        old_index: The index that the stored findings describe.
        index: The changed index, with its observations up to date.
        recompute: Updates the observations of an index, because the checks read labels.
        checked_id: A visit whose findings already describe `index`.
    """
    checked_inputs = {v.id: _get_check_inputs(old_index, i) for i, v in enumerate(old_index.visits)}
    for visit_index, visit in enumerate(index.visits):
        if visit.id == checked_id:
            checked_inputs[visit.id] = _get_check_inputs(index, visit_index)
    for visit_index, visit in enumerate(index.visits):
        is_outdated = checked_inputs.get(visit.id) != _get_check_inputs(index, visit_index)
        if visit.source.quality and is_outdated:
            from twin.engine.ingest.quality import recheck_visit  # The checks are slow to import.

            index = recheck_visit(store, index, visit_index, recompute)
    return index


def find_previous_visit(index: TwinIndex, visit_index: int) -> VisitRecord | None:
    """Return the last evaluable visit before `index.visits[visit_index]`, or None."""
    return next((visit for visit in reversed(index.visits[:visit_index]) if visit.evaluable), None)


def is_after_surgery(index: TwinIndex, visit_index: int) -> bool:
    """Return whether surgery is recorded between a visit and the previous evaluable one."""
    previous = find_previous_visit(index, visit_index)
    first_day = previous.day if previous else None
    return has_recorded_surgery(index.treatments, first_day, index.visits[visit_index].day)


def has_recorded_surgery(
    treatments: Iterable[Treatment], first_day: float | None, last_day: float | None
) -> bool:
    """Return whether surgery is recorded on a day in this range. None leaves that end open."""
    first_day = -math.inf if first_day is None else first_day
    last_day = math.inf if last_day is None else last_day
    return any(t.kind == "surgery" and first_day <= t.day <= last_day for t in treatments)


def _get_check_inputs(index: TwinIndex, visit_index: int) -> tuple[object, ...]:
    previous = find_previous_visit(index, visit_index)
    return (
        previous and previous.observation,
        index.visits[visit_index].observation,
        is_after_surgery(index, visit_index),
    )
