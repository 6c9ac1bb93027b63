import itertools

import numpy as np
import pytest
from scipy import ndimage

from twin.core import Grid, Segmentation
from twin.response.measuring import measure_lesions

X, Y, Z = np.ogrid[-50:51, -50:51, -12:13]
RADIUS = np.sqrt(X**2 + Y**2) + 0 * Z


def measure_largest_lesion(labels, region="enhancing"):
    segmentation = Segmentation.measure(labels.astype(np.uint8), Grid(labels.shape, np.eye(4)))
    return measure_lesions(segmentation).regions[region].lesions[0]


def get_diameters_mm(lesion):
    return lesion.longest.length_mm, lesion.perpendicular.length_mm


@pytest.mark.parametrize("degrees", [0, 17, 45, 90, 128])
@pytest.mark.parametrize(("long", "short"), [(12, 8), (30, 20), (50, 14), (88, 50)])
def test_ellipsoid_diameters_match_axes(long, short, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    u, v = (X - 0.3) * cos + Y * sin, Y * cos - (X - 0.3) * sin
    lesion = measure_largest_lesion(
        3 * ((2 * u / long) ** 2 + (2 * v / short) ** 2 + ((Z - 2) / 9) ** 2 <= 1)
    )
    assert get_diameters_mm(lesion) == pytest.approx((long, short), abs=1.5)
    assert abs(lesion.slice_index - 14) <= 2


@pytest.mark.parametrize(("diameter", "measurable"), [(5, False), (8, False), (10.5, True)])
def test_sphere_is_measurable_from_10_mm(diameter, measurable):
    assert (
        measure_largest_lesion(3 * ((diameter / 2) ** 2 >= RADIUS**2 + Z**2)).measurable
        == measurable
    )


@pytest.mark.parametrize(
    ("height_mm", "thickness_mm", "measurable"),
    [(1, 1, False), (9, 1, False), (10, 1, True), (4, 2, False), (8, 4, True), (10, 10, False)],
)
def test_measurable_lesion_spans_two_thick_slices_or_10_mm(height_mm, thickness_mm, measurable):
    labels = np.full((12, 12, height_mm), 3, np.uint8)
    findings = measure_lesions(Segmentation.measure(labels, Grid(labels.shape, np.eye(4))))
    (lesion,) = findings.with_slice_thickness(thickness_mm).regions["enhancing"].lesions
    assert lesion.measurable == measurable


def test_diameters_are_axial():
    assert not measure_largest_lesion(
        3 * ((abs(X) <= 1) & (abs(Y) <= 20) & (abs(Z) <= 10))
    ).measurable


def test_enhancing_diameters_exclude_necrosis_and_cavity():
    necrotic, resected = (np.select([RADIUS < 20, RADIUS < 23], [inner, 3]) for inner in (1, 4))
    whole = measure_largest_lesion(necrotic, "whole")
    assert get_diameters_mm(whole) == pytest.approx((46, 46), abs=1.5)
    for labels, region in ((necrotic, "enhancing"), (resected, "enhancing"), (resected, "whole")):
        rim = measure_largest_lesion(labels, region)
        assert rim.longest.length_mm == pytest.approx(2 * np.sqrt(23**2 - 20**2), abs=2.5)
        assert not rim.measurable


@pytest.mark.parametrize("inner_label", [0, 1, 4])
@pytest.mark.parametrize("has_nodule", [False, True])
def test_closed_rim_is_measurable_only_with_a_nodule(inner_label, has_nodule):
    x, y, z = np.ogrid[-35:36, -35:36, -35:36]
    radius = np.sqrt(x**2 + y**2 + z**2)
    nodule = has_nodule & ((x - 25) ** 2 + y**2 + z**2 <= 6**2)
    labels = np.select([nodule, radius < 20, radius < 23], [3, inner_label, 3])
    assert measure_largest_lesion(labels).measurable == has_nodule


def test_nodule_makes_rim_measurable():
    nodule = (X - 25) ** 2 + Y**2 + Z**2 <= 6**2
    assert measure_largest_lesion(
        np.select([nodule, RADIUS < 20, RADIUS < 23], [3, 4, 3])
    ).measurable


def test_diameters_end_in_enhancing_tissue():
    assert get_diameters_mm(
        measure_largest_lesion(np.select([RADIUS < 6, RADIUS < 30], [3, 1]))
    ) == pytest.approx((12, 12), abs=1.5)


def test_single_voxel_column_has_unit_diameters():
    assert get_diameters_mm(measure_largest_lesion(np.full((1, 1, 40), 3))) == pytest.approx(
        (1, 1), abs=0.5
    )


def make_random_mask(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(26, 26)), 2.5)
    components = ndimage.label(field > 0)[0]
    return components == np.bincount(components[components > 0]).argmax()


def compute_fraction_inside(mask, ends):
    points = np.linspace(*ends, 200)[5:-5]
    return np.pad(mask, 2)[tuple(np.rint(points).astype(int).T + 2)].mean()


@pytest.mark.parametrize("seed", range(12))
def test_irregular_diameters_match_brute_force(seed):
    mask = make_random_mask(seed)
    edge = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    pairs = sorted(itertools.combinations(edge, 2), key=lambda p: -np.hypot(*(p[0] - p[1])))
    farthest = next(pair for pair in pairs if compute_fraction_inside(mask, pair) == 1)
    lesion = measure_largest_lesion(3 * mask[..., None])
    # From centre to centre is a pixel short of edge to edge.
    assert lesion.longest.length_mm == pytest.approx(np.hypot(*np.subtract(*farthest)) + 1, abs=2.5)

    long, short = (np.array(d.ends_mm)[:, :2] for d in (lesion.longest, lesion.perpendicular))
    axes = np.array([long[1] - long[0], short[0] - short[1]])
    assert np.linalg.norm(axes, axis=1) == pytest.approx(get_diameters_mm(lesion), abs=0.03)
    assert axes[0] @ axes[1] == pytest.approx(0, abs=0.5)
    assert np.linalg.solve(axes.T, short[0] - long[0]) == pytest.approx([0.5, 0.5], abs=0.51)
    assert min(compute_fraction_inside(mask, long), compute_fraction_inside(mask, short)) > 0.9

    intersections, normal = np.linspace(*long, 100), axes[1] / np.linalg.norm(axes[1])
    ray_offsets = np.arange(0, 40, 0.1)[:, None, None] * normal
    rays = [np.rint(intersections + sign * ray_offsets).astype(int) + 45 for sign in (1, -1)]
    widths = sum(np.pad(mask, 45)[r[..., 0], r[..., 1]].cumprod(axis=0).sum(axis=0) for r in rays)
    assert lesion.perpendicular.length_mm == pytest.approx(widths.max() / 10, abs=1.5)


@pytest.mark.parametrize("seed", range(3))
def test_selected_slice_maximises_diameter_product(seed):
    planes = [np.pad(make_random_mask(20 * seed + z), 1) for z in range(8)]
    for plane in planes:  # a frame joins the slices, and gives each the same sampling
        plane[0, :] = plane[:, 0] = plane[-1, :] = plane[:, -1] = True
        plane[14, :] = True
    slice_products = [measure_largest_lesion(3 * plane[..., None]).product_mm2 for plane in planes]
    lesion = measure_largest_lesion(3 * np.stack(planes, axis=-1))
    assert lesion.product_mm2 == max(slice_products) == slice_products[lesion.slice_index]
