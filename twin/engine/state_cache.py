"""Keep a twin's latest state and proposal in memory between calls."""

from collections.abc import Callable

import numpy as np

from twin.core.state import Proposal, State
from twin.engine.plugins import MODEL_REGISTRY
from twin.engine.step import compute_proposal
from twin.stores.schema import serialization
from twin.stores.schema.records import ModelRecord, TwinIndex, TwinModels, VisitRecord
from twin.stores.zarr.timeline import Snapshot


class StateCache:
    """Caches one stored state, one trial state and one proposal.

    The proposal of a forecast thus also serves the ingest of a visit on its target day. Cached
    arrays are read-only, because they enter later results.
    """

    def __init__(self) -> None:
        self._state: tuple[str, State] | None = None
        self._trial_state: tuple[object, State] | None = None
        self._proposal: tuple[object, State, Proposal] | None = None

    def get_state(self, store: Snapshot, index: TwinIndex, visit: VisitRecord) -> State:
        """Return the state after `visit`, with the index's later treatments as `planned`."""
        if self._state is None or self._state[0] != visit.state:
            self._state = visit.state, _freeze_state(serialization.read_state(store, index, visit))
        return self._state[1].with_planned_treatments(index.treatments)

    def put_state(self, visit: VisitRecord, state: State) -> None:
        """Cache `state`, which has just been stored for `visit`."""
        self._state = visit.state, _freeze_state(state)

    def get_trial_state(
        self, index: TwinIndex, models: TwinModels, compute: Callable[[], State]
    ) -> State:
        """Return the latest state under `models` other than the twin's; on a miss, `compute` it."""
        key = index.visits[-1].state, models.model.identity, models.assimilation.identity
        if self._trial_state is None or self._trial_state[0] != key:
            self._trial_state = key, _freeze_state(compute())
        return self._trial_state[1].with_planned_treatments(index.treatments)

    def get_proposal(self, model: ModelRecord, state: State, days: int) -> Proposal:
        """Return `compute_proposal` of `model` for `days` after `state`."""
        state = state.with_planned_treatments(state.planned, days)
        # Copies of a state share its fields. The state is cached too, so their IDs are not reused.
        field_ids = [id(value) for name, value in vars(state).items() if name != "planned"]
        key = (model.identity, days, state.planned, field_ids)
        if self._proposal is None or self._proposal[0] != key:
            proposal = compute_proposal(MODEL_REGISTRY.load_plugin(model), state, days)
            _freeze_arrays(proposal.proxy, proposal.change_probability)
            self._proposal = key, state, proposal
        return self._proposal[2]


def _freeze_state(state: State) -> State:
    anchor = state.anchor
    _freeze_arrays(state.proxy, *state.parameters.values())
    _freeze_arrays(anchor.segmentation.labels, anchor.cavity, *anchor.scan.images.values())
    return state


def _freeze_arrays(*arrays: np.ndarray | None) -> None:
    for array in arrays:
        if array is not None:
            array.flags.writeable = False
