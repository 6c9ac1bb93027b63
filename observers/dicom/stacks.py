"""Split the slices of one series into stacks, each of which is one volume."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twin.observers.dicom.archive import ArchiveMember
from twin.observers.dicom.classification import AcquisitionParameters, classify_weighting
from twin.observers.dicom.series import DicomSeries, compute_uid_digest
from twin.observers.session.vocabulary import RANK_BY_COMPONENT, normalize_name, split_component

_SAME_PLANE_MIN_COSINE = 0.999
_MAX_ECHO_JITTER_RATIO = 1.1  # Scanners report slightly different times for the same echo.


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice.

    Attributes:
        series: The attributes of its series that need no classification.
        normal: The unit slice normal in LPS, of shape (3,). Zero without an orientation.
        corner_mm: The position of its first pixel in LPS, of shape (3,).
        index: Its index in a multi-frame `member`. None in a single-frame one.
    """

    series: DicomSeries
    acquisition: AcquisitionParameters
    normal: np.ndarray
    corner_mm: np.ndarray
    member: ArchiveMember
    index: int | None

    @property
    def position_key(self) -> tuple[float, ...]:
        return tuple(self.corner_mm.round(2).tolist())


def build_stacks(frames: Sequence[Frame]) -> Iterator[DicomSeries]:
    """Yield the classified stacks of `frames`, which share a SeriesInstanceUID and a matrix size.

    An attribute separates stacks only if they then cover the same positions. A description or an
    echo time that changes along one volume therefore never truncates it.
    """
    echo_indices = _index_echoes(frames)
    key_functions: tuple[Callable[[Frame], Hashable], ...] = (
        lambda frame: echo_indices[frame.acquisition.echo_ms],
        lambda frame: frame.acquisition.inversion_ms,
        lambda frame: tuple(frame.acquisition.image_type),
        lambda frame: frame.acquisition.echo_ms,
        lambda frame: frame.acquisition.description,
    )
    image_groups = _group_frames(
        frames,
        lambda frame: (
            frame.acquisition.tagged_component,
            "DERIVED" in frame.acquisition.image_type,
        ),
    )
    stacks = [stack for group in image_groups for stack in _group_by_plane(group)]
    for get_key in key_functions:
        stacks = [part for stack in stacks for part in _split_overlapping(stack, get_key)]
    return map(_describe_stack, stacks)


def _index_echoes(frames: Sequence[Frame]) -> dict[float, int]:
    """Map each echo time in ms to the index of its echo."""
    times_ms = sorted({frame.acquisition.echo_ms for frame in frames})
    is_next_echo = (
        later > earlier * _MAX_ECHO_JITTER_RATIO for earlier, later in itertools.pairwise(times_ms)
    )
    return dict(zip(times_ms, itertools.accumulate(is_next_echo, initial=0), strict=True))


def _group_frames(
    frames: Sequence[Frame], get_key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return list(groups.values())


def _group_by_plane(frames: Sequence[Frame]) -> list[list[Frame]]:
    stacks: list[list[Frame]] = []
    for frame in frames:
        for stack in stacks:
            if stack[0].normal @ frame.normal > _SAME_PLANE_MIN_COSINE or not frame.normal.any():
                stack.append(frame)
                break
        else:
            stacks.append([frame])
    return stacks


def _split_overlapping(
    frames: list[Frame], get_key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    parts = _group_frames(frames, get_key)
    shared_positions = set.intersection(*({frame.position_key for frame in part} for part in parts))
    return parts if shared_positions else [frames]


def _describe_stack(frames: Sequence[Frame]) -> DicomSeries:
    acquisitions = Counter(frame.acquisition for frame in frames)
    acquisition = max(acquisitions, key=lambda item: (bool(item.description), acquisitions[item]))
    weighting, exclusion_reason = classify_weighting(acquisition)
    corners_mm, normal = np.array([frame.corner_mm for frame in frames]), frames[0].normal
    depths_mm = corners_mm @ normal
    in_plane_mm = corners_mm - np.outer(depths_mm, normal)
    member_groups = _group_frames(frames, lambda frame: frame.member)
    return replace(
        frames[0].series,
        weighting=weighting,
        exclusion_reason=exclusion_reason,
        derived=acquisition.is_derived,
        contrast_in_description=acquisition.contrast_in_description,
        protocol=compute_uid_digest(split_component(normalize_name(acquisition.description))[0]),
        component_rank=RANK_BY_COMPONENT.get(acquisition.component, 0),
        echo_ms=acquisition.echo_ms,
        depths_mm=tuple(sorted(depths_mm.tolist())),
        shear_mm=float(np.linalg.norm(np.ptp(in_plane_mm, axis=0))),
        members=tuple(group[0].member for group in member_groups),
        frame_indices=tuple(
            tuple(frame.index for frame in group if frame.index is not None)
            for group in member_groups
        ),
    )
