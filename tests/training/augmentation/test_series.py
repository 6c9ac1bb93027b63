import numpy as np
import pytest
import torch
from scipy import ndimage

from twin.core.labels import ALL_TISSUES, TUMOUR_TISSUES
from twin.core.tissue_levels import T1C
from twin.observers.pgsmt.targets import (
    BACKGROUND,
    CAVITY,
    ENHANCING,
    NON_ENHANCING,
    OEDEMA,
    encode_labels,
)
from twin.stores.training_cache import TrainingVisit
from twin.training.augmentation import lesions
from twin.training.augmentation.fields import PatchRandom, blur_field
from twin.training.augmentation.intensity import (
    augment_intensities,
    draw_dropped_sequences,
    drop_sequences,
)
from twin.training.augmentation.patch import Patch
from twin.training.augmentation.series import SeriesSampler, TrainingPatient
from twin.training.augmentation.spatial import PatchReader, PatchTransform
from twin.training.config import CaseSettings


def make_random(size, seed=0):
    return PatchRandom(size, np.random.default_rng(seed), torch.device("cpu"))


def crop_patch(visit, centre, size=48):
    transform = PatchTransform.from_crop(np.array(centre), size)
    images, labels = PatchReader().read_patch(visit, transform, make_random(size))
    return Patch(images, encode_labels(labels), (images != 0).float(), visit.levels)


def draw_many_series(patients, count, length=2):
    sampler = SeriesSampler(patients)
    return [sampler.draw_series(length, make_random(32, seed))[0] for seed in range(count)]


def test_blur_equals_scipy_away_from_the_border():
    field = make_random(32).draw_white_noise(32, 32, 32)
    expected = ndimage.gaussian_filter(field.numpy(), 1.5)
    interior = (slice(7, -7),) * 3
    np.testing.assert_allclose(blur_field(field, 1.5)[interior], expected[interior], atol=1e-3)


def test_smooth_noise_has_unit_variance():
    assert make_random(32).draw_smooth_noise(6, 20).std() == pytest.approx(1, abs=0.05)


def test_crop_equals_array_slice_and_pads_with_zeros(cache_tumour):
    visit = cache_tumour()
    patch = crop_patch(visit, (10.5, 30.5, 40.5), size=32)
    expected = visit.read_images((slice(-5, 27), slice(15, 47), slice(25, 57)))
    np.testing.assert_allclose(patch.images.movedim(0, -1), expected, atol=1e-3)
    assert not patch.images[:, :5].any()


@pytest.mark.parametrize("seed", range(4))
def test_transform_moves_images_and_labels_together(cache_visits, seed):
    labels = np.zeros((70, 60, 50), np.uint8)
    labels[40:52, 20:28, 25:45] = 3
    images = np.repeat(labels[..., None], 4, axis=-1).astype(np.float32)
    (visit,) = cache_visits(TrainingVisit("v", images, labels, 0, ALL_TISSUES, (), False))
    random = make_random(48, seed)
    transform = PatchTransform.draw_random(
        np.array([42.0, 22, 30]), random, warp_probability=seed % 2
    )
    images, labels = PatchReader().read_patch(visit, transform, random)
    assert ((images[0] > 1.5) != (labels == 3)).sum() < 0.1 * (labels == 3).sum()
    centre = transform.centre + transform.axes @ (np.argwhere(labels.numpy()).mean(axis=0) - 23.5)
    assert centre == pytest.approx((45.5, 23.5, 34.5), abs=3 if seed % 2 else 0.6)


@pytest.mark.parametrize("background", [BACKGROUND, BACKGROUND | CAVITY])
def test_graft_copies_labels_and_stays_inside_brain(cache_tumour, background):
    visit = cache_tumour()
    host, donor = crop_patch(visit, (70, 5, 32)), crop_patch(visit, (24, 32, 32))
    host.targets.fill_(background)
    grafted = lesions.graft_lesion(host, donor)
    assert grafted.images[T1C][grafted.targets == ENHANCING].median() == pytest.approx(3, abs=0.2)
    assert not grafted.images[:, host.brain == 0].any()
    assert (grafted.targets[host.brain == 0] == background).all()


def test_removed_enhancement_is_not_a_target(cache_tumour):
    patch = crop_patch(cache_tumour(), (24, 32, 32))
    reduced, rim = lesions.reduce_enhancement(patch, 0, make_random(48)), patch.targets == ENHANCING
    assert (reduced.targets[rim] == NON_ENHANCING | OEDEMA).all()
    assert reduced.images[T1C][rim].max() < patch.levels.white_matter[T1C]


def test_early_convention_relaxes_solid_core_but_not_necrosis(cache_tumour):
    patch = crop_patch(cache_tumour(), (24, 32, 32))
    patch.targets[:4, :4, :4] = NON_ENHANCING
    targets = lesions.relax_early_core(patch).targets
    assert (targets[1, 1, 1], targets[24, 24, 24]) == (NON_ENHANCING | OEDEMA, NON_ENHANCING)


def test_intensity_augmentation_keeps_background_and_one_sequence():
    for seed in range(30):
        random, images = make_random(16, seed), torch.zeros(4, 16, 16, 16)
        images[:, 4:] = torch.randn(4, 12, 16, 16)
        dropped = draw_dropped_sequences(1, random)
        augmented = drop_sequences(augment_intensities(images, random), dropped)
        assert augmented.isfinite().all()
        assert not augmented[:, :4].any()
        assert 1 <= augmented.flatten(1).any(dim=1).sum() <= 3


def test_only_pre_operative_patients_get_simulated_cavities(cache_tumour):
    def count_cavities(settings):
        series = draw_many_series([TrainingPatient([cache_tumour()], settings)], 30)
        assert all(patch.images.isfinite().all() for patches in series for patch in patches)
        return sum(bool((patches[1].targets == CAVITY).any()) for patches in series)

    assert count_cavities(CaseSettings()) == 0
    assert count_cavities(CaseSettings(pre_operative=True)) > 0


def test_enhancement_can_vanish_between_visits(cache_tumour):
    series = draw_many_series([TrainingPatient([cache_tumour()])], 100)
    counts = [[int((patch.targets == ENHANCING).sum()) for patch in patches] for patches in series]
    assert any(first > 1000 and second == 0 for first, second in counts)


def test_mask_without_cavity_class_does_not_teach_background_in_mixed_cohort(cache_tumour):
    without_class = TrainingPatient([cache_tumour(TUMOUR_TISSUES)])
    with_class = TrainingPatient([cache_tumour()], CaseSettings(weight=1e-9))

    def collect_class_sets(*patients):
        series = draw_many_series(patients, 5, length=1)
        return {value for (patch,) in series for value in patch.targets.unique().tolist()}

    mixed = collect_class_sets(without_class, with_class)
    assert BACKGROUND | CAVITY in mixed
    assert BACKGROUND not in mixed
    assert not any(class_set & CAVITY for class_set in collect_class_sets(without_class))
