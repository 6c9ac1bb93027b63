import numpy as np
import pytest
from scipy.integrate import solve_ivp

from twin.forecasters.reaction_diffusion.distance import compute_geodesic_distance
from twin.forecasters.reaction_diffusion.solver import solve_fisher_kpp

SPACING_MM = (1.0, 1.5, 2.5)


def make_random_fields(seed, shape=(9, 8, 7)):
    """Return a random density, and a diffusivity that is zero in a fifth of the voxels."""
    rng = np.random.default_rng(seed)
    diffusivity = rng.uniform(0.01, 0.3, shape) * (rng.random(shape) > 0.2)
    return rng.random(shape) * (diffusivity > 0), diffusivity


@pytest.mark.parametrize(("diffusivity", "rate", "axis"), [(0.1, 0.02, 0), (0.4, 0.1, 2)])
def test_front_moves_at_analytic_speed(diffusivity, rate, axis):
    spacing_mm, shape = [9.0] * 3, [1] * 3
    spacing_mm[axis], shape[axis] = 0.5, -1
    step = (np.arange(1600) < 20).reshape(shape)
    field = np.full(step.shape, diffusivity)
    early, late = 60 / rate, 120 / rate
    filled_mm = [
        solve_fisher_kpp(step, field, rate, t, spacing_mm).sum() * 0.5 for t in (early, late)
    ]
    speed = (filled_mm[1] - filled_mm[0]) / (late - early)
    assert speed == pytest.approx(2 * np.sqrt(diffusivity * rate), rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_diffusion_conserves_mass_and_respects_zero_diffusivity(seed):
    density, diffusivity = make_random_fields(seed)
    final_density = solve_fisher_kpp(density, diffusivity, 0, 200, SPACING_MM)
    assert final_density.sum(dtype=float) == pytest.approx(density.sum(), rel=1e-5)
    assert not final_density[diffusivity == 0].any()
    assert final_density[diffusivity > 0].std() < density[diffusivity > 0].std() / 3


@pytest.mark.parametrize("rate", [0.03, -0.03])
def test_solver_matches_scipy_solve_ivp(rate):
    density, diffusivity = make_random_fields(5)

    def compute_derivative(_, flat):
        u = flat.reshape(density.shape)
        change = rate * u * (1 - u)
        for axis, h in enumerate(SPACING_MM):
            d, v, derivative_view = (
                np.moveaxis(array, axis, 0) for array in (diffusivity, u, change)
            )
            with np.errstate(divide="ignore"):
                flux = 2 / (1 / d[1:] + 1 / d[:-1]) * (v[1:] - v[:-1]) / h**2
            derivative_view[:-1] += flux
            derivative_view[1:] -= flux
        return change.ravel()

    expected = solve_ivp(compute_derivative, (0, 60), density.ravel(), rtol=1e-8, atol=1e-10).y[
        :, -1
    ]
    final_density = solve_fisher_kpp(density, diffusivity, rate, 60, SPACING_MM)
    assert (
        np.abs(final_density.ravel() - expected).max()
        < 2e-3
        < np.abs(density.ravel() - expected).mean() / 50
    )


def test_solver_is_identity_at_zero_days():
    density, diffusivity = make_random_fields(0)
    assert np.array_equal(
        solve_fisher_kpp(density, diffusivity, 0.1, 0, SPACING_MM), density.astype("f4")
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"diffusivity_mm2": np.ones((2, 2, 2))},
        {"diffusivity_mm2": -np.ones((9, 8, 7))},
        {"days": -1},
        {"spacing_mm": (1, 1)},
    ],
)
def test_invalid_solver_argument_raises_value_error(overrides):
    density, diffusivity = make_random_fields(0)
    arguments = {
        "diffusivity_mm2": diffusivity,
        "growth_rate": 0,
        "days": 1,
        "spacing_mm": SPACING_MM,
    }
    with pytest.raises(ValueError, match="must"):
        solve_fisher_kpp(density, **arguments | overrides)


def test_geodesic_distance_is_euclidean_without_barriers_and_detours_around_them():
    radius = np.linalg.norm(np.indices((41,) * 3) - 20, axis=0)
    inside_fraction = (8.5 - radius).clip(0, 1).astype(np.float32)
    passable = np.ones(inside_fraction.shape, bool)
    assert (
        np.abs(compute_geodesic_distance(inside_fraction, passable) - (radius - 8))[
            radius < 18
        ].max()
        < 1.3
    )
    passable[30, 2:] = False
    tangent = np.sqrt(10**2 + 19**2 - 8**2)
    assert (
        19 + tangent - 8
        < compute_geodesic_distance(inside_fraction, passable)[32, 20, 20]
        < 19 + tangent
    )
