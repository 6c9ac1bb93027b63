"""Decide whether a session is a new visit, or repeats, dates or corrects an existing one."""

from pathlib import Path

from twin.core.errors import InputError, RepeatedScanError
from twin.engine.ingest.types import VisitInput
from twin.observers.session.discovery import SessionFiles
from twin.stores.schema.records import TwinIndex, VisitRecord, VisitSource


def find_exported_visit(
    index: TwinIndex, visit_input: VisitInput, *, has_explicit_time: bool
) -> VisitRecord | None:
    """Return the visit of which `visit_input` is an export or a stored copy, if any.

    A renamed export is a new visit if its day differs or the caller gave a day or a date
    (`has_explicit_time`).
    """
    export = visit_input.export if isinstance(visit_input, SessionFiles) else None
    keeps_day = visit_input.day is not None and not has_explicit_time
    exported_as = (export.visit, visit_input.day) if export and keeps_day else None
    name = visit_input.location.name
    return next((v for v in index.visits if v.id == name or (v.id, v.day) == exported_as), None)


def find_matching_visit(
    index: TwinIndex, location: Path, source: VisitSource, day: int | None, *, is_empty_mask: bool
) -> VisitRecord | None:
    """Return the visit that a session repeats, dates or corrects. None if it is a new visit.

    Args:
        index: The twin's index.
        location: The session's path, for error messages.
        source: The session's digests.
        day: The session's day, if known.
        is_empty_mask: Whether it is an empty mask without images, which many visits can share.

    Raises:
        RepeatedScanError: If it shares an image with a visit that it does not clearly replace.
        InputError: If its directory was ingested with other content, and no day tells them apart.
    """
    for visit in index.visits:
        if source.sequence_digests.items() & visit.source.sequence_digests.items():
            _check_replaces_visit(visit, location, source, day)
            return visit
    from_same_directory = [visit for visit in index.visits if visit.source.folder == source.folder]
    for visit in from_same_directory:
        if day is not None and visit.day == day:
            return visit
    for visit in reversed(index.visits):
        mask_digests = (visit.source.digests.get("mask"), visit.source.delivered.get("mask"))
        if not source.sequence_digests and source.digests["mask"] in mask_digests:
            is_same_day = day is not None and day == visit.day
            is_undated = None in (day, visit.day)
            if visit in from_same_directory and (is_undated or not is_empty_mask):
                return visit
            if is_same_day or (is_undated and not is_empty_mask):
                return visit
    if ambiguous := [visit for visit in from_same_directory if None in (day, visit.day)]:
        raise InputError(
            f"{location} was ingested as visit {ambiguous[-1].id}, but now holds another scan. To "
            f"replace that visit, add --visit {ambiguous[-1].id}. To add a new visit, give both "
            "visits a day, or use another directory."
        )
    return None


def _check_replaces_visit(
    visit: VisitRecord, location: Path, source: VisitSource, day: int | None
) -> None:
    """No two visits share an image, so a session that shares one must replace `visit`."""
    is_same_directory = visit.source.folder == source.folder
    if is_same_directory and source.sequence_digests == visit.source.sequence_digests:
        return
    is_superset = source.sequence_digests.items() >= visit.source.sequence_digests.items()
    if (is_same_directory or is_superset) and (day == visit.day or None in (day, visit.day)):
        return
    time_text = "undated" if visit.day is None else f"day {visit.day}"
    raise RepeatedScanError(
        f"{location} holds an image that visit {visit.id} ({time_text}) already has. Check the "
        f"files; or, to replace that visit with this one, add --visit {visit.id}."
    )
