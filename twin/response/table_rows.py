"""Convert a `FollowUp` to rows for `twin.core.tables.write_table`. Unknown values are None."""

from twin.core.labels import REGIONS
from twin.response.assessment import GROWTH_RATE_REGIONS, FollowUp
from twin.response.types import Lesion

ResponseRow = tuple[str | float | None, ...]

_GROWTH_FIELDS = ("ml_per_day", "rate_per_day", "doubling_days", "halving_days")
_LESION_MEASURE_COLUMNS = (
    *("volume_ml", "longest_mm", "perpendicular_mm", "product_mm2", "measurable"),
    *("side", "x_mm", "y_mm", "z_mm", "slice"),
)

VISIT_COLUMNS = (
    *("visit", "day"),
    *(f"{region}_ml" for region in REGIONS),
    *(f"{region}_{measure}" for region in GROWTH_RATE_REGIONS for measure in _GROWTH_FIELDS),
    *("product_sum_mm2", "response", "preliminary", "reason", "baseline", "nadir"),
    *("days_to_progression", "progression_status"),
)
LESION_COLUMNS = (
    "visit",
    "day",
    "region",
    "lesion",
    "change",
    "related",
    "target",
    *_LESION_MEASURE_COLUMNS,
)


def build_visit_rows(follow_up: FollowUp) -> list[ResponseRow]:
    """Return one row of `VISIT_COLUMNS` per visit. Time to progression is in the baseline's row."""
    times = {time.baseline.id: (time.days, time.status) for time in follow_up.times_to_progression}
    rows = []
    for visit_index, (visit, response) in enumerate(
        zip(follow_up.visits, follow_up.responses, strict=True)
    ):
        growth = [follow_up.growth[region][visit_index] for region in GROWTH_RATE_REGIONS]
        rates = [
            getattr(growth_rate, measure) if growth_rate else None
            for growth_rate in growth
            for measure in _GROWTH_FIELDS
        ]
        rows.append(
            (
                *(visit.id, visit.day),
                *(visit.volumes_ml.get(region) for region in REGIONS),
                *(None if rate is None else float(f"{rate:.4g}") for rate in rates),
                *(response.product_sum_mm2, str(response.category), response.preliminary),
                *(response.reason, response.baseline, response.nadir),
                *times.get(visit.id, (None, None)),
            )
        )
    return rows


def build_lesion_rows(follow_up: FollowUp) -> list[ResponseRow]:
    """Return one row of `LESION_COLUMNS` per lesion and visit, and one when its track ends."""
    index_by_visit_id = {
        visit.id: visit_index for visit_index, visit in enumerate(follow_up.visits)
    }
    rows: list[ResponseRow] = []
    for visit_index, (visit, response) in enumerate(
        zip(follow_up.visits, follow_up.responses, strict=True)
    ):
        targets = {
            (index_by_visit_id[response.baseline or visit.id], name) for name in response.targets
        }
        for region, tracks in follow_up.lesion_tracks.items():
            rows += [
                (
                    *(visit.id, visit.day, region, point.name, str(point.change)),
                    " ".join(point.related),
                    bool(point.lineage & targets) if point.lesion else None,
                    *(
                        _get_lesion_measures(point.lesion)
                        if point.lesion
                        else [None] * len(_LESION_MEASURE_COLUMNS)
                    ),
                )
                for point in tracks[visit_index] or ()
            ]
    return rows


def _get_lesion_measures(lesion: Lesion) -> ResponseRow:
    return (
        *(lesion.volume_ml, lesion.longest.length_mm, lesion.perpendicular.length_mm),
        *(lesion.product_mm2, lesion.measurable, lesion.side),
        *(*lesion.centre_mm, lesion.slice_index),
    )
