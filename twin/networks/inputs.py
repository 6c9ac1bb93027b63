"""MRI normalization and channel stacking for both networks."""

from collections.abc import Mapping

import numpy as np

from twin.core.boxes import bounding_box, crop_with_padding, get_box_shape
from twin.core.grid import Box
from twin.core.scan import SEQUENCES


def normalize_intensity(image: np.ndarray) -> np.ndarray:
    """Return `image` as float32, with non-zero voxels z-scored and the background at zero."""
    brain_mask = image != 0
    values = image[brain_mask].astype(np.float32)
    z_scores = np.zeros(image.shape, dtype=np.float32)
    if values.size:
        values -= values.mean(dtype=np.float64)
        z_scores[brain_mask] = values / (np.sqrt(np.square(values).mean(dtype=np.float64)) or 1)
    return z_scores


def stack_mri_channels(images: Mapping[str, np.ndarray], box: Box) -> np.ndarray:
    """Return `box` of `images` as a float32 (x, y, z, 4) array in the order of `SEQUENCES`.

    Each image is z-scored over the whole brain, not over `box`. A missing sequence is zero.
    """
    channels = np.zeros((*get_box_shape(box), len(SEQUENCES)), dtype=np.float32)
    for sequence, image in images.items():
        if brain_box := bounding_box(image):
            relative_box = tuple(
                slice(axis_slice.start - brain_slice.start, axis_slice.stop - brain_slice.start)
                for axis_slice, brain_slice in zip(box, brain_box, strict=True)
            )
            channels[..., SEQUENCES.index(sequence)] = crop_with_padding(
                normalize_intensity(image[brain_box]), relative_box
            )
    return channels
