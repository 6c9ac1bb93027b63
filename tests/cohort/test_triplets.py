import pytest

from twin.cohort.types import Triplet, find_triplets
from twin.core.treatment import Treatment


@pytest.mark.parametrize(
    ("days", "first_indices"),
    [
        ([0, 10], []),
        ([-20, -5, 0, 30], [0, 1]),
        ([0, 0, 10, 20], [1]),
        ([0, 10, None, 20, 30, 40], [3]),
        ([0, 20, 10], []),
    ],
)
def test_triplets_are_consecutive_with_increasing_days(days, first_indices):
    assert find_triplets(days, []) == [
        Triplet((index, index + 1, index + 2), False) for index in first_indices
    ]


@pytest.mark.parametrize(
    ("start", "is_new"), [(-5, False), (0, False), (1, True), (20, True), (21, False)]
)
def test_treatment_is_new_if_it_starts_after_first_visit_and_by_third(start, is_new):
    (triplet,) = find_triplets([0, 10, 20], [Treatment("chemotherapy", start, 100)])
    assert triplet.new_treatment is is_new
