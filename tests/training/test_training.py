from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from phantoms import make_lesion_labels, run_twin_json, write_session
from safetensors.torch import load_file

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.core import InputError, TwinError
from twin.core.boxes import make_centred_box
from twin.core.labels import ALL_TISSUES, Tissue
from twin.core.progress import ignore_progress
from twin.networks.checkpoint import Checkpoint
from twin.stores.training_cache import TrainingVisit
from twin.training import trainer
from twin.training.augmentation.series import TrainingPatient
from twin.training.batches import Batch
from twin.training.config import TrainingConfig
from twin.training.dataset import load_cached_patients
from twin.training.lightning_module import TrainingModule
from twin.training.tasks.forecaster import FORECASTER_CONFIGS, ForecasterTask
from twin.training.train import train
from twin.training.trainer import fit_module

RECIPE = TrainingConfig(
    steps=260,
    optimiser="muon",
    learning_rate=0.04,
    weight_decay=0,
    clip_norm=1,
    patches=32,
    patch_size=16,
)


class ScalingTask:
    def __init__(self, fail_at=None, factor=2):
        self.steps, self.fail_at, self.factor = 0, fail_at, factor

    def build_batch(self, patches, size, rng, device):
        self.steps += 1
        inputs = torch.from_numpy(rng.standard_normal((patches, size), np.float32))
        return Batch(
            (inputs * (np.nan if self.steps == self.fail_at else 1),), (f"case{self.steps}",)
        )

    def compute_loss(self, network, batch):
        return {"error": (network(batch[0]).float() - self.factor * batch[0]).square().mean()}


def fit_linear_layer(directory, task, validation=None, **changes):
    torch.manual_seed(0)
    network = torch.nn.Linear(16, 16)
    fit_module(
        TrainingModule(
            network, task, validation, RECIPE.model_copy(update=changes), ignore_progress
        ),
        directory,
    )
    return network.weight.detach()


def test_interrupted_run_resumes_to_identical_weights(tmp_path):
    uninterrupted = fit_linear_layer(tmp_path / "a", ScalingTask())
    torch.testing.assert_close(uninterrupted, 2 * torch.eye(16), atol=0.05, rtol=0)
    with pytest.raises(TwinError, match="not finite at step 230, on case230"):
        fit_linear_layer(tmp_path / "b", ScalingTask(fail_at=230))
    resumed = ScalingTask()
    assert torch.equal(fit_linear_layer(tmp_path / "b", resumed), uninterrupted)
    assert resumed.steps == 60


def test_early_stopping_restores_weights_with_lowest_validation_loss(tmp_path):
    task = ScalingTask()
    weights = fit_linear_layer(
        tmp_path, task, ScalingTask(factor=0.7), validate_every=10, patience=2
    )
    assert task.steps < 100
    assert weights.diagonal().mean() == pytest.approx(0.7, abs=0.2)


def test_time_budget_ends_run_at_final_learning_rate(tmp_path):
    task = ScalingTask()
    fit_linear_layer(tmp_path, task, steps=10**4, minutes=0.01)
    assert 0 < task.steps < 10**4
    budgeted = RECIPE.model_copy(update={"minutes": 2})
    assert budgeted.compute_learning_rate(
        5, budgeted.compute_progress(5, elapsed_seconds=120)
    ) == RECIPE.compute_learning_rate(260, 1)


def test_two_processes_fine_tune_the_shipped_forecaster(tmp_path, make_cohort, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    make_cohort({"a": {0: 10, 400: 16, 410: 18}})
    command = ("train", "forecaster", "cohort", "--steps", 2, "--from", "shipped", "--devices")
    one, two = (
        tmp_path / run_twin_json(*command, n, "--out", n, cwd=tmp_path)["checkpoint"]
        for n in (1, 2)
    )
    shipped = Checkpoint.from_path_or_default("segmamba", None)
    weights = [load_file(path)["head.weight"].float() for path in (shipped.path, one, two)]
    assert 0 < (weights[2] - weights[0]).abs().max() < 0.01
    assert not torch.equal(load_file(one)["stem.weight"], load_file(two)["stem.weight"])
    card = Checkpoint(two).card
    assert set(card.training_scans) > set(shipped.card.training_scans)
    assert card.trained_on.startswith("2 visits of 1 patient;")  # day 0 is in no pair
    assert card.horizon_days == (10, shipped.card.horizon_days[1])
    assert len(list(tmp_path.glob("2/*/curves.png"))) == 1


def test_concurrent_nodes_build_cache_once(tmp_path, make_cohort):
    patients, built = make_cohort({"a": {0: 10}}).patients, []
    with ThreadPoolExecutor() as pool:
        both = [
            pool.submit(load_cached_patients, patients, None, tmp_path, built.append) for _ in "ab"
        ]
    assert [run.result()["a"][0].name for run in both] == ["a/day-0"] * 2
    assert len(built) == 1


def test_no_pair_spans_new_treatment_or_undated_visit(cache_visits):
    labels = np.ones((4, 4, 4), np.uint8)
    visits = [
        TrainingVisit("v", np.zeros((4, 4, 4, 4)), labels, day, ALL_TISSUES, (), day == 90)
        for day in (0, None, 50, 60, 90, 110)
    ]
    pairs = ForecasterTask([TrainingPatient(cache_visits(*visits))], RECIPE).pairs
    assert [(source.day, target.day) for source, target, _ in pairs] == [(50, 60), (90, 110)]


def test_scan_in_two_splits_and_invalid_rate_raise(tmp_path):
    for patient in "ab":
        write_session(tmp_path / "cohort" / patient / "day-0", make_lesion_labels(10))
    (tmp_path / "cohort/splits.csv").write_text("patient,split\na,train\nb,validation\n")
    cohort = read_cohort(tmp_path / "cohort")
    with pytest.raises(InputError, match=r"a/day-0 \(train\) and b/day-0 \(validation\) hold"):
        train("forecaster", cohort, tmp_path / "run")
    with pytest.raises(InputError, match="learning_rate"):
        train("forecaster", cohort, tmp_path / "run", rate=float("nan"))


def test_cavity_in_pre_operative_validation_visit_raises(tmp_path):
    for patient, tissue in (("a", Tissue.ENHANCING), ("b", Tissue.CAVITY)):
        labels = make_lesion_labels(10)
        labels[labels == Tissue.ENHANCING] = tissue
        write_session(tmp_path / "cohort" / patient / "day-0", labels, sequences=("t1c",))
    table_path = tmp_path / "cases.csv"
    table_path.write_text("patient,split,pre_operative\na,train,yes\nb,validation,yes\n")
    cohort = read_cohort(tmp_path / "cohort", splits=table_path)
    with pytest.raises(InputError, match="b/day-0 is listed as pre_operative"):
        train("observer", cohort, tmp_path / "run", steps=1, cases=table_path)


@pytest.mark.parametrize("role", ["observer", "forecaster"])
def test_real_network_resumes_to_identical_weights(tmp_path, make_cohort, monkeypatch, role):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_STEPS", 2)
    cohort = make_cohort({"a": {0: 10, 70: 16}}, sequences=("t1c", "flair"))
    (tmp_path / "cases.csv").write_text("patient,pre_operative\na,yes\n")
    options = {"steps": 4, "patches": 2, "patch_size": 32}
    options["cases"] = tmp_path / "cases.csv" if role == "observer" else None
    expected = load_file(train(role, cohort, tmp_path / "uninterrupted", **options))

    def fail_at_third_step(message):
        if message.startswith("Step 3"):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        train(role, cohort, tmp_path / "resumed", progress=fail_at_third_step, **options)
    messages = []
    path = train(role, cohort, tmp_path / "resumed", progress=messages.append, **options)
    assert [message.partition(",")[0] for message in messages] == ["Step 3", "Step 4"]
    torch.testing.assert_close(load_file(path), expected, atol=0, rtol=0)


def test_forecaster_paper_recipe_does_not_augment(cache_tumour):
    source, target = cache_tumour(), cache_tumour()
    target.day = 30
    task = ForecasterTask([TrainingPatient([source, target])], FORECASTER_CONFIGS["paper"])
    inputs, _ = task.build_batch(4, 32, np.random.default_rng(0), torch.device("cpu")).tensors
    expected = source.read_images(make_centred_box(source.lesion_centre, (32,) * 3))
    for example in inputs:
        np.testing.assert_allclose(example[:4].movedim(0, -1), expected, atol=1e-3)


def test_both_networks_train_on_training_split_and_load_in_twin(tmp_path, make_cohort):
    make_cohort({"a": {0: 10, 70: 16}, "b": {0: 12, 30: 8}}, sequences=("t1c", "flair"))
    (tmp_path / "cohort/splits.csv").write_text("patient,split\na,train\nb,test\n")
    cohort = read_cohort(tmp_path / "cohort")
    observer, model = (
        train(role, cohort, tmp_path / "run", steps=2) for role in ("observer", "forecaster")
    )
    assert load_file(model)["head.weight"].any()
    assert not list((tmp_path / "run").rglob("*.ckpt"))
    assert all(path.stat().st_size < 10e6 for path in (observer, model))

    twin = Twin.open("p", tmp_path / "twins")
    directory = write_session(
        tmp_path / "s", make_lesion_labels(9), sequences=("t1c", "flair"), mask=False
    )
    assert twin.ingest(directory, day=0, observer=observer, model=model).observer == "pgsmt"
    forecast = twin.forecast(90)
    assert forecast.trained_on == "2 visits of 1 patient"
    assert "70 to 70 days" in forecast.caveats[0]
    assert len(Checkpoint(model).card.training_scans) == 6
    assert twin.summary().visits[0].volumes_ml["cavity"] is not None


def test_observer_trained_without_cavity_class_reports_it_unknown(tmp_path, make_cohort):
    images = {"sequences": ("t1c", "flair")}
    cohort = make_cohort({"a": {0: 10}}, scheme="brats2023", **images)
    observer = train("observer", cohort, tmp_path / "run", steps=1, start_from="shipped")
    directory = write_session(tmp_path / "s", make_lesion_labels(9), mask=False, **images)
    volumes_ml = Twin.open("p", tmp_path / "twins").ingest(directory, observer=observer).volumes_ml
    assert [region for region, ml in volumes_ml.items() if ml is None] == ["cavity"]
