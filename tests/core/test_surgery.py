"""The surgery rule on days and volumes."""

import random
from dataclasses import replace

import pytest

from twin.core import InputError, Treatment
from twin.core.surgery import flag_postoperative_visits, locate_surgeries
from twin.core.volume_series import Measurement, VolumeSeries


def parse_visits(text):
    """Parse day:enhancing:cavity tokens; ? is unknown, and a final ! sets the stored flag."""
    visits = []
    for token in text.split():
        day, enhancing, cavity = (
            None if p == "?" else int(p) for p in token.rstrip("!").split(":")
        )
        visits.append(Measurement(day, {"enhancing": enhancing, "cavity": cavity}, "!" in token))
    return tuple(visits)


@pytest.mark.parametrize(
    ("text", "stated", "expected_timing", "expected_index"),
    [
        ("7:30:0", None, "preoperative", 1),
        ("7:1:9", None, "postoperative", 0),
        ("7:30:?", None, "unclear", 1),
        ("0:30:? 7:15:?", None, "postoperative", 1),
        ("0:30:? 7:16:?", None, "unclear", 2),
        ("0:0:? 7:0:?", None, "unclear", 2),
        ("0:30:0 7:1:0", None, "unclear", 2),
        ("0:30:0 7:28:5", None, "postoperative", 1),
        ("0:30:9 7:31:9", None, "preoperative", 2),
        ("0:30:9 7:1:9", None, "postoperative", 1),
        ("0:2:9 7:8:12", None, "preoperative", 2),
        ("7:30:? 7:1:? 7:1:?", None, "postoperative", 1),
        ("7:30:?", "postoperative", "postoperative", 0),
        ("0:30:0 7:1:9!", "preoperative", "preoperative", 2),
        ("0:30:? 9:1:?", "preoperative", None, 1),
    ],
)
def test_scan_on_surgery_day_is_classified(text, stated, expected_timing, expected_index):
    surgery = Treatment("surgery", 7, same_day_scan=stated)
    (operation,) = locate_surgeries(parse_visits(text), [surgery])
    assert operation.same_day_scan == expected_timing
    assert operation.next_visit_index == expected_index


def test_cavity_does_not_decide_when_an_earlier_operation_explains_it():
    surgeries = [Treatment("surgery", -200), Treatment("surgery", 7)]
    assert locate_surgeries(parse_visits("7:30:9"), surgeries)[1].same_day_scan == "unclear"


@pytest.mark.parametrize(("cavity_ml", "expected"), [(12, False), (30, True)])
def test_flag_after_postoperative_scan_needs_a_much_larger_cavity(cavity_ml, expected):
    visits = parse_visits(f"7:1:9 100:1:{cavity_ml}!")
    assert flag_postoperative_visits(visits, [Treatment("surgery", 7)]) == [False, expected]


def test_rule_is_idempotent_and_ignores_later_visits():
    for seed in range(500):
        rng = random.Random(seed)
        visits = parse_visits(
            " ".join(
                f"{day}:{rng.choice('?0149')}:{rng.choice('?0149')}{rng.choice(['', '!'])}"
                for day in sorted(rng.choices(range(6), k=5))
            )
        )
        surgeries = [Treatment("surgery", day) for day in rng.sample(range(6), 2)]
        flags = flag_postoperative_visits(visits, surgeries)
        decided = [replace(v, after_surgery=flag) for v, flag in zip(visits, flags, strict=True)]
        assert flag_postoperative_visits(decided, surgeries) == flags
        assert flag_postoperative_visits(visits[:3], surgeries) == flags[:3]


@pytest.mark.parametrize(("target", "expected"), [("60:31:0", []), ("60:1:9", [60])])
def test_pair_assumes_resection_only_for_a_postoperative_target(target, expected):
    series = VolumeSeries(parse_visits(f"0:30:0 {target}"), (Treatment("surgery", 60),))
    ((history, _, _),) = series.iterate_visit_pairs()
    assert history.get_days_until_surgeries() == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [("surgery", "after", "must be preoperative"), ("steroids", "preoperative", "only to surgery")],
)
def test_invalid_same_day_scan_raises(kind, value, message):
    with pytest.raises(InputError, match=message):
        Treatment(kind, 0, same_day_scan=value)
