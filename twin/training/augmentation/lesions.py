"""Changes to a patch's lesions: contrast, removal, new lesions, and findings that mimic them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twin.core.tissue_levels import T1C, T1N
from twin.observers.pgsmt.targets import BACKGROUND, CAVITY, ENHANCING, NON_ENHANCING, OEDEMA
from twin.training.augmentation.fields import (
    PatchRandom,
    blur_field,
    compute_partial_volume,
    feather_mask,
)
from twin.training.augmentation.patch import Patch, draw_enhancement, draw_oedema, draw_texture

CORE = NON_ENHANCING | ENHANCING
TUMOUR = CORE | OEDEMA


def relax_early_core(patch: Patch) -> Patch:
    """Also accept FLAIR abnormality for non-enhancing core that no enhancement encloses.

    Masks of the 2018 convention call solid non-enhancing tumour core, where later ones call it
    FLAIR abnormality. Both call necrosis core: it has enhancement on both sides along two axes.
    """
    enhancing = patch.select_voxels(ENHANCING)
    enclosing_axes = torch.zeros_like(patch.targets)
    for axis in range(3):
        preceding = enhancing.cumsum(axis, dtype=torch.int16)
        enclosing_axes += (preceding > 0) & (preceding < preceding.narrow(axis, -1, 1))
    solid = (patch.targets == NON_ENHANCING) & (enclosing_axes < 2)
    return patch.relabel_voxels(solid, NON_ENHANCING | OEDEMA)


def draw_enhancement_fraction(random: PatchRandom, *, change_probability: float) -> float:
    """Return the fraction of its enhancement that a tumour keeps: all, a faint part, or none."""
    if not random.draw_bool(change_probability):
        return 1.0
    return random.draw_uniform(0.25, 0.7) if random.draw_bool(0.55) else 0.0


def reduce_enhancement(patch: Patch, fraction: float, random: PatchRandom) -> Patch:
    """Keep `fraction` of the tumour's contrast uptake, as under an antiangiogenic drug.

    Tumour without uptake may be called non-enhancing core or FLAIR abnormality.
    """
    if fraction == 1:
        return patch
    white, csf = patch.levels.white_matter, patch.levels.csf
    slope = np.clip((white - csf)[T1C] / max((white - csf)[T1N], 0.5), 0.3, 1.2)
    slope *= random.draw_uniform(0.8, 1.1)
    unenhanced = float(white[T1C]) + float(slope) * (patch.images[T1N] - float(white[T1N]))
    enhancing = patch.targets == ENHANCING
    region = patch.select_voxels(TUMOUR if random.draw_bool(0.5) else CORE)
    weight = (1 - fraction) * feather_mask(region) * patch.support[T1C] * patch.support[T1N]
    images = patch.images.clone()
    images[T1C].lerp_(unenhanced, weight)
    reduced = replace(patch, images=images)
    if fraction > 0:
        return reduced
    return reduced.relabel_voxels(enhancing & (weight > 0), NON_ENHANCING | OEDEMA)


def draw_lesion_contrast(random: PatchRandom) -> np.ndarray:
    """Return a factor on the lesion's contrast in each sequence."""
    contrast = random.rng.uniform(0.5, 1.25, 4)
    contrast[T1C] = max(contrast[T1N], 0.75)
    return contrast


def scale_lesion_contrast(patch: Patch, contrast: np.ndarray, random: PatchRandom) -> Patch:
    weight = feather_mask(patch.select_voxels(TUMOUR), 2.0)
    return patch.paint_tissue(patch.images * random.to_channels(contrast), weight)


def estimate_healthy_images(patch: Patch, contralateral: Patch, random: PatchRandom) -> Tensor:
    """Return the other hemisphere's tissue, with white matter where that is missing or diseased."""
    usable = (contralateral.targets == BACKGROUND) * contralateral.brain
    weight = (2 * blur_field(usable, 1.5) - 1).clamp(min=0) ** 2
    white_matter = draw_texture(patch.levels.white_matter, (0.1, 0.2, -0.15, -0.15), random)
    return white_matter.lerp(contralateral.images, weight)


def remove_lesions(patch: Patch, healthy_images: Tensor) -> Patch:
    """Return the patch as a tumour-free brain."""
    lesions = patch.select_voxels(TUMOUR | CAVITY)
    return patch.paint_tissue(healthy_images, feather_mask(lesions, 3.0), BACKGROUND)


def graft_lesion(patch: Patch, donor: Patch) -> Patch:
    """Blend the donor's lesions, with a margin of its own brain, into `patch`."""
    weight = feather_mask(donor.select_voxels(TUMOUR), 2.0) * donor.brain * patch.brain
    weight *= patch.targets != CAVITY
    images = patch.images.lerp(donor.images, weight * donor.support * patch.support)
    return replace(
        patch, images=images, targets=torch.where(weight > 0.5, donor.targets, patch.targets)
    )


@dataclass(frozen=True, eq=False)
class Nodule:
    """A painted enhancing lesion of 0.1 to 4 mL. `depth_mm` is its signed distance field."""

    depth_mm: Tensor
    oedema_mm: float

    @classmethod
    def draw_random(cls, random: PatchRandom) -> Self:
        radius_mm = random.draw_uniform(3, 10)
        offsets = random.compute_offsets(random.rng.uniform(-0.3, 0.3, 3) * random.size)
        roughness = random.draw_uniform(0, 0.2) * radius_mm * random.draw_smooth_noise(8)
        depth_mm = radius_mm - offsets.square().sum(dim=0).sqrt() + roughness
        return cls(depth_mm, random.draw_uniform(1, 8) if random.draw_bool(0.55) else 0.0)

    def paint_nodule(self, patch: Patch, random: PatchRandom) -> Patch:
        tissue = (patch.estimate_csf_fraction(1.0) < 0.6) & (patch.targets != CAVITY)
        if self.oedema_mm:
            depth_mm = self.depth_mm + self.oedema_mm * (1 + 0.3 * random.draw_smooth_noise(14))
            weight = compute_partial_volume(depth_mm, 3) * (tissue & ~patch.select_voxels(CORE))
            patch = patch.paint_tissue(draw_oedema(patch.levels, random), weight, OEDEMA)
        weight = compute_partial_volume(self.depth_mm, random.draw_uniform(1, 2)) * tissue
        return patch.paint_tissue(draw_enhancement(patch.levels, random), weight, ENHANCING)


def add_haemorrhage(patch: Patch, random: PatchRandom) -> Patch:
    """Make part of the lesion bright on T1 with and without contrast, which is not enhancement."""
    blood = (random.draw_smooth_noise(9) - random.draw_uniform(0.5, 1.5)).clamp(0, 1)
    blood *= blur_field(patch.select_voxels(NON_ENHANCING), 1.0)
    gain = random.draw_uniform(2, 5)
    change = (0.7 * gain, gain, random.draw_uniform(-2, 1), random.draw_uniform(-3, 0))
    return patch.paint_tissue(patch.images + random.to_channels(change), blood)


def add_dural_changes(patch: Patch, random: PatchRandom) -> Patch:
    """Add an enhancing dural sheet, and sometimes a collection beneath it. Neither is tumour."""
    depth_mm = 3 * torch.special.ndtri(blur_field(patch.brain, 3.0).clamp(0.01, 0.9999))
    extent = (random.draw_smooth_noise(60) + random.draw_uniform(-0.3, 1)).clamp(0, 1)
    extent *= patch.select_voxels(BACKGROUND)
    levels, dura_mm = patch.levels, random.draw_uniform(0.5, 3)
    if random.draw_bool(0.4):
        level = levels.csf + random.draw_uniform(0, 1) * np.array([1.0, 1.5, 4.5, 0])
        weight = compute_partial_volume(extent * random.draw_uniform(3, 7) - 1 - depth_mm)
        patch = patch.paint_tissue(random.to_channels(level), weight * (extent > 0))
    uptake = (random.draw_uniform(1.5, 4.5), 0, random.draw_uniform(0, 2), 0)
    weight = extent * compute_partial_volume(dura_mm - depth_mm)
    return patch.paint_tissue(random.to_channels(uptake), weight)
