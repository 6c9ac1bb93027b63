import pytest
from phantoms import make_lesion_labels, write_session

from twin import Twin


@pytest.fixture
def twin(tmp_path):
    """Return a handle on the empty twin "p" in `tmp_path / "twins"`."""
    return Twin.open("p", store=tmp_path / "twins")


@pytest.fixture
def make_session(tmp_path):
    """Return a function that writes a phantom session to `tmp_path / name`."""

    def write_lesion_session(name, radius_mm, cavity_mm=0, **options):
        return write_session(tmp_path / name, make_lesion_labels(radius_mm, cavity_mm), **options)

    return write_lesion_session
