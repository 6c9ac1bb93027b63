"""Rigid registration of two image pyramids, with a similarity score for the result.

Every follow-up visit is registered, and Gauss-Newton on a few hundred patches converges in less
time than SimpleITK takes to import. A pose is a 4 x 4 fixed-to-moving transform in RAS mm.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from twin.core.grid import transform_points
from twin.observers.registration.pyramid import PyramidLevel
from twin.observers.registration.similarity import PatchSet

Pyramid = Mapping[int, PyramidLevel]

# No measured pair of different patients reached this score, so the pose search stops here.
REGISTRATION_ACCEPT_SCORE = 0.24
# A transform whose maximum displacement is below this does not justify the resampling blur.
MIN_DISPLACEMENT_MM = 0.4
# Neither does a mean displacement below this, if the non-rigid deformation exceeds half of it.
MIN_MEAN_DISPLACEMENT_MM = 1.5
# Voxels larger than (3 mm)³ resolve no sulci, even after upsampling.
MAX_ANATOMY_VOXEL_ML = 0.027
# Two outlines coincide if their `RigidFit.overlap` exceeds this.
SAME_OUTLINE_OVERLAP = 0.99

_PATCH_COUNT_BY_SPACING = {8: 100, 4: 200, 2: 700}
_SAMPLE_POINT_COUNT = 4000
_MAX_ITERATIONS = 30
_HEAD_RADIUS_MM = 70
_INITIAL_PITCH_RADIANS = 0.45
_INITIAL_TRANSLATION_MM = 14
MIN_BRAIN_ML = 150
# From 2 mm to 4 mm a brain keeps 0.7 of its local contrast or more, and noise 0.4 or less.
_MIN_CONTRAST_RETENTION = 0.5
_MIN_LOCAL_CONTRAST = 0.003


@dataclass(frozen=True, eq=False)
class RigidFit:
    """The result of a rigid registration.

    Attributes:
        transform: The 4 x 4 moving-to-fixed transform in RAS mm. None for identity.
        score: The similarity of anatomical detail, in [0, 1]. None for a fit by outline.
        overlap: The fraction of the smaller foreground that lies within the other.
        moved_mm: The mean displacement of the brain.
    """

    transform: np.ndarray | None
    score: float | None
    overlap: float
    moved_mm: float


def register_by_anatomy(moving: Pyramid, fixed: Pyramid) -> RigidFit:
    """Register `moving`, of any sequence and with or without a skull, to the brain `fixed`."""
    pose = _refine_pose(moving[2], fixed[2], _find_coarse_pose(moving, fixed))
    displacements_mm = _compute_displacements_mm(
        pose, fixed[2].sample_points(_SAMPLE_POINT_COUNT, 0.5)
    )
    is_negligible = displacements_mm.max() < MIN_DISPLACEMENT_MM or (
        displacements_mm.mean() < MIN_MEAN_DISPLACEMENT_MM
        and displacements_mm.mean() < 2 * _estimate_deformation_mm(moving[2], fixed[2], pose)
    )
    score, overlap = _score_pose(moving, fixed, pose), _compute_overlap(moving, fixed, pose)
    if is_negligible:
        return RigidFit(None, score, overlap, 0)
    return RigidFit(np.linalg.inv(pose), score, overlap, float(displacements_mm.mean()))


def register_by_outline(moving: Pyramid, fixed: Pyramid) -> RigidFit:
    """Register `moving` to `fixed` by their outlines, for images without anatomical detail."""
    if (overlap := _compute_overlap(moving, fixed, np.eye(4))) > SAME_OUTLINE_OVERLAP:
        return RigidFit(None, None, overlap, 0)
    pose = _refine_pose(moving[4], fixed[4], _align_outlines(moving, fixed), by_outline=True)
    moved_mm = float(
        _compute_displacements_mm(pose, fixed[4].sample_points(_SAMPLE_POINT_COUNT, 0.5)).mean()
    )
    if moved_mm < MIN_MEAN_DISPLACEMENT_MM:
        return RigidFit(None, None, overlap, 0)
    return RigidFit(np.linalg.inv(pose), None, _compute_overlap(moving, fixed, pose), moved_mm)


def score_reflection(moving: Pyramid, fixed: Pyramid, fit: RigidFit, axis: int) -> float:
    """Return the `RigidFit.score` of `moving` after its reflection along the RAS `axis`.

    The search starts from `fit` alone, and so takes a fraction of the time of a registration.
    """
    reflection = np.eye(4)
    reflection[axis, axis] = -1
    reflection[axis, 3] = 2 * fixed[4].sample_points(_SAMPLE_POINT_COUNT, 0.5)[:, axis].mean()
    pose = reflection if fit.transform is None else np.linalg.solve(fit.transform, reflection)
    pose = _refine_pose(moving[8], fixed[8], pose, by_outline=True)
    for spacing_mm in (4, 2):
        pose = _refine_pose(moving[spacing_mm], fixed[spacing_mm], pose)
    return _score_pose(moving, fixed, pose)


def has_anatomical_detail(image: Pyramid) -> bool:
    """Return whether local contrast survives smoothing, as sulci do and noise does not.

    A foreground below 150 mL contains too few sulci, and returns False.
    """
    if image[8].support.sum() * image[8].grid.voxel_ml < MIN_BRAIN_ML:
        return False
    fine, coarse = (PatchSet.sample_level(image[size_mm], 100).contrast for size_mm in (2, 4))
    return coarse > max(_MIN_CONTRAST_RETENTION * fine, _MIN_LOCAL_CONTRAST)


def _find_coarse_pose(moving: Pyramid, fixed: Pyramid) -> np.ndarray:
    best_pose, best_merit = np.eye(4), -1.0
    for initial_pose in _generate_initial_poses(moving, fixed):
        pose = _refine_pose(moving[4], fixed[4], initial_pose)
        if (
            merit := _score_pose(moving, fixed, pose) * _compute_overlap(moving, fixed, pose) ** 4
        ) > best_merit:
            best_pose, best_merit = pose, merit
        if merit > REGISTRATION_ACCEPT_SCORE:
            break
    return best_pose


def _generate_initial_poses(moving: Pyramid, fixed: Pyramid) -> Iterator[np.ndarray]:
    """Yield several initial poses, since headers and outlines can each be misleading.

    Headers miss head motion, and outlines differ if one image is a slab or has a skull.
    """
    yield np.eye(4)
    yield _align_outlines(moving, fixed)
    patches = PatchSet.sample_level(fixed[8], _PATCH_COUNT_BY_SPACING[8])
    translations = (
        _make_translation(np.array(offset_mm))
        for offset_mm in itertools.product(
            (0, -_INITIAL_TRANSLATION_MM, _INITIAL_TRANSLATION_MM), repeat=3
        )
    )
    for translation in sorted(
        translations, key=lambda candidate: -patches.compute_similarity(moving[8], candidate)
    )[:2]:
        yield _optimize_pose(moving[8], patches, translation)
    for pitch_radians in (_INITIAL_PITCH_RADIANS, -_INITIAL_PITCH_RADIANS):
        yield _align_outlines(moving, fixed, pitch_radians)


def _align_outlines(moving: Pyramid, fixed: Pyramid, pitch_radians: float = 0) -> np.ndarray:
    moving_centre, centre = (
        image[4].sample_points(_SAMPLE_POINT_COUNT, 0.5).mean(axis=0) for image in (moving, fixed)
    )
    initial_pose = _make_rigid_transform(
        np.array([pitch_radians, 0, 0]), moving_centre - centre, centre
    )
    return _refine_pose(moving[8], fixed[8], initial_pose, by_outline=True)


def _refine_pose(
    moving: PyramidLevel, fixed: PyramidLevel, pose: np.ndarray, *, by_outline: bool = False
) -> np.ndarray:
    patches = PatchSet.sample_level(
        fixed, _PATCH_COUNT_BY_SPACING[fixed.spacing_mm], by_outline=by_outline
    )
    return _optimize_pose(moving, patches, pose)


def _optimize_pose(moving: PyramidLevel, patches: PatchSet, pose: np.ndarray) -> np.ndarray:
    centre = patches.points_mm.mean(axis=(0, 1))
    step = np.zeros(6)
    for _ in range(_MAX_ITERATIONS):
        # Momentum compensates for the short Gauss-Newton steps that unmatched detail causes.
        step = patches.compute_gauss_newton_step(moving, pose, centre) + 0.5 * step
        pose = pose @ _make_rigid_transform(step[:3], step[3:], centre)
        if (
            _HEAD_RADIUS_MM * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:])
            < moving.spacing_mm / 100
        ):
            break
    return pose


def _estimate_deformation_mm(moving: PyramidLevel, fixed: PyramidLevel, pose: np.ndarray) -> float:
    """Return the RMS residual displacement of the brain's octants, each registered separately."""
    octant_displacements_mm = [
        _compute_displacements_mm(
            np.linalg.solve(pose, _optimize_pose(moving, octant, pose)), octant.points_mm
        ).mean()
        for octant in PatchSet.sample_level(fixed, _PATCH_COUNT_BY_SPACING[2]).split_into_octants()
    ]
    return float(np.sqrt(np.square(octant_displacements_mm).mean()))


def _score_pose(moving: Pyramid, fixed: Pyramid, pose: np.ndarray) -> float:
    """Return the similarity above a baseline: that of `pose` offset by 4 mm on each axis."""
    patches = PatchSet.sample_level(fixed[2], _PATCH_COUNT_BY_SPACING[2])
    offset_poses = (pose @ _make_translation(np.full(3, offset_mm)) for offset_mm in (-4, 4))
    baseline_similarity = np.mean(
        [patches.compute_similarity(moving[2], offset_pose) for offset_pose in offset_poses]
    )
    return max(
        float(
            (patches.compute_similarity(moving[2], pose) - baseline_similarity)
            / (1 - baseline_similarity)
        ),
        0,
    )


def _compute_overlap(moving: Pyramid, fixed: Pyramid, pose: np.ndarray) -> float:
    directions = ((fixed, moving, pose), (moving, fixed, np.linalg.inv(pose)))
    return max(
        float(
            outer[4]
            .contains_points(
                transform_points(transform, inner[4].sample_points(_SAMPLE_POINT_COUNT, 0.6)), 0.3
            )
            .mean()
        )
        for inner, outer, transform in directions
    )


def _compute_displacements_mm(transform: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    return np.linalg.norm(transform_points(transform, points_mm) - points_mm, axis=-1)


def _make_translation(translation_mm: np.ndarray) -> np.ndarray:
    return _make_rigid_transform(np.zeros(3), translation_mm, np.zeros(3))


def _make_rigid_transform(
    rotation_vector: np.ndarray, translation_mm: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    """Rotate about `centre` (Cayley transform of `rotation_vector` in radians), then translate."""
    skew_matrix = np.cross(np.eye(3), rotation_vector / 2)
    transform = np.eye(4)
    transform[:3, :3] = np.linalg.solve(np.eye(3) - skew_matrix, np.eye(3) + skew_matrix)
    transform[:3, 3] = centre + translation_mm - transform[:3, :3] @ centre
    return transform
