"""Dated treatment records, which supply information that scans do not contain."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter

from twin.core.errors import InputError

TREATMENT_KINDS = (
    "surgery",
    "radiotherapy",
    "chemotherapy",
    "immunotherapy",
    "antiangiogenic",
    "brachytherapy",
    "ttfields",
    "steroids",
    "other",
)

SameDayScan = Literal["preoperative", "postoperative", "between"]


@dataclass(frozen=True)
class Treatment:
    """A treatment or a course of treatment.

    Attributes:
        kind: One of `TREATMENT_KINDS`.
        day: The start day, on the same axis as the days of the visits.
        end_day: The last day of the course, inclusive; None if it is not recorded.
        note: Free text, such as the drug or the dose.
        same_day_scan: For surgery, whether the scans on `day` are "preoperative" or
            "postoperative"; "between" if only the first of them is pre-operative. None leaves the
            decision to `twin.core.surgery`, and is not stored.

    Raises:
        InputError: If `kind` or `same_day_scan` is invalid, or `end_day` precedes `day`.
    """

    kind: str
    day: int
    end_day: int | None = None
    note: str = ""
    same_day_scan: Annotated[SameDayScan | None, Field(exclude_if=lambda v: v is None)] = None

    def __post_init__(self) -> None:
        if self.kind not in TREATMENT_KINDS:
            raise InputError(
                f"Unknown treatment kind {self.kind!r}. Use one of "
                f"{', '.join(TREATMENT_KINDS)}, and put the details in a note."
            )
        if self.end_day is not None and self.end_day < self.day:
            raise InputError(
                f"The {self.kind} has end_day={self.end_day}, which precedes its start, "
                f"day={self.day}. Correct one of the two."
            )
        if self.same_day_scan not in (None, *get_args(SameDayScan)):
            raise InputError(
                "same_day_scan must be preoperative or postoperative, or between for one scan on "
                f"either side; got {self.same_day_scan!r}."
            )
        if self.same_day_scan and self.kind != "surgery":
            raise InputError(
                f"same_day_scan applies only to surgery; got kind={self.kind!r}. Omit it."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the fields as they are stored: `same_day_scan` is present only if it is set."""
        return dict(_TREATMENT_ADAPTER.dump_python(self))

    def get_key_fields(self) -> tuple[object, ...]:
        """Return the input to a content key. An unset `same_day_scan` does not alter the key."""
        return tuple(self.to_json().values())


_TREATMENT_ADAPTER = TypeAdapter(Treatment)
