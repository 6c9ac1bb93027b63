"""Bring a timeline's observations and states up to date with its visits, and commit them.

Each content key hashes the key before it. A late, corrected or removed visit, a new treatment and
new weights therefore follow one rule: compute whatever the store does not hold under its key.
A visit that is not evaluable is outside that chain, so no other visit's result depends on it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twin.core.grid import Grid
from twin.core.hashing import compute_content_key
from twin.core.labels import Segmentation
from twin.core.progress import ProgressCallback
from twin.core.protocols import Assimilator, ProcessModel
from twin.core.scan import Observation, Scan
from twin.core.state import State
from twin.core.treatment import Treatment
from twin.engine.model_selection import MASK_OBSERVER, select_observer
from twin.engine.pinning import apply_pins
from twin.engine.plugins import (
    ASSIMILATOR_REGISTRY,
    MODEL_REGISTRY,
    OutdatedModelError,
    check_model_compatibility,
)
from twin.engine.postoperative_labels import find_confounded_visit_ids, remove_non_enhancing_core
from twin.engine.rechecking import recheck_visits
from twin.engine.state_cache import StateCache
from twin.engine.step import (
    ProposalFunction,
    advance_state,
    compute_observer_key,
    compute_proposal,
    observe_scan,
)
from twin.engine.superseded_labels import retain_superseded_labels
from twin.engine.upgrade import upgrade_models
from twin.stores.schema import serialization
from twin.stores.schema.records import ModelRecord, TwinIndex, TwinModels, VisitRecord
from twin.stores.zarr.timeline import Snapshot, Transaction

# A visit's observation, its day, and the treatments begun by that day.
ObservedVisit = tuple[Observation, int | None, tuple[Treatment, ...]]


def recompute_timeline(
    store: Transaction,
    index: TwinIndex,
    state_cache: StateCache,
    progress: ProgressCallback,
    loaded_scans: Mapping[str, Scan] = {},
) -> TwinIndex:
    """Observe and assimilate every visit whose state is not in `store`, and write the results.

    If that needs a model whose installed version has changed, all models are upgraded first.

    Args:
        store: The open transaction. Nothing is committed.
        index: The index with the changed visits, treatments or models.
        state_cache: Supplies the last valid state, and receives the new ones.
        progress: Receives one message per stage and visit.
        loaded_scans: Scans that are in memory already, by group name.

    Returns:
        `index` with each visit's observation and state keys.

    Raises:
        InputError: If a model cannot be loaded or refuses a visit, or a pinned twin needs an
            upgrade.
        TwinError: If a plug-in returns an invalid result.
    """
    index = apply_pins(store, index)
    try:
        index = _recompute_stale_visits(store, index, state_cache, progress, loaded_scans)
    except OutdatedModelError:
        index = upgrade_models(index, progress)
        index = _recompute_stale_visits(store, index, state_cache, progress, loaded_scans)
    return retain_superseded_labels(store, index)


def _recompute_stale_visits(
    store: Transaction,
    index: TwinIndex,
    state_cache: StateCache,
    progress: ProgressCallback,
    loaded_scans: Mapping[str, Scan],
) -> TwinIndex:
    index = _assign_content_keys(index)
    for visit in index.visits:
        if not visit.evaluable and visit.state not in store:
            _write_unknown_results(store, index, visit)
    _recompute_states(store, index.with_evaluable_visits(), state_cache, progress, loaded_scans)
    return index


def _write_unknown_results(store: Transaction, index: TwinIndex, visit: VisitRecord) -> None:
    """Write an observation in which no class is known, and an empty state. No model runs."""
    assert index.grid is not None
    grid = Grid.from_json(index.grid)
    labels = Segmentation.measure(np.zeros(grid.shape, np.uint8), grid, known=frozenset())
    observer_name = select_observer(index, visit).name
    serialization.write_observation(
        store, visit.observation, labels, observer_name, {}, {"regions": {}}
    )
    serialization.write_empty_state(store, visit.state)


def _recompute_states(
    store: Transaction,
    index: TwinIndex,
    state_cache: StateCache,
    progress: ProgressCallback,
    loaded_scans: Mapping[str, Scan],
) -> None:
    """Write the missing observations and states of `index`, whose visits are all evaluable."""
    # The keys are chained, so every visit after the first stale one is stale too.
    start_index = next(
        (i for i, visit in enumerate(index.visits) if visit.state not in store), None
    )
    if start_index is None:
        return
    assert index.models is not None
    model, assimilator = _load_model_and_assimilator(index.models)
    previous, anchor_groups = None, []
    if start_index:
        previous = state_cache.get_state(store, index, index.visits[start_index - 1])
        anchor_groups = store.get_attributes(index.visits[start_index - 1].state)["anchor"]

    observed_visits = _observe_visits(store, index, start_index, progress, loaded_scans)
    propose = partial(state_cache.get_proposal, index.models.model)
    states = assimilate_visits(previous, observed_visits, model, assimilator, propose)
    for visit, state in zip(index.visits[start_index:], states, strict=True):
        if previous is None or state.anchor is not previous.anchor:
            anchor_groups = [visit.scan, visit.observation]
        serialization.write_state(store, visit.state, state, anchor_groups)
        state_cache.put_state(visit, state)
        previous = state


def _assign_content_keys(index: TwinIndex) -> TwinIndex:
    """Return `index` with each visit's chained observation and state group names."""
    if index.models is None:
        return index
    observation_key = compute_content_key(
        index.grid, sorted(collect_observers(index.with_evaluable_visits()))
    )
    state_key = compute_content_key(index.models.model.identity, index.models.assimilation.identity)
    visits, confounded_ids = [], find_confounded_visit_ids(index)
    for visit in index.visits:
        treatments = [
            treatment.get_key_fields() for treatment in index.get_treatments_started_by(visit.day)
        ]
        observer = select_observer(index, visit)
        if visit.evaluable:
            observation_key = compute_content_key(observation_key, visit.scan, observer.identity)
            if visit.id in confounded_ids:
                observation_key = compute_content_key(observation_key, "unknown core")
            state_key = compute_content_key(state_key, observation_key, visit.day, treatments)
            keys = {
                "observation": f"observations/{observation_key}",
                "state": f"states/{state_key}",
            }
        else:
            key = compute_content_key(index.grid, visit.id, visit.scan, visit.day, observer.name)
            keys = {"observation": f"observations/{key}", "state": f"states/{key}"}
        visits.append(visit.model_copy(update=keys))
    return index.model_copy(update={"visits": tuple(visits)})


def collect_observers(index: TwinIndex) -> dict[str, ModelRecord]:
    """Return the twin's observer and those selected for single visits, by observer key."""
    assert index.models is not None
    records = [index.models.observer, *(visit.observer for visit in index.visits)]
    return {
        compute_observer_key(record): record
        for record in records
        if record and record != MASK_OBSERVER
    }


def _load_model_and_assimilator(models: TwinModels) -> tuple[ProcessModel, Assimilator]:
    model = MODEL_REGISTRY.load_plugin(models.model)
    assimilator = ASSIMILATOR_REGISTRY.load_plugin(models.assimilation)
    check_model_compatibility(model, assimilator)
    return model, assimilator


def _observe_visits(
    store: Transaction,
    index: TwinIndex,
    start_index: int,
    progress: ProgressCallback,
    loaded_scans: Mapping[str, Scan],
) -> Iterator[ObservedVisit]:
    """Yield the visits from `start_index`, one at a time, labelling those with no stored labels."""
    for visit_index, visit in enumerate(index.visits[start_index:], start_index):
        observation = None
        if visit.observation not in store:
            progress(f"Labelling visit {visit_index + 1} of {len(index.visits)}")
            earlier_visits = index.visits[:visit_index]
            observation = _label_visit(store, index, earlier_visits, visit, loaded_scans)
        yield _get_observed_visit(store, index, visit_index, progress, observation)


def _label_visit(
    store: Transaction,
    index: TwinIndex,
    earlier_visits: Sequence[VisitRecord],
    visit: VisitRecord,
    loaded_scans: Mapping[str, Scan],
) -> Observation:
    """Run the observer on `visit`, and write its labels, memories and lesion measurements."""
    from twin.response.measuring import measure_lesions  # `twin show` must not import SciPy

    assert index.grid is not None
    scan = loaded_scans.get(visit.scan) or serialization.read_scan(
        store, visit.scan, Grid.from_json(index.grid)
    )
    if scan.mask and visit.id in find_confounded_visit_ids(index):
        scan = replace(scan, mask=remove_non_enhancing_core(scan.mask))
    observer, all_observers = select_observer(index, visit), collect_observers(index)
    visits_with_images = [earlier for earlier in earlier_visits if earlier.source.sequence_digests]
    memories = {
        observer_key: serialization.read_memory(
            store, visits_with_images[-1].observation, observer_key
        )
        for observer_key in all_observers
        if visits_with_images and scan.images
    }
    observation, memories = observe_scan(scan, observer, all_observers, memories)
    labels = observation.segmentation
    previous_labels = (
        serialization.read_labels(store, earlier_visits[-1].observation) if earlier_visits else None
    )
    lesion_measurements = measure_lesions(
        labels, previous_labels, next(iter(scan.images.values()), None)
    )
    serialization.write_observation(
        store,
        visit.observation,
        labels,
        observer.name,
        memories,
        lesion_measurements.model_dump(mode="json"),
    )
    return observation


def _get_observed_visit(
    store: Snapshot,
    index: TwinIndex,
    visit_index: int,
    progress: ProgressCallback,
    observation: Observation | None = None,
) -> ObservedVisit:
    """Return one input of `assimilate_visits`. Without `observation`, read the stored one."""
    progress(f"Assimilating visit {visit_index + 1} of {len(index.visits)}")
    visit = index.visits[visit_index]
    observation = observation or serialization.read_observation(
        store, visit.scan, visit.observation
    )
    return observation, visit.day, index.get_treatments_started_by(visit.day)


def assimilate_visits(
    state: State | None,
    observed_visits: Iterable[ObservedVisit],
    model: ProcessModel,
    assimilator: Assimilator,
    propose: ProposalFunction | None = None,
) -> Iterator[State]:
    """Yield the state after each visit. This is the only assimilation loop.

    Args:
        state: The state before the first of `observed_visits`. None if there is no earlier visit.
        observed_visits: In time order. Each is requested only after the previous state is yielded.
        model: The process model.
        assimilator: Combines each proposal with the next observation.
        propose: Replaces `compute_proposal` of `model`, to reuse a cached proposal.

    Raises:
        TwinError: If `model` or `assimilator` returns an invalid result.
    """
    propose = propose or partial(compute_proposal, model)
    for observation, day, treatments in observed_visits:
        state = advance_state(state, observation, day, treatments, propose, assimilator, model)
        yield state


def compute_trial_state(
    store: Snapshot, index: TwinIndex, models: TwinModels, progress: ProgressCallback
) -> State:
    """Return the latest state under `models`, from the stored observations. Nothing is written."""
    model, assimilator = _load_model_and_assimilator(models)
    observed_visits = (
        _get_observed_visit(store, index, visit_index, progress)
        for visit_index in range(len(index.visits))
    )
    # Only the last state is kept in memory.
    return deque(assimilate_visits(None, observed_visits, model, assimilator), maxlen=1).pop()


def commit_index(store: Transaction, index: TwinIndex) -> None:
    """Commit `index` and its groups atomically, and delete all other groups.

    Nothing is written if the store has that index already.
    """
    if index != serialization.read_index(store):
        store.commit_index(index.model_dump(mode="json"), index.get_live_groups())


def recompute_and_recheck(
    store: Transaction, index: TwinIndex, state_cache: StateCache, progress: ProgressCallback
) -> TwinIndex:
    """Run `recompute_timeline`, and repeat the quality checks that the changes outdate."""
    recompute = partial(recompute_timeline, store, state_cache=state_cache, progress=progress)
    return recheck_visits(store, serialization.read_index(store), recompute(index), recompute)


def recompute_and_commit(
    store: Transaction, index: TwinIndex, state_cache: StateCache, progress: ProgressCallback
) -> TwinIndex:
    """Run `recompute_and_recheck` and `commit_index`, and return the committed index."""
    index = recompute_and_recheck(store, index, state_cache, progress)
    commit_index(store, index)
    return index
