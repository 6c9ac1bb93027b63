"""Lesion measurement and RANO 2.0-style response assessment, from imaging only.

`measuring.measure_lesions` reads a visit's labels once, at ingest. The names exported here use only
its record, the visit days and the volumes, and do not import SciPy.
"""

from twin.response.assessment import FollowUp, TimeToProgression, follow_up
from twin.response.growth import GrowthRate
from twin.response.table_rows import (
    LESION_COLUMNS,
    VISIT_COLUMNS,
    build_lesion_rows,
    build_visit_rows,
)
from twin.response.tracking import LesionChange, LesionTrackPoint
from twin.response.types import (
    Criteria,
    Diameter,
    Lesion,
    LesionMeasurements,
    MeasurementMethod,
    RegionLesions,
    Response,
    ResponseCategory,
    Timepoint,
)

__all__ = [
    "LESION_COLUMNS",
    "VISIT_COLUMNS",
    "Criteria",
    "Diameter",
    "FollowUp",
    "GrowthRate",
    "Lesion",
    "LesionChange",
    "LesionMeasurements",
    "LesionTrackPoint",
    "MeasurementMethod",
    "RegionLesions",
    "Response",
    "ResponseCategory",
    "TimeToProgression",
    "Timepoint",
    "build_lesion_rows",
    "build_visit_rows",
    "follow_up",
]
