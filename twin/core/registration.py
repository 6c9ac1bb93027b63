"""The stored outcome of registering a visit to a twin."""

from typing import Literal

from twin.core.schema import Record


class Registration(Record):
    """The outcome of registering a visit to the twin's reference.

    Attributes:
        status: "reference" for the visit that defines the twin's space.
        score: Anatomical similarity to the reference, in [0, 1]. None if not measurable.
        doubtful: Whether the visit may be misregistered or another person's, and needs review.
        moved_mm: Mean displacement of the brain. None if not measurable.
    """

    status: Literal["reference", "already aligned", "moved", "unregistered mask"] = "reference"
    score: float | None = None
    doubtful: bool = False
    moved_mm: float | None = None
