"""Sequential estimation of a model's parameters with an ensemble Kalman filter."""

import math
import zlib
from dataclasses import replace

import numpy as np

from twin.assimilation import kalman
from twin.assimilation.innovation import observed_state
from twin.core.errors import InputError
from twin.core.labels import Tissue
from twin.core.parametric import Parametric, simulate_member_proxies
from twin.core.protocols import ModelInfo, ProcessModel
from twin.core.proxy import PROXY_WEIGHTS
from twin.core.scan import Observation
from twin.core.state import EnsembleParameters, Forecast, Prior, Proposal, State

ENSEMBLE_SIZE_RANGE = range(16, 257)
# Tumour behaviour changes, so fitted z-scores decay to 1/e over this time.
INFLATION_TIME_CONSTANT_DAYS = 730
# The observation error of a radius: the errors of two masks, plus model error.
RADIUS_ERROR_MM, RADIUS_ERROR_FRACTION = 1.5, 0.1


class EnsembleAssimilator:
    """An assimilator whose state is the observation plus an ensemble of model parameters.

    At each visit, every member is simulated from the previous visit. An ensemble Kalman filter then
    updates the members against the observed tumour size. A forecast is the ensemble mean.

    Args:
        size: The number of members, from 16 to 256.

    Raises:
        InputError: If `size` is not an integer in that range.
    """

    def __init__(self, size: int | str = 64) -> None:
        if str(size) not in map(str, ENSEMBLE_SIZE_RANGE):
            raise InputError(
                f"The ensemble size must be an integer from {ENSEMBLE_SIZE_RANGE[0]} to "
                f"{ENSEMBLE_SIZE_RANGE[-1]}; got {size!r}. Use, for example, ensemble:32."
            )
        self.size = int(size)
        filter_settings = (
            kalman.UPDATE_ITERATIONS,
            kalman.OUTLIER_THRESHOLD_SD,
            kalman.MAX_PRIOR_DEVIATION_SD,
        )
        self.info = ModelInfo(
            repr(
                (
                    self.size,
                    INFLATION_TIME_CONSTANT_DAYS,
                    RADIUS_ERROR_MM,
                    RADIUS_ERROR_FRACTION,
                    *filter_settings,
                )
            )
        )

    def objection(self, model: ProcessModel) -> str | None:
        if not isinstance(model, Parametric) or not model.parameters:
            return (
                "It fits a model's parameters to the patient, but this model declares no "
                "parameters. Use --model reaction-diffusion, or another assimilator, such as "
                "oasa."
            )
        if self.size <= (size_bound := 2 * len(model.parameters)):
            return (
                f"The model's {len(model.parameters)} parameters require more than {size_bound} "
                f"members; got {self.size}. Use ensemble:{2 * size_bound}."
            )
        return None

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        model, previous = prior.model, prior.previous
        assert isinstance(model, Parametric)
        state = observed_state(prior, observation)
        # The seed depends only on the visit, not on the ingest order, process or machine.
        seed_text = repr((prior.day, sorted(observation.segmentation.volumes_ml.items())))
        rng = np.random.default_rng(zlib.crc32(seed_text.encode()))
        if previous is None:
            no_columns = np.empty((self.size, 0))
            z_scores = kalman.sample_orthogonal_noise(
                rng, self.size, len(model.parameters), against=no_columns
            )
            return replace(state, parameters=_to_parameter_values(model, z_scores))
        if prior.proposal is None or (days := prior.proposal.days) == 0:
            return replace(state, parameters=previous.parameters)

        z_scores = np.column_stack(
            [p.to_z_score(previous.parameters[p.name]) for p in model.parameters]
        )
        z_scores = kalman.inflate_ensemble(
            z_scores, math.exp(-days / INFLATION_TIME_CONSTANT_DAYS), rng
        )
        if prior.shared and not state.maybe_after_surgery:
            initial_state, final_state = (
                previous.restrict_to_tissues(prior.shared),
                state.restrict_to_tissues(prior.shared),
            )
            z_scores = _update_parameters(model, z_scores, initial_state, final_state, days)
        return replace(state, parameters=_to_parameter_values(model, z_scores))

    def gate(self, state: State, proposal: Proposal) -> Forecast:
        estimates = (
            f"{name} {estimate['mean']:.2g} (sd {estimate['sd']:.2g})"
            for name, estimate in state.estimates.items()
        )
        reason = (
            f"The forecast is the mean of {self.size} simulations, with "
            f"{', '.join(estimates)}. A parameter that the visits do not constrain keeps its "
            "prior."
        )
        return Forecast(state.grid, proposal.days, proposal.proxy, "ensemble", reason)


def _update_parameters(
    model: Parametric, z_scores: np.ndarray, initial_state: State, final_state: State, days: int
) -> np.ndarray:
    known_tissues = final_state.anchor.segmentation.known

    def predict_radii_mm(z_scores: np.ndarray) -> np.ndarray:
        member_proxies = simulate_member_proxies(
            model, initial_state, days, _to_parameter_values(model, z_scores)
        )
        return np.array(
            [_compute_equivalent_radii_mm(proxy, known_tissues) for _, proxy in member_proxies]
        )

    observed_radii_mm = _compute_equivalent_radii_mm(final_state.proxy, known_tissues)
    return kalman.update_ensemble(
        z_scores,
        predict_radii_mm,
        observed_radii_mm,
        np.hypot(RADIUS_ERROR_MM, RADIUS_ERROR_FRACTION * observed_radii_mm),
    )


def _compute_equivalent_radii_mm(proxy: np.ndarray, known_tissues: frozenset[Tissue]) -> np.ndarray:
    """Return the equivalent-sphere radii of the proxy above, and up to, the FLAIR weight.

    The second radius is omitted if FLAIR is unknown. A front at constant speed changes a radius
    linearly, which suits a linear filter.
    """
    values = proxy[proxy > 0]
    flair_weight = PROXY_WEIGHTS[Tissue.FLAIR] if Tissue.FLAIR in known_tissues else 0
    excess_sum = np.maximum(values - flair_weight, 0).sum(dtype=np.float64)
    volumes_mm3 = [excess_sum / (1 - flair_weight)]
    if flair_weight:
        volumes_mm3.append((values.sum(dtype=np.float64) - excess_sum) / flair_weight)
    return np.cbrt(3 / (4 * np.pi) * np.array(volumes_mm3))


def _to_parameter_values(model: Parametric, z_scores: np.ndarray) -> EnsembleParameters:
    return {
        p.name: p.from_z_score(column)
        for p, column in zip(model.parameters, z_scores.T, strict=True)
    }
