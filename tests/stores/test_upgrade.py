"""New bundled weights, on a twin that a release labelled with PGSMT."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from phantoms import make_lesion_labels, read_directory_contents, run_twin_json, write_session
from release_scenarios import run_command, run_json
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from segmented_store import write_sphere_session

from twin import Twin
from twin.core import InputError, TwinError
from twin.engine.upgrade import describe_upgrade
from twin.networks import checkpoint
from twin.observers.pgsmt.network import Pgsmt, PgsmtConfig


@pytest.fixture
def patient(extract_store):
    """Return the released twin. PGSMT labelled days 0 and 60, and day 30 has a supplied mask."""
    return Twin.open("segmented", extract_store("format1-pgsmt.tar.gz"))


@pytest.fixture
def replace_bundled_weights(tmp_path, monkeypatch):
    """Return a function that perturbs the bundled weights of an architecture, and returns them."""
    directory = shutil.copytree(checkpoint.BUNDLED_WEIGHTS_DIRECTORY, tmp_path / "bundled")
    monkeypatch.setattr(checkpoint, "BUNDLED_WEIGHTS_DIRECTORY", directory)

    def perturb_weights(architecture):
        path = checkpoint.Checkpoint.from_path_or_default(architecture, None).path
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        tensors = {
            name: tensor * tensor.dtype.type(1.05) if name.endswith("weight") else tensor
            for name, tensor in load_file(path).items()
        }
        path.unlink()
        save_file(tensors, path, metadata)
        return checkpoint.Checkpoint(path)

    return perturb_weights


def list_volumes_ml(patient):
    return [visit.volumes_ml for visit in patient.summary().visits]


def read_exported_labels(directory):
    return np.asarray(nibabel.load(directory / "labels.nii.gz").dataobj)


def test_reading_never_changes_an_outdated_twin(tmp_path, patient, replace_bundled_weights):
    replace_bundled_weights("pgsmt")
    model = replace_bundled_weights("segmamba")
    expected = read_directory_contents(patient.path.parent)
    patient.export(tmp_path / "export", superseded=True)
    patient.report(tmp_path / "report.html")
    assert patient.forecast(30, keep=False).made_by.model.fingerprint == model.info.fingerprint
    assert patient.propose(30).days == 30
    assert patient.verify() == []
    assert read_directory_contents(patient.path.parent) == expected


def test_ingest_upgrades_to_weights_of_another_width(tmp_path, patient, replace_bundled_weights):
    bundled = replace_bundled_weights("pgsmt")
    config = PgsmtConfig(**bundled.card.config)
    config = config.model_copy(update={"widths": tuple(2 * w for w in config.widths)})
    torch.manual_seed(0)
    card = bundled.card.model_copy(update={"config": config.model_dump()})
    checkpoint.save_checkpoint(bundled.path, Pgsmt(config), card)
    before, scans = patient.review(), read_directory_contents(patient.path / "visits")
    first, masked, _ = before.summary.visits
    patient.export(tmp_path / "before")

    session = write_sphere_session(tmp_path / "new", 7, with_mask=True)
    output = run_command(f"ingest segmented {session} --day 90 --store {patient.path.parent}")
    assert f"{first.volumes_ml['whole']:.1f} -> " in output
    after = patient.review()
    assert after.summary.visits[0].volumes_ml != first.volumes_ml
    assert after.summary.visits[1].volumes_ml == masked.volumes_ml
    assert read_directory_contents(patient.path / "visits").items() >= scans.items()
    assert after.summary.forecasts == before.summary.forecasts
    assert len(before.scored_forecasts) == 2
    assert after.scored_forecasts[:2] == before.scored_forecasts
    assert after.scored_forecasts[2].regions["whole"] is not None
    assert patient.verify() == []

    patient.export(tmp_path / "after", superseded=True)
    table = pd.read_csv(tmp_path / "after/superseded.csv", dtype={"fingerprint": str})
    assert table.day.tolist() == [0, 60]
    assert set(table.fingerprint) == {before.summary.models.observer.fingerprint}
    for visit_id in table.visit:
        assert np.array_equal(
            read_exported_labels(tmp_path / f"after/superseded/{visit_id}-1"),
            read_exported_labels(tmp_path / "before" / visit_id),
        )


def test_forecast_upgrades_in_one_commit_or_not_at_all(patient, replace_bundled_weights):
    weights = [replace_bundled_weights(name) for name in ("pgsmt", "segmamba")]
    scores, contents = patient.review().scored_forecasts, read_directory_contents(patient.path)
    with pytest.raises(InputError, match="outside the store"):
        patient.forecast(30, out=patient.path)  # This fails after the recomputation.
    assert read_directory_contents(patient.path) == contents

    issued = run_json(f"forecast segmented --days 30 --store {patient.path.parent}")
    review = patient.review()
    assert [record.fingerprint for _, record in review.summary.models][:2] == [
        bundled.info.fingerprint for bundled in weights
    ]
    assert (len(review.summary.forecasts), issued["state"]) == (4, review.state_keys[-1])
    assert review.scored_forecasts == scores


@pytest.fixture
def thresholded(tmp_path):
    """Return a twin whose two visits a plug-in labelled, with one scored forecast."""
    twin = Twin.open("p", tmp_path / "twins")
    for day, radius_mm in ((0, 8), (90, 12)):
        labels = make_lesion_labels(radius_mm)
        session = write_session(tmp_path / f"day-{day}", labels, mask=False, sequences=["t1c"])
        twin.ingest(session, observer="threshold", model="persistence")
        if day == 0:
            twin.forecast(90)
    return twin


def test_superseded_labels_follow_corrections_and_removal(tmp_path, thresholded):
    (score,), volumes_ml = thresholded.review().scored_forecasts, list_volumes_ml(thresholded)
    result = run_json(f"rebuild --observer high-threshold --workers 1 --store {tmp_path / 'twins'}")
    assert [visit["before_ml"] for visit in result["upgrades"][0]["visits"]] == volumes_ml
    thresholded.rebuild(observer="volume-history")
    first, second = thresholded.summary().visits
    assert [labels.observer.name for labels in second.superseded] == ["threshold", "high-threshold"]
    assert thresholded.review().scored_forecasts == (score,)

    mask = write_session(tmp_path / "corrected", make_lesion_labels(16))
    before = thresholded.summary()
    corrected = thresholded.ingest(mask, visit=second.id)
    (score,) = thresholded.review().scored_forecasts
    assert score.regions["enhancing"].observed_ml == corrected.volumes_ml["enhancing"]
    assert [labels.cause for labels in corrected.superseded] == [*["observer"] * 2, "correction"]
    assert corrected.superseded[2].volumes_ml == second.volumes_ml
    assert describe_upgrade(before, thresholded.summary()) is None
    thresholded.remove(second.id)
    assert len([*thresholded.path.glob("observations/*/")]) == 1 + len(first.superseded)


def test_store_rebuild_on_dask_skips_pinned_and_isolates_damaged_twins(tmp_path):
    weights, store = tmp_path / "weights", tmp_path / "twins"
    weights.write_text("old")
    session = write_session(tmp_path / "day-0", make_lesion_labels(8))
    for name in ("damaged", "outdated", "pinned"):
        Twin.open(name, store).ingest(session, model=f"scaled-dilation:{weights}")
    Twin.open("unscanned", store).treat("surgery", day=0)
    Twin.open("pinned", store).pin_weights()
    (store / "damaged.zarr/zarr.json").write_text("")
    weights.write_text("new")
    result = run_twin_json("rebuild", "--workers", 2, "--store", store, status=1)
    (upgrade,) = result["upgrades"]
    assert (upgrade["patient"], upgrade["after"]["model"]["fingerprint"]) == ("outdated", "new")
    assert (result["unchanged"], [*result["failures"]]) == (["pinned", "unscanned"], ["damaged"])


def test_pinned_twin_without_its_weights_is_never_upgraded(
    tmp_path, patient, replace_bundled_weights
):
    replace_bundled_weights("pgsmt")
    replace_bundled_weights("segmamba")
    assert patient.pin_weights() == ["pgsmt", "segmamba"]
    expected = read_directory_contents(patient.path)
    patient.rebuild()
    for change_twin in (
        patient.forecast,
        lambda: patient.treat("steroids", day=10),
        lambda: patient.remove(patient.summary().visits[0].id),
    ):
        with pytest.raises(TwinError, match="is pinned"):
            change_twin()
    assert read_directory_contents(patient.path) == expected


def test_pinned_store_keeps_its_weights_after_a_move(tmp_path, replace_bundled_weights):
    sessions = [write_sphere_session(tmp_path / f"day-{day}", 6 + day) for day in (0, 1)]
    models = {"observer": "pgsmt", "model": "persistence"}
    Twin.open("old", tmp_path / "study").ingest(sessions[0], **models)
    expected = Twin.open("old", tmp_path / "study").summary().models.observer.fingerprint
    run_command(f"pin --store {tmp_path / 'study'}")
    store = (tmp_path / "study").rename(tmp_path / "moved")
    bundled = replace_bundled_weights("pgsmt")

    old, new = Twin.open("old", store), Twin.open("new", store)
    old.ingest(sessions[1], **models)
    new.ingest(sessions[0], **models)
    assert list_volumes_ml(new) == list_volumes_ml(old)[:1]
    for twin in (old, new):
        summary = twin.rebuild()
        assert (summary.pinned, summary.models.observer.fingerprint) == (True, expected)
        assert not any(visit.superseded for visit in summary.visits)

    run_command(f"pin --remove --store {store}")
    assert new.rebuild().models.observer.fingerprint == bundled.info.fingerprint
