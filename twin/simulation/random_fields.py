"""Smooth random fields and distance fields for lesion simulation, on 1 mm grids."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from twin.core.boxes import bounding_box

MAX_DISTANCE_MM = 60.0


def upsample_field(coarse: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return `coarse` interpolated trilinearly to `shape`, as float32."""
    volume = torch.from_numpy(coarse.astype(np.float32))[None, None]
    return functional.interpolate(volume, tuple(shape), mode="trilinear")[0, 0].numpy()


def sample_smooth_noise(
    shape: Sequence[int], scale_mm: float, rng: np.random.Generator
) -> np.ndarray:
    """Return noise with approximately unit variance and a feature size of about `scale_mm`."""
    white_noise = rng.standard_normal([int(2 * n / scale_mm) + 3 for n in shape], dtype=np.float32)
    coarse = ndimage.gaussian_filter(white_noise, 0.8, mode="wrap")
    return upsample_field(coarse / coarse.std(), shape)


def apply_gaussian_blur(field: np.ndarray, sigma_mm: float) -> np.ndarray:
    return ndimage.gaussian_filter(field.astype(np.float32), sigma_mm, truncate=2.5)


def compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    """Return the distance in mm to the surface of `mask`, negative inside; computed at 2 mm."""
    distance = np.full(mask.shape, MAX_DISTANCE_MM, dtype=np.float32)
    box = bounding_box(mask, margin=28)
    if box is not None:
        fine = torch.from_numpy(mask[box].astype(np.float32))[None]
        occupancy = functional.avg_pool3d(fine, 2, ceil_mode=True)[0].numpy()
        inside = occupancy >= min(0.5, occupancy.max())
        outward, inward = map(ndimage.distance_transform_edt, (~inside, inside))
        distance[box] = upsample_field(
            2 * np.where(inside, 0.5 - inward, outward - 0.5), mask[box].shape
        )
    return distance


def compute_distance_from_point(point: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return each voxel's Euclidean distance in mm from the voxel index `point`."""
    x, y, z = (np.arange(n, dtype=np.float32) - float(c) for n, c in zip(shape, point, strict=True))
    return np.sqrt(x[:, None, None] ** 2 + y[:, None] ** 2 + z**2)


def select_lowest_voxels(score: np.ndarray, allowed: np.ndarray, volume_ml: float) -> np.ndarray:
    """Return the mask of the `allowed` 1 mm voxels of lowest `score` that total `volume_ml`."""
    candidates = score[allowed]
    voxel_count = min(round(volume_ml * 1000), candidates.size)
    if voxel_count < 1:
        return np.zeros_like(allowed)
    return allowed & (score <= np.partition(candidates, voxel_count - 1)[voxel_count - 1])


def sample_voxel(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the index of a uniformly sampled voxel of `mask`."""
    return np.array(np.unravel_index(rng.choice(np.flatnonzero(mask)), mask.shape))
