"""Detect a mirrored image, which a rigid registration would align by the brain's symmetry."""

from pathlib import Path

from twin.core.errors import InputError
from twin.observers.registration.rigid import (
    REGISTRATION_ACCEPT_SCORE,
    Pyramid,
    RigidFit,
    score_reflection,
)

# The mirror image of a brain scores up to about 0.25, so a fit above this needs no check.
MAX_MIRRORED_SCORE = 0.4
MIN_REFLECTED_SCORE_RATIO = 1.25


def check_not_mirrored(
    moving: Pyramid, fixed: Pyramid, fit: RigidFit, moving_path: Path, fixed_name: str
) -> None:
    """Raise `InputError` if a reflection of `moving` matches `fixed` clearly better than `fit`.

    `moving_path` and `fixed_name` name the two images in the message.
    """
    score = fit.score or 0
    if score > MAX_MIRRORED_SCORE:
        return
    # Only a left-right reflection can reach an accepted score.
    for axis in range(3 if score < REGISTRATION_ACCEPT_SCORE else 1):
        reflected_score = score_reflection(moving, fixed, fit, axis)
        if reflected_score > max(REGISTRATION_ACCEPT_SCORE, MIN_REFLECTED_SCORE_RATIO * score):
            raise InputError(
                f"{moving_path} is mirrored relative to {fixed_name}: its registration scores "
                f"{score:.2f}, and its reflection's {reflected_score:.2f}. One of the two has a "
                "wrong orientation in its header. Convert it again from the original DICOM."
            )
