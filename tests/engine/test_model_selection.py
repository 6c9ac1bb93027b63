import numpy as np
import pytest
from phantoms import read_directory_contents

from twin import Twin
from twin.core import DamageError, InputError, TwinError

MRI_SEQUENCES = ("t1c", "flair")


def test_observer_memory_covers_every_earlier_visit_with_images(twin, make_session, calls):
    masked = twin.ingest(
        make_session("day-0", 8, sequences=MRI_SEQUENCES), observer="mask", model="scaled-dilation"
    )
    twin.ingest(make_session("day-10", 10))
    other = twin.ingest(
        make_session("day-20", 12, sequences=MRI_SEQUENCES, mask=False), observer="threshold"
    )
    twin.ingest(
        make_session("day-30", 14, sequences=MRI_SEQUENCES, mask=False), observer="volume-history"
    )
    memory = [memory for method_name, memory in calls if method_name == "observe"][-1]
    assert list(memory["whole_ml"]) == [masked.volumes_ml["whole"], other.volumes_ml["whole"]]


def test_new_visit_calls_each_model_once(twin, make_session, calls):
    for day in (0, 10, 20):
        calls.clear()
        directory = make_session(f"day-{day}", 8 + day // 2, sequences=MRI_SEQUENCES, mask=False)
        Twin.open("p", twin.path.parent).ingest(
            directory, observer="volume-history", model="scaled-dilation"
        )
    assert [method_name for method_name, _ in calls] == ["observe", "propose"]


def test_supplied_mask_takes_precedence_unless_observer_is_given(twin, make_session):
    explicit = twin.ingest(
        make_session("day-0", 8, sequences=MRI_SEQUENCES),
        observer="threshold",
        model="scaled-dilation",
    )
    assert explicit.observer == "threshold"
    assert twin.ingest(make_session("day-5", 12, sequences=MRI_SEQUENCES)).observer == "mask"
    assert (
        twin.ingest(make_session("day-9", 16, sequences=MRI_SEQUENCES, mask=False)).observer
        == "threshold"
    )


def test_changed_weights_are_upgraded_but_another_model_requires_rebuild(
    tmp_path, twin, make_session
):
    weights = tmp_path / "weights"
    weights.write_text("old")
    twin.ingest(make_session("day-0", 8), model=f"scaled-dilation:{weights}")
    weights.write_text("new")
    before = read_directory_contents(twin.path)
    with pytest.raises(InputError, match="twin rebuild"):
        twin.ingest(make_session("day-90", 12), model="persistence")
    assert read_directory_contents(twin.path) == before
    assert (
        twin.ingest(make_session("day-90", 12), model=f"scaled-dilation:{weights}").innovation > 0
    )
    assert twin.summary().models.model.fingerprint == "new"


def test_forecast_with_other_models_matches_rebuild(twin, make_session):
    for day, radius_mm in ((0, 8), (45, 16), (90, 12)):
        twin.ingest(make_session(f"day-{day}", radius_mm), model="persistence")
    visits = twin.summary().visits
    overridden = twin.forecast(60, model="scaled-dilation", assimilation="open-loop")
    assert twin.summary().visits == visits
    twin.rebuild(model="scaled-dilation", assimilation="open-loop")
    rebuilt = Twin.open("p", twin.path.parent).forecast(60)
    assert np.array_equal(overridden.proxy, rebuilt.proxy)
    assert len(twin.summary().forecasts) == 2


def test_issued_forecasts_survive_visit_correction(twin, make_session):
    twin.ingest(make_session("day-0", 8), model="scaled-dilation")
    issued = twin.forecast(90)
    twin.forecast(90)
    twin.forecast(30, keep=False)
    twin.ingest(make_session("day-0", 12))
    assert twin.summary().forecasts == (issued.record,)
    assert twin.verify() == []


def test_caveats_report_inputs_outside_training_range(twin, make_session):
    twin.ingest(make_session("day-100", 8), model="scaled-dilation")
    twin.treat("radiotherapy", day=20, end_day=60)
    twin.treat("chemotherapy", day=170)
    assert twin.forecast(60).caveats == ()
    (treatment,) = twin.forecast(90).caveats
    assert "chemotherapy" in treatment
    assert "30 to 180 days" in twin.forecast(10).caveats[0]
    twin.treat("chemotherapy", day=170, remove=True)
    assert twin.forecast(90).caveats == ()


@pytest.mark.parametrize(
    ("evidence", "tier"), [(None, "high"), ("record", "low"), ("cavity", "low")]
)
def test_surgery_forces_low_tier(twin, make_session, evidence, tier):
    twin.ingest(make_session("day-0", 45), model="scaled-dilation")
    visit = twin.ingest(make_session("day-90", 28, cavity_mm=12 if evidence == "cavity" else 0))
    if evidence == "record":
        twin.treat("surgery", day=40)
    forecast = twin.forecast(90)
    assert visit.innovation > 0.03
    assert (forecast.tier, forecast.innovation) == (tier, visit.innovation)


def test_innovation_uses_only_classes_known_at_both_visits(twin, make_session):
    only_enhancing = "3=enhancing,2=background"
    for day, scheme in ((0, "brats2024"), (30, only_enhancing), (60, "brats2024")):
        twin.ingest(make_session(f"day-{day}", 12, scheme=scheme), model="persistence")
    _, partial, full = twin.summary().visits
    assert (partial.innovation, full.innovation) == (0, 0)
    assert partial.partial
    assert partial.volumes_ml["whole"] is None
    assert twin.ingest(make_session("day-90", 12, scheme="2=flair,3=flair")).innovation > 0
    assert twin.ingest(make_session("day-99", 12, scheme=only_enhancing)).innovation is None


def test_nan_proposal_leaves_store_unchanged(twin, make_session):
    twin.ingest(make_session("day-0", 8), model="broken")
    before = read_directory_contents(twin.path)
    with pytest.raises(TwinError, match="NanModel returned proxy with min=nan, max=nan"):
        twin.ingest(make_session("day-90", 12))
    assert read_directory_contents(twin.path) == before


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"model": "nonesuch"}, "persistence, reaction-diffusion, scaled-dilation, segmamba"),
        ({"model": "persistence:3"}, "takes no argument"),
        ({"model": "dilation:0"}, "radius"),
        ({"rule": "missing.json"}, "not a rule file"),
        ({"rule": "x.json", "assimilation": "direct"}, "--assimilation is direct"),
        ({"day": 1.5}, "whole number"),
        ({"date": "01/02/2024"}, "YYYY-MM-DD"),
    ],
)
def test_invalid_option_raises_and_creates_no_twin(twin, make_session, option, message):
    with pytest.raises(InputError, match=message):
        twin.ingest(make_session("a", 8), **option)
    assert not twin.path.exists()


def test_timeline_reads_lazily_and_detects_damage(twin, make_session):
    twin.ingest(
        make_session("day-0", 8, sequences=MRI_SEQUENCES),
        observer="threshold",
        model="scaled-dilation",
    )
    twin.ingest(make_session("later", 12, scheme="brats2023"))
    timeline = twin.timeline()
    assert np.array_equal(timeline.day, [0, np.nan], equal_nan=True)
    assert np.isnan(timeline.volume_ml.sel(region="cavity")[1])
    assert timeline.t1c[1].isnull().all()
    assert timeline.labels[1].sel(x=-22, y=4, z=10, method="nearest") == 3
    assert timeline.labels[1].sel(x=22, y=4, z=10, method="nearest") == 0

    for shard in twin.path.glob("states/*/proxy/**/0*"):
        if shard.is_file():
            shard.unlink()
    timeline = twin.timeline()
    with pytest.raises(DamageError):
        timeline.proxy.sum().compute()
    with pytest.raises(DamageError):
        Twin.open("p", twin.path.parent).forecast(90)


def test_returned_arrays_cannot_mutate_cached_state(twin, make_session):
    twin.ingest(make_session("day-0", 8), model="persistence")
    twin.forecast(90).proxy[:] = 1
    for cached_proxy in (twin.state().proxy, twin.propose(90).proxy):
        with pytest.raises(ValueError, match="read-only"):
            cached_proxy[:] = 1
    assert twin.ingest(make_session("day-90", 8)).innovation == 0


def test_same_day_visits_force_low_tier(twin, make_session):
    twin.ingest(make_session("day-0-1", 45, day=0), model="scaled-dilation")
    assert twin.ingest(make_session("day-0-2", 28, day=0)).innovation > 0.03
    assert Twin.open("p", twin.path.parent).forecast(90).tier == "low"


def test_rebuild_succeeds_after_rule_file_is_deleted(tmp_path, twin, make_session):
    rule = tmp_path / "rule.json"
    rule.write_text('{"tiers": [{"name": "always", "burden": 0, "beta": 1}]}')
    twin.ingest(make_session("day-0", 8), model="scaled-dilation", rule=rule)
    rule.unlink()
    twin.rebuild()
    assert twin.forecast(90).tier == "always"
