"""Brain extraction, co-registration of the sequences and bias-field correction.

Each step runs only where it is needed, so images that were processed elsewhere pass unchanged.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.resample import get_outer_corners_mm, is_same_lattice
from twin.core.sampling import compute_overlap_fraction
from twin.observers.preprocessing.bias_field import correct_bias_field
from twin.observers.preprocessing.brain_extraction import (
    apply_brain_mask,
    extract_brain_mask,
    has_skull,
    include_lesion,
)
from twin.observers.registration.mirroring import check_not_mirrored
from twin.observers.registration.pyramid import build_pyramid
from twin.observers.registration.rigid import (
    MAX_ANATOMY_VOXEL_ML,
    has_anatomical_detail,
    register_by_anatomy,
)
from twin.observers.session.loader import find_sequence_on_grid
from twin.observers.session.types import Session
from twin.observers.session.validation import check_images_overlap

MAX_FIELD_OF_VIEW_MM = 600
# Different sequences of two people score below this, but so can those of one low-contrast scan.
WEAK_SIMILARITY_SCORE = 0.10
# A weak fit is accepted up to the distance that a head can move within its coil.
MAX_WEAK_DISPLACEMENT_MM = 10

# Processed training cases reach 0.986 or more; a shift by 3 mm leaves 0.97.
_MIN_SAME_OUTLINE_FRACTION = 0.98
# A lesion that overlaps the brain less is not added to it, so that validation refuses the mask.
_MIN_LESION_OVERLAP_FRACTION = 0.1
_IDENTITY = np.eye(4)


def preprocess_session(session: Session, progress: ProgressCallback = ignore_progress) -> Session:
    """Return `session` with skull-stripped images in the world coordinates of its `anchor`.

    Raises:
        InputError: If an image is too large for a head, no brain is found, or the sequences
            cannot be registered to one another.
    """
    if session.is_preprocessed:
        return session
    session = replace(session, is_preprocessed=True)
    if session.anchor is None:  # The session has only a mask.
        return session
    paths = session.paths
    with_skull = [name for name, image in session.images.items() if has_skull(image)]
    if not with_skull and _is_coregistered(session.images):
        return session
    _check_field_of_view(session)
    target, brain, brain_origin = _select_target_and_brain(session, with_skull, progress)
    target_image = session.images[target]
    target_brain = (
        apply_brain_mask(target_image, brain, paths[target]) if with_skull else target_image
    )

    progress("Registering the sequences")
    to_target, weak_sequences = _register_sequences(session, target, target_brain)
    target_to_anchor = np.linalg.inv(to_target[session.anchor])
    to_anchor = {name: target_to_anchor @ transform for name, transform in to_target.items()}
    to_anchor = {
        name: transform
        for name, transform in to_anchor.items()
        if not np.allclose(transform, _IDENTITY)
    }
    images = {
        name: image.apply_transform(to_anchor.get(name)) for name, image in session.images.items()
    }
    check_images_overlap(images, paths)
    steps = [f"{', '.join(to_anchor)} registered to {session.anchor}"] if to_anchor else []
    if weak_sequences:
        steps.append(f"{', '.join(weak_sequences)} matched {target} only weakly")

    if with_skull:
        brain = brain.apply_transform(target_to_anchor)
        lesion = session.label_map.cropped if session.label_map and not session.brain_mask else None
        if lesion and compute_overlap_fraction(lesion, brain) >= _MIN_LESION_OVERLAP_FRACTION:
            brain = include_lesion(brain, lesion)
        images |= {name: apply_brain_mask(images[name], brain, paths[name]) for name in with_skull}
        steps.append(f"skull removed {brain_origin}")

    if steps:  # Images that needed no other step were preprocessed elsewhere.
        progress("Correcting the bias field")
        corrected = {
            name: corrected_image
            for name, image in images.items()
            if (corrected_image := correct_bias_field(image))
        }
        if corrected:
            steps.append(f"bias field of {', '.join(corrected)} corrected")
        images |= corrected
    return replace(
        session,
        images=images,
        preprocessing=(*session.preprocessing, *steps),
        doubtful=bool(weak_sequences),
        realigned=tuple(to_anchor),
    )


def _is_coregistered(images: Mapping[str, Volume]) -> bool:
    """Skull-stripped images with one lattice and one outline were registered before stripping."""
    first, *others = images.values()
    return all(
        is_same_lattice(image.grid, first.grid)
        and (
            compute_overlap_fraction(image, first) >= _MIN_SAME_OUTLINE_FRACTION
            or compute_overlap_fraction(first, image) >= _MIN_SAME_OUTLINE_FRACTION
        )
        for image in others
    )


def _check_field_of_view(session: Session) -> None:
    for name, image in session.images.items():
        extent_mm = np.ptp(get_outer_corners_mm(image.grid), axis=0).max()
        if extent_mm > MAX_FIELD_OF_VIEW_MM:
            raise InputError(
                f"{session.paths[name]} spans {extent_mm:.0f} mm, and the limit is "
                f"{MAX_FIELD_OF_VIEW_MM} mm. Check the voxel size in its header, or crop it."
            )


def _select_target_and_brain(
    session: Session, with_skull: list[str], progress: ProgressCallback
) -> tuple[str, Volume, str]:
    """Return the registration target's sequence, its brain mask, and that mask's origin as text."""
    if session.brain_mask is not None:
        target = find_sequence_on_grid(session.images, session.brain_mask.grid)
        return target, session.brain_mask, "with the supplied mask"

    def rank_sequence(name: str) -> tuple[object, ...]:
        """Prefer a whole brain, no skull, T1 (deepbet's training data), then thin slices."""
        grid = session.images[name].grid
        covers_brain = np.min(grid.spacing_mm * grid.shape) >= 100
        return (
            covers_brain,
            name not in with_skull,
            name.startswith("t1"),
            grid.spacing_mm.max() < 2.1,
        )

    target = max(session.images, key=rank_sequence)
    image = session.images[target]
    if target not in with_skull:
        return target, Volume(image.data != 0, image.grid), f"with the outline of {target}"
    progress("Finding the brain")
    return target, extract_brain_mask(image, session.paths[target]), "with deepbet"


def _register_sequences(
    session: Session, target: str, target_brain: Volume
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each sequence's 4 x 4 transform to `target`, and the sequences with a weak fit."""
    transforms, weak_sequences = dict.fromkeys(session.images, _IDENTITY), list[str]()
    fixed = build_pyramid(target_brain)
    if target_brain.grid.voxel_ml > MAX_ANATOMY_VOXEL_ML or not has_anatomical_detail(fixed):
        return transforms, weak_sequences  # Only the headers can position the images.
    for name in (name for name in session.images if name != target):
        moving = build_pyramid(session.images[name])
        fit = register_by_anatomy(moving, fixed)
        check_not_mirrored(moving, fixed, fit, session.paths[name], str(session.paths[target]))
        if (fit.score or 0) < WEAK_SIMILARITY_SCORE:
            if fit.moved_mm > MAX_WEAK_DISPLACEMENT_MM:
                raise InputError(
                    f"{session.paths[name]} cannot be registered to {session.paths[target]}: the "
                    f"similarity score is {fit.score or 0:.2f} (minimum "
                    f"{WEAK_SIMILARITY_SCORE:.2f}) at a displacement of {fit.moved_mm:.0f} mm. "
                    "Check that both are this patient's brain, or omit one."
                )
            weak_sequences.append(name)
        if fit.transform is not None:
            transforms[name] = fit.transform
    return transforms, weak_sequences
