"""Random fields and filters on cubic patches of 1 mm voxels.

Filters are separable and applied as three matrix products, which is fast on a CPU and on a GPU.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_DEPTH_SIGMA_MM = 3.0


class PatchRandom:
    """The random source of one training example: scalars on the host, and fields on `device`.

    All draws derive from `rng`, so an example is a pure function of its seed and device.
    """

    def __init__(self, size: int, rng: np.random.Generator, device: torch.device) -> None:
        self.size, self.rng, self.device = size, rng, device
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def draw_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def draw_uniform(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def draw_direction(self) -> np.ndarray:
        direction = self.rng.standard_normal(3)
        return direction / np.linalg.norm(direction)

    def draw_white_noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def draw_smooth_noise(self, scale_mm: int, *channels: int) -> Tensor:
        """Return a unit-variance field (*channels, x, y, z) with features about `scale_mm` wide."""
        basis = _build_noise_basis(self.size, scale_mm, self.device)
        return _apply_separable(basis, self.draw_white_noise(*channels, *basis.shape[1:] * 3))

    def to_channels(self, values: ArrayLike) -> Tensor:
        """Return one value per channel as a (channel, 1, 1, 1) tensor on the device."""
        tensor = torch.from_numpy(np.array(values, np.float32).ravel())
        return tensor.to(self.device, non_blocking=True).view(-1, 1, 1, 1)

    def compute_offsets(self, origin: np.ndarray) -> Tensor:
        """Return each voxel's offset (3, x, y, z) in mm from `origin`, given from the centre."""
        return _build_coordinates(self.size, self.device) - self.to_channels(origin)

    def transform_vectors(self, matrix: np.ndarray, vectors: Tensor) -> Tensor:
        """Apply a (row, 3) matrix to a (3, x, y, z) vector field."""
        product = self.to_channels(matrix).view(-1, 3) @ vectors.flatten(1)
        return product.unflatten(1, vectors.shape[1:])


def blur_field(field: Tensor, sigma_mm: float) -> Tensor:
    """Return `field` (..., x, y, z) as float32, after a Gaussian filter."""
    kernel = _build_gaussian_kernel(field.shape[-1], round(sigma_mm, 1), field.device)
    return _apply_separable(kernel, field.float())


def estimate_depth_mm(mask: Tensor) -> Tensor:
    """Approximate the signed distance to the mask's smoothed surface: positive inside, to 9 mm."""
    return _DEPTH_SIGMA_MM * torch.special.ndtri(
        blur_field(mask, _DEPTH_SIGMA_MM).clamp(1e-3, 1 - 1e-3)
    )


def compute_partial_volume(depth_mm: Tensor, edge_mm: float = 1.2) -> Tensor:
    """Return the fraction of each voxel that lies inside a surface, from its signed distance."""
    return (depth_mm / edge_mm + 0.5).clamp(0, 1)


def feather_mask(mask: Tensor, sigma_mm: float = 1.5) -> Tensor:
    """Return 1 on the mask, fading outside it, so that no image edge reveals the label edge."""
    return torch.maximum(3 * blur_field(mask, sigma_mm), mask.float()).clamp(max=1)


def _apply_separable(matrix: Tensor, field: Tensor) -> Tensor:
    field = matrix @ (field @ matrix.T)
    return (matrix @ field.flatten(-2)).unflatten(-1, field.shape[-2:])


def _compute_gaussian_weights(rows: Tensor, columns: Tensor, sigma: float) -> Tensor:
    distances = (rows[:, None] - columns) / sigma
    return torch.exp(-0.5 * distances.square()) * (distances.abs() < 4)  # denormals are slow


@lru_cache(maxsize=256)
def _build_gaussian_kernel(size: int, sigma_mm: float, device: torch.device) -> Tensor:
    weights = _compute_gaussian_weights(torch.arange(size), torch.arange(size), sigma_mm)
    return (weights / weights.sum(dim=1, keepdim=True)).to(device)


@lru_cache(maxsize=64)
def _build_noise_basis(size: int, scale_mm: int, device: torch.device) -> Tensor:
    knots = torch.arange(-scale_mm, size + scale_mm, scale_mm / 2)
    weights = _compute_gaussian_weights(torch.arange(size), knots, 0.35 * scale_mm)
    return (weights / weights.norm(dim=1, keepdim=True)).to(device)


@lru_cache(maxsize=4)
def _build_coordinates(size: int, device: torch.device) -> Tensor:
    steps = torch.arange(size, device=device) - (size - 1) / 2
    return torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"))
