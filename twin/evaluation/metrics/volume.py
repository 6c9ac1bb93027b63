"""Volume forecasts for each pair of consecutive visits, and their coverage and scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from twin.core.volume_distribution import (
    FORECAST_REGIONS,
    REPORTED_QUANTILES,
    compute_growth_threshold_ml,
    to_log_volume,
)
from twin.evaluation.jobs.selection import PatientRow, PatientVolumes, tabulate_rows
from twin.evaluation.statistics import classify_difference, compute_bootstrap_interval
from twin.forecasters.uncertainty.calibration import Calibration
from twin.report.replay_summary import (
    GrowthScores,
    RegionVolumeScores,
    ReliabilityPoint,
    VolumeSummary,
)

VOLUME_FORECAST_COLUMNS = (
    *("patient", "day", "target_day", "region", "observed_ml", *REPORTED_QUANTILES),
    *("latest_ml", "growth_chance", "surgery", "held_out"),
)
COVERAGE_INTERVALS = {"50": ("q25", "q75"), "80": ("q10", "q90"), "90": ("q05", "q95")}
_REPORTED_LEVELS = np.array(list(REPORTED_QUANTILES.values()))


@dataclass(frozen=True)
class VolumeForecastRow:
    """One region's volume forecast from the visit on `day` to the next, on `target_day`.

    Attributes:
        observed_ml: The volume on `target_day`.
        q05: The 5% quantile of the forecast, in mL, and likewise up to `q95`.
        latest_ml: The volume on `day`.
        growth_chance: The forecast probability of growth by at least 40% and 0.5 mL.
        surgery: Whether the forecast includes an operation.
        held_out: Whether the patient is in the calibration's cohort, and so is forecast by a fit
            without them.
    """

    day: int | None
    target_day: int | None
    region: str
    observed_ml: float
    q05: float
    q10: float
    q25: float
    q50: float
    q75: float
    q90: float
    q95: float
    latest_ml: float | None
    growth_chance: float | None
    surgery: bool
    held_out: bool


def forecast_cohort_volumes(
    patients: Sequence[PatientVolumes], calibration: Calibration
) -> list[PatientRow[VolumeForecastRow]]:
    """Forecast each region's volume for every two consecutive dated visits of `patients`."""
    return [
        PatientRow(patient.id, patient.person, row)
        for patient in patients
        for row in _forecast_patient_volumes(patient, calibration)
    ]


def summarize_volume_forecasts(
    forecasts: Sequence[PatientRow[VolumeForecastRow]], calibration: Calibration, seed: int
) -> VolumeSummary:
    """Score the `forecasts` that `calibration` made. `seed` fixes the bootstrap."""
    by_region = {
        region: [forecast for forecast in forecasts if forecast.row.region == region]
        for region in FORECAST_REGIONS
    }
    return VolumeSummary(
        patients=len({forecast.patient for forecast in forecasts}),
        held_out_patients=len(
            {forecast.patient for forecast in forecasts if forecast.row.held_out}
        ),
        operations=len(
            {(forecast.patient, forecast.row.day) for forecast in forecasts if forecast.row.surgery}
        ),
        fitted_on=calibration.fitted_on,
        calibration=dict(calibration.regions),
        regions={
            region: _score_region_forecasts(tabulate_rows(rows), seed) if rows else None
            for region, rows in by_region.items()
        },
    )


def _forecast_patient_volumes(
    patient: PatientVolumes, calibration: Calibration
) -> Iterator[VolumeForecastRow]:
    held_out, held_out_calibration = (
        calibration.was_fitted_on(patient.series),
        calibration.exclude_patient(patient.series),
    )
    for history, days, target in patient.series.iterate_visit_pairs():
        if target.day in patient.repeated_days:
            continue
        distribution = held_out_calibration.predict_distribution(history)
        for region in FORECAST_REGIONS:
            interval_ml, observed_ml = (
                distribution.compute_interval_ml(region, days),
                target.volumes_ml[region],
            )
            if interval_ml is not None and observed_ml is not None:
                yield VolumeForecastRow(
                    day=history.visits[-1].day,
                    target_day=target.day,
                    region=region,
                    observed_ml=observed_ml,
                    **interval_ml,
                    latest_ml=distribution.get_observed_ml(region),
                    growth_chance=distribution.compute_growth_probability(region, days),
                    surgery=distribution.has_surgery_within(days),
                    held_out=held_out,
                )


def _score_region_forecasts(rows: pd.DataFrame, seed: int) -> RegionVolumeScores:
    observed_ml = rows["observed_ml"]
    observed_log, latest_log = (
        to_log_volume(rows[column].to_numpy(float)) for column in ("observed_ml", "latest_ml")
    )
    model_losses = _compute_pinball_loss(
        to_log_volume(rows[list(REPORTED_QUANTILES)].to_numpy(float)), observed_log
    )
    # The baseline uses the offsets that are optimal in-sample, which favours persistence.
    offsets = np.quantile(observed_log - latest_log, _REPORTED_LEVELS, method="inverted_cdf")
    persistence_losses = _compute_pinball_loss(
        np.maximum(latest_log[:, None] + offsets, to_log_volume(0)), observed_log
    )
    interval = compute_bootstrap_interval(
        model_losses - persistence_losses, rows["person"].to_numpy(), seed=seed
    )
    growth_outcomes = (observed_ml >= rows["latest_ml"].map(compute_growth_threshold_ml)).to_numpy(
        float
    )
    return RegionVolumeScores(
        pairs=len(rows),
        patients=rows["patient"].nunique(),
        coverage={
            percent: float(observed_ml.between(rows[low], rows[high]).mean())
            for percent, (low, high) in COVERAGE_INTERVALS.items()
        },
        quantile_score=float(model_losses.mean()),
        persistence_quantile_score=float(persistence_losses.mean()),
        gain=float(1 - model_losses.mean() / persistence_losses.mean())
        if persistence_losses.mean() > 1e-9
        else None,
        difference_interval=interval,
        verdict=classify_difference(
            model_losses - persistence_losses, interval, lower_is_better=True
        ),
        reliability=[
            ReliabilityPoint(
                level=level,
                below=float((observed_ml < rows[name]).mean()),
                at_or_below=float((observed_ml <= rows[name]).mean()),
            )
            for name, level in REPORTED_QUANTILES.items()
        ],
        growth=GrowthScores(
            mean_chance=float(rows["growth_chance"].mean()),
            share=float(growth_outcomes.mean()),
            brier=float(np.square(rows["growth_chance"] - growth_outcomes).mean()),
            constant_brier=float(growth_outcomes.var()),
        ),
    )


def _compute_pinball_loss(quantiles: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the mean pinball loss per pair, for `quantiles` of shape (pairs, levels)."""
    errors = observed[:, None] - quantiles
    return np.maximum(_REPORTED_LEVELS * errors, (_REPORTED_LEVELS - 1) * errors).mean(axis=1)
