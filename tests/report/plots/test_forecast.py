import numpy as np
import pytest
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.report.plots.forecast import plot_forecast


@pytest.mark.parametrize(("x_mm", "side"), [(-30, "L"), (30, "R")])
def test_lesion_is_drawn_at_matching_side_marker(tmp_path, x_mm, side):
    twin = Twin.open("p", tmp_path / "twins")
    session = write_session(
        tmp_path / "s", make_lesion_labels(10, centre=(x_mm, 40, 0)), sequences=("t1c",)
    )
    twin.ingest(session, observer="masks-only", model="persistence")
    panel = plot_forecast(twin.forecast(90)).axes[0]
    overlay = panel.images[-1].get_array()
    row_fraction, column_fraction = np.argwhere(~overlay.mask).mean(axis=0) / overlay.shape
    assert (
        min(panel.texts, key=lambda text: abs(text.get_position()[0] - column_fraction)).get_text()
        == side
    )
    assert row_fraction < 0.4  # anterior is up
