"""Simulated acquisition: mass effect, misalignment, thick slices, bias field and noise."""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional

from twin.core.labels import REGIONS, make_tissue_mask
from twin.simulation.anatomy import Anatomy
from twin.simulation.random_fields import sample_smooth_noise

# The residual misalignment after registration between visits.
MISALIGNMENT_SD_DEGREES = 0.5
MISALIGNMENT_SD_MM = 0.5

FIELD_STEP_MM = 6
# Stored values are INTENSITY_PER_Z_SCORE * (z-score + Z_SCORE_OFFSET), which is positive in the
# brain.
INTENSITY_PER_Z_SCORE = 40
Z_SCORE_OFFSET = 4.0


def _quantize_images(z_scores: np.ndarray, brain: np.ndarray) -> np.ndarray:
    intensities = np.clip(
        INTENSITY_PER_Z_SCORE * (z_scores + Z_SCORE_OFFSET), 1, np.iinfo(np.int16).max
    )
    return (intensities + 0.5).astype(np.int16) * brain[..., None]


def simulate_acquisition(
    z_scores: np.ndarray, labels: np.ndarray, anatomy: Anatomy, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return int16 images and labels, warped by the same random deformation.

    `z_scores` and the images have shape (x, y, z, sequence); the labels have shape (x, y, z).
    """
    sampling_grid = _build_sampling_grid(labels, anatomy, rng)

    def warp_volume(volume: np.ndarray, mode: str) -> np.ndarray:
        channels = torch.from_numpy(volume.astype(np.float32)).permute(3, 0, 1, 2)[None]
        warped = functional.grid_sample(channels, sampling_grid, mode=mode, align_corners=True)
        return warped[0].permute(1, 2, 3, 0).numpy()

    offset_labels = warp_volume((labels + anatomy.brain)[..., None], "nearest")[..., 0].astype(
        np.uint8
    )
    brain = offset_labels != 0
    warped = warp_volume(z_scores, "bilinear")
    for image in np.moveaxis(warped, -1, 0):
        # Simulate thick slices.
        if rng.random() < 0.2:
            image[...] = ndimage.uniform_filter1d(image, int(rng.choice((3, 5))), axis=2)
        image += (
            (image + Z_SCORE_OFFSET)
            * rng.uniform(0, 0.03)
            * sample_smooth_noise(brain.shape, 120, rng)
        )
        image[brain] += rng.uniform(0.03, 0.12) * rng.standard_normal(brain.sum(), np.float32)
    return _quantize_images(warped, brain), offset_labels - brain


def _build_sampling_grid(
    labels: np.ndarray, anatomy: Anatomy, rng: np.random.Generator
) -> torch.Tensor:
    """Return the source position of each voxel, in `grid_sample`'s normalised coordinates."""
    size = np.array(labels.shape)
    axes = (np.linspace(0, n - 1, n // FIELD_STEP_MM) for n in size)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    points -= _compute_mass_effect(points, labels, anatomy)
    rotation = Rotation.from_rotvec(
        rng.normal(0, MISALIGNMENT_SD_DEGREES, 3), degrees=True
    ).as_matrix()
    centred = (points - (size - 1) / 2) @ rotation + rng.normal(0, MISALIGNMENT_SD_MM, 3)
    coarse = torch.from_numpy((2 * centred / (size - 1)).astype(np.float32)).flip(-1)
    field = functional.interpolate(
        coarse.permute(3, 0, 1, 2)[None], labels.shape, mode="trilinear", align_corners=True
    )
    return field.permute(0, 2, 3, 4, 1)


def _compute_mass_effect(points: np.ndarray, labels: np.ndarray, anatomy: Anatomy) -> np.ndarray:
    """Return the displacement of `points` in mm, from the core's change since the source scan.

    It points away from a core that has grown, and towards one that has shrunk.
    """
    core, original_core = (make_tissue_mask(x, REGIONS["core"]) for x in (labels, anatomy.labels))
    if not (core | original_core).any():
        return np.zeros_like(points)
    offsets = points - np.argwhere(core | original_core).mean(axis=0)
    displacement_mm = np.clip((int(core.sum()) - int(original_core.sum())) / 20_000, -2.5, 2.5)
    distance = np.linalg.norm(offsets, axis=-1, keepdims=True) / 25
    # The skull prevents displacement at the brain surface.
    inside = anatomy.brain[tuple(np.moveaxis(points.astype(int), -1, 0))].astype(float)
    mobility = np.clip(2 * ndimage.gaussian_filter(inside, 1.5) - 1, 0, 1)[..., None]
    return displacement_mm * mobility * offsets / 25 * np.exp((1 - distance**2) / 2)
