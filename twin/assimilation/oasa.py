"""Observation-anchored selective assimilation (Jung and Shin, arXiv:2609.12435)."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ConfigDict, Field, ValidationError

from twin.assimilation.innovation import REFERENCE_VOLUME_ML, observed_state
from twin.core.errors import InputError
from twin.core.protocols import ModelInfo
from twin.core.proxy import CHANGE_THRESHOLD
from twin.core.scan import Observation
from twin.core.schema import Record, format_validation_error
from twin.core.state import Forecast, Prior, Proposal, State


class OasaTier(Record):
    """One branch of the OASA gate.

    Attributes:
        name: The value of `Forecast.tier` when this tier applies.
        burden: The minimum change burden B.
        innovation: The minimum innovation I; None for no such condition.
        beta: The fraction of the proposed update to apply.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    burden: float = Field(ge=0)
    innovation: float | None = Field(default=None, ge=0)
    beta: float = Field(ge=0, le=1)

    def meets_thresholds(self, burden: ArrayLike, innovation: ArrayLike | None) -> np.ndarray:
        """Return elementwise whether the tier applies. A None or NaN innovation meets no bound."""
        meets_burden = np.asarray(burden) >= self.burden
        if self.innovation is None:
            return meets_burden
        return meets_burden & (np.asarray(innovation, dtype=float) >= self.innovation)


PERSISTENCE_TIER = OasaTier(name="persistence", burden=0, beta=0)


class OasaRule(Record):
    """The configuration of the OASA gate, stored as `rule.json`. The defaults are the paper's.

    Attributes:
        tiers: The tiers in priority order; the first that applies is used.
        calibration_threshold: The proxy threshold of replay's calibrated methods.
        dilation_radius_mm: The radius of replay's dilation baseline. The gate uses neither this nor
            `calibration_threshold`.
        tuned_on: A description of the tuning data, if any.
        tuning_scans: The digests of the tuning scans.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    tiers: tuple[OasaTier, ...] = (
        OasaTier(name="high", burden=0.01, innovation=0.03, beta=1.0),
        OasaTier(name="mid", burden=0.01, innovation=0.015, beta=0.1),
        OasaTier(name="low", burden=0.005, beta=0.1),
    )
    calibration_threshold: float = Field(default=0.075, gt=0, le=0.2)
    dilation_radius_mm: int = Field(default=1, ge=1, le=10)
    tuned_on: str | None = None
    tuning_scans: tuple[str, ...] = ()

    @classmethod
    def load_or_default(cls, path: str | Path | None) -> OasaRule:
        """Load a rule from a file path or from inline JSON; return the default for None.

        Raises:
            InputError: If the file is unreadable or the rule is invalid.
        """
        if path is None:
            return cls()
        try:
            is_inline_json = isinstance(path, str) and path.startswith('{"')
            return cls.model_validate_json(
                str(path) if is_inline_json else Path(path).read_text("utf-8-sig")
            )
        except ValidationError as error:
            cause = format_validation_error(error)
        except (OSError, UnicodeError) as error:
            cause = str(error)
        raise InputError(f"{path} is not a rule file ({cause}). Create one with `twin tune`.")

    def select_tier(self, burden: float, innovation: float | None) -> OasaTier:
        """Return the first tier whose thresholds are met, or else `PERSISTENCE_TIER`."""
        return next(
            (tier for tier in self.tiers if tier.meets_thresholds(burden, innovation)),
            PERSISTENCE_TIER,
        )


class OasaAssimilator:
    """An assimilator whose state is the observed proxy p, and which gates a proposed update u.

        forecast = clip(p + beta q u, 0, 1)

    Here q is the model's change probability. The change burden B (the fraction of voxels with |u|
    >= 0.05) and the latest innovation I select the tier that supplies beta.
    """

    def __init__(self, rule: OasaRule | str | Path | None = None) -> None:
        """Use `rule`: an `OasaRule`, a file path, inline JSON, or None for the paper's rule."""
        self.rule = rule if isinstance(rule, OasaRule) else OasaRule.load_or_default(rule)
        tiers = [(t.name, t.burden, t.innovation, t.beta) for t in self.rule.tiers]
        self.info = ModelInfo(fingerprint=repr(tiers))

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        return observed_state(prior, observation)

    def gate(self, state: State, proposal: Proposal) -> Forecast:
        update = proposal.proxy - state.proxy
        burden = compute_change_burden(update, state.grid.voxel_ml)
        tier = self.rule.select_tier(burden, get_usable_innovation(state))
        proxy = apply_update(state.proxy, update, proposal.change_probability, tier.beta)
        return Forecast(
            state.grid,
            proposal.days,
            proxy,
            tier.name,
            _format_gate_reason(tier, burden, state),
            burden,
        )


def compute_change_burden(update: np.ndarray, voxel_ml: float) -> float:
    """Return B: the volume where |`update`| >= 0.05, as a fraction of `REFERENCE_VOLUME_ML`."""
    return np.count_nonzero(np.abs(update) >= CHANGE_THRESHOLD) * voxel_ml / REFERENCE_VOLUME_ML


def get_usable_innovation(state: State) -> float | None:
    """Return `state.innovation`, or None after possible surgery or a zero-day interval."""
    return None if _get_innovation_exclusion_reason(state) else state.innovation


def _get_innovation_exclusion_reason(state: State) -> str | None:
    """Return why the innovation does not measure the model's growth error; None if it does."""
    if state.maybe_after_surgery:
        return "follows surgery or a cavity of unknown age"
    return "compares two visits on the same day" if state.interval_days == 0 else None


def apply_update(
    observed: np.ndarray, update: np.ndarray, probability: np.ndarray | None, beta: float
) -> np.ndarray:
    """Return clip(observed + beta * probability * update, 0, 1), for arrays of equal shape.

    A `probability` of None is 1. If `beta` is 0, the result is `observed` itself, not a copy.
    """
    if beta == 0:
        return observed
    proxy = update * np.float32(beta)
    if probability is not None:
        proxy *= probability
    proxy += observed
    return np.clip(proxy, 0, 1, out=proxy)


def _format_gate_reason(tier: OasaTier, burden: float, state: State) -> str:
    burden_text = f"The change burden is B = {burden:.4f} ({burden * REFERENCE_VOLUME_ML:.1f} mL)"
    if state.innovation is None:
        innovation_text = "the innovation is undefined, because no previous visit is comparable"
    elif cause := _get_innovation_exclusion_reason(state):
        innovation_text = (
            f"the innovation (I = {state.innovation:.4f}) is ignored because it {cause}"
        )
    else:
        innovation_text = f"the innovation is I = {state.innovation:.4f}"
    if tier is PERSISTENCE_TIER:
        return (
            f"{burden_text}, and {innovation_text}. No tier's thresholds are met, so the "
            "point forecast equals the latest observed proxy."
        )
    conditions = f"B >= {tier.burden:g}" + (
        f" and I >= {tier.innovation:g}" if tier.innovation else ""
    )
    return (
        f"{burden_text}, and {innovation_text}. The tier requires {conditions}, and applies "
        f"{tier.beta:.0%} of the proposed update."
    )
