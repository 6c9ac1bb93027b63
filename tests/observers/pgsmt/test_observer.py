import numpy as np
import pytest

from twin.core import SEQUENCES, Grid, InputError, Scan, Segmentation
from twin.core.boxes import crop_with_padding
from twin.evaluation.metrics.forecast import compute_dice
from twin.observers.pgsmt.observer import PgsmtObserver
from twin.simulation.acquisition import simulate_acquisition
from twin.simulation.disease_course import DiseaseStage
from twin.simulation.image_synthesis import synthesize_images
from twin.simulation.lesion import evolve_labels
from twin.simulation.template import build_template_anatomy


@pytest.fixture(scope="module")
def case():
    anatomy, rng = build_template_anatomy(), np.random.default_rng(3)
    labels = evolve_labels(anatomy.labels, DiseaseStage(0, core_ml=20, flair_ml=40), anatomy, rng)
    images, labels = simulate_acquisition(
        synthesize_images(labels, anatomy, rng), labels, anatomy, rng
    )
    scan = Scan(anatomy.grid, dict(zip(SEQUENCES, np.moveaxis(images, -1, 0), strict=True)))
    return scan, labels, PgsmtObserver().observe(scan, {})


def test_remember_returns_same_memory_as_observe(case):
    scan, truth, observation = case
    assert compute_dice(np.isin(observation.segmentation.labels, (1, 2, 3)), truth > 0) > 0.8
    remembered = PgsmtObserver().remember(scan, observation.segmentation, {})
    assert remembered.keys() == observation.memory.keys()
    assert all(np.array_equal(remembered[name], observation.memory[name]) for name in remembered)


def test_wrong_previous_labels_change_but_do_not_determine_labels(case):
    scan, truth, observation = case
    mirrored = Segmentation.measure(truth[::-1].copy(), scan.grid)
    follow_up = PgsmtObserver().observe(
        scan, PgsmtObserver().remember(scan, mirrored, observation.memory)
    )
    assert not np.array_equal(follow_up.memory["plain_slots"], observation.memory["plain_slots"])
    assert not np.array_equal(follow_up.segmentation.labels, observation.segmentation.labels)
    assert compute_dice(np.isin(follow_up.segmentation.labels, (1, 2, 3)), truth > 0) > 0.75


def test_labels_do_not_depend_on_the_twins_grid(case):
    scan, _, observation = case
    box = tuple(slice(-5, size + 9) for size in scan.grid.shape)
    wider = Scan(
        scan.grid.crop(box), {name: crop_with_padding(x, box) for name, x in scan.images.items()}
    )
    labels = PgsmtObserver().observe(wider, {}).segmentation.labels
    assert np.array_equal(labels, crop_with_padding(observation.segmentation.labels, box))


@pytest.mark.parametrize(
    ("sequences", "unknown"),
    [(("t1n", "flair", "t2w"), {"enhancing", "core"}), (("t1c", "t1n"), {"whole"})],
)
def test_regions_that_need_missing_sequences_are_unknown(case, sequences, unknown):
    scan = Scan(case[0].grid, {name: case[0].images[name] for name in sequences})
    segmentation = PgsmtObserver().observe(scan, {}).segmentation
    assert {region for region, ml in segmentation.volumes_ml.items() if ml is None} == unknown
    assert segmentation.partial


def test_t1_alone_is_refused():
    with pytest.raises(InputError, match="T1c, FLAIR and T2w"):
        PgsmtObserver().observe(Scan(Grid((4, 4, 4), np.eye(4)), {"t1n": np.ones((4, 4, 4))}), {})
