"""DICOM series, studies, UID digests and series overrides. They hold no header text."""

import datetime
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.observers.dicom.archive import ArchiveMember

# The user's series number for each sequence. None omits the sequence.
SeriesOverrides = Mapping[str, int | None]

SERIES_OVERRIDE_REMEDY = (
    'Choose with --series t1c=9,t2w=none, or in session.json: {"series": {"t1c": 9}}.'
)


@dataclass(frozen=True)
class DicomSeries:
    """One stack of parallel slices. A multi-image or multi-plane series yields several.

    Attributes:
        digest: The digest of the SeriesInstanceUID.
        study: The digest of the StudyInstanceUID.
        weighting: `T1_WEIGHTING`, "flair" or "t2w". None if the series is excluded.
        exclusion_reason: A fixed phrase, never header text. Empty if `weighting` is set.
        contrast_in_description: Whether the description says post-contrast. None if unstated.
        has_contrast_agent: Whether a contrast tag names an agent.
        pixel_count: The number of pixels in one slice.
        has_geometry: Whether the header has a position, an orientation and a pixel spacing.
        protocol: A digest of the description without its component, such as "water".
        component_rank: The preference among the images of one acquisition; higher is better.
        depths_mm: The sorted slice positions along the slice normal.
        shear_mm: The in-plane drift of the slice origins.
        frame_indices: The stack's frames in each of `members`. Empty for a single-frame file.
    """

    number: int | None
    digest: str
    study: str
    date: datetime.date | None
    time: str
    has_contrast_agent: bool
    pixel_count: int
    pixel_mm2: float
    has_geometry: bool
    weighting: str | None = None
    exclusion_reason: str = ""
    derived: bool = False
    contrast_in_description: bool | None = None
    protocol: str = field(default="", repr=False)
    component_rank: int = 0
    echo_ms: float = 0
    depths_mm: tuple[float, ...] = field(default=(), repr=False)
    shear_mm: float = 0
    members: tuple[ArchiveMember, ...] = field(default=(), repr=False)
    frame_indices: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return "a series without a number" if self.number is None else f"series {self.number}"

    @property
    def acquisition_order(self) -> tuple[str, int]:
        return self.time, self.number or 0

    @property
    def span_mm(self) -> float:
        return self.depths_mm[-1] - self.depths_mm[0] if self.depths_mm else 0

    @property
    def slice_mm(self) -> float:
        return self.span_mm / max(len(self.depths_mm) - 1, 1)


@dataclass(frozen=True)
class DicomStudy:
    """The result of series selection.

    Attributes:
        selected_series: The series of each sequence.
        skipped: The name of each other series, with the reason for skipping it.
        is_contrast_inferred: Whether only the acquisition order separated T1c from T1n, in which
            case the intensities must confirm it.
    """

    selected_series: Mapping[str, DicomSeries]
    skipped: tuple[str, ...]
    is_contrast_inferred: bool = False

    @property
    def date(self) -> datetime.date | None:
        return min(
            (series.date for series in self.selected_series.values() if series.date), default=None
        )


def compute_uid_digest(uid: str) -> str:
    """Return a one-way digest; a UID is a PACS key, and often encodes the scanner and date."""
    return hashlib.sha256(f"twin series {uid}".encode()).hexdigest()[:20]


def parse_series_overrides(overrides: object) -> dict[str, int | None]:
    """Parse a mapping, or text such as "t1c=9,t2w=none". Raise `InputError` if it is invalid."""
    supplied = overrides
    if isinstance(overrides, str):
        overrides = dict(pair.partition("=")[::2] for pair in overrides.replace(" ", "").split(","))
    if isinstance(overrides, Mapping):
        numbers_by_role = {
            str(role).lower(): str(number).lower() for role, number in overrides.items()
        }
        are_numbers_valid = all(
            re.fullmatch(r"\d{1,12}|none", text) for text in numbers_by_role.values()
        )
        if are_numbers_valid and numbers_by_role.keys() <= set(SEQUENCES):
            return {
                role: None if text == "none" else int(text)
                for role, text in numbers_by_role.items()
            }
    raise InputError(
        f"The series must be given as a number, or none, for some of {', '.join(SEQUENCES)}; got "
        f"{supplied!r}. {SERIES_OVERRIDE_REMEDY}"
    )
