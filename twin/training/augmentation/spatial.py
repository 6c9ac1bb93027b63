"""Random patches of cached visits: flipped, rotated, scaled and elastically deformed."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from twin.core.boxes import get_box_centre, make_centred_box
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation.fields import PatchRandom

ROTATION_SD_DEGREES = 18.0
SCALE_RANGE = (0.72, 1.35)
MAX_ELASTIC_SD_MM = 2.0
_ELASTIC_SCALE_MM = 40
# The share of a GPU's memory that must stay free of cached visits, for the network.
_RESERVED_DEVICE_MEMORY = 0.6
_UNIT_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))


@dataclass(frozen=True, eq=False)
class PatchTransform:
    """Maps patch coordinates p to visit voxels: `centre + axes @ (p + displacement(p))`.

    `displacement` is (3, x, y, z) in patch voxels, and `margin` bounds its length.
    """

    centre: np.ndarray
    axes: np.ndarray
    displacement: Tensor | None = None
    margin: float = 0.0

    @classmethod
    def from_crop(cls, centre: np.ndarray, size: int) -> Self:
        """Return a crop along whole voxels, which interpolates nothing."""
        return cls(get_box_centre(make_centred_box(centre, (size,) * 3)), np.eye(3))

    @classmethod
    def draw_random(
        cls, centre: np.ndarray, random: PatchRandom, *, warp_probability: float
    ) -> Self:
        """Draw flips and, with `warp_probability`, a rotation, scaling and elastic deformation."""
        rng = random.rng
        flips = np.diag(np.where(rng.random(3) < (0.5, 0.25, 0.25), -1.0, 1.0))
        if not random.draw_bool(warp_probability):
            return replace(cls.from_crop(centre, random.size), axes=flips)
        rotation = Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEGREES, 3), degrees=True)
        scales = np.exp(rng.uniform(*np.log(SCALE_RANGE)) + rng.normal(0, 0.06, 3))
        sd_mm = random.draw_uniform(0, MAX_ELASTIC_SD_MM)
        elastic = sd_mm * random.draw_smooth_noise(_ELASTIC_SCALE_MM, 3).clamp(-3, 3)
        return cls(centre, rotation.as_matrix() @ (flips * scales), elastic, 3 * sd_mm)

    def translate_centre(self, offset_mm: np.ndarray) -> Self:
        return replace(self, centre=self.centre + offset_mm)

    def add_displacement(self, displacement: Tensor, margin: float) -> Self:
        total = displacement if self.displacement is None else self.displacement + displacement
        return replace(self, displacement=total, margin=self.margin + margin)

    def reflect_hemisphere(self, midline: float) -> Self:
        """Return the transform that reads the other hemisphere, across the plane x = `midline`."""
        signs = np.array([-1.0, 1.0, 1.0])
        centre = signs * self.centre + (round(2 * midline), 0, 0)
        return replace(self, centre=centre, axes=signs[:, None] * self.axes)

    def to_patch(self, voxel: np.ndarray) -> np.ndarray:
        """Return a visit voxel's offset from the patch centre, ignoring the displacement."""
        return np.linalg.solve(self.axes, voxel - self.centre)


class PatchReader:
    """Samples patches on the training device. On a GPU, visits stay resident while they fit."""

    def __init__(self) -> None:
        self._resident: dict[CachedVisit, tuple[Tensor, Tensor]] = {}

    def read_patch(
        self, visit: CachedVisit, transform: PatchTransform, random: PatchRandom
    ) -> tuple[Tensor, Tensor]:
        """Return float32 images (sequence, x, y, z) and uint8 labels, zero outside the visit."""
        extent = random.size - 1 + 2 * transform.margin
        corners = transform.centre + extent * _UNIT_CORNERS @ transform.axes.T
        starts = np.clip(np.floor(corners.min(axis=0)), 0, np.subtract(visit.shape, 1))
        stops = np.clip(np.ceil(corners.max(axis=0)) + 1, starts + 1, visit.shape)
        box = tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))
        images, labels = self._load_box(visit, box, random.device)

        # grid_sample takes (z, y, x) coordinates that run from -1 to 1 across the box.
        scales = 2 / (stops - starts)
        points = random.compute_offsets(transform.to_patch(get_box_centre(box)))
        if transform.displacement is not None:
            points += transform.displacement
        grid = random.transform_vectors((scales[:, None] * transform.axes)[::-1], points)

        def sample_volume(volume: Tensor, mode: str) -> Tensor:
            return functional.grid_sample(
                volume[None].float(), grid.permute(1, 2, 3, 0)[None], mode, align_corners=False
            )[0]

        patch = sample_volume(images.permute(3, 0, 1, 2), "bilinear")
        # Rounding in the grid must not smear the brain's edge into the background.
        patch.masked_fill_(patch.abs().amax(dim=0) < 1e-3, 0)
        return patch, sample_volume(labels[None], "nearest")[0].to(torch.uint8)

    def _load_box(
        self, visit: CachedVisit, box: tuple[slice, ...], device: torch.device
    ) -> tuple[Tensor, Tensor]:
        def read_box(box: tuple[slice, ...]) -> tuple[Tensor, Tensor]:
            images, labels = visit.read_images(box), visit.read_labels(box)
            return torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device)

        if visit not in self._resident:
            if not self._has_free_memory(device):
                return read_box(box)
            self._resident[visit] = read_box(tuple(map(slice, [0] * 3, visit.shape, strict=True)))
        images, labels = self._resident[visit]
        return images[box], labels[box]

    @staticmethod
    def _has_free_memory(device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        return free_bytes > _RESERVED_DEVICE_MEMORY * total_bytes


def draw_lesion_centre(visit: CachedVisit, spread_mm: float, random: PatchRandom) -> np.ndarray:
    """Return a point within `spread_mm` of a labelled voxel, or of an empty visit's centre."""
    rng = random.rng
    centre = rng.choice(visit.landmarks) if len(visit.landmarks) else np.array(visit.shape) / 2
    return centre + rng.uniform(-spread_mm, spread_mm, 3)


def draw_brain_centre(visit: CachedVisit, random: PatchRandom) -> np.ndarray:
    return random.rng.uniform(0.17, 0.83, 3) * visit.shape
