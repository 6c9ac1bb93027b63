"""Assess each visit's response against its baseline, and compute the time to progression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from twin.core.errors import InputError
from twin.core.surgery import locate_surgeries
from twin.core.treatment import Treatment
from twin.response.baselines import BaselinePlan, plan_baselines
from twin.response.burden import TumourBurden
from twin.response.confirmation import RESPONSE_CATEGORIES, assess_with_confirmation
from twin.response.criteria import REGION_DISPLAY_NAMES, ResponseRules
from twin.response.growth import GrowthRate, compute_growth_rates
from twin.response.tracking import VisitTrackPoints, find_new_lesions, track_lesions
from twin.response.types import (
    CRITERIA_NAMES,
    Criteria,
    MeasurementMethod,
    Response,
    ResponseCategory,
    ResponseRegion,
    Timepoint,
)

LesionTracks = Mapping[ResponseRegion, Sequence[VisitTrackPoints]]

GROWTH_RATE_REGIONS = ("enhancing", "core", "whole")


@dataclass(frozen=True)
class TimeToProgression:
    """The time from a baseline to progression or censoring.

    `end` is the first visit that shows progression or, if censored, the last one without it.
    """

    baseline: Timepoint
    end: Timepoint
    status: Literal["progressed", "preliminary", "censored"]

    @property
    def days(self) -> int | None:
        if self.baseline.day is None or self.end.day is None:
            return None
        return self.end.day - self.baseline.day

    @property
    def description(self) -> str:
        baseline_label = f"the baseline of {self.baseline.time_label}"
        if self.end is self.baseline:
            return f"no scan to assess after {baseline_label}"
        event = {
            "progressed": "progression at",
            "preliminary": "preliminary progression at",
            "censored": "no progression by",
        }[self.status]
        interval = {None: "an unknown time", 1: "1 day"}.get(self.days, f"{self.days} days")
        return f"{event} {self.end.time_label}, {interval} after {baseline_label}"


def compute_times_to_progression(
    visits: Sequence[Timepoint], responses: Sequence[Response]
) -> tuple[TimeToProgression, ...]:
    """Return one entry for each baseline, in order. `responses` is parallel to `visits`."""
    visits_by_id = {visit.id: visit for visit in visits}
    times: list[TimeToProgression] = []
    for visit, response in zip(visits, responses, strict=True):
        if response.baseline is None:
            continue
        baseline = visits_by_id[response.baseline]
        if not times or times[-1].baseline is not baseline:
            times.append(TimeToProgression(baseline, baseline, "censored"))
        if visit is not baseline and times[-1].status == "censored":
            time = TimeToProgression(baseline, visit, "censored")
            if response.category is ResponseCategory.PROGRESSION:
                time = replace(time, status="preliminary" if response.preliminary else "progressed")
            # An undated scan without progression must not replace a known censoring time.
            if time.status != "censored" or time.days is not None or not times[-1].days:
                times[-1] = time
    # Drop the baselines that were replaced before any visit was assessed against them.
    return (*(time for time in times[:-1] if time.end is not time.baseline), *times[-1:])


def assess_responses(
    visits: Sequence[Timepoint],
    treatments: Sequence[Treatment],
    lesion_tracks: LesionTracks,
    region: ResponseRegion | None,
    rules: ResponseRules,
) -> tuple[Response, ...]:
    """Return one response for each visit.

    If `region` is None, the enhancing region is assessed. The whole tumour then decides instead of
    stable disease, until the first visit with measurable enhancing disease.
    """

    def assess_region(region: ResponseRegion) -> tuple[BaselinePlan, list[Response]]:
        plan = plan_baselines(
            visits,
            treatments,
            region,
            _find_unevaluable_visits(visits, region, rules),
            assume_radiotherapy=rules.criteria == "rano-2010",
        )
        return plan, _assess_plan(visits, plan, region, lesion_tracks, rules)

    _, responses = assess_region(region or "enhancing")
    if region is None:
        whole_plan, whole_responses = assess_region("whole")
        # A decrease from a post-operative scan may be resolving oedema, which is no response.
        postoperative_ids = {
            visits[period.baseline_index].id
            for period in whole_plan.periods
            if period.is_postoperative
        }
        for index, (visit, whole) in enumerate(zip(visits, whole_responses, strict=True)):
            if visit.has_measurable_disease("enhancing"):
                break
            is_response = (
                whole.at_scan in RESPONSE_CATEGORIES
                and whole.baseline not in postoperative_ids
                and not any(v.has_substantial_disease("enhancing") for v in visits[: index + 1])
            )
            if responses[index].category is ResponseCategory.STABLE and (
                is_response or whole.at_scan is ResponseCategory.PROGRESSION
            ):
                reason = f"the tumour has never enhanced measurably; {whole.reason}"
                responses[index] = replace(whole, reason=reason, baseline=responses[index].baseline)
    return tuple(
        _report_new_lesions(response, visit, index, lesion_tracks["enhancing"][index])
        for index, (visit, response) in enumerate(zip(visits, responses, strict=True))
    )


def _find_unevaluable_visits(
    visits: Sequence[Timepoint], region: ResponseRegion, rules: ResponseRules
) -> dict[int, str]:
    reasons = {}
    for index, visit in enumerate(visits):
        if visit.volumes_ml.get(region) is None:
            reasons[index] = f"the {REGION_DISPLAY_NAMES[region]} volume is unknown"
        elif rules.measurement == "area" and visit.get_region_lesions(region) is None:
            reasons[index] = f"the {REGION_DISPLAY_NAMES[region]} diameters are unknown"
    return reasons


def _assess_plan(
    visits: Sequence[Timepoint],
    plan: BaselinePlan,
    region: ResponseRegion,
    lesion_tracks: LesionTracks,
    rules: ResponseRules,
) -> list[Response]:
    burdens = {
        index: TumourBurden(
            index,
            visit,
            region,
            volume_ml,
            lesion_tracks[region][index],
            lesion_tracks["enhancing"][index],
        )
        for index, visit in enumerate(visits)
        if (volume_ml := visit.volumes_ml.get(region)) is not None
    }
    responses = {
        index: Response(category, reason, at_scan=category)
        for index, (category, reason) in plan.exclusions.items()
    }
    for period in plan.periods:
        index, reason = period.baseline_index, period.baseline_reason
        baseline, later = burdens[index], [burdens[i] for i in period.assessed_indices]
        responses |= assess_with_confirmation(baseline, later, plan.window_reasons, rules)
        if (assessed := responses.get(index)) and assessed.baseline:
            # The progression that prompted a new treatment keeps its category.
            reason = f"{assessed.reason}; also the next baseline, as {reason}"
            responses[index] = replace(assessed, reason=reason)
            continue
        category = ResponseCategory.NOT_EVALUABLE if period.is_late else ResponseCategory.BASELINE
        responses[index] = Response(
            category,
            reason + ("" if baseline.is_measurable else _format_unmeasurable_note(region)),
            at_scan=category,
            baseline=baseline.visit.id,
            targets=baseline.targets,
            product_sum_mm2=baseline.compute_product_sum_mm2(baseline),
        )
    return [responses[index] for index in range(len(visits))]


def _report_new_lesions(
    response: Response, visit: Timepoint, visit_index: int, track_points: VisitTrackPoints
) -> Response:
    """Return `response` with every new enhancing lesion in `new_lesions` and in its reason."""
    names = response.new_lesions
    if response.baseline in (None, visit.id):
        names = tuple(find_new_lesions(track_points, visit_index - 1))
    descriptions = [
        f"{point.name} ({point.lesion.size_label})"
        for point in track_points or ()
        if point.lesion and point.name in names and f"lesion {point.name} " not in response.reason
    ]
    if not descriptions:
        return replace(response, new_lesions=names)
    noun = "lesion" if len(descriptions) == 1 else "lesions"
    reason = f"{response.reason}; new enhancing {noun} {', '.join(descriptions)}"
    return replace(response, reason=reason, new_lesions=names)


def _format_unmeasurable_note(region: ResponseRegion) -> str:
    return f"; no measurable {REGION_DISPLAY_NAMES[region]} disease"


@dataclass(frozen=True)
class FollowUp:
    """The response assessment of a patient's timeline.

    `responses`, and each region's `growth` and `lesion_tracks`, are parallel to `visits`.
    `times_to_progression` has one entry for each baseline, in order.
    """

    visits: tuple[Timepoint, ...]
    responses: tuple[Response, ...]
    growth: Mapping[str, Sequence[GrowthRate | None]]
    lesion_tracks: LesionTracks
    times_to_progression: tuple[TimeToProgression, ...]
    rules: ResponseRules

    @property
    def criteria_name(self) -> str:
        """The display name of the criteria, with the measurement method unless it is volume."""
        suffix = ", by area" if self.rules.measurement == "area" else ""
        return CRITERIA_NAMES[self.rules.criteria] + suffix


def follow_up(
    visits: Sequence[Timepoint],
    treatments: Sequence[Treatment] = (),
    *,
    region: ResponseRegion | None = None,
    criteria: Criteria = "rano-2.0",
    measurement: MeasurementMethod = "volume",
) -> FollowUp:
    """Assess response, track lesions and compute growth rates over a patient's visits.

    Args:
        visits: The visits in time order.
        treatments: The recorded treatments. Surgery, radiotherapy and a new line of therapy reset
            the baseline.
        region: The only region to assess. See `assess_responses` for the default.
        criteria: "rano-2010" also counts T2/FLAIR growth and non-measurable enhancing disease.
        measurement: "volume", or "area" for the target lesions' summed diameter products.

    Raises:
        InputError: If the dated visits are out of order, or an option has an unknown value.
    """
    days = [visit.day for visit in visits if visit.day is not None]
    if days != sorted(days):
        raise InputError(f"Visits on days {days} are not in time order. Sort them.")
    if region not in (None, *get_args(ResponseRegion)):
        raise InputError(f"region must be enhancing or whole; got {region!r}.")
    if criteria not in CRITERIA_NAMES:
        raise InputError(f"criteria must be rano-2.0 or rano-2010; got {criteria!r}.")
    if measurement not in get_args(MeasurementMethod):
        raise InputError(f"measurement must be volume or area; got {measurement!r}.")
    rules = ResponseRules(criteria, measurement)
    visits = _number_same_day_visits(visits)
    lesion_tracks = {
        region_name: track_lesions(visits, region_name) for region_name in get_args(ResponseRegion)
    }
    responses = assess_responses(visits, treatments, lesion_tracks, region, rules)
    postoperative_indices = {
        operation.next_visit_index for operation in locate_surgeries(visits, treatments)
    }
    growth = {
        region_name: compute_growth_rates(
            visits, [visit.volumes_ml.get(region_name) for visit in visits], postoperative_indices
        )
        for region_name in GROWTH_RATE_REGIONS
    }
    times = compute_times_to_progression(visits, responses)
    return FollowUp(visits, responses, growth, lesion_tracks, times, rules)


def _number_same_day_visits(visits: Sequence[Timepoint]) -> tuple[Timepoint, ...]:
    days = [visit.day for visit in visits]
    return tuple(
        replace(visit, turn=days[: index + 1].count(visit.day))
        if days.count(visit.day) > 1
        else visit
        for index, visit in enumerate(visits)
    )
