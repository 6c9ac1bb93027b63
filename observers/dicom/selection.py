"""Select the series of a DICOM study for T1c, T1n, FLAIR and T2w."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.observers.dicom.headers import read_series
from twin.observers.dicom.series import (
    SERIES_OVERRIDE_REMEDY,
    DicomSeries,
    DicomStudy,
    SeriesOverrides,
)
from twin.observers.formats.nifti import MAX_VOXEL_COUNT
from twin.observers.session.vocabulary import T1_WEIGHTING

_MIN_SLICE_COUNT = 8
_MIN_WHOLE_BRAIN_SPAN_MM = 100
_DUPLICATE_SLICE_TOLERANCE_MM = 0.01
# Above this deviation, dcm2niix writes a second, interpolated volume.
_SLICE_GAP_TOLERANCE_MM = 0.2
_MAX_SHEAR_MM = 1
_TYPICAL_T2_ECHO_MS = 100


def _select_series(
    source_path: Path, series: Sequence[DicomSeries], overrides: SeriesOverrides
) -> DicomStudy:
    overridden = {
        role: _find_series_by_number(source_path, series, role, number)
        for role, number in overrides.items()
        if number is not None
    }
    usable = [stack for stack in series if not _get_rejection_reason(stack)]
    usable = [
        stack for stack in usable if not any(_is_replacement_for(other, stack) for other in usable)
    ]
    pre_contrast, post_contrast, is_contrast_inferred = _split_by_contrast(
        [stack for stack in usable if stack.weighting == T1_WEIGHTING], overridden
    )
    candidates = {"t1c": post_contrast, "t1n": pre_contrast} | {
        role: [stack for stack in usable if stack.weighting == role] for role in ("flair", "t2w")
    }
    available = {
        role: [stack for stack in candidates[role] if stack not in overridden.values()]
        for role in SEQUENCES
        if role not in overrides
    }
    _check_single_date(source_path, [*overridden.values(), *itertools.chain(*available.values())])
    _check_single_examination(source_path, available.values())
    best_by_role = overridden | {
        role: max(role_candidates, key=_rank_series)
        for role, role_candidates in available.items()
        if role_candidates
    }
    selected = {role: best_by_role[role] for role in SEQUENCES if role in best_by_role}
    for role, stack in selected.items():
        _check_series_complete(source_path, role, stack)
    unselected = (stack for stack in series if stack not in selected.values())
    skipped = dict.fromkeys(f"{stack.name} ({_get_skip_reason(stack)})" for stack in unselected)
    is_contrast_inferred = is_contrast_inferred and "t1c" in selected and "t1c" not in overrides
    return DicomStudy(selected, tuple(skipped), is_contrast_inferred)


def _find_series_by_number(
    source_path: Path, series: Sequence[DicomSeries], role: str, number: int
) -> DicomSeries:
    stacks = [stack for stack in series if stack.number == number]
    if len({stack.digest for stack in stacks}) != 1:
        numbers = ", ".join(dict.fromkeys(str(stack.number) for stack in series))
        raise InputError(
            f"{source_path} holds {'more than one' if stacks else 'no'} series {number} to use as "
            f"{role}. Choose one of its MR series: {numbers}."
        )
    weighting = T1_WEIGHTING if role.startswith(T1_WEIGHTING) else role
    return max(
        stacks,
        key=lambda stack: (stack.weighting == weighting, len(stack.depths_mm), _rank_image(stack)),
    )


def _rank_image(series: DicomSeries) -> tuple[int, float]:
    """Return a sort key for the images of one acquisition, by component and then by echo."""
    ideal_echo_ms = 0 if series.weighting == T1_WEIGHTING else _TYPICAL_T2_ECHO_MS
    return series.component_rank, -abs(series.echo_ms - ideal_echo_ms)


def _is_replacement_for(series: DicomSeries, other: DicomSeries) -> bool:
    """Return whether `series` is a better image of the acquisition that also yielded `other`.

    Two such images must not be taken for a pre-contrast and a post-contrast acquisition.
    """
    get_shared_attributes = operator.attrgetter(
        "study", "protocol", "weighting", "derived", "has_contrast_agent", "depths_mm"
    )
    if get_shared_attributes(series) != get_shared_attributes(other):
        return False
    if series.digest == other.digest:
        return _rank_image(series) > _rank_image(other)
    return series.component_rank > other.component_rank


def _get_rejection_reason(series: DicomSeries) -> str:
    if series.exclusion_reason:
        return series.exclusion_reason
    if len(series.depths_mm) < _MIN_SLICE_COUNT:
        return "too few slices"
    return _find_geometry_error(series)


def _find_geometry_error(series: DicomSeries) -> str:
    """Return the defect, or "". dcm2niix would assume 1 mm pixels and ignore a shear."""
    if not series.has_geometry:
        return "no position or pixel size"
    if len(series.depths_mm) < 2:
        return "one slice"
    if np.diff(series.depths_mm).min() < _DUPLICATE_SLICE_TOLERANCE_MM:
        return "more than one volume"
    return "slices stacked at a slant" if series.shear_mm > _MAX_SHEAR_MM else ""


def _get_skip_reason(series: DicomSeries) -> str:
    duplicate_reason = f"another {str(series.weighting).removesuffix('w').upper()}"
    return _get_rejection_reason(series) or ("derived" if series.derived else duplicate_reason)


def _rank_series(series: DicomSeries) -> tuple[object, ...]:
    """Return a sort key. The latest series wins a tie, because repeats follow patient motion."""
    return (
        not series.derived,
        series.span_mm >= _MIN_WHOLE_BRAIN_SPAN_MM,
        -round(series.slice_mm, 1),
        -round(series.pixel_mm2, 2),
        series.component_rank,
        series.acquisition_order,
    )


def _split_by_contrast(
    t1_series: Sequence[DicomSeries], overridden: Mapping[str, DicomSeries]
) -> tuple[list[DicomSeries], list[DicomSeries], bool]:
    """Return the pre- and post-contrast series, and whether only their order separates them."""
    acquired = sorted(
        [stack for stack in t1_series if not stack.derived] or t1_series,
        key=lambda stack: stack.acquisition_order,
    )
    # Some scanners set the contrast agent tag on every series of the study.
    is_tag_informative = len(acquired) == 1 or not all(
        stack.has_contrast_agent for stack in acquired
    )
    is_tag_informative |= any(stack.contrast_in_description is False for stack in acquired)
    stated = {
        stack: role == "t1c" for role, stack in overridden.items() if role.startswith(T1_WEIGHTING)
    }
    is_post_contrast = {
        stack: stated.get(stack, stack.contrast_in_description) for stack in t1_series
    }
    is_post_contrast |= {
        stack: True
        for stack in t1_series
        if is_post_contrast[stack] is None and stack.has_contrast_agent and is_tag_informative
    }
    first_contrast_order = min(
        (stack.acquisition_order for stack in acquired if is_post_contrast[stack]), default=None
    )
    if (
        first_contrast_order is None
        and len(acquired) > 1
        and is_post_contrast[acquired[-1]] is None
    ):
        return acquired[:1], acquired[-1:], True
    for stack in acquired:
        if is_post_contrast[stack] is None:
            is_post_contrast[stack] = (
                first_contrast_order is not None and stack.acquisition_order > first_contrast_order
            )
    return (
        [stack for stack in t1_series if is_post_contrast[stack] is False],
        [stack for stack in t1_series if is_post_contrast[stack]],
        False,
    )


def _check_single_date(source_path: Path, series: Sequence[DicomSeries]) -> None:
    if len(dates := {stack.date or stack.study for stack in series}) > 1:
        raise InputError(
            f"{source_path} holds {len(dates)} studies, which are undated or from different days. "
            "Give one visit at a time, or all of them to `twin import`."
        )


def _check_single_examination(
    source_path: Path, candidate_groups: Iterable[Sequence[DicomSeries]]
) -> None:
    """Allow a second study to add sequences and repeat at most one, as for neuronavigation."""
    if sum(len({stack.study for stack in group}) > 1 for group in candidate_groups) > 1:
        raise InputError(
            f"{source_path} holds studies of one date that repeat each other's sequences, as "
            "before and after an operation, or when anonymisation gave them one date. Give one at "
            "a time."
        )


def _check_series_complete(source_path: Path, role: str, series: DicomSeries) -> None:
    """Reject oversized or uneven stacks. dcm2niix would close a gap and distort the brain."""
    subject, slice_count = f"{source_path}: {series.name}, the {role} image,", len(series.depths_mm)
    if series.pixel_count * slice_count > MAX_VOXEL_COUNT:
        raise InputError(
            f"{subject} claims {series.pixel_count * slice_count:,} voxels, and the limit is "
            f"{MAX_VOXEL_COUNT:,}. {SERIES_OVERRIDE_REMEDY}"
        )
    if geometry_error := _find_geometry_error(series):
        raise InputError(f"{subject} has {geometry_error}. {SERIES_OVERRIDE_REMEDY}")
    gaps_mm = np.diff(series.depths_mm)
    median_gap_mm = np.median(gaps_mm)
    if (
        uneven_indices := np.flatnonzero(np.abs(gaps_mm - median_gap_mm) > _SLICE_GAP_TOLERANCE_MM)
    ).size:
        gap_index = uneven_indices[0]
        raise InputError(
            f"{subject} has a slice missing or misplaced: slices {gap_index + 1} and "
            f"{gap_index + 2} of {slice_count} are {gaps_mm[gap_index]:.1f} mm apart, at "
            f"{series.depths_mm[gap_index]:.1f} mm; the median gap is {median_gap_mm:.1f} mm. "
            f"Export it again, or omit it with --series {role}=none."
        )


def find_study(source_path: Path, overrides: SeriesOverrides) -> DicomStudy:
    """Read the headers under `source_path`, and select a series for each sequence.

    Args:
        source_path: A directory or zip archive with one visit.
        overrides: Series numbers that take precedence over the automatic selection.

    Raises:
        InputError: If the files span several patients or visits, an override matches no single
            series, or a selected series has invalid geometry.
    """
    series, unreadable_count = read_series(source_path)
    study = _select_series(source_path, series, overrides)
    if not unreadable_count:
        return study
    return replace(study, skipped=(*study.skipped, f"unreadable DICOM files ({unreadable_count})"))
