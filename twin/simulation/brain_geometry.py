"""A procedural adult brain: smooth shapes, with sulci along the zero set of a random field.

Coordinates are RAS mm from the anterior commissure. Shapes are given for the right hemisphere and
mirrored; the sulci differ between the two. Smooth fields are computed at 2 mm, for speed.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import ndimage

from twin.core.grid import Grid
from twin.simulation.random_fields import apply_gaussian_blur, sample_smooth_noise, upsample_field
from twin.simulation.shapes import (
    Coordinates,
    compute_ellipsoid_distance,
    compute_norm,
    compute_smooth_minimum,
    compute_tube_distance,
)

SULCUS_SEED = 0
COARSE_SPACING_MM = 2
CORTEX_THICKNESS_MM = 2.8
SULCUS_HALF_WIDTH_MM = 0.45

# Ellipsoids, as (centre, radii).
CEREBRUM = (0, -18, 12), (68, 87, 64)
TEMPORAL_LOBE = (40, -16, -16), (25, 42, 24)
CEREBELLAR_HEMISPHERE = (21, -62, -36), (31, 28, 21)
CEREBELLAR_WHITE_MATTER = (15, -53, -35), (19, 14, 8)
PONS = (0, -25, -33), (16, 13, 14)
BASAL_CISTERN = (0, -14, -22), (20, 24, 13)
# The corpus callosum and all that it encloses, which no fissure or sulcus enters.
CENTRAL_REGION = (0, -8, 7), (34, 41, 24)
THIRD_VENTRICLE = (0, -13, 1), (2.2, 14, 8)
FOURTH_VENTRICLE = (0, -43, -32), (7, 4, 9)
# Each with its fraction of grey matter; myelin makes up the rest.
DEEP_NUCLEI = {
    "caudate": ((14, 11, 9), (6, 11, 9), 1.0),
    "putamen": ((26, 1, 1), (6, 16, 10), 0.85),
    "thalamus": ((11, -19, 6), (10, 15, 9), 0.6),
}

# Tubes, as (x, y, z, radius) nodes.
BRAINSTEM = (0, -20, -4, 14), (0, -29, -26, 11), (0, -39, -60, 7)
LATERAL_VENTRICLE = (
    (13, 25, 5, 3),
    (6, 13, 12, 5),
    (7, -6, 20, 5),
    (14, -28, 21, 5),
    (25, -43, 11, 6),
    (31, -33, -3, 2),
    (31, -13, -17, 1.2),
)
OCCIPITAL_HORN = (25, -45, 10, 5), (24, -68, 4, 1)


@dataclass(frozen=True, eq=False)
class TissueFractions:
    """Partial volumes of shape (x, y, z), which sum to 1 inside the brain and 0 outside."""

    white_matter: np.ndarray
    cortex: np.ndarray
    deep_nuclei: np.ndarray
    csf: np.ndarray
    ventricle_mask: np.ndarray


def build_tissue_fractions(grid: Grid) -> TissueFractions:
    """Return the deterministic tissue fractions on `grid`: 1 mm RAS, with even dimensions."""
    rng = np.random.default_rng(SULCUS_SEED)
    x, y, z = np.ix_(
        *(
            np.arange(0.5, size, COARSE_SPACING_MM, dtype=np.float32) + np.float32(origin)
            for size, origin in zip(grid.shape, grid.affine[:3, 3], strict=True)
        )
    )
    mirrored = np.abs(x), y, z

    def upsample_to_grid(field: np.ndarray) -> np.ndarray:
        return upsample_field(field, grid.shape)

    cerebellum = compute_ellipsoid_distance(mirrored, *CEREBELLAR_HEMISPHERE)
    brainstem = compute_smooth_minimum(
        compute_tube_distance(mirrored, BRAINSTEM), compute_ellipsoid_distance(mirrored, *PONS), 4
    )
    cistern = compute_ellipsoid_distance(mirrored, *BASAL_CISTERN)
    cerebrum = _compute_cerebrum_distance(mirrored, np.minimum(cerebellum - 1.5, cistern))
    ventricles = _compute_ventricle_distance(mirrored)
    central = compute_ellipsoid_distance(mirrored, *CENTRAL_REGION)
    # This field is positive where sulci are excluded.
    sulcus_exclusion_mm = np.maximum(np.maximum(-central, 7 - ventricles), 0)

    depth = np.minimum(-cerebrum, np.hypot(mirrored[0], 3 * sulcus_exclusion_mm))
    sulcus_offset = _compute_sulcus_offset(depth, rng)
    sulcus_depth = 16 + 4 * sample_smooth_noise(depth.shape, 12, rng)
    beyond_sulcus = np.maximum(depth - sulcus_depth, 0) + 2 * sulcus_exclusion_mm
    sulci = compute_norm([upsample_to_grid(sulcus_offset), upsample_to_grid(beyond_sulcus)])
    fissures = np.minimum(
        compute_norm(
            [
                upsample_to_grid(np.broadcast_to(x, depth.shape)),
                upsample_to_grid(3 * sulcus_exclusion_mm),
            ]
        )
        - 1,
        upsample_to_grid(_compute_lateral_fissure_distance(mirrored)),
    )
    pial_depth = compute_smooth_minimum(
        np.minimum(upsample_to_grid(-cerebrum), fissures), sulci - SULCUS_HALF_WIDTH_MM, 2.5
    )

    # Folia are concentric with the cerebellum's peduncles.
    folia = np.cos(upsample_to_grid(compute_norm([0.4 * mirrored[0], y + 40, z + 22])))
    cerebellar_depth = upsample_to_grid(-cerebellum)
    cerebellar_white = upsample_to_grid(
        compute_ellipsoid_distance(mirrored, *CEREBELLAR_WHITE_MATTER)
    )
    brainstem_fraction = _to_fraction(upsample_to_grid(-brainstem))
    tissue = np.maximum(
        _to_fraction(pial_depth),
        _to_fraction(cerebellar_depth - 4 * np.maximum(folia, 0) ** 4 - 0.5),
    )
    outside_ventricles = _to_fraction(upsample_to_grid(ventricles))
    tissue = np.maximum(tissue, brainstem_fraction) * outside_ventricles

    white = np.maximum(_to_fraction(pial_depth - CORTEX_THICKNESS_MM), brainstem_fraction)
    cerebellar_core = np.clip(0.7 - 0.03 * cerebellar_white - 0.3 * folia, 0.3, 1)
    white = np.maximum(white, cerebellar_core * (cerebellar_depth > 0))
    nuclei = white * upsample_to_grid(_compute_nuclei_fraction(mirrored))

    envelope = reduce(np.minimum, (cerebrum, cerebellum, brainstem))
    brain = upsample_to_grid(compute_smooth_minimum(envelope, cistern + 2, 6)) < 0.8
    tissue *= brain
    return TissueFractions(
        white_matter=tissue * (white - nuclei),
        cortex=tissue * (1 - white),
        deep_nuclei=tissue * nuclei,
        csf=brain - tissue,
        ventricle_mask=outside_ventricles < 0.5,
    )


def _to_fraction(depth_mm: np.ndarray) -> np.ndarray:
    """Return the partial volume of a voxel whose centre is `depth_mm` inside a surface."""
    return np.clip(0.5 + depth_mm / 1.6, 0, 1)


def _compute_cerebrum_distance(mirrored: Coordinates, excluded: np.ndarray) -> np.ndarray:
    """Return the signed distance to the cerebrum, in mm.

    `excluded` is the signed distance to the structures that indent it from below.
    """
    x, y, z = mirrored
    # The frontal lobes are narrower than the parietal lobes, and rest on the orbits.
    tapered = x * (1 + 0.0016 * (y + 30)), y, z
    base_height = np.interp(y, (-100, -60, -20, 20, 70), (-16, -22, -28, -20, -10))
    dome = compute_ellipsoid_distance(tapered, *CEREBRUM)
    dome = -compute_smooth_minimum(-dome, z - base_height.astype(np.float32), 10)
    lobes = compute_smooth_minimum(dome, compute_ellipsoid_distance(mirrored, *TEMPORAL_LOBE), 6)
    return -compute_smooth_minimum(-lobes, excluded, 3)


def _compute_lateral_fissure_distance(mirrored: Coordinates) -> np.ndarray:
    """Return the signed distance to the lateral fissure, in mm.

    The fissure rises posteriorly, and ends medially in a sheet of CSF over the insula.
    """
    x, y, z = mirrored
    height = z + 0.38 * y + 3 + 2 * np.sin(x / 5 + y / 7)
    from_insula = x - 41 + 0.008 * (y + 4) ** 2 + np.sin(y / 3)
    fissure = compute_norm([height, np.minimum(from_insula, 0), np.maximum(-38 - y, 0)])
    beyond_insula = np.maximum(compute_norm([0.55 * (y + 4), z - 2]) - 13, 0)
    return np.minimum(fissure, compute_norm([from_insula, beyond_insula])) - 1.3


def _compute_ventricle_distance(mirrored: Coordinates) -> np.ndarray:
    distances = [compute_tube_distance(mirrored, t) for t in (LATERAL_VENTRICLE, OCCIPITAL_HORN)]
    distances += [
        compute_ellipsoid_distance(mirrored, *shape)
        for shape in (THIRD_VENTRICLE, FOURTH_VENTRICLE)
    ]
    return reduce(np.minimum, distances)


def _compute_nuclei_fraction(mirrored: Coordinates) -> np.ndarray:
    fractions = (
        grey_fraction * _to_fraction(-compute_ellipsoid_distance(mirrored, centre, radii))
        for centre, radii, grey_fraction in DEEP_NUCLEI.values()
    )
    return reduce(np.maximum, fractions)


def _compute_sulcus_offset(depth_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the signed distance in mm to the nearest sulcal sheet, on the coarse grid."""
    noise = rng.standard_normal(depth_mm.shape, dtype=np.float32)
    # The zero set of band-passed noise is a labyrinth with gyri of even width.
    pattern = ndimage.laplace(ndimage.gaussian_filter(noise, 3.6))
    # Sampling it nearer the surface makes the sulci run inwards, and not parallel to the surface.
    inward = np.array(np.gradient(apply_gaussian_blur(depth_mm, 3), COARSE_SPACING_MM))
    shift = 0.7 * np.clip(depth_mm, -4, 24) / COARSE_SPACING_MM * inward
    folds = ndimage.map_coordinates(pattern, np.indices(noise.shape) - shift, order=1)
    slope = compute_norm(np.gradient(folds, COARSE_SPACING_MM))
    return np.clip(folds / apply_gaussian_blur(slope, 1), -12, 12)
