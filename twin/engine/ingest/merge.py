"""Decide what an existing visit keeps when a session repeats or corrects it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Grid
from twin.core.registration import Registration
from twin.core.resample import is_same_lattice
from twin.core.scan import Scan
from twin.observers.session.sidecar import ExportMetadata
from twin.observers.session.types import Session
from twin.stores.schema import serialization
from twin.stores.schema.records import VisitRecord, VisitSource
from twin.stores.zarr.timeline import Snapshot


def is_repeat(old: VisitSource, new: VisitSource, *, is_explicit: bool) -> bool:
    """Return whether the session `new` adds no voxels to the visit `old`.

    A visit's original files count as a repeat even after its mask was corrected, unless the
    caller named the visit to replace (`is_explicit`).
    """
    same_digests = new.digests == old.digests or (new.digests == old.delivered and not is_explicit)
    return same_digests and new.brain_mask == old.brain_mask


def inherit_registration(
    old_visit: VisitRecord, session: Session, grid: Grid, export: ExportMetadata | None
) -> tuple[np.ndarray | None, Registration] | None:
    """Return the transform and `Registration` that `session` takes over from `old_visit`.

    Args:
        old_visit: The visit that the session corrects.
        session: The preprocessed session.
        grid: The twin's grid.
        export: What the session's sidecar says about the export that it came from, if any.

    Returns:
        As `register_session`. None if the session has a new image or another anchor, and so
        needs a registration of its own.

    Raises:
        InputError: If the session is a mask whose position among the sequences is unknown.
    """
    old = old_visit.source
    if not session.sequence_digests.items() <= old.sequence_digests.items():
        return None
    if session.images:
        if old.registration.doubtful and not old_visit.evaluable:
            return None  # The visit that it was compared with may have been corrected since.
        if session.prior_transform is not None or not _has_same_anchor(
            old, session.anchor, session.digests
        ):
            return None
    elif _is_in_twin_space(session.source_grid, old, grid, export):
        return None, old.registration
    elif old.realigned and not (
        export or is_same_lattice(session.source_grid, Grid.from_json(old.grid))
    ):
        # A mask drawn on another sequence would be offset by the head motion between the two.
        raise InputError(
            f"{session.paths['mask']} is not on the grid of visit {old_visit.id}'s {old.anchor}, "
            "and the head moved between that visit's sequences, so the mask's position is "
            "ambiguous. Ingest it in one directory with the images, or correct the labels that "
            "`twin export` writes."
        )
    return None if old.transform is None else np.array(old.transform), old.registration


def merge_visit(
    store: Snapshot, old_visit: VisitRecord, new: VisitSource, scan: Scan, *, is_explicit: bool
) -> tuple[VisitSource, Scan]:
    """Combine a correction with the parts of `old_visit` that it does not replace.

    A mask from another directory replaces only the labels, and is kept when the original
    directory is ingested again, unless the caller named the visit to replace (`is_explicit`).

    Args:
        store: Holds the scan of `old_visit`.
        old_visit: The visit to correct.
        new: The source of the correction, which is no repeat.
        scan: The correction on the twin's grid.
        is_explicit: Whether the caller named `old_visit`.

    Returns:
        The source and the scan that the visit now has.
    """
    old = old_visit.source
    merged = _merge_sources(old, new, is_explicit=is_explicit)
    if merged.digests == new.digests:
        return merged, scan
    old_scan = serialization.read_scan(store, old_visit.scan, scan.grid)
    images = scan.images if merged.sequence_digests == new.sequence_digests else old_scan.images
    if merged.digests.get("mask") == new.digests.get("mask"):
        return merged, Scan(scan.grid, images, scan.mask)
    mask = old_scan.mask
    if mask and (not old.sequence_digests or _has_same_anchor(old, merged.anchor, merged.digests)):
        # A mask that is kept moves with the image that it was drawn on.
        mask = replace(
            mask,
            grid=mask.grid.apply_transform(
                merged.transform_to_twin @ np.linalg.inv(old.transform_to_twin)
            ),
        )
    return merged, Scan(scan.grid, images, mask)


def _merge_sources(old: VisitSource, new: VisitSource, *, is_explicit: bool) -> VisitSource:
    is_other_directory = new.folder != old.folder
    if not new.sequence_digests and (is_other_directory or old.sequence_digests):
        digests = old.sequence_digests | new.digests
        return old.model_copy(
            update={"digests": digests, "overridden_checks": new.overridden_checks}
        )
    mask_was_corrected = old.digests.get("mask") != old.delivered.get("mask")
    has_new_mask = new.digests.get("mask") not in (None, old.delivered.get("mask"))
    has_all_images = new.sequence_digests.items() >= old.sequence_digests.items()
    keeps_mask = "mask" in old.digests and (
        mask_was_corrected or (has_all_images and is_other_directory)
    )
    if keeps_mask and not (has_new_mask or is_explicit):
        return new.model_copy(
            update={"digests": new.sequence_digests | {"mask": old.digests["mask"]}}
        )
    return new


def _has_same_anchor(old: VisitSource, anchor: str | None, digests: Mapping[str, str]) -> bool:
    """Return whether images with these `digests` share the world coordinates of `old`."""
    return anchor is not None and anchor == old.anchor and digests[anchor] == old.digests[anchor]


def _is_in_twin_space(
    mask_grid: Grid, old: VisitSource, grid: Grid, export: ExportMetadata | None
) -> bool:
    """An editor may crop a mask or flip its axes, so an export's sidecar takes precedence."""
    if export and export.space == "twin":
        return True
    is_on_source = is_same_lattice(mask_grid, Grid.from_json(old.grid))
    return mask_grid.is_close_to(grid) or (is_same_lattice(mask_grid, grid) and not is_on_source)
