"""Choose the constants of the probability map, on simulated follow-up.

    twin simulate COHORT --source VALIDATION_CASES --series 3 --visits 6
    python benchmarks/spatial_uncertainty.py COHORT

Each constant of `SpatialUncertaintyConfig` is varied in turn, on the visit pairs that it affects.
Every pair is scored with all classes, and again with enhancing tumour alone, on the map's 2 mm
cells. Simulated visits are already aligned, so none is registered.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from twin.cohort.layouts import read_cohort
from twin.cohort.types import CohortPatient
from twin.core import Observation, Scan, Segmentation, State, Tissue
from twin.core.boxes import bounding_box, crop_with_padding, get_box_centre
from twin.core.volume_distribution import SUPPORT_THRESHOLD
from twin.core.volume_series import Measurement, VolumeSeries
from twin.engine.ingest.pipeline import read_session
from twin.engine.plugins import MODEL_REGISTRY
from twin.forecasters.coarse_grid import downsample_to_cells
from twin.forecasters.uncertainty.calibration import Calibration
from twin.forecasters.uncertainty.probability_maps import ForecastDomain, SpatialUncertaintyConfig
from twin.observers.mask import MaskObserver
from twin.observers.preprocessing.reference_grid import resample_to_grid
from twin.observers.session.discovery import SessionFiles

CANDIDATE_VALUES = {
    "horizon_blur_mm": (0, 1, 2, 3),
    "blur_per_displacement": (0.35, 0.7, 1, 1.4),
    "new_lesion_blur_mm": (5, 8, 12),
    "proposal_shift_mm": (0, 5, 10, 20),
    "post_surgery_capacity": (0.1, 0.3, 1),
}


def iterate_observations(patient: CohortPatient, *, with_mri: bool) -> Iterator[Observation]:
    for visit in patient.visits:
        assert isinstance(visit.input, SessionFiles)
        session = read_session(visit.input if with_mri else replace(visit.input, images={}))
        yield MaskObserver().observe(resample_to_grid(session, session.source_grid), {})


def keep_enhancing_only(observation: Observation) -> Observation:
    grid, labels = observation.scan.grid, observation.segmentation.labels
    labels = labels * (labels == Tissue.ENHANCING.value)
    mask = Segmentation.measure(labels, grid, frozenset({Tissue.ENHANCING}))
    return Observation(Scan(grid, observation.scan.images), mask)


def score_candidates(
    patient: CohortPatient, visits: list[Observation], model: str, constant_names: list[str]
) -> Iterator[dict[str, object]]:
    calibration, focus_mm = Calibration.load_or_default(), None
    measured = zip(patient.visits, visits, strict=True)
    series = tuple(Measurement(v.day, o.segmentation.volumes_ml) for v, o in measured)
    for history, days, _ in VolumeSeries(series, patient.treatments).iterate_visit_pairs():
        latest, target = visits[len(history.visits) - 1 : len(history.visits) + 1]
        if tumour_box := bounding_box(latest.proxy):
            focus_mm = tuple(latest.scan.grid.to_world(get_box_centre(tumour_box)))
        state = State(latest, latest.proxy, history.visits[-1].day, focus_mm=focus_mm)
        distribution = calibration.predict_distribution(history)
        proposal = MODEL_REGISTRY.load_plugin(MODEL_REGISTRY.resolve_spec(model)).propose(
            state, days
        )
        domain = ForecastDomain(latest, state, proposal, distribution, calibration.whole.model)
        before, after = (crop_with_padding(visit.proxy, domain.box) for visit in (latest, target))
        capacity, proxy, support = map(
            downsample_to_cells, (domain.growth_mask, after, after >= SUPPORT_THRESHOLD)
        )
        persistence = {
            "persistence_rmse": np.linalg.norm(downsample_to_cells(before) - proxy),
            "persistence_brier": np.count_nonzero(
                (before >= SUPPORT_THRESHOLD) ^ (after >= SUPPORT_THRESHOLD)
            )
            / 8,
        }
        has_surgery, is_empty = (
            distribution.has_surgery_within(days),
            not distribution.get_observed_ml("enhancing"),
        )
        is_relevant = {"post_surgery_capacity": has_surgery, "new_lesion_blur_mm": is_empty}
        for name in (name for name in constant_names if is_relevant.get(name, not has_surgery)):
            for value in CANDIDATE_VALUES[name]:
                maps = domain.compute_cell_maps(
                    replace(SpatialUncertaintyConfig(), **{name: value})
                )
                probability = maps.probability * capacity
                yield persistence | {
                    "constant": name,
                    "value": value,
                    "classes": "enhancing" if latest.segmentation.partial else "all",
                    "rmse": np.linalg.norm(maps.expected * capacity - proxy),
                    "brier": (probability * (probability - 2 * support) + support).sum(),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--patients", type=int, default=8)
    parser.add_argument("--model", default="segmamba")
    parser.add_argument(
        "--vary", nargs="+", choices=CANDIDATE_VALUES, default=list(CANDIDATE_VALUES)
    )
    arguments = parser.parse_args()
    patients = read_cohort(arguments.cohort).patients
    rows: list[dict[str, object]] = []
    for patient in patients[:: max(len(patients) // arguments.patients, 1)]:
        visits = list(iterate_observations(patient, with_mri=arguments.model != "persistence"))
        for observations in (visits, list(map(keep_enhancing_only, visits))):
            rows += score_candidates(patient, observations, arguments.model, arguments.vary)
    groups = pd.DataFrame(rows).groupby(["constant", "value", "classes"])
    means = groups.mean()
    gains = {m: 100 * (1 - means[m] / means[f"persistence_{m}"]) for m in ("rmse", "brier")}
    print(f"Gain over persistence in %, simulated, around {SpatialUncertaintyConfig()}")
    table = pd.DataFrame(gains, dtype=float).round(1).assign(pairs=groups.size())
    print(table.unstack().to_string())


if __name__ == "__main__":
    main()
