"""Replay of a cohort, which scores each forecast method against persistence."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from twin.assimilation.oasa import OasaRule
from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.readers import volume_table
from twin.cohort.types import Cohort
from twin.cohort.workers import Workers
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.engine.plugins import MODEL_REGISTRY, PluginSpec, get_model_info
from twin.evaluation.example_triplet import select_median_example
from twin.evaluation.jobs.selection import EvaluationResult, tabulate_rows
from twin.evaluation.jobs.triplet import ReplayJob
from twin.evaluation.jobs.volume import VolumeJob
from twin.evaluation.metrics.forecast import FORECAST_METRICS
from twin.evaluation.metrics.volume import (
    VOLUME_FORECAST_COLUMNS,
    forecast_cohort_volumes,
    summarize_volume_forecasts,
)
from twin.evaluation.output_files import CACHE_DIRECTORY_NAME, write_json, write_rows
from twin.evaluation.protocol import DEFAULT_PROTOCOL, EvaluationProtocol
from twin.evaluation.rows import ForecastRow
from twin.evaluation.summary import summarize_triplets
from twin.forecasters.uncertainty.calibration import Calibration
from twin.report.pages.replay import render_replay_page
from twin.report.plots.replay import TrajectoryPoint
from twin.report.replay_summary import ModelSummary, ProtocolSummary, ReplaySummary, TripletSummary
from twin.stores.output_directory import stage_output_directory
from twin.stores.schema.records import ModelRecord

METRICS_COLUMNS = (
    *("patient", "day", "target_day", "method", *FORECAST_METRICS),
    *("seed", "first_day", "new_treatment", "trajectory", "both_empty_02", "both_empty_05"),
    *("tier", "innovation", "change_burden"),
)


def replay(
    cohort: Cohort,
    out: Path,
    *,
    protocol: EvaluationProtocol = DEFAULT_PROTOCOL,
    models: Sequence[PluginSpec] = (),
    observer: PluginSpec | None = None,
    labels: str | None = None,
    rule: Path | None = None,
    calibration: Path | None = None,
    include_training: bool = False,
    seed: int = 0,
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> ReplaySummary:
    """Score forecasts on `cohort`, and return the content of `summary.json`.

    Args:
        cohort: The patients. A table of volumes gives volume forecasts only.
        out: The directory for `metrics.csv`, `volume_forecasts.csv`, `summary.json`,
            `report.html` and the job files from which a second run resumes.
        protocol: The split, the scored region and the unit of the bootstrap.
        models: Process models, averaged as the seeds of one experiment. Default: SegMamba.
        observer: Labels every visit. By default, a supplied mask is used.
        labels: The label scheme of the masks.
        rule: A `rule.json`. Default: the OASA paper's rule.
        calibration: A `calibration.json`. Default: the shipped one.
        include_training: Also score patients that a model or the rule was fitted on.
        seed: The seed of the bootstrap.
        workers: Where the patients are processed.
        progress: Receives a message for each step.

    Raises:
        InputError: If an option is invalid for `cohort`, or `out` cannot be used.
        StoreError: If a result cannot be written.
    """
    labels, volume_calibration = (
        resolve_label_scheme(cohort, labels),
        Calibration.load_or_default(calibration),
    )
    result: EvaluationResult[ForecastRow]
    if cohort.layout == volume_table.VOLUME_TABLE_LAYOUT:
        if models or observer or rule:
            raise InputError(
                "A volume table has no maps to forecast. Omit --model, --observer and --rule."
            )
        job = None
        result = VolumeJob(None, None).evaluate_cohort(
            cohort, protocol.split, out / CACHE_DIRECTORY_NAME, workers, progress
        )
    else:
        job = ReplayJob.from_specs(
            protocol, models, observer, labels, OasaRule.load_or_default(rule), volume_calibration
        )
        result = job.evaluate_cohort(
            cohort,
            out / CACHE_DIRECTORY_NAME,
            include_training=include_training,
            workers=workers,
            progress=progress,
        )
    progress("Writing the report")
    forecasts = forecast_cohort_volumes(result.patient_volumes, volume_calibration)
    summary = ReplaySummary(
        protocol=ProtocolSummary(**asdict(protocol), include_training=include_training, seed=seed),
        models=[_summarize_model(model) for model in job.models] if job else [],
        rule=job.rule if job else None,
        **dict(summarize_triplets(result.rows, protocol, seed) if job else TripletSummary()),
        volumes=summarize_volume_forecasts(forecasts, volume_calibration, seed),
        **dict(result.summarize_cohort(cohort)),
    )
    trajectory_points = [
        TrajectoryPoint(r.row.first_change, r.row.second_change, r.row.dice_02)
        for r in result.rows
        if r.row.method == "persistence" and r.row.seed == 0
    ]
    with stage_output_directory(out) as directory:
        write_rows(directory / "metrics.csv", tabulate_rows(result.rows), METRICS_COLUMNS)
        write_rows(
            directory / "volume_forecasts.csv", tabulate_rows(forecasts), VOLUME_FORECAST_COLUMNS
        )
        write_json(directory / "summary.json", summary.to_json_document())
        page = render_replay_page(summary, trajectory_points, select_median_example(result.rows))
        (directory / "report.html").write_text(page, encoding="utf-8")
    return summary


def _summarize_model(model: ModelRecord) -> ModelSummary:
    info = get_model_info(MODEL_REGISTRY.load_plugin(model))
    return ModelSummary(
        name=model.name,
        preset=info.preset,
        trained_on=info.trained_on,
        fingerprint=info.fingerprint,
    )
