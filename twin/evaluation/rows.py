"""The rows that jobs return. Field names are the keys of the job files and the CSV columns."""

from dataclasses import dataclass

from twin.evaluation.metrics.forecast import ProxyScores
from twin.evaluation.metrics.segmentation import RegionScores


@dataclass(frozen=True)
class VisitRow:
    """A scored visit: `visit` is its name, and `marks` are the content digests of its scan."""

    visit: str
    marks: tuple[str, ...]


@dataclass(frozen=True)
class ObserverRow(RegionScores, VisitRow):
    """One observer's scores for one region of a visit."""

    day: int | None
    observer: str
    region: str


@dataclass(frozen=True)
class TripletRow(VisitRow):
    """A triplet, whose third visit is the scored one.

    Attributes:
        day: The day of the second visit, from which the forecast starts.
        seed: The index of the model in the job.
        observer: The observer that labelled the third visit.
    """

    first_day: int | None
    day: int | None
    target_day: int | None
    seed: int
    observer: str
    new_treatment: bool


@dataclass(frozen=True)
class ForecastRow(ProxyScores, TripletRow):
    """One method's scores for a triplet.

    Attributes:
        first_change: The change in support volume from the first visit to the second, as a
            fraction of the larger volume. `second_change` is that from the second to the third.
        trajectory: The category of the two changes.
    """

    method: str
    first_change: float
    second_change: float
    trajectory: str


@dataclass(frozen=True)
class PackedSlice:
    """A 2D uint8 array of this `shape` with one support mask per bit, as base64 of zlib data."""

    shape: tuple[int, int]
    bits: str


@dataclass(frozen=True)
class GatedForecastRow(ForecastRow):
    """OASA's row, with the inputs and the outcome of its gate, and a slice for the page."""

    tier: str
    innovation: float | None
    change_burden: float | None
    slice: PackedSlice


@dataclass(frozen=True)
class SweepScores:
    """The mean of Dice at 0.2 and 0.5 under every candidate setting, and the inputs of the gate.

    Attributes:
        gated: Indexed by beta, then by calibration threshold.
        dilated: Indexed by dilation radius.
    """

    change_burden: float
    innovation: float | None
    gated: list[list[float]]
    dilated: list[float]


@dataclass(frozen=True)
class SweepRow(SweepScores, TripletRow):
    """A triplet's scores during tuning."""
