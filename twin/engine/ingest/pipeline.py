"""The ingest pipeline: discover, load, check, preprocess, register, observe, assimilate, commit.

`ingest_visit` runs the eight stages, and its helpers follow it in the order of their use.
`read_session` and `iterate_scans`, at the end, run the same stages without a twin.

The data of a visit changes type three times:

    SessionFiles | StoredVisit -> Session -> Scan -> Observation
        paths                     volumes    on the twin's grid, then with labels
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from twin.core.grid import Grid, Volume
from twin.core.hashing import compute_content_key
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.quality import is_evaluable
from twin.core.registration import Registration
from twin.core.scan import Scan
from twin.core.treatment import Treatment
from twin.engine.dates import parse_date, resolve_day, sort_visits, with_day_zero
from twin.engine.ingest.corrected_day import apply_day_correction, record_superseded_day
from twin.engine.ingest.listed_visit import (
    ListedVisit,
    compute_source_key,
    is_unchanged_listing,
    prepare_listed_update,
    record_listing,
)
from twin.engine.ingest.matching import find_exported_visit, find_matching_visit
from twin.engine.ingest.merge import inherit_registration, is_repeat, merge_visit
from twin.engine.ingest.quality import (
    check_export_origin,
    check_observed_visit,
    check_scan,
    check_visit,
    inherit_overrides,
    is_superseded_reference,
    needs_recheck,
)
from twin.engine.ingest.stored_visit import StoredVisit, load_stored_visit
from twin.engine.ingest.types import IngestOutcome, IngestRequest, IngestResult, VisitInput
from twin.engine.lookup import find_visit
from twin.engine.rechecking import has_recorded_surgery, recheck_visits
from twin.engine.recomputation import commit_index, recompute_timeline
from twin.engine.state_cache import StateCache
from twin.observers.dicom.series import parse_series_overrides
from twin.observers.preprocessing.pipeline import preprocess_session
from twin.observers.preprocessing.reference_grid import create_twin_grid, resample_to_grid
from twin.observers.quality.checks import check_session
from twin.observers.quality.registered import PreviousVisit
from twin.observers.registration.longitudinal import RegisteredVisit, register_session
from twin.observers.session.discovery import SessionFiles, find_session
from twin.observers.session.loader import load_session
from twin.observers.session.types import Session
from twin.observers.session.validation import (
    check_label_numbering,
    validate_preprocessed_session,
    validate_session,
)
from twin.review.forecast_verification import score_last_forecast
from twin.review.summary import build_summary
from twin.stores.schema import serialization
from twin.stores.schema.records import ModelRecord, TwinIndex, VisitRecord, VisitSource
from twin.stores.zarr.timeline import Snapshot, Timeline


def ingest_visit(
    timeline: Timeline, request: IngestRequest, state_cache: StateCache, progress: ProgressCallback
) -> IngestResult:
    """Add, date or correct one visit of `timeline`, in one atomic commit.

    Raises:
        InputError: If any stage refuses the session. The twin is then unchanged.
    """
    # 1. Discover the session's files, and its day.
    visit_input = _discover_input(request)
    listed = request.session if isinstance(request.session, ListedVisit) else None
    listed_id = listed.visit_id if listed else None
    with timeline.begin_transaction() as store:
        old_index = serialization.read_index(store)
        if isinstance(visit_input, SessionFiles):
            check_export_origin(old_index, visit_input)
        has_explicit_time = request.day is not None or request.date is not None
        exported_visit = (
            None
            if listed_id
            else find_exported_visit(old_index, visit_input, has_explicit_time=has_explicit_time)
        )
        if (
            exported_visit
            and exported_visit.source.sequence_digests
            and isinstance(visit_input, SessionFiles)
        ):
            visit_input = visit_input.without_images()  # The twin already has them.
        # The day in an export may have been corrected since.
        time_source = request if has_explicit_time or exported_visit else visit_input
        index = with_day_zero(old_index, parse_date(request.day_zero))
        index, day = resolve_day(index, time_source.day, parse_date(time_source.date))
        index = index.model_copy(
            update={"models": request.model_selection.resolve_for_ingest(index.models)}
        )

        # 2. Load the voxels.
        progress("Reading the session")
        unchanged_session = _get_unchanged_session(index, listed)
        session = unchanged_session or _load_input(visit_input)

        # 3. Check them, and find the visit that they repeat or correct.
        session = unchanged_session or _validate_input(index, visit_input, session, request.labels)
        observer = request.model_selection.resolve_visit_observer()
        source = supplied_source = _describe_source(visit_input, session)
        if not (has_explicit_time or listed):
            day = apply_day_correction(index, visit_input, source, day)
        explicit_visit = find_visit(index, request.visit_id) if request.visit_id else exported_visit
        old_visit = explicit_visit
        if listed_id:
            index, old_visit = prepare_listed_update(index, listed_id, source)
        old_visit = old_visit or find_matching_visit(
            index, visit_input.location, source, day, is_empty_mask=not session.scan_digests
        )

        loaded_scans = {}
        if old_visit:
            session, source = inherit_overrides(old_visit.source, session, source)
        if (
            old_visit
            and not needs_recheck(old_visit, source)
            and (
                is_repeat(old_visit.source, source, is_explicit=bool(explicit_visit))
                or (listed_id and is_unchanged_listing(old_visit, source))
            )
        ):
            # Stages 4 and 5 are stored. The same voxels may have come as NIfTI, or with other UIDs.
            series = source.series or old_visit.source.series
            source = old_visit.source.model_copy(update={"series": series})
            scan_group = old_visit.scan
        else:
            # 4. Preprocess the images.
            session = _preprocess_and_validate(session, progress)

            # 5. Register the session, and resample it to the twin's grid.
            grid = Grid.from_json(index.grid) if index.grid else create_twin_grid(session)
            progress("Registering the visit")
            transform, registration = _register_to_twin(
                store, index, grid, old_visit, visit_input, session
            )
            scan = resample_to_grid(session, grid, transform)
            source = _record_processing(source, session, transform, registration)
            if old_visit:
                if exported_visit and not request.labels and scan.mask:
                    exported_labels = serialization.read_labels(store, old_visit.observation)
                    check_label_numbering(exported_labels, scan.mask, session.paths["mask"])
                source, scan = merge_visit(
                    store, old_visit, source, scan, is_explicit=bool(explicit_visit)
                )

            scan_key = compute_content_key(source.digests, source.transform, source.brain_mask)
            scan_group = f"visits/{scan_key}"
            if scan_group not in store:
                serialization.write_scan(store, scan_group, scan)
            index = index.model_copy(update={"grid": grid.to_json()})
            loaded_scans[scan_group] = scan
        index, visit_id = _upsert_visit(
            index, old_visit, source, scan_group, day, visit_input.rank, observer
        )
        index = record_superseded_day(
            index, visit_id, old_visit, visit_input, supplied_source.folder
        )
        if listed and (listed_id or not old_visit):
            index = record_listing(index, visit_id, listed, compute_source_key(supplied_source))

        if new_scan := loaded_scans.get(scan_group):
            index = check_visit(store, index, visit_id, old_visit, session, new_scan)

        # 6. Observe, and 7. assimilate, this visit and every later one.
        index = recompute_timeline(store, index, state_cache, progress, loaded_scans)
        # The last checks need labels. They cause a recomputation only if an outcome changes.
        recompute = partial(recompute_timeline, store, state_cache=state_cache, progress=progress)
        if new_scan:
            index = recompute(check_observed_visit(store, index, visit_id, new_scan))
        index = recheck_visits(store, old_index, index, recompute, visit_id if new_scan else None)

        # 8. Commit.
        commit_index(store, index)
        return _build_result(
            store, timeline.path.stem, old_index, index, visit_id, visit_input, session
        )


def _discover_input(request: IngestRequest) -> VisitInput:
    series_overrides = parse_series_overrides(request.series) if request.series else None
    visit_input = request.session
    if isinstance(visit_input, ListedVisit):
        visit_input = visit_input.input
    if isinstance(visit_input, str | Path):
        visit_input = find_session(Path(visit_input), series_overrides)
    return replace(
        visit_input,
        same_patient=request.same_patient or visit_input.same_patient,
        overridden_checks=tuple(sorted({*request.override_checks, *visit_input.overridden_checks})),
    )


def _get_unchanged_session(index: TwinIndex, listed: ListedVisit | None) -> Session | None:
    """Return the `identified_session` of `listed` if no stage will need its images."""
    if not (listed and listed.visit_id and listed.identified_session):
        return None
    visit = find_visit(index, listed.visit_id)
    source = _describe_source(listed.input, listed.identified_session)
    is_unchanged = is_unchanged_listing(visit, source) and not needs_recheck(visit, source)
    return listed.identified_session if is_unchanged else None


def _load_input(visit_input: VisitInput) -> Session:
    if isinstance(visit_input, StoredVisit):
        return load_stored_visit(visit_input)
    return load_session(visit_input)


def _validate_input(
    index: TwinIndex, visit_input: VisitInput, session: Session, labels: str | None
) -> Session:
    fallback_labels = _infer_label_scheme(index, visit_input)
    return validate_session(session, labels=labels, fallback_labels=fallback_labels)


def _infer_label_scheme(index: TwinIndex, visit_input: VisitInput) -> str | None:
    """Return the scheme of the twin's masks with the same naming pattern, if they all agree."""
    sources = (visit.source for visit in index.visits)
    schemes = {
        source.scheme for source in sources if source.naming == visit_input.mask_naming_digest
    } - {None}
    return schemes.pop() if len(schemes) == 1 else None


def _describe_source(visit_input: VisitInput, session: Session) -> VisitSource:
    export = visit_input.export if isinstance(visit_input, SessionFiles) else None
    return VisitSource(
        folder=compute_content_key(os.fspath(visit_input.location)),
        naming=visit_input.mask_naming_digest,
        scheme=session.scheme,
        delivered=dict(session.digests),
        digests=dict(session.digests),
        grid=session.source_grid.to_json(),
        series=dict(session.series_digests),
        brain_mask=session.brain_mask_digest,
        anchor=session.anchor,
        overridden_checks=session.overridden_checks,
        exported_from=export.visit_ids if export else (),
    )


def _preprocess_and_validate(session: Session, progress: ProgressCallback) -> Session:
    session = preprocess_session(session, progress)
    validate_preprocessed_session(session)
    if not session.quality:  # A stored visit may have been checked by its own twin.
        session = replace(session, quality=check_session(session))
    return session


def _register_to_twin(
    store: Snapshot,
    index: TwinIndex,
    grid: Grid,
    old_visit: VisitRecord | None,
    visit_input: VisitInput,
    session: Session,
) -> tuple[np.ndarray | None, Registration]:
    """Run `register_session` on the stored visits, unless `old_visit`'s registration applies."""
    export = visit_input.export if isinstance(visit_input, SessionFiles) else None
    if old_visit and (inherited := inherit_registration(old_visit, session, grid, export)):
        may_become_evaluable = session.images and is_evaluable(session.quality)
        if not (may_become_evaluable and is_superseded_reference(index, old_visit)):
            return inherited

    def open_visit(visit: VisitRecord) -> RegisteredVisit:
        return RegisteredVisit(
            sequences=visit.source.sequence_digests,
            read_image=lambda sequence: Volume(store.read_array(visit.scan, sequence), grid),
            voxel_ml=Grid.from_json(visit.source.grid).voxel_ml,
            registration=visit.source.registration,
            evaluable=visit.evaluable,
        )

    visits = {
        visit.id: open_visit(visit) for visit in index.visits if visit.source.sequence_digests
    }
    replaced_visit = visits.pop(old_visit.id, None) if old_visit else None
    return register_session(
        session,
        list(visits.values()),
        same_patient=visit_input.same_patient,
        replaced_visit=replaced_visit,
    )


def _record_processing(
    source: VisitSource, session: Session, transform: np.ndarray | None, registration: Registration
) -> VisitSource:
    """Return `source` with the results of preprocessing and registration."""
    source_grid, prior_transform = session.source_grid, session.prior_transform
    if prior_transform is not None:  # exports must still return to the scanner's coordinates
        source_grid = source_grid.apply_transform(np.linalg.inv(prior_transform))
        transform = prior_transform if transform is None else transform @ prior_transform
    return source.model_copy(
        update={
            "grid": source_grid.to_json(),
            "transform": None if transform is None else transform.tolist(),
            "registration": registration,
            "preprocessing": session.preprocessing,
            "realigned": session.realigned,
        }
    )


def _upsert_visit(
    index: TwinIndex,
    old_visit: VisitRecord | None,
    source: VisitSource,
    scan_group: str,
    day: int | None,
    rank: int,
    observer: ModelRecord | None,
) -> tuple[TwinIndex, str]:
    """Return the index with `old_visit` updated or a new visit inserted, and that visit's ID."""
    other_visits = [visit for visit in index.visits if visit is not old_visit]
    visit = old_visit or _create_undated_visit(other_visits, source, scan_group, day)
    changes: dict[str, object] = {"source": source, "scan": scan_group}
    if day is not None and day != visit.day:
        changes |= {"day": day, "after_day": None, "rank": rank}
    if observer or source.digests.get("mask") != visit.source.digests.get("mask"):
        changes["observer"] = observer  # a new mask overrides an earlier choice of observer
    visits = sort_visits([*other_visits, visit.model_copy(update=changes)])
    return index.model_copy(update={"visits": visits}), visit.id


def _create_undated_visit(
    other_visits: Sequence[VisitRecord], source: VisitSource, scan_group: str, day: int | None
) -> VisitRecord:
    """Return a record that sorts after `other_visits`. `day` only enters its ID."""
    used_ids = {visit.id for visit in other_visits}
    visit_id = "v" + compute_content_key(scan_group, day)[:7]
    while visit_id in used_ids:
        visit_id = "v" + compute_content_key(visit_id)[:7]
    last_visit = other_visits[-1] if other_visits else None
    return VisitRecord(
        id=visit_id,
        day=None,
        after_day=last_visit
        and (last_visit.after_day if last_visit.day is None else last_visit.day),
        rank=last_visit.rank + 1 if last_visit else 0,
        source=source,
        scan=scan_group,
    )


def _build_result(
    store: Snapshot,
    patient: str,
    old_index: TwinIndex,
    index: TwinIndex,
    visit_id: str,
    visit_input: VisitInput,
    session: Session,
) -> IngestResult:
    old_states = {visit.id: visit.state for visit in old_index.visits}
    changed_ids = {visit.id for visit in index.visits if visit.state != old_states.get(visit.id)}
    outcome: IngestOutcome = "added"
    if visit_id in old_states:
        outcome = "corrected" if visit_id in changed_ids else "unchanged"
    selected_series, skipped = {}, []
    if isinstance(visit_input, SessionFiles):
        used_paths = visit_input.brain_masks if session.brain_mask_digest else []
        skipped = [path.name for path in visit_input.skipped if path not in used_paths]
        if visit_input.study:
            selected_series = {s: visit_input.images[s].name for s in session.series_digests}
            skipped += visit_input.study.skipped
    summary = build_summary(store, index, patient)
    return IngestResult(
        **dict(next(visit for visit in summary.visits if visit.id == visit_id)),
        outcome=outcome,
        recomputed=len(changed_ids - {visit_id}),
        last_forecast=score_last_forecast(summary, visit_id),
        scan_digests=session.scan_digests,
        chosen=selected_series,
        skipped=tuple(skipped),
    )


def identify_input(
    index: TwinIndex, visit_input: VisitInput, labels: str | None
) -> tuple[VisitSource, Session]:
    """Run stages 2 and 3. Return the input's digests, and its session with no volume but `mask`.

    Raises:
        InputError: If a stage refuses the session.
    """
    session = _validate_input(index, visit_input, _load_input(visit_input), labels)
    source = _describe_source(visit_input, session)
    return source, replace(session, images={}, label_map=None, brain_mask=None)


def read_session(
    visit_input: VisitInput, *, labels: str | None = None, fallback_labels: str | None = None
) -> Session:
    """Load, check and preprocess one visit (stages 2 to 4), without a twin.

    `labels` and `fallback_labels` are label schemes, as in `validate_session`.

    Raises:
        InputError: If a stage refuses the session.
    """
    session = _load_input(visit_input)
    session = validate_session(session, labels=labels, fallback_labels=fallback_labels)
    return _preprocess_and_validate(session, ignore_progress)


def iterate_scans(
    visit_inputs: Iterable[VisitInput],
    *,
    labels: str | None = None,
    treatments: Sequence[Treatment] = (),
) -> Iterator[tuple[Session, Scan]]:
    """Run stages 2 to 5 on one patient's visits, without a twin.

    Args:
        visit_inputs: The visits in time order. The first defines the grid.
        labels: A label scheme that overrides each session's own.
        treatments: The patient's treatments. Surgery can explain missing brain.

    Yields:
        Each visit's session, and the scan that ingesting the visits in this order would store.
        A caller must not measure a visit unless `is_evaluable(session.quality)`.

    Raises:
        InputError: If a stage refuses a session.
    """
    grid, registered_visits = None, list[RegisteredVisit]()
    previous, previous_day = PreviousVisit(), None
    for visit_input in visit_inputs:
        session = read_session(visit_input, labels=labels)
        grid = grid or create_twin_grid(session)
        transform, registration = register_session(
            session, registered_visits, same_patient=visit_input.same_patient
        )
        scan = resample_to_grid(session, grid, transform)
        after_surgery = has_recorded_surgery(treatments, previous_day, visit_input.day)
        previous = replace(previous, is_before_surgery=after_surgery)
        session = replace(session, quality=check_scan(session, scan, registration, previous))
        evaluable = is_evaluable(session.quality)
        if images := {name: Volume(image, grid) for name, image in scan.images.items()}:
            voxel_ml = session.source_grid.voxel_ml
            registered_visits.append(
                RegisteredVisit(images, images.__getitem__, voxel_ml, registration, evaluable)
            )
        if evaluable:
            previous = PreviousVisit(next(iter(images.values()), None), scan.mask)
            previous_day = visit_input.day
        yield session, scan
