"""The plots of a replay: the OASA paper's, and each method's difference from persistence."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from twin.report.formatting import METRIC_TITLES
from twin.report.replay_summary import MethodComparison, MethodSummary

VERDICT_COLOURS = {"better": "#0072B2", "worse": "#D55E00"}
NEUTRAL_COLOUR = "#666666"
METHOD_MARKERS = "v^sDoPX<*"
METHOD_COLOURS = (
    "#999999",
    "#56B4E9",
    "#000000",
    "#D55E00",
    "#0072B2",
    "#009E73",
    "#CC79A7",
    "#8C6D31",
    "#E69F00",
)
AGREEMENT_COLOURS = {
    "false negative": "#56B4E9",
    "false positive": "#D55E00",
    "true positive": "#009E73",
}


class TrajectoryPoint(NamedTuple):
    """A triplet's two relative changes in support volume, and persistence's Dice at 0.2."""

    first_change: float
    second_change: float
    persistence_dice: float


def plot_method_differences(comparisons: Sequence[MethodComparison]) -> Figure:
    by_metric: dict[str, list[MethodComparison]] = {}
    for comparison in comparisons:
        if comparison.against == "persistence":
            by_metric.setdefault(comparison.metric, []).append(comparison)
    figure = Figure((11, 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_metric), sharey=True)
    for panel, (metric, rows) in zip(panels, by_metric.items(), strict=True):
        panel.axvline(0, color="black", linewidth=0.8)
        for index, row in enumerate(rows):
            colour = VERDICT_COLOURS.get(row.verdict, NEUTRAL_COLOUR)
            panel.plot(row.difference, index, "o", color=colour)
            if row.interval:
                panel.hlines(index, *row.interval, color=colour)
        panel.set_yticks(range(len(rows)), [row.method for row in rows])
        panel.locator_params(axis="x", nbins=3)
        better_side = "left" if metric in ("rmse", "brier") else "right"
        panel.set_xlabel(f"{METRIC_TITLES[metric]} ({better_side} is better)")
    panels[0].invert_yaxis()
    return figure


def plot_method_overlap(methods: Mapping[str, MethodSummary]) -> Figure:
    figure = Figure((5, 4.4), layout="constrained")
    panel = figure.subplots()
    for (name, means), marker, colour in zip(
        methods.items(), METHOD_MARKERS, METHOD_COLOURS, strict=True
    ):
        seed_sd = means.seed_sd
        panel.errorbar(
            means.dice_02,
            means.dice_05,
            xerr=seed_sd.dice_02 if seed_sd else None,
            yerr=seed_sd.dice_05 if seed_sd else None,
            fmt=marker,
            color=colour,
            markersize=9,
            markerfacecolor="none",
            markeredgewidth=1.6,
            label=name,
        )
    panel.set(xlabel=METRIC_TITLES["dice_02"], ylabel=METRIC_TITLES["dice_05"])
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def plot_triplet_changes(triplets: Sequence[TrajectoryPoint]) -> Figure:
    figure = Figure((5, 4.4), layout="constrained")
    panel = figure.subplots()
    panel.axhline(0, color=NEUTRAL_COLOUR, linewidth=0.6)
    panel.axvline(0, color=NEUTRAL_COLOUR, linewidth=0.6)
    x, y, dice = zip(*triplets, strict=True)
    points = panel.scatter(x, y, c=dice, vmin=0, vmax=1, edgecolors="white", linewidths=0.4)
    panel.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
    panel.set(xlabel="Change, first to second visit", ylabel="Change, second to third visit")
    figure.colorbar(points, label="Dice at 0.2, second against third")
    return figure


def plot_example_triplet(supports: Mapping[str, np.ndarray]) -> Figure:
    """Plot each method's agreement with `supports["target"]`. All are 2D RAS masks."""
    methods = [name for name in supports if name != "target"]
    figure = Figure((10, 3.2), layout="constrained")
    colours = ListedColormap(["#F4F4F4", *AGREEMENT_COLOURS.values()])
    for panel, name in zip(figure.subplots(1, len(methods)), methods, strict=True):
        agreement = (supports["target"] + 2 * supports[name])[::-1, ::-1].T
        panel.imshow(agreement, cmap=colours, vmin=-0.5, vmax=3.5, interpolation="nearest")
        panel.set(title=name, xticks=[], yticks=[])
        for side, x in (("R", 0.02), ("L", 0.93)):
            panel.text(x, 0.5, side, transform=panel.transAxes)
    patches = [Patch(color=colour, label=name) for name, colour in AGREEMENT_COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return figure
