"""Combinations of process models and assimilators, tested through the store."""

import numpy as np
import pytest
import xarray
from phantoms import read_directory_contents, run_twin_json

from twin import Twin
from twin.core import InputError

ENSEMBLE_MODELS = {"model": "reaction-diffusion", "assimilation": "ensemble:16"}
INCOMPATIBILITY_PATTERN = (
    "assimilator ensemble cannot work with the process model dilation. .* declares no parameters"
)


def read_stored_states(twin):
    return read_directory_contents(twin.path / "states")


def test_stored_parameters_are_independent_of_ingest_order_and_process(
    tmp_path, twin, make_session
):
    directories = [
        make_session(f"day-{day}", radius_mm) for day, radius_mm in ((0, 8), (60, 12), (120, 16))
    ]
    twin.treat("chemotherapy", day=30, end_day=100)
    for directory in directories:
        twin.ingest(directory, **ENSEMBLE_MODELS)
    reordered_twin = Twin.open("late", twin.path.parent)
    reordered_twin.ingest(directories[0], **ENSEMBLE_MODELS)
    reordered_twin.ingest(directories[2])
    reordered_twin.treat("chemotherapy", day=30, end_day=100)
    run_twin_json("ingest", "late", directories[1], "--store", twin.path.parent)
    assert read_stored_states(reordered_twin) == read_stored_states(twin)

    cached, reloaded = twin.forecast(90), Twin.open("p", twin.path.parent).forecast(90)
    assert np.array_equal(cached.proxy, reloaded.proxy)
    assert (cached.reason, cached.tier) == (reloaded.reason, "ensemble")
    assert cached.proxy_ml > 1.5 * cached.observed_proxy_ml
    speeds = reloaded.state.parameters["front_speed_mm_per_day"]
    assert speeds.mean() == pytest.approx(4 / 60, rel=0.3)
    states = xarray.open_datatree(twin.path, engine="zarr")["states"].children.values()
    assert any(np.array_equal(s["parameter_front_speed_mm_per_day"], speeds) for s in states)
    assert twin.verify() == []


def test_planned_treatment_changes_forecast_but_not_states(twin, make_session):
    twin.ingest(make_session("day-0", 12), model="reaction-diffusion", assimilation="direct")
    untreated, states = twin.forecast(90), read_stored_states(twin)
    twin.treat("radiotherapy", day=91)
    assert twin.forecast(90).proxy_ml == untreated.proxy_ml
    twin.treat("radiotherapy", day=10, end_day=30)
    short_course = twin.forecast(90)
    twin.treat("radiotherapy", day=10, end_day=60)
    long_course = twin.forecast(90)
    assert long_course.proxy_ml < short_course.proxy_ml < untreated.proxy_ml
    assert twin.forecast(90, assimilation="open-loop").proxy_ml == long_course.proxy_ml
    assert read_stored_states(twin) == states


def test_ingest_reuses_cached_proposal_unless_treatments_differ(twin, make_session, calls):
    twin.ingest(make_session("day-0", 8), model="scaled-dilation")
    twin.treat("radiotherapy", day=20)
    twin.treat("chemotherapy", day=200)
    twin.propose(90)
    twin.ingest(make_session("day-90", 12))
    assert calls == [("propose", 90)]
    twin.propose(60)
    twin.treat("steroids", day=100)
    twin.ingest(make_session("day-150", 16))
    assert calls[1:] == [("propose", 60)] * 2


@pytest.mark.parametrize("model", ["dilation", "reaction-diffusion"])
def test_each_model_and_assimilator_pair_forecasts_or_raises(twin, make_session, model):
    twin.ingest(make_session("day-0", 8), model=model)
    twin.ingest(make_session("day-90", 12))
    for assimilation in ("oasa", "direct", "open-loop", "ensemble:16"):
        if (assimilation, model == "reaction-diffusion") == ("ensemble:16", False):
            with pytest.raises(InputError, match=f"cannot work with the process model {model}"):
                twin.forecast(60, assimilation=assimilation)
        else:
            assert twin.forecast(60, assimilation=assimilation, keep=False).proxy_ml > 1


def test_incompatible_models_leave_store_unchanged(tmp_path, twin, make_session):
    with pytest.raises(InputError, match=INCOMPATIBILITY_PATTERN):
        twin.ingest(make_session("day-0", 8), model="dilation", assimilation="ensemble")
    with pytest.raises(InputError, match="cannot work with the process model segmamba"):
        twin.ingest(make_session("day-0", 8), assimilation="ensemble")
    assert not twin.path.exists()
    twin.ingest(make_session("day-0", 8), **ENSEMBLE_MODELS)
    before = read_directory_contents(twin.path)
    with pytest.raises(InputError, match=INCOMPATIBILITY_PATTERN):
        twin.rebuild(model="dilation")
    with pytest.raises(InputError, match=INCOMPATIBILITY_PATTERN):
        twin.forecast(90, model="dilation", out=tmp_path / "out")
    with pytest.raises(InputError, match="integer from 16 to 256; got"):
        twin.rebuild(assimilation="ensemble:2")
    assert read_directory_contents(twin.path) == before
    assert not (tmp_path / "out").exists()


def test_cavity_after_scheme_without_cavity_class_has_unknown_age(twin, make_session):
    twin.ingest(make_session("day-0", 12, scheme="2=flair,3=enhancing"), model="persistence")
    twin.ingest(make_session("day-90", 12, cavity_mm=9))
    assert Twin.open("p", twin.path.parent).state().cavity_of_unknown_age
    twin.ingest(make_session("day-180", 12, cavity_mm=17))
    assert [visit.after_surgery for visit in twin.summary().visits] == [False, False, True]
