"""Conversion of a proxy to cell density, integration of the density, and conversion back.

A scan shows contours, not densities. Each contour is treated as a level set of a travelling wave,
which supplies the undetected cells beyond it, and is solved independently. Where the FLAIR region
is as wide as the wave, both contours describe the same density. Where it is wider, the excess is
oedema, which the core must still cross at the front speed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twin.core.boxes import SINGLE_VOXEL_BOX, bounding_box, expand_box
from twin.core.grid import Box, Volume
from twin.core.state import State
from twin.forecasters.coarse_grid import CELL_MM
from twin.forecasters.reaction_diffusion.contours import Contour, ProxyCrop, extract_contours
from twin.forecasters.reaction_diffusion.solver import solve_fisher_kpp
from twin.forecasters.reaction_diffusion.upsampling import NARROW_BAND_MM, apply_contour_change

# The distance beyond a contour over which its wave is solved, in front lengths.
TAIL_FRONT_LENGTHS = 8
# A front can slightly exceed its nominal speed on a lattice and in a concavity.
SPEED_SAFETY_FACTOR = 1.3
DENSITY_EPSILON = 1e-6


@dataclass(frozen=True)
class TravellingWave:
    """The wave parameters of one ensemble member.

    `treatment_periods` divides the horizon into (duration in days, kill rate per day) pairs.
    """

    speed_mm_per_day: float
    length_mm: float
    treatment_periods: tuple[tuple[int, float], ...]

    @property
    def diffusivity_mm2(self) -> float:
        return abs(self.speed_mm_per_day) * self.length_mm / 2

    @property
    def growth_rate(self) -> float:
        return self.speed_mm_per_day / (2 * self.length_mm)

    @property
    def max_advance_mm(self) -> float:
        """The upper bound on the displacement of a contour, including its blur."""
        days = sum(duration_days for duration_days, _ in self.treatment_periods)
        return SPEED_SAFETY_FACTOR * max(self.speed_mm_per_day, 0) * days + NARROW_BAND_MM

    @property
    def solver_margin_mm(self) -> float:
        return self.max_advance_mm + TAIL_FRONT_LENGTHS * self.length_mm

    def compute_density(self, distance_mm: np.ndarray, contour_density: float) -> np.ndarray:
        """Return the density at `distance_mm` from the level set at `contour_density`.

        The profile is Ablowitz and Zeppetella's wave, u = (1 + exp(x / sqrt 6))^-2, mirrored when
        the speed is negative.
        """
        phase = distance_mm / self._scale_mm + self._compute_phase(
            np.array(contour_density, np.float32)
        )
        return self._mirror_density((1 + np.exp(np.minimum(phase, 20))) ** -2)

    def compute_distance_mm(self, density: np.ndarray, contour_density: float) -> np.ndarray:
        """Return the inverse of `compute_density`, clipped to `NARROW_BAND_MM` on either side."""
        phase = self._compute_phase(density) - self._compute_phase(
            np.array(contour_density, np.float32)
        )
        return (phase * self._scale_mm).clip(-NARROW_BAND_MM, NARROW_BAND_MM)

    @property
    def _scale_mm(self) -> float:
        return math.sqrt(6) * self.length_mm * (-1 if self.speed_mm_per_day < 0 else 1)

    def _compute_phase(self, density: np.ndarray) -> np.ndarray:
        return np.log(
            1
            / np.sqrt(self._mirror_density(np.clip(density, DENSITY_EPSILON, 1 - DENSITY_EPSILON)))
            - 1
        )

    def _mirror_density(self, density: np.ndarray) -> np.ndarray:
        return 1 - density if self.speed_mm_per_day < 0 else density


def simulate_growth(state: State, waves: Sequence[TravellingWave]) -> Iterator[Volume]:
    """Yield the final proxy for each of `waves`, on one crop that contains all of them."""
    shape = state.grid.shape
    tumour_box = bounding_box(state.proxy) or SINGLE_VOXEL_BOX
    output_box = expand_box(tumour_box, max(wave.max_advance_mm for wave in waves), shape)
    solver_box = _align_box_to_cells(
        expand_box(tumour_box, max(wave.solver_margin_mm for wave in waves), shape)
    )
    contours, passable = extract_contours(state, solver_box)
    crop = ProxyCrop.from_state(state, output_box)
    for wave in waves:
        proxy = state.proxy[output_box].astype(np.float32, order="C")
        for contour in contours:
            cell_box = bounding_box(contour.distance_mm < wave.solver_margin_mm, margin=1)
            assert cell_box is not None
            initial_distance_mm, final_distance_mm = _advance_contour(
                contour, wave, cell_box, passable[cell_box]
            )
            origin = (
                _get_box_origin(solver_box)
                + CELL_MM * _get_box_origin(cell_box)
                - _get_box_origin(output_box)
            )
            layer = contour.lower_level, contour.upper_level
            apply_contour_change(
                proxy,
                crop,
                layer,
                initial_distance_mm,
                final_distance_mm,
                passable[cell_box],
                origin,
            )
        yield Volume(proxy.clip(0, 1, out=proxy), state.grid.crop(output_box))


def _advance_contour(
    contour: Contour, wave: TravellingWave, cell_box: Box, passable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's distance in mm from `contour`, before and after the treatment periods."""
    initial_density = density = (
        wave.compute_density(contour.distance_mm[cell_box], contour.density) * passable
    )
    diffusivity_mm2 = passable * np.float32(wave.diffusivity_mm2)
    for days, kill_rate in wave.treatment_periods:
        density = solve_fisher_kpp(
            density, diffusivity_mm2, wave.growth_rate - kill_rate, days, (CELL_MM,) * 3
        )
    return wave.compute_distance_mm(initial_density, contour.density), wave.compute_distance_mm(
        density, contour.density
    )


def _align_box_to_cells(box: Box) -> Box:
    """Expand `box` to cell boundaries plus one cell, on a lattice common to all boxes."""
    return tuple(
        slice(
            (axis_slice.start // CELL_MM - 1) * CELL_MM, (axis_slice.stop // CELL_MM + 2) * CELL_MM
        )
        for axis_slice in box
    )


def _get_box_origin(box: Box) -> np.ndarray:
    return np.array([axis_slice.start for axis_slice in box])
