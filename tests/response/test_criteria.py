"""Tests of the response criteria on volumes, without lesion measurements."""

import math
import random
from dataclasses import replace

import pytest

from twin.core import InputError, Treatment
from twin.response import ResponseCategory, Timepoint, follow_up

CODES = {
    ResponseCategory.BEFORE_BASELINE: "-",
    ResponseCategory.BASELINE: "B",
    ResponseCategory.COMPLETE: "CR",
    ResponseCategory.PARTIAL: "PR",
    ResponseCategory.MINOR: "MR",
    ResponseCategory.STABLE: "SD",
    ResponseCategory.PROGRESSION: "PD",
    ResponseCategory.PSEUDOPROGRESSION: "PsP",
    ResponseCategory.NOT_EVALUABLE: "NE",
}
RADIOTHERAPY = [Treatment("radiotherapy", -50, -10)]  # twelve weeks end on day 74
STUPP = [Treatment("surgery", 0), Treatment("radiotherapy", 28, 70)]


def parse_visits(text):
    """Parse day:enhancing[:cavity[:whole]] tokens. ? is unknown; a final ! sets after_surgery."""
    visits = []
    for index, token in enumerate(text.split()):
        day, *volumes = (
            None if field == "?" else float(field) for field in token.rstrip("!").split(":")
        )
        volumes_ml = dict(zip(("enhancing", "cavity", "whole"), volumes, strict=False))
        day = None if day is None else int(day)
        visits.append(Timepoint(f"v{index}", day, volumes_ml, after_surgery=token.endswith("!")))
    return visits


def format_category_codes(result):
    return " ".join(
        CODES[response.category] + "?" * response.preliminary for response in result.responses
    )


def make_surgeries(*days):
    return [Treatment("surgery", day) for day in days]


CASES = {
    "no visits": ("", [], ""),
    "just under +40%": ("0:3.5 60:4.89", [], "B SD"),
    "exactly +40%": ("0:3.5 60:4.9", [], "B PD"),
    "over the nadir, under the baseline": ("0:10 60:5 120:7", [], "B SD PD"),
    "progression is tested first": ("0:10 60:1 120:2", [], "B SD PD"),
    "just short of -65%": ("0:10 60:3.51", [], "B SD"),
    "exactly -65%": ("0:10 60:3.5", [], "B PR?"),
    "response held": ("0:10 60:3 88:3", [], "B PR PR"),
    "response seen for 27 days": ("0:10 60:3 87:3", [], "B PR? PR?"),
    "response lost": ("0:10 60:3 120:4", [], "B SD SD"),
    "response held past an unevaluable visit": ("0:10 60:3 80:? 100:3", [], "B PR NE PR"),
    "complete": ("0:10 60:0 120:0.01", [], "B CR CR"),
    "complete, only partial held": ("0:10 60:0 120:0.2", [], "B PR PR"),
    "partial, then complete": ("0:10 60:2 120:0", [], "B PR CR?"),
    "relapse": ("0:10 60:0 120:0 180:1", [], "B CR CR PD"),
    "nothing measurable": ("0:0.3 60:0 120:0", [], "B SD SD"),
    "a tiny lesion grows a hundredfold": ("0:0.005 60:0.5", [], "B SD"),
    "a tiny lesion becomes measurable": ("0:0.005 60:3.6", [], "B PD"),
    "barely across the measurable threshold": ("0:0.5 60:0.55", [], "B SD"),
    "unknown is no nadir": ("0:10 60:? 120:10", [], "B NE SD"),
    "unknown is no baseline": ("0:? 60:10 120:10", [], "NE B SD"),
    "same day as the baseline": ("0:10 0:20 60:10", [], "B NE SD"),
    "same day is no nadir": ("0:10 60:6 60:9", [], "B SD SD"),
    "same day confirms no response": ("0:10 60:3 60:3", [], "B PR? PR?"),
    "undated": ("?:10 ?:3 ?:3", [], "B PR? PR?"),
    "undated progression": ("?:10 ?:20", [], "B PD"),
    "undated, perhaps early": ("0:10 ?:20", RADIOTHERAPY, "B PD?"),
    "undated, surely late": ("0:10 90:10 ?:20", RADIOTHERAPY, "B SD PD"),
    "undated, near surgery": ("0:10:5 ?:1:5 180:1:9", make_surgeries(100), "B NE B"),
    "undated, with its cavity": ("0:10:0 ?:1:9! 200:1:9!", make_surgeries(5), "- B SD"),
    "undated, near radiotherapy": ("2:5 ?:9 100:5", STUPP, "- NE B"),
    "standard care": ("-3:30 2:1! 21:4 50:6 98:3 190:3", STUPP, "- - - - B SD"),
    "radiotherapy still running": ("2:1 50:6", STUPP, "- -"),
    "no end day": ("40:1 70:6 71:3", [Treatment("radiotherapy", 28)], "- - B"),
    "late radiotherapy": (
        "2:1 200:3 230:4 270:2",
        [*make_surgeries(0), Treatment("radiotherapy", 200, 240)],
        "B PD - B",
    ),
    "chemotherapy from the baseline": ("0:5 60:8", [Treatment("chemotherapy", 30)], "B PD"),
    "second operation": ("2:1 100:5 130:0.6! 200:0.7", make_surgeries(0, 120), "B PD B SD"),
    "a cavity shows an operation": ("0:30:0 9:1:20! 100:1:20", [], "- B SD"),
    "an old cavity is not pre-operative": ("0:1:9 50:5:9 60:1:20!", [], "B PD B"),
    "a wider cavity hides no progression": ("0:2:9 200:8:12!", [], "B PD"),
    "unless an operation is recorded": ("0:2:9 200:8:12!", make_surgeries(190), "B B"),
    "watched before surgery": ("0:1 200:5 220:0!", make_surgeries(210), "B PD B"),
    "scan on the day, before": ("0:30:0 60:1:9! 120:1:9", make_surgeries(0), "- B SD"),
    "scan on the day, after": ("-5:30:0 0:1:9! 60:1:9!", make_surgeries(0), "- B SD"),
    "two scans on the day": ("0:30 0:1! 60:1!", make_surgeries(0), "- B SD"),
    "last day of the twelve weeks": ("0:5 74:8", RADIOTHERAPY, "B PD?"),
    "past the twelve weeks": ("0:5 75:8", RADIOTHERAPY, "B PD"),
    "confirmed by further growth": ("0:5 30:8 58:11.2", RADIOTHERAPY, "B PD PD"),
    "a stable flare": ("0:5 30:8 58:9 120:11.2", RADIOTHERAPY, "B PsP SD PD"),
    "a slightly smaller flare": ("0:5 30:8 65:7.2 130:5", RADIOTHERAPY, "B PsP SD SD"),
    "too soon, though past the window": ("0:5 70:8 80:8 110:8", RADIOTHERAPY, "B PsP PsP SD"),
    "baseline at four weeks": ("2:1 73:2 98:4 190:4", STUPP, "- - B SD"),
    "baseline at six weeks": ("2:1 112:4", STUPP, "- B"),
    "late scan, in the window": ("2:1 113:4", STUPP, "B PD?"),
    "late scan": ("-3:40 2:0 20:0 262:30", STUPP, "- - B PD"),
    "late scan, unevaluable baseline": ("2:1 20:? 98:? 262:30", STUPP, "B - NE PD"),
    "late scan, nothing since surgery": ("-3:40 262:9 330:20", STUPP, "- NE PD"),
    "late scan, no radiotherapy": ("-3:40 262:9", make_surgeries(0), "- NE"),
    "late scan without disease": ("-3:40 262:0 330:20", STUPP, "- B PD"),
    "late first visit": ("262:9 330:20", STUPP, "B PD"),
    "late scan after reirradiation": (
        "0:1 200:3 400:3",
        [Treatment("radiotherapy", 210, 220)],
        "B PD SD",
    ),
    "new line, response": ("0:2 90:10 150:3", [Treatment("antiangiogenic", 90)], "B PD PR?"),
    "new line, new nadir": ("0:2 90:10 150:11", [Treatment("chemotherapy", 95)], "B PD SD"),
    "new line, unevaluable last scan": (
        "0:2 90:10 94:? 150:11",
        [Treatment("chemotherapy", 95)],
        "B PD NE SD",
    ),
    "another drug is a new line": (
        "0:2 60:10 120:11",
        [
            Treatment("chemotherapy", 1, 50, "temozolomide"),
            Treatment("chemotherapy", 65, 99, "CCNU"),
        ],
        "B PD SD",
    ),
    "a cycle is no new line": (
        "0:10 30:13 60:16",
        [Treatment("chemotherapy", 28 * n - 25, note=f"TMZ cycle {n}") for n in (1, 2, 3)],
        "B SD PD",
    ),
    "a drug's alias or a remark is no new line": (
        "0:10 30:13 60:16",
        [
            Treatment("chemotherapy", 3, note="temozolomide"),
            Treatment("chemotherapy", 31, note="TMZ, reduced for thrombocytopenia"),
        ],
        "B SD PD",
    ),
    "an added drug is a new line": (
        "0:10 30:13 60:16",
        [
            Treatment("chemotherapy", 3, note="TMZ"),
            Treatment("chemotherapy", 31, note="TMZ and regorafenib"),
        ],
        "B SD SD",
    ),
    "late scan, unrecorded surgery": ("0:30:0 262:25:9! 330:40:9", [], "B NE PD"),
    "late scan without disease, unrecorded surgery": ("0:30:0 262:0:9!", [], "B B"),
    "a flare recedes from a later peak": ("0:5 30:8 44:20 70:12", RADIOTHERAPY, "B PsP PsP SD"),
    "growth persists after a later peak": ("0:5 30:8 44:20 70:19", RADIOTHERAPY, "B PD PD PD"),
    "adjuvant therapy is no new line": (
        "98:10 120:13 200:16",
        [*STUPP, Treatment("chemotherapy", 125)],
        "B SD PD",
    ),
    "steroids are no new line": ("0:10 30:13 60:16", [Treatment("steroids", 40)], "B SD PD"),
    "a first cavity after labels without one": ("0:30:? 60:2:15 180:2:15", [], "- B SD"),
    "a resection behind an unevaluable visit": ("0:30:0 9:?:? 60:2:15", [], "- - B"),
    "a second one behind it": ("0:30:5 100:?:? 160:2:30", [], "B NE B"),
    "an old cavity behind it": ("0:30:5 100:?:? 160:2:5", [], "B NE PR?"),
    "under 5 mm of growth to measurable": ("0:0.3 60:0.7", [], "B SD"),
    "growth once measurable": ("0:0.4 60:0.6 120:0.9", [], "B SD PD"),
    "one scan on either side of surgery": (
        "0:3 0:2 60:2",
        [Treatment("surgery", 0, same_day_scan="between")],
        "- B SD",
    ),
    "too soon to confirm": ("0:5 30:8 57:9", RADIOTHERAPY, "B PD? PD?"),
    "an unevaluable visit confirms nothing": ("0:5 30:8 120:?", RADIOTHERAPY, "B PD? NE"),
    "an operation confirms nothing": ("0:5 30:8 120:9!", RADIOTHERAPY, "B PD? B"),
    "withdrawn": ("0:5 30:8 120:6", RADIOTHERAPY, "B PsP SD"),
    "not withdrawn on the same day": ("0:5 30:8 30:6", RADIOTHERAPY, "B PD? SD"),
    "a flare recedes": ("0:5 30:15 120:9 180:9 240:13", RADIOTHERAPY, "B PsP SD SD PD"),
    "no enhancement, growing": ("0:0:0:20 200:0:0:24 400:0:0:30", [], "B SD PD"),
    "no enhancement, shrinking": ("0:0:0:20 200:0:0:2", [], "B PR?"),
    "minor response": ("0:0:0:20 60:0:0:12 120:0:0:12", [], "B MR MR"),
    "just short of a minor response": ("0:0:0:20 60:0:0:12.1", [], "B SD"),
    "partial, only minor held": ("0:0:0:20 60:0:0:7 120:0:0:9", [], "B MR MR"),
    "no minor response with enhancement": ("0:5:0:20 60:3:0:12", [], "B SD"),
    "post-operative oedema resolves": ("2:0:?:40 90:0:?:5", make_surgeries(0), "B SD"),
    "oedema around an enhancing tumour": ("0:5:0:20 200:5:0:60", [], "B SD"),
    "oedema after a complete resection": (
        "-2:9:0:40 2:0:9:10! 99:0:9:30",
        make_surgeries(0),
        "- B SD",
    ),
}


@pytest.mark.parametrize(("text", "treatments", "expected"), CASES.values(), ids=CASES)
def test_follow_up_assigns_expected_categories(text, treatments, expected):
    assert format_category_codes(follow_up(parse_visits(text), treatments)) == expected


@pytest.mark.parametrize(
    ("text", "treatments", "default", "expected"),
    [
        ("0:5:0:20 200:5:0:60", [], "B SD", "B PD"),
        ("0:5:0:20 200:5:0:25", [], "B SD", "B SD"),
        ("0:5:0:6 200:5:0:9", [], "B SD", "B SD"),
        ("0:0 200:0.3", [], "B SD", "B PD"),
        ("0:5 30:8 120:8", RADIOTHERAPY, "B PsP SD", "B SD PD"),
        ("2:1 154:8 155:8", make_surgeries(0), "B PD PD", "B SD PD"),
        ("0:1 90:10 180:3", [], "B PD PD", "B PD PR?"),
    ],
)
def test_rano_2010_differs_from_default_criteria(text, treatments, default, expected):
    visits = parse_visits(text)
    assert format_category_codes(follow_up(visits, treatments)) == default
    assert format_category_codes(follow_up(visits, treatments, criteria="rano-2010")) == expected


def test_area_is_not_evaluable_without_diameters():
    assert format_category_codes(follow_up(parse_visits("0:1 9:5"), measurement="area")) == "NE NE"


def test_each_line_of_therapy_has_a_time_to_progression():
    result = follow_up(parse_visits("0:2 90:10 150:9 210:20"), [Treatment("chemotherapy", 95)])
    assert [(time.baseline.day, time.days) for time in result.times_to_progression] == [
        (0, 90),
        (90, 120),
    ]


def test_reason_names_substitute_baseline():
    baseline, late = follow_up(parse_visits("20:0 262:30"), STUPP).responses
    assert "no assessable scan is dated within 6 weeks after it" in baseline.reason
    assert late.baseline == "v0"


def test_region_selects_whole_tumour_assessment():
    assert (
        format_category_codes(
            follow_up(parse_visits("0:?:0:20 60:?:0:5 120:?:0:5"), region="whole")
        )
        == "B PR PR"
    )


def test_reason_states_change_and_radiotherapy_window():
    def get_last_reason(text, *treatments):
        return follow_up(parse_visits(text), treatments).responses[-1].reason

    assert get_last_reason("140:5 190:8.1", Treatment("radiotherapy", 80, 120)) == (
        "enhancing volume +62% over the nadir of day 140; within 12 weeks of radiotherapy, "
        "so preliminary"
    )
    assert "%" not in get_last_reason("0:0.005 60:3.6")
    assert "taken to end on day 42" in get_last_reason("50:1", Treatment("radiotherapy", 0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0:5", [(0, "censored")]),
        ("0:5 90:5 180:? ?:5", [(90, "censored")]),
        ("0:5 30:8", [(30, "preliminary")]),
        ("0:5 30:8 120:12", [(30, "progressed")]),
        ("0:5 30:8 120:5 200:9", [(200, "progressed")]),
        ("0:5 90:5 ?:9", [(None, "progressed")]),
        ("0:5 90:9 100:1! 160:1", [(90, "progressed"), (60, "censored")]),
        ("0:5 100:1! 160:1", [(60, "censored")]),
    ],
)
def test_time_to_progression_has_expected_days_and_status(text, expected):
    times = follow_up(parse_visits(text), RADIOTHERAPY).times_to_progression
    assert [(time.days, time.status) for time in times] == expected


def test_time_to_progression_description():
    (time,) = follow_up(parse_visits("10:5 100:9")).times_to_progression
    assert time.description == "progression at day 100, 90 days after the baseline of day 10"


def test_growth_rate_recovers_exponential():
    text = " ".join(f"{day}:{2 ** (day / 45)}" for day in (0, 30, 100))
    first, *rest = follow_up(parse_visits(text)).growth["enhancing"]
    assert first is None
    assert [growth.doubling_days for growth in rest] == pytest.approx([45, 45])
    assert rest[0].rate_per_day == pytest.approx(math.log(2) / 45)


def test_growth_rate_is_none_without_valid_reference():
    growth = follow_up(parse_visits("0:8 0:8 20:? ?:3 40:4 50:1! 60:0 70:2 80:2")).growth[
        "enhancing"
    ]
    assert [rate and rate.reference_visit_id for rate in growth] == [
        None,
        None,
        None,
        None,
        "v1",
        None,
        "v5",
        "v6",
        "v7",
    ]
    assert (growth[4].doubling_days, growth[4].halving_days) == (None, pytest.approx(40))
    assert (growth[7].ml_per_day, growth[7].rate_per_day) == (0.2, None)
    assert (growth[8].doubling_days, growth[8].halving_days) == (None, None)


def test_follow_up_rejects_unordered_visits_and_unknown_region():
    with pytest.raises(InputError, match="time order"):
        follow_up(parse_visits("60:1 0:1"))
    with pytest.raises(InputError, match="enhancing or whole"):
        follow_up([], region="cavity")
    with pytest.raises(InputError, match="criteria must be"):
        follow_up([], criteria="recist")
    with pytest.raises(InputError, match="volume or area"):
        follow_up([], measurement="diameter")


def make_random_patient(seed):
    rng, day, tokens = random.Random(seed), 0, []
    is_non_enhancing = rng.random() < 0.2
    for _ in range(rng.randint(1, 10)):
        day += rng.choice([0, 10, 30, 90])
        volume = rng.choice(["?", 0, 0.2, *(round(rng.lognormvariate(1, 1), 2) for _ in "12345")])
        volume = 0 if is_non_enhancing else volume
        day_token = "?" if rng.random() < 0.1 else day
        tokens.append(f"{day_token}:{volume}:?:{rng.uniform(10, 40)}" + "!" * (rng.random() < 0.1))
    kinds = rng.choices(["surgery", "radiotherapy", "chemotherapy"], k=rng.randint(0, 3))
    return parse_visits(" ".join(tokens)), [
        Treatment(kind, rng.randint(-60, 200)) for kind in kinds
    ]


def test_responses_are_invariant_to_treatment_order_and_time_shift():
    observed_categories = set()
    for seed in range(500):
        series, treatments = make_random_patient(seed)
        result = follow_up(series, treatments)
        assert follow_up(series, treatments[::-1]).responses == result.responses
        shifted_visits = [replace(v, day=None if v.day is None else v.day + 1000) for v in series]
        shifted_treatments = [
            replace(treatment, day=treatment.day + 1000) for treatment in treatments
        ]
        assert format_category_codes(
            follow_up(shifted_visits, shifted_treatments)
        ) == format_category_codes(result)
        for visit, response in zip(series, result.responses, strict=True):
            observed_categories.add(response.category)
            if visit.volumes_ml["enhancing"] is None:
                assert response.category in (
                    ResponseCategory.NOT_EVALUABLE,
                    ResponseCategory.BEFORE_BASELINE,
                )
        assert all(time.days is None or time.days >= 0 for time in result.times_to_progression)
    assert observed_categories == set(ResponseCategory)


def test_later_visit_does_not_change_confirmed_responses():
    for seed in range(300):
        series, treatments = make_random_patient(seed)
        series = [replace(v, after_surgery=False) for v in series if v.day is not None]
        treatments = [treatment for treatment in treatments if treatment.kind == "radiotherapy"]
        before, after = (follow_up(s, treatments).responses for s in (series[:-1], series))
        for previous, current in zip(before, after, strict=False):
            if ResponseCategory.BEFORE_BASELINE in (previous.category, current.category):
                continue  # A later scan decides which scan around radiotherapy is the baseline.
            assert previous.at_scan == current.at_scan
            assert previous.preliminary or (previous.category, False) == (
                current.category,
                current.preliminary,
            )


def test_untreated_progression_matches_nadir_ratio_oracle():
    rng = random.Random(0)
    for _ in range(200):
        volumes = [1 + rng.lognormvariate(1, 0.6) for _ in range(6)]
        result = follow_up(
            parse_visits(" ".join(f"{60 * index}:{v}" for index, v in enumerate(volumes)))
        )
        expected = [volumes[index] >= 1.4 * min(volumes[:index]) for index in range(1, 6)]
        assert [
            response.category is ResponseCategory.PROGRESSION for response in result.responses[1:]
        ] == expected
