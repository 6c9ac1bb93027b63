"""Write a review as tidy CSV files. Each row names its patient, so files can be concatenated."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from twin.core.labels import REGIONS
from twin.core.tables import Cell, write_table
from twin.core.volume_distribution import FORECAST_REGIONS, REPORTED_QUANTILES
from twin.response import LESION_COLUMNS, VISIT_COLUMNS, build_lesion_rows, build_visit_rows
from twin.review.forecast_verification import ScoredForecast
from twin.review.review import Review
from twin.stores.schema.records import ForecastRecord

# One row's cells by column name. A missing key is written as an empty (unknown) cell.
CellsByColumn = Mapping[str, Cell]

_OBSERVATION_COLUMNS = (
    "visit",
    "day",
    "observer",
    *(f"{region}_ml" for region in REGIONS),
    "innovation",
    "partial",
)
_VOLUME_COLUMNS = tuple(dict.fromkeys((*_OBSERVATION_COLUMNS, *VISIT_COLUMNS, "evaluable")))
_QUALITY_COLUMNS = ("visit", "day", "check", "sequence", "outcome", "value", "message")
_TREATMENT_COLUMNS = ("kind", "day", "end_day", "note")
_FORECAST_COLUMNS = (
    *("forecast", "visit", "day", "days", "target_day"),
    *("region", "start_ml", *REPORTED_QUANTILES, "growth_chance"),
    *("scored_visit", "scored_days", "observed_ml", "scored_q10", "scored_q90", "position"),
    *("unforeseen_surgery", "calibration"),
    *("proxy_ml", "model", "trained_on", "assimilation", "tier", "caveats"),
)


def write_tables(output_directory: Path, review: Review) -> None:
    """Write `volumes.csv`, `lesions.csv`, `treatments.csv`, `forecasts.csv` and `quality.csv`."""
    summary = review.summary

    def write_csv(name: str, columns: Sequence[str], rows: Iterable[CellsByColumn]) -> None:
        cell_rows = ((summary.patient, *map(row.get, columns), summary.simulated) for row in rows)
        write_table(output_directory / f"{name}.csv", ("patient", *columns, "simulated"), cell_rows)

    write_csv("volumes", _VOLUME_COLUMNS, _iterate_volume_rows(review))
    write_csv(
        "lesions",
        LESION_COLUMNS,
        _key_rows_by_column(LESION_COLUMNS, build_lesion_rows(review.follow_up)),
    )
    write_csv("treatments", _TREATMENT_COLUMNS, map(asdict, summary.treatments))
    write_csv("forecasts", _FORECAST_COLUMNS, _iterate_forecast_rows(review))
    write_csv(
        "quality",
        _QUALITY_COLUMNS,
        (
            {"visit": visit.id, "day": visit.day} | finding.model_dump()
            for visit in summary.visits
            for finding in visit.quality
        ),
    )


def _key_rows_by_column(
    columns: Sequence[str], cell_rows: Iterable[Sequence[Cell]]
) -> list[dict[str, Cell]]:
    return [dict(zip(columns, cells, strict=True)) for cells in cell_rows]


def _iterate_volume_rows(review: Review) -> Iterator[CellsByColumn]:
    rows = _key_rows_by_column(VISIT_COLUMNS, build_visit_rows(review.follow_up))
    for visit, row in zip(review.summary.visits, rows, strict=True):
        yield row | visit.model_dump(include={"observer", "innovation", "partial", "evaluable"})


def _iterate_forecast_rows(review: Review) -> Iterator[CellsByColumn]:
    scores = {score.forecast: score for score in review.scored_forecasts}
    for forecast in review.summary.forecasts:
        for region in FORECAST_REGIONS:
            score = scores.get(forecast.id)
            yield _get_prediction_cells(forecast, region) | (
                _get_outcome_cells(score, region) if score else {}
            )


def _get_prediction_cells(forecast: ForecastRecord, region: str) -> dict[str, Cell]:
    interval_ml = forecast.intervals_ml[region]
    return {
        **forecast.model_dump(include=set(_FORECAST_COLUMNS)),
        **(interval_ml or {}),
        "forecast": forecast.id,
        "region": region,
        "start_ml": forecast.outlook.get_observed_ml(region) if interval_ml else None,
        "growth_chance": forecast.growth_chance[region],
        "caveats": " ".join(forecast.caveats),
    }


def _get_outcome_cells(score: ScoredForecast, region: str) -> dict[str, Cell]:
    outcome: dict[str, Cell] = {
        "scored_visit": score.visit,
        "scored_days": score.elapsed_days,
        "unforeseen_surgery": score.unforeseen_surgery,
    }
    if region_score := score.regions[region]:
        outcome |= {"observed_ml": region_score.observed_ml, "position": region_score.position}
        outcome |= {
            f"scored_{quantile}": region_score.interval_ml[quantile] for quantile in ("q10", "q90")
        }
    return outcome
