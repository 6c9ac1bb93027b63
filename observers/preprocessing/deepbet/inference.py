"""Two-stage brain extraction: locate the brain at 128³, then segment its bounding box at 256³.

The constants are those that the weights were published with.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import interpolate

from twin.observers.preprocessing.deepbet.network import load_network

_COARSE_SHAPE = (128, 128, 128)
_FINE_SHAPE = (256, 256, 256)
_WINDOW_QUANTILES = (0.005, 0.995)
_INPUT_MEAN, _INPUT_STD = 0.449, 0.226
_MIN_SLICE_BRAIN_FRACTION = 0.02
_BOX_SCALE = np.float32(1.2)


@torch.inference_mode()
def predict_brain_mask(head: np.ndarray) -> np.ndarray:
    """Return a boolean mask with the shape of the RAS array `head`. Empty if no brain is found."""
    image = torch.from_numpy(head.astype(np.float32)).nan_to_num()
    coarse_image = _resize_nearest(image, _COARSE_SHAPE)
    window = [coarse_image.quantile(quantile) for quantile in _WINDOW_QUANTILES]
    coarse_probability = _predict_probability("bbox_model.pt", coarse_image, *window)
    box = _compute_bounding_box(_select_largest_component(coarse_probability), head.shape)
    mask = np.zeros(head.shape, bool)
    if box is not None and mask[box].size:
        fine_image = _resize_nearest(image[box], _FINE_SHAPE)
        probability = _predict_probability("model.pt", fine_image, *window)
        component = _select_largest_component(_resize_nearest(probability, mask[box].shape))
        mask[box] = ndimage.binary_fill_holes(component)
    return mask


def _predict_probability(weights_name: str, image: Tensor, low: Tensor, high: Tensor) -> Tensor:
    windowed = ((image - low) / (high - low)).clamp(0, 1)
    z_scores = (windowed - windowed.mean()) / windowed.std()
    return load_network(weights_name)((z_scores * _INPUT_STD + _INPUT_MEAN)[None, None])[0]


def _resize_nearest(volume: Tensor, shape: tuple[int, ...]) -> Tensor:
    return interpolate(volume[None, None], shape, mode="nearest-exact")[0, 0]


def _select_largest_component(probability: Tensor) -> np.ndarray:
    """Return the largest 26-connected component of `probability` > 0.5, which may be empty."""
    components, _ = ndimage.label((probability > 0.5).numpy(), np.ones((3, 3, 3)))
    voxel_counts = np.bincount(components.ravel(), minlength=2)
    return components == 1 + voxel_counts[1:].argmax()


def _compute_bounding_box(
    coarse_mask: np.ndarray, shape: tuple[int, ...]
) -> tuple[slice, ...] | None:
    """Return the enlarged box of `coarse_mask` in an array of `shape`. None if it is too small."""
    box = []
    for axis, length in enumerate(shape):
        brain_fractions = np.moveaxis(coarse_mask, axis, 0).mean(axis=(1, 2))
        indices = np.flatnonzero(brain_fractions > _MIN_SLICE_BRAIN_FRACTION)
        if not indices.size:
            return None
        start, stop = np.array([indices[0], indices[-1] + 1]) * length / len(brain_fractions)
        centre = round((start + stop) / 2)
        radius = round(_BOX_SCALE * np.float32(stop - start)) / 2
        box.append(slice(max(int(centre - radius), 0), int(centre + radius)))
    return tuple(box)
