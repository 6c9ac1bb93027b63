"""Time one 90-day solve (target 0.25 s) and a 64-member forecast (target 10 s).

python benchmarks/reaction_diffusion.py

The anatomy is synthetic: a spherical tumour, with oedema and a cavity, in an ellipsoid of brain.
"""

import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

from twin.assimilation.ensemble import EnsembleAssimilator
from twin.core import Grid, Observation, Scan, Segmentation, Tissue
from twin.engine.step import advance_state, compute_proposal, gate_proposal
from twin.forecasters.reaction_diffusion.model import ReactionDiffusionModel
from twin.forecasters.reaction_diffusion.solver import solve_fisher_kpp

HORIZON_DAYS, MEMBER_COUNT, REPEAT_COUNT = 90, 64, 3
SOLVER_SHAPE, HEAD_SHAPE = (77, 116, 36), (240, 240, 155)


def compute_distance(
    shape: tuple[int, ...], offset: float = 0, axes: tuple = (1, 1, 1)
) -> np.ndarray:
    """Return the distance from a point `offset` voxels from the centre, in units of `axes`."""
    x, y, z = (np.arange(size, dtype=np.float32) - size / 2 for size in shape)
    x, y, z = np.ix_((x - offset) / axes[0], y / axes[1], z / axes[2])
    return np.sqrt(x**2 + y**2 + z**2)


def make_head_observation(core_mm: float) -> Observation:
    grid = Grid(HEAD_SHAPE, np.eye(4))
    brain, radius_mm = (
        compute_distance(HEAD_SHAPE, axes=(70, 87, 65)) < 1,
        compute_distance(HEAD_SHAPE, 25),
    )
    regions = compute_distance(HEAD_SHAPE, 45) < 12, radius_mm < core_mm, radius_mm < core_mm + 10
    labels = np.select(regions, [Tissue.CAVITY, Tissue.ENHANCING, Tissue.FLAIR]).astype(np.uint8)
    scan = Scan(grid, {"t1c": brain.astype(np.float32)})
    return Observation(scan, Segmentation.measure(labels * brain, grid))


def print_timing(label: str, target: str, function: Callable[[], object]) -> None:
    """Print the first call's time, and the best of later calls, which exclude compilation."""
    started = time.process_time()
    function()
    first_s = time.process_time() - started
    started = time.process_time()
    wall_s = min(timeit.repeat(function, number=1, repeat=REPEAT_COUNT))
    cpu_s = (time.process_time() - started) / REPEAT_COUNT
    print(f"| {label} | {target} | {wall_s:.3g} s | {cpu_s:.3g} s | {first_s:.3g} s |", flush=True)


def main() -> None:
    print("| What | Target | Wall | CPU | CPU, first call |\n|---|---|---|---|---|")
    # Every voxel is solved, at 1 mm, with a diffusivity at the fast end for a glioma.
    density, diffusivity = np.exp(-compute_distance(SOLVER_SHAPE) / 10), np.full(SOLVER_SHAPE, 0.1)
    run_solver = partial(solve_fisher_kpp, density, diffusivity, 0.05, HORIZON_DAYS, (1, 1, 1))
    print_timing(f"One {HORIZON_DAYS}-day solve, 77 x 116 x 36", "0.25 s", run_solver)

    model, ensemble = ReactionDiffusionModel(), EnsembleAssimilator(MEMBER_COUNT)
    propose = partial(compute_proposal, model)
    first_observation, second_observation = make_head_observation(17), make_head_observation(20)
    state = advance_state(None, first_observation, 0, (), propose, ensemble, model)
    print_timing(
        f"A {MEMBER_COUNT}-member forecast of "
        f"{first_observation.segmentation.volumes_ml['whole']:.0f} mL, "
        "240 x 240 x 155",
        "10 s",
        lambda: gate_proposal(ensemble, state, propose(state, HORIZON_DAYS)),
    )
    update = partial(
        advance_state, state, second_observation, HORIZON_DAYS, (), propose, ensemble, model
    )
    print_timing("Its update at the next visit", "", update)


if __name__ == "__main__":
    main()
