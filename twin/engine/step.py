"""The pure steps of the cycle for one visit: observe, assimilate, propose and gate.

Each calls a plug-in and validates its output. None sees the store or a later visit.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from twin.core.boxes import bounding_box, get_box_centre
from twin.core.errors import TwinError
from twin.core.grid import Grid
from twin.core.hashing import compute_content_key
from twin.core.labels import TUMOUR_TISSUES, Tissue
from twin.core.parametric import Parametric, get_fitted_members, mean_proposal
from twin.core.protocols import Assimilator, ProcessModel, Remembering
from twin.core.scan import Memory, Observation, Scan
from twin.core.state import EnsembleParameters, Forecast, Prior, Proposal, State
from twin.core.treatment import Treatment
from twin.engine.plugins import OBSERVER_REGISTRY
from twin.stores.schema.records import ModelRecord

# Returns a state's proposal for a number of days ahead.
ProposalFunction = Callable[[State, int], Proposal]


def compute_observer_key(observer: ModelRecord) -> str:
    """Return the key under which the memory of `observer` is stored."""
    return compute_content_key(observer.identity)[:6]


def observe_scan(
    scan: Scan,
    observer: ModelRecord,
    all_observers: Mapping[str, ModelRecord],
    memories: Mapping[str, Memory],
) -> tuple[Observation, dict[str, Memory]]:
    """Label `scan`, and update the memory of every observer that the twin uses.

    Args:
        scan: The visit on the twin's grid.
        observer: The observer that labels this visit.
        all_observers: The observers that keep a memory, by observer key.
        memories: Their memories after the previous visit with images, by observer key.

    Returns:
        The observation, and the memories after it. A visit without images leaves none.

    Raises:
        TwinError: If the observer's labels are not uint8 `Tissue` values on the scan's grid.
    """
    active_key = compute_observer_key(observer)
    observation = OBSERVER_REGISTRY.load_plugin(observer).observe(
        scan, memories.get(active_key, {})
    )
    segmentation = observation.segmentation
    _check_labels(segmentation.labels, scan.grid, observer.name)
    if not scan.images:
        return observation, {}
    new_memories = dict(memories)
    for key, record in all_observers.items():
        if key == active_key:
            new_memories[key] = observation.memory
        elif isinstance(other_observer := OBSERVER_REGISTRY.load_plugin(record), Remembering):
            new_memories[key] = other_observer.remember(scan, segmentation, memories.get(key, {}))
    return observation, new_memories


def advance_state(
    previous: State | None,
    observation: Observation,
    day: int | None,
    treatments: tuple[Treatment, ...],
    propose: ProposalFunction,
    assimilator: Assimilator,
    model: ProcessModel | None = None,
) -> State:
    """Assimilate one observation, and return the state after it.

    Args:
        previous: The state after the previous visit. None at the first visit.
        observation: The visit's labelled scan.
        day: The visit's day. None if undated, in which case no proposal is made.
        treatments: Those begun by `day`. Later ones must not influence the state.
        propose: Computes the proposal from `previous` to `day`.
        assimilator: Combines that proposal with `observation`.
        model: The process model, for an assimilator that fits its parameters.

    Raises:
        TwinError: If the assimilator returns an invalid proxy, parameter or anchor.
    """
    previous = previous and previous.with_planned_treatments(treatments)
    prior = Prior(day, treatments, previous, model=model)
    if previous is not None and previous.day is not None and day is not None:
        days = day - previous.day
        known_tissues = previous.anchor.segmentation.known & TUMOUR_TISSUES
        shared_tissues = known_tissues & observation.segmentation.known
        proposal = propose(previous, days)
        comparable: Proposal | None = proposal
        if shared_tissues != known_tissues:
            comparable = (
                propose(previous.restrict_to_tissues(shared_tissues), days)
                if shared_tissues
                else None
            )
        prior = replace(prior, proposal=proposal, comparable=comparable, shared=shared_tissues)
    state = assimilator.assimilate(prior, observation)
    _check_map(state.proxy, observation.scan.grid, assimilator)
    _check_parameters(state.parameters, assimilator)
    if state.anchor not in (observation, previous and previous.anchor):
        raise TwinError(
            f"{type(assimilator).__name__} returned a state with an unknown anchor. Set anchor to "
            "the observation or to the previous state's anchor."
        )
    tumour_box = bounding_box(state.proxy)
    focus_mm = previous.focus_mm if previous else None
    if tumour_box:
        focus_mm = tuple(state.grid.to_world(get_box_centre(tumour_box)).tolist())
    interval_days = prior.proposal.days if prior.proposal else None
    state = replace(
        state,
        day=day,
        interval_days=interval_days,
        treatments=treatments,
        planned=(),
        focus_mm=focus_mm,
    )
    return state.apply_surgery_rule(prior.earlier_visits, observation.segmentation.volumes_ml)


def compute_proposal(model: ProcessModel, state: State, days: int) -> Proposal:
    """Return the ungated proposal of `model` for `days` after `state`.

    Raises:
        TwinError: If a map is not in [0, 1] with the grid's shape, or the horizon is not `days`.
    """
    if days == 0:
        return Proposal(state.grid, 0, state.proxy)
    state = state.with_planned_treatments(state.planned, days)
    if isinstance(model, Parametric) and get_fitted_members(model, state):
        return mean_proposal(model, state, days)
    proposal = model.propose(state, days)
    _check_map(proposal.proxy, state.grid, model)
    if proposal.change_probability is not None:
        _check_map(proposal.change_probability, state.grid, model, "change_probability")
    if proposal.days != days:
        raise TwinError(
            f"{type(model).__name__} returned a proposal with days={proposal.days}; "
            f"expected {days}."
        )
    return proposal


def gate_proposal(assimilator: Assimilator, state: State, proposal: Proposal) -> Forecast:
    """Return the forecast that the gate of `assimilator` makes of `proposal`.

    Raises:
        TwinError: If its proxy is not in [0, 1] with the grid's shape.
    """
    forecast = assimilator.gate(state, proposal)
    _check_map(forecast.proxy, state.grid, assimilator)
    return forecast


def _check_labels(labels: np.ndarray, grid: Grid, observer_name: str) -> None:
    if labels.shape != grid.shape or labels.dtype != np.uint8:
        raise TwinError(
            f"{observer_name} returned labels with shape {labels.shape} and dtype {labels.dtype}; "
            f"expected {grid.shape} and uint8."
        )
    if labels.max() > max(Tissue):
        raise TwinError(
            f"{observer_name} returned labels with max={labels.max()}; "
            f"expected values from 0 to {max(Tissue).value}."
        )


def _check_parameters(parameters: EnsembleParameters, plugin: object) -> None:
    has_one_shape = len({np.shape(values) for values in parameters.values()}) == 1
    for name, values in parameters.items():
        is_vector = isinstance(values, np.ndarray) and values.ndim == 1 and values.size
        if not (name.isidentifier() and has_one_shape and is_vector and np.isfinite(values).all()):
            raise TwinError(
                f"{type(plugin).__name__} returned the parameter {name!r} with shape "
                f"{np.shape(values)}, which cannot be stored. Use an identifier as its name, and a "
                "1-D array with one finite value per ensemble member."
            )


def _check_map(voxels: np.ndarray, grid: Grid, plugin: object, map_name: str = "proxy") -> None:
    """Reject a plug-in's map with a wrong shape or range before it is stored or scored."""
    prefix = f"{type(plugin).__name__} returned {map_name}"
    if voxels.shape != grid.shape:
        raise TwinError(f"{prefix} with shape {voxels.shape}; expected {grid.shape}.")
    minimum, maximum = voxels.min(), voxels.max()
    if not 0 <= minimum <= maximum <= 1:
        raise TwinError(
            f"{prefix} with min={minimum!s}, max={maximum!s}; expected values in [0, 1]."
        )
