"""Plots of volumes: a patient's history and fan chart, and a cohort's reliability."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twin.core.treatment import Treatment
from twin.core.volume_distribution import FORECAST_REGIONS, REPORTED_QUANTILES
from twin.core.volume_series import VolumeSeries
from twin.review.forecast_verification import build_volume_series
from twin.review.review import Review
from twin.stores.schema.records import ForecastRecord

if TYPE_CHECKING:
    from twin.report.replay_summary import RegionVolumeScores


REGION_COLOURS = {"enhancing": "#E69F00", "whole": "#009E73"}
INTERVAL_BANDS = {("q10", "q90"): "80%", ("q25", "q75"): "50%"}

FORECAST_COLOUR, TREATMENT_COLOUR = "#0072B2", "#555555"


def draw_fan_chart(
    panel: Axes,
    region: str,
    series: VolumeSeries,
    records: Sequence[ForecastRecord],
    foreground_colour: str = "black",
) -> None:
    """Draw a region's observed volumes and its intervals up to the horizon of `records[-1]`."""
    last, colour = records[-1], REGION_COLOURS[region]
    if last.intervals_ml[region] is None:
        panel.set_axis_off()
        panel.text(
            0.5, 0.5, f"The {region} volume is unknown", color=foreground_colour, ha="center"
        )
        return
    origin_day = last.day or 0
    days = np.unique(np.linspace(0, last.days, 200).round().astype(int))
    intervals = [last.outlook.compute_interval_ml(region, day) or {} for day in days.tolist()]
    curves = {name: [interval[name] for interval in intervals] for name in REPORTED_QUANTILES}
    for layer_count, ((low, high), label) in enumerate(INTERVAL_BANDS.items(), start=1):
        bounds = origin_day + days, curves[low], curves[high]
        panel.fill_between(*bounds, color=colour, alpha=0.3 * layer_count, linewidth=0, label=label)
    panel.plot(
        origin_day + days, curves["q50"], "--", color=foreground_colour, linewidth=1, label="median"
    )
    dated_visits = series.visits[:-1] if last.day is not None else ()
    observed = [
        (visit.day, volume_ml)
        for visit in dated_visits
        if None not in (visit.day, volume_ml := visit.volumes_ml[region])
    ]
    observed.append((origin_day, last.outlook.get_observed_ml(region)))
    panel.plot(
        *zip(*observed, strict=True), "o-", color=foreground_colour, markersize=4, label="observed"
    )
    points = [
        (origin_day + record.days, record.point_ml[region])
        for record in records
        if region in record.point_ml
    ]
    if points:
        panel.plot(*zip(*points, strict=True), "D", color="#56B4E9", label="point forecast")
    panel.set_ylim(bottom=0)
    panel.set_xlabel(
        "Day" if last.day is not None else "Days after the latest visit", color=foreground_colour
    )
    panel.set_ylabel(f"{region.capitalize()} volume, mL", color=foreground_colour)
    panel.set_facecolor("none")
    panel.tick_params(colors=foreground_colour, labelsize=8)
    panel.spines[["left", "bottom"]].set_color(foreground_colour)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, labelcolor=foreground_colour, fontsize=8, loc="upper left", ncols=2)


def plot_reliability(regions: Mapping[str, RegionVolumeScores | None]) -> Figure:
    """Plot each region's observed quantile coverage against the nominal level."""
    figure = Figure((5, 4.4), layout="constrained")
    panel = figure.subplots()
    panel.plot((0, 1), (0, 1), color="#666666", linewidth=0.8)
    for (region, scores), marker in zip(regions.items(), "os", strict=True):
        if scores:
            points = [(point.level, point.below, point.at_or_below) for point in scores.reliability]
            levels, low, high = np.array(points).T
            bars = levels, (low + high) / 2, (high - low) / 2
            panel.errorbar(
                *bars, color=REGION_COLOURS[region], marker=marker, label=region, capsize=2
            )
    panel.set(xlabel="Nominal quantile level", ylabel="Fraction of volumes below the quantile")
    panel.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    panel.legend(frameon=False)
    return figure


def plot_volume_history(review: Review, forecast: ForecastRecord | None) -> Figure | None:
    """Plot volumes, treatments and the latest visit's `forecast`. None if no volume is dated."""
    summary = review.summary
    dated_visits = [visit for visit in summary.visits if visit.day is not None]
    regions = [
        region
        for region in FORECAST_REGIONS
        if any(visit.volumes_ml[region] is not None for visit in dated_visits)
    ]
    if not regions:
        return None
    kinds = list(dict.fromkeys(treatment.kind for treatment in summary.treatments))
    heights = [2.2] * len(regions) + [0.1 + 0.22 * len(kinds)] * bool(kinds)
    figure = Figure((9, sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    series = build_volume_series(summary.visits, summary.treatments)
    for panel, region in zip(panels, regions, strict=False):
        _draw_past_forecasts(panel, review, region)
        if forecast and forecast.day is not None and forecast.intervals_ml[region]:
            draw_fan_chart(panel, region, series, [forecast])
        else:
            observed = [
                (visit.day, volume_ml)
                for visit in dated_visits
                if (volume_ml := visit.volumes_ml[region]) is not None
            ]
            panel.plot(*zip(*observed, strict=True), "ko-", markersize=4, label="observed")
        panel.set(xlabel="", ylabel=f"{region.capitalize()}, mL")
        panel.set_ylim(0, max(panel.get_ylim()[1], 1))
        panel.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
        panel.spines[["top", "right"]].set_visible(False)
    if kinds:
        _draw_treatments(panels[-1], summary.treatments, kinds)
    panels[-1].set_xlabel("Day")
    return figure


def _draw_past_forecasts(panel: Axes, review: Review, region: str) -> None:
    days = {visit.id: visit.day for visit in review.summary.visits if visit.day is not None}
    scores = [
        (days[score.visit], region_score)
        for score in review.scored_forecasts
        if (region_score := score.regions[region])
    ]
    if scores:
        score_days = [day for day, _ in scores]
        low, median, high = (
            [score.interval_ml[quantile] for _, score in scores]
            for quantile in ("q10", "q50", "q90")
        )
        label = "earlier forecast, 80%"
        panel.vlines(score_days, low, high, FORECAST_COLOUR, label=label, alpha=0.35, linewidth=6)
        panel.plot(score_days, median, "_", color=FORECAST_COLOUR, markersize=10)


def _draw_treatments(panel: Axes, treatments: Sequence[Treatment], kinds: list[str]) -> None:
    for treatment in treatments:
        row = kinds.index(treatment.kind)
        if treatment.end_day is not None:
            panel.hlines(row, treatment.day, treatment.end_day, TREATMENT_COLOUR, linewidth=5)
        marker = "v" if treatment.end_day is None else "|"
        panel.plot(treatment.day, row, marker, color=TREATMENT_COLOUR)
    panel.set_yticks(range(len(kinds)), kinds, fontsize=8)
    panel.set_ylim(len(kinds) - 0.4, -0.6)
    panel.tick_params(left=False)
    panel.spines[["top", "right", "left"]].set_visible(False)
