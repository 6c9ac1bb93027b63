"""Select the baselines of a timeline. Surgery, radiotherapy and a line of therapy each set one."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from twin.core.surgery import get_day_bounds, has_cavity, locate_surgeries, may_follow_resection
from twin.core.treatment import Treatment
from twin.response.therapy_lines import (
    POST_TREATMENT_WINDOW_DAYS,
    find_therapy_lines,
    get_radiotherapy_end_day,
)
from twin.response.types import ResponseCategory, ResponseRegion, Timepoint

# The days after radiotherapy on which the baseline is due, and the last on which it is accepted.
PREFERRED_BASELINE_DAYS = range(21, 36)
MAX_BASELINE_DELAY_DAYS = 42
# Four weeks from surgery to radiotherapy, six weeks of it, and the 12-week window.
ASSUMED_WINDOW_END_DAYS = 154
# Over a longer gap between scans, an operation at its midpoint makes the second scan late.
MAX_UNRECORDED_SURGERY_GAP_DAYS = 2 * POST_TREATMENT_WINDOW_DAYS

# The category and the reason of a visit that is not assessed.
Exclusion = tuple[ResponseCategory, str]


@dataclass(frozen=True)
class BaselinePeriod:
    """A baseline, and the visits that are assessed against it.

    Attributes:
        baseline_index: The baseline's index in the timeline. An earlier period may assess it too.
        baseline_reason: The text that explains why that visit is the baseline.
        assessed_indices: The indices of the visits to assess, in order.
        is_postoperative: Whether the baseline may still show the oedema of an operation.
        is_late: Whether the baseline is only the earliest scan, long after an operation.
    """

    baseline_index: int
    baseline_reason: str
    assessed_indices: Sequence[int]
    is_postoperative: bool = False
    is_late: bool = False


@dataclass(frozen=True)
class BaselinePlan:
    """The role of every visit in the assessment of one region.

    Attributes:
        periods: The baseline periods, in order.
        exclusions: By index, the visits that are not assessed. A period may name one as baseline.
        window_reasons: By index, the reason why a visit lies in the pseudoprogression window.
    """

    periods: Sequence[BaselinePeriod]
    exclusions: Mapping[int, Exclusion]
    window_reasons: Mapping[int, str]


def plan_baselines(
    visits: Sequence[Timepoint],
    treatments: Sequence[Treatment],
    region: ResponseRegion,
    unevaluable_reasons: Mapping[int, str],
    *,
    assume_radiotherapy: bool = False,
) -> BaselinePlan:
    """Decide which visits are baselines, and which visits each baseline assesses.

    Args:
        visits: The visits in time order.
        treatments: The recorded treatments, in any order.
        region: The region that is assessed.
        unevaluable_reasons: By index, the visits that cannot be measured. None is a baseline.
        assume_radiotherapy: Whether standard radiotherapy after the first operation sets the
            pseudoprogression window if none is recorded.
    """
    timeline = _TreatmentTimeline(visits, treatments, region, unevaluable_reasons)
    indices = range(len(visits))
    radiotherapy_by_visit = [timeline.find_completed_radiotherapy(index) for index in indices]
    start_indices = [
        index
        for index in indices
        if index == 0
        or index in timeline.surgery_day_by_visit
        or radiotherapy_by_visit[index] != radiotherapy_by_visit[index - 1]
    ]
    periods = []
    for bounds in itertools.pairwise([*start_indices, len(visits)]):
        if period := timeline.build_period(range(*bounds)):
            periods += timeline.split_at_therapy_lines(period)
    window_reasons = {
        index: reason
        for index in indices
        if (reason := timeline.describe_pseudoprogression_window(index))
    }
    if assume_radiotherapy and not timeline.radiotherapy:
        window_reasons = timeline.describe_assumed_window()
    return BaselinePlan(periods, timeline.exclusions, window_reasons)


class _TreatmentTimeline:
    def __init__(
        self,
        visits: Sequence[Timepoint],
        treatments: Sequence[Treatment],
        region: ResponseRegion,
        unevaluable_reasons: Mapping[int, str],
    ) -> None:
        self.visits, self.region, self.unevaluable_reasons = visits, region, unevaluable_reasons
        self.exclusions: dict[int, Exclusion] = {}
        surgeries = locate_surgeries(visits, treatments)
        self.surgery_day_by_visit = {surgery.next_visit_index: surgery.day for surgery in surgeries}
        self.recorded_surgery_indices = {s.next_visit_index for s in surgeries if s.recorded}
        self.suspected_resections = set[int]()
        for index, visit in enumerate(visits):
            last_index = max((i for i in self.surgery_day_by_visit if i <= index), default=None)
            if may_follow_resection(visits[last_index : index + 1], last_index is not None):
                self.suspected_resections.add(index)
                self.surgery_day_by_visit[index] = visit.day
        self.surgery_days = [
            treatment.day for treatment in treatments if treatment.kind == "surgery"
        ]
        self.radiotherapy = sorted(
            (treatment for treatment in treatments if treatment.kind == "radiotherapy"),
            key=get_radiotherapy_end_day,
        )
        self.therapy_lines = find_therapy_lines(treatments)

    def find_completed_radiotherapy(self, visit_index: int) -> Treatment | None:
        """Return the latest radiotherapy that certainly ended before the visit, if any."""
        earliest_day = get_day_bounds(self.visits, visit_index)[0]
        return next(
            (
                treatment
                for treatment in reversed(self.radiotherapy)
                if get_radiotherapy_end_day(treatment) < earliest_day
            ),
            None,
        )

    def build_period(self, visit_indices: range) -> BaselinePeriod | None:
        """Return the period of visits with no surgery or end of radiotherapy between them.

        The other visits are added to `exclusions`. Return None if no visit is assessable.
        """
        first_index = visit_indices[0]
        follows_surgery = first_index in self.surgery_day_by_visit
        surgery_day = start_day = self.surgery_day_by_visit.get(first_index)
        radiotherapy = self.find_completed_radiotherapy(first_index)
        if (
            radiotherapy
            and follows_surgery
            and (surgery_day is None or surgery_day > get_radiotherapy_end_day(radiotherapy))
        ):
            radiotherapy = None
        if start_day is None:
            days = (self.visits[visit_index].day for visit_index in visit_indices)
            start_day = next((day for day in days if day is not None), None)
        is_postoperative = follows_surgery or has_cavity(self.visits[first_index])
        period_exclusion = None
        if not radiotherapy:
            if not is_postoperative:
                period_exclusion = self._get_preoperative_exclusion(visit_indices, start_day)
            period_exclusion = period_exclusion or self._get_preradiotherapy_exclusion(start_day)
        for index in visit_indices:
            if exclusion := self._get_treatment_overlap_exclusion(index) or period_exclusion:
                self.exclusions[index] = exclusion
            elif reason := self.unevaluable_reasons.get(index):
                self.exclusions[index] = ResponseCategory.NOT_EVALUABLE, reason
        candidates = [index for index in visit_indices if index not in self.exclusions]
        if not candidates:
            return None
        if radiotherapy:
            return self._build_radiotherapy_period(radiotherapy, candidates)
        if first_index in self.suspected_resections:
            reason = "a new cavity and a halved volume suggest an unrecorded resection"
        elif is_postoperative:
            reason = "the first assessable scan after surgery"
        else:
            reason = "the first assessable scan; no earlier surgery or radiotherapy is known"
        period = self._make_period(candidates[0], reason, candidates[1:])
        delay_days = self._get_days_since(surgery_day, candidates[0])
        if delay_days is not None and delay_days > POST_TREATMENT_WINDOW_DAYS:
            return self._mark_late(period, f"{delay_days} days after surgery")
        if follows_surgery and first_index and first_index not in self.recorded_surgery_indices:
            gap_days = self._get_days_since(self.visits[first_index - 1].day, candidates[0])
            if gap_days is not None and gap_days > MAX_UNRECORDED_SURGERY_GAP_DAYS:
                period = self._mark_late(period, f"up to {gap_days} days after unrecorded surgery")
        return replace(period, is_postoperative=is_postoperative)

    def _build_radiotherapy_period(
        self, radiotherapy: Treatment, candidates: list[int]
    ) -> BaselinePeriod:
        end_day = get_radiotherapy_end_day(radiotherapy)
        note = _format_assumed_end_note(radiotherapy)
        delays = {index: self._get_days_since(end_day, index) for index in candidates}
        timely = [i for i, days in delays.items() if days and days <= MAX_BASELINE_DELAY_DAYS]
        if timely:
            index = next((i for i in timely if delays[i] in PREFERRED_BASELINE_DAYS), timely[0])
            position = candidates.index(index)
            exclusion = ResponseCategory.BEFORE_BASELINE, "before the post-radiotherapy baseline"
            self.exclusions |= dict.fromkeys(candidates[:position], exclusion)
            reason = f"the scan {delays[index]} days after radiotherapy{note}"
            return self._make_period(index, reason, candidates[position + 1 :])
        first_index = candidates[0]
        surgery_index = max((i for i in self.surgery_day_by_visit if i <= first_index), default=0)
        substitutes = [
            index
            for index in range(surgery_index, first_index)
            if index not in self.unevaluable_reasons
            and self.exclusions.get(index, (None,))[0] is not ResponseCategory.NOT_EVALUABLE
        ]
        if substitutes:
            reason = (
                f"the last scan before the end of radiotherapy{note}, as no assessable scan is "
                "dated within 6 weeks after it"
            )
            period = self._make_period(substitutes[-1], reason, candidates)
            follows_surgery = surgery_index in self.surgery_day_by_visit
            is_postoperative = follows_surgery or has_cavity(self.visits[period.baseline_index])
            return replace(period, is_postoperative=is_postoperative)
        reason = f"the first assessable scan after radiotherapy{note}"
        period = self._make_period(first_index, reason, candidates[1:])
        if delays[first_index] is None:
            return period
        return self._mark_late(period, f"{delays[first_index]} days after radiotherapy{note}")

    def _mark_late(self, period: BaselinePeriod, delay: str) -> BaselinePeriod:
        """Return `period`, whose baseline is late and has no earlier scan to be compared with."""
        index = period.baseline_index
        # Disease on such a scan may be residual or recurrent. A first visit only starts follow-up.
        is_late = index > 0 and self.visits[index].has_substantial_disease(self.region)
        reason = (
            f"the first assessable scan, {delay}; no earlier post-operative scan can show whether "
            "the disease has progressed, and later scans are compared with this one"
        )
        return replace(period, baseline_reason=reason, is_late=is_late)

    def split_at_therapy_lines(self, period: BaselinePeriod) -> list[BaselinePeriod]:
        """Restart `period` at the last scan before each new line of therapy."""
        periods = [period]
        for line in self.therapy_lines:
            period = periods[-1]
            bounds = {i: get_day_bounds(self.visits, i) for i in period.assessed_indices}
            before = [index for index, (_, latest) in bounds.items() if latest <= line.day]
            after = [index for index in bounds if index not in before]
            if before and after:
                reason = f"the last scan before the {line.kind} of day {line.day}"
                periods[-1:] = [
                    replace(period, assessed_indices=before),
                    self._make_period(before[-1], reason, after),
                ]
        return periods

    def _make_period(self, baseline_index: int, reason: str, indices: list[int]) -> BaselinePeriod:
        day = self.visits[baseline_index].day
        same_day = [index for index in indices if day is not None and self.visits[index].day == day]
        exclusion = ResponseCategory.NOT_EVALUABLE, "on the same day as the baseline"
        self.exclusions |= dict.fromkeys(same_day, exclusion)
        return BaselinePeriod(baseline_index, reason, [i for i in indices if i not in same_day])

    def _get_days_since(self, day: int | None, visit_index: int) -> int | None:
        visit_day = self.visits[visit_index].day
        return None if day is None or visit_day is None else visit_day - day

    def describe_assumed_window(self) -> dict[int, str]:
        """Return the window of standard radiotherapy after the first operation, by visit index."""
        first_index = min(self.surgery_day_by_visit, default=len(self.visits))
        surgery_day = self.surgery_day_by_visit.get(first_index)
        reason = "within 22 weeks of surgery, and so perhaps within 12 of unrecorded radiotherapy"
        return {
            index: reason
            for index in range(first_index, len(self.visits))
            if (days := self._get_days_since(surgery_day, index)) is not None
            and days <= ASSUMED_WINDOW_END_DAYS
        }

    def _get_preoperative_exclusion(
        self, visit_indices: range, start_day: int | None
    ) -> Exclusion | None:
        if visit_indices.stop not in self.surgery_day_by_visit:
            return None
        day = self.surgery_day_by_visit[visit_indices.stop]
        if day is None or start_day is None or day - start_day <= POST_TREATMENT_WINDOW_DAYS:
            return ResponseCategory.BEFORE_BASELINE, "before the first operation"
        return None

    def _get_preradiotherapy_exclusion(self, start_day: int | None) -> Exclusion | None:
        """Exclude the period if radiotherapy starts within 12 weeks, as part of one treatment."""
        if start_day is not None and any(
            0 <= treatment.day - start_day <= POST_TREATMENT_WINDOW_DAYS
            for treatment in self.radiotherapy
        ):
            return (
                ResponseCategory.BEFORE_BASELINE,
                "the baseline is due after radiotherapy",
            )
        return None

    def _get_treatment_overlap_exclusion(self, visit_index: int) -> Exclusion | None:
        earliest_day, latest_day = get_day_bounds(self.visits, visit_index)
        overlapping_radiotherapy = next(
            (
                treatment
                for treatment in self.radiotherapy
                if treatment.day < latest_day
                and earliest_day <= get_radiotherapy_end_day(treatment)
            ),
            None,
        )
        if self.visits[visit_index].day is not None:
            if overlapping_radiotherapy is None:
                return None
            return (
                ResponseCategory.BEFORE_BASELINE,
                f"during radiotherapy{_format_assumed_end_note(overlapping_radiotherapy)}",
            )
        later_surgery_days = [
            day for index, day in self.surgery_day_by_visit.items() if index > visit_index
        ]
        if overlapping_radiotherapy or any(
            day in later_surgery_days and day <= latest_day for day in self.surgery_days
        ):
            kind = "radiotherapy" if overlapping_radiotherapy else "surgery"
            return (
                ResponseCategory.NOT_EVALUABLE,
                f"undated, so it may lie on either side of {kind}",
            )
        return None

    def describe_pseudoprogression_window(self, visit_index: int) -> str | None:
        completed_radiotherapy = self.find_completed_radiotherapy(visit_index)
        if (
            completed_radiotherapy is None
            or get_day_bounds(self.visits, visit_index)[0]
            > get_radiotherapy_end_day(completed_radiotherapy) + POST_TREATMENT_WINDOW_DAYS
        ):
            return None
        qualifier = "undated and perhaps " if self.visits[visit_index].day is None else ""
        note = _format_assumed_end_note(completed_radiotherapy)
        return f"{qualifier}within 12 weeks of radiotherapy{note}"


def _format_assumed_end_note(radiotherapy: Treatment) -> str:
    return (
        f" (taken to end on day {get_radiotherapy_end_day(radiotherapy)})"
        if radiotherapy.end_day is None
        else ""
    )
