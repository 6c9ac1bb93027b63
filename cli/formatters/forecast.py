"""Terminal output for a forecast and for its verification at a later visit."""

from typing import TYPE_CHECKING

from twin.cli.console import print_line
from twin.report.formatting import (
    format_count,
    format_interval,
    format_point_forecast,
    format_volume_ml,
)

if TYPE_CHECKING:
    from twin.review.forecast_verification import ScoredForecast
    from twin.stores.schema.records import ForecastRecord

_REGION_TITLES = {"enhancing": "Enhancing tumour", "whole": "Whole tumour"}


def print_forecast(patient: str, *forecasts: ForecastRecord, verbose: bool = False) -> None:
    """Print each region's median volume and 80% interval, then the provenance and the caveats.

    Args:
        patient: The patient ID.
        *forecasts: One forecast for each horizon, all from the same visit.
        verbose: Also print the growth probabilities, the point forecast and the proxy volumes.
    """
    last = forecasts[-1]
    origin_day = "undated" if last.day is None else f"day {last.day}"
    print_line(f"Forecast for {patient} from visit {last.visit} ({origin_day}).")
    for forecast in forecasts:
        target_day = "" if forecast.target_day is None else f" (day {forecast.target_day})"
        print_line(f"In {format_count(forecast.days, 'day')}{target_day}:")
        for region in forecast.intervals_ml:
            print_line(f"  {_REGION_TITLES[region]}: {_format_region_forecast(forecast, region)}.")
        if verbose:
            _print_forecast_details(forecast)
        print_line(f"  Tier: {forecast.tier}. {forecast.reason}")
    preset = f" ({last.preset})" if last.preset else ""
    training_data = f" Trained on: {last.trained_on}." if last.trained_on else ""
    print_line(f"Model: {last.model}{preset} with {last.assimilation}.{training_data}")
    print_line(f"The intervals were fitted on {last.calibration}.")
    for caveat in dict.fromkeys(caveat for forecast in forecasts for caveat in forecast.caveats):
        print_line(f"Caution: {caveat}")


def _format_region_forecast(forecast: ForecastRecord, region: str) -> str:
    interval_ml = forecast.intervals_ml[region]
    if interval_ml is None:
        return "no forecast, because its current volume is unknown"
    return (
        f"median {format_volume_ml(interval_ml['q50'])} mL, "
        f"80% interval {format_interval(interval_ml)} mL "
        f"(now {format_volume_ml(forecast.outlook.get_observed_ml(region))} mL)"
    )


def _print_forecast_details(forecast: ForecastRecord) -> None:
    if probabilities := [
        f"{region} {probability:.0%}"
        for region, probability in forecast.growth_chance.items()
        if probability is not None
    ]:
        print_line(
            f"  Probability of growth by at least 40% and 0.5 mL: {', '.join(probabilities)}."
        )
    print_line(f"  {format_point_forecast(forecast)}")
    print_line(
        f"  Proxy volume: {forecast.observed_proxy_ml:.1f} mL observed, "
        f"{forecast.proxy_ml:.1f} mL in the point forecast, "
        f"{forecast.expected_proxy_ml:.1f} mL in the expected map."
    )


def print_forecast_score(score: ScoredForecast) -> None:
    """Print how a newly ingested visit's volumes compare with an earlier forecast's intervals."""
    subject = f"The {score.days}-day forecast from visit {score.from_visit}"
    outcomes = [
        f"{region} {format_volume_ml(region_score.observed_ml)} mL is "
        f"{region_score.position} its 80% "
        f"interval of {format_interval(region_score.interval_ml)} mL"
        for region, region_score in score.regions.items()
        if region_score
    ]
    if score.elapsed_days is None:
        print_line(f"{subject} cannot be scored until both visits have a day.")
    elif not outcomes:
        print_line(f"{subject} cannot be scored: no volume is known at both visits.")
    else:
        evaluation_note = (
            ""
            if score.elapsed_days == score.days
            else f", evaluated at {format_count(score.elapsed_days, 'day')}"
        )
        print_line(f"{subject}{evaluation_note}: {'; '.join(outcomes)}.")
        if score.unforeseen_surgery:
            print_line(
                "The forecast did not account for the surgery or new cavity between the two visits."
            )
