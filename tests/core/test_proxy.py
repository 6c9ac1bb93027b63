import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from twin.core import Grid, Segmentation, Tissue
from twin.core.boxes import crop_with_padding, paste_into_zeros
from twin.core.proxy import compute_tumour_proxy


@pytest.mark.parametrize("corner", [0, 9, 22])
def test_proxy_equals_smoothed_weighted_labels(corner):
    labels = np.zeros((30, 30, 30), np.uint8)
    labels[corner : corner + 8, 10:18, 10:18] = np.random.default_rng(0).integers(0, 5, (8, 8, 8))
    expected = gaussian_filter(np.array([0, 0.7, 0.4, 1.0, 0])[labels], 1.0, mode="constant")
    np.testing.assert_allclose(compute_tumour_proxy(labels), expected, atol=1e-6)


def test_region_with_unknown_class_has_none_volume():
    labels = np.array([[[2, 2, 3, 0]]], np.uint8)
    grid = Grid(labels.shape, np.diag([-10.0, 10, 5, 1]))
    segmentation = Segmentation.measure(labels, grid, frozenset({Tissue.FLAIR, Tissue.ENHANCING}))
    assert segmentation.volumes_ml == {
        "enhancing": 0.5,
        "core": None,
        "whole": None,
        "cavity": None,
    }
    assert segmentation.partial


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.tuples(*[st.tuples(st.integers(-9, 9), st.integers(1, 9))] * 3))
def test_crop_and_paste_match_numpy_padding(axis_ranges):
    array = np.arange(1, 121).reshape(4, 5, 6)
    box = tuple(slice(start, start + size) for start, size in axis_ranges)
    padded_box = tuple(slice(axis_slice.start + 20, axis_slice.stop + 20) for axis_slice in box)
    assert np.array_equal(crop_with_padding(array, box), np.pad(array, 20)[padded_box])
    pasted = paste_into_zeros(crop_with_padding(array, box), box, array.shape)
    assert np.array_equal(pasted, array * np.isin(array, crop_with_padding(array, box)))
