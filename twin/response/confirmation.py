"""Confirm or withdraw a progression, and confirm a response, from later visits."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from twin.core.thresholds import PROGRESSION_VOLUME_RATIO, meets_threshold
from twin.response.burden import TumourBurden
from twin.response.criteria import (
    PROGRESSION_RATIOS,
    ResponseRules,
    classify_response,
    find_progression_evidence,
)
from twin.response.types import Response, ResponseCategory

CONFIRMATION_DAYS = 28
# From the best response to the least.
RESPONSE_CATEGORIES = (ResponseCategory.COMPLETE, ResponseCategory.PARTIAL, ResponseCategory.MINOR)


def assess_with_confirmation(
    baseline: TumourBurden,
    burdens: Sequence[TumourBurden],
    window_reasons: Mapping[int, str],
    rules: ResponseRules,
) -> dict[int, Response]:
    """Return the response at each visit after the baseline, keyed by visit index.

    Args:
        baseline: The tumour burden at the baseline.
        burdens: The tumour burden at each later assessable visit, in order.
        window_reasons: For each visit index in the pseudoprogression window, the reason why
            progression needs confirmation.
        rules: The criteria and the measurement method.
    """
    assess = _assess_rano_2010 if rules.criteria == "rano-2010" else _confirm_progression
    responses = assess(baseline, burdens, window_reasons, rules)
    for category in RESPONSE_CATEGORIES:
        _confirm_responses(responses, burdens, category)
    return responses


def _confirm_progression(
    baseline: TumourBurden,
    burdens: Sequence[TumourBurden],
    window_reasons: Mapping[int, str],
    rules: ResponseRules,
) -> dict[int, Response]:
    responses: dict[int, Response] = {}
    history, pending, is_confirmed = [baseline], list[TumourBurden](), False

    def resolve_pending(note: str, category: ResponseCategory) -> None:
        for burden in pending:
            index = burden.visit_index
            window_reason = window_reasons.get(index, "within 4 weeks of a preliminary progression")
            reason = f"{responses[index].reason}; {window_reason}, {note}"
            responses[index] = replace(responses[index], category=category, reason=reason)
        pending.clear()

    for current in burdens:
        response = classify_response(current, baseline, _exclude_same_day(history, current), rules)
        time_label = current.visit.time_label
        if pending and _get_interval_days(pending[-1], current) != 0:
            interval_days = _get_interval_days(pending[0], current)
            is_due = (
                current.visit_index not in window_reasons
                if interval_days is None
                else interval_days >= CONFIRMATION_DAYS
            )
            peak = max(pending, key=lambda burden: rules.get_size(burden, baseline))
            flare = peak if _has_receded(current, baseline, peak, rules) else pending[0]
            if response.category is not ResponseCategory.PROGRESSION:
                note = f"and it had receded by {time_label}"
                resolve_pending(note, ResponseCategory.PSEUDOPROGRESSION)
            elif is_due and _has_grown_further(current, baseline, flare, rules):
                note = f"and confirmed by further growth on {time_label}"
                resolve_pending(note, ResponseCategory.PROGRESSION)
                is_confirmed = True
            elif is_due:
                # The flare replaces the nadir, or its stable remainder would be progression again.
                history = [flare]
                response = classify_response(current, baseline, history, rules)
                note = f"and it was stable or smaller on {time_label}"
                resolve_pending(note, ResponseCategory.PSEUDOPROGRESSION)
        if response.category is not ResponseCategory.PROGRESSION:
            is_confirmed = False
        elif pending or (current.visit_index in window_reasons and not is_confirmed):
            pending.append(current)
        responses[current.visit_index] = response
        history.append(current)
    for burden in pending:
        responses[burden.visit_index] = replace(responses[burden.visit_index], preliminary=True)
    resolve_pending("so preliminary", ResponseCategory.PROGRESSION)
    return responses


def _has_receded(
    current: TumourBurden, baseline: TumourBurden, peak: TumourBurden, rules: ResponseRules
) -> bool:
    """Return whether the size at `peak` exceeds that at `current` by the progression ratio."""
    threshold = PROGRESSION_RATIOS[rules.measurement] * rules.get_size(current, baseline)
    return meets_threshold(rules.get_size(peak, baseline), threshold)


def _has_grown_further(
    current: TumourBurden, baseline: TumourBurden, flare: TumourBurden, rules: ResponseRules
) -> bool:
    """Return whether `current` is progression over `flare`, in total or in one new lesion."""
    new_names = current.find_new_lesions(baseline)
    return bool(find_progression_evidence(current, baseline, [flare], rules)) or any(
        meets_threshold(
            lesion.volume_ml,
            PROGRESSION_VOLUME_RATIO * sum(x.volume_ml for x in flare.find_ancestors(point)),
        )
        for point, lesion in current.present_lesions
        if point.name in new_names and lesion.measurable
    )


def _assess_rano_2010(
    baseline: TumourBurden,
    burdens: Sequence[TumourBurden],
    window_reasons: Mapping[int, str],
    rules: ResponseRules,
) -> dict[int, Response]:
    """Assess without confirmation scans: growth within the window is not progression.

    Therapy usually changes at progression. A response from the last scan with progression
    therefore makes that scan the baseline, even if no new line of therapy is recorded.
    """
    responses: dict[int, Response] = {}
    history, progressed = [baseline], None
    for current in burdens:
        if progressed and _get_interval_days(progressed, current) != 0:
            trial = classify_response(current, progressed, [progressed], rules)
            if trial.category in RESPONSE_CATEGORIES:
                baseline, history = progressed, [progressed]
        response = classify_response(current, baseline, _exclude_same_day(history, current), rules)
        if response.category is ResponseCategory.PROGRESSION and (
            window_reason := window_reasons.get(current.visit_index)
        ):
            response = replace(
                response,
                category=ResponseCategory.STABLE,
                at_scan=ResponseCategory.STABLE,
                reason=f"{response.reason}; {window_reason}, so not yet progression",
            )
        progressed = current if response.category is ResponseCategory.PROGRESSION else None
        responses[current.visit_index] = response
        history.append(current)
    return responses


def _exclude_same_day(history: list[TumourBurden], current: TumourBurden) -> list[TumourBurden]:
    """Return the nadir candidates. Two scans of one day differ only by measurement error."""
    return [burden for burden in history if _get_interval_days(burden, current) != 0] or history


def _confirm_responses(
    responses: dict[int, Response],
    burdens: Sequence[TumourBurden],
    category_to_confirm: ResponseCategory,
) -> None:
    """Confirm a response in place if it, or a better one, is held for four weeks.

    One that ends sooner is downgraded by a level, which the next call confirms in turn.
    """
    level_count = RESPONSE_CATEGORIES.index(category_to_confirm) + 1
    sustaining_categories = RESPONSE_CATEGORIES[:level_count]
    fallback_category = (*RESPONSE_CATEGORIES, ResponseCategory.STABLE)[level_count]
    runs = [
        list(run)
        for _, run in itertools.groupby(
            burdens, lambda burden: responses[burden.visit_index].at_scan in sustaining_categories
        )
    ]
    for run, next_run in itertools.zip_longest(runs, runs[1:]):
        days = [burden.visit.day for burden in run if burden.visit.day is not None]
        for visit_index in (
            burden.visit_index
            for burden in run
            if responses[burden.visit_index].category is category_to_confirm
        ):
            response = responses[visit_index]
            if days and days[-1] - days[0] >= CONFIRMATION_DAYS:
                note = f"held from day {days[0]} to day {days[-1]}"
            elif next_run:
                note = f"no {category_to_confirm}, as it was not seen to hold for 4 weeks"
                response = replace(response, category=fallback_category)
                if fallback_category is ResponseCategory.MINOR and not any(
                    responses[burden.visit_index].at_scan is fallback_category
                    for burden in next_run[:1]
                ):
                    response = replace(response, category=ResponseCategory.STABLE)
            else:
                note = "not yet seen to hold for 4 weeks, so preliminary"
                response = replace(response, preliminary=True)
            responses[visit_index] = replace(response, reason=f"{response.reason}; {note}")


def _get_interval_days(earlier: TumourBurden, later: TumourBurden) -> int | None:
    earlier_day, later_day = earlier.visit.day, later.visit.day
    return None if earlier_day is None or later_day is None else later_day - earlier_day
