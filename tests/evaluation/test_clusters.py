import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from distributed import Client, get_worker
from phantoms import make_subprocess_environment, run_twin, run_twin_json

from twin.cohort.workers import Workers

PATIENTS = {f"p{n}": {0: 10, 60: 14 + n, 150: 20} for n in range(3)}


@pytest.fixture
def cluster_client(tmp_path):
    """Yield a client of an external scheduler with two worker processes."""
    file = tmp_path / "scheduler.json"
    common_arguments = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
    with ExitStack() as stack:
        for role in (
            ["scheduler", "--port", "0"],
            *[["worker", "--nthreads", "1", "--no-nanny"]] * 2,
        ):
            command = [
                sys.executable,
                "-m",
                "dask",
                *role,
                *common_arguments,
                "--dashboard-address",
                "127.0.0.1:0",
            ]
            process = subprocess.Popen(
                command, env=make_subprocess_environment(), stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        deadline = time.monotonic() + 90
        while not (file.exists() and file.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        with Client(json.loads(file.read_text())["address"]) as client:
            client.wait_for_workers(2, timeout=90)
            yield client


def test_local_and_cluster_results_are_identical(tmp_path, make_cohort, cluster_client):
    make_cohort(PATIENTS)
    for output_name, worker_arguments in (
        ("one", ("--workers", 1)),
        ("joined", ("--scheduler", cluster_client.scheduler.address)),
    ):
        run_twin("replay", "cohort", "--out", output_name, *worker_arguments, cwd=tmp_path)
    assert (
        list(cluster_client.run(lambda dask_worker: dask_worker.state.executed_count > 0).values())
        == [True] * 2
    )
    for file in ("metrics.csv", "summary.json"):
        assert (tmp_path / "one" / file).read_bytes() == (tmp_path / "joined" / file).read_bytes()


def test_local_workers_require_tls_on_loopback(make_cohort):
    patients = make_cohort(PATIENTS).patients
    results = Workers(2).map_patients(
        lambda _: (get_worker().address, get_worker().security), patients
    )
    for _, (address, security) in results:
        assert address.startswith("tls://127.0.0.1:") and security.require_encryption


def test_killed_worker_fails_one_patient_and_rerun_resumes(tmp_path, make_cohort):
    make_cohort(PATIENTS | {"fatal": {0: 10, 13: 14, 100: 20}})
    crash_flag_path = tmp_path / "switch"
    crash_flag_path.touch()
    command = (
        "replay",
        tmp_path / "cohort",
        "--out",
        tmp_path / "out",
        "--model",
        f"fatal:{crash_flag_path}",
    )
    summary = run_twin_json(*command, "--workers", 2, status=1)
    assert [(f["patient"], f["reason"]) for f in summary["failures"]] == [("fatal", "worker-lost")]
    assert summary["scored"]["patients"] == 3
    mtimes_by_path = {
        path: path.stat().st_mtime_ns for path in (tmp_path / "out/cache").glob("*.json")
    }
    assert len(mtimes_by_path) == 3

    crash_flag_path.unlink()
    assert run_twin_json(*command, "--workers", 2)["scored"]["patients"] == 4
    assert all(path.stat().st_mtime_ns == mtime_ns for path, mtime_ns in mtimes_by_path.items())


def test_local_cluster_restores_environment(monkeypatch):
    names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    original_environment = dict(os.environ)
    assert dict(Workers(2).map_patients(os.getenv, names)) == dict.fromkeys(names, "1")
    assert os.environ == original_environment
