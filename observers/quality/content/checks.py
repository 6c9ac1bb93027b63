"""Detect an image whose voxels contradict its claimed sequence.

The thresholds are natural log odds of the classifier. docs/quality.md gives their derivation.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from twin.core.grid import Volume
from twin.core.quality import QualityFinding, QualityOutcome
from twin.observers.preprocessing.reference_grid import MAX_EXTENT_MM
from twin.observers.quality.content.classifier import load_classifier
from twin.observers.quality.content.features import measure_features
from twin.observers.registration.rigid import MAX_ANATOMY_VOXEL_ML, MIN_BRAIN_ML
from twin.observers.session.types import Session

type Logits = Mapping[str, float]

MAX_NOISE_RATIO = 0.9
# The odds of another class against the claimed sequence.
MAX_MISMATCH_LOG_ODDS = 2.5
# The gain is the odds of contrast in the T1c, minus those in the visit's T1n.
MIN_CONTRAST_GAIN_LOG_ODDS = 1.5
# The least odds of contrast in a T1c: without a T1n, with that gain, and without it.
MIN_UNPAIRED_CONTRAST_LOG_ODDS = -1.0
MIN_CONTRAST_LOG_ODDS_WITH_GAIN = -2.5
MIN_CONTRAST_LOG_ODDS_WITHOUT_GAIN = 1.0
# Odds beyond this refuse the visit. Weaker ones make it not evaluable.
REFUSAL_LOG_ODDS = 6.0

_T1_SEQUENCES = ("t1c", "t1n")
_DESCRIPTIONS = {
    "t1c": "a T1-weighted image with contrast (t1c)",
    "t1n": "a T1-weighted image without contrast (t1n)",
    "flair": "a FLAIR image (flair)",
    "t2w": "a T2-weighted image (t2w)",
    "diffusion": "a diffusion-weighted image",
    "subtraction": "a subtraction or fat image, without tissue contrast",
    "noise": "a random field, without anatomy",
    "constant": "a constant image, without anatomy",
}
_REASSIGNMENT_REMEDY = 'Rename the files, or assign them with "files" in session.json or --series'


def check_content(session: Session) -> Iterator[QualityFinding]:
    """Yield the findings "noise" and "sequence" of each image, and "contrast" of the T1c.

    An image that resolves no sulci has no finding: its voxels exceed (3 mm)³, it holds under 150
    mL, or it has too few slices.
    """
    logits = {}
    for sequence, image in session.images.items():
        if _can_resolve_anatomy(image) and (features := measure_features(image)):
            yield assess_noise(sequence, features.noise_ratio)
            logits[sequence] = load_classifier().compute_logits(features.values)
    yield from assess_sequences(logits)


def assess_noise(sequence: str, noise_ratio: float) -> QualityFinding:
    """Return the finding "noise" for `ImageFeatures.noise_ratio` of `sequence`."""
    return QualityFinding.from_measurement(
        "noise",
        noise_ratio,
        "refused" if noise_ratio > MAX_NOISE_RATIO else "passed",
        f"Noise dominates the {sequence} image, as in a fat image or a failed reconstruction: "
        f"voxels 2 mm apart differ {noise_ratio:.2f} times as much as voxels 12 mm apart "
        f"(maximum {MAX_NOISE_RATIO}). Replace or remove it.",
        sequence,
    )


def assess_sequences(logits: Mapping[str, Logits]) -> Iterator[QualityFinding]:
    """Yield the findings "sequence" and "contrast" from the logits of each claimed sequence."""
    for sequence, image_logits in logits.items():
        yield _assess_weighting(sequence, image_logits)
    contrast = {
        sequence: logits[sequence]["t1c"] - logits[sequence]["t1n"]
        for sequence in _T1_SEQUENCES
        if sequence in logits
    }
    if "t1c" in contrast:
        yield _assess_contrast(contrast["t1c"], contrast.get("t1n"))


def _can_resolve_anatomy(image: Volume) -> bool:
    if (image.grid.spacing_mm * image.grid.shape).max() > MAX_EXTENT_MM:
        return False  # Its voxel size is wrong, and resampling refuses it with that cause.
    foreground_ml = 8 * np.count_nonzero(image.data[::2, ::2, ::2]) * image.grid.voxel_ml
    return bool(image.grid.voxel_ml <= MAX_ANATOMY_VOXEL_ML and foreground_ml >= MIN_BRAIN_ML)


def _assess_weighting(sequence: str, logits: Logits) -> QualityFinding:
    """T1c and T1n count as one weighting here, because `_assess_contrast` separates them."""
    claimed = _T1_SEQUENCES if sequence in _T1_SEQUENCES else (sequence,)
    alternative = max((name for name in logits if name not in claimed), key=logits.__getitem__)
    log_odds = logits[alternative] - max(logits[name] for name in claimed)
    outcome: QualityOutcome = "passed"
    if log_odds > MAX_MISMATCH_LOG_ODDS:
        outcome = "refused" if log_odds > REFUSAL_LOG_ODDS else "failed"
    message = (
        f"The image given as {sequence} has the intensities of {_DESCRIPTIONS[alternative]}: the "
        f"log odds against {sequence} are {log_odds:.1f} (maximum {MAX_MISMATCH_LOG_ODDS}). "
        f"{_REASSIGNMENT_REMEDY}, or remove this image."
    )
    return QualityFinding.from_measurement("sequence", log_odds, outcome, message, sequence)


def _assess_contrast(t1c_log_odds: float, t1n_log_odds: float | None) -> QualityFinding:
    """A T1n that also shows contrast passes, because enhancement is measured on the T1c."""
    evidence = f"the log odds of contrast are {t1c_log_odds:.1f} in t1c"
    min_log_odds, is_swapped = MIN_UNPAIRED_CONTRAST_LOG_ODDS, False
    if t1n_log_odds is not None:
        evidence += f" and {t1n_log_odds:.1f} in t1n"
        gain = t1c_log_odds - t1n_log_odds
        is_swapped = gain < -MIN_CONTRAST_GAIN_LOG_ODDS and t1n_log_odds > min_log_odds
        min_log_odds = (
            MIN_CONTRAST_LOG_ODDS_WITH_GAIN
            if gain >= MIN_CONTRAST_GAIN_LOG_ODDS
            else MIN_CONTRAST_LOG_ODDS_WITHOUT_GAIN
        )
    outcome: QualityOutcome = "passed"
    if t1c_log_odds < min_log_odds:
        outcome = "refused" if is_swapped or t1c_log_odds < -REFUSAL_LOG_ODDS else "failed"
    message = (
        f"The t1c and t1n images appear to be swapped, because vessels enhance more in t1n: "
        f"{evidence}. {_REASSIGNMENT_REMEDY}."
        if is_swapped
        else f"The t1c image shows no contrast agent, because its vessels do not enhance: "
        f"{evidence}. Give the post-contrast image, or omit t1c."
    )
    return QualityFinding.from_measurement("contrast", t1c_log_odds, outcome, message, "t1c")
