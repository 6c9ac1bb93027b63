"""The JSON description of a cohort that a dry run prints."""

from dataclasses import asdict
from typing import Any

from twin.cohort.types import Cohort, CohortVisit, count_triplets
from twin.observers.session.discovery import SessionFiles


def describe_cohort(cohort: Cohort) -> dict[str, Any]:
    """Return the layout, counts, visits, treatments and problems of `cohort` as JSON data."""
    return {
        "layout": cohort.layout,
        "simulated": cohort.simulated,
        "patients": len(cohort.patients),
        "triplets": count_triplets(cohort),
        "visits": [
            {
                "patient": patient.id,
                "split": patient.split,
                "visit": visit.name,
                "day": visit.day,
                "files": {role: str(path) for role, path in visit.paths.items()},
                "skipped_series": _list_skipped_series(visit),
                "labels": visit.scheme,
            }
            for patient in cohort.patients
            for visit in patient.visits
        ],
        "treatments": [
            {"patient": patient.id, **treatment.to_json()}
            for patient in cohort.patients
            for treatment in patient.treatments
        ],
        "problems": [asdict(problem) for problem in cohort.problems],
    }


def _list_skipped_series(visit: CohortVisit) -> list[str]:
    study = visit.input.study if isinstance(visit.input, SessionFiles) else None
    return list(study.skipped) if study else []
