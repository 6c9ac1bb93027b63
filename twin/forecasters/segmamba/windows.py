"""Placement of the 128 mm inference windows, which depends only on the source state."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from twin.core.boxes import bounding_box, get_box_centre, make_centred_box
from twin.core.grid import Box
from twin.core.state import State

WINDOW_MM = 128
# The minimum margin for growth between the tumour and the edge of its window.
WINDOW_CONTEXT_MM = 8
# A rolled-out proposal has small non-zero values throughout its window. Values below this threshold
# do not count as disease.
MIN_DISEASE_PROXY = 0.02


@dataclass(frozen=True)
class InferenceWindow:
    """A window whose input is `box`, and whose prediction is kept in `output_box`.

    The output boxes of a plan lie inside the grid and never overlap.
    """

    box: Box
    output_box: Box

    @property
    def local_output_box(self) -> Box:
        """`output_box`, relative to the origin of `box`."""
        return tuple(
            slice(output_slice.start - input_slice.start, output_slice.stop - input_slice.start)
            for output_slice, input_slice in zip(self.output_box, self.box, strict=True)
        )


def plan_windows(state: State) -> list[InferenceWindow]:
    """Return windows that cover all disease in `state`. A single window is used if it suffices."""
    disease_mask = state.proxy >= MIN_DISEASE_PROXY
    tumour_box = bounding_box(disease_mask)
    target_box = tumour_box or make_centred_box(get_fallback_centre(state), (1, 1, 1))
    slices_by_axis = [_split_axis(*axis) for axis in zip(target_box, state.grid.shape, strict=True)]
    windows = [InferenceWindow(*zip(*slices, strict=True)) for slices in product(*slices_by_axis)]
    return [
        window for window in windows if tumour_box is None or disease_mask[window.output_box].any()
    ]


def get_fallback_centre(state: State) -> np.ndarray:
    """Return the voxel index of the centre of the cavity, else the last tumour, else the grid."""
    if cavity := bounding_box(state.anchor.cavity):
        return get_box_centre(cavity)
    if state.focus_mm is not None:
        return state.grid.to_index(np.array(state.focus_mm))
    return (np.array(state.grid.shape) - 1) / 2


def _split_axis(extent: slice, size: int) -> list[tuple[slice, slice]]:
    """Return the (input slice, output slice) of each window that covers `extent` on one axis."""
    length = extent.stop - extent.start
    window_count = -(-length // (WINDOW_MM - 2 * WINDOW_CONTEXT_MM))
    boundaries = [
        extent.start + length * index // window_count for index in range(window_count + 1)
    ]
    starts = [(low + high - WINDOW_MM) // 2 for low, high in pairwise(boundaries)]
    boundaries[0], boundaries[-1] = max(starts[0], 0), min(starts[-1] + WINDOW_MM, size)
    return [
        (slice(start, start + WINDOW_MM), slice(low, high))
        for start, (low, high) in zip(starts, pairwise(boundaries), strict=True)
    ]
