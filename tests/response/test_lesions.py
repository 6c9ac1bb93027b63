"""Tests of lesion measurement, tracking, lesion-based response and table rows."""

import csv
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from twin.core import Grid, Segmentation, Tissue, Treatment
from twin.core.tables import write_table
from twin.response import (
    LESION_COLUMNS,
    VISIT_COLUMNS,
    LesionMeasurements,
    ResponseCategory,
    Timepoint,
    build_lesion_rows,
    build_visit_rows,
    follow_up,
)
from twin.response.measuring import MAX_LISTED_LESIONS, measure_lesions

AFFINE = np.eye(4)
AFFINE[:3, 3] = (-200, 10, -5)  # as in BraTS, x = 0 is nowhere near the midline
GRID = Grid((130, 44, 36), AFFINE)
X, Y, Z = np.ogrid[:130, :44, :36]
NO_CONTRAST = "no contrast"


def make_spheres(*spheres, known=frozenset(Tissue)):
    """Return a segmentation with one enhancing sphere for each (x, radius)."""
    labels = np.zeros(GRID.shape, dtype=np.uint8)
    for x, radius in spheres:
        labels[(X - x) ** 2 + (Y - 22) ** 2 + (Z - 18) ** 2 <= radius**2] = 3
    return Segmentation.measure(labels, GRID, known)


def assess_scans(*scans, treatments=(), **options):
    visits, previous = [], None
    for index, scan in enumerate(scans):
        if scan == NO_CONTRAST:
            scan = make_spheres(known=frozenset({Tissue.FLAIR}))
        scan = make_spheres(*scan) if isinstance(scan, list) else scan
        findings = LesionMeasurements.model_validate_json(
            measure_lesions(scan, previous).model_dump_json()
        )
        visits.append(Timepoint(f"v{index}", 60 * index, scan.volumes_ml, findings=findings))
        previous = scan
    return follow_up(visits, treatments, **options)


def describe_tracks(result):
    return [
        points and sorted(" ".join((point.name, point.change, *point.related)) for point in points)
        for points in result.lesion_tracks["enhancing"]
    ]


def test_lesion_has_world_position_and_laterality():
    brain = np.broadcast_to(abs(X - 64) < 60, GRID.shape)
    scan = make_spheres((30, 9), (100, 7), (66, 5))
    lesions = measure_lesions(scan, image=brain).regions["enhancing"].lesions
    assert [lesion.side for lesion in lesions] == ["left", "right", "midline"]
    assert lesions[0].centre_mm == (-170, 32, 13)
    assert lesions[0].volume_ml == pytest.approx(4 / 3 * np.pi * 0.9**3, rel=0.02)
    assert {end[2] for end in lesions[0].longest.ends_mm} == {lesions[0].slice_index - 5}
    assert np.mean(lesions[0].longest.ends_mm, axis=0) == pytest.approx((-170, 32, 13), abs=2)
    assert measure_lesions(scan).regions["enhancing"].lesions[0].side is None


def test_unknown_region_is_omitted_not_empty():
    assert measure_lesions(make_spheres()).regions["enhancing"].lesions == ()
    assert measure_lesions(make_spheres(known=frozenset({Tissue.FLAIR}))).regions == {}


def test_measure_lesions_rejects_invalid_grids():
    labels = make_spheres().labels
    with pytest.raises(ValueError, match="1 mm RAS"):
        measure_lesions(Segmentation.measure(labels, Grid(GRID.shape, np.diag([-1, 1, 1, 1]))))
    with pytest.raises(ValueError, match="must share one grid"):
        measure_lesions(make_spheres(), Segmentation.measure(labels, Grid(GRID.shape, np.eye(4))))


def test_names_persist_through_growth_merge_split_and_loss():
    result = assess_scans(
        [(20, 8), (40, 6)],
        [(20, 8), (40, 10), (100, 4)],
        [(20, 11), (40, 12), (100, 4)],
        [(20, 5), (40, 9)],
        [(40, 9), (100, 4)],
    )
    assert describe_tracks(result) == [
        ["E1 first seen", "E2 first seen"],
        ["E1 followed", "E2 followed", "E3 new"],
        ["E1 absorbed E2", "E2 merged E1", "E3 followed"],
        ["E2 split E4", "E3 gone", "E4 split E2"],
        ["E2 followed", "E4 gone", "E5 new"],
    ]


def test_tracking_tolerates_small_shift():
    assert describe_tracks(assess_scans([(20, 2)], [(26, 2)]))[1] == ["E1 followed"]
    assert describe_tracks(assess_scans([(20, 2)], [(29, 2)]))[1] == ["E1 gone", "E2 new"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([(21, 8), (40, 6)], ["E1 followed", "E2 followed"]),
        ([(20, 12), (40, 9)], ["E1 merged E2", "E2 absorbed E1"]),
        ([(20, 8), (100, 6)], ["E1 followed", "E2 gone", "E3 new"]),
    ],
)
def test_tracking_skips_visit_without_contrast(after, expected):
    result = assess_scans([(20, 8), (40, 6)], NO_CONTRAST, after)
    assert describe_tracks(result)[1:] == [None, expected]
    assert result.responses[1].category is ResponseCategory.NOT_EVALUABLE


def test_lesions_after_unevaluable_first_visit_are_not_new():
    assert describe_tracks(assess_scans(NO_CONTRAST, [(20, 8)])) == [None, ["E1 first seen"]]


def test_small_components_are_ignored_and_lesion_list_is_bounded():
    labels = make_spheres().labels
    labels[::2, :20:2, ::2] = 3
    labels[(X % 6 < 4) & (abs(Y - 30) < 2) & (Z % 6 < 4)] = 3
    first = Segmentation.measure(labels, GRID)
    region_lesions = measure_lesions(first).regions["enhancing"]
    assert (len(region_lesions.lesions), region_lesions.unlisted) == (
        MAX_LISTED_LESIONS,
        22 * 6 - MAX_LISTED_LESIONS,
    )
    grown = labels.copy()
    grown[120:124, 28:36, 30:34] = 3  # one of the unlisted, which now pushes another off the list
    changes = {
        point.change
        for point in assess_scans(first, Segmentation.measure(grown, GRID)).lesion_tracks[
            "enhancing"
        ][1]
    }
    assert changes == {"first seen", "followed"}


@pytest.mark.parametrize(
    ("later", "category", "expected_reason"),
    [
        ([[(25, 16), (100, 6)]], "progression", "new measurable lesion E2"),
        ([[(25, 16), (100, 3)]], "stable disease", "from the baseline of day 0"),
        ([[(25, 16), (100, 3)], [(25, 16), (100, 6)]], "progression", "new measurable lesion E2"),
        ([[(25, 5), (100, 6)]], "progression", "new measurable lesion E2"),
        ([[(25, 10)]], "partial response", "enhancing volume -76%"),
        ([[(25, 10), (100, 2)]], "stable disease", "new enhancing lesion E2 (5 x "),
        ([[(100, 2)]], "stable disease", "a new lesion excludes a response"),
    ],
)
def test_lesion_changes_determine_response(later, category, expected_reason):
    response = assess_scans([(25, 16)], *later).responses[-1]
    assert response.category == category
    assert expected_reason in response.reason


def test_only_the_selected_measurement_shows_progression():
    def make_disc(radius, half_height):
        inside = (radius**2 >= (X - 30) ** 2 + (Y - 22) ** 2) & (abs(Z - 18) <= half_height)
        return Segmentation.measure(inside * np.uint8(3), GRID)

    wider, taller = (make_disc(10, 8), make_disc(13, 5)), (make_disc(10, 8), make_disc(10, 16))
    assert assess_scans(*wider).responses[1].category is ResponseCategory.STABLE
    assert assess_scans(*taller).responses[1].category is ResponseCategory.PROGRESSION
    assert assess_scans(*taller, measurement="area").responses[1].category == "stable disease"
    response = assess_scans(*wider, measurement="area").responses[1]
    assert response.category is ResponseCategory.PROGRESSION
    assert response.reason.startswith("summed diameter products +")
    assert "volume" not in response.reason


def test_products_do_not_depend_on_the_core_label():
    labels = make_spheres((30, 16)).labels
    core = make_spheres((30, 10)).labels > 0
    hollow = Segmentation.measure(labels * ~core, GRID, frozenset({Tissue.ENHANCING}))
    filled = Segmentation.measure(np.where(core, np.uint8(1), labels), GRID)
    baseline, response = assess_scans(hollow, filled, measurement="area").responses
    assert response.category is ResponseCategory.STABLE
    assert response.product_sum_mm2 == baseline.product_sum_mm2 > 0


@pytest.mark.parametrize("measurement", ["volume", "area"])
@pytest.mark.parametrize("target", [[], [(25, 16)]])
@pytest.mark.parametrize(("radius", "category"), [(5.4, "stable disease"), (7.4, "progression")])
def test_non_measurable_lesion_progresses_by_5_mm(radius, category, target, measurement):
    result = assess_scans([*target, (100, 4)], [*target, (100, radius)], measurement=measurement)
    assert result.responses[1].category == category


def test_unequivocal_growth_of_a_thin_rim_is_progression():
    def make_rim(radius):
        labels = make_spheres((30, radius)).labels
        labels[make_spheres((30, radius - 2)).labels > 0] = 1
        return Segmentation.measure(labels, GRID)

    result = assess_scans(make_rim(10), make_rim(13), make_rim(19), region="enhancing")
    assert not any(visit.has_measurable_disease("enhancing") for visit in result.visits)
    assert [r.category for r in result.responses[1:]] == ["stable disease", "progression"]
    # A rim is enhancing disease, so the whole tumour's decrease is no response.
    assert assess_scans(make_rim(19), make_rim(10)).responses[1].category == "stable disease"


def test_any_new_enhancing_lesion_is_progression_under_rano_2010():
    response = assess_scans([(25, 16)], [(25, 16), (100, 2)], criteria="rano-2010").responses[1]
    assert (response.category, response.new_lesions) == ("progression", ("E2",))


def test_new_lesion_is_reported_at_a_baseline():
    surgery = [Treatment("surgery", 50)]
    response = assess_scans([(25, 16)], [(100, 2)], treatments=surgery).responses[1]
    assert (response.category, response.new_lesions) == ("baseline", ("E2",))


def test_lesions_of_a_visit_with_unknown_volumes_are_ignored():
    first, failed, last = assess_scans([(25, 9)], [(100, 9)], [(25, 9)]).visits
    response = follow_up([first, replace(failed, volumes_ml={}), last]).responses[2]
    assert (response.category, response.new_lesions) == ("stable disease", ())


def test_three_targets_are_tracked_through_merge():
    spheres = [(14, 10), (38, 9), (62, 8), (90, 7), (115, 3)]
    result = assess_scans(spheres, [*spheres, (26, 4)])
    assert result.responses[0].targets == ("E1", "E2", "E3")
    for response, points, count in zip(
        result.responses, result.lesion_tracks["enhancing"], (3, 2), strict=True
    ):
        assert response.product_sum_mm2 == sum(point.lesion.product_mm2 for point in points[:count])


def test_new_lesion_is_confirmed_only_by_further_growth():
    radiotherapy = [Treatment("radiotherapy", -50, -1)]
    flare = [(25, 10)], [(25, 16), (100, 6)]
    grown = assess_scans(*flare, [(25, 12), (100, 8)], treatments=radiotherapy)
    stable = assess_scans(*flare, [(25, 12), (100, 6)], treatments=radiotherapy)
    resolved = assess_scans(*flare, [(25, 12)], treatments=radiotherapy)
    assert grown.responses[1].category is ResponseCategory.PROGRESSION
    assert stable.responses[1].category is ResponseCategory.PSEUDOPROGRESSION
    assert resolved.responses[1].category is ResponseCategory.PSEUDOPROGRESSION


def test_rows_write_expected_csv_tables(tmp_path):
    result = assess_scans([(20, 8), (100, 3)], NO_CONTRAST, [(20, 12)])
    write_table(tmp_path / "visits.csv", VISIT_COLUMNS, build_visit_rows(result))
    write_table(tmp_path / "lesions.csv", LESION_COLUMNS, build_lesion_rows(result))
    visits, lesions = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8").splitlines()))
        for name in ("visits.csv", "lesions.csv")
    )
    assert all(None not in (*row, *row.values()) for row in visits + lesions)
    assert [row["response"] for row in visits] == ["baseline", "not evaluable", "progression"]
    assert [row["days_to_progression"] for row in visits] == ["120", "", ""]
    assert visits[1]["enhancing_ml"] == ""
    doubling_days = 120 / np.log2(12**3 / (8**3 + 3**3))
    assert float(visits[2]["enhancing_doubling_days"]) == pytest.approx(doubling_days, rel=0.02)
    assert [
        (row["lesion"], row["change"], row["target"])
        for row in lesions
        if row["region"] == "enhancing"
    ] == [
        ("E1", "first seen", "True"),
        ("E2", "first seen", "False"),
        ("E1", "followed", "True"),
        ("E2", "gone", ""),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_every_track_continues_or_ends_explicitly(seed):
    rng = np.random.default_rng(seed)
    scans = [
        list(zip(rng.integers(10, 120, 5), rng.integers(2, 9, 5), strict=True)) for _ in "1234"
    ]
    scans.insert(rng.integers(1, 5), NO_CONTRAST)
    active_names, used_names = set(), set()
    for points in filter(None, assess_scans(*scans).lesion_tracks["enhancing"]):
        names = [point.name for point in points]
        assert len(names) == len(set(names))
        assert set(names) & used_names == active_names
        active_names, used_names = (
            {point.name for point in points if point.lesion},
            used_names | set(names),
        )


def test_real_lesion_volumes_sum_to_region_volume(real_data):
    path = next((real_data / "brats/BraTS-GLI-00000-000").glob("*seg*"))
    labels = np.asarray(nibabel.load(path).dataobj).astype(np.uint8)
    scan = Segmentation.measure(labels, Grid(labels.shape, np.eye(4)))
    for region, region_lesions in measure_lesions(scan, scan).regions.items():
        total_ml = sum(lesion.volume_ml for lesion in region_lesions.lesions)
        assert total_ml == pytest.approx(scan.volumes_ml[region], rel=0.01)
        for index, lesion in enumerate(region_lesions.lesions):
            assert lesion.overlaps_ml == {index: lesion.volume_ml}


def test_response_package_imports_no_slow_library():
    code = "import sys, twin.response; print({'scipy', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("radius_mm", "expected"), [(13, ResponseCategory.STABLE), (17, ResponseCategory.PROGRESSION)]
)
def test_target_that_grows_into_a_rim_is_no_response_by_area(radius_mm, expected):
    labels = make_spheres((60, radius_mm)).labels.copy()
    labels[make_spheres((60, radius_mm - 3)).labels > 0] = Tissue.NON_ENHANCING.value
    rim = Segmentation.measure(labels, GRID, frozenset(Tissue))
    assert assess_scans([(60, 8)], rim, measurement="area").responses[1].category is expected
