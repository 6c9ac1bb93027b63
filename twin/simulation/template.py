"""A healthy, skull-stripped brain in four sequences, rendered from procedural tissue fractions."""

import numpy as np

from twin.core.grid import Grid
from twin.core.scan import SEQUENCES
from twin.core.tissue_levels import T1C
from twin.networks.inputs import normalize_intensity
from twin.simulation.anatomy import Anatomy
from twin.simulation.brain_geometry import TissueFractions, build_tissue_fractions
from twin.simulation.random_fields import apply_gaussian_blur, sample_smooth_noise

# The intensities of white matter, cortex, deep nuclei and CSF. The nuclei hold iron, which makes
# them darker than cortex on FLAIR and T2w.
TISSUE_INTENSITIES = {
    "t1c": (1.0, 0.8, 0.9, 0.35),
    "t1n": (1.0, 0.72, 0.85, 0.3),
    "flair": (1.0, 1.22, 1.03, 0.3),
    "t2w": (1.0, 1.4, 1.08, 2.9),
}
# Vessels enhance in a real T1c and widen its spread, which flattens every other z-score.
Z_SCORE_SCALES = {"t1c": 0.6, "t1n": 1.0, "flair": 0.7, "t2w": 0.9}
VESSEL_SEED = 1
VESSEL_Z_SCORE = 5.0

FIELD_OF_VIEW_SHAPE = (197, 233, 189)
FIELD_OF_VIEW_ORIGIN_MM = (-98, -134, -84)
# The voxels that hold the brain, with a margin for the simulated head motion.
BRAIN_BOX = (slice(20, 176), slice(20, 212), slice(8, 170))


def build_template_anatomy() -> Anatomy:
    """Return the template at 1 mm, with no tumour. It is the same at every call."""
    affine = np.eye(4)
    affine[:3, 3] = FIELD_OF_VIEW_ORIGIN_MM
    output_grid = Grid(FIELD_OF_VIEW_SHAPE, affine)
    grid = output_grid.crop(BRAIN_BOX)
    fractions = build_tissue_fractions(grid)
    tissues = np.stack(
        [fractions.white_matter, fractions.cortex, fractions.deep_nuclei, fractions.csf]
    )
    z_scores = np.empty((*grid.shape, len(SEQUENCES)), np.float32)
    for channel, sequence in enumerate(SEQUENCES):
        image = np.tensordot(np.array(TISSUE_INTENSITIES[sequence], np.float32), tissues, axes=1)
        z_scores[..., channel] = Z_SCORE_SCALES[sequence] * normalize_intensity(image)
    vessels = _build_vessel_fraction(fractions)
    z_scores[..., T1C] += vessels * (VESSEL_Z_SCORE - z_scores[..., T1C])
    labels = np.zeros(grid.shape, np.uint8)
    return Anatomy(
        z_scores, labels, grid, output_grid, original_ventricles=fractions.ventricle_mask
    )


def _build_vessel_fraction(fractions: TissueFractions) -> np.ndarray:
    """Return the partial volume of pial vessels, which distinguish a T1c from a T1n.

    The zero set of a random field is a surface, and it meets a sheet of CSF along curves.
    """
    field = sample_smooth_noise(fractions.csf.shape, 16, np.random.default_rng(VESSEL_SEED))
    near_ventricles = apply_gaussian_blur(fractions.ventricle_mask, 2) > 0.01
    return np.asarray(fractions.csf * ~near_ventricles * np.exp(-np.square(field / 0.22)))
