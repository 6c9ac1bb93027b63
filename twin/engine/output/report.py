"""Read the data of a patient's report from the timeline, and write the HTML page."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.errors import InputError
from twin.core.grid import Box, Grid
from twin.core.hashing import compute_content_key
from twin.core.progress import ProgressCallback
from twin.engine.forecast import make_forecast
from twin.engine.model_selection import ModelSelection, select_observer
from twin.engine.plugins import (
    ASSIMILATOR_REGISTRY,
    MODEL_REGISTRY,
    OBSERVER_REGISTRY,
    PluginRegistry,
    get_model_info,
)
from twin.engine.recomputation import collect_observers
from twin.engine.state_cache import StateCache
from twin.observers.pgsmt.gate import extract_gate_map
from twin.report.pages.patient import ModelProvenance, render_patient_page
from twin.report.pages.rendering import validate_page_path, write_page
from twin.report.viewer.data import VisitVolumes, build_viewer_data
from twin.review.forecast_verification import get_outdated_reason
from twin.review.review import Review
from twin.stores.schema import serialization
from twin.stores.schema.records import ForecastRecord, ModelRecord, TwinIndex
from twin.stores.zarr.timeline import Snapshot

DEFAULT_HORIZON_DAYS = 90
# The margin above and below the labels, for a twin without images.
VIEWER_MARGIN_MM = 16


def compute_page_digest(review: Review) -> str:
    """Return a digest of the page's inputs, so that a cohort report can skip unchanged pages."""
    return compute_content_key(version("glioma-twin"), repr(review), review.state_keys)


def write_report(
    store: Snapshot, index: TwinIndex, review: Review, output_path: Path, progress: ProgressCallback
) -> None:
    """Write the patient's page. Without a current forecast, one is computed but not stored.

    Raises:
        InputError: If `output_path` is not a valid path for a page.
    """
    validate_page_path(output_path)
    assert index.grid is not None
    grid = Grid.from_json(index.grid)
    forecast, latest_probability = _find_current_forecast(review), None
    if forecast:
        latest_probability = forecast.days, store.read_array(forecast.group, "probability")
    else:
        # The measurements need no model. The error is not shown, as it may name a local path.
        with suppress(InputError):
            issued = make_forecast(
                store, index, StateCache(), DEFAULT_HORIZON_DAYS, ModelSelection(), progress
            )
            forecast, latest_probability = issued.record, (DEFAULT_HORIZON_DAYS, issued.probability)
    progress("Rendering the report")
    volumes = _iterate_visit_volumes(store, index, grid, latest_probability)
    viewer = build_viewer_data(review, grid, _compute_field_of_view(store, index, grid), volumes)
    # A page without a digest is regenerated, so it gains a forecast once the model loads again.
    page_digest = compute_page_digest(review) if forecast else ""
    write_page(
        output_path,
        render_patient_page(review, forecast, viewer, _list_model_provenance(index), page_digest),
    )


def _find_current_forecast(review: Review) -> ForecastRecord | None:
    """Return the last forecast issued from the latest state and the current treatment plan."""
    pairs = zip(review.summary.visits, review.state_keys, strict=True)
    state_keys = [key for visit, key in pairs if visit.evaluable]
    current = (f for f in reversed(review.summary.forecasts) if f.state in state_keys[-1:])
    return next((f for f in current if not get_outdated_reason(review.summary, f)), None)


def _compute_field_of_view(store: Snapshot, index: TwinIndex, grid: Grid) -> Box:
    """Return the box around all images and labels. Without images, only z is cropped."""
    foreground = np.zeros(grid.shape, dtype=bool)
    sequence_by_scan = {v.scan: name for v in index.visits for name in v.source.sequence_digests}
    for scan, name in sequence_by_scan.items():
        foreground |= store.read_array(scan, name) != 0
    for visit in index.visits:
        foreground |= store.read_array(visit.observation, "labels") != 0
    full_box = tuple(slice(0, size) for size in grid.shape)
    box = bounding_box(foreground, margin=4 if sequence_by_scan else VIEWER_MARGIN_MM) or full_box
    return box if sequence_by_scan else (*full_box[:2], box[2])


def _iterate_visit_volumes(
    store: Snapshot, index: TwinIndex, grid: Grid, latest_probability: tuple[int, np.ndarray] | None
) -> Iterator[VisitVolumes]:
    """Yield each visit's arrays for the viewer.

    `latest_probability` is the horizon in days and the probability map of the latest evaluable
    visit. Every other visit gets the last forecast that was issued from it.
    """
    latest = next((visit for visit in reversed(index.visits) if visit.evaluable), None)
    records = {record.visit: record for record in index.forecasts}
    for visit in index.visits:
        forecast = latest_probability if visit is latest else None
        if visit is not latest and (record := records.get(visit.id)):
            forecast = record.days, store.read_array(record.group, "probability")
        observation = serialization.read_observation(store, visit.scan, visit.observation)
        gate_maps = (
            extract_gate_map(
                serialization.read_memory(store, visit.observation, observer_key), grid.shape
            )
            for observer_key in _find_gated_observers(index)
            if visit.evaluable
        )
        yield VisitVolumes(
            observation.scan.images,
            observation.segmentation.labels,
            next(gate_maps, None),
            forecast,
        )


def _find_gated_observers(index: TwinIndex) -> dict[str, ModelRecord]:
    """Return the observers with a progression gate, by key. A gate needs two visits with MRI."""
    index = index.with_evaluable_visits()
    if sum(bool(visit.source.sequence_digests) for visit in index.visits) < 2:
        return {}
    observers = collect_observers(index)
    return {
        key: record for key, record in observers.items() if record.name == OBSERVER_REGISTRY.default
    }


def _list_model_provenance(index: TwinIndex) -> list[ModelProvenance]:
    assert index.models is not None
    labelling_observers = dict.fromkeys(select_observer(index, visit) for visit in index.visits)
    gate_observers = [
        record
        for record in _find_gated_observers(index).values()
        if record not in labelling_observers
    ]
    return [
        *(_get_model_provenance(OBSERVER_REGISTRY, record) for record in labelling_observers),
        *(
            replace(_get_model_provenance(OBSERVER_REGISTRY, record), role="progression gate")
            for record in gate_observers
        ),
        _get_model_provenance(MODEL_REGISTRY, index.models.model),
        _get_model_provenance(ASSIMILATOR_REGISTRY, index.models.assimilation),
    ]


def _get_model_provenance(registry: PluginRegistry, record: ModelRecord) -> ModelProvenance:
    info = None
    with suppress(InputError):
        info = get_model_info(registry.load_plugin(record))
    return ModelProvenance(registry.role_name, record, info)
