"""Data-quality checks that qualify a patient's measurements."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from twin.core.quality import list_messages
from twin.core.surgery import describe_unclear_timing, has_volume_fallen
from twin.review.review import Review
from twin.stores.schema.records import VisitSummary

VISIT_CHECKS: dict[str, Callable[[VisitSummary], bool]] = {
    "The registration is doubtful, so spatial changes may be artefacts": (
        lambda visit: visit.registration.doubtful and visit.evaluable
    ),
    "The visit is undated, so it has no growth rate and is omitted from time plots": (
        lambda visit: visit.day is None
    ),
    "Some tumour classes are unknown": lambda visit: visit.partial and visit.evaluable,
    "The mask was supplied without MRI, so it was not registered": (
        lambda visit: visit.registration.status == "unregistered mask"
    ),
    "The scan was segmented with a sequence missing, which reduces accuracy": (
        lambda visit: visit.observer != "mask" and len(visit.sequences) < 4
    ),
}


def run_quality_checks(review: Review) -> Iterator[str]:
    """Yield a warning for each check that at least one visit fails."""
    visits = list(zip(review.summary.visits, review.follow_up.visits, strict=True))
    for visit, timepoint in visits:
        if messages := list_messages(visit.quality):
            status = "has a quality warning" if visit.evaluable else "is not evaluable"
            yield f"The visit of {timepoint.time_label} {status}. {_join_messages(messages)}"
    for message, is_failing in VISIT_CHECKS.items():
        if time_labels := [
            timepoint.time_label for visit, timepoint in visits if is_failing(visit)
        ]:
            affects_all_visits = len(time_labels) == len(visits) > 1
            yield f"{message}: {'every visit' if affects_all_visits else ', '.join(time_labels)}."
    for surgery in review.surgeries:
        if surgery.same_day_scan == "unclear":
            yield describe_unclear_timing(surgery.day)
        elif not surgery.recorded:
            _, timepoint = visits[surgery.next_visit_index]
            yield (
                f"A new cavity at {timepoint.time_label} is treated as an unrecorded operation. "
                "This resets the baseline, and so may hide a progression."
            )
    if not (review.surgeries or review.summary.treatments):
        for (previous, _), (visit, timepoint) in pairwise(v for v in visits if v[0].evaluable):
            if has_volume_fallen(previous, visit):
                yield (
                    f"The tumour volume has halved by {timepoint.time_label}, and no treatment is "
                    "recorded. If it was resected, record that with `twin treat PATIENT surgery`."
                )
                break
    if len(observers := sorted({visit.observer for visit in review.summary.evaluable_visits})) > 1:
        yield (
            f"Labels come from {' and '.join(observers)}. Part of a change in volume may be a "
            "difference between them."
        )
    for _, timepoint in visits:
        for region, region_lesions in (
            timepoint.findings.regions.items() if timepoint.findings else ()
        ):
            if region_lesions.unlisted:
                yield (
                    f"At {timepoint.time_label}, {region_lesions.unlisted} small {region} lesions "
                    "are not listed."
                )


def _join_messages(messages: Iterable[str]) -> str:
    """Keep only the last occurrence of each sentence, so that a shared remedy ends the text."""
    sentences = re.split(r"(?<=\.) (?=[A-Z0-9])", " ".join(messages))
    return " ".join(reversed(dict.fromkeys(reversed(sentences))))
