"""Names in output, files and stores may be added to, but never removed or respelled.

The files in released/ were recorded from a release. Never edit them to make a test pass.
"""

import ast
import json
from pathlib import Path

import pytest
from release_scenarios import (
    BASELINE_MODELS,
    RELEASED_DIRECTORY,
    SCENARIOS,
    read_json,
    run_command,
    run_json,
    write_released_checkpoint,
    write_session,
)

import twin
from twin.core import InputError


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_produces_every_released_name(scenario):
    expected, actual = read_json(RELEASED_DIRECTORY / f"{scenario}.json"), SCENARIOS[scenario]()
    missing = [
        f"{artifact}: {name}"
        for artifact, names in expected.items()
        for name in names
        if name not in actual.get(artifact, ())
    ]
    assert not missing, "Released names are missing:\n" + "\n".join(missing)


def test_reason_slugs_that_no_scenario_triggers_are_string_literals_in_the_package():
    literals = {
        node.value
        for package in ("cohort", "evaluation")
        for path in (Path(twin.__file__).parent / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
    }
    assert set(read_json(RELEASED_DIRECTORY / "reason_literals.json")) - literals == set()


def test_exit_status_is_2_for_bad_input_and_1_for_damage():
    write_session("visit", 4)
    run_command(f"ingest p visit {BASELINE_MODELS}", expected_status=0)
    run_command("ingest p absent", expected_status=2)
    run_command("show p --no-such-flag", expected_status=2)
    next(Path("twins/p.zarr").glob("observations/*/labels/c/0/0/0")).unlink()
    assert run_json("verify", expected_status=1)["ok"] is False


def test_twin_store_variable_selects_the_store(monkeypatch):
    monkeypatch.setenv("TWIN_STORE", "other")
    run_command("treat p surgery --day 0")
    assert Path("other/p.zarr/zarr.json").is_file()


def test_twin_device_variable_selects_the_device(monkeypatch):
    monkeypatch.setenv("TWIN_DEVICE", "no-such-device")
    write_session("visit", 4, with_mri=True, with_mask=False)
    with pytest.raises(InputError, match="no-such-device"):
        twin.Twin.open("p").ingest("visit", observer=write_released_checkpoint("pgsmt"))


def test_session_json_sets_day_labels_and_files():
    write_session("visit", 4, with_mri=True)
    Path("visit/t1c.nii").rename("visit/scan7.nii")
    files = {"t1c": "scan7.nii", "t1n": None, "flair": "flair.nii", "t2w": None, "mask": "mask.nii"}
    sidecar = {"day": 7, "date": "2024-01-08", "labels": "2=flair,3=enhancing", "files": files}
    Path("visit/session.json").write_text(json.dumps(sidecar))
    visit = run_json(f"ingest p visit {BASELINE_MODELS}")
    assert (visit["day"], visit["sequences"]) == (7, ["t1c", "flair"])
    assert sorted(visit["known"]) == ["enhancing", "flair"]


@pytest.mark.parametrize("key", ["day", "date", "labels", "files", "series", "same_patient"])
def test_misspelt_session_json_key_is_rejected_with_the_released_spelling(key):
    write_session("visit", 4, with_mri=True, with_mask=False, **{key + key[-1]: None})
    with pytest.raises(InputError, match=rf"\b{key}\b"):
        twin.Twin.open("p").ingest("visit")
