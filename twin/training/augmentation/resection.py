"""Simulated resection of a real tumour: the cavity, its contents, its wall and any recurrence.

The labels follow the BraTS 2024 post-treatment convention. Thick or nodular enhancement is tumour,
and a thin line along the wall is not. The cavity includes fluid, blood, air and protein.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from twin.core.tissue_levels import TissueLevels
from twin.observers.pgsmt.targets import BACKGROUND, CAVITY, ENHANCING, NON_ENHANCING, OEDEMA
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation.fields import (
    PatchRandom,
    blur_field,
    compute_partial_volume,
    estimate_depth_mm,
    feather_mask,
)
from twin.training.augmentation.lesions import CORE, TUMOUR
from twin.training.augmentation.patch import Patch, draw_enhancement, draw_oedema, draw_texture
from twin.training.augmentation.spatial import PatchTransform

# Below this equivalent radius of the core, the surgeon's target is the whole tumour.
MIN_CORE_RADIUS_MM = 6.0


@dataclass(frozen=True, eq=False)
class Resection:
    """The geometry of one operation, in patch coordinates. Every later visit shares it.

    `margin_mm` is the distance from the tumour's surface to the cavity wall. `corridor_mm` and
    `slab_mm` are the signed distances to the surgical approach and to the walls of a slit.
    `collapse` is the displacement of the brain when the cavity has collapsed fully.
    """

    target: int
    margin_mm: Tensor
    corridor_mm: Tensor | None
    slab_mm: Tensor | None
    collapse: Tensor
    max_collapse_mm: float
    wall_pattern: Tensor

    @classmethod
    def draw_random(
        cls, visit: CachedVisit, transform: PatchTransform, random: PatchRandom, *, ring: bool
    ) -> Self:
        """With `ring`, the cavity lies inside the tumour's rim, which can then recur around it."""
        rng, radius_mm = random.rng, max(visit.core_radius_mm, 8)
        offsets = random.compute_offsets(transform.to_patch(visit.lesion_centre))
        offsets += random.draw_uniform(1, 3) * random.draw_smooth_noise(30, 3)
        squared_distance = offsets.square().sum(dim=0)
        roughness = random.draw_uniform(0.5, 2.2) * random.draw_smooth_noise(18)
        roughness += random.draw_uniform(0.1, 1) * random.draw_smooth_noise(6)
        margin_mm = roughness + (random.draw_uniform(-6, -2) if ring else rng.uniform(-2.5, 3))

        outward = np.linalg.solve(transform.axes, visit.lesion_centre - np.divide(visit.shape, 2))
        outward = outward / max(np.linalg.norm(outward), 1) + 0.3 * random.draw_direction()
        outward /= np.linalg.norm(outward)
        corridor_mm = None
        if random.draw_bool(0.4 if ring else 0.65):
            along = random.transform_vectors(outward[None], offsets)[0].clamp(min=0)
            across = (squared_distance - along.square()).clamp(min=0).sqrt()
            corridor_mm = random.draw_uniform(1, 0.75 * radius_mm) - across + roughness

        # The first axis is normal to the approach, because walls fall together across it.
        normal = np.cross(outward, random.draw_direction())
        frame = Rotation.align_vectors([[1, 0, 0]], [normal])[0].as_matrix()
        local = random.transform_vectors(frame, offsets)
        amplitudes_mm = radius_mm * rng.uniform(0, 0.55) * rng.uniform(0.3, 1, 3)
        slab_mm = None
        if not ring and random.draw_bool(0.25):
            amplitudes_mm[0] = radius_mm * rng.uniform(0.5, 0.8)
            slab_mm = random.draw_uniform(1.2, 4) + 0.5 * roughness - local[0].abs()
        envelope = torch.exp(squared_distance / (-2 * (1.5 * radius_mm + 10) ** 2))
        pull = torch.tanh(local / (0.4 * radius_mm)) * envelope
        return cls(
            CORE if visit.core_radius_mm >= MIN_CORE_RADIUS_MM else TUMOUR,
            margin_mm,
            corridor_mm,
            slab_mm,
            random.transform_vectors(frame.T * amplitudes_mm, pull),
            float(np.linalg.norm(amplitudes_mm)),
            random.draw_smooth_noise(30),
        )

    def add_collapse(self, transform: PatchTransform, fraction: float) -> PatchTransform:
        """Return `transform` with `fraction` of the cavity's collapse."""
        return transform.add_displacement(fraction * self.collapse, fraction * self.max_collapse_mm)

    def paint_cavity(
        self, patch: Patch, healthy_images: Tensor, random: PatchRandom, *, has_history: bool
    ) -> Patch:
        """Return the patch after the operation, with or without residual or recurrent tumour.

        A fully enhancing wall is rare unless `has_history`: in one scan, it resembles necrosis.
        """
        depth_mm = self._compute_cavity_depth(patch)
        patch = self._remove_tumour(patch, healthy_images, depth_mm, random)
        if random.draw_bool(0.3):
            patch = _expand_ventricles(patch, depth_mm, random)
        tissue = (patch.estimate_csf_fraction(1.0) < 0.5) | ~patch.select_voxels(BACKGROUND)
        patch = _paint_gliosis(patch, depth_mm, tissue, random)
        if random.draw_bool(0.45):
            coverage = random.draw_uniform(-1, 2.5 if has_history else 0.8)
            patch = self._paint_recurrence(patch, depth_mm, tissue, coverage, random)
        patch = _paint_wall(patch, depth_mm, random)
        weight = compute_partial_volume(depth_mm, random.draw_uniform(1, 3))
        return patch.paint_tissue(_draw_contents(patch.levels, depth_mm, random), weight, CAVITY)

    def paint_ring_recurrence(self, patch: Patch, random: PatchRandom) -> Patch:
        """Return the real tumour as a recurrence around the cavity, where its necrosis lay.

        The necrosis may keep its real appearance, so only the earlier visit identifies the cavity.
        """
        depth_mm = self._compute_cavity_depth(patch)
        necrosis = patch.select_voxels(NON_ENHANCING)
        weight = compute_partial_volume(depth_mm)
        painted = weight * (1 - blur_field(necrosis, 0.7)) if random.draw_bool(0.4) else weight
        patch = patch.paint_tissue(_draw_contents(patch.levels, depth_mm, random), painted)
        return patch.relabel_voxels(necrosis, NON_ENHANCING | CAVITY).relabel_voxels(
            weight > 0.5, CAVITY
        )

    def _compute_cavity_depth(self, patch: Patch) -> Tensor:
        depth_mm = estimate_depth_mm(patch.select_voxels(self.target)) + self.margin_mm
        # Far from the tumour, the depth saturates, and the margin's noise must not reach zero.
        depth_mm -= 20 * (1 - 200 * blur_field(patch.select_voxels(self.target), 4.0)).clamp(min=0)
        if self.corridor_mm is not None:
            depth_mm = torch.maximum(depth_mm, self.corridor_mm)
        if self.slab_mm is not None:
            depth_mm = torch.minimum(depth_mm, self.slab_mm)
        return torch.minimum(depth_mm, 24 * (0.4 - _estimate_ventricle_fraction(patch)))

    def _remove_tumour(
        self, patch: Patch, healthy_images: Tensor, depth_mm: Tensor, random: PatchRandom
    ) -> Patch:
        core = patch.select_voxels(CORE)
        removed = feather_mask(core)
        if random.draw_bool(0.4):  # residual tumour along part of the wall
            removed *= (3 * (random.draw_uniform(0, 1.2) - self.wall_pattern)).clamp(0, 1)
        necrosis = patch.targets == NON_ENHANCING
        patch = patch.relabel_voxels(necrosis & (depth_mm > -4), NON_ENHANCING | CAVITY)
        oedema = draw_oedema(patch.levels, random)
        patch = patch.paint_tissue(oedema, removed).relabel_voxels(core & (removed > 0.5), OEDEMA)
        if random.draw_bool(0.55):  # the oedema resolves, last near the cavity
            proximity = blur_field(depth_mm > 0, 7.0) + blur_field(patch.select_voxels(CORE), 4.0)
            score = proximity + 0.03 * random.draw_smooth_noise(18) - random.draw_uniform(0, 0.5)
            resolved = feather_mask(patch.select_voxels(TUMOUR), 3.0) * (-20 * score).clamp(0, 1)
            patch = patch.paint_tissue(healthy_images, resolved, BACKGROUND)
        return patch

    def _paint_recurrence(
        self, patch: Patch, depth_mm: Tensor, tissue: Tensor, coverage: float, random: PatchRandom
    ) -> Patch:
        extent = (2 * (self.wall_pattern + coverage)).clamp(0, 1)
        thickness_mm = random.draw_uniform(3, 7) * (1 + 0.3 * random.draw_smooth_noise(10))
        weight = compute_partial_volume(depth_mm + extent * (thickness_mm + 1) - 1) * tissue
        return patch.paint_tissue(draw_enhancement(patch.levels, random), weight, ENHANCING)


def _estimate_ventricle_fraction(patch: Patch) -> Tensor:
    deep = (blur_field(patch.brain, 8.0) > 0.97) & (patch.targets == BACKGROUND)
    return blur_field((patch.estimate_csf_fraction(1.5) > 0.6) & deep, 1.0)


def _expand_ventricles(patch: Patch, depth_mm: Tensor, random: PatchRandom) -> Patch:
    """Ventricles expand towards lost tissue, and must not be labelled as cavity."""
    proximity = (8 * blur_field(depth_mm > 0, 14.0)).clamp(max=1)
    reach = blur_field(_estimate_ventricle_fraction(patch), random.draw_uniform(2, 4))
    weight = (12 * (reach - 0.5 + 0.42 * proximity)).clamp(0, 1) * (-1 - depth_mm).clamp(0, 1)
    return patch.paint_tissue(
        draw_texture(patch.levels.csf, (0.05,) * 4, random), weight, BACKGROUND
    )


def _paint_gliosis(patch: Patch, depth_mm: Tensor, tissue: Tensor, random: PatchRandom) -> Patch:
    width_mm = random.draw_uniform(0, 5) * (1 + 0.5 * random.draw_smooth_noise(18))
    weight = compute_partial_volume(depth_mm + width_mm - 1, 2.5)
    weight *= blur_field(tissue & (patch.targets == BACKGROUND), 0.7)
    painted = patch.paint_tissue(draw_oedema(patch.levels, random), weight)
    return painted.relabel_voxels((weight > 0.5) & (patch.targets == BACKGROUND), OEDEMA)


def _paint_wall(patch: Patch, depth_mm: Tensor, random: PatchRandom) -> Patch:
    """Add the thin findings of a healing wall: linear enhancement, blood and haemosiderin."""
    line = torch.exp(-((depth_mm + 0.7) / random.draw_uniform(0.5, 1.0)).square())
    line *= ~patch.select_voxels(ENHANCING)
    for probability, change in (
        (0.45, (3.5, 0, 0, 0)),
        (0.25, (2.8, 4.0, 1.0, 0)),
        (0.25, (0, -0.5, -3.0, -3.0)),
    ):
        if random.draw_bool(probability):
            extent = (random.draw_smooth_noise(14) + random.draw_uniform(0, 1.5)).clamp(0, 1)
            shift = random.to_channels(np.multiply(change, random.draw_uniform(0.4, 1.1)))
            patch = patch.paint_tissue(patch.images + shift, line * extent)
    return patch


def _draw_contents(levels: TissueLevels, depth_mm: Tensor, random: PatchRandom) -> Tensor:
    """Fluid, which protein makes bright on FLAIR, with any clot, sediment and air."""
    protein = random.draw_uniform(0, 1.1) if random.draw_bool(0.6) else 0.0
    bright_flair = max(levels.flair[2], 1.5)
    t1_rise = (levels.white_matter - levels.csf)[:2] * protein * random.draw_uniform(0.1, 0.7)
    rise = (*t1_rise, protein * (bright_flair - levels.csf[2]), random.draw_uniform(-0.6, 0.6))
    debris = 3 if random.draw_bool(0.3) else 1
    spread = (0.08 * debris, 0.1 * debris, (0.1 + 0.15 * protein) * debris, -0.2 * debris)
    contents = draw_texture(levels.csf + rise, spread, random)
    if random.draw_bool(0.4):
        for _ in range(random.rng.integers(1, 3)):
            clot = draw_texture(_draw_blood_level(levels, random), (0.3, 0.4, 0.6, 0.7), random)
            contents = contents.lerp(clot, _draw_deposit(depth_mm, random))
    if random.draw_bool(0.15):
        bubbles = random.draw_smooth_noise(6 if random.draw_bool(0.4) else 30)
        weight = (5 * (bubbles - random.draw_uniform(0.6, 1.6))).clamp(0, 1)
        contents = contents.lerp(random.to_channels(levels.signal_void - 0.2), weight)
    return contents


def _draw_blood_level(levels: TissueLevels, random: PatchRandom) -> np.ndarray:
    """From deoxyhaemoglobin (isointense on T1, dark on T2) to methaemoglobin (bright on both)."""
    t1_rise, t2_level = random.draw_uniform(-1.2, 3), random.draw_uniform(-1.8, 2.5)
    t1_levels = levels.white_matter[:2] + np.array([0.7, 1]) * t1_rise
    return np.array([*t1_levels, t2_level + random.draw_uniform(-0.5, 1.5), t2_level])


def _draw_deposit(depth_mm: Tensor, random: PatchRandom) -> Tensor:
    """Return where blood lies: in clumps, along the wall, or below a fluid level."""
    noise = random.draw_smooth_noise(int(random.rng.choice((6, 10, 18))))
    match random.rng.integers(3):
        case 0:
            field = 2 * (noise - random.draw_uniform(-1.2, 1))
        case 1:
            field = random.draw_uniform(1, 5) * (1 + 0.6 * noise) - depth_mm
        case _:
            offsets = random.compute_offsets(random.rng.uniform(-15, 15, 3))
            field = random.transform_vectors(random.draw_direction()[None], offsets)[0]
    return compute_partial_volume(field)
