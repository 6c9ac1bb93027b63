"""Serialization of scans, observations and states to and from a timeline's groups."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from pydantic import ValidationError

from twin.core.errors import DamageError
from twin.core.grid import Grid
from twin.core.labels import REGIONS, TUMOUR_TISSUES, Segmentation, Tissue
from twin.core.scan import SEQUENCES, Memory, Observation, Scan
from twin.core.schema import format_validation_error
from twin.core.state import State
from twin.core.surgery import flag_postoperative_visits
from twin.core.volume_series import Measurement
from twin.stores.pinned_weights import relocate_copy
from twin.stores.schema.records import TwinIndex, VisitRecord, VisitSummary
from twin.stores.zarr.timeline import Snapshot, Transaction


def read_index(snapshot: Snapshot) -> TwinIndex:
    """Return the index, which is empty without a commit. Raises `DamageError` if it is invalid."""
    try:
        index = TwinIndex.model_validate(snapshot.index or {})
    except ValidationError as error:
        raise DamageError(
            f"The twin's index does not match the store schema ({format_validation_error(error)}). "
            "Restore the twin from a backup."
        ) from error
    if index.pinned:
        return index.map_model_records(partial(relocate_copy, snapshot.store_directory))
    return index


def write_scan(transaction: Transaction, group: str, scan: Scan) -> None:
    """Write the images and the mask of `scan`, each with its grid, as `group`."""
    arrays, grids = dict(scan.images), dict.fromkeys(scan.images, scan.grid)
    if scan.mask:
        arrays["mask"], grids["mask"] = scan.mask.labels, scan.mask.grid
    transaction.write_group(
        group, arrays, _serialize_segmentation_attributes(scan.mask) if scan.mask else {}, grids
    )


def read_scan(snapshot: Snapshot, group: str, grid: Grid) -> Scan:
    """Read the scan in `group`, whose images lie on `grid`."""
    arrays = snapshot.read_arrays(group)
    mask = (
        _deserialize_segmentation(snapshot, group, "mask", arrays["mask"])
        if "mask" in arrays
        else None
    )
    return Scan(grid, {name: arrays[name] for name in SEQUENCES if name in arrays}, mask)


def write_observation(
    transaction: Transaction,
    group: str,
    segmentation: Segmentation,
    observer: str,
    memories: Mapping[str, Memory],
    findings: Mapping[str, object],
) -> None:
    """Write a visit's labels and observer memories as `group`.

    Args:
        transaction: The open transaction.
        group: The path of the new group.
        segmentation: The labels on the twin's grid.
        observer: The name of the observer that produced them.
        memories: Each observer's memory, by an observer key that contains no underscore.
        findings: JSON-serializable measurements, stored as an attribute.
    """
    arrays = {"labels": segmentation.labels} | {
        f"memory_{observer_key}_{name}": np.asarray(array)
        for observer_key, memory in memories.items()
        for name, array in memory.items()
    }
    attributes = _serialize_segmentation_attributes(segmentation) | {
        "observer": observer,
        "findings": findings,
    }
    transaction.write_group(group, arrays, attributes, {"labels": segmentation.grid})


def read_labels(snapshot: Snapshot, group: str) -> Segmentation:
    """Read the segmentation in the observation `group`."""
    return _deserialize_segmentation(
        snapshot, group, "labels", snapshot.read_array(group, "labels")
    )


def read_memory(snapshot: Snapshot, group: str, observer_key: str) -> Memory:
    """Read the memory of `observer_key` from the observation `group`; empty if there is none."""
    return _read_arrays_with_prefix(snapshot, group, f"memory_{observer_key}_")


def read_observation(snapshot: Snapshot, scan_group: str, observation_group: str) -> Observation:
    """Read a scan and its segmentation, without any observer memory."""
    segmentation = read_labels(snapshot, observation_group)
    return Observation(read_scan(snapshot, scan_group, segmentation.grid), segmentation)


def write_state(
    transaction: Transaction, group: str, state: State, anchor_groups: list[str]
) -> None:
    """Write `state` as `group`. `anchor_groups` names its anchor's scan and observation groups."""
    attributes = {
        "anchor": anchor_groups,
        "innovation": state.innovation,
        "after_surgery": state.after_surgery,
        "cavity_of_unknown_age": state.cavity_of_unknown_age,
        "focus_mm": state.focus_mm,
        "parameters": state.estimates,
    }
    parameter_arrays = {f"parameter_{name}": values for name, values in state.parameters.items()}
    transaction.write_group(
        group, {"proxy": state.proxy} | parameter_arrays, attributes, {"proxy": state.grid}
    )


def write_empty_state(transaction: Transaction, group: str) -> None:
    """Write `group` for a visit that is not evaluable, and therefore has no state."""
    transaction.write_group(
        group, {}, {"innovation": None, "after_surgery": False, "parameters": {}}
    )


def read_state(snapshot: Snapshot, index: TwinIndex, visit: VisitRecord) -> State:
    """Return the state after the evaluable `visit`.

    Its stored surgery flags may predate the rule, so the rule is applied again.
    """
    index = index.with_evaluable_visits()
    attributes = snapshot.get_attributes(visit.state)
    visit_count = [other.id for other in index.visits].index(visit.id) + 1
    *earlier_visits, latest = (
        Measurement(v.day, v.volumes_ml, v.after_surgery)
        for v in (summarize_visit(snapshot, record) for record in index.visits[:visit_count])
    )
    return State(
        anchor=read_observation(snapshot, *attributes["anchor"]),
        proxy=snapshot.read_array(visit.state, "proxy"),
        day=visit.day,
        interval_days=index.get_interval_days_before(visit),
        innovation=attributes["innovation"],
        after_surgery=attributes["after_surgery"],
        cavity_of_unknown_age=attributes["cavity_of_unknown_age"],
        focus_mm=attributes["focus_mm"] and tuple(attributes["focus_mm"]),
        treatments=index.get_treatments_started_by(visit.day),
        parameters=_read_arrays_with_prefix(snapshot, visit.state, "parameter_"),
    ).apply_surgery_rule(earlier_visits, latest.volumes_ml)


def summarize_visits(snapshot: Snapshot, index: TwinIndex) -> tuple[VisitSummary, ...]:
    """Return every visit from metadata alone, with `after_surgery` as the surgery rule decides."""
    visits = [summarize_visit(snapshot, visit) for visit in index.visits]
    flags = flag_postoperative_visits(visits, index.treatments)
    return tuple(
        visit.model_copy(update={"after_surgery": flag})
        for visit, flag in zip(visits, flags, strict=True)
    )


def summarize_visit(snapshot: Snapshot, visit: VisitRecord) -> VisitSummary:
    """Summarize `visit` from metadata. `after_surgery` is as stored; see `summarize_visits`."""
    observation, state = (
        snapshot.get_attributes(visit.observation),
        snapshot.get_attributes(visit.state),
    )
    return VisitSummary(
        id=visit.id,
        day=visit.day,
        observer=observation["observer"],
        volumes_ml={region: observation["volumes_ml"][region] for region in REGIONS},
        innovation=state["innovation"],
        after_surgery=state["after_surgery"],
        parameters=state["parameters"],
        registered=visit.source.transform is not None,
        partial=not set(observation["known"]) >= TUMOUR_TISSUES,
        known=tuple(t.scheme_name for t in sorted(TUMOUR_TISSUES) if t in observation["known"]),
        sequences=tuple(name for name in SEQUENCES if name in visit.source.digests),
        preprocessing=visit.source.preprocessing,
        registration=visit.source.registration,
        evaluable=visit.evaluable,
        quality=visit.source.quality,
        superseded=tuple(
            labels if labels.scan == visit.scan else labels.model_copy(update={"forecasts": ()})
            for labels in visit.superseded
        ),
    )


def _read_arrays_with_prefix(snapshot: Snapshot, group: str, prefix: str) -> dict[str, np.ndarray]:
    names = [name for name in snapshot.list_arrays(group) if name.startswith(prefix)]
    return {name.removeprefix(prefix): snapshot.read_array(group, name) for name in names}


def _serialize_segmentation_attributes(segmentation: Segmentation) -> dict[str, object]:
    return {
        "known": sorted(map(int, segmentation.known)),
        "volumes_ml": dict(segmentation.volumes_ml),
    }


def _deserialize_segmentation(
    snapshot: Snapshot, group: str, name: str, labels: np.ndarray
) -> Segmentation:
    attributes = snapshot.get_attributes(group)
    known = frozenset(map(Tissue, attributes["known"]))
    return Segmentation(labels, snapshot.get_grid(group, name), known, attributes["volumes_ml"])
