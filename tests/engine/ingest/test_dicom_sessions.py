"""Ingest and cohort import of DICOM, on small phantoms."""

import datetime
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from phantoms import AFFINE, make_lesion_labels, read_directory_contents, run_twin, write_session
from raw_sessions import IDENTIFIER_FRAGMENTS, write_dicom_study

from twin import Twin
from twin.cohort.dry_run import describe_cohort
from twin.cohort.importing import import_cohort
from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.engine.model_selection import ModelSelection
from twin.observers.dicom.series import compute_uid_digest
from twin.observers.session.discovery import find_session
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Timeline

MASKS_ONLY = {"observer": "masks-only", "model": "persistence"}


@pytest.fixture
def make_study(tmp_path):
    """Return a function that writes T1c and FLAIR as DICOM, and a NIfTI mask if `mask`."""

    def write_study(name, radius_mm=8, *, mask=True, slices=slice(None), **options):
        nifti_directory = write_session(
            tmp_path / "clean", make_lesion_labels(radius_mm), sequences=("t1c", "flair")
        )
        images = {s: nibabel.load(nifti_directory / f"{s}.nii.gz") for s in ("t1c", "flair")}
        images = {s: image.slicer[:, :, slices] for s, image in images.items()}
        paths = write_dicom_study(tmp_path / name, images, **{"decoys": False} | options)
        for file in ("mask.nii.gz", "session.json") if mask else ():
            shutil.copy(nifti_directory / file, tmp_path / name)
        return tmp_path / name, paths

    return write_study


def test_store_output_and_exports_contain_no_identifiers(tmp_path, twin, make_study):
    directory, paths = make_study("v", decoys=True)
    uid = pydicom.dcmread(paths["t1c"][0]).SeriesInstanceUID
    options = ("--observer", "masks-only", "--model", "persistence", "--series", "t2w=none")
    process = run_twin("ingest", "p", directory, *options, "--store", twin.path.parent)
    assert "Sequences: t1c (series 9), flair (series 5)." in process.stdout
    assert "series 1 (localiser)" in process.stdout
    assert "Preprocessing: converted from DICOM." in process.stdout
    (visit,) = read_index(Timeline(twin.path).load_snapshot()).visits
    assert visit.source.series["t1c"] == compute_uid_digest(uid)

    twin.export(tmp_path / "out")
    twin.report(tmp_path / "out/report.html")
    files = read_directory_contents(twin.path) | read_directory_contents(tmp_path / "out")
    headers = [nibabel.load(p).header.binaryblock for p in (tmp_path / "out").rglob("*.nii.gz")]
    texts = [(process.stdout + process.stderr).encode(), *headers, *files.values()]
    texts += [str(name).encode() for name in files]
    # A report's images are base64, in which a short identifier can occur at random.
    searchable_text = b" ".join(
        w for text in texts for w in text.lower().split(b'"') if b";base64," not in w
    )
    assert [
        identifier
        for identifier in (*IDENTIFIER_FRAGMENTS, uid)
        if identifier.encode() in searchable_text
    ] == []
    # Only the export is checked for dates, because the store needs its day zero.
    exported_bytes = b" ".join(read_directory_contents(tmp_path / "out").values())
    assert b"2024-03" not in exported_bytes and b"20240301" not in exported_bytes


def test_repeated_ingest_is_noop_and_source_can_be_deleted(tmp_path, twin, make_study):
    directory, _ = make_study("a", 8)
    twin.ingest(directory, **MASKS_ONLY)
    later = twin.ingest(make_study("b", 12, date="20240530")[0])
    assert (later.day, later.volumes_ml["enhancing"]) == (
        90,
        np.sum(make_lesion_labels(12) == 3) * 0.064,
    )
    before = read_directory_contents(twin.path)
    assert twin.ingest(directory).outcome == "unchanged"
    assert read_directory_contents(twin.path) == before

    for name in "ab":
        shutil.rmtree(tmp_path / name)
    assert twin.rebuild(model="dilation").visits[1].preprocessing == ("converted from DICOM",)
    twin.export(tmp_path / "out")
    exported = nibabel.as_closest_canonical(
        nibabel.load(tmp_path / "out" / later.id / "labels.nii.gz")
    )
    np.testing.assert_allclose(exported.affine, AFFINE)
    np.testing.assert_array_equal(exported.dataobj, make_lesion_labels(12))


def test_cohort_reader_finds_dicom_in_directories_and_zips(tmp_path, make_study):
    def write_small_study(name, date):
        return make_study(f"cohort/{name}", mask=False, slices=slice(16, 24), date=date)[0]

    for name, date in (("Ab/x", "20240301"), ("Ab/y", "20240311"), ("Cd/only", "20230101")):
        write_small_study(name, date)
    unwrapped = write_small_study("Ef/study", "20220101")
    for series in list((unwrapped / "DICOM").iterdir()):
        series.rename(unwrapped / f"{series.name} post op")
    for name, date in (
        ("Gh/first", "20210101"),
        ("Gh/second", "20210201"),
        ("Ij/z/in", "20200101"),
    ):
        directory = write_small_study(name, date)
        shutil.make_archive(directory, "zip", directory)
        shutil.rmtree(directory)
    (tmp_path / "cohort/download.zip").write_bytes(b"PK, and cut short")
    cohort = read_cohort(tmp_path / "cohort")
    assert {p.id: [(v.name, v.day) for v in p.visits] for p in cohort.patients} == {
        "Ab": [("x", 0), ("y", 10)],
        "Cd": [("only", 0)],
        "Ef": [("study", 0)],
        "Gh": [("first", 0), ("second", 31)],
        "Ij": [("z", 0)],
    }
    assert not cohort.problems
    assert not [
        identifier
        for identifier in IDENTIFIER_FRAGMENTS
        if identifier in str(describe_cohort(cohort)).lower()
    ]


def test_second_dicom_import_is_unchanged(tmp_path, make_study):
    make_study("cohort/p/x", 8)
    make_study("cohort/p/y", 10, date="20240401")
    options = {"choices": ModelSelection(*MASKS_ONLY.values()), "workers": Workers(1)}
    for outcome in ("added", "unchanged"):
        imported = import_cohort(read_cohort(tmp_path / "cohort"), tmp_path / "twins", **options)
        assert (imported.outcomes, imported.failures) == ({outcome: 2}, [])
    twin = Twin.open("p", tmp_path / "twins")
    assert [visit.day for visit in twin.summary().visits] == [0, 31]
    assert read_index(Timeline(twin.path).load_snapshot()).day_zero == datetime.date(2024, 3, 1)


def test_dicom_cohort_manifest_round_trips(tmp_path, make_study):
    make_study("cohort/p/x", 8)
    zipped, _ = make_study("cohort/p/y", 10, mask=False, date="20240401")
    shutil.make_archive(zipped, "zip", zipped)
    shutil.rmtree(zipped)
    cohort = read_cohort(tmp_path / "cohort")
    assert [visit.day for visit in cohort.patients[0].visits] == [0, 31]
    write_manifest(cohort, tmp_path / "list.csv")
    assert read_cohort(tmp_path / "list.csv") == replace(cohort, layout="manifest")


def test_directory_day_overrides_anonymised_date(tmp_path, make_study):
    for day in (30, 120):
        tags = {"date": "20000101", "StudyInstanceUID": f"2.25.{day}"}
        make_study(f"cohort/p/day-{day}", mask=False, slices=slice(16, 24), **tags)
    (patient,) = read_cohort(tmp_path / "cohort").patients
    assert [visit.day for visit in patient.visits] == [30, 120]


def test_mask_inside_zip_raises(tmp_path, make_study):
    directory, _ = make_study("v", slices=slice(16, 24))
    shutil.make_archive(tmp_path / "w/export", "zip", directory)
    for relative_path in ("w", "w/export.zip"):
        with pytest.raises(InputError, match="mask inside a zip"):
            find_session(tmp_path / relative_path)
    shutil.copy(directory / "mask.nii.gz", tmp_path / "w")
    assert find_session(tmp_path / "w").mask


SIGNAL_DURING_CONVERSION_SCRIPT = """
import os, signal, sys, threading, time
from twin.cli.main import main

def send_signal(event, details):
    if event == "subprocess.Popen" and "dcm2niix" in str(details[0]):
        signal.pthread_kill(threading.main_thread().ident, int(os.environ["SIGNAL_NUMBER"]))
        time.sleep(0.2)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.addaudithook(send_signal)
main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_terminated_ingest_leaves_no_temporary_files(tmp_path, make_study, signal_number):
    directory, _ = make_study("v", mask=False, slices=slice(16, 24))
    (temporary_directory := tmp_path / "scratch").mkdir()
    options = ("--series", "flair=none", "--observer", "masks-only", "--model", "persistence")
    process = subprocess.run(
        [sys.executable, "-c", SIGNAL_DURING_CONVERSION_SCRIPT, "ingest", "p", directory, *options],
        env=os.environ
        | {"TMPDIR": str(temporary_directory), "SIGNAL_NUMBER": str(int(signal_number))},
        cwd=tmp_path,
    )
    assert process.returncode == 128 + signal_number
    assert not list(temporary_directory.iterdir())
    assert not Twin.all(tmp_path / "twins")


def test_local_worker_temporary_files_are_deleted(make_cohort):
    patients = make_cohort({"a": {0: 8}, "b": {0: 9}}).patients
    worker_directories = [
        result for _, result in Workers(2).map_patients(lambda _: tempfile.mkdtemp(), patients)
    ]
    assert [Path(directory).exists() for directory in worker_directories] == [False, False]


def test_preprocessed_session_does_not_import_raw_session_libraries(tmp_path, make_session):
    script = (
        "import sys; from twin.cli.main import app\n"
        "app(sys.argv[1:], standalone_mode=False)\n"
        "assert not {'highdicom', 'dcm2niix', 'twin.observers.preprocessing.deepbet'} & "
        "set(sys.modules)"
    )
    directory = make_session("day-0", 8, sequences=("t1c", "flair"))
    options = ("--store", tmp_path / "twins", "--observer", "masks-only", "--model", "persistence")
    subprocess.run([sys.executable, "-c", script, "ingest", "p", directory, *options], check=True)
