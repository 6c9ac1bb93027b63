"""Register a visit to a patient's other visits, and accept, flag or refuse the result.

Without registration, innovation would measure head position.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.registration import Registration
from twin.core.resample import crop_to_nonzero
from twin.core.scan import SEQUENCES
from twin.observers.registration.mirroring import check_not_mirrored
from twin.observers.registration.pyramid import build_pyramid
from twin.observers.registration.rigid import (
    MAX_ANATOMY_VOXEL_ML,
    REGISTRATION_ACCEPT_SCORE,
    SAME_OUTLINE_OVERLAP,
    RigidFit,
    has_anatomical_detail,
    register_by_anatomy,
    register_by_outline,
)
from twin.observers.session.types import Session

# Scans of one sequence score less for two people, and more for one. Different sequences may
# score less for one person too, so the identity check ignores them.
MIN_SAME_PATIENT_SCORE = 0.20
# The fraction of the smaller brain that must lie within the other.
MIN_OVERLAP_FRACTION = 0.85


@dataclass(frozen=True, eq=False)
class RegisteredVisit:
    """A visit with images on the twin's grid, to which another can be registered.

    Attributes:
        sequences: The sequences that it has.
        read_image: Returns one of them. Only the images that registration tries are read.
        voxel_ml: The voxel volume at which it was acquired.
        registration: The outcome of its own registration.
        evaluable: Whether it failed no quality check.
    """

    sequences: Collection[str]
    read_image: Callable[[str], Volume]
    voxel_ml: float
    registration: Registration
    evaluable: bool = True


def register_session(
    session: Session,
    registered_visits: Sequence[RegisteredVisit],
    *,
    same_patient: bool = False,
    replaced_visit: RegisteredVisit | None = None,
) -> tuple[np.ndarray | None, Registration]:
    """Register `session` rigidly to the twin's reference.

    Args:
        session: A preprocessed session.
        registered_visits: The patient's other visits with images, in time order. If none is
            evaluable, the session becomes the reference.
        same_patient: Skip the patient-identity check.
        replaced_visit: The visit that the session replaces. It defines the twin's space if no
            other visit does.

    Returns:
        The 4 x 4 session-to-twin transform in RAS mm (None for identity), and its `Registration`.

    Raises:
        InputError: If the overlap or the similarity is too low, or the scan is mirrored.
    """
    if not session.images:
        return None, Registration(status="unregistered mask")
    evaluable_visits = [visit for visit in registered_visits if visit.evaluable]
    if not evaluable_visits:
        transform = None
        # That visit may be mirrored or another person's, so both checks are skipped.
        if visit := replaced_visit or next(iter(registered_visits), None):
            transform = _find_accepted_fit(
                session, [visit], same_patient=True, check_mirroring=False
            ).transform
        return transform, Registration(status="reference", doubtful=session.doubtful)
    fit = _find_accepted_fit(session, evaluable_visits, same_patient=same_patient)
    return fit.transform, Registration(
        status="already aligned" if fit.transform is None else "moved",
        score=None if fit.score is None else round(fit.score, 3),
        doubtful=session.doubtful or _is_doubtful(fit),
        moved_mm=round(fit.moved_mm, 2),
    )


def _find_accepted_fit(
    session: Session,
    visits: Sequence[RegisteredVisit],
    *,
    same_patient: bool,
    check_mirroring: bool = True,
) -> RigidFit:
    """Return the first fit that is not doubtful, else the best one that passes both thresholds."""
    fits, scores_by_visit = [], defaultdict(list)
    for visit, sequence in _iterate_reference_images(session, visits):
        fit = _fit_to_reference(session, visit, sequence, check_mirroring=check_mirroring)
        if not _is_doubtful(fit):
            return fit
        fits.append(fit)
        if fit.score is not None and sequence in session.images:
            scores_by_visit[visit].append(fit.score)
    best = max(fits, key=lambda fit: (fit.overlap >= MIN_OVERLAP_FRACTION, fit.score or 0))
    if best.overlap < MIN_OVERLAP_FRACTION:
        raise InputError(
            f"{session.directory} cannot be registered to the twin: only {best.overlap:.0%} of the "
            f"brains overlap (minimum {MIN_OVERLAP_FRACTION:.0%}). Check that it is the same "
            "patient's, and that its header is correct."
        )
    # The mean over sequences is used, because the maximum would overrate another person's scan.
    mean_scores = [np.mean(scores) for scores in scores_by_visit.values()]
    if mean_scores and max(mean_scores) < MIN_SAME_PATIENT_SCORE and not same_patient:
        raise InputError(
            f"{session.directory} does not match this twin: its best registration scores "
            f"{best.score or 0:.2f}, where one person's scans score {REGISTRATION_ACCEPT_SCORE} "
            "or more. It may be another person's. Check the patient's ID; if it is right, add "
            "--same-patient."
        )
    return best


def _is_doubtful(fit: RigidFit) -> bool:
    """Flag a low overlap or score. An outline fit has no score, so its outlines must coincide."""
    if fit.overlap < MIN_OVERLAP_FRACTION:
        return True
    if fit.score is None:
        return fit.transform is not None and fit.overlap <= SAME_OUTLINE_OVERLAP
    return fit.score < REGISTRATION_ACCEPT_SCORE


def _iterate_reference_images(
    session: Session, visits: Sequence[RegisteredVisit]
) -> Iterator[tuple[RegisteredVisit, str]]:
    """Yield the reference visit's sequences, then the latest visit's (closer after surgery)."""
    trusted = [visit for visit in visits if not visit.registration.doubtful] or visits
    reference = next(
        (visit for visit in trusted if visit.registration.status == "reference"), trusted[0]
    )
    for visit in dict.fromkeys((reference, trusted[-1])):
        available = [name for name in SEQUENCES if name in visit.sequences]
        for sequence in [name for name in available if name in session.images] or available:
            yield visit, sequence


def _fit_to_reference(
    session: Session, visit: RegisteredVisit, sequence: str, *, check_mirroring: bool
) -> RigidFit:
    image = session.images[sequence if sequence in session.images else next(iter(session.images))]
    reference_image = visit.read_image(sequence)
    moving, fixed = (
        build_pyramid(image),
        build_pyramid(crop_to_nonzero(reference_image) or reference_image),
    )
    is_fine = max(image.grid.voxel_ml, visit.voxel_ml) <= MAX_ANATOMY_VOXEL_ML
    has_anatomy = is_fine and has_anatomical_detail(moving) and has_anatomical_detail(fixed)
    if not has_anatomy:
        return register_by_outline(moving, fixed)
    fit = register_by_anatomy(moving, fixed)
    if check_mirroring:
        check_not_mirrored(moving, fixed, fit, session.directory, "the twin's earlier scan")
    return fit
