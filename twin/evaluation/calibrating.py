"""Fit the volume intervals to a cohort."""

from pathlib import Path

from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.types import Cohort
from twin.cohort.workers import Workers
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.volume_distribution import FORECAST_REGIONS
from twin.core.volume_series import VolumeSeries
from twin.engine.plugins import OBSERVER_REGISTRY, PluginSpec
from twin.evaluation.jobs.selection import Split
from twin.evaluation.jobs.volume import VolumeJob
from twin.evaluation.metrics.volume import forecast_cohort_volumes, summarize_volume_forecasts
from twin.evaluation.output_files import CACHE_DIRECTORY_NAME, write_json
from twin.forecasters.uncertainty.calibration import Calibration
from twin.forecasters.uncertainty.fitting import MIN_PAIR_COUNT, MIN_PATIENT_COUNT, fit_region
from twin.report.replay_summary import CohortSummary, VolumeSummary
from twin.stores.output_directory import stage_output_directory


class CalibrationSummary(CohortSummary):
    """The content of validation.json.

    Attributes:
        refitted: The regions that had enough volumes. The others keep the shipped model.
        volumes: The cross-validated scores of the new calibration.
        shipped: The scores of the shipped calibration on the same pairs of visits.
    """

    refitted: list[str]
    volumes: VolumeSummary
    shipped: VolumeSummary


def calibrate(
    cohort: Cohort,
    out: Path,
    *,
    name: str,
    credit: str | None = None,
    split: Split = "all",
    observer: PluginSpec | None = None,
    labels: str | None = None,
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> CalibrationSummary:
    """Fit the volume intervals to `cohort`, and return the content of `validation.json`.

    Args:
        cohort: The patients, or a table of their volumes.
        out: The directory for `calibration.json`, `validation.json` and the job files.
        name: What forecasts call the cohort.
        credit: The attribution of the data.
        split: The patients to fit on.
        observer: Labels every visit. By default, a supplied mask is used.
        labels: The label scheme of the masks.
        workers: Where the patients are processed.
        progress: Receives a message for each step.

    Raises:
        InputError: If no region has enough volumes, an option is invalid, or `out` cannot be used.
        StoreError: If a result cannot be written.
    """
    job = VolumeJob(
        OBSERVER_REGISTRY.resolve_spec(observer) if observer else None,
        resolve_label_scheme(cohort, labels),
    )
    result = job.evaluate_cohort(cohort, split, out / CACHE_DIRECTORY_NAME, workers, progress)
    progress("Fitting")
    series_by_person: dict[str, list[VolumeSeries]] = {}
    for patient in result.patient_volumes:
        series_by_person.setdefault(patient.person, []).append(patient.series)
    name = f"{name} (simulated)" if cohort.simulated else name
    fits = {
        region: fit
        for region in FORECAST_REGIONS
        if (fit := fit_region(series_by_person, region, name=name, credit=credit))
    }
    if not fits:
        failures = [*cohort.failures, *result.failures]
        raise InputError(
            f"{name} is too small to calibrate on: a region requires {MIN_PAIR_COUNT} pairs of "
            f"consecutive dated visits whose volumes differ, from {MIN_PATIENT_COUNT} patients. "
            "`twin replay` tests the shipped intervals on a cohort of any size."
            + (f" {failures[0].message}" if failures else "")
        )
    shipped_calibration = Calibration.load_or_default()
    calibration = shipped_calibration.model_copy(update=fits)
    new_scores, shipped_scores = (
        summarize_volume_forecasts(
            forecast_cohort_volumes(result.patient_volumes, candidate), candidate, seed=0
        )
        for candidate in (calibration, shipped_calibration)
    )
    summary = CalibrationSummary(
        refitted=list(fits),
        volumes=new_scores,
        shipped=shipped_scores,
        **dict(result.summarize_cohort(cohort)),
    )
    with stage_output_directory(out) as directory:
        write_json(directory / "calibration.json", calibration.model_dump(mode="json"))
        write_json(directory / "validation.json", summary.to_json_document())
    return summary
