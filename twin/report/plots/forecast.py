"""Figures of a single forecast and of a trajectory of forecasts."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from twin.core.scan import Observation
from twin.core.volume_distribution import FORECAST_REGIONS, SUPPORT_THRESHOLD
from twin.core.volume_series import VolumeSeries
from twin.report.formatting import format_point_forecast
from twin.report.plots.slices import (
    MIN_DISPLAYED_PROXY,
    AxialSlice,
    add_colour_bar,
    add_heading_and_legend,
    create_dark_figure,
    set_title,
)
from twin.report.plots.volumes import draw_fan_chart
from twin.stores.schema.records import ForecastRecord

MIN_DISPLAYED_PROBABILITY = 0.05
CAVEAT_LINE_INCHES = 0.25
RESEARCH_NOTICE = "Research software, not a medical device."


class PlottableForecast(Protocol):
    """The attributes of an issued forecast that the figures read."""

    @property
    def record(self) -> ForecastRecord: ...
    @property
    def maps(self) -> dict[str, np.ndarray]: ...
    @property
    def latest_observation(self) -> Observation: ...
    @property
    def series(self) -> VolumeSeries: ...


def plot_forecast(forecast: PlottableForecast) -> Figure:
    """Plot the latest visit and the forecast maps in one axial slice, above the fan charts."""
    record, maps, observation = forecast.record, forecast.maps, forecast.latest_observation
    axial_slice = AxialSlice(observation, maps["proxy"])
    figure, panels = _create_forecast_figure(6, axial_slice, [forecast])
    labels_panel, observed_panel, point_panel, expected_panel, change_panel, probability_panel = (
        panels
    )
    horizon = f"in {record.days} days"
    for panel, proxy, title in (
        (observed_panel, observation.proxy, f"Observed proxy\n{record.observed_proxy_ml:.1f} mL"),
        (point_panel, maps["proxy"], f"Forecast proxy {horizon}\n{record.proxy_ml:.1f} mL"),
        (
            expected_panel,
            maps["expected"],
            f"Expected proxy {horizon}\n{record.expected_proxy_ml:.1f} mL",
        ),
    ):
        image = axial_slice.draw_proxy(panel, proxy)
        set_title(panel, title)
    add_colour_bar(figure, image, [labels_panel, observed_panel, point_panel, expected_panel])
    change = axial_slice.extract_pixels(maps["proxy"]) - axial_slice.extract_pixels(
        observation.proxy
    )
    limit = max(float(np.abs(change).max()), MIN_DISPLAYED_PROXY)
    opacity = np.clip(4 * np.abs(change) / limit, 0, 1)
    image = change_panel.imshow(change, cmap="PuOr_r", norm=Normalize(-limit, limit), alpha=opacity)
    set_title(
        change_panel,
        f"Forecast minus observed proxy\n{'' if change.any() else 'zero '}in this slice",
    )
    add_colour_bar(figure, image, [change_panel])
    add_colour_bar(
        figure, _draw_probability(probability_panel, axial_slice, forecast), [probability_panel]
    )
    _add_caption(figure, [forecast], format_point_forecast(record))
    return figure


def plot_trajectory(forecasts: Sequence[PlottableForecast]) -> Figure:
    """Plot the latest labels and each horizon's probability map, above the fan charts."""
    axial_slice = AxialSlice(forecasts[-1].latest_observation, forecasts[-1].maps["proxy"])
    figure, (labels_panel, *probability_panels) = _create_forecast_figure(
        len(forecasts) + 1, axial_slice, forecasts
    )
    images = [
        _draw_probability(panel, axial_slice, forecast)
        for panel, forecast in zip(probability_panels, forecasts, strict=True)
    ]
    add_colour_bar(figure, images[-1], [labels_panel, *probability_panels])
    _add_caption(figure, forecasts)
    return figure


def _create_forecast_figure(
    column_count: int, axial_slice: AxialSlice, forecasts: Sequence[PlottableForecast]
) -> tuple[Figure, list[Axes]]:
    """Return a figure with fan charts, and its slice panels. The first shows the labels."""
    figure, (slice_panels, placeholder_panels) = create_dark_figure(2, column_count)
    for panel in slice_panels:
        axial_slice.draw_anatomy(panel)
    axial_slice.draw_labels(slice_panels[0])
    day = forecasts[-1].record.day
    set_title(slice_panels[0], "Labels\nundated" if day is None else f"Labels\nday {day}")
    row = placeholder_panels[0].get_gridspec()[1, :].subgridspec(1, len(FORECAST_REGIONS))
    for panel in placeholder_panels:
        panel.remove()
    records = [forecast.record for forecast in forecasts]
    for index, region in enumerate(FORECAST_REGIONS):
        draw_fan_chart(
            figure.add_subplot(row[index]),
            region,
            forecasts[-1].series,
            records,
            foreground_colour="white",
        )
    return figure, list(slice_panels)


def _draw_probability(
    panel: Axes, axial_slice: AxialSlice, forecast: PlottableForecast
) -> AxesImage:
    pixels = np.ma.masked_less(
        axial_slice.extract_pixels(forecast.maps["probability"]), MIN_DISPLAYED_PROBABILITY
    )
    image = panel.imshow(pixels, cmap="viridis", vmin=0, vmax=1, alpha=0.8)
    support = axial_slice.extract_pixels(forecast.maps["proxy"]) >= SUPPORT_THRESHOLD
    if support.any():
        panel.contour(support, [0.5], colors="white", linewidths=0.7)
    set_title(panel, f"Tumour probability in {forecast.record.days} days\npoint forecast outlined")
    return image


def _add_caption(figure: Figure, forecasts: Sequence[PlottableForecast], note: str = "") -> None:
    """Add the provenance and caveats, because a figure may be shared without its record."""
    last = forecasts[-1].record
    caveats = dict.fromkeys(caveat for forecast in forecasts for caveat in forecast.record.caveats)
    figure.set_figheight(figure.get_figheight() + CAVEAT_LINE_INCHES * len(caveats))
    lines = [f"{last.model} with {last.assimilation}, tier: {last.tier}. {RESEARCH_NOTICE}"]
    if last.trained_on:
        lines.append(f"Forecaster trained on: {last.trained_on}.")
    lines += [f"Intervals fitted on {last.calibration}. {note}", *caveats]
    add_heading_and_legend(figure, "\n".join(lines) + "\n")
