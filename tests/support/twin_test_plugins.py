"""Third-party-style plug-ins, registered by the dist-info directory next to this module."""

import os
from pathlib import Path

import numpy as np

from twin.core import InputError, ModelInfo, Observation, Proposal, Segmentation, Tissue
from twin.forecasters.baselines import DilationModel

recorded_calls = []


class ThresholdObserver:
    """Labels T1c voxels above 200 as enhancing."""

    def observe(self, scan, memory):
        recorded_calls.append(("observe", memory))
        labels = (scan.images["t1c"] > 200) * np.uint8(Tissue.ENHANCING)
        return Observation(scan, Segmentation.measure(labels, scan.grid))


class HighThresholdObserver:
    """Uses a threshold of 280, and so misses the rim that `ThresholdObserver` labels."""

    def observe(self, scan, memory):
        labels = (scan.images["t1c"] > 280) * np.uint8(Tissue.ENHANCING)
        return Observation(scan, Segmentation.measure(labels, scan.grid))


class VolumeHistoryObserver(ThresholdObserver):
    """Remembers the whole volume of every visit so far."""

    def observe(self, scan, memory):
        segmentation = super().observe(scan, memory).segmentation
        return Observation(scan, segmentation, self.remember(scan, segmentation, memory))

    def remember(self, scan, segmentation, memory):
        return {"whole_ml": np.append(memory.get("whole_ml", []), segmentation.volumes_ml["whole"])}


class ScaledDilationModel:
    """Dilates by 2 mm, scaled by the horizon.

    The text of the file `weights` is its fingerprint, and lists the digests of its training scans.
    """

    def __init__(self, weights=None):
        if weights and not Path(weights).exists():
            raise InputError(f"There are no weights at {weights}.")
        text = Path(weights).read_text() if weights else ""
        self.info = ModelInfo(text, horizon_days=(30, 180), training_scans=frozenset(text.split()))

    def propose(self, state, days):
        recorded_calls.append(("propose", days))
        growth = DilationModel(2).dilate_proxy(state.proxy) - state.proxy
        proxy = state.proxy + growth * np.float32(min(days / 90, 1))
        return Proposal(state.grid, days, proxy, (growth > 0) * np.float32(0.5))


class NanModel:
    """Proposes an all-NaN proxy."""

    def propose(self, state, days):
        return Proposal(state.grid, days, np.full_like(state.proxy, np.nan))


class CrashingModel(ScaledDilationModel):
    """Kills its process on a horizon of 13 days, while the file `trigger_path` exists."""

    def __init__(self, trigger_path):
        super().__init__()
        self.trigger_path = Path(trigger_path)

    def propose(self, state, days):
        if days == 13 and self.trigger_path.exists():
            os._exit(1)
        return super().propose(state, days)
