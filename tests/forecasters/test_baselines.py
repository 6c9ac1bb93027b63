import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from twin.forecasters.baselines import DilationModel


@pytest.mark.parametrize("radius", [1, 3])
def test_dilation_matches_distance_transform(radius):
    proxy = (np.random.default_rng(0).random((20, 20, 20)) > 0.998).astype(np.float32) / 2
    expected = (distance_transform_edt(proxy == 0) <= radius) / 2
    assert np.array_equal(DilationModel(radius).dilate_proxy(proxy), expected)
