import numpy as np
from scipy.special import expit

from twin.observers.pgsmt.gate import extract_gate_map
from twin.report.viewer.overlays import build_gate_overlay


def test_saturated_gate_overlay_shows_only_largest_change():
    change = np.linspace(2, 6, 64, dtype=np.float32).reshape(4, 4, 4)
    change[1, 2, 0] = 12
    memory = {"gate": expit(change), "labels": np.zeros((16,) * 3), "corner": np.array([2, 0, 1])}
    overlay = build_gate_overlay(extract_gate_map(memory, (20,) * 3))
    expected = np.zeros((20,) * 3)
    expected[6:10, 8:12, 1:5] = 3
    assert np.array_equal(overlay.classes, expected)
    assert len(set(overlay.legend.values())) == 3
