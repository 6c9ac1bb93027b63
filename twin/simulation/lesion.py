"""Evolution of labels between visits, to match the volumes of a disease stage."""

import numpy as np
from scipy import ndimage

from twin.core.boxes import bounding_box, paste_into_zeros
from twin.core.labels import REGIONS, Tissue, is_mostly_non_enhancing, make_tissue_mask
from twin.forecasters.reaction_diffusion.solver import solve_fisher_kpp
from twin.simulation.anatomy import Anatomy
from twin.simulation.disease_course import DiseaseStage
from twin.simulation.random_fields import (
    compute_distance_from_point,
    compute_signed_distance,
    sample_smooth_noise,
    sample_voxel,
    select_lowest_voxels,
)


def evolve_labels(
    labels: np.ndarray, stage: DiseaseStage, anatomy: Anatomy, rng: np.random.Generator
) -> np.ndarray:
    """Return the (x, y, z) labels at `stage`, moving each boundary unevenly to match its volume."""
    core = make_tissue_mask(labels, REGIONS["core"])
    cavity = labels == Tissue.CAVITY.value
    if stage.event == "stable":
        return labels
    if stage.event == "resection":
        cavity = cavity | _simulate_resection(
            core if core.sum() > 1000 else labels != 0, anatomy, rng
        )
    elif cavity.any():
        cavity = _resize_region(
            cavity,
            anatomy.resectable_mask,
            _measure_volume_ml(cavity) * rng.uniform(0.65, 1.05),
            rng,
        )
    growth_mask = anatomy.parenchyma & ~cavity
    cavity_distance_mm = compute_signed_distance(cavity)
    evolved_core, new_lesion = _evolve_core(
        labels, cavity_distance_mm, growth_mask, stage, anatomy, rng
    )
    new_core = evolved_core | new_lesion

    # Oedema follows the core and the cavity's wall, and otherwise keeps its previous boundary.
    previous_distance_mm = compute_signed_distance((labels != 0) & ~cavity)
    source_distance_mm = np.minimum(
        compute_signed_distance(new_core) - rng.uniform(2, 7), cavity_distance_mm - 1
    )
    # Treatment also causes white matter changes far from the tumour.
    if cavity.any() and rng.random() < 0.15:
        patch = _sample_new_lesion(rng.lognormal(0, 0.7), growth_mask, anatomy, rng)
        source_distance_mm = np.minimum(source_distance_mm, compute_signed_distance(patch) - 4)
    boundary_noise = rng.uniform(1.5, 4) * sample_smooth_noise(labels.shape, 14, rng)
    shrinkage = min(
        (stage.flair_ml + 1) / (_measure_volume_ml(labels == Tissue.FLAIR.value) + 1), 1
    )
    score = np.minimum(previous_distance_mm + 8 * (1 - shrinkage), source_distance_mm)
    score += boundary_noise + 5 * anatomy.growth_resistance
    oedema = select_lowest_voxels(score, growth_mask & ~new_core & (score < 30), stage.flair_ml)

    evolved = np.zeros_like(labels)
    evolved[oedema] = Tissue.FLAIR
    evolved[new_core] = Tissue.ENHANCING
    evolved[_sample_necrosis(new_core, labels, rng)] = Tissue.NON_ENHANCING
    if is_mostly_non_enhancing(anatomy.labels) and stage.event != "pseudoprogression":
        evolved[evolved_core & (labels != Tissue.ENHANCING.value)] = Tissue.NON_ENHANCING
    evolved[cavity] = Tissue.CAVITY
    return evolved


def _measure_volume_ml(mask: np.ndarray) -> float:
    return float(np.count_nonzero(mask)) / 1000


def _compute_sphere_radius_mm(volume_ml: float) -> float:
    return (volume_ml * 1000 * 3 / (4 * np.pi)) ** (1 / 3)


def _resize_region(
    mask: np.ndarray, growth_mask: np.ndarray, volume_ml: float, rng: np.random.Generator
) -> np.ndarray:
    displacement_mm = abs(
        _compute_sphere_radius_mm(volume_ml) - _compute_sphere_radius_mm(_measure_volume_ml(mask))
    )
    distance = compute_signed_distance(mask)
    boundary_noise = sample_smooth_noise(mask.shape, 18, rng) + 0.3 * sample_smooth_noise(
        mask.shape, 6, rng
    )
    score = distance + (0.4 + 0.4 * displacement_mm) * boundary_noise
    return select_lowest_voxels(score, growth_mask & (distance < 28), volume_ml)


def _grow_core(
    core: np.ndarray, relative_diffusivity: np.ndarray, volume_ml: float, rng: np.random.Generator
) -> np.ndarray:
    """Grow `core` to `volume_ml` in the arrival order of a reaction-diffusion front.

    It never enters a voxel whose `relative_diffusivity` is 0.
    """
    displacement_mm = _compute_sphere_radius_mm(volume_ml) - _compute_sphere_radius_mm(
        _measure_volume_ml(core)
    )
    box = bounding_box(core, margin=round(2 * displacement_mm) + 4)
    assert box is not None
    diffusivity = relative_diffusivity[box] * np.exp(
        0.5 * np.clip(sample_smooth_noise(relative_diffusivity[box].shape, 14, rng), -2, 1)
    )
    density = solve_fisher_kpp(core[box], 0.5 * diffusivity, 0.5, displacement_mm + 1, (1, 1, 1))
    return paste_into_zeros(select_lowest_voxels(-density, density > 0, volume_ml), box, core.shape)


def _simulate_resection(
    tumour: np.ndarray, anatomy: Anatomy, rng: np.random.Generator
) -> np.ndarray:
    """Return a partly collapsed cavity, often with a surgical corridor to the brain surface."""
    if not tumour.any():
        return tumour
    tumour_bed = compute_signed_distance(tumour) < 2
    volume_ml = min(_measure_volume_ml(tumour_bed), 70) * rng.uniform(0.08, 0.8)
    cavity = _resize_region(tumour_bed, anatomy.resectable_mask, volume_ml, rng)
    # The cavity walls collapse.
    if cavity.any() and rng.random() < 0.3:
        voxels = np.argwhere(cavity)
        height = np.abs((voxels - voxels.mean(axis=0)) @ rng.standard_normal(3))
        cavity[cavity] = height <= np.quantile(height, rng.uniform(0.3, 0.6))
    if cavity.any() and rng.random() < 0.5:
        centre = sample_voxel(cavity, rng)
        outside = np.where(anatomy.brain, np.inf, compute_distance_from_point(centre, tumour.shape))
        entry = np.array(np.unravel_index(outside.argmin(), tumour.shape))
        corridor = np.zeros_like(tumour)
        corridor[tuple(np.linspace(centre, entry, 100).round().astype(int).T)] = True
        width = rng.uniform(1, 5) + sample_smooth_noise(tumour.shape, 10, rng)
        cavity |= anatomy.resectable_mask & (
            compute_signed_distance(ndimage.maximum_filter(corridor, 3)) < width
        )
    return cavity


def _evolve_core(
    labels: np.ndarray,
    cavity_distance_mm: np.ndarray,
    growth_mask: np.ndarray,
    stage: DiseaseStage,
    anatomy: Anatomy,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the evolved existing core and of any new lesion."""
    empty_mask = np.zeros_like(growth_mask)
    wall = growth_mask & (cavity_distance_mm < 3)
    remaining_core = (
        empty_mask
        if stage.event == "resection"
        else make_tissue_mask(labels, REGIONS["core"]) & growth_mask
    )
    if stage.core_ml == 0:
        return empty_mask, empty_mask
    if not remaining_core.any() and wall.any() and stage.event != "new-lesion":
        # Residual and recurrent tumour line one side of the cavity.
        score = cavity_distance_mm + rng.uniform(0.15, 0.8) * compute_distance_from_point(
            sample_voxel(wall, rng), growth_mask.shape
        )
        score += 1.5 * sample_smooth_noise(growth_mask.shape, 9, rng)
        return select_lowest_voxels(
            score, growth_mask & (cavity_distance_mm < 28), stage.core_ml
        ), empty_mask
    if not remaining_core.any():
        return empty_mask, _sample_new_lesion(stage.core_ml, growth_mask, anatomy, rng)
    lesion_ml = 0.0
    if stage.event == "new-lesion":
        lesion_ml = min(
            max(stage.core_ml - _measure_volume_ml(remaining_core), 0.3), rng.lognormal(0, 0.7)
        )
    if (volume_ml := stage.core_ml - lesion_ml) > _measure_volume_ml(remaining_core):
        # Tumour spreads along white matter, and fastest through its oedema.
        relative_diffusivity = (
            growth_mask * (1 - 0.8 * anatomy.growth_resistance) * np.where(labels != 0, 1, 0.5)
        )
        evolved_core = _grow_core(remaining_core, relative_diffusivity, volume_ml, rng)
    else:
        evolved_core = _resize_region(remaining_core, growth_mask, volume_ml, rng)
    return evolved_core, _sample_new_lesion(
        lesion_ml, growth_mask & ~evolved_core, anatomy, rng
    ) if lesion_ml else empty_mask


def _sample_new_lesion(
    volume_ml: float, growth_mask: np.ndarray, anatomy: Anatomy, rng: np.random.Generator
) -> np.ndarray:
    seed = sample_voxel(
        growth_mask
        & (anatomy.growth_resistance <= np.median(anatomy.growth_resistance[growth_mask])),
        rng,
    )
    distance = compute_distance_from_point(seed, growth_mask.shape)
    radius = _compute_sphere_radius_mm(volume_ml)
    score = distance + 0.2 * radius * sample_smooth_noise(growth_mask.shape, max(radius, 6), rng)
    return select_lowest_voxels(score, growth_mask & (distance < 3 * radius), volume_ml)


def _sample_necrosis(
    core: np.ndarray, previous_labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the non-enhancing part of `core`, favouring deep and previously necrotic voxels."""
    necrosis = np.zeros_like(core)
    box = bounding_box(core, margin=1)
    if box is not None:
        depth = ndimage.distance_transform_edt(core[box])
        depth += 1.2 * sample_smooth_noise(depth.shape, 7, rng)
        depth += 2 * (previous_labels[box] == Tissue.NON_ENHANCING.value)
        necrosis[box] = core[box] & (depth > rng.uniform(3, 7))
    return necrosis
