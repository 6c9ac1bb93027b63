import numpy as np
import pytest
from scipy import ndimage

from twin.core import SEQUENCES, Scan
from twin.observers.pgsmt.observer import PgsmtObserver
from twin.simulation.acquisition import simulate_acquisition
from twin.simulation.brain_geometry import build_tissue_fractions
from twin.simulation.template import build_template_anatomy


@pytest.fixture(scope="module")
def anatomy():
    return build_template_anatomy()


@pytest.fixture(scope="module")
def fractions(anatomy):
    return build_tissue_fractions(anatomy.grid)


def test_template_is_deterministic(anatomy):
    assert np.array_equal(build_template_anatomy().images, anatomy.images)


def test_brain_is_one_adult_sized_component_clear_of_the_grid_edge(anatomy):
    assert 1200 < anatomy.brain.sum() * anatomy.grid.voxel_ml < 1700
    assert ndimage.label(anatomy.brain)[1] == 1
    assert anatomy.brain[5:-5, 5:-5, 5:-5].sum() == anatomy.brain.sum()


def test_tissue_fractions_sum_to_one_inside_the_brain(anatomy, fractions):
    total = fractions.white_matter + fractions.cortex + fractions.deep_nuclei + fractions.csf
    assert np.allclose(total, anatomy.brain, atol=1e-5)


@pytest.mark.parametrize(
    ("position_mm", "tissue"),
    [
        pytest.param((0, -20, 55), "csf", id="interhemispheric fissure"),
        pytest.param((-8, -5, 20), "csf", id="left lateral ventricle"),
        pytest.param((8, -5, 20), "csf", id="right lateral ventricle"),
        pytest.param((0, -13, 1), "csf", id="third ventricle"),
        pytest.param((0, 27, 8), "white_matter", id="corpus callosum"),
        pytest.param((0, -25, -33), "white_matter", id="pons"),
        pytest.param((26, 1, 1), "deep_nuclei", id="putamen"),
        pytest.param((30, -76, -40), "cortex", id="cerebellar cortex"),
    ],
)
def test_landmark_has_expected_tissue(anatomy, fractions, position_mm, tissue):
    index = tuple(anatomy.grid.to_index(np.array(position_mm)).round().astype(int))
    assert getattr(fractions, tissue)[index] > 0.5


def test_resection_expands_the_ventricles_but_not_the_fissures(anatomy, fractions):
    tumour_bed = np.zeros_like(anatomy.brain)
    tumour_bed[90:110, 140:160, 80:100] = True  # right frontal, beside both fissures
    expanded = anatomy.expand_ventricles(tumour_bed, np.random.default_rng(0)).ventricles
    assert expanded.sum() > fractions.ventricle_mask.sum()
    components, count = ndimage.label(expanded)
    assert set(components[fractions.ventricle_mask]) >= set(range(1, count + 1))


def test_shipped_observer_finds_no_tumour_in_the_healthy_template(anatomy):
    images, _ = simulate_acquisition(
        anatomy.images, anatomy.labels, anatomy, np.random.default_rng(0)
    )
    scan = Scan(anatomy.grid, dict(zip(SEQUENCES, np.moveaxis(images, -1, 0), strict=True)))
    volumes_ml = PgsmtObserver().observe(scan, {}).segmentation.volumes_ml
    assert (volumes_ml["whole"], volumes_ml["cavity"]) == (0, 0)
