import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from phantoms import make_lesion_labels, read_directory_contents, write_session

from twin import Twin
from twin.cohort.importing import import_cohort
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.engine.model_selection import ModelSelection
from twin.evaluation.jobs.runner import PatientResult
from twin.evaluation.jobs.triplet_cases import iterate_triplet_cases, select_eligible_triplets
from twin.evaluation.metrics.forecast import score_proxy
from twin.evaluation.protocol import DEFAULT_PROTOCOL, PAPER_PROTOCOL
from twin.evaluation.replay import replay
from twin.report.replay_summary import ReplaySummary

GROWING_RADII_BY_DAY = {0: 14, 60: 22, 150: 26}


def run_replay(cohort, output_directory, **options):
    summary = replay(
        cohort, output_directory, **{"models": ["scaled-dilation"], "workers": Workers(1)} | options
    )
    return summary, pd.read_csv(output_directory / "metrics.csv")


def test_replay_scores_match_twin_forecasts(tmp_path, make_cohort):
    cohort = make_cohort({"p": GROWING_RADII_BY_DAY})
    _, metrics = run_replay(cohort, tmp_path / "out")
    twin = Twin.open("p", tmp_path / "twins")
    first, second, third = (visit.input for visit in cohort.patients[0].visits)
    twin.ingest(first, model="scaled-dilation")
    forecasts = {"initial": twin.forecast(150, assimilation="direct")}
    twin.ingest(second)
    forecasts |= {
        "rollout": twin.forecast(90, assimilation="open-loop"),
        "persistence": twin.forecast(90, model="persistence"),
        "direct": twin.forecast(90, assimilation="direct"),
        "oasa": twin.forecast(90),
        "dilation": twin.forecast(90, model="dilation", assimilation="direct"),
    }
    twin.ingest(third)
    rows = metrics.set_index("method")
    assert rows["rmse"].nunique() == 9
    for method, forecast in forecasts.items():
        expected = vars(score_proxy(forecast.proxy, twin.state().proxy))
        assert rows.loc[method, list(expected)].to_dict() == pytest.approx(expected)
    oasa_forecast = forecasts["oasa"]
    expected = vars(
        score_proxy(oasa_forecast.expected, twin.state().proxy, oasa_forecast.probability)
    )
    assert rows.loc["expected", list(expected)].to_dict() == pytest.approx(expected)
    assert (rows.loc["oasa", "day"], rows.loc["oasa", "target_day"]) == (60, 150)
    assert rows.loc["oasa-calibrated", "dice_05"] == rows.loc["oasa", "dice_05"]
    assert rows.loc["oasa-calibrated", "fn_02"] < rows.loc["oasa", "fn_02"]


def test_rollout_includes_ongoing_treatment(tmp_path, make_cohort):
    make_cohort({"p": GROWING_RADII_BY_DAY})
    (tmp_path / "cohort/treatments.csv").write_text(
        "patient,kind,day,end_day\np,radiotherapy,0,150\n"
    )
    (patient,) = read_cohort(tmp_path / "cohort").patients
    triplets, _ = select_eligible_triplets(patient, keep_treated=False)
    options = {"choices": ModelSelection(None, "reaction-diffusion"), "without_assimilation": True}
    (case,) = iterate_triplet_cases(
        patient, triplets, tmp_path / "twins", PatientResult(), labels=None, **options
    )
    one_step, two_steps = (case.proposals[name].proxy.sum() for name in ("initial", "rollout"))
    assert two_steps == pytest.approx(one_step, rel=0.15)


@pytest.mark.parametrize("observer", [None, "volume-history"])
def test_later_visit_does_not_affect_earlier_forecast(tmp_path, make_cohort, observer):
    def collect_cases(name, visits):
        (patient,) = make_cohort(
            {"p": visits}, name, sequences=("t1c",) if observer else ()
        ).patients
        triplets, _ = select_eligible_triplets(patient, keep_treated=False)
        options = {
            "labels": None,
            "choices": ModelSelection(observer, "scaled-dilation"),
            "without_assimilation": True,
        }
        return list(
            iterate_triplet_cases(
                patient, triplets, tmp_path / f"{name}-twins", PatientResult(), **options
            )
        )

    (first_case, first_later_case) = collect_cases("a", GROWING_RADII_BY_DAY | {200: 10})
    (second_case, second_later_case) = collect_cases("b", GROWING_RADII_BY_DAY | {150: 6, 200: 30})
    assert first_case.proposals.keys() == {"initial", "rollout", "direct"}
    for name, proposal in first_case.proposals.items():
        assert np.array_equal(proposal.proxy, second_case.proposals[name].proxy)
    assert first_case.states[1].innovation == second_case.states[1].innovation
    assert not np.array_equal(
        *(c.proposals["direct"].proxy for c in (first_later_case, second_later_case))
    )


def test_methods_share_proposals_and_rerun_uses_cache(tmp_path, make_cohort, calls):
    cohort = make_cohort({"p": GROWING_RADII_BY_DAY | {200: 10}})
    _, first = run_replay(cohort, tmp_path / "out")
    # Three intervals, and for each of two triplets one `initial` and one `rollout`.
    assert sorted(days for _, days in calls) == [50, 50, 60, 90, 90, 140, 150]
    original_contents = read_directory_contents(tmp_path / "out")
    calls.clear()
    run_replay(cohort, tmp_path / "out")
    assert calls == []
    assert read_directory_contents(tmp_path / "out") == original_contents
    _, metrics = run_replay(make_cohort({"p": {200: 30}}), tmp_path / "out")
    assert list(metrics["rmse"] == first["rmse"]) == [True] * 9 + [False] * 9


def test_exclusions_are_counted_by_reason(tmp_path, make_cohort):
    names = ("kept", "treated", "undated", "tied", "corrupt", "mixed")
    make_cohort(dict.fromkeys(names, GROWING_RADII_BY_DAY) | {"short": {0: 10}})
    root = tmp_path / "cohort"
    shutil.copytree(root / "kept", root / "twice")
    (root / "treatments.csv").write_text("patient,kind,day\ntreated,chemotherapy,150\n")
    (root / "undated/day-150").rename(root / "undated/later")
    write_session(root / "tied/day-150", make_lesion_labels(9), day=60)
    (root / "corrupt/day-60/mask.nii.gz").write_bytes(b"no image")
    write_session(root / "mixed/day-60", make_lesion_labels(9), scheme="3=enhancing,2=background")
    summary, metrics = run_replay(read_cohort(root), tmp_path / "out")
    assert {(e.patient, e.reason) for e in summary.exclusions} == {
        ("treated", "new-treatment"),
        ("undated", "undated"),
        ("tied", "same-day"),
        ("corrupt", "unusable-visit"),
        ("mixed", "labels-differ"),
        ("short", "too-few-visits"),
        ("twice", "duplicate-scan"),
    }
    assert set(summary.exclusion_counts.values()) == {1}
    assert set(metrics["patient"]) == {"kept"}
    (failure,) = summary.failures
    assert "mask.nii.gz" in failure.message
    summary, _ = run_replay(
        read_cohort(root), tmp_path / "out", protocol=replace(DEFAULT_PROTOCOL, keep_treated=True)
    )
    assert summary.scored.patients == 2


def test_training_patients_are_excluded_by_default(tmp_path, make_cohort):
    cohort = make_cohort({"seen": GROWING_RADII_BY_DAY, "new": GROWING_RADII_BY_DAY})
    visit = Twin.open("x", tmp_path).ingest(
        tmp_path / "cohort/seen/day-150", model="scaled-dilation"
    )
    (tmp_path / "weights").write_text(visit.scan_digests[0])
    models = [f"scaled-dilation:{tmp_path / 'weights'}"]
    summary, metrics = run_replay(cohort, tmp_path / "out", models=models)
    assert (set(metrics["patient"]), summary.exclusion_counts) == (
        {"new"},
        {"training-patient": 1},
    )
    summary, _ = run_replay(cohort, tmp_path / "out", models=models, include_training=True)
    assert summary.scored.patients == 2


def test_paper_protocol_scores_test_split_window_over_seeds(tmp_path, make_cohort):
    make_cohort({"a": GROWING_RADII_BY_DAY, "b": GROWING_RADII_BY_DAY})
    labels_with_distant_lesion = make_lesion_labels(26) + make_lesion_labels(
        8, centre=(50, 0, -60)
    ) * (make_lesion_labels(26) == 0)
    write_session(tmp_path / "cohort/a/day-150", labels_with_distant_lesion)
    (tmp_path / "cohort/splits.csv").write_text("patient,split\na,test\nb,train\n")
    cohort = read_cohort(tmp_path / "cohort")
    paper_summary, rows = run_replay(
        cohort, tmp_path / "paper", protocol=PAPER_PROTOCOL, models=["dilation:2", "dilation:1"]
    )
    whole_brain_summary, _ = run_replay(
        cohort, tmp_path / "whole", protocol=replace(DEFAULT_PROTOCOL, split="test")
    )
    assert paper_summary.exclusion_counts == {"other-split": 1}
    assert (
        paper_summary.methods["persistence"].fn_02
        < whole_brain_summary.methods["persistence"].fn_02
    )
    direct = rows.query("method == 'direct'")["dice_02"]
    assert paper_summary.methods["direct"].seed_sd.dice_02 == pytest.approx(np.ptp(direct) / 2)


def test_store_and_source_directory_give_equal_metrics(tmp_path, make_cohort):
    cohort = make_cohort({"p": GROWING_RADII_BY_DAY}, sequences=("t1c",))
    options = {"choices": ModelSelection("masks-only", "persistence"), "workers": Workers(1)}
    assert import_cohort(cohort, tmp_path / "twins", **options).outcomes == {"added": 3}
    assert import_cohort(cohort, tmp_path / "twins", **options).outcomes == {"unchanged": 3}
    _, directory_metrics = run_replay(cohort, tmp_path / "a")
    shutil.rmtree(tmp_path / "cohort")
    original_contents = read_directory_contents(tmp_path / "twins")
    _, store_metrics = run_replay(read_cohort(tmp_path / "twins"), tmp_path / "b")
    pd.testing.assert_frame_equal(store_metrics, directory_metrics)
    assert read_directory_contents(tmp_path / "twins") == original_contents


def test_manifest_visits_in_one_directory_are_imported_separately(tmp_path):
    for name, radius in (("a", 8), ("b", 12), ("c", 16)):
        (write_session(tmp_path, make_lesion_labels(radius)) / "mask.nii.gz").rename(
            tmp_path / f"{name}.nii.gz"
        )
    (tmp_path / "m.csv").write_text("patient,day,mask\np,0,a.nii.gz\np,0,b.nii.gz\np,,c.nii.gz\n")
    options = {
        "labels": "brats2024",
        "choices": ModelSelection(model="scaled-dilation"),
        "workers": Workers(1),
    }
    imported = import_cohort(read_cohort(tmp_path / "m.csv"), tmp_path / "twins", **options)
    assert (imported.outcomes, imported.failures) == ({"added": 3}, [])


def test_summary_reports_significant_differences(tmp_path, make_cohort):
    cohort = make_cohort({f"p{n}": {0: 10, 90: 12 + n, 180: 18 + n} for n in range(6)})
    summary, _ = run_replay(cohort, tmp_path / "out")
    assert dict(summary.scored) == {"triplets": 6, "patients": 6, "people": 6}
    assert "Against persistence, direct is better in Dice at 0.2" in " ".join(summary.conclusion)
    assert (
        ReplaySummary.model_validate_json((tmp_path / "out/summary.json").read_bytes()).methods
        == summary.methods
    )


def test_store_preserves_enrolment_and_applies_treatment_corrections(tmp_path, make_cohort):
    make_cohort({"p": {0: 10}})
    root = tmp_path / "cohort"
    (root / "cohort.json").write_text('{"simulated": true}')
    (root / "splits.csv").write_text("patient,split,origin\np,test,case\n")
    Twin.open("p", tmp_path / "twins").treat("steroids", day=5)
    for day in (100, 200):
        (root / "treatments.csv").write_text(f"patient,kind,day\np,chemotherapy,{day}\n")
        import_cohort(
            read_cohort(root), tmp_path / "twins", choices=ModelSelection(model="scaled-dilation")
        )
    store = read_cohort(tmp_path / "twins")
    (patient,) = store.patients
    assert (store.simulated, patient.split, patient.origin) == (True, "test", "case")
    assert [treatment.day for treatment in patient.treatments] == [5, 200]


def test_same_day_visits_are_imported_in_cohort_order(tmp_path):
    for patient, radii in (("p", (8, 20)), ("q", (20, 8))):
        for name, radius in zip(("a", "b"), radii, strict=True):
            write_session(tmp_path / "cohort" / patient / name, make_lesion_labels(radius), day=0)
    options = {"choices": ModelSelection(model="scaled-dilation"), "workers": Workers(1)}
    import_cohort(read_cohort(tmp_path / "cohort"), tmp_path / "twins", **options)
    p, q = ([v.volumes_ml for v in t.summary().visits] for t in Twin.all(tmp_path / "twins"))
    assert p == q[::-1]


def test_invalid_options_raise_before_output_is_written(tmp_path, make_cohort):
    with pytest.raises(InputError, match="--labels"):
        run_replay(make_cohort({"p": GROWING_RADII_BY_DAY}, scheme=None), tmp_path / "out")
    with pytest.raises(InputError, match="one kind"):
        run_replay(
            make_cohort({"p": GROWING_RADII_BY_DAY}),
            tmp_path / "out",
            models=["scaled-dilation", "persistence"],
        )
    assert not (tmp_path / "out").exists()
