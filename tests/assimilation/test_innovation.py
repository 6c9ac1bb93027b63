import pytest
from spheres import RADIUS_MM, make_observation, make_sphere_labels, run_assimilation

from twin.assimilation.baselines import DirectAssimilator
from twin.assimilation.oasa import get_usable_innovation
from twin.core import Treatment
from twin.core.labels import ALL_TISSUES, TUMOUR_TISSUES
from twin.forecasters.baselines import PersistenceModel


@pytest.mark.parametrize(
    (
        "previous_tissues",
        "cavity_mm",
        "recorded",
        "expected_after_surgery",
        "expected_maybe_after_surgery",
    ),
    [
        (ALL_TISSUES, 8, False, True, True),
        (TUMOUR_TISSUES, 8, False, False, True),
        (TUMOUR_TISSUES, 8, True, True, True),
        (TUMOUR_TISSUES, 0, True, True, True),
        (TUMOUR_TISSUES, 0, False, False, False),
    ],
)
def test_new_cavity_implies_surgery_only_if_cavity_class_was_known(
    previous_tissues, cavity_mm, recorded, expected_after_surgery, expected_maybe_after_surgery
):
    labels = make_sphere_labels(10, 16)
    labels[cavity_mm > RADIUS_MM] = 4
    visits = [
        (0, make_observation(make_sphere_labels(10, 16), previous_tissues)),
        (90, make_observation(labels)),
    ]
    _, state = run_assimilation(
        visits, PersistenceModel(), DirectAssimilator(), [Treatment("surgery", 40)] * recorded
    )
    assert (state.after_surgery, state.maybe_after_surgery) == (
        expected_after_surgery,
        expected_maybe_after_surgery,
    )
    assert (get_usable_innovation(state) is None) == expected_maybe_after_surgery
