"""Check that a session's files belong together, and resolve its mask's label scheme."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.labels import Segmentation, Tissue
from twin.core.sampling import compute_overlap_fraction, get_nearest_values, sample_nonzero_points
from twin.observers.formats.label_map import LabelMap
from twin.observers.formats.label_schemes import (
    LabelScheme,
    find_compatible_schemes,
    format_scheme_remedy,
)
from twin.observers.formats.segment_names import infer_scheme_from_segments, renumber_segments
from twin.observers.session.digests import compute_mask_digest, compute_volume_digest
from twin.observers.session.enhancement import check_contrast_assignment
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session

# The largest gliomas reach about half of this; the smallest adult brains, about 900 mL.
MAX_TUMOUR_ML = 700
_MAX_BRAIN_FRACTION = 0.9
_MIN_OVERLAP_FRACTION = 0.5


def validate_session(
    session: Session, *, labels: str | None = None, fallback_labels: str | None = None
) -> Session:
    """Run the checks that need no preprocessing, and translate the mask to `Tissue` values.

    Args:
        session: A loaded session. A stored visit was validated before, and is returned as it is.
        labels: A label scheme that overrides the session's own.
        fallback_labels: The label scheme if neither `labels` nor the session names one.

    Returns:
        The session with `mask`, `scheme` and the mask's digest set, if it has a mask.

    Raises:
        InputError: If two files hold the same voxels, the mask is too large for a tumour, or its
            scheme is unknown or lacks one of its values.
    """
    if session.is_preprocessed:
        return session
    explicit_scheme = LabelScheme.from_string(labels) if labels else None
    label_map, digests = session.label_map, dict(session.digests)
    if label_map and label_map.cropped:
        digests[MASK_ROLE] = compute_volume_digest(label_map.cropped)
    _check_digests_distinct(digests, session.paths)
    if label_map is None:
        return session
    _check_mask_is_tumour(label_map, {})
    if label_map.segment_names:  # Slicer's default file name does not identify a scheme.
        fallback_labels = infer_scheme_from_segments(label_map)
    scheme = explicit_scheme or _require_scheme(session.scheme or fallback_labels, label_map)
    allow_unknown_names = bool(labels) or not label_map.is_correction
    label_map = renumber_segments(label_map, scheme, allow_unknown_names=allow_unknown_names)
    mask = label_map.to_segmentation(scheme)
    return replace(
        session,
        label_map=label_map,
        mask=mask,
        scheme=scheme.name,
        digests=digests | {MASK_ROLE: compute_mask_digest(mask)},
    )


def validate_preprocessed_session(session: Session) -> None:
    """Run the checks that need skull-stripped, co-registered images.

    Raises:
        InputError: If the images contradict a guessed T1c, or the mask lies outside the brain or
            fills it.
    """
    if not session.images:
        return
    if session.is_contrast_inferred:
        check_contrast_assignment(session.images, session.paths)
    if session.label_map:
        _check_mask_is_tumour(session.label_map, session.images)


def check_images_overlap(images: Mapping[str, Volume], paths: Mapping[str, Path]) -> None:
    """Raise `InputError` if two consecutive `images` cover different regions of space."""
    for first, second in itertools.pairwise(images):
        # Either may be a slab of the other.
        if not (
            _is_covered_by(images[first], images[second])
            or _is_covered_by(images[second], images[first])
        ):
            raise InputError(
                f"{paths[first]} and {paths[second]} do not overlap in world coordinates. "
                "Register the visit's sequences to one another, or repair their headers."
            )


def check_label_numbering(exported: Segmentation, edited: Segmentation, path: Path) -> None:
    """Detect labels that an editor renumbered: 3D Slicer saves 2 and 3 as 1 and 2 by default.

    Args:
        exported: The labels that were exported.
        edited: The labels that came back, in the same world coordinates.
        path: The file of `edited`, for the error message.

    Raises:
        InputError: If each class's value has become its rank among the exported classes.
    """
    exported_volume, edited_volume = (Volume(mask.labels, mask.grid) for mask in (exported, edited))
    present = [tissue for tissue in Tissue if tissue.value in exported_volume.data]
    shifted = {rank: tissue for rank, tissue in enumerate(present, start=1) if rank != tissue}
    became_rank = []
    for rank, tissue in shifted.items():
        edited_values = get_nearest_values(
            edited_volume,
            sample_nonzero_points(
                Volume(exported_volume.data == tissue.value, exported_volume.grid)
            ),
        )
        if edited_values.any():
            became_rank.append(np.bincount(edited_values[edited_values != 0]).argmax() == rank)
    if became_rank and all(became_rank):
        order = [*present, *sorted(exported.known - set(present))]  # absent classes stay known
        renumbered = ",".join(
            f"{value}={tissue.scheme_name}" for value, tissue in enumerate(order, start=1)
        )
        unchanged = ",".join(
            f"{tissue.value}={tissue.scheme_name}" for tissue in sorted(edited.known)
        )
        raise InputError(
            f"{path} seems to have its labels renumbered from 1, as 3D Slicer saves them. If so, "
            f"add --labels {renumbered}. If the classes were meant to change, add --labels "
            f"{unchanged}."
        )


def _check_digests_distinct(digests: Mapping[str, str], paths: Mapping[str, Path]) -> None:
    for first, second in itertools.combinations(digests, 2):
        if digests[first] == digests[second]:
            raise InputError(
                f"{paths[first]} and {paths[second]} hold the same voxels, so they cannot be "
                f"both {first} and {second}. Replace or remove the copy."
            )


def _check_mask_is_tumour(label_map: LabelMap, brain_images: Mapping[str, Volume]) -> None:
    if label_map.cropped is None:
        return
    if brain_images and not _is_covered_by(label_map.cropped, *brain_images.values()):
        raise InputError(
            f"{label_map.path} does not overlap the visit's images: most of its labelled voxels "
            "are outside the brain. Give the images that it was drawn on, or repair its header."
        )
    mask_ml = _measure_nonzero_ml(label_map.cropped)
    brain_ml = max(map(_measure_nonzero_ml, brain_images.values()), default=np.inf)
    if mask_ml > min(MAX_TUMOUR_ML, _MAX_BRAIN_FRACTION * brain_ml):
        raise InputError(
            f"{label_map.path} labels {mask_ml:,.0f} mL, so it is a brain mask and not a tumour "
            "mask. Remove it, or rename it to brain_mask.nii.gz."
        )


def _require_scheme(name: str | None, label_map: LabelMap) -> LabelScheme:
    if name:
        return LabelScheme.from_string(name)
    raise InputError(
        f"{label_map.describe_values()}, and nothing says which label scheme it follows. "
        f"{format_scheme_remedy(find_compatible_schemes(label_map.values))}"
    )


def _is_covered_by(volume: Volume, *others: Volume) -> bool:
    return compute_overlap_fraction(volume, *others) >= _MIN_OVERLAP_FRACTION


def _measure_nonzero_ml(volume: Volume) -> float:
    return int(np.count_nonzero(volume.data)) * volume.grid.voxel_ml
