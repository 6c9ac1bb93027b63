"""RANO 2.0-style size thresholds that response assessment and the surgery rule share."""

import math

MIN_MEASURABLE_DIAMETER_MM = 10
# The volume of a sphere of that diameter (0.52 mL), used where diameters are unavailable.
MIN_MEASURABLE_VOLUME_ML = math.pi / 6 * MIN_MEASURABLE_DIAMETER_MM**3 / 1000
PROGRESSION_VOLUME_RATIO = 1.40


def meets_threshold(value: float, threshold: float) -> bool:
    """Return `value >= threshold` with a relative tolerance, so that 4.9 is 40% above 3.5."""
    return value >= threshold * (1 - 1e-9)
