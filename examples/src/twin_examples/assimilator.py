"""An example assimilator, which merges each visit into the state and gates each forecast."""

from dataclasses import replace

from twin.assimilation.innovation import observed_state
from twin.core import Forecast, InputError, ModelInfo, Observation, Prior, Proposal, State


class Nudging:
    """Moves the proposal a fraction `gain` towards each observation, which damps mask noise.

    `--assimilation nudging:0.9` passes "0.9" as `gain`.
    """

    def __init__(self, gain: str = "0.7") -> None:
        try:
            self.gain = float(gain)
        except ValueError:
            self.gain = 0
        if not 0 < self.gain <= 1:
            raise InputError(f"gain must be in (0, 1]; got {gain!r}. Pass it as in nudging:0.7.")
        self.info = ModelInfo(fingerprint=str(self.gain))

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        # This state equals the observation, and records the innovation and any prior surgery.
        state = observed_state(prior, observation)
        # There is no proposal at the first visit, or if either visit is undated.
        if prior.previous is None or prior.proposal is None or state.maybe_after_surgery:
            return state
        # Proxies of different classes cannot be mixed.
        if prior.previous.anchor.segmentation.known != observation.segmentation.known:
            return state
        proxy = self.gain * observation.proxy + (1 - self.gain) * prior.proposal.proxy
        return replace(state, proxy=proxy.clip(0, 1))

    def gate(self, state: State, proposal: Proposal) -> Forecast:
        if state.after_surgery:
            reason = "The last visit followed surgery, so its proxy is the forecast."
            return Forecast(state.grid, proposal.days, state.proxy, "persistence", reason)
        reason = "The model's proposal is used without gating."
        return Forecast(state.grid, proposal.days, proposal.proxy, "ungated", reason)
