"""A Fisher-KPP solver on a voxel grid, shared by the process model and the simulator."""

import math
from collections.abc import Sequence

import numpy as np

from twin.core.jit import compile_kernel

# Densities below this value are set to zero, which avoids slow denormal arithmetic.
MIN_DENSITY = 1e-12
# A time step is limited to this fraction of the explicit scheme's stability limit, and to this
# relative growth.
STABILITY_FRACTION = 0.5
MAX_GROWTH_PER_STEP = 0.05


def solve_fisher_kpp(
    density: np.ndarray,
    diffusivity_mm2: np.ndarray,
    growth_rate: float,
    days: float,
    spacing_mm: Sequence[float],
) -> np.ndarray:
    """Integrate du/dt = div(D grad u) + rho u (1 - u) over `days`, and return the density.

    There is no flux into a voxel whose D is zero, or across the grid boundary.

    Args:
        density: The initial (X, Y, Z) density u.
        diffusivity_mm2: The (X, Y, Z) diffusivity D, in mm^2 per day.
        growth_rate: The proliferation rate rho, per day.
        days: The integration time.
        spacing_mm: The voxel size along each axis.

    Raises:
        ValueError: The shapes differ or are not 3D, or `days` or a diffusivity is negative.
    """
    if not (density.shape == diffusivity_mm2.shape and density.ndim == len(spacing_mm) == 3):
        raise ValueError(
            "density and diffusivity_mm2 must have the same 3D shape, and spacing_mm 3 values; "
            f"got shapes {density.shape} and {diffusivity_mm2.shape}, and spacing_mm={spacing_mm}."
        )
    if not (days >= 0 and diffusivity_mm2.min() >= 0):
        raise ValueError(
            "days and diffusivity_mm2 must be non-negative; "
            f"got days={days} and a minimum diffusivity_mm2 of {diffusivity_mm2.min()}."
        )
    conductances = [
        _compute_conductance(diffusivity_mm2, axis, h) for axis, h in enumerate(spacing_mm)
    ]
    max_outflow_rate = 2 * sum(float(c.max()) for c in conductances)
    step_count = max(
        math.ceil(
            days
            * max(max_outflow_rate / STABILITY_FRACTION, abs(growth_rate) / MAX_GROWTH_PER_STEP)
        ),
        1,
    )
    x, y, z = (c * np.float32(days / step_count) for c in conductances)
    padded = np.pad(density.astype(np.float32), 1)
    final_density = _integrate_steps(
        padded, x, y, z, np.float32(math.expm1(growth_rate * days / step_count)), step_count
    )
    return final_density[1:-1, 1:-1, 1:-1]


def _compute_conductance(diffusivity: np.ndarray, axis: int, spacing_mm: float) -> np.ndarray:
    """Return the conductance of the face after each voxel of the padded grid along `axis`.

    It is the harmonic mean of the two diffusivities, so it is zero at a no-flux boundary.
    """
    padded = np.pad(diffusivity.astype(np.float32), 1)
    neighbour = np.roll(padded, -1, axis)
    return (
        2
        * padded
        * neighbour
        / np.maximum(padded + neighbour, np.float32(MIN_DENSITY))
        / np.float32(spacing_mm**2)
    )


# Full fastmath lets some CPUs divide by an estimated reciprocal, which loses mass at every step.
@compile_kernel(fastmath={"contract", "reassoc"}, error_model="numpy")
def _integrate_steps(
    u: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, gain: np.float32, step_count: int
) -> np.ndarray:
    """Apply `step_count` steps of explicit diffusion, each followed by exact logistic growth."""
    v = np.zeros_like(u)
    one, zero, min_density = np.float32(1), np.float32(0), np.float32(MIN_DENSITY)
    for _ in range(step_count):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    c = u[i, j, k]
                    c += (
                        x[i, j, k] * (u[i + 1, j, k] - c)
                        + x[i - 1, j, k] * (u[i - 1, j, k] - c)
                        + y[i, j, k] * (u[i, j + 1, k] - c)
                        + y[i, j - 1, k] * (u[i, j - 1, k] - c)
                        + z[i, j, k] * (u[i, j, k + 1] - c)
                        + z[i, j, k - 1] * (u[i, j, k - 1] - c)
                    )
                    v[i, j, k] = c * (one + gain) / (one + gain * c) if c > min_density else zero
        u, v = v, u
    return u
