"""A patch-wise similarity metric for multimodal registration.

Within a small patch, one sequence is approximately a quadratic function of another, regardless of
scanner, bias field and adjacent lesions. The similarity is the fraction of variance that a
quadratic fit explains.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from twin.core.grid import transform_points
from twin.observers.registration.pyramid import PyramidLevel, interpolate_with_gradient

_POINTS_PER_PATCH = 32
_PATCH_RADIUS_VOXELS = 2.5
_MIN_PATCH_SUPPORT = 0.8
_MIN_PATCH_COUNT = 8


@dataclass(frozen=True, eq=False)
class PatchSet:
    """Random patches of the fixed image.

    Attributes:
        points_mm: World coordinates with shape (patch, point, 3).
        basis: An orthonormal basis of polynomials in the fixed intensities, with shape (patch,
            point, degree + 1).
        by_outline: Whether the patches sample `outline_image`, with degree 1 instead of 2.
        contrast: The median over patches of the intensity's standard deviation.
    """

    points_mm: np.ndarray
    basis: np.ndarray
    by_outline: bool
    contrast: float

    @classmethod
    def sample_level(
        cls, fixed: PyramidLevel, patch_count: int, *, by_outline: bool = False
    ) -> PatchSet:
        radius_mm = _PATCH_RADIUS_VOXELS * fixed.spacing_mm
        offsets_mm = np.random.default_rng(0).uniform(
            -radius_mm, radius_mm, (patch_count, _POINTS_PER_PATCH, 3)
        )
        points = fixed.sample_points(patch_count, 0.3 if by_outline else 0.99)[:, None] + offsets_mm
        image = fixed.outline_image if by_outline else fixed.interior_image
        values, norms = _normalize_rows(
            interpolate_with_gradient(image, points.reshape(-1, 3))[0].reshape(patch_count, -1)
        )
        powers = values[..., None] ** np.arange(2 if by_outline else 3)
        contrast = float(np.median(norms) / np.sqrt(_POINTS_PER_PATCH))
        return cls(points, np.linalg.qr(powers)[0], by_outline, contrast)

    def split_into_octants(self) -> Iterator[PatchSet]:
        centres = self.points_mm.mean(axis=1)
        octant = (centres > np.median(centres, axis=0)) @ [4, 2, 1]
        for in_octant in (octant == octant_index for octant_index in np.unique(octant)):
            yield replace(self, points_mm=self.points_mm[in_octant], basis=self.basis[in_octant])

    def compute_similarity(self, moving: PyramidLevel, pose: np.ndarray) -> float:
        """Return the similarity in [0, 1] under the 4 x 4 fixed-to-moving transform `pose`."""
        is_visible, values, _ = self._sample_moving(moving, pose)
        if len(values) < _MIN_PATCH_COUNT:
            return 0
        explained = _normalize_rows(values)[0][:, None] @ self.basis[is_visible]
        return float(np.square(explained).sum() / len(values))

    def compute_gauss_newton_step(
        self, moving: PyramidLevel, pose: np.ndarray, centre_mm: np.ndarray
    ) -> np.ndarray:
        """Return a (6,) update: a rotation vector about `centre_mm`, then a translation in mm."""
        is_visible, values, gradient = self._sample_moving(moving, pose)
        if len(values) < _MIN_PATCH_COUNT:
            return np.zeros(6)
        values, norms = _normalize_rows(values)
        gradient = gradient @ pose[:3, :3] / norms[..., None]
        jacobian = np.concatenate(
            [np.cross(self.points_mm[is_visible] - centre_mm, gradient), gradient], 2
        )
        # The metric is invariant to each patch's intensity scale.
        jacobian -= values[..., None] @ (values[:, None] @ jacobian)
        augmented, basis = np.concatenate([jacobian, values[..., None]], 2), self.basis[is_visible]
        augmented -= basis @ (basis.mT @ augmented)
        # Patches with a large residual, as around a growing tumour, are down-weighted.
        augmented /= np.sqrt(np.square(augmented[..., 6]).sum(axis=1) + 0.02)[:, None, None]
        normal_matrix = augmented.reshape(-1, 7).T @ augmented.reshape(-1, 7)
        return -np.linalg.lstsq(normal_matrix[:6, :6], normal_matrix[:6, 6])[0]

    def _sample_moving(
        self, moving: PyramidLevel, pose: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mask of patches inside `moving`, and their intensities and gradients."""
        points = transform_points(pose, self.points_mm)
        is_visible = moving.contains_points(
            points.mean(axis=1), 0.05 if self.by_outline else _MIN_PATCH_SUPPORT
        )
        image = moving.outline_image if self.by_outline else moving.interior_image
        values, gradient = interpolate_with_gradient(image, points[is_visible].reshape(-1, 3))
        return (
            is_visible,
            values.reshape(-1, _POINTS_PER_PATCH),
            gradient.reshape(-1, _POINTS_PER_PATCH, 3),
        )


def _normalize_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred rows scaled to unit norm, and their norms before scaling."""
    centred = values - values.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centred, axis=1, keepdims=True) + 1e-3
    return centred / norms, norms
