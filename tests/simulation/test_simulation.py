from itertools import pairwise
from typing import get_args

import nibabel
import numpy as np
import pytest
from phantoms import make_lesion_labels, save_nifti, write_session

from twin.cohort.layouts import read_cohort
from twin.core import SEQUENCES, InputError
from twin.engine.ingest.pipeline import read_session
from twin.simulation.cohort import simulate_cohort
from twin.simulation.disease_course import (
    DiseaseCourse,
    DiseaseEvent,
    DiseaseStage,
    sample_disease_course,
)
from twin.simulation.series import write_simulated_sessions
from twin.simulation.template import build_template_anatomy


def test_sampled_courses_match_real_follow_up_statistics():
    rng = np.random.default_rng(0)
    courses = [sample_disease_course(DiseaseStage(0, 25, 50), 6, rng).stages for _ in range(1500)]
    pairs = [pair for stages in courses for pair in pairwise(stages[1:])]
    intervals = [b.day - a.day for a, b in pairs]
    assert np.percentile(intervals, (25, 50, 75)) == pytest.approx((48, 77, 103), rel=0.05)
    ratios = [b.core_ml / a.core_ml for a, b in pairs if a.core_ml and 60 <= b.day - a.day <= 120]
    assert np.percentile(ratios, (25, 50, 75, 95)) == pytest.approx(
        (0.4, 1.12, 1.99, 6.07), rel=0.2
    )
    assert np.percentile(ratios, 5) == pytest.approx(0.04, abs=0.02)
    assert np.mean([b.core_ml == 0 for _, b in pairs]) == pytest.approx(0.08, abs=0.03)
    changes = np.diff([[np.log(s.core_ml + 0.5) for s in stages[1:]] for stages in courses])
    correlation = np.corrcoef(changes[:, :-1].ravel(), changes[:, 1:].ravel())[0, 1]
    assert correlation == pytest.approx(-0.22, abs=0.06)


def test_every_event_kind_occurs_and_is_consistent_with_treatments():
    rng = np.random.default_rng(0)
    events = set()
    for course in (sample_disease_course(DiseaseStage(0, 25, 50), 6, rng) for _ in range(300)):
        for previous, stage in pairwise(course.stages):
            started_kinds = {t.kind for t in course.treatments if previous.day < t.day <= stage.day}
            events.add(stage.event if stage.core_ml + stage.flair_ml else "empty")
            assert (stage.event == "resection") == ("surgery" in started_kinds)
            if stage.event == "response":
                assert started_kinds & {"chemotherapy", "antiangiogenic"}
                assert stage.core_ml < previous.core_ml / 2
            if stage.event == "pseudoprogression":
                (end_day,) = (t.end_day for t in course.treatments if t.kind == "radiotherapy")
                assert stage.day <= end_day + 84
                assert stage.core_ml > previous.core_ml
    assert events == {None, "empty", *get_args(DiseaseEvent)}


def test_written_labels_match_stage_volumes_and_images(tmp_path):
    course = DiseaseCourse(
        (DiseaseStage(0, 20, 40), DiseaseStage(30, 3, 15, "resection"), DiseaseStage(99, 0, 10))
    )
    write_simulated_sessions(
        tmp_path / "p", build_template_anatomy(), course, np.random.default_rng(1)
    )
    for visit, stage in zip(read_cohort(tmp_path).patients[0].visits, course.stages, strict=True):
        volumes_ml = read_session(visit.input).mask.volumes_ml  # Also validates against T1c.
        assert visit.day == stage.day
        assert volumes_ml["core"] == pytest.approx(stage.core_ml, rel=0.3)
        assert volumes_ml["whole"] == pytest.approx(stage.core_ml + stage.flair_ml, rel=0.3)
        assert (volumes_ml["cavity"] > 1) == (stage.day > 0)


def test_series_inherit_split_origin_and_overrides_of_source_case(tmp_path):
    # The phantom has no anatomy, so its images fail the content checks.
    overrides = ["noise", "sequence", "contrast"]
    write_session(
        tmp_path / "real/case",
        make_lesion_labels(14),
        sequences=SEQUENCES,
        override_checks=overrides,
    )
    for path in (tmp_path / "real/case").glob("*.nii.gz"):
        save_nifti(
            path, np.kron(nibabel.load(path).dataobj, np.ones((4, 4, 4), np.int16)), np.eye(4)
        )
    (tmp_path / "real/splits.csv").write_text("patient,split\ncase,test\n")
    source = read_cohort(tmp_path / "real")
    simulate_cohort(tmp_path / "sim", source=source, series=2, visits=2)
    cohort = read_cohort(tmp_path / "sim")
    source_session, first_session = (
        read_session(c.patients[0].visits[0].input) for c in (source, cohort)
    )
    assert source_session.scan_digests == first_session.scan_digests
    assert [(p.split, p.origin, len(p.visits)) for p in cohort.patients] == [
        ("test", "case", 2)
    ] * 2
    assert (cohort.simulated, cohort.problems) == (True, ())
    with pytest.raises(InputError, match="is not an empty directory"):
        simulate_cohort(tmp_path / "sim")


def test_invalid_source_case_raises_input_error(tmp_path):
    for case in "ab":
        write_session(tmp_path / "real" / case, make_lesion_labels(14), sequences=SEQUENCES)
    (tmp_path / "real/splits.csv").write_text("patient,split\na,train\nb,tset\n")
    with pytest.raises(InputError, match="b is excluded"):
        simulate_cohort(tmp_path / "sim", source=read_cohort(tmp_path / "real"))
