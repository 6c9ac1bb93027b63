"""A cohort's visit as input. The import has already decided which stored visit it updates."""

from dataclasses import dataclass

from twin.core.hashing import compute_content_key
from twin.engine.dates import sort_visits
from twin.engine.ingest.stored_visit import StoredVisit
from twin.engine.lookup import find_visit
from twin.observers.session.discovery import SessionFiles
from twin.observers.session.types import Session
from twin.stores.schema.records import TwinIndex, VisitListing, VisitRecord, VisitSource


@dataclass(frozen=True)
class ListedVisit:
    """A visit that a cohort lists.

    Attributes:
        input: Its files or stored copy, with the `day` and `rank` that the visit gets.
        name: Its name in the cohort.
        listed_day: Its day in the cohort, which differs from `input.day` after a correction.
        visit_id: The stored visit that it updates, if any.
        sets_order: Whether `input.rank` and `after_day` replace the stored visit's.
        after_day: As in `VisitRecord`.
        identified_session: The result of `identify_input`, if the import has read `input`.
    """

    input: SessionFiles | StoredVisit
    name: str
    listed_day: int | None
    visit_id: str | None
    sets_order: bool
    after_day: int | None
    identified_session: Session | None = None


def compute_name_key(name: str) -> str:
    """Return the digest of a visit's name. The name is not stored, as it may identify a person."""
    return compute_content_key(name)


def compute_source_key(source: VisitSource) -> str:
    """Return a digest of all voxels of `source`."""
    return compute_content_key(sorted(source.digests.items()), source.brain_mask)


def is_unchanged_listing(visit: VisitRecord, source: VisitSource) -> bool:
    """Return whether `source` has the voxels that the last import of `visit` supplied."""
    return visit.listing is not None and visit.listing.content == compute_source_key(source)


def is_other_scan(visit: VisitRecord, source: VisitSource) -> bool:
    """Return whether `source` replaces all of `visit`, as opposed to some of its files."""
    old = visit.source
    if {*source.digests.values()} & {*old.digests.values(), *old.delivered.values()}:
        return False
    return bool(source.sequence_digests) or source.folder != old.folder


def prepare_listed_update(
    index: TwinIndex, visit_id: str, source: VisitSource
) -> tuple[TwinIndex, VisitRecord]:
    """Return `index` and its visit `visit_id`, adjusted so that `source` counts as its own session.

    Raises:
        InputError: If the twin no longer has the visit.
    """
    visit = find_visit(index, visit_id)
    old = visit.source
    if is_unchanged_listing(visit, source) and old.delivered != source.digests:
        return index, visit  # `Twin.ingest` has since given the visit another session.
    if not is_unchanged_listing(visit, source) and is_other_scan(visit, source):
        resets_grid = len(index.visits) == 1 and not index.forecasts
        if resets_grid:
            index = index.model_copy(update={"grid": None})
        if resets_grid or not source.sequence_digests:  # Inherit no image and no registration.
            old = source.model_copy(update={"digests": {}, "delivered": {}})
    if visit.listing or source.digests in (old.digests, old.delivered):
        old = old.model_copy(update={"folder": source.folder, "naming": source.naming})
    if source.digests == old.digests:  # The cohort has adopted a corrected mask.
        old = old.model_copy(update={"delivered": source.digests})
    visit = visit.model_copy(update={"source": old})
    return index.with_visit(visit), visit


def record_listing(
    index: TwinIndex, visit_id: str, listed: ListedVisit, content_key: str
) -> TwinIndex:
    """Return `index` with the listing and the order of `listed` set on the visit `visit_id`.

    `content_key` is `compute_source_key` of the listed input.
    """
    listing = VisitListing(
        name=compute_name_key(listed.name), day=listed.listed_day, content=content_key
    )
    changes: dict[str, object] = {"listing": listing}
    if listed.sets_order:
        changes |= {"rank": listed.input.rank, "after_day": listed.after_day}
    index = index.with_visit(find_visit(index, visit_id).model_copy(update=changes))
    return index.model_copy(update={"visits": sort_visits(index.visits)})
