"""Intensity augmentation, which simulates other scanners and protocols."""

import torch
from torch import Tensor
from torch.nn import functional

from twin.core.scan import SEQUENCES
from twin.training.augmentation.fields import PatchRandom, blur_field

# Z-scores are shifted by this before a gamma curve, which needs positive intensities.
_ZERO_SIGNAL_SCORE = -5.0


def augment_intensities(images: Tensor, random: PatchRandom) -> Tensor:
    """Vary slice thickness, alignment, sharpness, contrast, bias and noise of each sequence.

    `images` is (sequence, x, y, z) in z-scores. Its background stays zero.
    """
    rng, count = random.rng, len(images)
    brain = images != 0
    images = torch.stack([_vary_resolution(image, random) for image in images])
    if random.draw_bool(0.4):
        gamma = random.to_channels(rng.lognormal(0, 0.3, count).clip(0.5, 1.7))
        signal = (1 - images / _ZERO_SIGNAL_SCORE).clamp(min=0.02)
        images = (1 - signal**gamma) * (_ZERO_SIGNAL_SCORE / gamma)
    bright_gain = rng.uniform(-0.3, 0.3, count) * (rng.random(count) < 0.5)
    images = images.addcmul(images.clamp(min=0), random.to_channels(bright_gain))
    offset = random.to_channels(rng.normal(0, 0.14, count))
    bias = offset + random.draw_uniform(0, 0.2) * random.draw_smooth_noise(100, count)
    images = bias.addcmul(images, random.to_channels(rng.lognormal(0, 0.13, count)))
    if random.draw_bool(0.3):
        noise_sd = random.to_channels(rng.uniform(0, 0.25, count))
        images = images.addcmul(random.draw_white_noise(*images.shape), noise_sd)
    return images * brain


def draw_dropped_sequences(probability: float, random: PatchRandom) -> list[int]:
    """With `probability`, return the indices of some sequences, but never of all."""
    if not random.draw_bool(probability):
        return []
    count = random.rng.choice((1, 2, 3), p=(0.6, 0.25, 0.15))
    return random.rng.permutation(len(SEQUENCES))[:count].tolist()


def drop_sequences(images: Tensor, indices: list[int]) -> Tensor:
    """Zero the sequences at `indices` in place, as inference does for a missing sequence."""
    for index in indices:
        images[index] = 0
    return images


def _vary_resolution(image: Tensor, random: PatchRandom) -> Tensor:
    rng = random.rng
    if random.draw_bool(0.14):
        axis = int(rng.choice(3, p=(0.15, 0.15, 0.7)))
        rows = image.movedim(axis, -1)
        slices = functional.avg_pool1d(rows, int(rng.integers(2, 7)), ceil_mode=True)
        image = functional.interpolate(slices, rows.shape[-1], mode="linear").movedim(-1, axis)
    if random.draw_bool(0.05):
        image = blur_field(image, random.draw_uniform(0.5, 1.1))
    elif random.draw_bool(0.05):
        image = image.lerp(blur_field(image, 1.0), random.draw_uniform(-1, 0))
    if random.draw_bool(0.04):  # a residual error of the registration between sequences
        image = image.roll(rng.integers(-1, 2, 3).tolist(), (0, 1, 2))
    return image
