"""Reader of volume tables: cohorts without images, used for volume forecasts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twin.cohort.readers.cell_parsers import (
    CellError,
    DateParser,
    is_missing_value,
    parse_day_cell,
    parse_volume_cell,
)
from twin.cohort.readers.patients import sort_treatments
from twin.cohort.types import CohortPatient, Problem, VolumeRow
from twin.core.surgery import locate_surgeries
from twin.core.tables import TableRow, normalize_column_name
from twin.core.treatment import Treatment
from twin.core.volume_distribution import FORECAST_REGIONS
from twin.core.volume_series import Measurement, VolumeSeries

VOLUME_TABLE_LAYOUT = "volumes"
_REGION_ALIASES = {"enhancing": ("enhancing", "et"), "whole": ("whole", "wt")}
VOLUME_TABLE_COLUMNS = {
    **{
        f"{region}_ml": tuple(
            f"{name}{tumour}{volume}_{unit}"
            for name in names
            for tumour in ("", "_tumour", "_tumor")
            for volume in ("", "_volume")
            for unit in ("ml", "cc", "cm3")
        )
        for region, names in _REGION_ALIASES.items()
    },
    "rating": (),
}
ROUNDING_TOLERANCE_ML = 0.05
_SUMMARY_ROW_LABELS = ("total", "grand_total", "sum", "mean", "average", "median")


def has_volumes(row: TableRow) -> bool:
    """Return whether `row` has a volume for at least one region."""
    return not all(is_missing_value(row[f"{region}_ml"]) for region in FORECAST_REGIONS)


def read_measurements(
    rows: Sequence[TableRow], table_path: Path, date_parser: DateParser, problems: list[Problem]
) -> list[tuple[str, VolumeRow]]:
    """Return one patient's visits as (name, row) pairs. Append excluded rows to `problems`.

    Only the ratings Pre-Op, which excludes a row, and Post-Op are interpreted.
    """
    sessions: list[tuple[str, VolumeRow]] = []
    for row_number, row in enumerate(rows, start=1):
        name = row["visit"] or f"visit-{row_number}"
        is_footnote = not any(cell for column, cell in row.items() if column != "patient")
        if is_footnote or normalize_column_name(row["patient"]) in _SUMMARY_ROW_LABELS:
            message = f"{row.location} is a summary row or a footnote, so it is excluded."
            problems.append(Problem(None, None, "summary-row", message))
            continue
        rating = normalize_column_name(row["rating"]).replace("_", "")
        if rating == "preop":
            message = f"{row.location} is rated Pre-Op, so it is excluded."
            problems.append(Problem(row["patient"], name, "pre-operative", message))
            continue
        try:
            day, date, volumes_ml = (
                parse_day_cell(row, "day"),
                date_parser(row, "date"),
                _parse_volumes_ml(row),
            )
        except CellError as error:
            problems.append(
                Problem(row["patient"], name, error.reason, f"{error} The row is excluded.")
            )
            continue
        sessions.append((name, VolumeRow(table_path, day, date, volumes_ml, rating == "postop")))
    return sessions


def add_implied_surgeries(patient: CohortPatient) -> CohortPatient:
    """Return `patient` with a recorded operation before each Post-Op row.

    Such a row follows surgery on its own day. If no record lies between it and the row before,
    an operation is added on its day.
    """
    visits = get_volume_series(patient).keep_last_visit_per_day().visits
    postoperative_days = {v.day for v in visits if v.after_surgery and v.day is not None}
    treatments = tuple(
        replace(treatment, same_day_scan="postoperative")
        if treatment.kind == "surgery" and treatment.day in postoperative_days
        else treatment
        for treatment in patient.treatments
    )
    dated_visits = [Measurement(v.day, v.volumes_ml) for v in visits if v.day is not None]
    explained_indices = {
        surgery.next_visit_index for surgery in locate_surgeries(dated_visits, treatments)
    }
    implied_surgeries = (
        Treatment("surgery", visit.day, same_day_scan="postoperative")
        for index, visit in enumerate(dated_visits)
        if visit.day in postoperative_days and index not in explained_indices
    )
    return replace(patient, treatments=sort_treatments((*treatments, *implied_surgeries)))


def get_volume_series(patient: CohortPatient) -> VolumeSeries:
    """Return the volume rows and the treatments of `patient` as a series."""
    visits = [visit.input for visit in patient.visits if isinstance(visit.input, VolumeRow)]
    measurements = (Measurement(v.day, v.volumes_ml, v.after_surgery) for v in visits)
    return VolumeSeries(tuple(measurements), patient.treatments)


def _parse_volumes_ml(row: TableRow) -> dict[str, float | None]:
    enhancing_ml, whole_ml = (
        parse_volume_cell(row, "enhancing_ml"),
        parse_volume_cell(row, "whole_ml"),
    )
    if (
        enhancing_ml is not None
        and whole_ml is not None
        and enhancing_ml > whole_ml + ROUNDING_TOLERANCE_ML
    ):
        detail = f"exceeds whole_ml ({whole_ml:g} mL). Check both columns."
        raise CellError(row, "enhancing_ml", detail)
    return {"enhancing": enhancing_ml, "whole": whole_ml}
