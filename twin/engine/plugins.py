"""Find observers, process models and assimilators by name. Each is loaded only when used."""

import os
from annotationlib import Format
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from inspect import signature
from pathlib import Path
from typing import Any

from twin.core.errors import InputError
from twin.core.protocols import Assimilator, ModelInfo, Observer, ProcessModel, Selective
from twin.stores.schema.records import ModelRecord

# A name, "name:argument", or the path of a file for the role's default plug-in.
PluginSpec = str | Path


class OutdatedModelError(InputError):
    """The installed version of a model is not the recorded one."""


def get_model_info(plugin: object) -> ModelInfo:
    """Return the plug-in's optional `info` attribute, or an empty `ModelInfo`."""
    return getattr(plugin, "info", ModelInfo())


@dataclass(frozen=True)
class PluginRegistry[T]:
    """The installed plug-ins of one role.

    Attributes:
        role_name: The role as messages name it, such as "process model".
        group: The entry-point group.
        default: The name of the default plug-in.
        protocol: The runtime-checkable protocol that each plug-in must implement.
    """

    role_name: str
    group: str
    default: str
    protocol: Any

    def resolve_spec(self, spec: PluginSpec | None) -> ModelRecord:
        """Return the record of `spec` (None for the default), with its current fingerprint.

        Raises:
            InputError: If `spec` names no file or plug-in, or the plug-in cannot be created.
        """
        spec_text = str(spec or self.default)
        name, _, argument = spec_text.partition(":")
        installed_names = _get_entry_points(self.group).names
        if name not in installed_names and _is_file(spec_text):
            name, argument = self.default, spec_text
        if name not in installed_names:
            raise InputError(
                f"{spec_text!r} is neither a file nor an installed {self.role_name}. "
                f"Use one of {', '.join(sorted(installed_names))}, or check the path."
            )
        if argument and _is_file(argument):
            argument = str(Path(argument).resolve())
        fingerprint = get_model_info(self._create_plugin(name, argument)).fingerprint
        return ModelRecord(name=name, argument=argument or None, fingerprint=fingerprint)

    def load_plugin(self, record: ModelRecord) -> T:
        """Create the plug-in of `record`.

        Raises:
            InputError: If it cannot be created.
            OutdatedModelError: If its fingerprint has changed. A timeline must not mix the results
                of two sets of weights.
        """
        if record.name not in _get_entry_points(self.group).names:
            raise InputError(
                f"The twin's {self.role_name}, {record.name}, is not installed. Install it, or "
                "pass another model to `twin rebuild`."
            )
        try:
            plugin = self._create_plugin(record.name, record.argument)
        except InputError as error:
            raise InputError(
                f"{error} This twin's {self.role_name}, {record.name}, cannot be loaded. Restore "
                "it, or pass its new path or another model to `twin rebuild`."
            ) from error
        if get_model_info(plugin).fingerprint != record.fingerprint:
            raise OutdatedModelError(
                f"The {self.role_name} {record.label} changed while it was in use. Run the command "
                "again."
            )
        return plugin

    def _create_plugin(self, name: str, argument: str | None) -> T:
        factory = _get_entry_points(self.group)[name].load()
        arguments = [argument] if argument else []
        # A factory's annotations may name types that are imported only under TYPE_CHECKING.
        factory_signature = signature(factory, annotation_format=Format.FORWARDREF)
        try:
            factory_signature.bind(*arguments)
        except TypeError as error:
            problem = (
                f"takes no argument; got {argument!r}. Use {name}"
                if argument
                else f"requires an argument. Use {name}:VALUE"
            )
            raise InputError(f"The {self.role_name} {name} {problem}.") from error
        plugin = factory(*arguments)
        if not isinstance(plugin, self.protocol):
            raise InputError(
                f"The {self.role_name} {name} returned a {type(plugin).__name__}, which does not "
                f"implement {self.protocol.__name__}. Add the missing methods to the plug-in."
            )
        return plugin


def check_model_compatibility(model: ProcessModel, assimilator: Assimilator) -> None:
    """Raise `InputError` if `assimilator` is `Selective` and rejects `model`."""
    if isinstance(assimilator, Selective) and (objection := assimilator.objection(model)):
        raise InputError(
            f"The assimilator {_get_plugin_name(ASSIMILATOR_REGISTRY, assimilator)} cannot work "
            f"with the process model {_get_plugin_name(MODEL_REGISTRY, model)}. {objection}"
        )


def _get_plugin_name(registry: PluginRegistry[Any], plugin: object) -> str:
    """Return the entry-point name of the plug-in's class, or the class name if it has none."""
    plugin_class = type(plugin)
    installed = _get_entry_points(registry.group).select(
        module=plugin_class.__module__, attr=plugin_class.__qualname__
    )
    return min(installed.names, default=plugin_class.__name__)


def _is_file(spec_text: str) -> bool:
    return os.path.isfile(spec_text)  # noqa: PTH113 (a spec may exceed the path length limit)


@cache
def _get_entry_points(group: str) -> EntryPoints:
    return entry_points(group=group)


OBSERVER_REGISTRY = PluginRegistry[Observer]("observer", "twin.observers", "pgsmt", Observer)
MODEL_REGISTRY = PluginRegistry[ProcessModel](
    "process model", "twin.process_models", "segmamba", ProcessModel
)
ASSIMILATOR_REGISTRY = PluginRegistry[Assimilator](
    "assimilator", "twin.assimilators", "oasa", Assimilator
)
