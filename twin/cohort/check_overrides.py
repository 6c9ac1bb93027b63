"""Overrides of quality checks for a whole cohort."""

from collections.abc import Sequence
from dataclasses import replace

from twin.cohort.types import Cohort, CohortVisit, VolumeRow


def override_cohort_checks(cohort: Cohort, check_names: Sequence[str]) -> Cohort:
    """Return `cohort` with the quality checks `check_names` overridden at every visit."""

    def override_visit_checks(visit: CohortVisit) -> CohortVisit:
        if isinstance(visit.input, VolumeRow):
            return visit
        names = (*visit.input.overridden_checks, *check_names)
        return replace(visit, input=replace(visit.input, overridden_checks=names))

    patients = (
        replace(patient, visits=tuple(map(override_visit_checks, patient.visits)))
        for patient in cohort.patients
    )
    return replace(cohort, patients=tuple(patients))
