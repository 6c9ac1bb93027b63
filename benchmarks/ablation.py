"""Train PGSMT with and without each component, and SegResNet for the same CPU time.

    python benchmarks/ablation.py SIMULATED_COHORT RUN_DIR [--steps 300] [--held-out COHORT]

Every PGSMT takes the same steps on the same batches. SegResNet gets, by the clock, the CPU minutes
that the full PGSMT took, so keep a core free. It has the same data, loss and optimiser, but smaller
batches, no large patches at the end and no mirrored view. Scores are on the first four visits of
each validation case's first series: the real scan, and three simulated ones.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from monai.networks.nets import SegResNet
from torch import Tensor, nn

from twin.cohort.layouts import read_cohort
from twin.cohort.types import Cohort
from twin.core import SEQUENCES, Grid, Memory, Scan
from twin.core.labels import REGIONS, make_tissue_mask
from twin.core.progress import ignore_progress
from twin.evaluation.metrics.forecast import compute_dice
from twin.evaluation.metrics.segmentation import compute_temporal_variance
from twin.networks.blocks import to_channels_last
from twin.networks.runtime import has_fast_bfloat16
from twin.observers.pgsmt.loss import compute_label_loss
from twin.observers.pgsmt.network import CLASS_COUNT
from twin.observers.pgsmt.observer import PgsmtObserver
from twin.observers.pgsmt.postprocessing import convert_logits_to_labels
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation.series import TrainingPatient
from twin.training.dataset import load_cached_patients
from twin.training.lightning_module import TrainingModule
from twin.training.tasks.observer import OBSERVER_CONFIGS, ObserverTask
from twin.training.train import train
from twin.training.trainer import fit_module

FULL_VARIANT = "+ boundary attention"
VARIANTS: dict[str, dict[str, object]] = {
    "backbone": {"without": ("memory", "alignment", "boundary")},
    "+ memory": {"without": ("alignment", "boundary")},
    "+ alignment": {"without": ("boundary",)},
    FULL_VARIANT: {},
    "8 slots": {"slots": 8},
    "32 slots": {"slots": 32},
}
VISIT_COUNT = 4
TUMOUR_REGIONS = ("whole", "core", "enhancing")

LabelledSeries = list[tuple[np.ndarray, np.ndarray]]
Labeller = Callable[[LabelledSeries], Iterator[np.ndarray]]


class SegResNetTask(ObserverTask):
    def compute_loss(self, network: nn.Module, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        images, targets, _ = tensors
        return compute_label_loss(network(to_channels_last(images.flatten(0, 1))), targets)


def make_pgsmt_labeller(checkpoint: Path | None, *, remembers: bool = True) -> Labeller:
    def label_series(series: LabelledSeries) -> Iterator[np.ndarray]:
        observer = PgsmtObserver(checkpoint)
        memory: Memory = {}
        for images, truth in series:
            named = dict(zip(SEQUENCES, np.moveaxis(images, -1, 0), strict=True))
            observation = observer.observe(Scan(Grid(truth.shape, np.eye(4)), named), memory)
            memory = observation.memory if remembers else {}
            yield observation.segmentation.labels

    return label_series


def train_segresnet_labeller(
    patients: list[list[CachedVisit]], minutes: float, output_directory: Path
) -> Labeller:
    torch.manual_seed(0)
    network = SegResNet(init_filters=16, in_channels=4, out_channels=CLASS_COUNT)
    nn.init.constant_(network.conv_final[-1].conv.bias[:1], 3.0)  # as PGSMT's head
    # It is some ten times slower, so it takes smaller batches and a shorter warm-up.
    changes = {"minutes": minutes, "patches": 2, "warmup_steps": 20, "settle_from": 1.0}
    recipe = OBSERVER_CONFIGS["compact"].model_copy(update=changes)
    start = time.process_time()
    steps = fit_module(
        TrainingModule(
            network,
            SegResNetTask(list(map(TrainingPatient, patients)), recipe),
            None,
            recipe,
            ignore_progress,
        ),
        output_directory,
    )
    used = (time.process_time() - start) / 60
    print(f"SegResNet took {steps} steps in {used:.1f} CPU minutes, of {minutes:.1f} allowed.")

    def label_series(series: LabelledSeries) -> Iterator[np.ndarray]:
        for images, _ in series[:1]:  # the real scan alone: each takes as long as 20 of PGSMT's
            inputs = torch.from_numpy(images)[None].permute(0, 4, 1, 2, 3)
            fast = torch.autocast("cpu", enabled=has_fast_bfloat16(inputs.device))
            with torch.inference_mode(), fast:
                yield convert_logits_to_labels(network.eval()(inputs)[0]) * images.any(axis=-1)

    return label_series


def load_held_out_series(cohort: Cohort, output_directory: Path) -> list[LabelledSeries]:
    first_series = {p.origin: p for p in reversed(cohort.patients) if p.split == "validation"}

    def read_padded(visit: CachedVisit) -> tuple[np.ndarray, np.ndarray]:
        box = tuple(slice(0, size + -size % 16) for size in visit.shape)
        return visit.read_images(box).astype(np.float32), visit.read_labels(box)

    patients = load_cached_patients(
        list(first_series.values()), None, output_directory, ignore_progress
    )
    return [[read_padded(visit) for visit in visits[:VISIT_COUNT]] for visits in patients.values()]


def score_labeller(label: Labeller, held_out: list[LabelledSeries]) -> dict[str, float]:
    rows, variances = [], []
    for series in held_out:
        volumes_ml = []
        for number, (labels, (_, truth)) in enumerate(zip(label(series), series, strict=False)):
            masks = {
                r: [make_tissue_mask(x, t) for x in (labels, truth)] for r, t in REGIONS.items()
            }
            regions = (*TUMOUR_REGIONS, "cavity") if masks["cavity"][1].any() else TUMOUR_REGIONS
            kind = "simulated" if number else "real"
            rows.append({f"{kind} {region}": compute_dice(*masks[region]) for region in regions})
            volumes_ml.append([[mask.sum() / 1000 for mask in masks[r]] for r in TUMOUR_REGIONS])
        by_region = np.transpose(volumes_ml, (1, 2, 0))
        variances += [
            v for pair in by_region if (v := compute_temporal_variance(*pair)) is not None
        ]
    spread = pd.Series(variances, dtype=float).agg(["mean", "median"]).add_prefix("variance, ")
    return pd.DataFrame(rows).mean().to_dict() | spread.to_dict()


def iterate_trained_labellers(
    cohort: Cohort, out: Path, steps: int
) -> Iterator[tuple[str, Labeller]]:
    patients = load_cached_patients(
        [patient for patient in cohort.patients if patient.split == "train"],
        None,
        out,
        ignore_progress,
    )
    for name, changes in VARIANTS.items():
        checkpoint = out / f"{name}, {steps} steps.safetensors"
        timing = checkpoint.with_suffix(".json")
        if not checkpoint.exists():
            start = time.process_time()
            train("observer", cohort, out, steps=steps, architecture=changes).rename(checkpoint)
            timing.write_text(json.dumps((time.process_time() - start) / 60))
        yield name, make_pgsmt_labeller(checkpoint)
        if name == FULL_VARIANT:
            minutes = json.loads(timing.read_text())
            yield (
                "SegResNet",
                train_segresnet_labeller(
                    list(patients.values()), minutes, out / f"segresnet-{steps}"
                ),
            )
    yield from iterate_bundled_labellers()


def iterate_bundled_labellers() -> Iterator[tuple[str, Labeller]]:
    yield "shipped", make_pgsmt_labeller(None)
    yield "shipped, each visit as a first", make_pgsmt_labeller(None, remembers=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=300, help="0 scores the shipped weights")
    parser.add_argument(
        "--held-out", type=Path, help="the cohort of the validation series, if different"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that minutes are CPU minutes
    arguments.out.mkdir(exist_ok=True)
    held_out = load_held_out_series(
        read_cohort(arguments.held_out or arguments.cohort), arguments.out
    )
    results = {}
    trained = iterate_trained_labellers(
        read_cohort(arguments.cohort), arguments.out, arguments.steps
    )
    for name, label in trained if arguments.steps else iterate_bundled_labellers():
        results[name] = score_labeller(label, held_out)
        print(name, json.dumps(results[name]), flush=True)
    print(pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main()
