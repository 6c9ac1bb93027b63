import numpy as np
import pytest
from spheres import GRID, make_observation, make_sphere_labels, make_state

from twin.core import Proposal, TwinError
from twin.engine.step import compute_proposal


@pytest.mark.parametrize(
    ("days", "change_probability", "message"),
    [
        (90, np.full(GRID.shape, np.nan), "change_probability with min=nan, max=nan"),
        (90, np.ones((2, 2, 2)), r"change_probability with shape \(2, 2, 2\)"),
        (3, None, "days=3; expected 90"),
    ],
)
def test_invalid_proposal_raises_with_model_name(days, change_probability, message):
    class InvalidModel:
        def propose(self, state, _):
            return Proposal(state.grid, days, state.proxy, change_probability)

    with pytest.raises(TwinError, match=f"InvalidModel.*{message}"):
        compute_proposal(InvalidModel(), make_state(make_observation(make_sphere_labels(8))), 90)
