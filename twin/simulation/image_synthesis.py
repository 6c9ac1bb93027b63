"""Synthesis of MRI from labels. Real intensities are kept wherever the label is unchanged."""

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.labels import Tissue
from twin.core.tissue_levels import FLAIR, T1C, T1N
from twin.simulation.anatomy import Anatomy
from twin.simulation.random_fields import apply_gaussian_blur, sample_smooth_noise

# The within-class standard deviation, in z-scores by sequence.
TISSUE_TEXTURE_SD = {
    Tissue.FLAIR: (0.08, 0.1, 0.35, 0.3),
    Tissue.ENHANCING: (0.6, 0.15, 0.35, 0.35),
    Tissue.NON_ENHANCING: (0.25, 0.2, 0.4, 0.45),
    Tissue.CAVITY: (0.06, 0.06, 0.12, 0.12),
}


def synthesize_images(labels: np.ndarray, anatomy: Anatomy, rng: np.random.Generator) -> np.ndarray:
    """Return the (x, y, z, sequence) z-scores of `anatomy` with the lesions of `labels`."""
    images = anatomy.healthy_images.copy()
    box = bounding_box(labels, margin=5)
    if box is None:
        return images
    labels, healthy = labels[box], anatomy.healthy_images[box]
    synthesized = healthy.copy()

    # Oedema is blended with the underlying tissue, and fades towards its boundary.
    abnormal = (labels != 0) & (labels != Tissue.CAVITY.value)
    edge_falloff = 0.6 + 0.5 * apply_gaussian_blur(abnormal, 2.5)
    strength = (
        apply_gaussian_blur(abnormal, rng.uniform(0.7, 1.4)) * edge_falloff * rng.uniform(0.55, 1.1)
    )
    oedema = _synthesize_tissue(Tissue.FLAIR, anatomy.levels.flair, labels.shape, rng)
    synthesized += strength[..., None] * (
        oedema + 0.3 * (healthy - anatomy.levels.white_matter) - synthesized
    )

    for tissue in (Tissue.ENHANCING, Tissue.NON_ENHANCING, Tissue.CAVITY):
        if tissue_box := bounding_box(labels == tissue.value, margin=4):
            weight = apply_gaussian_blur(labels[tissue_box] == tissue.value, rng.uniform(0.5, 0.8))[
                ..., None
            ]
            if tissue is Tissue.CAVITY:
                intensities = _synthesize_cavity(weight[..., 0], anatomy, rng)
                synthesized[tissue_box][..., T1C] += _synthesize_scar(weight[..., 0], rng)
            else:
                level = getattr(anatomy.levels, tissue.name.lower()) * rng.uniform(0.75, 1.2, 4)
                intensities = _synthesize_tissue(tissue, level, weight.shape[:3], rng)
            synthesized[tissue_box] += weight * (intensities - synthesized[tissue_box])

    unchanged = apply_gaussian_blur((labels == anatomy.labels[box]) & abnormal, 1.0)[..., None] ** 2
    synthesized += unchanged * (anatomy.images[box] - synthesized)
    images[box] = synthesized * anatomy.brain[box][..., None]
    return images


def _synthesize_tissue(
    tissue: Tissue, level: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    texture = 0.8 * sample_smooth_noise(shape, 10, rng) + 0.6 * sample_smooth_noise(shape, 4, rng)
    texture_sd = np.array(TISSUE_TEXTURE_SD[tissue]) * rng.uniform(0.5, 1.3) * (1, -1, 1, 1)
    return level.astype(np.float32) + texture[..., None] * texture_sd.astype(np.float32)


def _synthesize_cavity(
    weight: np.ndarray, anatomy: Anatomy, rng: np.random.Generator
) -> np.ndarray:
    """Return cavity fluid, which may contain blood or protein that FLAIR does not suppress."""
    protein = rng.uniform(0, 1) if rng.random() < 0.4 else 0.0
    level = anatomy.levels.csf + protein * np.array([0.5, 0.7, 4.0, 0.0])
    intensities = _synthesize_tissue(Tissue.CAVITY, level, weight.shape, rng)
    if rng.random() < 0.2:
        clot = np.clip(sample_smooth_noise(weight.shape, 9, rng) - 0.7, 0, 1)[..., None]
        intensities[..., [T1C, T1N, FLAIR]] += clot * np.array([2.5, 3.5, 2.0], np.float32)
    return intensities


def _synthesize_scar(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the thin, non-tumour T1c enhancement along a healing cavity wall."""
    patches = np.clip(sample_smooth_noise(weight.shape, 14, rng) + 0.5, 0, 1)
    return 4 * weight * (1 - weight) * patches * max(rng.uniform(-2, 2.5), 0)
