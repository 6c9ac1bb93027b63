import numpy as np
import pytest

from twin.core.labels import ALL_TISSUES
from twin.stores.training_cache import TrainingVisit, read_training_cache, write_training_cache


@pytest.fixture
def cache_visits(tmp_path):
    """Return a function that writes one patient's visits to a cache, and reads them back."""

    def write_visits(*visits):
        path = tmp_path / f"cache-{len(list(tmp_path.iterdir()))}.h5"
        write_training_cache(path, [("p", visits)])
        return read_training_cache(path)["p"]

    return write_visits


@pytest.fixture
def cache_tumour(cache_visits):
    """Return a function that caches a brain with a ventricle and a ring-enhancing tumour."""

    def write_tumour(known=ALL_TISSUES):
        positions = np.moveaxis(np.indices((80, 64, 64)), 0, -1)

        def measure_distance(*centre):
            return np.linalg.norm(positions - centre, axis=-1)

        radius = measure_distance(24, 32, 32)
        labels = np.select([radius < 8, radius < 13, radius < 17], [1, 3, 2]).astype(np.uint8)
        levels = np.array(
            [(0.4, 0.6, -0.2, -0.4), (-1, -1, 1, 2), (-0.2, -0.3, 2, 1), (3, 0, 2, 1)]
        )
        images = levels[labels] + np.random.default_rng(0).normal(0, 0.05, (*labels.shape, 4))
        images[measure_distance(62, 32, 32) < 11] = (-2, -2.5, -2, 3)
        images[:, :3] = 0
        return cache_visits(TrainingVisit("v", images, labels, 0, known, (), False))[0]

    return write_tumour
