"""A labelled patch, and the painting of simulated tissue into it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twin.core.tissue_levels import TissueLevels, compute_fluid_score
from twin.training.augmentation.fields import PatchRandom, blur_field


@dataclass(frozen=True, eq=False)
class Patch:
    """`images` is (sequence, x, y, z) in z-scores, and `targets` is (x, y, z) class sets.

    `support` is 1 where a sequence has signal, so nothing is painted outside the brain or into a
    missing sequence. `levels` are those of the visit that the patch came from.
    """

    images: Tensor
    targets: Tensor
    support: Tensor
    levels: TissueLevels

    @cached_property
    def brain(self) -> Tensor:
        return self.support.amax(dim=0)

    def select_voxels(self, class_set: int) -> Tensor:
        """Return the voxels whose target allows any class of `class_set`."""
        return self.targets & class_set != 0

    def paint_tissue(self, images: Tensor, weight: Tensor, target: int | None = None) -> Self:
        """Blend `images` in by `weight` (x, y, z), and set `target` where it is above a half."""
        painted = replace(self, images=self.images.lerp(images, weight * self.support))
        return painted if target is None else painted.relabel_voxels(weight > 0.5, target)

    def relabel_voxels(self, mask: Tensor, target: int) -> Self:
        return replace(self, targets=self.targets.masked_fill(mask & (self.brain > 0), target))

    def estimate_csf_fraction(self, sigma_mm: float) -> Tensor:
        """Return the local fraction of voxels with the signal of CSF."""
        threshold = 0.55 * float(compute_fluid_score(self.levels.csf))
        return blur_field(compute_fluid_score(self.images) > threshold, sigma_mm)


def draw_texture(level: np.ndarray, spread: tuple[float, ...], random: PatchRandom) -> Tensor:
    """Return tissue (sequence, x, y, z) at `level`, which varies by `spread` z-scores."""
    coarse, fine = (random.draw_smooth_noise(scale_mm) for scale_mm in (10, 3))
    amplitude = random.to_channels(np.multiply(spread, random.rng.uniform(0.3, 1.3, len(spread))))
    grain = random.draw_white_noise(len(spread), *coarse.shape) * random.draw_uniform(0.02, 0.12)
    return torch.addcmul(grain + random.to_channels(level), amplitude, 0.8 * coarse + 0.6 * fine)


def draw_oedema(levels: TissueLevels, random: PatchRandom) -> Tensor:
    contrast = (levels.flair - levels.white_matter) * random.draw_uniform(0.6, 1.1)
    return draw_texture(levels.white_matter + contrast, (-0.1, -0.12, 0.35, 0.3), random)


def draw_enhancement(levels: TissueLevels, random: PatchRandom) -> Tensor:
    level = levels.enhancing * random.rng.uniform(0.65, 1.25, len(levels.enhancing))
    level[0] = max(level[0], levels.white_matter[0] + 1)
    return draw_texture(level, (0.6, 0.15, 0.35, 0.35), random)
