"""Validate days and dates, and convert between them through a twin's day zero."""

import datetime
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real

from twin.core.errors import InputError
from twin.core.schema import Record
from twin.core.treatment import Treatment
from twin.stores.schema.records import TwinIndex, VisitRecord

MAX_ABSOLUTE_DAYS = 36_500

DateLike = datetime.date | str


def parse_date(date: DateLike | None) -> datetime.date | None:
    """Return `date` as a `datetime.date`. Raises `InputError` if a string is not ISO 8601."""
    if isinstance(date, datetime.datetime):
        return date.date()
    if not isinstance(date, str):
        return date
    try:
        return datetime.date.fromisoformat(date)
    except ValueError as error:
        raise InputError(f"{date!r} is not a valid date. Write it as YYYY-MM-DD.") from error


def validate_days(days: object) -> int:
    """Return `days` as an int. NumPy scalars and integral floats, as in tables, are accepted.

    Raises:
        InputError: If `days` is not an integer within `MAX_ABSOLUTE_DAYS` of 0.
    """
    # The range is checked first, because `float` overflows on a large integer.
    if (
        not isinstance(days, Real)
        or days < -MAX_ABSOLUTE_DAYS
        or not days <= MAX_ABSOLUTE_DAYS
        or float(days) % 1
    ):
        raise InputError(
            f"A day or day count must be a whole number from -{MAX_ABSOLUTE_DAYS} to "
            f"{MAX_ABSOLUTE_DAYS}; got {days!r}."
        )
    return int(float(days))


def compute_day_zero(date: datetime.date, day: int) -> datetime.date:
    """Return the date of day 0. Raises `InputError` if it is outside the years 1 to 9999."""
    try:
        return date - datetime.timedelta(days=day)
    except OverflowError as error:
        raise InputError(
            f"date={date} and day={day} imply a day zero outside the years 1 to 9999. Correct the "
            "date or the day."
        ) from error


def with_day_zero(index: TwinIndex, day_zero: datetime.date | None) -> TwinIndex:
    """Return `index` with `day_zero` set, if given. Raises `InputError` if it has another one."""
    if day_zero is None:
        return index
    if index.day_zero not in (None, day_zero):
        raise InputError(
            f"This twin's day zero is {index.day_zero}, but the given values imply {day_zero}. "
            "Check --day, --date and --day-zero. To clear a wrong day zero, remove the twin's "
            "dated visits and treatments."
        )
    return index.model_copy(update={"day_zero": day_zero})


def resolve_day(
    index: TwinIndex, day: int | None, date: datetime.date | None
) -> tuple[TwinIndex, int | None]:
    """Resolve `day` and `date` to days since the twin's day zero.

    A day with a date sets the day zero. So does a date alone, if the twin has no days yet.

    Returns:
        The index with any new day zero, and the day. The day is None if neither was given.

    Raises:
        InputError: If `day` is invalid, the values conflict with the twin's day zero, or `date`
            needs a day zero that the twin lacks.
    """
    day = None if day is None else validate_days(day)
    if date is None:
        return index, day
    if day is not None:
        return with_day_zero(index, compute_day_zero(date, day)), day
    if index.day_zero is not None:
        return index, validate_days((date - index.day_zero).days)
    if index.treatments or any(visit.day is not None for visit in index.visits):
        raise InputError(
            f"The date {date} cannot be converted to a day, because this twin has days but no day "
            "zero. Give --day instead, or add --day-zero YYYY-MM-DD."
        )
    return with_day_zero(index, date), 0


def shift_day(day: int | None, offset_days: int) -> int | None:
    """Return `day` plus `offset_days`, or None for an unknown day."""
    return None if day is None else day + offset_days


def shift_treatment(treatment: Treatment, offset_days: int) -> Treatment:
    """Return `treatment` with `offset_days` added to its start and its end."""
    end_day = shift_day(treatment.end_day, offset_days)
    return replace(treatment, day=treatment.day + offset_days, end_day=end_day)


def shift_index(index: TwinIndex, offset_days: int) -> TwinIndex:
    """Return `index` with `offset_days` added to every day. Its `day_zero` is unchanged."""

    def shift_record[R: Record](record: R, *fields: str, **changes: object) -> R:
        days = {name: shift_day(getattr(record, name), offset_days) for name in fields}
        return record.model_copy(update=days | changes)

    def shift_all(treatments: Iterable[Treatment]) -> tuple[Treatment, ...]:
        return tuple(shift_treatment(treatment, offset_days) for treatment in treatments)

    visits = (
        shift_record(
            v,
            "day",
            "after_day",
            "superseded_day",
            listing=v.listing and shift_record(v.listing, "day"),
        )
        for v in index.visits
    )
    forecasts = (
        shift_record(f, "day", "target_day", planned=shift_all(f.planned)) for f in index.forecasts
    )
    return shift_record(
        index,
        visits=tuple(visits),
        forecasts=tuple(forecasts),
        treatments=shift_all(index.treatments),
        enrolment=shift_record(index.enrolment, treatments=shift_all(index.enrolment.treatments)),
    )


def sort_visits(visits: Iterable[VisitRecord]) -> tuple[VisitRecord, ...]:
    """Sort visits by time. Dated ones sort independently of ingest order, even within a day."""

    def get_sort_key(visit: VisitRecord) -> tuple[float, bool, int, str]:
        day = visit.after_day if visit.day is None else visit.day
        return (
            -MAX_ABSOLUTE_DAYS - 1 if day is None else day,
            visit.day is None,
            visit.rank,
            visit.scan,
        )

    return tuple(sorted(visits, key=get_sort_key))
