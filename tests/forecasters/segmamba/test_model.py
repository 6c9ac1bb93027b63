from dataclasses import replace

import numpy as np
import pytest
import torch

from twin.core import Grid, InputError, Observation, Scan, Segmentation, State
from twin.forecasters.segmamba.inference import decode_output, stack_input_channels
from twin.forecasters.segmamba.loss import compute_forecast_loss
from twin.forecasters.segmamba.model import SegMambaModel
from twin.forecasters.segmamba.windows import plan_windows
from twin.networks.checkpoint import BUNDLED_WEIGHTS_DIRECTORY

GRID = Grid((200, 240, 190), np.eye(4))


def make_state(*corners, label=3, size=12, **fields):
    labels = np.zeros(GRID.shape, np.uint8)
    for corner in corners:
        labels[tuple(slice(start, start + size) for start in corner)] = label
    observation = Observation(Scan(GRID, {}), Segmentation.measure(labels, GRID))
    return State(observation, observation.proxy, **fields)


def get_window_centre(window):
    return [(axis_slice.start + axis_slice.stop) / 2 for axis_slice in window.box]


@pytest.mark.parametrize("seed", range(6))
def test_windows_cover_all_disease_exactly_once(seed):
    state = make_state(*np.random.default_rng(seed).integers(0, 180, (seed + 1, 3)))
    coverage_counts = np.zeros(GRID.shape, np.uint8)
    for window in plan_windows(state):
        coverage_counts[window.output_box] += 1
        assert (
            np.zeros((128,) * 3)[window.local_output_box].shape
            == coverage_counts[window.output_box].shape
        )
    assert coverage_counts.max() == 1
    assert coverage_counts[state.anchor.segmentation.labels > 0].all()


def test_rolled_out_proposal_fits_one_window():
    state = make_state((90, 110, 90), size=24)
    rolled_out = replace(state, proxy=SegMambaModel().propose(state, 90).proxy)
    assert len(plan_windows(rolled_out)) == 1


@pytest.mark.parametrize(
    ("state_factory", "expected"),
    [
        (lambda: make_state((20, 30, 40)), (26, 36, 46)),
        (lambda: make_state((20, 30, 40), label=4, focus_mm=(9, 9, 9)), (26, 36, 46)),
        (lambda: make_state(focus_mm=(70, 80, 90)), (70, 80, 90)),
        (lambda: make_state(), (100, 120, 95)),
    ],
)
def test_one_window_centres_on_tumour_else_cavity_else_last_tumour_else_grid(
    state_factory, expected
):
    (window,) = plan_windows(state_factory())
    assert get_window_centre(window) == pytest.approx(expected, abs=1)


def test_decoded_proposal_matches_paper_equation():
    inputs = stack_input_channels(
        torch.zeros(4, 1, 1, 2), torch.tensor([[[0.5, 0.9]]]), torch.zeros(1, 1, 2), 90
    )
    output = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1, 1).expand(1, 2, 1, 1, 2)
    proposal, _, _ = decode_output(output, inputs[None])
    assert proposal.flatten().tolist() == pytest.approx([0.5 + 0.5 * np.tanh(1) * 0.5, 1.0])


def test_loss_terms_match_hand_computed_values():
    inputs = stack_input_channels(
        torch.zeros(4, 1, 1, 2), torch.tensor([[[0.5, 0.5]]]), torch.zeros(1, 1, 2), 90
    )
    terms = compute_forecast_loss(
        torch.zeros(1, 2, 1, 1, 2), inputs[None], torch.tensor([[[[0.5, 0.7]]]])
    )
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "l1": 3 * 0.2 / 2,
            "dice": 0.5 * (1 - 2.2 / 2.24),
            "velocity": 0.5 * 3 * 0.4 / 2,
            "change": 0.1 * np.log(2),
            "stable": 0,
        },
        abs=1e-6,
    )


def test_bundled_model_forecasts_distant_lesions_without_mri():
    state = make_state((20, 30, 40), (160, 30, 40), size=16)
    proposal = SegMambaModel().propose(state, 90)
    for lesion in (np.s_[20:36, 30:46, 40:56], np.s_[160:176, 30:46, 40:56]):
        assert proposal.proxy[lesion].mean() > 0.5
        assert not np.array_equal(proposal.proxy[lesion], state.proxy[lesion])
    assert proposal.proxy[70:130].max() < 0.05


def test_invalid_checkpoint_raises_at_construction(tmp_path):
    (tmp_path / "notes.pt").write_text("no tensors")
    for path in (
        tmp_path / "notes.pt",
        tmp_path / "absent.pt",
        BUNDLED_WEIGHTS_DIRECTORY / "pgsmt-compact.safetensors",
    ):
        with pytest.raises(InputError, match=path.name):
            SegMambaModel(path)
