"""Released import paths, parameters and attributes. Additions must be optional."""

import inspect
import pkgutil
from operator import attrgetter

import pytest
from release_scenarios import RELEASED_DIRECTORY, read_json, write_session

import twin.core
from twin import Twin
from twin.response import Timepoint, follow_up

API = read_json(RELEASED_DIRECTORY / "python_api.json")


def test_core_exports_every_released_name():
    assert set(API["twin.core.__all__"]) <= set(twin.core.__all__) & set(dir(twin.core))


def test_label_values_and_sequence_order_are_unchanged():
    label_values = {tissue.name: tissue.value for tissue in twin.core.Tissue}
    assert label_values.items() >= API["twin.core.Tissue"].items()
    assert list(twin.core.SEQUENCES) == API["twin.core.SEQUENCES"]


@pytest.mark.parametrize(("name", "released_signature"), API["signatures"].items())
def test_callable_accepts_released_arguments(name, released_signature):
    """In `released_signature`, `name=` has a default, and keyword-only parameters follow `*`."""
    signature = inspect.signature(pkgutil.resolve_name(name))
    positional_text, _, keyword_text = released_signature.partition("*")
    positional_names = positional_text.replace("=", "").split()
    assert list(signature.parameters)[: len(positional_names)] == positional_names
    signature.bind_partial(*positional_names)

    parameters = [*positional_text.split(), *keyword_text.split()]
    keywords = dict.fromkeys(parameter.removesuffix("=") for parameter in parameters)
    assert keywords.keys() <= signature.parameters.keys()
    signature.bind(**keywords)
    signature.bind(**{parameter: None for parameter in parameters if not parameter.endswith("=")})


@pytest.mark.parametrize(("name", "attributes"), API["class attributes"].items())
def test_class_has_released_attributes(name, attributes):
    released_class = pkgutil.resolve_name(name)
    available = {*dir(released_class), *inspect.signature(released_class).parameters}
    assert set(attributes.split()) - available == set()


def test_results_have_released_attributes():
    write_session("visit", 4)
    patient = Twin.open("p", store="twins")
    visit = patient.ingest("visit", day=0, observer="masks-only", model="persistence")
    results = {
        "ingest": visit,
        "forecast": patient.forecast(days=30, keep=False),
        "summary": patient.summary(),
        "observation": patient.observation(visit.id),
        "state": patient.state(),
        "propose": patient.propose(30),
        "response": follow_up([Timepoint("a", 0, {"enhancing": 5.0})]).responses[-1],
    }
    for call, attributes in API["result attributes"].items():
        attrgetter(*attributes.split())(results[call])  # raises AttributeError for a missing one
