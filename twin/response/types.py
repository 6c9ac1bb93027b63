"""Lesion measurements, timepoints and response categories."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from pydantic import Field

from twin.core.schema import Record
from twin.core.thresholds import MIN_MEASURABLE_DIAMETER_MM, MIN_MEASURABLE_VOLUME_ML

# The regions whose lesions are tracked.
ResponseRegion = Literal["enhancing", "whole"]
Criteria = Literal["rano-2.0", "rano-2010"]
MeasurementMethod = Literal["volume", "area"]
Side = Literal["left", "right", "midline"]
PointMm = tuple[float, float, float]  # RAS millimetres

# A component below this volume (a 4 mm sphere) is treated as a vessel or segmentation noise.
MIN_LESION_ML = 0.03
# The registration error that is tolerated when lesions are matched between visits.
LESION_MATCH_DISTANCE_MM = 3

# From this slice thickness, two slices are measurable. Thinner slices must span 10 mm.
MIN_THICK_SLICE_MM = 3

CRITERIA_NAMES: Mapping[Criteria, str] = {
    "rano-2.0": "RANO 2.0-style, imaging only",
    "rano-2010": "RANO 2010-style, imaging only",
}


class Diameter(Record):
    length_mm: float
    ends_mm: tuple[PointMm, PointMm]


class Lesion(Record):
    """The measurements of one connected component.

    Attributes:
        slice_index: The axial slice of the twin's grid that contains both diameters.
        overlaps_ml: The overlap with each lesion of the previous visit, by its index there. Zero
            means no overlap but within `LESION_MATCH_DISTANCE_MM`. None if there were no previous
            labels.
        height_mm: The longest through-plane run across the central half of `longest`. Release
            0.1.0 did not store it, and the height of `box_mm`, an upper bound, then applies.
        slice_thickness_mm: The axial slice thickness of the supplied labels. It is not stored.
    """

    volume_ml: float
    centre_mm: PointMm
    box_mm: tuple[PointMm, PointMm]
    side: Side | None
    slice_index: int
    longest: Diameter
    perpendicular: Diameter
    overlaps_ml: dict[int, float] | None
    height_mm: float | None = None
    slice_thickness_mm: float = Field(default=1, exclude=True)

    @property
    def product_mm2(self) -> float:
        return self.longest.length_mm * self.perpendicular.length_mm

    @property
    def measurable(self) -> bool:
        """Whether both diameters reach 10 mm, on two thick slices or 10 mm of thin ones."""
        height_mm = self.height_mm or round(self.box_mm[1][2] - self.box_mm[0][2])
        # Resampling to 1 mm rounds the height, so the limit lies between one slice and two.
        has_height = (
            height_mm > 1.5 * self.slice_thickness_mm
            if self.slice_thickness_mm >= MIN_THICK_SLICE_MM
            else height_mm >= MIN_MEASURABLE_DIAMETER_MM
        )
        return has_height and self.perpendicular.length_mm >= MIN_MEASURABLE_DIAMETER_MM

    @property
    def size_label(self) -> str:
        return f"{self.longest.length_mm:g} x {self.perpendicular.length_mm:g} mm"


class RegionLesions(Record):
    """The lesions of one region, largest first.

    Attributes:
        unlisted: The number of smaller lesions omitted because the list is full.
        spans_core: Whether diameters could cross a non-enhancing core. For the enhancing region,
            that is so only in records of release 0.1.0.
    """

    lesions: tuple[Lesion, ...]
    unlisted: int = 0
    spans_core: bool = True


class LesionMeasurements(Record):
    """A visit's lesions by region. A region that its labels do not cover is omitted."""

    regions: dict[ResponseRegion, RegionLesions]

    def with_slice_thickness(self, slice_thickness_mm: float) -> LesionMeasurements:
        """Return the measurements with `slice_thickness_mm` set on every lesion."""
        update = {"slice_thickness_mm": slice_thickness_mm}
        regions = {
            region: listing.model_copy(
                update={"lesions": tuple(x.model_copy(update=update) for x in listing.lesions)}
            )
            for region, listing in self.regions.items()
        }
        return LesionMeasurements(regions=regions)


@dataclass(frozen=True)
class Timepoint:
    """One visit, as input to `follow_up`.

    Attributes:
        volumes_ml: The volume by region. An unknown volume is None or omitted.
        findings: The lesion measurements. If None, response is assessed on volumes only.
        turn: The 1-based ordinal among visits that share a day. `follow_up` sets it.
    """

    id: str
    day: int | None
    volumes_ml: Mapping[str, float | None]
    after_surgery: bool = False
    findings: LesionMeasurements | None = None
    turn: int | None = None

    @property
    def time_label(self) -> str:
        if self.day is None:
            return f"visit {self.id}"
        return f"day {self.day} (scan {self.turn})" if self.turn else f"day {self.day}"

    def has_substantial_disease(self, region: ResponseRegion) -> bool:
        """Return whether `region` is measurable, or is a rim with the volume of a 10 mm sphere."""
        has_volume = (self.volumes_ml.get(region) or 0) >= MIN_MEASURABLE_VOLUME_ML
        return has_volume or self.has_measurable_disease(region)

    def get_region_lesions(self, region: ResponseRegion) -> RegionLesions | None:
        """Return the lesions of `region`; None if they, or its volume, are unknown."""
        if self.findings is None or self.volumes_ml.get(region) is None:
            return None
        return self.findings.regions.get(region)

    def has_measurable_disease(self, region: ResponseRegion) -> bool:
        """Return whether `region` is known to contain measurable disease."""
        if region_lesions := self.get_region_lesions(region):
            return any(lesion.measurable for lesion in region_lesions.lesions)
        return (self.volumes_ml.get(region) or 0) >= MIN_MEASURABLE_VOLUME_ML


class ResponseCategory(StrEnum):
    BEFORE_BASELINE = "before baseline"
    BASELINE = "baseline"
    COMPLETE = "complete response"
    PARTIAL = "partial response"
    MINOR = "minor response"
    STABLE = "stable disease"
    PROGRESSION = "progression"
    PSEUDOPROGRESSION = "pseudoprogression"
    NOT_EVALUABLE = "not evaluable"


@dataclass(frozen=True)
class Response:
    """The response assessment of one visit.

    Attributes:
        category: The category after confirmation by later visits.
        at_scan: The category before confirmation.
        preliminary: Whether `category` still awaits confirmation.
        baseline: The ID of the baseline visit.
        nadir: The ID of the nadir visit.
        targets: The names that the target lesions had at the baseline.
        new_lesions: The names of the enhancing lesions, of any size, that are new since the
            baseline. At a visit that is not assessed against one, new since the previous visit.
    """

    category: ResponseCategory
    reason: str
    at_scan: ResponseCategory
    preliminary: bool = False
    baseline: str | None = None
    nadir: str | None = None
    targets: tuple[str, ...] = ()
    product_sum_mm2: float | None = None
    new_lesions: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"preliminary {self.category}" if self.preliminary else str(self.category)
