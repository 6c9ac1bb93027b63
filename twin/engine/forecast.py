"""Compute a forecast's maps, volume intervals and caveats, and write them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.hashing import compute_content_key
from twin.core.labels import REGIONS, TUMOUR_TISSUES
from twin.core.progress import ProgressCallback
from twin.core.protocols import ModelInfo
from twin.core.proxy import integrate_proxy_ml
from twin.core.scan import Observation
from twin.core.state import Forecast, State
from twin.core.surgery import describe_unclear_timing
from twin.core.treatment import Treatment
from twin.core.volume_distribution import (
    FORECAST_REGIONS,
    SUPPORT_THRESHOLD,
    VolumeDistribution,
    classify_against_interval,
)
from twin.core.volume_series import VolumeSeries
from twin.engine.dates import validate_days
from twin.engine.lookup import require_evaluable_visits
from twin.engine.model_selection import ModelSelection
from twin.engine.plugins import ASSIMILATOR_REGISTRY, MODEL_REGISTRY, get_model_info
from twin.engine.recomputation import commit_index, compute_trial_state
from twin.engine.state_cache import StateCache
from twin.engine.step import gate_proposal
from twin.engine.upgrade import select_installed_models
from twin.forecasters.uncertainty.calibration import Calibration
from twin.review.forecast_verification import build_volume_series
from twin.stores.schema.records import (
    ForecastRecord,
    ModelRecord,
    TwinIndex,
    TwinModels,
    VisitRecord,
)
from twin.stores.schema.serialization import read_observation, summarize_visit
from twin.stores.zarr.timeline import Snapshot, Transaction

# Stored maps are quantized: finer precision is noise, and would dominate a twin's size on disk.
STORED_QUANTIZATION_LEVELS = 1024


@dataclass(frozen=True, eq=False)
class IssuedForecast:
    """A forecast's maps and their inputs. The fields of `record` are also readable as attributes.

    Attributes:
        record: The stored metadata, such as `tier`, `intervals_ml` and `caveats`.
        proxy: The point forecast of the proxy, in [0, 1] with shape `grid.shape`.
        probability: The probability of a proxy of 0.2 or more, with the same shape.
        expected: The mean proxy, with the same shape.
        state: The state from which the forecast starts.
        latest_observation: The latest visit's images and labels.
        series: The volume history from which the intervals were computed.
    """

    record: ForecastRecord
    proxy: np.ndarray
    probability: np.ndarray
    expected: np.ndarray
    state: State
    latest_observation: Observation
    series: VolumeSeries

    @property
    def grid(self) -> Grid:
        """The twin's grid, which all maps share."""
        return self.state.grid

    @property
    def maps(self) -> dict[str, np.ndarray]:
        """The three maps, by attribute name."""
        return {"proxy": self.proxy, "probability": self.probability, "expected": self.expected}

    def __getattr__(self, name: str) -> Any:
        if name in ForecastRecord.model_fields:
            return getattr(self.record, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"IssuedForecast({self.record})"

    def write_group(self, store: Transaction) -> None:
        """Write the quantized maps to `store`, without committing."""
        maps = {
            name: np.rint(voxels * STORED_QUANTIZATION_LEVELS) / STORED_QUANTIZATION_LEVELS
            for name, voxels in self.maps.items()
        }
        store.write_group(self.record.group, maps, {}, dict.fromkeys(maps, self.grid))

    def write_files(self, out: str | Path) -> None:
        """Write each map as NIfTI, on the twin's grid, with `forecast.png` and `forecast.json`."""
        from twin.report.plots.forecast import plot_forecast
        from twin.stores.export.nifti import write_nifti
        from twin.stores.output_directory import stage_output_directory

        with stage_output_directory(Path(out)) as staging_directory:
            for name, voxels in self.maps.items():
                write_nifti(staging_directory / f"{name}.nii.gz", Volume(voxels, self.grid))
            plot_forecast(self).savefig(staging_directory / "forecast.png")
            (staging_directory / "forecast.json").write_text(
                self.record.model_dump_json(indent=2), "utf-8"
            )


def validate_horizon(days: int) -> int:
    """Return `days` as an int. Raises `InputError` unless it is a valid day count of 1 or more."""
    if (days := validate_days(days)) < 1:
        raise InputError(f"The forecast horizon must be at least 1 day; got {days}. Check --days.")
    return days


def get_initial_state(
    store: Snapshot,
    index: TwinIndex,
    state_cache: StateCache,
    model_selection: ModelSelection,
    progress: ProgressCallback,
) -> tuple[TwinModels, State]:
    """Return the models of a forecast, as installed, and the latest state under them.

    The state is computed in memory if they differ from the twin's.
    """
    assert index.models is not None
    model_selection = select_installed_models(index, model_selection)
    models = model_selection.resolve_for_forecast(index.models)
    if model_selection.can_reuse_states(index.models):
        return models, state_cache.get_state(store, index, index.visits[-1])
    compute_state = partial(compute_trial_state, store, index, models, progress)
    return models, state_cache.get_trial_state(index, models, compute_state)


def make_forecast(
    store: Snapshot,
    index: TwinIndex,
    state_cache: StateCache,
    days: int,
    model_selection: ModelSelection,
    progress: ProgressCallback,
    calibration_path: str | Path | None = None,
) -> IssuedForecast:
    """Compute a forecast from the latest evaluable visit. Nothing is written.

    Args:
        store: The snapshot that holds the visits.
        index: Its index, which must have a visit.
        state_cache: Supplies the state and the proposal.
        days: The validated horizon.
        model_selection: The models that override the twin's.
        progress: Receives one message per stage.
        calibration_path: A file from `twin calibrate`. Defaults to the bundled calibration.

    Raises:
        InputError: If no visit is evaluable, or a model or the calibration cannot be loaded.
        TwinError: If a plug-in returns an invalid result.
    """
    # This is slow to import, and `twin show` does not need it.
    from twin.forecasters.uncertainty.probability_maps import compute_forecast_maps

    latest_visit, index = index.visits[-1], require_evaluable_visits(index)
    calibration = Calibration.load_or_default(calibration_path)
    models, state = get_initial_state(store, index, state_cache, model_selection, progress)
    model = MODEL_REGISTRY.load_plugin(models.model)
    assimilator = ASSIMILATOR_REGISTRY.load_plugin(models.assimilation)
    visit = index.visits[-1]
    progress("Forecasting")
    proposal = state_cache.get_proposal(models.model, state, days)
    forecast = gate_proposal(assimilator, state, proposal)

    series = build_volume_series(
        (summarize_visit(store, v) for v in index.visits), index.treatments
    )
    distribution = calibration.predict_distribution(series)
    latest_observation = state.anchor
    if latest_observation.segmentation.volumes_ml != series.visits[-1].volumes_ml:
        # The assimilator did not anchor the state on the latest visit.
        latest_observation = read_observation(store, visit.scan, visit.observation)
    maps = compute_forecast_maps(
        latest_observation, state, proposal, distribution, calibration.whole.model
    )

    info, point_ml = get_model_info(model), _estimate_point_volume_ml(latest_observation, forecast)
    caveats = (
        *([] if latest_visit.evaluable else [_describe_earlier_origin(visit)]),
        *iterate_map_caveats(state, series, days, info, simulated=index.enrolment.simulated),
        *iterate_interval_caveats(calibration, distribution, days, point_ml),
    )
    record = ForecastRecord(
        id="",
        visit=visit.id,
        state=visit.state,
        planned=state.with_planned_treatments(state.planned, days).planned,
        day=visit.day,
        days=days,
        target_day=None if visit.day is None else visit.day + days,
        model=models.model.name,
        preset=info.preset,
        trained_on=info.trained_on,
        assimilation=models.assimilation.name,
        made_by=models.map_records(ModelRecord.without_directory),
        tier=forecast.tier,
        reason=forecast.reason,
        innovation=state.innovation,
        change_burden=forecast.change_burden,
        observed_proxy_ml=round(integrate_proxy_ml(latest_observation.proxy, state.grid), 4),
        proxy_ml=round(forecast.proxy_ml, 4),
        expected_proxy_ml=round(integrate_proxy_ml(maps.expected, state.grid), 4),
        probability_ml=round(integrate_proxy_ml(maps.probability, state.grid), 4),
        point_ml=point_ml,
        intervals_ml={
            region: distribution.compute_interval_ml(region, days) for region in FORECAST_REGIONS
        },
        growth_chance={
            region: distribution.compute_growth_probability(region, days)
            for region in FORECAST_REGIONS
        },
        calibration=calibration.fitted_on,
        outlook=distribution,
        partial=state.anchor.segmentation.partial,
        caveats=caveats,
    )
    record = record.model_copy(update={"id": _select_forecast_id(index, record)})
    proxy = forecast.proxy.copy()
    return IssuedForecast(
        record, proxy, maps.probability, maps.expected, state, latest_observation, series
    )


def _select_forecast_id(index: TwinIndex, record: ForecastRecord) -> str:
    """Return the ID of the stored forecast with the inputs of `record`, else a hash of them."""
    inputs = record.get_inputs()
    stored_ids = (f.id for f in reversed(index.forecasts) if f.get_inputs() == inputs)
    return next(stored_ids, compute_content_key(*inputs))


def commit_forecast(store: Transaction, index: TwinIndex, issued: IssuedForecast) -> None:
    """Commit `index`, with `issued` as its latest forecast."""
    if issued.record.group not in store:
        issued.write_group(store)
    forecasts = (*(f for f in index.forecasts if f.id != issued.id), issued.record)
    commit_index(store, index.model_copy(update={"forecasts": forecasts}))


def _describe_earlier_origin(origin: VisitRecord) -> str:
    time_text = "undated" if origin.day is None else f"day {origin.day}"
    return (
        "The latest visit is not evaluable, so the forecast starts from the last evaluable visit, "
        f"{origin.id} ({time_text})."
    )


def _estimate_point_volume_ml(
    latest_observation: Observation, forecast: Forecast
) -> dict[str, float]:
    """Return the observed volume, scaled by the change in the proxy's support, by region.

    The only key is the region that the proxy covers. If the observed support is empty, the
    forecast's support is added instead.
    """
    segmentation = latest_observation.segmentation
    observed_voxel_count, forecast_voxel_count = (
        np.count_nonzero(proxy >= SUPPORT_THRESHOLD)
        for proxy in (latest_observation.proxy, forecast.proxy)
    )
    for region in FORECAST_REGIONS:
        volume_ml = segmentation.volumes_ml[region]
        if REGIONS[region] == segmentation.known & TUMOUR_TISSUES and volume_ml is not None:
            additive_ml = volume_ml + forecast_voxel_count * forecast.grid.voxel_ml
            return {
                region: round(
                    volume_ml * forecast_voxel_count / observed_voxel_count
                    if observed_voxel_count
                    else additive_ml,
                    4,
                )
            }
    return {}


def iterate_map_caveats(
    state: State, series: VolumeSeries, days: int, info: ModelInfo, *, simulated: bool
) -> Iterator[str]:
    """Yield the caveats of the point forecast `days` after `state`, by the model of `info`."""
    if info.horizon_days and not info.horizon_days[0] <= days <= info.horizon_days[1]:
        min_days, max_days = info.horizon_days
        yield (
            f"The horizon of {days} days is outside the model's training range of {min_days} to "
            f"{max_days} days."
        )
    if info.horizon_days and (state.interval_days or 0) > info.horizon_days[1]:
        yield (
            f"The innovation was computed over an interval of {state.interval_days} days, which "
            f"exceeds the model's training maximum of {info.horizon_days[1]} days."
        )
    if simulated:
        yield "This patient is simulated."
    if state.day is None:
        yield "The latest visit is undated, so the target day and any new treatment are unknown."
    else:
        for treatment in series.treatments:
            if state.day <= treatment.day <= state.day + days:
                start_text = f"A new treatment ({treatment.kind}) starts on day {treatment.day}."
                yield f"{start_text} {_describe_treatment_effect(treatment, series, info)}"
    for operation in series.surgeries:
        # Only an operation at the start of the volume history, or after it, affects the forecast.
        is_current = operation.next_visit_index >= series.find_last_surgery_index()
        if is_current and operation.same_day_scan == "unclear":
            yield describe_unclear_timing(operation.day)
    if state.anchor.segmentation.partial:
        yield "Some tumour classes are unknown at this visit. The forecast excludes them."


def iterate_interval_caveats(
    calibration: Calibration,
    distribution: VolumeDistribution,
    days: int,
    point_ml: Mapping[str, float],
) -> Iterator[str]:
    """Yield the caveats of the volume intervals. `point_ml` is the point forecast by region."""
    if horizon_ranges := [calibration.regions[region].horizon_days for region in distribution.legs]:
        min_days, max_days = (
            max(horizon_range[0] for horizon_range in horizon_ranges),
            min(horizon_range[1] for horizon_range in horizon_ranges),
        )
        if not min_days <= days <= max_days:
            yield (
                f"The intervals were fitted on horizons of mostly {min_days} to {max_days} days, "
                f"and are extrapolated to {days} days."
            )
    if distribution.has_surgery_within(days):
        yield (
            "The intervals, the probability map and the expected proxy assume that the planned "
            "surgery is a resection."
        )
    for region, volume_ml in point_ml.items():
        interval_ml = distribution.compute_interval_ml(region, days)
        if (
            interval_ml
            and (position := classify_against_interval(volume_ml, interval_ml)) != "inside"
        ):
            yield (
                f"At {days} days the point forecast's {region} volume is {position} the 80% "
                "interval. Use the interval and the probability map instead."
            )


def _describe_treatment_effect(treatment: Treatment, series: VolumeSeries, info: ModelInfo) -> str:
    """Return the sentences that say how the forecast accounts for `treatment`."""
    is_surgery = treatment.kind == "surgery"
    operation = next((o for o in series.surgeries if o.recorded and o.day == treatment.day), None)
    if is_surgery and operation and operation.next_visit_index < len(series.visits):
        return "The scan on that day is classified as postoperative."
    point_map_text = "is not modelled in the point forecast"
    if treatment.kind in info.treatments:
        point_map_text = "on the point forecast is an assumption of the model"
    intervals_text = "" if is_surgery else " The intervals pool treated and untreated patients."
    return f"Its effect {point_map_text}.{intervals_text}"
