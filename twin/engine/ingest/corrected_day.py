"""Keep a visit's corrected day when its session, which states the former day, is ingested again."""

from twin.engine.ingest.stored_visit import StoredVisit
from twin.observers.session.discovery import SessionFiles
from twin.observers.session.filenames import parse_date_from_name, parse_day_from_name
from twin.stores.schema.records import TwinIndex, VisitRecord, VisitSource


def is_day_superseded(
    visit: VisitRecord, visit_input: SessionFiles | StoredVisit, source: VisitSource, day: int
) -> bool:
    """Return whether `visit` has a correction of `day`, which `visit_input` states."""
    if visit.superseded_day is not None:
        return visit.superseded_day == day
    # Format 1 has no `superseded_day`. The time in an unchanged name cannot have been edited,
    # so another day in the twin is a correction.
    if visit.day is None or not isinstance(visit_input, SessionFiles):
        return False
    name, (stated_day, stated_date) = visit_input.location.name, visit_input.stated_time
    is_time_in_name = (
        stated_day == parse_day_from_name(name)
        if stated_day is not None
        else stated_date is not None and stated_date == parse_date_from_name(name)
    )
    return is_time_in_name and visit.source.folder == source.folder


def apply_day_correction(
    index: TwinIndex, visit_input: SessionFiles | StoredVisit, source: VisitSource, day: int | None
) -> int | None:
    """Return the corrected day of the visit that `visit_input` supplied, else its stated `day`."""
    if day is None:
        return None
    own_visits = [
        visit
        for visit in index.visits
        if source.digests == visit.source.delivered
        or source.sequence_digests.items() & visit.source.sequence_digests.items()
    ] or [visit for visit in index.visits if visit.source.folder == source.folder]
    for visit in own_visits:
        if is_day_superseded(visit, visit_input, source, day):
            return visit.day
    return day


def record_superseded_day(
    index: TwinIndex,
    visit_id: str,
    old_visit: VisitRecord | None,
    visit_input: SessionFiles | StoredVisit,
    location_key: str,
) -> TwinIndex:
    """Return `index` with the `superseded_day` of the visit that `visit_input` added or updated.

    `location_key` is the `folder` of the source of `visit_input`.
    """
    visit = next(visit for visit in index.visits if visit.id == visit_id)
    stated_day = None
    if visit.source.folder == location_key and isinstance(visit_input, SessionFiles):
        stated_day, stated_date = visit_input.stated_time
        if stated_day is None and stated_date and index.day_zero:
            stated_day = (stated_date - index.day_zero).days
    elif old_visit:  # The input was a correction, and the visit's own session is unchanged.
        stated_day = old_visit.day if old_visit.superseded_day is None else old_visit.superseded_day
    superseded_day = None if stated_day == visit.day else stated_day
    return index.with_visit(visit.model_copy(update={"superseded_day": superseded_day}))
