import numpy as np
import pytest
import torch

from twin.core import SEQUENCES, Grid, Scan, Segmentation
from twin.networks.checkpoint import Checkpoint, ModelCard, save_checkpoint
from twin.observers.pgsmt import inference
from twin.observers.pgsmt.network import PGSMT_PRESETS, Pgsmt

SHAPE = (96, 48, 48)


@pytest.fixture
def scan():
    rng = np.random.default_rng(0)
    return Scan(Grid(SHAPE, np.eye(4)), {name: rng.normal(size=SHAPE) for name in SEQUENCES})


def write_random_checkpoint(path, config):
    """Write weights whose logits are large, so that they label many voxels confidently."""
    torch.manual_seed(0)
    network = Pgsmt(config)
    torch.nn.init.normal_(network.head.weight, std=20)
    card = ModelCard(architecture="pgsmt", preset="test", config=dict(config), trained_on="nothing")
    save_checkpoint(path, network, card)
    return Checkpoint(path)


def test_decoding_around_candidates_equals_decoding_everywhere(tmp_path, scan, monkeypatch):
    checkpoint = write_random_checkpoint(tmp_path / "w.safetensors", PGSMT_PRESETS["wide"])
    monkeypatch.setattr(inference, "CANDIDATE_LOGIT", -np.inf)
    expected, _ = inference.segment_scan(checkpoint, scan, {})
    cells = (slice(2, 11), slice(0, 9), slice(3, 12))
    monkeypatch.setattr(
        inference,
        "bounding_box",
        lambda *arrays, margin=0: cells if margin else tuple(slice(0, size) for size in SHAPE),
    )
    labels, _ = inference.segment_scan(checkpoint, scan, {})
    interior = (slice(16, 36), slice(0, 28), slice(20, 48))
    assert expected[interior].any()
    assert np.mean(labels[interior] == expected[interior]) > 0.999
    assert not labels[44:].any()


def test_windowed_network_remembers_what_it_observes(tmp_path, scan):
    changes = {"widths": (16, 32), "depth": 1, "window_size": 48, "without": ("boundary",)}
    config = PGSMT_PRESETS["paper"].model_copy(update=changes | {"stem_stride": 4})
    checkpoint = write_random_checkpoint(tmp_path / "w.safetensors", config)
    labels, memory = inference.segment_scan(checkpoint, scan, {})
    follow_up, next_memory = inference.segment_scan(checkpoint, scan, memory)
    assert not np.array_equal(follow_up, labels)
    remembered = inference.update_memory(
        checkpoint, scan, Segmentation.measure(follow_up, scan.grid), memory
    )
    np.testing.assert_equal(remembered, next_memory)
