"""Inference in overlapping windows, for a network whose normalisation depends on the input size."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from twin.core.grid import Box
from twin.observers.pgsmt.network import MemoryReadout, Pgsmt, TemporalContext

# The blending weight's standard deviation, as a fraction of the window size.
_BLENDING_SIGMA = 1 / 8


def crop_volume(volume: Tensor, box: Box) -> Tensor:
    """Return a view of `box` in the last three axes."""
    return volume[..., box[0], box[1], box[2]]


def plan_windows(token_shape: tuple[int, ...], window_tokens: int) -> list[Box]:
    """Return boxes, in tokens, that cover `token_shape` and overlap by a half or more."""
    sides = []
    for size in token_shape:
        last_start = max(size - window_tokens, 0)
        count = 1 + -(-last_start // (window_tokens // 2))
        starts = np.rint(np.linspace(0, last_start, count)).astype(int).tolist()
        sides.append([slice(start, min(start + window_tokens, size)) for start in starts])
    return list(product(*sides))


def run_windows(
    network: Pgsmt, images: Tensor, context: TemporalContext | None
) -> tuple[Tensor, Tensor, MemoryReadout]:
    """Return the logits, the features F and the memory readout of the whole of `images`.

    Volumes are blended with Gaussian weights, and the windows' slots are averaged.
    """
    stride, window_size = network.config.stride, network.config.window_size
    assert window_size is not None
    token_shape = tuple(size // stride for size in images.shape[2:])
    logits, features, gate = (_WindowMean(s) for s in (images.shape[2:], token_shape, token_shape))
    slots = []
    for tokens in plan_windows(token_shape, window_size // stride):
        voxels = tuple(slice(stride * side.start, stride * side.stop) for side in tokens)
        window, local = crop_volume(images, voxels), None
        if context is not None:
            local = context._replace(
                features=crop_volume(context.features, tokens),
                labels=crop_volume(context.labels, voxels),
            )
        coarse, window_features, readout = network.run_coarse_levels(window, local)
        logits.add_window(network.decode_fine(coarse, window), voxels)
        features.add_window(window_features, tokens)
        gate.add_window(readout.gate, tokens)
        slots.append(readout.slots)
    readout = readout._replace(slots=torch.stack(slots).mean(dim=0), gate=gate.compute_mean())
    return logits.compute_mean(), features.compute_mean(), readout


class _WindowMean:
    """A weighted mean of windows (1, channel, x, y, z) over a volume of `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._sums: Tensor | None = None  # the last channel sums the weights

    def add_window(self, window: Tensor, box: Box) -> None:
        x, y, z = (
            torch.signal.windows.gaussian(size, std=_BLENDING_SIGMA * size, device=window.device)
            for size in window.shape[2:]
        )
        if self._sums is None:
            self._sums = window.new_zeros((1, window.shape[1] + 1, *self._shape))
        weights = x[:, None, None] * y[:, None] * z
        sums = crop_volume(self._sums, box)
        sums[:, :-1].addcmul_(window, weights)
        sums[:, -1] += weights

    def compute_mean(self) -> Tensor:
        assert self._sums is not None
        return self._sums[:, :-1] / self._sums[:, -1:]
