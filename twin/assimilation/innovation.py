"""The innovation: the difference between a visit's observation and its prediction."""

import numpy as np

from twin.core.labels import TUMOUR_TISSUES, Tissue
from twin.core.proxy import compute_tumour_proxy
from twin.core.scan import Observation
from twin.core.state import Prior, State
from twin.core.surgery import has_new_cavity

# The paper's means are over 128^3 voxels of 1 mm. Sums are divided by this and never by the
# grid's size, so that thresholds are independent of the grid.
REFERENCE_VOLUME_ML = 128**3 / 1000


def observed_state(prior: Prior, observation: Observation) -> State:
    """Return `observation` as the state, with its innovation and its surgery flags.

    Args:
        prior: The argument of `Assimilator.assimilate`, which supplies the day, the treatments, the
            previous state and the proposal.
        observation: The new visit, which becomes the state's anchor and supplies its proxy.
    """
    previous = prior.previous.anchor if prior.previous else None
    voxel_ml = observation.scan.grid.voxel_ml
    is_cavity_new = previous is not None and has_new_cavity(
        previous.cavity, observation.cavity, voxel_ml
    )
    was_cavity_known = previous is not None and Tissue.CAVITY in previous.segmentation.known
    state = State(
        anchor=observation,
        proxy=observation.proxy,
        day=prior.day,
        innovation=compute_innovation(prior, observation),
        after_surgery=is_cavity_new and was_cavity_known,
        treatments=prior.treatments,
        cavity_of_unknown_age=is_cavity_new and not was_cavity_known,
    )
    return state.apply_surgery_rule(prior.earlier_visits, observation.segmentation.volumes_ml)


def compute_innovation(prior: Prior, observation: Observation) -> float | None:
    """Return I = mean |observed - proposed| on `prior.shared`; None without `prior.comparable`.

    The mean is taken over `REFERENCE_VOLUME_ML`, not over the grid.
    """
    if prior.comparable is None:
        return None
    observed_proxy, segmentation = observation.proxy, observation.segmentation
    if prior.shared != segmentation.known & TUMOUR_TISSUES:
        observed_proxy = compute_tumour_proxy(segmentation.labels, prior.shared)
    residual = observed_proxy - prior.comparable.proxy
    absolute_sum = float(np.abs(residual, out=residual).sum(dtype=np.float64))
    return absolute_sum * segmentation.grid.voxel_ml / REFERENCE_VOLUME_ML
