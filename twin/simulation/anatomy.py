"""The labelled brain on which a series is simulated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from twin.core.boxes import bounding_box
from twin.core.grid import Grid
from twin.core.scan import Observation
from twin.core.tissue_levels import T1N, TissueLevels, compute_fluid_score
from twin.networks.inputs import stack_mri_channels
from twin.simulation.random_fields import (
    apply_gaussian_blur,
    compute_signed_distance,
    sample_smooth_noise,
)

ANATOMY_MARGIN_MM = 8


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A labelled brain at 1 mm.

    Attributes:
        images: Z-scores of shape (x, y, z, sequence), zero outside the brain.
        labels: The (x, y, z) tissue labels.
        grid: The grid of both arrays, cropped to the brain for speed.
        output_grid: The full field of view, on which sessions are written.
        real_images: The original intensities of a real case. Empty for the template.
        ventricles: The ventricle mask after expansion, or None before it.
        original_ventricles: The mask before expansion. If None, all deep CSF counts as ventricle.
    """

    images: np.ndarray
    labels: np.ndarray
    grid: Grid
    output_grid: Grid
    real_images: Mapping[str, np.ndarray] = field(default_factory=dict)
    ventricles: np.ndarray | None = None
    original_ventricles: np.ndarray | None = None

    @classmethod
    def from_observation(cls, observation: Observation) -> Anatomy:
        scan = observation.scan
        box = bounding_box(*scan.images.values(), margin=ANATOMY_MARGIN_MM)
        assert box is not None
        labels = observation.segmentation.labels[box].copy()
        real_images = {name: image[box] for name, image in scan.images.items()}
        return cls(
            stack_mri_channels(scan.images, box),
            labels,
            scan.grid.crop(box),
            scan.grid,
            real_images,
        )

    def expand_ventricles(self, tumour_bed: np.ndarray, rng: np.random.Generator) -> Anatomy:
        """Return a copy with post-operative ventricular expansion, greatest near `tumour_bed`."""
        ventricle_mask = self.original_ventricles
        if ventricle_mask is None:
            ventricle_mask = (apply_gaussian_blur(self._fluid_mask, 1.5) > 0.55) & (
                compute_signed_distance(self.brain) < -18
            )
        proximity = np.exp(-np.maximum(compute_signed_distance(tumour_bed), 0) / 18)
        expansion_mm = rng.uniform(-0.5, 1.5) + rng.uniform(0, 7) * proximity
        expansion_mm *= 1 + 0.25 * sample_smooth_noise(tumour_bed.shape, 25, rng)
        return replace(
            self, ventricles=self.brain & (compute_signed_distance(ventricle_mask) < expansion_mm)
        )

    @cached_property
    def brain(self) -> np.ndarray:
        return (self.images[..., T1N] != 0) | (self.labels != 0)

    @cached_property
    def healthy_images(self) -> np.ndarray:
        """The images without the tumour."""
        if self.ventricles is None:
            return self._inpainted_images
        # Existing CSF keeps its real texture.
        weight = (
            apply_gaussian_blur(self.ventricles, 0.7)
            * (1 - apply_gaussian_blur(self._fluid_mask, 0.6) ** 2)
        )[..., None]
        filled = self._inpainted_images + weight * (self.levels.csf - self._inpainted_images)
        return filled * self.brain[..., None]

    @cached_property
    def _inpainted_images(self) -> np.ndarray:
        """The images with the tumour replaced by the other hemisphere's tissue."""
        healthy = self.images.copy()
        box = bounding_box(self.labels, margin=8)
        if box is None:
            return healthy
        width = self.labels.shape[0]
        midline = ndimage.center_of_mass(self.brain[:, ::4, ::4])[0]
        mirrored_x = np.clip(round(2 * midline) - np.arange(width)[box[0]], 0, width - 1)
        affected = compute_signed_distance(self.labels != 0) < 3
        mirror_index = (mirrored_x, *box[1:])
        mirror_weight = (
            apply_gaussian_blur(self.brain[mirror_index] & ~affected[mirror_index], 1.0)[..., None]
            ** 2
        )
        tissue = (
            mirror_weight * self.images[mirror_index]
            + (1 - mirror_weight) * self.levels.white_matter
        )
        weight = (apply_gaussian_blur(affected[box], 1.2) * self.brain[box])[..., None]
        healthy[box] += weight * (tissue - healthy[box])
        return healthy

    @cached_property
    def parenchyma(self) -> np.ndarray:
        """The mask in which tumour can grow: the brain, excluding CSF."""
        return (
            (apply_gaussian_blur(self._fluid_mask, 1.0) < 0.6) | (self.labels != 0)
        ) & self.resectable_mask

    @cached_property
    def resectable_mask(self) -> np.ndarray:
        """The mask in which a cavity can lie: the brain, excluding the expanded ventricles."""
        return self.brain if self.ventricles is None else self.brain & ~self.ventricles

    @cached_property
    def _fluid_mask(self) -> np.ndarray:
        return self.brain & (
            compute_fluid_score(np.moveaxis(self._inpainted_images, -1, 0))
            > 0.55 * compute_fluid_score(self.levels.csf)
        )

    @cached_property
    def growth_resistance(self) -> np.ndarray:
        """The resistance to growth: 0 in white matter, where oedema spreads, and 1 in cortex."""
        return np.clip(
            apply_gaussian_blur(self.levels.white_matter[T1N] - self.healthy_images[..., T1N], 1.5),
            0,
            1,
        )

    @cached_property
    def levels(self) -> TissueLevels:
        """The typical z-scores of each tissue in the source case."""
        return TissueLevels.from_scan(self.images, self.labels)
