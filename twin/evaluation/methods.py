"""The OASA paper's seven methods and two probabilistic ones."""

import numpy as np
from scipy.ndimage import gaussian_filter

from twin.assimilation.oasa import OasaAssimilator, OasaRule
from twin.core.boxes import bounding_box
from twin.core.state import Forecast
from twin.core.volume_distribution import SUPPORT_THRESHOLD
from twin.evaluation.jobs.triplet_cases import TripletCase
from twin.forecasters.baselines import MAX_DILATION_RADIUS_MM, DilationModel
from twin.forecasters.uncertainty.calibration import Calibration
from twin.forecasters.uncertainty.probability_maps import ForecastMaps, compute_forecast_maps

POINT_METHODS = (
    "initial",
    "rollout",
    "persistence",
    "direct",
    "oasa",
    "oasa-calibrated",
    "dilation",
)
ALL_METHODS = (*POINT_METHODS, "blurring", "expected")
BASELINE_BLUR_MM = 3
CALIBRATED_PROXY_VALUE = 0.201


def compute_point_forecasts(
    case: TripletCase, rule: OasaRule
) -> tuple[dict[str, np.ndarray], Forecast]:
    """Return each point method's proxy for the third visit, and OASA's complete forecast."""
    latest_state = case.states[1]
    gated_forecast = OasaAssimilator(rule).gate(latest_state, case.proposals["direct"])
    proxies = {name: proposal.proxy for name, proposal in case.proposals.items()} | {
        "persistence": latest_state.proxy,
        "oasa": gated_forecast.proxy,
        "oasa-calibrated": raise_to_support(gated_forecast.proxy, rule.calibration_threshold),
        "dilation": DilationModel(rule.dilation_radius_mm).dilate_proxy(latest_state.proxy),
    }
    return {name: proxies[name] for name in POINT_METHODS}, gated_forecast


def compute_probabilistic_forecasts(
    case: TripletCase, calibration: Calibration
) -> dict[str, ForecastMaps]:
    """Return the maps of `expected`, as `twin forecast` issues it, and its baseline `blurring`."""
    latest_state, proposal = case.states[1], case.proposals["direct"]
    # The target only identifies the patient, to select a fit that held them out.
    calibration = calibration.exclude_patient(case.series[2])
    distribution = calibration.predict_distribution(case.series[1])
    return {
        "blurring": ForecastMaps(
            _blur_map(latest_state.proxy >= SUPPORT_THRESHOLD), _blur_map(latest_state.proxy)
        ),
        "expected": compute_forecast_maps(
            latest_state.anchor, latest_state, proposal, distribution, calibration.whole.model
        ),
    }


def raise_to_support(proxy: np.ndarray, threshold: float) -> np.ndarray:
    """Raise values in [`threshold`, 0.2) to 0.201. This affects scores only, not the twin."""
    return np.where(
        (proxy >= threshold) & (proxy < SUPPORT_THRESHOLD), CALIBRATED_PROXY_VALUE, proxy
    )


def _blur_map(voxels: np.ndarray) -> np.ndarray:
    blurred = np.zeros(voxels.shape, np.float32)
    if box := bounding_box(voxels, margin=MAX_DILATION_RADIUS_MM):
        cropped = voxels[box].astype(np.float32)
        gaussian_filter(
            cropped,
            BASELINE_BLUR_MM,
            output=blurred[box],
            mode="constant",
            radius=MAX_DILATION_RADIUS_MM,
        )
    return blurred
