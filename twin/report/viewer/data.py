"""Build the JSON document that the patient page's slice viewer displays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twin.core.grid import Box, Grid
from twin.report.plots.slices import SEQUENCE_TITLES
from twin.report.viewer import overlays
from twin.report.viewer.sprites import SpriteLayout, encode_greyscale_sprite, encode_palette_sprite
from twin.response import Lesion, Timepoint
from twin.review.review import Review


@dataclass(frozen=True, eq=False)
class VisitVolumes:
    """One visit's arrays on the twin's grid. `forecast` is (horizon in days, probability map)."""

    images: Mapping[str, np.ndarray]
    labels: np.ndarray
    gate: np.ndarray | None
    forecast: tuple[int, np.ndarray] | None


def build_viewer_data(
    review: Review, grid: Grid, box: Box, volumes: Iterable[VisitVolumes]
) -> dict[str, Any]:
    """Encode the sprites of each visit, cropped to `box`, consuming `volumes` one at a time."""
    timepoints = review.follow_up.visits
    lesion_slices = [
        lesion.slice_index
        for timepoint in timepoints
        for lesion in _get_measurable_lesions(timepoint)
    ]
    layout = SpriteLayout.from_box(box, extra_slices=lesion_slices)
    visits, previous, initial_slice = [], None, len(layout.slices) // 2
    for visit, timepoint, visit_volumes in zip(
        review.summary.visits, timepoints, volumes, strict=True
    ):
        labels = layout.extract_slices(visit_volumes.labels)
        visit_overlays = {"labels": overlays.build_labels_overlay(labels, visit)}
        if previous and (regions := _get_shared_regions(previous[0], timepoint)):
            visit_overlays["change"] = overlays.build_change_overlay(
                labels, previous[1], regions, previous[0].time_label
            )
        if visit_volumes.forecast:
            days, probability = visit_volumes.forecast
            visit_overlays["forecast"] = overlays.build_probability_overlay(
                layout.extract_slices(probability), days
            )
        if visit_volumes.gate is not None:
            visit_overlays["gate"] = overlays.build_gate_overlay(
                layout.extract_slices(visit_volumes.gate)
            )
        if lesions := _get_measurable_lesions(timepoint):
            initial_slice = layout.slices.index(lesions[0].slice_index)
        elif labels.any():
            initial_slice = int(np.count_nonzero(labels, axis=(1, 2)).argmax())
        visits.append(
            {
                "sequences": {
                    title: encode_greyscale_sprite(
                        layout.extract_slices(visit_volumes.images[name])
                    )
                    for name, title in SEQUENCE_TITLES.items()
                    if name in visit_volumes.images
                },
                "overlays": {
                    name: _serialize_overlay(overlay) for name, overlay in visit_overlays.items()
                },
                "diameters": [_serialize_diameters(lesion, grid, layout) for lesion in lesions],
            }
        )
        previous = timepoint, labels
    return {
        "size": layout.size,
        "slices": layout.slices,
        "initialSlice": initial_slice,
        "visits": visits,
    }


def _get_measurable_lesions(timepoint: Timepoint) -> list[Lesion]:
    """Return the measurable enhancing lesions or, if there are none, the whole-tumour ones."""
    for region_lesions in (
        timepoint.get_region_lesions("enhancing"),
        timepoint.get_region_lesions("whole"),
    ):
        if region_lesions and (
            lesions := [lesion for lesion in region_lesions.lesions if lesion.measurable]
        ):
            return lesions
    return []


def _get_shared_regions(*timepoints: Timepoint) -> list[str]:
    return [
        region
        for region in overlays.CHANGE_LEGENDS
        if all(timepoint.volumes_ml[region] is not None for timepoint in timepoints)
    ]


def _serialize_overlay(overlay: overlays.Overlay) -> dict[str, Any]:
    sprite = encode_palette_sprite(overlay.classes, list(overlay.legend))
    legend = [(colour, label) for colour, label in overlay.legend.items() if label]
    return {"sprite": sprite, "legend": legend, "caption": overlay.caption}


def _serialize_diameters(lesion: Lesion, grid: Grid, layout: SpriteLayout) -> dict[str, Any]:
    ends = [
        grid.to_index(np.array(diameter.ends_mm))
        for diameter in (lesion.longest, lesion.perpendicular)
    ]
    lines = [[layout.voxel_to_pixel(x, y) for x, y, _ in line.tolist()] for line in ends]
    return {"slice": lesion.slice_index, "lines": lines}
