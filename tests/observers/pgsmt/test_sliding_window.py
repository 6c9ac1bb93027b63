import numpy as np
import pytest
import torch

from twin.observers.pgsmt.network import PGSMT_PRESETS, Pgsmt
from twin.observers.pgsmt.sliding_window import plan_windows, run_windows


@pytest.mark.parametrize("size", [3, 8, 9, 12, 13, 20])
def test_windows_cover_axis_and_overlap_by_half(size):
    sides = [box[0] for box in plan_windows((size, 1, 1), 8)]
    assert (sides[0].start, sides[-1].stop) == (0, size)
    assert all(side.stop - side.start == min(size, 8) for side in sides)
    assert (np.diff([side.start for side in sides]) <= 4).all()


def test_windows_equal_monai_sliding_window_inference():
    from monai.inferers import sliding_window_inference

    torch.manual_seed(0)
    changes = {"widths": (8, 16, 32), "depth": 1, "window_size": 16}
    network = Pgsmt(PGSMT_PRESETS["paper"].model_copy(update=changes)).eval()
    images = torch.randn(1, 4, 32, 16, 16)
    with torch.no_grad():
        logits, features, readout = run_windows(network, images, None)
        weights = torch.signal.windows.gaussian(16, std=2)[:, None, None].expand(16, 16, 16)
        expected = sliding_window_inference(
            images, 16, 1, lambda window: network(window)[0], 0.5, roi_weight_map=weights
        )
        context = network(images)[1]._replace(slots=readout.slots, features=features)
        follow_up = run_windows(network, images, context)[0]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(follow_up, logits)
