"""Simulated volumes: a Gaussian random walk in log(mL + 0.5), with visits 90 days apart."""

import numpy as np
import pandas as pd

DRIFT, SIGMA = 0.1, 0.3


def simulate_random_walks(patient_count, visit_count=4, seed=0):
    rng = np.random.default_rng(seed)
    steps = rng.normal(DRIFT, SIGMA, (patient_count, visit_count))
    steps[:, 0] = rng.uniform(2, 4, patient_count)
    whole_ml = (np.exp(steps.cumsum(axis=1)) - 0.5).round(3).ravel()
    return pd.DataFrame(
        {
            "patient": np.repeat([f"p{index:03}" for index in range(patient_count)], visit_count),
            "day": np.tile(90 * np.arange(visit_count), patient_count),
            "enhancing_ml": (whole_ml * rng.uniform(0.1, 0.3, whole_ml.size)).round(3),
            "whole_ml": whole_ml,
        }
    )
