"""The replay page, a self-contained HTML report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twin.report.pages.rendering import encode_figure_url, render_template
from twin.report.plots import replay
from twin.report.plots.volumes import plot_reliability
from twin.report.replay_summary import ReplaySummary


@dataclass(frozen=True)
class ExampleTriplet:
    """The support masks of one triplet in one axial slice, keyed by method or `target`."""

    patient: str
    day: int | None
    target_day: int | None
    supports: Mapping[str, np.ndarray]


def render_replay_page(
    summary: ReplaySummary,
    trajectory_points: Sequence[replay.TrajectoryPoint],
    example: ExampleTriplet | None,
) -> str:
    """Return the HTML of the page, with one of `trajectory_points` for each triplet."""
    figures = {}
    if summary.methods:
        figures["differences"] = replay.plot_method_differences(summary.comparisons)
        figures["overlap"] = replay.plot_method_overlap(summary.methods)
        figures["trajectories"] = replay.plot_triplet_changes(trajectory_points)
    if summary.volumes.patients:
        figures["reliability"] = plot_reliability(summary.volumes.regions)
    if example:
        figures["example"] = replay.plot_example_triplet(example.supports)
    return render_template(
        "replay.html",
        **dict(summary),
        example=example,
        plots={name: encode_figure_url(figure) for name, figure in figures.items()},
        problem_counts=Counter(problem.reason for problem in summary.problems),
    )
