import csv
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from phantoms import (
    AFFINE,
    VOXEL_ML,
    make_lesion_labels,
    read_directory_contents,
    run_twin,
    run_twin_json,
    save_nifti,
    write_session,
)

from twin import Twin


@pytest.fixture
def patient(tmp_path, monkeypatch):
    """Return a twin with two visits, in the default store of the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TWIN_STORE", raising=False)
    patient_twin = Twin.open("p")
    patient_twin.ingest(
        write_session(tmp_path / "day-0", make_lesion_labels(12)), model="scaled-dilation"
    )
    patient_twin.ingest(
        write_session(tmp_path / "day-90", make_lesion_labels(16), scheme="brats2023")
    )
    return patient_twin


def test_ingest_show_and_list_report_the_same_visit(patient, tmp_path):
    visit = run_twin_json(
        "ingest", "p", write_session(tmp_path / "new visit é", make_lesion_labels(8)), "--day", -5
    )
    assert (visit["day"], visit["observer"], visit["innovation"]) == (-5, "mask", None)
    assert visit["volumes_ml"]["enhancing"] == pytest.approx(
        np.sum(make_lesion_labels(8) == 3) * VOXEL_ML
    )
    visits = run_twin_json("show", "p")["visits"]
    assert visits[0].items() <= visit.items()
    assert visits[2]["volumes_ml"]["cavity"] is None
    assert run_twin_json("list")["patients"] == [{"patient": "p", "visits": 3, "latest": visits[2]}]


def test_undated_visit_is_reported_as_undated(patient, tmp_path):
    assert (
        "undated"
        in run_twin("ingest", "p", write_session(tmp_path / "s3", make_lesion_labels(8))).stdout
    )
    assert run_twin_json("forecast", "p")["target_day"] is None


def test_forecast_prints_tier_and_caveats_and_writes_maps(patient, tmp_path):
    run_twin("treat", "p", "radiotherapy", "--day", 100, "--end-day", 142)
    output = run_twin("forecast", "p", "--days", 400, "--out", "out").stdout
    assert all(part in output for part in ("Tier: ", "B = ", "30 to 180 days", "radiotherapy"))
    (record,) = run_twin_json("show", "p")["forecasts"]
    proxy = nibabel.load(tmp_path / "out/proxy.nii.gz").get_fdata()
    assert proxy.sum() / 1000 == pytest.approx(record["proxy_ml"], abs=1e-3)
    assert (tmp_path / "out/forecast.png").read_bytes().startswith(b"\x89PNG")


def test_forecast_prints_proxy_volumes_only_when_verbose(patient):
    record = run_twin_json("forecast", "p")
    median, low, high = (record["intervals_ml"]["enhancing"][q] for q in ("q50", "q10", "q90"))
    output = run_twin("forecast", "p").stdout
    assert f"median {median:.1f} mL, 80% interval {low:.1f} to {high:.1f} mL" in output
    assert not any(text in output for text in ("Proxy volume", "Point forecast"))
    verbose_output = run_twin("forecast", "p", "--verbose").stdout
    assert f"{record['proxy_ml']:.1f} mL in the point forecast" in verbose_output
    assert set(output.splitlines()) < set(verbose_output.splitlines())


def test_rebuild_changes_innovation_and_remove_deletes_data(patient):
    before = patient.summary().visits
    after = run_twin_json("rebuild", "p", "--model", "persistence")["visits"]
    assert after[1]["innovation"] > before[1].innovation
    assert "--yes" in run_twin("remove", "p", status=2).stderr
    run_twin("remove", "p", "--visit", before[0].id, "--yes")
    assert [visit.id for visit in patient.summary().visits] == [before[1].id]
    run_twin("remove", "p", "--yes")
    assert read_directory_contents(patient.path.parent) == {}


def test_verify_reports_missing_shard(patient):
    assert run_twin_json("verify")["ok"]
    shard = next(path for path in patient.path.glob("observations/**/0") if path.is_file())
    shard.unlink()
    assert "labels is missing" in run_twin("verify", "p", status=1).stdout
    assert "missing" in run_twin("export", "p", "--out", "out", status=1).stderr
    assert read_directory_contents(patient.path.parent.parent / "out") == {}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("ingest", "p", "nowhere"), "nowhere does not exist"),
        (("ingest", "../p", "day-0"), "../p"),
        (("ingest", "p", "day-0", "--labels", "enhancing"), "mask.nii.gz"),
        (("forecast", "q"), "no patient 'q'"),
        (("forecast", "p", "--days", 0), "at least 1 day"),
        (("treat", "p", "magic", "--day", 1), "Unknown treatment kind 'magic'"),
        (("treat", "p", "surgery"), "--day"),
        (("remove", "p", "--visit", "v0", "--yes"), "no visit 'v0'"),
        (("replay", "nowhere"), "does not exist"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_changes_nothing(
    patient, tmp_path, arguments, expected_message
):
    before = read_directory_contents(tmp_path)
    result = run_twin(*arguments, "--json", status=2)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert expected_message in result.stderr
    assert read_directory_contents(tmp_path) == before


def test_show_does_not_interpret_markup_or_control_characters(patient):
    patient.treat("other", day=1, note="[bold red]=1+1[/]\x1b[2J")
    output = run_twin("show", "p").stdout
    assert "[bold red]=1+1[/]" in output
    assert "\x1b" not in output


@pytest.mark.parametrize("arguments", [["--help"], ["show", "p"], ["list"]])
def test_metadata_commands_import_no_slow_library(patient, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "twin.cli", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numba", "scipy", "pandas", "matplotlib", "zarr"}


def test_export_restores_source_grid_for_permuted_axes(patient, tmp_path):
    labels = make_lesion_labels(14, cavity_mm=6).transpose(2, 0, 1)[::-1]
    affine = AFFINE[:, [2, 0, 1, 3]] @ [[-1, 0, 0, 39], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    save_nifti(tmp_path / "day-200/mask.nii.gz", labels, affine)
    visit = patient.ingest(tmp_path / "day-200", labels="brats2024")
    run_twin("export", "p", "--out", "out")
    exported, proxy = (
        nibabel.load(f"out/{visit.id}/{name}.nii.gz") for name in ("labels", "proxy")
    )
    assert np.array_equal(exported.dataobj, labels)
    assert np.allclose([exported.get_qform(), exported.get_sform(), proxy.affine], affine)
    assert proxy.get_fdata()[labels == 3].mean() > 0.9
    with (tmp_path / "out/volumes.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["visit"], row["cavity_ml"]) for row in rows[1:]] == [
        (patient.summary().visits[1].id, ""),
        (visit.id, str(visit.volumes_ml["cavity"])),
    ]


def test_export_overwrites_own_files_but_rejects_edited_files(patient, tmp_path):
    patient.export("out")
    patient.export("out", space="twin")
    edited = next((tmp_path / "out").glob("*/labels.nii.gz"))
    save_nifti(edited, make_lesion_labels(20))
    before = read_directory_contents(tmp_path / "out")
    assert "edited" in run_twin("export", "p", "--out", "out", status=2).stderr
    assert read_directory_contents(tmp_path / "out") == before


def test_dry_run_reads_no_voxels_and_writes_importable_manifest(tmp_path, make_cohort):
    make_cohort({"a": {0: 10, 50: 12, 99: 14}, "b": {0: 10}})
    (tmp_path / "cohort/b/day-0/mask.nii.gz").write_bytes(b"no image")
    listing = run_twin_json("replay", "cohort", "--dry-run", "--manifest", "m.csv", cwd=tmp_path)
    assert listing["triplets"] == {"candidates": 1, "no_new_treatment": 1, "patients": 1}
    assert listing["problems"] == []
    assert "mask=mask.nii.gz" in run_twin("import", "cohort", "--dry-run", cwd=tmp_path).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cohort", "m.csv"]
    options = ("--model", "scaled-dilation", "--workers", 1, "--store", "s")
    output = run_twin("import", "m.csv", *options, cwd=tmp_path, status=1).stdout
    assert "3 added" in output
    assert "b/day-0/mask.nii.gz" in output


def test_export_deletes_removed_visits_and_rejects_another_patient(patient, tmp_path):
    first, second = patient.export("out")
    patient.remove(first)
    patient.export("out")
    assert [path.name for path in (tmp_path / "out").glob("*/")] == [second]
    Twin.open("q").ingest("day-0", model="scaled-dilation")
    assert "another patient" in run_twin("export", "q", "--out", "out", status=2).stderr
