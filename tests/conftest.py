import os
from pathlib import Path

import pytest
import twin_test_plugins
from phantoms import make_lesion_labels, write_session

from twin.cohort.layouts import read_cohort

# Each xdist worker uses one thread, so that parallel tests do not oversubscribe the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def real_data():
    """Return the directory `$TWIN_TEST_DATA`, or skip the test if it is not set."""
    if "TWIN_TEST_DATA" not in os.environ:
        pytest.skip("set TWIN_TEST_DATA to the directory of real test data")
    return Path(os.environ["TWIN_TEST_DATA"])


@pytest.fixture
def calls():
    """Return the (method name, argument) calls that the test plug-ins record during this test."""
    twin_test_plugins.recorded_calls.clear()
    return twin_test_plugins.recorded_calls


@pytest.fixture
def make_cohort(tmp_path):
    """Return a function that writes and reads a cohort from {patient: {day: radius in mm}}.

    Each patient's lesion has a different centre.
    """

    def write_cohort(patients, name="cohort", **options):
        for patient_index, (patient, radii_by_day) in enumerate(patients.items()):
            for day, radius_mm in radii_by_day.items():
                labels = make_lesion_labels(radius_mm, centre=(-22, 4 * patient_index, 10))
                write_session(tmp_path / name / patient / f"day-{day}", labels, **options)
        return read_cohort(tmp_path / name)

    return write_cohort
