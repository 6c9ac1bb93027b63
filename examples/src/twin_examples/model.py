"""An example process model, which maps a state and a horizon to a proposal."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from twin.core import Member, ModelInfo, Parameter, Proposal, State, Volume, mean_proposal
from twin.core.boxes import bounding_box

MAX_SCALE = 3.0


class Exponential:
    """Scales the tumour about its centre, so that its volume grows at a constant relative rate.

    A process model requires only `propose`. With `parameters` and `simulate` as well, the
    `ensemble` assimilator can fit the rate to each patient.
    """

    parameters = (Parameter("growth_per_day", median=0.002, spread=0.008),)
    info = ModelInfo(fingerprint=repr(parameters))

    def propose(self, state: State, days: int) -> Proposal:
        return mean_proposal(self, state, days)

    def simulate(self, state: State, days: int, members: Sequence[Member]) -> Iterator[Volume]:
        tumour_box = bounding_box(state.proxy)
        if tumour_box is None:
            yield from [Volume(state.proxy, state.grid)] * len(members)
            return
        tumour_proxy = state.proxy[tumour_box]
        centre = np.array(ndimage.center_of_mass(tumour_proxy))
        for member in members:
            scale = np.exp(member["growth_per_day"] * days / 3).clip(0.01, MAX_SCALE)
            # A crop is enough, and much faster than the whole grid.
            margin = int(max(scale - 1, 0) * max(tumour_proxy.shape)) + 1
            box = tuple(
                slice(max(axis_slice.start - margin, 0), min(axis_slice.stop + margin, size))
                for axis_slice, size in zip(tumour_box, state.grid.shape, strict=True)
            )
            crop_origin = np.array(
                [new.start - old.start for new, old in zip(box, tumour_box, strict=True)]
            )
            grid = state.grid.crop(box)
            offset = centre + (crop_origin - centre) / scale
            proxy = ndimage.affine_transform(
                tumour_proxy, [1 / scale] * 3, offset, grid.shape, order=1
            )
            yield Volume(proxy.clip(0, 1), grid)
