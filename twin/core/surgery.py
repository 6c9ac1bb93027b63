"""Decide which visits follow an operation. Every package calls `locate_surgeries` for this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.thresholds import MIN_MEASURABLE_VOLUME_ML, PROGRESSION_VOLUME_RATIO, meets_threshold
from twin.core.treatment import SameDayScan, Treatment

# Part of the key of every cache that holds a result of this module. Increment it with the rule.
SURGERY_RULE_VERSION = 3
MIN_CAVITY_ML = 1.0
CAVITY_MARGIN_MM = 3
# The largest ratio of a volume to the previous visit's that marks a scan as post-operative.
MAX_POSTOPERATIVE_VOLUME_RATIO = 0.5

type ScanTiming = Literal["preoperative", "postoperative", "unclear"]


class VisitEvidence(Protocol):
    """The fields of a visit that the rule reads. An unknown day or volume is None.

    `after_surgery` is evidence of a new cavity, and not the decision. Stores also set it for both
    visits around a recorded operation, so it never decides alone next to such a record.
    """

    @property
    def day(self) -> int | None: ...
    @property
    def volumes_ml(self) -> Mapping[str, float | None]: ...
    @property
    def after_surgery(self) -> bool: ...


@dataclass(frozen=True)
class Surgery:
    """An operation's position in a timeline.

    Attributes:
        day: The recorded day; if `recorded` is false, the day of the visit that shows the cavity.
        next_visit_index: The first visit after it; the visit count if no visit follows it.
        recorded: Whether a treatment records it. If not, only a new cavity shows it.
        same_day_scan: The timing of the last scan on a recorded `day`; None without such a scan.
            An "unclear" scan is treated as pre-operative.
    """

    day: int | None
    next_visit_index: int
    recorded: bool
    same_day_scan: ScanTiming | None = None


def locate_surgeries(
    visits: Sequence[VisitEvidence], treatments: Iterable[Treatment]
) -> tuple[Surgery, ...]:
    """Return the recorded and the cavity-detected operations, in time order.

    Args:
        visits: The visits in time order. No later visit changes the decision for a dated one.
        treatments: Past and planned treatments. Surgeries on one day count as one operation.
    """
    stated_timings: dict[int, SameDayScan | None] = {}
    for treatment in treatments:
        if treatment.kind == "surgery":
            day = treatment.day
            stated_timings[day] = stated_timings.get(day) or treatment.same_day_scan
    recorded_days = sorted(stated_timings)
    operations = [
        _locate_recorded_surgery(visits, day, stated_timings[day], is_first=rank == 0)
        for rank, day in enumerate(recorded_days)
    ]
    explained_indices = {operation.next_visit_index for operation in operations}
    operations += [
        Surgery(visit.day, index, recorded=False)
        for index, visit in enumerate(visits)
        if index not in explained_indices
        and _shows_unrecorded_surgery(visits, index, recorded_days)
    ]
    return tuple(sorted(operations, key=lambda operation: operation.next_visit_index))


def flag_postoperative_visits(
    visits: Sequence[VisitEvidence], treatments: Iterable[Treatment]
) -> list[bool]:
    """Return, for each visit, whether an operation lies between it and the previous visit."""
    indices = {operation.next_visit_index for operation in locate_surgeries(visits, treatments)}
    return [index > 0 and index in indices for index in range(len(visits))]


def is_treatment_certain(treatments: Iterable[Treatment], first_day: int, last_day: int) -> bool:
    """Return whether the records alone put a treatment's start between the scans of two days.

    For surgery on either day they do so only through `same_day_scan`. Without it,
    `locate_surgeries` decides from the labels.
    """
    boundary_cases = {(first_day, "preoperative"), (last_day, "postoperative")}
    return first_day < last_day and any(
        first_day < treatment.day < last_day
        or (treatment.day == last_day and treatment.kind != "surgery")
        or (treatment.day, treatment.same_day_scan) in boundary_cases
        for treatment in treatments
    )


def flag_possibly_operated_visits(
    visits: Sequence[VisitEvidence], treatments: Iterable[Treatment]
) -> list[bool]:
    """Return, for each visit, whether it may follow any recorded operation.

    Unlike elsewhere, an unclear scan on the day of surgery and an undated visit count.
    """
    operations = [o for o in locate_surgeries(visits, treatments) if o.recorded]
    return [
        any(
            index >= operation.next_visit_index
            or (visit.day == operation.day and operation.same_day_scan == "unclear")
            or (visit.day is None and get_day_bounds(visits, index)[1] >= (operation.day or 0))
            for operation in operations
        )
        for index, visit in enumerate(visits)
    ]


def has_new_cavity(previous_cavity: np.ndarray, cavity: np.ndarray, voxel_ml: float) -> bool:
    """Return whether `MIN_CAVITY_ML` of `cavity` lies beyond the margin of `previous_cavity`.

    Both are boolean (x, y, z) masks on one 1 mm grid, whose voxel volume is `voxel_ml`.
    """
    box = bounding_box(cavity, margin=CAVITY_MARGIN_MM)
    if box is None:
        return False
    from scipy.ndimage import maximum_filter  # slow to import

    dilated = maximum_filter(previous_cavity[box], 2 * CAVITY_MARGIN_MM + 1)
    return bool(np.count_nonzero(cavity[box] & ~dilated) * voxel_ml >= MIN_CAVITY_ML)


def may_follow_resection(visits: Sequence[VisitEvidence], has_earlier_surgery: bool) -> bool:
    """Return whether the last of `visits` shows a resection that `locate_surgeries` cannot date.

    That is a cavity with a halved tumour volume, directly after a visit whose cavity is unknown.

    Args:
        visits: The visits since the last located operation, in time order.
        has_earlier_surgery: Whether such an operation exists, which explains a first cavity.
    """
    *earlier, visit = visits
    measured = [v for v in earlier if any(ml is not None for ml in v.volumes_ml.values())]
    if not (measured and has_cavity(visit) and has_volume_fallen(measured[-1], visit)):
        return False
    if earlier[-1].volumes_ml.get("cavity") is not None:
        return False
    known = [v for v in earlier if v.volumes_ml.get("cavity") is not None]
    if not known:
        return not has_earlier_surgery
    return not has_cavity(known[-1]) or _exceeds_margin(known[-1], visit)


def has_cavity(visit: VisitEvidence) -> bool:
    """Return whether `visit` is known to have at least `MIN_CAVITY_ML` of cavity."""
    return (visit.volumes_ml.get("cavity") or 0) >= MIN_CAVITY_ML


def get_day_bounds(visits: Sequence[VisitEvidence], index: int) -> tuple[float, float]:
    """Return the earliest and the latest possible day of `visits[index]`; infinite if unbounded."""
    return (
        max((v.day for v in visits[: index + 1] if v.day is not None), default=-math.inf),
        min((v.day for v in visits[index:] if v.day is not None), default=math.inf),
    )


def describe_unclear_timing(day: int | None) -> str:
    """Return the warning for an unclear scan on the operation's `day`, with its remedy."""
    return (
        f"It is unclear whether the scan of day {day} precedes or follows that day's surgery. It "
        f"is treated as pre-operative. State which with `twin treat PATIENT surgery --day {day} "
        "--same-day-scan preoperative` or `postoperative`."
    )


def _locate_recorded_surgery(
    visits: Sequence[VisitEvidence], day: int, stated_timing: SameDayScan | None, *, is_first: bool
) -> Surgery:
    timing: ScanTiming | None = None
    for index, visit in enumerate(visits):
        if visit.day is None:
            is_postoperative = (
                _is_flagged(visits, index) and get_day_bounds(visits, index)[1] >= day
            )
        elif visit.day == day:
            previous = visits[index - 1] if index else None
            if stated_timing == "between":
                timing = "postoperative" if timing else "preoperative"
            else:
                timing = stated_timing or _classify_same_day_scan(
                    previous, visit, is_first=is_first
                )
            is_postoperative = timing == "postoperative"
        else:
            is_postoperative = visit.day > day
        if is_postoperative:
            return Surgery(day, index, recorded=True, same_day_scan=timing)
    return Surgery(day, len(visits), recorded=True, same_day_scan=timing)


def _classify_same_day_scan(
    previous: VisitEvidence | None, visit: VisitEvidence, *, is_first: bool
) -> ScanTiming:
    """Classify `visit`, a scan on the day of surgery, from its cavity and tumour volumes.

    `is_first` is true if no earlier operation is recorded that could explain the cavity.
    """
    cavity_ml = visit.volumes_ml.get("cavity")
    volume_fell = previous is not None and has_volume_fallen(previous, visit)
    if cavity_ml is None:
        return "postoperative" if volume_fell else "unclear"
    if cavity_ml < MIN_CAVITY_ML:
        return "unclear" if volume_fell else "preoperative"  # a fall contradicts the labels
    if volume_fell:
        return "postoperative"
    if previous is None or (previous_ml := previous.volumes_ml.get("cavity")) is None:
        return "postoperative" if is_first else "unclear"
    is_enlarged = cavity_ml - previous_ml >= MIN_CAVITY_ML or not has_cavity(previous)
    is_resection = is_enlarged and not _is_cavity_expansion(previous, visit)
    return "postoperative" if is_resection else "preoperative"


def has_volume_fallen(previous: VisitEvidence, visit: VisitEvidence) -> bool:
    """Return whether the innermost region that is known and was measurable has at least halved."""
    for region in ("enhancing", "core", "whole"):
        previous_ml, volume_ml = previous.volumes_ml.get(region), visit.volumes_ml.get(region)
        if (
            previous_ml is not None
            and volume_ml is not None
            and previous_ml >= MIN_MEASURABLE_VOLUME_ML
        ):
            return volume_ml <= MAX_POSTOPERATIVE_VOLUME_RATIO * previous_ml
    return False


def _shows_unrecorded_surgery(
    visits: Sequence[VisitEvidence], index: int, recorded_days: Sequence[int]
) -> bool:
    """Return whether `visits[index]` shows an operation that no record accounts for."""
    if not _is_flagged(visits, index):
        return False
    # The flag compares with the last visit that was measured; one between may be not evaluable.
    previous_index = index - 1
    while previous_index > 0 and all(v is None for v in visits[previous_index].volumes_ml.values()):
        previous_index -= 1
    earliest_day = get_day_bounds(visits, previous_index)[0] if index else -math.inf
    latest_day = get_day_bounds(visits, index)[1]
    adjacent_days = [day for day in recorded_days if earliest_day <= day <= latest_day]
    if not adjacent_days:
        return True
    # The flag may only repeat the record on the previous visit's day: the volumes must confirm it.
    return adjacent_days == [earliest_day] and _exceeds_margin(
        visits[previous_index], visits[index]
    )


def _is_flagged(visits: Sequence[VisitEvidence], index: int) -> bool:
    visit = visits[index]
    return visit.after_surgery and not (index and _is_cavity_expansion(visits[index - 1], visit))


def _is_cavity_expansion(previous: VisitEvidence, visit: VisitEvidence) -> bool:
    """Return whether an existing cavity accompanies progression of the enhancing tumour.

    Such a cavity can widen without surgery, and a new baseline would hide the progression.
    """
    previous_ml, volume_ml = (v.volumes_ml.get("enhancing") for v in (previous, visit))
    if not has_cavity(previous) or previous_ml is None or volume_ml is None:
        return False
    return volume_ml >= MIN_MEASURABLE_VOLUME_ML and meets_threshold(
        volume_ml, PROGRESSION_VOLUME_RATIO * previous_ml
    )


def _exceeds_margin(previous: VisitEvidence, visit: VisitEvidence) -> bool:
    """Apply the criterion of `has_new_cavity` to concentric spheres of the two cavity volumes."""
    if not has_cavity(previous):
        return False
    previous_ml, cavity_ml = (v.volumes_ml.get("cavity") or 0 for v in (previous, visit))
    unit_sphere_ml = 4 / 3 * math.pi / 1000
    radius_mm = math.cbrt(previous_ml / unit_sphere_ml) + CAVITY_MARGIN_MM
    return cavity_ml - unit_sphere_ml * radius_mm**3 >= MIN_CAVITY_ML
