"""Reconcile the models that a user requests with those that a twin has recorded."""

from dataclasses import dataclass
from pathlib import Path

from twin.assimilation.oasa import OasaRule
from twin.core.errors import InputError
from twin.engine.plugins import ASSIMILATOR_REGISTRY, MODEL_REGISTRY, OBSERVER_REGISTRY, PluginSpec
from twin.stores.pinned_weights import is_pinned_copy
from twin.stores.schema.records import ModelRecord, TwinIndex, TwinModels, VisitRecord

# `mask` labels one visit. `masks-only` is a twin's observer, under which no network ever segments.
MASK_OBSERVER = ModelRecord(name="mask")
MASKS_ONLY_OBSERVER = ModelRecord(name="masks-only")


@dataclass(frozen=True)
class ModelSelection:
    """The requested models. None selects the twin's recorded model, or a new twin's default.

    The methods raise `InputError` if a plug-in or file cannot be loaded.

    Attributes:
        observer: The observer.
        model: The process model.
        assimilation: The assimilator.
        rule: A file from `twin tune` with OASA's tiers. It implies the assimilator `oasa`.
    """

    observer: PluginSpec | None = None
    model: PluginSpec | None = None
    assimilation: PluginSpec | None = None
    rule: PluginSpec | None = None

    def resolve_paths(self) -> ModelSelection:
        """Return a validated copy with absolute paths, for a worker in another directory."""
        return ModelSelection(
            self.observer and str(OBSERVER_REGISTRY.resolve_spec(self.observer)),
            self.model and str(self.resolve_model(None)),
            self._assimilator_spec and str(self.resolve_assimilator(None)),
        )

    def resolve_visit_observer(self) -> ModelRecord | None:
        """Return the observer that was requested for one visit, or None."""
        observer = OBSERVER_REGISTRY.resolve_spec(self.observer) if self.observer else None
        return MASK_OBSERVER if observer == MASKS_ONLY_OBSERVER else observer

    def resolve_for_ingest(self, recorded: TwinModels | None) -> TwinModels:
        """Return the `recorded` models, or the requested ones for a new twin (`recorded` is None).

        Raises:
            InputError: If the requested process model or assimilator is not the recorded one.
        """
        if recorded is None:
            return self.resolve_for_rebuild(None)
        for (_, requested), (_, current) in zip(
            self.resolve_for_forecast(recorded), recorded, strict=True
        ):
            # The same name and argument select the twin's version, even if another is installed.
            recorded_specs = {str(current), current.name if is_pinned_copy(current) else None}
            if requested.identity != current.identity and str(requested) not in recorded_specs:
                raise InputError(
                    f"This twin was computed with {current.label}, but {requested.label} was "
                    "requested. Omit the option, or pass it to `twin rebuild` first."
                )
        return recorded

    def resolve_for_forecast(self, recorded: TwinModels) -> TwinModels:
        """Return `recorded` with the requested process model and assimilator substituted."""
        return TwinModels(
            observer=recorded.observer,
            model=self.resolve_model(None) if self.model else recorded.model,
            assimilation=self.resolve_assimilator(None)
            if self._assimilator_spec
            else recorded.assimilation,
        )

    def can_reuse_states(self, recorded: TwinModels) -> bool:
        """Return whether stored states are valid for this selection. `rule` affects no state."""
        requested = self.resolve_for_forecast(recorded)
        is_same_assimilator = requested.assimilation.identity == recorded.assimilation.identity
        only_rule_differs = (
            self.rule is not None and requested.assimilation.name == recorded.assimilation.name
        )
        return requested.model.identity == recorded.model.identity and (
            is_same_assimilator or only_rule_differs
        )

    def update_visit_observer(self, visit: VisitRecord) -> VisitRecord:
        """Return `visit` for a rebuild, with its own observer, if any, resolved again."""
        if visit.observer in (None, MASK_OBSERVER):
            return visit
        observer = self.resolve_visit_observer() or OBSERVER_REGISTRY.resolve_spec(
            str(visit.observer)
        )
        return visit.model_copy(update={"observer": observer})

    def resolve_for_rebuild(self, recorded: TwinModels | None) -> TwinModels:
        """Return the installed version of each requested, else recorded, else default model."""
        observer = None if self.observer == MASK_OBSERVER.name else self.observer
        return TwinModels(
            observer=OBSERVER_REGISTRY.resolve_spec(
                observer or (str(recorded.observer) if recorded else None)
            ),
            model=self.resolve_model(recorded),
            assimilation=self.resolve_assimilator(recorded),
        )

    def resolve_model(self, recorded: TwinModels | None) -> ModelRecord:
        """Return the requested, else recorded, else default process model, as installed."""
        return MODEL_REGISTRY.resolve_spec(
            self.model or (str(recorded.model) if recorded else None)
        )

    def resolve_assimilator(self, recorded: TwinModels | None) -> ModelRecord:
        """Return the requested, else recorded, else default assimilator, as installed."""
        recorded_spec = str(recorded.assimilation) if recorded else None
        return ASSIMILATOR_REGISTRY.resolve_spec(self._assimilator_spec or recorded_spec)

    @property
    def _assimilator_spec(self) -> PluginSpec | None:
        if self.rule is None:
            return self.assimilation
        if self.assimilation not in (None, "oasa"):
            raise InputError(
                f"--rule sets the tiers of oasa, but --assimilation is {self.assimilation}. "
                "Omit one of the two options."
            )
        # The tiers are recorded by value, so that the twin does not depend on the file.
        rule = OasaRule.load_or_default(Path(self.rule))
        return f"oasa:{rule.model_dump_json(include={'tiers'})}"


def select_observer(index: TwinIndex, visit: VisitRecord) -> ModelRecord:
    """Return the visit's own observer, else its supplied mask, else the twin's observer."""
    assert index.models is not None
    return visit.observer or (
        MASK_OBSERVER if "mask" in visit.source.digests else index.models.observer
    )
