"""Track lesions across visits. A lesion keeps its name, and a name is never reused."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from twin.response.types import LESION_MATCH_DISTANCE_MM, Lesion, ResponseRegion, Timepoint


class LesionChange(StrEnum):
    FIRST = "first seen"  # No earlier visit could have listed it.
    NEW = "new"
    FOLLOWED = "followed"
    MERGED = "merged"
    SPLIT = "split"
    ABSORBED = "absorbed"
    GONE = "gone"


@dataclass(frozen=True)
class LesionTrackPoint:
    """A named lesion at one visit.

    Attributes:
        lesion: The measurements, or None if the lesion is gone or absorbed.
        related: The names of the lesions that it merged with, split from or into, or was absorbed
            by.
        first_visit_index: The visit at which its oldest ancestor was new, or -1 if that is unknown.
        lineage: The (visit index, name) of this point and of all its ancestors.
    """

    name: str
    change: LesionChange
    lesion: Lesion | None
    related: tuple[str, ...] = ()
    first_visit_index: int = field(default=-1, repr=False)
    lineage: frozenset[tuple[int, str]] = field(default=frozenset(), repr=False)


# A visit's track points, or None if its labels do not cover the region.
VisitTrackPoints = tuple[LesionTrackPoint, ...] | None


def track_lesions(
    visits: Sequence[Timepoint], region: ResponseRegion
) -> tuple[VisitTrackPoints, ...]:
    """Match the lesions of `region` between visits by overlap, and return one entry per visit."""
    names = (f"{region[0].upper()}{number}" for number in itertools.count(1))
    tracked: list[VisitTrackPoints] = []
    previous: list[LesionTrackPoint] | None = None
    for visit_index, visit in enumerate(visits):
        region_lesions = visit.get_region_lesions(region)
        if region_lesions is None:
            tracked.append(None)
            continue
        lesions = region_lesions.lesions
        previous_findings = visits[visit_index - 1].findings if visit_index else None
        if previous_findings and region in previous_findings.regions and tracked[-1] is None:
            # Stored overlaps index the previous visit's lesions, which are not evaluable.
            lesions = tuple(lesion.model_copy(update={"overlaps_ml": None}) for lesion in lesions)
        present = _match_present_lesions(lesions, previous, visit_index, names)
        tracked.append(
            (
                *present,
                *_iterate_ended_tracks(
                    previous or [], present, is_list_complete=not region_lesions.unlisted
                ),
            )
        )
        previous = present
    return tuple(tracked)


def find_new_lesions(track_points: VisitTrackPoints, since_index: int) -> dict[str, Lesion]:
    """Return, by name, the lesions with no ancestor at or before the visit `since_index`."""
    return {
        point.name: point.lesion
        for point in track_points or ()
        if point.lesion and point.first_visit_index > since_index
    }


def _match_present_lesions(
    lesions: Sequence[Lesion],
    previous: list[LesionTrackPoint] | None,
    visit_index: int,
    names: Iterator[str],
) -> list[LesionTrackPoint]:
    previous_points = previous or []
    overlaps = _compute_overlaps(lesions, [old.lesion for old in previous_points if old.lesion])
    links = [
        {old: overlap_ml for old, overlap_ml in shared.items() if old < len(previous_points)}
        for shared in overlaps
    ]
    inherited: dict[int, str] = {}
    for _, old, new in sorted(
        (-overlap_ml, old, new)
        for new, link in enumerate(links)
        for old, overlap_ml in link.items()
    ):
        if new not in inherited and previous_points[old].name not in inherited.values():
            inherited[new] = previous_points[old].name
    assigned_names = [inherited.get(new) or next(names) for new in range(len(lesions))]

    present = []
    for lesion, name, link, shared in zip(lesions, assigned_names, links, overlaps, strict=True):
        parents = [previous_points[old] for old in sorted(link)]
        sibling_names = [
            sibling
            for sibling, other in zip(assigned_names, links, strict=True)
            if other.keys() & link.keys()
        ]
        if not parents:
            change = LesionChange.FIRST if previous is None or shared else LesionChange.NEW
        elif len(parents) > 1:
            change = LesionChange.MERGED
        else:
            change = LesionChange.SPLIT if len(sibling_names) > 1 else LesionChange.FOLLOWED
        related_names = (
            [parent.name for parent in parents] if change is LesionChange.MERGED else sibling_names
        )
        first_visit_index = min(
            (parent.first_visit_index for parent in parents),
            default=visit_index if change is LesionChange.NEW else -1,
        )
        lineage = frozenset({(visit_index, name)}).union(*(parent.lineage for parent in parents))
        related = tuple(other for other in related_names if other != name)
        present.append(LesionTrackPoint(name, change, lesion, related, first_visit_index, lineage))
    return present


def _iterate_ended_tracks(
    previous: list[LesionTrackPoint], present: list[LesionTrackPoint], *, is_list_complete: bool
) -> Iterator[LesionTrackPoint]:
    """Yield the absorbed lesions, and also the vanished ones if `is_list_complete`."""
    for old in previous:
        descendant_names = tuple(new.name for new in present if old.lineage <= new.lineage)
        if old.name not in descendant_names and (descendant_names or is_list_complete):
            yield LesionTrackPoint(
                old.name,
                LesionChange.ABSORBED if descendant_names else LesionChange.GONE,
                None,
                descendant_names,
            )


def _compute_overlaps(
    lesions: Sequence[Lesion], previous: Sequence[Lesion]
) -> list[dict[int, float]]:
    """Return each lesion's overlaps by previous index, from bounding boxes if none were stored."""
    if all(lesion.overlaps_ml is not None for lesion in lesions):
        return [lesion.overlaps_ml or {} for lesion in lesions]
    pairs = itertools.product(enumerate(lesions), enumerate(previous))
    ranked = sorted(
        (
            (_compute_box_similarity(lesion, previous_lesion), new_index, old_index)
            for (new_index, lesion), (old_index, previous_lesion) in pairs
        ),
        reverse=True,
    )
    overlaps: list[dict[int, float]] = [{} for _ in lesions]
    for similarity, new_index, old_index in ranked:
        # Keep only each lesion's best match: a large box often contains a disjoint neighbour.
        if similarity and not (
            overlaps[new_index] and any(old_index in assigned for assigned in overlaps)
        ):
            overlaps[new_index][old_index] = similarity
    return overlaps


def _compute_box_similarity(first: Lesion, other: Lesion) -> float:
    """Return the boxes' intersection over their enclosing box, padded for registration error."""
    return math.prod(
        max(min(high_1, high_2) - max(low_1, low_2) + LESION_MATCH_DISTANCE_MM, 0)
        / (max(high_1, high_2) - min(low_1, low_2) + LESION_MATCH_DISTANCE_MM)
        for low_1, high_1, low_2, high_2 in zip(*first.box_mm, *other.box_mm, strict=True)
    )
