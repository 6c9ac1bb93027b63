"""No output goes into a store, and no output names a local directory."""

import json

import pytest
from phantoms import read_directory_contents

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.cohort.reporting import report_cohort
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.core.redaction import redact_directories
from twin.engine.trajectory import forecast_trajectory
from twin.evaluation.replay import replay
from twin.simulation.cohort import simulate_cohort
from twin.training.train import train


def test_every_output_into_a_store_is_refused(tmp_path, twin, make_session):
    twin.ingest(make_session("cohort/a/day-0", 8), model="persistence")
    cohort, store = read_cohort(tmp_path / "cohort"), twin.path.parent
    (tmp_path / "link").symlink_to(twin.path / "states")
    writers = (
        twin.export,
        lambda out: twin.forecast(out=out),
        lambda out: twin.report(out / "report.html"),
        lambda out: report_cohort(out / "report.html", store),
        lambda out: replay(cohort, out, models=["persistence"]),
        lambda out: write_manifest(cohort, out / "manifest.csv"),
        lambda out: simulate_cohort(out / "simulated", series=1, visits=1),
        lambda out: train("forecaster", cohort, out, steps=1),
    )
    expected = read_directory_contents(store), set(store.rglob("*"))
    for write_output in writers:
        for out in (store, store / "a/b", twin.path / "visits/a", tmp_path / "link/a"):
            with pytest.raises(InputError, match="outside the store"):
                write_output(out)
    assert (read_directory_contents(store), set(store.rglob("*"))) == expected


def test_directory_with_twins_and_user_files_accepts_output(tmp_path, make_session):
    twin = Twin.open("p", tmp_path)
    twin.ingest(make_session("day-0", 8), model="persistence")
    twin.export(tmp_path / "export")
    twin.treat("steroids", day=5)
    assert (tmp_path / "export/volumes.csv").is_file()
    with pytest.raises(InputError, match=r"inside the twin p\.zarr"):
        twin.export(twin.path / "visits")
    for name in ("future.zarr/visits", ".twin-export.scratch"):
        with pytest.raises(InputError, match="outside the store"):
            twin.export(tmp_path / name)


def test_store_inside_a_twin_is_refused(twin):
    twin.treat("steroids", day=5)
    with pytest.raises(InputError, match=r"inside, the twin p\.zarr"):
        Twin.open("q", twin.path / "visits/store")


def test_outputs_name_no_local_directory(tmp_path, twin, make_session):
    weights = tmp_path / "Doe Jane" / "weights"
    weights.parent.mkdir()
    weights.write_text("1")
    out, model = tmp_path / "out", f"scaled-dilation:{weights}"
    twin.ingest(make_session("Doe Jane/cohort/a/day-0", 8), model=model)
    forecast_trajectory(twin, [30], out=out / "forecast")
    twin.export(out / "export")
    twin.report(out / "report.html")
    (make_session("Doe Jane/cohort/a/day-9", 8) / "session.json").write_text("{")
    cohort = read_cohort(weights.parent / "cohort")
    replay(cohort, out / "replay", models=[model], workers=Workers(1))

    contents = read_directory_contents(out)
    assert [path for path, content in contents.items() if b"Doe Jane" in content] == []
    assert "session.json cannot be read" in (out / "replay/summary.json").read_text()
    forecast = json.loads((out / "forecast/30-days/forecast.json").read_text())
    assert forecast["made_by"]["model"]["argument"] == "weights"


def test_redaction_keeps_file_names_and_other_slashes(tmp_path):
    (tmp_path / "a b").mkdir()
    text = "T2/FLAIR, 1 / 2 and tcp://host"
    assert redact_directories(f"{tmp_path}/a b/c.nii: {text} ('{tmp_path}/d')") == (
        f"c.nii: {text} ('d')"
    )
