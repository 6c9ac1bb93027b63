import csv
import shutil

import nibabel
import numpy as np
import pandas as pd
from phantoms import run_twin, run_twin_json

from twin import Twin


def test_whole_tumour_dice_on_validation_cases(real_data, tmp_path):
    with (real_data / "brats_split.csv").open() as file:
        cases = [row["case"] for row in csv.DictReader(file) if row["split"] == "validation"]
    dice_scores = []
    for case in cases:
        source = real_data / "brats" / case
        session = shutil.copytree(source, tmp_path / case, ignore=shutil.ignore_patterns("*seg*"))
        patient = Twin.open(case, tmp_path / "twins")
        visit = patient.ingest(session)
        patient.export(session / "out")
        labels = nibabel.load(session / "out" / visit.id / "labels.nii.gz").get_fdata()
        predicted = np.isin(labels, (1, 2, 3))
        reference = nibabel.load(next(source.glob("*seg*"))).get_fdata() > 0
        dice_scores.append(2 * np.sum(predicted & reference) / (predicted.sum() + reference.sum()))
    assert len(dice_scores) == 8
    assert np.mean(dice_scores) >= 0.88


def test_follow_up_patient_ingests_and_forecasts_with_defaults(real_data, tmp_path):
    before, after = (
        run_twin_json("ingest", "p", session, cwd=tmp_path)
        for session in sorted((real_data / "followup").glob("*/"))
    )
    assert (before["day"], after["day"], after["observer"]) == (0, 262, "pgsmt")
    assert before["volumes_ml"]["core"] > 15
    assert after["volumes_ml"]["core"] < 4
    assert after["volumes_ml"]["cavity"] < 3  # The re-expanded ventricle is not a cavity.
    assert after["innovation"] > 0.005
    forecast = run_twin_json("forecast", "p", "--days", 90, cwd=tmp_path)
    assert [forecast[key] for key in ("model", "preset", "assimilation", "target_day")] == [
        "segmamba",
        "compact",
        "oasa",
        352,
    ]
    assert "simulated" in forecast["trained_on"]


def test_replay_scores_lumiere_masks(real_data, tmp_path):
    patient = min((real_data / "lumiere/masks").glob("*/"))
    for visit in sorted(patient.glob("*/"))[-4:]:
        shutil.copytree(visit, tmp_path / "masks" / patient.name / visit.name)
    output = run_twin("replay", "masks", "--labels", "enhancing", "--out", "o", cwd=tmp_path).stdout
    assert "too few to tell" in output
    assert pd.read_csv(tmp_path / "o/metrics.csv").groupby("method").size().tolist() == [2] * 9


def test_evaluate_excludes_training_cases_of_shipped_observer(real_data, tmp_path):
    for case in ("Brats18_CBICA_APR_1", "Brats18_CBICA_AOZ_1"):
        shutil.copytree(real_data / "brats" / case, tmp_path / "cases" / case)
    summary = run_twin_json("evaluate", "cases", "--workers", 1, cwd=tmp_path)
    (exclusion,) = summary["exclusions"]
    assert (exclusion["patient"], exclusion["reason"]) == (
        "Brats18_CBICA_APR_1",
        "training-patient",
    )
