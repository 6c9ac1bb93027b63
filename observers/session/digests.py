"""Digests of a volume's voxels and position, independent of its file encoding."""

import numpy as np
import xxhash

from twin.core.grid import Volume
from twin.core.labels import Segmentation
from twin.core.resample import crop_to_nonzero
from twin.observers.preprocessing.sanitization import canonicalize_volume

# Headers hold float32, so positions are quantized before hashing. The offset keeps round
# coordinates away from the quantization boundaries.
_POSITION_QUANTUM_MM = 0.1
_QUANTIZATION_OFFSET = 0.381966


def compute_volume_digest(volume: Volume) -> str:
    """Return the hex digest of `volume`, which must be cropped and canonicalized."""
    corners = np.floor(volume.grid.corners_mm / _POSITION_QUANTUM_MM + _QUANTIZATION_OFFSET).astype(
        int
    )
    digest = xxhash.xxh3_128(f"{volume.data.shape}{volume.data.dtype}{corners.tolist()}".encode())
    digest.update(volume.data.data)
    return digest.hexdigest()


def compute_mask_digest(mask: Segmentation) -> str:
    """Return a hex digest of the labels of `mask` and of its known tissue classes."""
    volume = Volume(mask.labels, mask.grid)
    return combine_digests(
        compute_volume_digest(canonicalize_volume(crop_to_nonzero(volume) or volume)),
        *sorted(tissue.name for tissue in mask.known),
    )


def combine_digests(*parts: str) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(parts).encode())
