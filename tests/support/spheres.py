"""In-memory spherical observations on a 1 mm grid, and their assimilation without a store."""

import numpy as np

from twin.core import Grid, Observation, Scan, Segmentation, State
from twin.core.labels import ALL_TISSUES
from twin.engine.recomputation import assimilate_visits

GRID_SIZE = 80
GRID = Grid((GRID_SIZE,) * 3, np.eye(4))
POINTS = np.moveaxis(np.indices(GRID.shape), 0, -1) - (GRID_SIZE - 1) / 2
RADIUS_MM = np.linalg.norm(POINTS, axis=-1)


def make_sphere_labels(core_mm, flair_mm=0):
    return np.select([core_mm > RADIUS_MM, flair_mm > RADIUS_MM], [3, 2]).astype(np.uint8)


def make_observation(labels, known=ALL_TISSUES, brain=None):
    images = {} if brain is None else {"t1c": brain.astype(np.float32)}
    return Observation(Scan(GRID, images), Segmentation.measure(labels, GRID, frozenset(known)))


def make_state(observation, day=0, **fields):
    return State(observation, observation.proxy, day, **fields)


def measure_radius_mm(mask):
    return np.cbrt(3 / (4 * np.pi) * np.count_nonzero(mask))


def run_assimilation(visits, model, assimilator, treatments=()):
    """Return the state after each (day, observation) of `visits`."""
    observed_visits = [
        (
            observation,
            day,
            tuple(
                treatment for treatment in treatments if day is not None and treatment.day <= day
            ),
        )
        for day, observation in visits
    ]
    return list(assimilate_visits(None, observed_visits, model, assimilator))
