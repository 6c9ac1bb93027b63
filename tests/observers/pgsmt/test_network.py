import pytest
import torch

from twin.networks.runtime import prepare_for_inference
from twin.observers.pgsmt.alignment import warp_volume
from twin.observers.pgsmt.boundary_attention import BoundaryAttention
from twin.observers.pgsmt.loss import compute_series_loss
from twin.observers.pgsmt.memory import ProgressionMemory
from twin.observers.pgsmt.network import PGSMT_PRESETS, Pgsmt


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_fused_boundary_attention_equals_the_explicit_matrix():
    attention = BoundaryAttention(width=8, heads=1)
    attention.beta.data.fill_(-0.7)
    tokens, edges = torch.randn(2, 1, 12, 8)
    q, k, v = attention.project(tokens).chunk(3, dim=-1)
    e = attention.embed_edges(edges)
    logits = q @ k.mT / 8**0.5 - 0.7 * e @ e.mT
    torch.testing.assert_close(attention(tokens, edges), attention.merge(logits.softmax(-1) @ v))


@pytest.mark.parametrize("axis", range(3))
def test_warp_by_one_token_shifts_finer_volume_by_one_token(axis):
    volume = torch.randn(1, 2, 8, 12, 16)
    offsets = torch.zeros(1, 3, 2, 3, 4)
    offsets[:, axis] = 1
    overlap = volume.shape[2 + axis] - 4
    torch.testing.assert_close(
        warp_volume(volume, offsets).narrow(2 + axis, 0, overlap),
        volume.narrow(2 + axis, 4, overlap),
        atol=1e-4,
        rtol=0,
    )


def test_gate_increases_with_change_and_slots_stay_bounded():
    memory = ProgressionMemory(width=16, slots=4, heads=2)
    tokens = torch.randn(1, 2, 16)
    change = torch.stack([torch.zeros(16), torch.full((16,), 3.0)])[None]
    slots = None
    with torch.no_grad():
        for _ in range(200):
            _, slots, gate = memory(tokens, change, slots)
    assert gate.flatten().tolist() == pytest.approx([0.5, 0.9526], abs=1e-3)
    assert slots.abs().max() < 4


def test_paper_preset_has_59m_parameters_and_runs():
    network = Pgsmt(PGSMT_PRESETS["paper"]).eval()
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(59e6, rel=0.02)
    with torch.no_grad():
        images = torch.randn(1, 4, 32, 32, 32)
        first, history = network(images)
        second, _ = network(images, history)
    assert first.shape == (1, 5, 32, 32, 32)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("preset", ["compact", "wide"])
def test_series_loss_gives_every_parameter_a_gradient(preset):
    network = Pgsmt(PGSMT_PRESETS[preset])
    torch.nn.init.normal_(network.alignment.layers[-1].weight, std=0.01)
    labels = torch.randint(0, 5, (3, 2, 64, 32, 32), dtype=torch.uint8)
    terms = compute_series_loss(network, torch.randn(3, 2, 4, 64, 32, 32), 1 << labels, labels)
    assert all(term > 0 for term in terms.values())
    sum(terms.values()).backward()
    assert [name for name, p in network.named_parameters() if not p.grad.any()] == []


def test_folding_batch_norms_keeps_the_logits():
    torch.manual_seed(0)
    network, images = Pgsmt(PGSMT_PRESETS["compact"]), torch.randn(2, 4, 32, 32, 32)
    with torch.no_grad():
        network(3 * images + 1)  # moves the running statistics off their start
        expected = network.eval()(images)[0]
        folded = prepare_for_inference(network).cpu()
        assert not any(isinstance(m, torch.nn.BatchNorm3d) for m in folded.modules())
        torch.testing.assert_close(folded(images)[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("without", [(), ("memory",)])
def test_previous_visit_changes_logits_only_with_memory(without):
    torch.manual_seed(0)
    network = Pgsmt(PGSMT_PRESETS["compact"].model_copy(update={"without": without})).eval()
    earlier, images = torch.randn(2, 1, 4, 32, 32, 32)
    with torch.no_grad():
        has_changed = not torch.equal(network(images)[0], network(images, network(earlier)[1])[0])
    assert has_changed == (not without)
