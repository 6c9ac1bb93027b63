"""Signatures can be inspected although some annotations name TYPE_CHECKING-only imports."""

import inspect
import json
import pkgutil
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import twin.core
from twin.core import InputError
from twin.engine import plugins
from twin.forecasters.baselines import DilationModel

if TYPE_CHECKING:
    from decimal import Decimal

RELEASED_API = json.loads(
    (Path(__file__).parents[1] / "compatibility/released/python_api.json").read_text()
)


def iterate_released_callables():
    """Yield each released function and class, and the public methods of those classes."""
    core_names = (f"twin.core.{name}" for name in twin.core.__all__)
    names = {"twin.Twin", *core_names, *RELEASED_API["signatures"]}
    for name in sorted(names | RELEASED_API["class attributes"].keys()):
        value = pkgutil.resolve_name(name)
        if inspect.isroutine(value):
            yield name, value
        elif inspect.isclass(value):
            for method_name, method in inspect.getmembers(value, inspect.isroutine):
                is_public = method_name == "__init__" or not method_name.startswith("_")
                if is_public and (inspect.isfunction(method) or inspect.ismethod(method)):
                    yield f"{name}.{method_name}", method


def test_signature_succeeds_on_every_released_callable():
    callables, errors = dict(iterate_released_callables()), {}
    assert {"twin.Twin.ingest", "twin.core.Prior.__init__"} <= callables.keys()
    for name, function in callables.items():
        try:
            inspect.signature(function)
        except NameError as error:
            errors[name] = str(error)
    assert errors == {}


def create_annotated_model(radius_mm: Decimal | str) -> DilationModel:
    return DilationModel(radius_mm)


def test_plugin_factory_with_unresolvable_annotation_loads(monkeypatch):
    registry = plugins.MODEL_REGISTRY
    entry_point = EntryPoint("annotated", f"{__name__}:create_annotated_model", registry.group)
    monkeypatch.setattr(plugins, "_get_entry_points", lambda _: EntryPoints([entry_point]))
    assert isinstance(registry.load_plugin(registry.resolve_spec("annotated:3")), DilationModel)
    with pytest.raises(InputError, match="requires an argument"):
        registry.resolve_spec("annotated")
