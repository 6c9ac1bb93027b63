"""The response criteria, which classify one visit against the baseline and the nadir."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twin.core.thresholds import (
    MIN_MEASURABLE_DIAMETER_MM,
    PROGRESSION_VOLUME_RATIO,
    meets_threshold,
)
from twin.response.burden import TumourBurden
from twin.response.types import (
    MIN_LESION_ML,
    Criteria,
    MeasurementMethod,
    Response,
    ResponseCategory,
)

# The size ratios of progression over the nadir, and of a response from the baseline.
PROGRESSION_RATIOS = {"volume": PROGRESSION_VOLUME_RATIO, "area": 1.25}
PARTIAL_RESPONSE_RATIOS = {"volume": 0.35, "area": 0.50}
MINOR_RESPONSE_RATIOS = {"volume": 0.60, "area": 0.75}
# The growth of both diameters with which a lesion that becomes measurable is progression.
MIN_DIAMETER_GROWTH_MM = 5
# RANO sets no threshold for the three increases below. Each applies together with +40%.
# Disease that is not measured, such as a thin rim: ten times the smallest measurable volume.
MIN_UNEQUIVOCAL_GROWTH_ML = 5.0
# For rano-2010, selected on the development half of `benchmarks/response.py`.
MIN_NON_MEASURABLE_GROWTH_ML = 0.1
MIN_FLAIR_GROWTH_ML = 5.0

REGION_DISPLAY_NAMES = {"enhancing": "enhancing", "whole": "whole-tumour"}


@dataclass(frozen=True)
class ResponseRules:
    """The criteria and the one measurement method that apply to all of a patient's visits."""

    criteria: Criteria
    measurement: MeasurementMethod

    def get_size(self, burden: TumourBurden, baseline: TumourBurden) -> float:
        """Return the volume in mL, or the summed products of the targets of `baseline` in mm²."""
        if self.measurement == "volume":
            return burden.volume_ml
        return burden.compute_product_sum_mm2(baseline) or 0

    def get_measure_name(self, burden: TumourBurden) -> str:
        if self.measurement == "volume":
            return f"{REGION_DISPLAY_NAMES[burden.region]} volume"
        return "summed diameter products"


def classify_response(
    current: TumourBurden,
    baseline: TumourBurden,
    earlier: Sequence[TumourBurden],
    rules: ResponseRules,
) -> Response:
    """Classify `current` before confirmation. Progression takes precedence over response.

    Args:
        current: The visit to classify.
        baseline: The reference for response, and the source of the target lesions.
        earlier: The candidates for the nadir. A lesion is new if it is absent from the first.
        rules: The criteria and the measurement method.
    """
    nadir = min(earlier, key=lambda burden: rules.get_size(burden, baseline))
    if evidence := find_progression_evidence(current, baseline, earlier, rules):
        category, reason = ResponseCategory.PROGRESSION, " and ".join(evidence)
    else:
        category, reason = _classify_non_progression(current, baseline, nadir, rules)
    return Response(
        category,
        reason,
        at_scan=category,
        baseline=baseline.visit.id,
        nadir=nadir.visit.id,
        targets=baseline.targets,
        product_sum_mm2=current.compute_product_sum_mm2(baseline),
        new_lesions=tuple(current.find_new_enhancing_lesions(baseline)),
    )


def find_progression_evidence(
    current: TumourBurden,
    baseline: TumourBurden,
    earlier: Sequence[TumourBurden],
    rules: ResponseRules,
) -> list[str]:
    """Describe each progression criterion that `current` meets. See `classify_response`."""
    evidence = [*_iterate_measured_growth(current, baseline, earlier, rules)] or [
        *_iterate_unmeasured_growth(current, baseline, earlier, rules)
    ]
    new_lesions = {
        name: lesion
        for name, lesion in current.find_new_lesions(earlier[0]).items()
        if lesion.measurable
    }
    if rules.criteria == "rano-2010":
        new_lesions |= current.find_new_enhancing_lesions(earlier[0])
    evidence += [
        f"new {'' if lesion.measurable else 'non-'}measurable lesion {name} "
        f"({lesion.size_label}) since {earlier[0].visit.time_label}"
        for name, lesion in new_lesions.items()
    ]
    evidence += _iterate_newly_measurable_lesions(current, baseline, earlier)
    if rules.criteria == "rano-2010" and current.region == "enhancing":
        volumes_ml = [(burden, burden.non_enhancing_ml) for burden in (*earlier, current)]
        evidence += _iterate_volume_growth("T2/FLAIR", volumes_ml, MIN_FLAIR_GROWTH_ML)
    return evidence


def _iterate_measured_growth(
    current: TumourBurden,
    baseline: TumourBurden,
    earlier: Sequence[TumourBurden],
    rules: ResponseRules,
) -> Iterator[str]:
    """Yield the percentage criterion, which needs measurable disease now and at a reference."""
    if rules.measurement == "area":
        is_measurable = any(x.measurable for x in current.find_target_descendants(baseline))
    else:
        is_measurable = current.is_measurable
    if not baseline.is_measurable:
        earlier = [burden for burden in earlier if burden.is_measurable]
    if is_measurable and earlier:
        nadir = min(earlier, key=lambda burden: rules.get_size(burden, baseline))
        threshold = PROGRESSION_RATIOS[rules.measurement] * rules.get_size(nadir, baseline)
        if meets_threshold(rules.get_size(current, baseline), threshold):
            yield _format_change_from_nadir(current, baseline, nadir, rules)


def _iterate_unmeasured_growth(
    current: TumourBurden,
    baseline: TumourBurden,
    earlier: Sequence[TumourBurden],
    rules: ResponseRules,
) -> Iterator[str]:
    """Yield the growth in volume of the disease to which no percentage applies."""
    nadir = min(earlier, key=lambda burden: burden.volume_ml)
    region_name = REGION_DISPLAY_NAMES[current.region]
    if (
        current.is_measurable
        and not nadir.is_measurable
        and (current.track_points is None or nadir.track_points is None)
        and _compute_sphere_diameter_mm(current) - _compute_sphere_diameter_mm(nadir)
        >= MIN_DIAMETER_GROWTH_MM
    ):
        yield _format_change_from_nadir(current, baseline, nadir, rules)
        return

    # A target that has become a thin rim is unmeasured disease too.
    excludes_targets = rules.measurement == "area" and any(
        lesion.measurable for lesion in current.find_target_descendants(baseline)
    )

    def get_unmeasured_ml(burden: TumourBurden) -> float:
        targets = burden.find_target_descendants(baseline) if excludes_targets else []
        return max(burden.volume_ml - sum(lesion.volume_ml for lesion in targets), 0)

    is_sensitive = rules.criteria == "rano-2010" and current.region == "enhancing"
    yield from _iterate_volume_growth(
        f"non-target {region_name}" if excludes_targets else region_name,
        [(burden, get_unmeasured_ml(burden)) for burden in (*earlier, current)],
        MIN_NON_MEASURABLE_GROWTH_ML if is_sensitive else MIN_UNEQUIVOCAL_GROWTH_ML,
    )


def _iterate_volume_growth(
    name: str, volumes_ml: Sequence[tuple[TumourBurden, float | None]], min_growth_ml: float
) -> Iterator[str]:
    """Yield a description if the last volume is 40% and `min_growth_ml` above the least other."""
    *earlier, (_, current_ml) = volumes_ml
    known = [(volume_ml, burden) for burden, volume_ml in earlier if volume_ml is not None]
    if current_ml is None or not known:
        return
    nadir_ml, nadir = min(known, key=lambda pair: pair[0])
    threshold_ml = max(PROGRESSION_VOLUME_RATIO * nadir_ml, nadir_ml + min_growth_ml)
    if meets_threshold(current_ml, threshold_ml):
        yield (
            f"{name} disease has grown to {current_ml:.2f} mL, from {nadir_ml:.2f} mL at "
            f"{nadir.visit.time_label}"
        )


def _iterate_newly_measurable_lesions(
    current: TumourBurden, baseline: TumourBurden, earlier: Sequence[TumourBurden]
) -> Iterator[str]:
    """Yield each non-target lesion that has grown by 5 x 5 mm from non-measurable to measurable."""
    targets = current.find_target_descendants(baseline)
    for point, lesion in current.present_lesions:
        if not lesion.measurable or lesion in targets or not earlier[0].find_ancestors(point):
            continue
        for burden in earlier:
            if (ancestors := burden.find_ancestors(point)) and all(
                not ancestor.measurable
                and lesion.longest.length_mm - ancestor.longest.length_mm >= MIN_DIAMETER_GROWTH_MM
                and lesion.perpendicular.length_mm - ancestor.perpendicular.length_mm
                >= MIN_DIAMETER_GROWTH_MM
                for ancestor in ancestors
            ):
                yield (
                    f"lesion {point.name} has become measurable: {lesion.size_label}, from "
                    f"{ancestors[0].size_label} at {burden.visit.time_label}"
                )
                break


def _classify_non_progression(
    current: TumourBurden, baseline: TumourBurden, nadir: TumourBurden, rules: ResponseRules
) -> tuple[ResponseCategory, str]:
    region_name = REGION_DISPLAY_NAMES[current.region]
    baseline_label = f"the baseline of {baseline.visit.time_label}"
    if not _supports_relative_change(baseline):
        return ResponseCategory.STABLE, (
            f"no measurable {region_name} disease at {baseline_label}, "
            f"so stable is the best response; {current.volume_ml:.2f} mL now"
        )
    size = rules.get_size(current, baseline)
    ratio = size / rules.get_size(baseline, baseline)
    reason = f"{rules.get_measure_name(current)} {ratio - 1:+.0%} from {baseline_label}"
    is_non_enhancing = current.region == "whole" and not any(
        burden.visit.has_substantial_disease("enhancing") for burden in (baseline, current)
    )
    if current.volume_ml < MIN_LESION_ML:
        category = ResponseCategory.COMPLETE
        reason = f"no {region_name} disease remains from {baseline_label}"
    elif meets_threshold(PARTIAL_RESPONSE_RATIOS[rules.measurement], ratio):
        category = ResponseCategory.PARTIAL
    elif is_non_enhancing and meets_threshold(MINOR_RESPONSE_RATIOS[rules.measurement], ratio):
        category = ResponseCategory.MINOR
    else:
        if not current.is_measurable:
            reason += "; nothing is measurable now"
        elif nadir is not baseline and size > rules.get_size(nadir, baseline):
            reason += f"; {_format_change_from_nadir(current, baseline, nadir, rules)}"
        return ResponseCategory.STABLE, reason
    if current.find_new_enhancing_lesions(baseline):
        return ResponseCategory.STABLE, f"{reason}, but a new lesion excludes a response"
    if current.volume_ml >= baseline.volume_ml:  # Central necrosis shortens the diameters.
        return ResponseCategory.STABLE, f"{reason}, but the volume has not decreased"
    return category, reason


def _supports_relative_change(burden: TumourBurden) -> bool:
    return burden.is_measurable and burden.volume_ml >= MIN_LESION_ML


def _compute_sphere_diameter_mm(burden: TumourBurden) -> float:
    return math.cbrt(6000 / math.pi * burden.volume_ml)


def _format_change_from_nadir(
    current: TumourBurden, baseline: TumourBurden, nadir: TumourBurden, rules: ResponseRules
) -> str:
    nadir_label = f"the nadir of {nadir.visit.time_label}"
    size, nadir_size = (rules.get_size(burden, baseline) for burden in (current, nadir))
    is_area = rules.measurement == "area"
    if nadir_size >= MIN_MEASURABLE_DIAMETER_MM**2 if is_area else _supports_relative_change(nadir):
        return f"{rules.get_measure_name(current)} {size / nadir_size - 1:+.0%} over {nadir_label}"
    if is_area:
        return f"summed diameter products {size:.0f} mm², from {nadir_size:.0f} at {nadir_label}"
    return (
        f"{REGION_DISPLAY_NAMES[current.region]} disease has become measurable: {size:.2f} mL, "
        f"from {nadir_size:.2f} mL at {nadir_label}"
    )
