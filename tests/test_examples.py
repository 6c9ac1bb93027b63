"""Install examples/ into a temporary directory, and run its plug-ins through the CLI."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from phantoms import make_lesion_labels, write_session

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def run_twin(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("examples")
    source = shutil.copytree(EXAMPLES_DIRECTORY, work_directory / "source")
    install_arguments = [
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        work_directory / "packages",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install_arguments], check=True)
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(work_directory / "packages")}

    def run_command(*arguments):
        command = [sys.executable, "-m", "twin.cli", *map(str, arguments), "--json"]
        command += ["--store", str(work_directory / "twins")]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run_command


def test_example_plugins_work_together_and_with_ensemble_assimilator(run_twin, tmp_path):
    plugins = ["--observer=bright-flair", "--model=exponential", "--assimilation=nudging:0.5"]
    for day, radius_mm in ((0, 10), (90, 14)):
        labels = make_lesion_labels(radius_mm)
        session_directory = write_session(
            tmp_path / f"day-{day}", labels, mask=False, sequences=["flair"]
        )
        visit = run_twin("ingest", "p", session_directory, *plugins)
    assert (visit["observer"], visit["known"]) == ("bright-flair", ["flair"])
    assert visit["volumes_ml"]["enhancing"] is None

    def compute_proxy_ml(radius_mm):
        return 0.4 * 4 / 3 * np.pi * (radius_mm + 6) ** 3 / 1000

    nudged = run_twin("forecast", "p", "--out", tmp_path / "out")
    observed_ml, growth_factor = nudged["observed_proxy_ml"], np.exp(0.002 * 90)
    assert observed_ml == pytest.approx(compute_proxy_ml(14), rel=0.2)
    first_visit_ml = observed_ml * compute_proxy_ml(10) / compute_proxy_ml(14)
    assert nudged["proxy_ml"] == pytest.approx(
        (observed_ml + first_visit_ml * growth_factor) / 2 * growth_factor, rel=0.05
    )
    written = nibabel.load(tmp_path / "out/proxy.nii.gz").get_fdata()
    assert written.sum() / 1000 == pytest.approx(nudged["proxy_ml"], rel=1e-3)

    fitted = run_twin("forecast", "p", "--assimilation", "ensemble:16")
    assert "growth_per_day" in fitted["reason"]
    assert 1.15 * growth_factor < fitted["proxy_ml"] / observed_ml < observed_ml / first_visit_ml
