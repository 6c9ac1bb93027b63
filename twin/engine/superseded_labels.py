"""Retain the labels that an upgrade, a rebuild or a correction replaces."""

from twin.core.grid import Grid
from twin.core.hashing import compute_content_key
from twin.core.scan import Scan
from twin.engine.model_selection import MASK_OBSERVER, select_observer
from twin.stores.schema import serialization
from twin.stores.schema.records import SupersededCause, SupersededLabels, TwinIndex, VisitRecord
from twin.stores.zarr.timeline import Transaction


def retain_superseded_labels(store: Transaction, index: TwinIndex) -> TwinIndex:
    """Return `index` with a reference to each committed observation that it replaces.

    A replaced mask is also retained on its own grid. Replaced images are not retained.
    """
    old_index = serialization.read_index(store)
    old_visits = {visit.id: visit for visit in old_index.visits}

    def update_visit(visit: VisitRecord) -> VisitRecord:
        if not (old_visit := old_visits.get(visit.id)):
            return visit
        superseded = old_visit.superseded
        if cause := _find_cause(old_index, old_visit, index, visit):
            superseded += (_retain_labels(store, old_index, old_visit, cause),)
        return visit.model_copy(update={"superseded": superseded})

    return index.model_copy(update={"visits": tuple(map(update_visit, index.visits))})


def _find_cause(
    old_index: TwinIndex, old_visit: VisitRecord, index: TwinIndex, visit: VisitRecord
) -> SupersededCause | None:
    """Return why the labels of `old_visit` are superseded. None if they need not be retained."""
    if old_visit.observation == visit.observation or not old_visit.evaluable:
        return None
    assert old_index.models is not None
    assert index.models is not None
    old_observer = select_observer(old_index, old_visit)
    if old_observer == MASK_OBSERVER:
        has_same_mask = old_visit.source.digests["mask"] == visit.source.digests.get("mask")
        return None if has_same_mask else "correction"
    if old_visit.scan != visit.scan:
        return "correction"
    has_same_observers = (
        old_index.models.observer.identity == index.models.observer.identity
        and old_observer.identity == select_observer(index, visit).identity
    )
    return None if has_same_observers else "observer"


def _retain_labels(
    store: Transaction, index: TwinIndex, visit: VisitRecord, cause: SupersededCause
) -> SupersededLabels:
    """Return the record of the labels of `visit` in the committed `index`."""
    observer, summary = select_observer(index, visit), serialization.summarize_visit(store, visit)
    return SupersededLabels(
        cause=cause,
        observer=observer.without_directory(),
        observation=visit.observation,
        scan=visit.scan,
        mask=_write_mask_group(store, index, visit) if observer == MASK_OBSERVER else None,
        grid=visit.source.grid,
        transform=visit.source.transform,
        volumes_ml=summary.volumes_ml,
        after_surgery=summary.after_surgery,
        forecasts=tuple(forecast.id for forecast in index.forecasts if cause == "observer"),
    )


def _write_mask_group(store: Transaction, index: TwinIndex, visit: VisitRecord) -> str:
    """Return a scan group that holds the mask of `visit` and no image, writing it if needed."""
    if not visit.source.sequence_digests:
        return visit.scan
    group = f"visits/{compute_content_key(visit.scan, 'mask')}"
    if group not in store:
        assert index.grid is not None
        scan = serialization.read_scan(store, visit.scan, Grid.from_json(index.grid))
        serialization.write_scan(store, group, Scan(scan.grid, {}, scan.mask))
    return group
