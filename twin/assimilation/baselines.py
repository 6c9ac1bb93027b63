"""Baseline assimilators: direct insertion and open loop."""

from twin.assimilation.innovation import compute_innovation, observed_state
from twin.core.errors import InputError
from twin.core.scan import Observation
from twin.core.state import Forecast, Prior, Proposal, State


class DirectAssimilator:
    """Direct insertion: the state is the observation, and the forecast is the ungated proposal."""

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        return observed_state(prior, observation)

    def gate(self, state: State, proposal: Proposal) -> Forecast:
        reason = "The model's proposal is applied in full, without gating."
        return Forecast(state.grid, proposal.days, proposal.proxy, "ungated", reason)


class OpenLoopAssimilator(DirectAssimilator):
    """Open loop: keep the first visit's MRI and cavity, and propagate only the model's proxy."""

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        if prior.previous is None:
            return observed_state(prior, observation)
        if prior.proposal is None:
            raise InputError(
                "The open-loop assimilator requires the interval between consecutive visits, "
                "but a visit is undated. Date every visit, or use another assimilator."
            )
        # A propagated proxy cannot be restricted to the classes of a partial observation.
        innovation = (
            compute_innovation(prior, observation) if prior.comparable is prior.proposal else None
        )
        return State(prior.previous.anchor, prior.proposal.proxy, innovation=innovation)
