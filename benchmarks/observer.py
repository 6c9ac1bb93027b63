"""The observer on the validation cases: without each sequence, and with a small new lesion.

    python benchmarks/observer.py CASES SPLITS.csv [--checkpoint FILE]

The first table is of real scans. The lesions are simulated: 1 mL that enhances, at least 15 mm from
the real tumour, in a second visit that the observer sees with its memory of the first.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from twin.cohort.layouts import read_cohort
from twin.core import SEQUENCES, Observation, Scan
from twin.core.labels import REGIONS, Tissue, make_tissue_mask
from twin.engine.ingest.pipeline import iterate_scans
from twin.evaluation.metrics.forecast import compute_dice
from twin.observers.mask import MaskObserver
from twin.observers.pgsmt.observer import PgsmtObserver
from twin.simulation.acquisition import simulate_acquisition
from twin.simulation.anatomy import Anatomy
from twin.simulation.image_synthesis import synthesize_images
from twin.simulation.random_fields import (
    compute_distance_from_point,
    compute_signed_distance,
    sample_voxel,
    select_lowest_voxels,
)

MISSING_SEQUENCE_SETS = (
    (),
    ("t1n",),
    ("t2w",),
    ("flair",),
    ("t1c",),
    ("t1n", "t2w"),
    ("flair", "t2w"),
)
LESIONS_PER_CASE = 2
# A label of its own, to follow the lesion through the scanner's misalignment.
MARKER_LABEL = 9


def score_without_sequences(
    observer: PgsmtObserver, truth: Observation, missing: tuple[str, ...]
) -> dict:
    """Return each region's Dice without the `missing` sequences; NaN if the region is unknown."""
    images = {name: image for name, image in truth.scan.images.items() if name not in missing}
    predicted = observer.observe(Scan(truth.scan.grid, images), {}).segmentation
    return {"missing": " and ".join(missing) or "none"} | {
        region: np.nan
        if predicted.volumes_ml[region] is None
        else compute_dice(
            *(make_tissue_mask(s.labels, REGIONS[region]) for s in (predicted, truth.segmentation))
        )
        for region in ("whole", "core", "enhancing")
    }


def measure_new_lesion_recall(
    observer: PgsmtObserver, truth: Observation, rng: np.random.Generator
) -> list[float]:
    """Return, for each new lesion, the fraction of its voxels that are labelled as enhancing."""
    anatomy = Anatomy.from_observation(truth)
    memory = observer.observe(Scan(anatomy.grid, dict(anatomy.real_images)), {}).memory
    allowed = anatomy.parenchyma & (compute_signed_distance(anatomy.labels != 0) > 15)
    recalls = []
    for _ in range(LESIONS_PER_CASE):
        new = select_lowest_voxels(
            compute_distance_from_point(sample_voxel(allowed, rng), allowed.shape),
            allowed,
            volume_ml=1,
        )
        labels = np.where(new, np.uint8(Tissue.ENHANCING), anatomy.labels)
        marked = np.where(new, np.uint8(MARKER_LABEL), anatomy.labels)
        images, moved = simulate_acquisition(
            synthesize_images(labels, anatomy, rng), marked, anatomy, rng
        )
        scan = Scan(anatomy.grid, dict(zip(SEQUENCES, np.moveaxis(images, -1, 0), strict=True)))
        predicted = observer.observe(scan, memory).segmentation.labels
        recalls.append(float(np.mean(predicted[moved == MARKER_LABEL] == Tissue.ENHANCING.value)))
    return recalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("splits", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()
    observer, rng = PgsmtObserver(arguments.checkpoint), np.random.default_rng(0)
    rows, recalls = [], []
    for patient in read_cohort(arguments.cases, splits=arguments.splits).patients:
        if patient.split == "validation":
            ((_, scan),) = iterate_scans([patient.visits[0].require_voxel_input()])
            truth = MaskObserver().observe(scan, {})
            rows += [
                score_without_sequences(observer, truth, missing)
                for missing in MISSING_SEQUENCE_SETS
            ]
            recalls += measure_new_lesion_recall(observer, truth, rng)
    print(pd.DataFrame(rows).groupby("missing", sort=False).mean().round(3).to_string())
    found = sum(recall >= 0.5 for recall in recalls)
    print(f"Simulated 1 mL lesions, half or more labelled as enhancing: {found} of {len(recalls)}.")
    print("Recalls:", np.round(sorted(recalls), 2))


if __name__ == "__main__":
    main()
