"""Canonicalize voxel data: finite values, a zero background and a compact exact dtype."""

from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.resample import crop_to_nonzero, reorient_to_ras

# Non-finite voxels are interpolated up to this fraction of a volume. Above it, they mean "not
# imaged".
_MAX_INTERPOLATED_FRACTION = 0.005
# Of float32's 24 significand bits, 11 remain, which is far below the noise of a scan.
_DISCARDED_MANTISSA_BITS = 13
_NEIGHBOUR_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def sanitize_image(volume: Volume, path: Path) -> Volume:
    """Return `volume` in canonical form, with finite values and cropped to its non-zero voxels.

    Raises:
        InputError: If it is constant, binary or has too many NaNs. The message names `path`.
    """
    background = _estimate_background(volume.data)
    data = volume.data - np.float32(background) if background else volume.data
    brain = crop_to_nonzero(Volume(fill_non_finite(data, path), volume.grid))
    if brain is None:
        raise InputError(f"{path} is blank: all its voxels are equal. Replace or remove it.")
    brain = canonicalize_volume(brain)
    if np.ptp(brain.data[brain.data != 0]) == 0:
        raise InputError(f"{path} is a mask, not an image: it has one value. Replace or remove it.")
    return brain


def canonicalize_volume(volume: Volume) -> Volume:
    """Return `volume` in RAS axis order and C layout, as 16-bit integers if exact, else float32."""
    volume = reorient_to_ras(volume)
    data = volume.data
    low, high = data.min(), data.max()
    for dtype in (np.int16, np.uint16):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            narrowed = data.astype(dtype)
            if data.dtype.kind != "f" or np.array_equal(narrowed, data):
                return Volume(np.ascontiguousarray(narrowed), volume.grid)
    # Adding zero turns -0.0 into 0.0, whose bytes differ.
    return Volume(np.add(data, 0, dtype=np.float32, order="C"), volume.grid)


def reduce_float_precision(values: np.ndarray) -> np.ndarray:
    """Round `values` to float32 with 11 significand bits; the rest is incompressible noise."""
    bits = values.astype(np.float32, copy=False).view(np.uint32) + (
        1 << _DISCARDED_MANTISSA_BITS - 1
    )
    bits >>= _DISCARDED_MANTISSA_BITS
    bits <<= _DISCARDED_MANTISSA_BITS
    return bits.view(np.float32)


def fill_non_finite(data: np.ndarray, path: Path) -> np.ndarray:
    """Replace NaN and infinity in `data` in place, and return it.

    Sparse values are interpolated. Many values are background (zero) if any touches the border.

    Raises:
        InputError: If many values are non-finite and none is on the border, or all are non-finite.
    """
    if data.dtype.kind != "f" or (finite := np.isfinite(data)).all():
        return data
    missing = ~finite
    missing_count = np.count_nonzero(missing)
    if missing_count <= _MAX_INTERPOLATED_FRACTION * data.size:
        _fill_from_neighbours(data, np.argwhere(missing))
    elif missing_count < data.size and _get_border_voxels(missing).any():
        data[missing] = 0
    else:
        raise InputError(
            f"{path} has {missing_count:,} non-finite voxels (NaN or infinity), too many to fill "
            "in. Repeat the step that wrote it."
        )
    return data


def _fill_from_neighbours(data: np.ndarray, missing_indices: np.ndarray) -> None:
    """Fill inwards with the upper median of 6 neighbours, which keeps label values discrete."""
    data[*missing_indices.T] = np.nan
    while len(missing_indices):
        neighbour_indices = np.clip(
            missing_indices[:, None] + _NEIGHBOUR_OFFSETS, 0, np.array(data.shape) - 1
        )
        values = np.sort(data[*neighbour_indices.T], axis=0)  # NaN sorts last.
        median_index = np.count_nonzero(~np.isnan(values), axis=0) // 2
        data[*missing_indices.T] = medians = values[median_index, np.arange(len(missing_indices))]
        missing_indices = missing_indices[np.isnan(medians)]


def _estimate_background(data: np.ndarray) -> float:
    """Return the value of most border voxels, as after z-scoring. Zero if there is none."""
    border = _get_border_voxels(data)
    finite = border[np.isfinite(border)]
    if not finite.any():
        return 0
    median = np.partition(finite, finite.size // 2)[finite.size // 2]
    return float(median) if np.count_nonzero(finite == median) > border.size / 2 else 0


def _get_border_voxels(data: np.ndarray) -> np.ndarray:
    faces = (np.moveaxis(data, axis, 0)[end] for axis in range(3) for end in (0, -1))
    return np.concatenate([face.ravel() for face in faces])
