"""Connect the quality checks to a twin: read what they compare with, and merge their findings."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.quality import QualityFinding, is_evaluable
from twin.core.registration import Registration
from twin.core.resample import crop_to_nonzero
from twin.core.scan import Scan
from twin.engine.rechecking import find_previous_visit, is_after_surgery
from twin.observers.quality.checks import (
    MASK_CHECKS,
    apply_override,
    check_session,
    resolve_findings,
)
from twin.observers.quality.coverage import check_tumour_coverage
from twin.observers.quality.registered import (
    PREVIOUS_VISIT_CHECKS,
    PreviousVisit,
    check_registered_visit,
)
from twin.observers.session.discovery import SessionFiles
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session
from twin.stores.schema import serialization
from twin.stores.schema.records import TwinIndex, VisitRecord, VisitSource
from twin.stores.zarr.timeline import Snapshot


def check_export_origin(index: TwinIndex, files: SessionFiles) -> None:
    """Raise `InputError` if `files` is an export of a twin that shares no visit with `index`.

    A twin without visits accepts any export, and then the other exports of the same twin.
    """
    if files.export is None or files.same_patient or not index.visits:
        return
    known_ids = {name for visit in index.visits for name in (visit.id, *visit.source.exported_from)}
    if known_ids.isdisjoint(files.export.visit_ids) and (
        files.export.timeline or not any(visit.source.exported_from for visit in index.visits)
    ):
        raise InputError(
            f"{files.directory} was exported from a twin that shares no visit with this one, so it "
            "may be another patient's. Check the patient's ID; if it is right, add --same-patient."
        )


def inherit_overrides(
    old: VisitSource, session: Session, source: VisitSource
) -> tuple[Session, VisitSource]:
    """Return `session` and its `source` with the overrides of `old`, unless an image is new.

    A new mask inherits no override of a check on masks.
    """
    if not source.sequence_digests.items() <= old.sequence_digests.items():
        return session, source
    inherited = set(old.overridden_checks)
    known_digests = (None, old.digests.get(MASK_ROLE), old.delivered.get(MASK_ROLE))
    if source.digests.get(MASK_ROLE) not in known_digests:
        inherited -= {finding.check for finding in old.quality if finding.sequence == MASK_ROLE}
    names = tuple(sorted({*inherited, *source.overridden_checks}))
    return (
        replace(session, overridden_checks=names),
        source.model_copy(update={"overridden_checks": names}),
    )


def needs_recheck(old_visit: VisitRecord, source: VisitSource) -> bool:
    """Return whether `source` holds the voxels of a visit that is unchecked or not evaluable."""
    old = old_visit.source
    is_settled = old.quality and old_visit.evaluable
    return source.digests == old.digests and not is_settled


def check_scan(
    session: Session, scan: Scan, registration: Registration, previous: PreviousVisit
) -> tuple[QualityFinding, ...]:
    """Return the findings of `session` with those on its registered `scan`."""
    new_findings = check_registered_visit(_crop_images(scan), scan.mask, registration, previous)
    return resolve_findings(session, _merge_findings(session.quality, new_findings))


def check_visit(
    store: Snapshot,
    index: TwinIndex,
    visit_id: str,
    old_visit: VisitRecord | None,
    session: Session,
    scan: Scan,
) -> TwinIndex:
    """Return `index` with all findings on the visit `visit_id`, before it is observed.

    Args:
        store: Holds the other visits.
        index: The index with the visit inserted.
        visit_id: The visit to check.
        old_visit: The record that it replaces, if any.
        session: The preprocessed session, with the findings of `check_session`.
        scan: The visit on the twin's grid, after any merge with `old_visit`.

    Raises:
        InputError: If a corrected mask contradicts the visit's grid or images.
    """
    visit_index = [visit.id for visit in index.visits].index(visit_id)
    registration = index.visits[visit_index].source.registration
    if old_visit and scan.images and not session.images:
        session = replace(session, quality=_check_corrected_mask(old_visit.source, session, scan))
        registration = _get_effective_registration(index, old_visit)
    previous = _read_previous_visit(store, index, visit_index, scan.grid)
    return _with_findings(index, visit_id, check_scan(session, scan, registration, previous))


def check_observed_visit(store: Snapshot, index: TwinIndex, visit_id: str, scan: Scan) -> TwinIndex:
    """Return `index` with the findings on the labels that an observer gave the visit `visit_id`."""
    visit = next(visit for visit in index.visits if visit.id == visit_id)
    if scan.mask or not visit.evaluable:
        return index
    labels = serialization.read_labels(store, visit.observation)
    new_findings = (
        apply_override(finding, visit.source.overridden_checks)
        for finding in check_tumour_coverage(_crop_images(scan), labels, has_mask=False)
    )
    # Labels without tumour give no new finding, so those of earlier labels are removed first.
    old_findings = (f for f in visit.source.quality if f.check != "tumour-coverage")
    return _with_findings(index, visit_id, (*old_findings, *new_findings))


def recheck_visit(
    store: Snapshot, index: TwinIndex, visit_index: int, recompute: Callable[[TwinIndex], TwinIndex]
) -> TwinIndex:
    """Return `index` after repeating the checks that compare a stored visit with its timeline.

    `recompute` updates the observations, and is called if the visit's evaluability changes.
    """
    assert index.grid is not None
    visit = index.visits[visit_index]
    source = visit.source
    scan = serialization.read_scan(store, visit.scan, Grid.from_json(index.grid))
    previous = _read_previous_visit(store, index, visit_index, scan.grid)
    registration = _get_effective_registration(index, visit)
    new_findings = check_registered_visit(_crop_images(scan), scan.mask, registration, previous)
    findings = _merge_findings(
        (finding for finding in source.quality if finding.check not in PREVIOUS_VISIT_CHECKS),
        (apply_override(finding, source.overridden_checks) for finding in new_findings),
    )
    index = _with_findings(index, visit.id, tuple(findings))
    if is_evaluable(findings) != visit.evaluable:
        index = recompute(index)
    index = check_observed_visit(store, index, visit.id, scan)
    return (
        index if index.visits[visit_index].evaluable == is_evaluable(findings) else recompute(index)
    )


def is_superseded_reference(index: TwinIndex, visit: VisitRecord) -> bool:
    """Return whether `visit` failed as the reference, and another visit has taken that role.

    The two were aligned without the identity and mirroring checks.
    """
    references = [v for v in index.visits if v.source.registration.status == "reference"]
    return (
        not visit.evaluable
        and visit.source.registration.status == "reference"
        and any(other.evaluable and other.id != visit.id for other in references)
    )


def _get_effective_registration(index: TwinIndex, visit: VisitRecord) -> Registration:
    """A superseded reference is doubtful until its images are registered again."""
    registration = visit.source.registration
    if is_superseded_reference(index, visit):
        return registration.model_copy(update={"doubtful": True})
    return registration


def _check_corrected_mask(
    old: VisitSource, session: Session, scan: Scan
) -> tuple[QualityFinding, ...]:
    """Return the stored findings on a visit's images, and new ones on the mask of `session`."""
    assert session.mask is not None and scan.mask is not None
    to_session = session.mask.grid.affine @ np.linalg.inv(scan.mask.grid.affine)
    session = replace(
        session,
        images={name: v.apply_transform(to_session) for name, v in _crop_images(scan).items()},
        supplied_grids={"source": Grid.from_json(old.grid), "twin": scan.grid},
    )
    image_findings = (finding for finding in old.quality if finding.sequence != MASK_ROLE)
    return (*image_findings, *check_session(session, MASK_CHECKS))


def _crop_images(scan: Scan) -> dict[str, Volume]:
    volumes = {name: Volume(image, scan.grid) for name, image in scan.images.items()}
    return {name: crop_to_nonzero(volume) or volume for name, volume in volumes.items()}


def _read_previous_visit(
    store: Snapshot, index: TwinIndex, visit_index: int, grid: Grid
) -> PreviousVisit:
    previous = find_previous_visit(index, visit_index)
    after_surgery = is_after_surgery(index, visit_index)
    if previous is None:
        return PreviousVisit(is_before_surgery=after_surgery)
    sequence = next(iter(previous.source.sequence_digests), None)
    return PreviousVisit(
        brain=Volume(store.read_array(previous.scan, sequence), grid) if sequence else None,
        labels=serialization.read_labels(store, previous.observation),
        is_before_surgery=after_surgery,
    )


def _merge_findings(
    old_findings: Iterable[QualityFinding], new_findings: Iterable[QualityFinding]
) -> list[QualityFinding]:
    """A new finding replaces the old ones of its check."""
    new_findings = list(new_findings)
    new_checks = {finding.check for finding in new_findings}
    return [*(f for f in old_findings if f.check not in new_checks), *new_findings]


def _with_findings(
    index: TwinIndex, visit_id: str, findings: tuple[QualityFinding, ...]
) -> TwinIndex:
    visits = tuple(
        visit.model_copy(update={"source": visit.source.model_copy(update={"quality": findings})})
        if visit.id == visit_id
        else visit
        for visit in index.visits
    )
    return index.model_copy(update={"visits": visits})
