"""Baseline process models with no learned parameters, against which the others are compared."""

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.errors import InputError
from twin.core.protocols import ModelInfo
from twin.core.state import Proposal, State

MAX_DILATION_RADIUS_MM = 10


class PersistenceModel:
    """Proposes the current proxy, unchanged, at every horizon."""

    def propose(self, state: State, days: int) -> Proposal:
        return Proposal(state.grid, days, state.proxy)


class DilationModel:
    """Proposes the grey-scale dilation of the proxy by `radius_mm`, at every horizon."""

    def __init__(self, radius_mm: int | str = 1) -> None:
        if str(radius_mm) not in map(str, range(1, MAX_DILATION_RADIUS_MM + 1)):
            raise InputError(
                f"The dilation radius_mm must be an integer from 1 to {MAX_DILATION_RADIUS_MM}; "
                f"got {radius_mm!r}. Pass it as in dilation:2."
            )
        self.radius_mm = int(radius_mm)
        self.info = ModelInfo(fingerprint=f"radius {self.radius_mm}")

    def propose(self, state: State, days: int) -> Proposal:
        return Proposal(state.grid, days, self.dilate_proxy(state.proxy))

    def dilate_proxy(self, proxy: np.ndarray) -> np.ndarray:
        """Return the (X, Y, Z) array of the maximum of `proxy` within `radius_mm` of each voxel."""
        # SciPy is slow to import.
        from scipy.ndimage import grey_dilation

        radius = self.radius_mm
        footprint = np.square(np.indices((2 * radius + 1,) * 3) - radius).sum(axis=0) <= radius**2
        dilated = np.zeros(proxy.shape, dtype=proxy.dtype)
        if box := bounding_box(proxy, margin=radius):
            dilated[box] = grey_dilation(proxy[box], footprint=footprint, mode="constant")
        return dilated
