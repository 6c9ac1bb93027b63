"""Move a twin to the installed version of its models, and describe the change."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from twin.core.errors import InputError
from twin.core.progress import ProgressCallback
from twin.core.schema import Record
from twin.engine.model_selection import MASK_OBSERVER, ModelSelection
from twin.engine.plugins import (
    ASSIMILATOR_REGISTRY,
    MODEL_REGISTRY,
    OBSERVER_REGISTRY,
    PluginRegistry,
)
from twin.review.summary import TwinSummary
from twin.stores.schema.records import ModelRecord, TwinIndex, TwinModels

_REGISTRY_BY_ROLE: dict[str, PluginRegistry[Any]] = {
    "observer": OBSERVER_REGISTRY,
    "model": MODEL_REGISTRY,
    "assimilation": ASSIMILATOR_REGISTRY,
}


class VolumeChange(Record):
    """One visit's volumes by region, before and after an upgrade. An unknown volume is None."""

    visit: str
    day: int | None
    observer: str
    before_ml: dict[str, float | None]
    after_ml: dict[str, float | None]


class Upgrade(Record):
    """A twin's models and volumes, before and after a change of its models."""

    patient: str
    before: TwinModels
    after: TwinModels
    visits: tuple[VolumeChange, ...]


def upgrade_models(index: TwinIndex, progress: ProgressCallback) -> TwinIndex:
    """Return `index` with the installed fingerprint of each model. Nothing is recomputed.

    Raises:
        InputError: If the twin is pinned.
    """
    assert index.models is not None
    _check_not_pinned(index)
    progress("Upgrading the twin to the installed models")
    models = {
        role: _resolve_installed(_REGISTRY_BY_ROLE[role], record) for role, record in index.models
    }
    visits = tuple(
        visit.model_copy(
            update={
                "observer": visit.observer and _resolve_installed(OBSERVER_REGISTRY, visit.observer)
            }
        )
        for visit in index.visits
    )
    return index.model_copy(update={"models": TwinModels(**models), "visits": visits})


def select_installed_models(index: TwinIndex, selection: ModelSelection) -> ModelSelection:
    """Return `selection`, requesting the installed version of each outdated model of a forecast.

    The result equals `selection` if the forecast needs no upgrade.

    Raises:
        InputError: If it needs one, and the twin is pinned.
    """
    assert index.models is not None
    for role, is_requested in (
        ("model", selection.model),
        ("assimilation", selection.assimilation or selection.rule),
    ):
        record = getattr(index.models, role)
        if not is_requested and _resolve_installed(_REGISTRY_BY_ROLE[role], record) != record:
            _check_not_pinned(index)
            selection = replace(selection, **{role: str(record)})
    return selection


def select_rebuild_models(index: TwinIndex, selection: ModelSelection) -> TwinIndex:
    """Return `index` with the requested models. The others are upgraded, unless it is pinned."""
    assert index.models is not None
    if not index.pinned:
        models = selection.resolve_for_rebuild(index.models)
    else:
        models = selection.resolve_for_forecast(index.models)
        if not selection.observer:
            return index.model_copy(update={"models": models})
        if selection.observer != MASK_OBSERVER.name:
            observer = OBSERVER_REGISTRY.resolve_spec(selection.observer)
            models = models.model_copy(update={"observer": observer})
    visits = tuple(map(selection.update_visit_observer, index.visits))
    return index.model_copy(update={"models": models, "visits": visits})


def describe_upgrade(before: TwinSummary, after: TwinSummary) -> Upgrade | None:
    """Compare two summaries of one twin. Return None if no model changed between them."""
    if before.models is None or after.models is None:
        return None
    old_visits = {visit.id: visit for visit in before.visits}
    visit_pairs = [(old_visits[new.id], new) for new in after.visits if new.id in old_visits]
    has_same_models = [record.identity for _, record in before.models] == [
        record.identity for _, record in after.models
    ]
    if has_same_models and not any(
        labels.cause == "observer"
        for old, new in visit_pairs
        for labels in new.superseded[len(old.superseded) :]
    ):
        return None
    changes = tuple(
        VolumeChange(
            visit=new.id,
            day=new.day,
            observer=new.observer,
            before_ml=old.volumes_ml,
            after_ml=new.volumes_ml,
        )
        for old, new in visit_pairs
    )
    return Upgrade(patient=after.patient, before=before.models, after=after.models, visits=changes)


def _resolve_installed(registry: PluginRegistry[Any], record: ModelRecord) -> ModelRecord:
    """Return `record` with its installed fingerprint; unchanged if it cannot be loaded."""
    with suppress(InputError):  # `load_plugin` reports this if the model is needed
        fingerprint = registry.resolve_spec(str(record)).fingerprint
        return record.model_copy(update={"fingerprint": fingerprint})
    return record


def _check_not_pinned(index: TwinIndex) -> None:
    if index.pinned:
        raise InputError(
            "This twin is pinned, and this command needs a model whose pinned version is no longer "
            "installed. Pass the pinned checkpoint to `twin rebuild` with --observer or --model, "
            "or allow the upgrade with `twin pin --remove`."
        )
