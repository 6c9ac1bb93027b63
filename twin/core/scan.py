"""An observer's input and output: a visit's scan and its observation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from twin.core.grid import Grid
from twin.core.labels import Segmentation, Tissue
from twin.core.proxy import compute_tumour_proxy

# The channel order of both networks.
SEQUENCES = ("t1c", "t1n", "flair", "t2w")

# Named arrays that an observer passes from one visit to the next. Empty at the first visit.
Memory = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Scan:
    """A visit's image arrays on the twin's grid.

    Attributes:
        grid: The twin's 1 mm RAS grid.
        images: Arrays of shape `grid.shape`, zero outside the brain, keyed by any subset of
            `SEQUENCES`. Empty for a visit that has only a mask.
        mask: The user-supplied segmentation, if any, on its native grid.
    """

    grid: Grid
    images: Mapping[str, np.ndarray]
    mask: Segmentation | None = None


@dataclass(frozen=True, eq=False)
class Observation:
    """A scan with its segmentation.

    Attributes:
        scan: The visit's images.
        segmentation: The labels, on `scan.grid`.
        memory: The arrays that the observer receives at the next visit.
    """

    scan: Scan
    segmentation: Segmentation
    memory: Memory = field(default_factory=dict)

    @cached_property
    def proxy(self) -> np.ndarray:
        """The float32 tumour proxy of the known classes, in [0, 1] with shape `scan.grid.shape`."""
        return compute_tumour_proxy(self.segmentation.labels, self.segmentation.known)

    @cached_property
    def cavity(self) -> np.ndarray:
        """The boolean resection-cavity mask, with shape `scan.grid.shape`."""
        return self.segmentation.labels == Tissue.CAVITY.value
