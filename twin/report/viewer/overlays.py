"""The slice viewer's overlays, each a class map with a colour legend."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twin.core.labels import REGIONS, Tissue, make_tissue_mask
from twin.report.plots.slices import TISSUE_COLOURS, TISSUE_TITLES
from twin.stores.schema.records import VisitSummary

# Steps of viridis, which stay ordered under colour blindness and in greyscale.
PROBABILITY_COLOURS = {
    0.1: "#414487",
    0.25: "#2A788E",
    0.5: "#22A884",
    0.75: "#7AD151",
    0.9: "#FDE725",
}
GATE_COLOURS = {0.7: "#CC4778", 0.8: "#F89540", 0.9: "#F0F921"}
# The colours of gained and lost voxels by region. Later regions are drawn over earlier ones.
CHANGE_LEGENDS = {
    "whole": {"#D55E00": "new tumour", "#0072B2": "no longer tumour"},
    "enhancing": {"#F0E442": "newly enhancing", "#56B4E9": "no longer enhancing"},
}


@dataclass(frozen=True, eq=False)
class Overlay:
    """A class map, in which 0 is transparent and 1 is the first entry of `legend`.

    `legend` maps each colour to its label. A class whose label is None does not occur.
    """

    classes: np.ndarray
    legend: Mapping[str, str | None]
    caption: str


def build_labels_overlay(labels: np.ndarray, visit: VisitSummary) -> Overlay:
    """Return the segmentation overlay. Its caption lists the classes that are unknown."""
    known = {
        *visit.known,
        *([] if visit.volumes_ml["cavity"] is None else [Tissue.CAVITY.scheme_name]),
    }
    titles = {
        tissue: title for tissue, title in TISSUE_TITLES.items() if tissue.scheme_name in known
    }
    caption = "Supplied labels" if visit.observer == "mask" else f"By {visit.observer}"
    if unknown := [title for tissue, title in TISSUE_TITLES.items() if tissue not in titles]:
        caption += f" (unknown: {', '.join(unknown)})"
    if Tissue.NON_ENHANCING not in titles and (labels == Tissue.NON_ENHANCING.value).any():
        titles[Tissue.NON_ENHANCING] = "core, enhancing or not"
    return Overlay(
        labels, {TISSUE_COLOURS[tissue]: titles.get(tissue) for tissue in Tissue}, caption
    )


def build_change_overlay(
    current_labels: np.ndarray,
    previous_labels: np.ndarray,
    regions: list[str],
    previous_time_label: str,
) -> Overlay:
    """Return the voxels gained and lost in `regions`, which must be known at both visits."""
    classes, legend = np.zeros(current_labels.shape, np.uint8), dict[str, str]()
    for region in regions:
        current_mask, previous_mask = (
            make_tissue_mask(labels, REGIONS[region])
            for labels in (current_labels, previous_labels)
        )
        classes[current_mask & ~previous_mask] = len(legend) + 1
        classes[previous_mask & ~current_mask] = len(legend) + 2
        legend |= CHANGE_LEGENDS[region]
    return Overlay(classes, legend, f"Since {previous_time_label}")


def build_probability_overlay(probability: np.ndarray, days: int) -> Overlay:
    legend = {colour: f"{threshold:.0%}" for threshold, colour in PROBABILITY_COLOURS.items()}
    caption = f"Tumour probability after {days} days, at least"
    return Overlay(np.digitize(probability, list(PROBABILITY_COLOURS)), legend, caption)


def build_gate_overlay(gate: np.ndarray) -> Overlay:
    """Return the upper range of the feature change behind PGSMT's progression gate.

    The gate is a sigmoid of that change and often saturates across the brain, so its logit is
    shown.
    """
    clipped_gate = gate.clip(0.5, 1 - 1e-6)
    change = np.log(clipped_gate / (1 - clipped_gate))
    sample = change[:, ::2, ::2]
    median, maximum = np.percentile(sample[sample > 0], (50, 100)) if sample.any() else (1, 1)
    thresholds = median + (maximum - median) * np.array(list(GATE_COLOURS))
    legend = {
        colour: f"{threshold / median:.2f}"
        for colour, threshold in zip(GATE_COLOURS.values(), thresholds, strict=True)
    }
    caption = "Highest gate activation, in multiples of the median feature change"
    return Overlay(np.digitize(change, thresholds, right=True), legend, caption)
