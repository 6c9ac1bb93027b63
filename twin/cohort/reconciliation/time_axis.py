"""Conversion of a cohort's days to the axis of a twin whose day zero differs."""

import datetime
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from twin.cohort.types import CohortPatient
from twin.core.errors import InputError
from twin.engine.dates import MAX_ABSOLUTE_DAYS, compute_day_zero
from twin.stores.schema.records import TwinIndex


@dataclass(frozen=True)
class TimeAxis:
    """The axis that a twin has after an import.

    Attributes:
        day_zero: The date of day 0, if any.
        cohort_offset_days: Added to each of the cohort's days.
        twin_offset_days: Added to each of the twin's days.
    """

    day_zero: datetime.date | None
    cohort_offset_days: int = 0
    twin_offset_days: int = 0


def resolve_time_axis(
    index: TwinIndex, patient: CohortPatient, day_pairs: Sequence[tuple[int, int]]
) -> TimeAxis:
    """Return the common axis. A day zero that the cohort states replaces the twin's.

    One that is only the cohort's earliest date does not, so an earlier scan gets a negative day.

    Args:
        index: The twin's index.
        patient: The cohort's patient.
        day_pairs: The cohort's day and the twin's day of each dated scan that both have.

    Raises:
        InputError: If the cohort has only dates, the twin only days, and no scan relates the two;
            or if the days would have to shift by more than `MAX_ABSOLUTE_DAYS`.
    """
    if patient.day_zero is None:
        return TimeAxis(index.day_zero)
    offset_counts = Counter(twin_day - cohort_day for cohort_day, twin_day in day_pairs)
    has_days = any(visit.day is not None for visit in index.visits)
    if index.day_zero is None:
        if not (patient.is_day_zero_inferred and has_days):
            return TimeAxis(patient.day_zero)
        if not offset_counts:
            raise InputError(
                f"{patient.id} has dates in the cohort, but its twin has days and no day zero. "
                "Give one visit both a day and a date, or give day_zero in a manifest."
            )
        ((offset_days, _),) = offset_counts.most_common(1)
        return TimeAxis(compute_day_zero(patient.day_zero, offset_days), offset_days)
    offset_days = (patient.day_zero - index.day_zero).days
    if patient.is_day_zero_inferred:
        is_axis_unused = not has_days and index.treatments == index.enrolment.treatments == ()
        if is_axis_unused:
            return TimeAxis(patient.day_zero)
    elif offset_counts[0] > offset_counts[offset_days]:  # The days were right, and the date wrong.
        return TimeAxis(patient.day_zero)
    if abs(offset_days) > MAX_ABSOLUTE_DAYS:
        raise InputError(
            f"Day zero of {patient.id} is {index.day_zero} in its twin and {patient.day_zero} in "
            f"the cohort, more than {MAX_ABSOLUTE_DAYS} days apart. Correct the cohort's dates; "
            "or, if the twin's is wrong, list its visits in a manifest with the right day_zero."
        )
    if patient.is_day_zero_inferred:
        return TimeAxis(index.day_zero, offset_days)
    return TimeAxis(patient.day_zero, twin_offset_days=-offset_days)
