"""Formatting of names and numbers, shared by the terminal output and the HTML pages."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twin.report.replay_summary import MethodGains, MethodSummary, VolumeSummary
    from twin.stores.schema.records import ForecastRecord, VisitSummary

METRIC_TITLES = {
    "rmse": "RMSE",
    "brier": "Brier score",
    "dice_02": "Dice at 0.2",
    "dice_05": "Dice at 0.5",
    "fp_02": "FP at 0.2",
    "fn_02": "FN at 0.2",
}
NO_VOLUMES_MESSAGE = (
    "No volume is known at two consecutive dated visits, so no interval was scored."
)
VOLUME_SCORE_HEADERS = (
    *("Region", "Pairs", "In 50%", "In 80%", "In 90%"),
    *("Quantile score", "Persistence score", "Gain", "Verdict"),
)


def format_method_cells(means: MethodSummary) -> list[str]:
    """Return a method's mean of each metric, with the standard deviation over seeds if any."""
    cells = []
    for metric in METRIC_TITLES:
        format_spec = {"fp_02": ",.0f", "fn_02": ",.0f", "brier": ".5f"}.get(metric, ".4f")
        seed_deviation = (
            f" +/- {getattr(means.seed_sd, metric):{format_spec}}" if means.seed_sd else ""
        )
        cells.append(f"{getattr(means, metric):{format_spec}}{seed_deviation}")
    return cells


def format_volume_score_rows(volumes: VolumeSummary) -> list[list[str]]:
    """Return one row for each scored region, in the order of `VOLUME_SCORE_HEADERS`."""
    return [
        [
            *(region, str(scores.pairs)),
            *(f"{fraction:.1%}" for fraction in scores.coverage.values()),
            *(f"{scores.quantile_score:.4f}", f"{scores.persistence_quantile_score:.4f}"),
            *(format_gain(scores.gain), scores.verdict),
        ]
        for region, scores in volumes.regions.items()
        if scores
    ]


def format_gains_note(gains: Mapping[str, MethodGains]) -> str:
    """Return a sentence with each method's relative error reduction over persistence."""
    parts = (
        f"{method} {format_gain(gain.rmse)} in RMSE and {format_gain(gain.brier)} in Brier score"
        for method, gain in gains.items()
    )
    return f"Gain over persistence: {'; '.join(parts)}."


def format_calibration_note(volumes: VolumeSummary) -> str:
    """Return sentences that state which data the volume intervals were fitted on."""
    note = f"The intervals were fitted on {volumes.fitted_on}."
    if held_out_count := volumes.held_out_patients:
        note += (
            f" That cohort includes {held_out_count} of these patients; "
            "each was held out of its own fit."
        )
    if operation_count := volumes.operations:
        note += (
            f" Unlike persistence, they account for {format_count(operation_count, 'operation')}."
        )
    return note


def format_point_forecast(record: ForecastRecord) -> str:
    """Return a sentence with the point forecast's volume and its position in the 80% interval."""
    from twin.core.volume_distribution import classify_against_interval

    for region, volume_ml in record.point_ml.items():
        if interval_ml := record.intervals_ml[region]:
            return (
                f"Point forecast: {format_volume_ml(volume_ml)} mL {region} tumour "
                f"({classify_against_interval(volume_ml, interval_ml)} the 80% interval)."
            )
    return "The point forecast covers the known classes only, and has no uncertainty estimate."


def format_interval(interval_ml: dict[str, float] | None) -> str | None:
    """Return the 80% interval (`q10` to `q90`) without its unit, or None if it is unknown."""
    if interval_ml is None:
        return None
    return f"{format_volume_ml(interval_ml['q10'])} to {format_volume_ml(interval_ml['q90'])}"


def format_volume_ml(volume_ml: float) -> str:
    """Return `volume_ml` without its unit, to two decimals below 1 mL and otherwise to one."""
    return f"{volume_ml:.2f}" if 0 < volume_ml < 1 else f"{volume_ml:.1f}"


def format_gain(fraction: float | None) -> str:
    """Return `fraction` as a signed percentage, or a dash if it is None."""
    return "-" if fraction is None else f"{fraction:+.1%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which takes an s unless `count` is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_quality_status(visit: VisitSummary) -> str:
    """Return "not evaluable", "warning", "passed", or "unchecked" if `visit` has no findings."""
    if not visit.evaluable:
        return "not evaluable"
    if any(finding.outcome == "warning" for finding in visit.quality):
        return "warning"
    return "passed" if visit.quality else "unchecked"
