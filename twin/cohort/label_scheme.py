"""Resolution of a cohort's label scheme, before any voxel is read."""

from dataclasses import replace

from twin.cohort.types import Cohort, CohortVisit, Problem
from twin.core.errors import InputError
from twin.observers.formats.label_schemes import LABEL_SCHEMES, LabelScheme
from twin.observers.session.filenames import MASK_ROLE


def resolve_label_scheme(cohort: Cohort, labels: str | None) -> str | None:
    """Return the canonical name of the scheme `labels`, or None if `labels` is not given.

    Raises:
        InputError: If `labels` is invalid, or if it is missing and no mask declares a scheme. The
            check runs here so that the error is reported once, not once per visit.
    """
    if labels:
        return LabelScheme.from_string(labels).name
    if problem := _find_missing_scheme(cohort):
        raise InputError(problem.message)
    return None


def apply_label_scheme(cohort: Cohort, labels: str | None) -> Cohort:
    """Return `cohort` with the scheme `labels` set on every mask, for a dry run.

    If `labels` is required and missing, a `no-label-scheme` problem is added instead.
    """
    if not labels:
        return replace(
            cohort, problems=(*cohort.problems, *filter(None, [_find_missing_scheme(cohort)]))
        )
    scheme = LabelScheme.from_string(labels).name

    def set_visit_scheme(visit: CohortVisit) -> CohortVisit:
        if not visit.has_mask:
            return visit
        return replace(visit, input=replace(visit.require_voxel_input(), scheme=scheme))

    patients = (replace(p, visits=tuple(map(set_visit_scheme, p.visits))) for p in cohort.patients)
    return replace(cohort, patients=tuple(patients))


def _find_missing_scheme(cohort: Cohort) -> Problem | None:
    visits_with_mask = [v for patient in cohort.patients for v in patient.visits if v.has_mask]
    if not visits_with_mask or any(visit.scheme for visit in visits_with_mask):
        return None
    message = (
        f"No label scheme is declared for masks such as {visits_with_mask[0].paths[MASK_ROLE]}. "
        f"Pass --labels with one of {', '.join(LABEL_SCHEMES)}."
    )
    return Problem(None, None, "no-label-scheme", message)
