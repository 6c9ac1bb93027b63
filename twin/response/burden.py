"""The disease in one region at one visit, in the terms that the response criteria compare."""

from dataclasses import dataclass

from twin.response.tracking import LesionTrackPoint, VisitTrackPoints, find_new_lesions
from twin.response.types import Lesion, ResponseRegion, Timepoint

MAX_TARGET_LESIONS = 3


@dataclass(frozen=True)
class TumourBurden:
    """The disease in `region`, at a visit where that region's volume is known.

    Attributes:
        track_points: The lesions of `region`.
        enhancing_track_points: The enhancing lesions, whatever `region` is.
    """

    visit_index: int
    visit: Timepoint
    region: ResponseRegion
    volume_ml: float
    track_points: VisitTrackPoints
    enhancing_track_points: VisitTrackPoints

    @property
    def is_measurable(self) -> bool:
        return self.visit.has_measurable_disease(self.region)

    @property
    def non_enhancing_ml(self) -> float | None:
        """The whole-tumour volume without the enhancing volume; None if either is unknown."""
        whole_ml, enhancing_ml = map(self.visit.volumes_ml.get, ("whole", "enhancing"))
        return None if whole_ml is None or enhancing_ml is None else whole_ml - enhancing_ml

    @property
    def present_lesions(self) -> list[tuple[LesionTrackPoint, Lesion]]:
        return [(point, point.lesion) for point in self.track_points or () if point.lesion]

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the largest measurable lesions by diameter product, for a baseline."""
        largest = sorted(self.present_lesions, key=lambda pair: -pair[1].product_mm2)
        return tuple(point.name for point, lesion in largest if lesion.measurable)[
            :MAX_TARGET_LESIONS
        ]

    def find_new_lesions(self, earlier: TumourBurden) -> dict[str, Lesion]:
        """Return the lesions of `region` with no ancestor at `earlier`, by name."""
        if earlier.track_points is None:
            return {}
        return find_new_lesions(self.track_points, earlier.visit_index)

    def find_new_enhancing_lesions(self, earlier: TumourBurden) -> dict[str, Lesion]:
        """Return the enhancing lesions with no ancestor at `earlier`, by name."""
        return find_new_lesions(self.enhancing_track_points, earlier.visit_index)

    def find_ancestors(self, descendant: LesionTrackPoint) -> list[Lesion]:
        """Return the lesions of this visit from which `descendant` descends."""
        return [
            lesion
            for point, lesion in self.present_lesions
            if (self.visit_index, point.name) in descendant.lineage
        ]

    def find_target_descendants(self, baseline: TumourBurden) -> list[Lesion]:
        """Return the lesions that descend from the target lesions of `baseline`."""
        targets = {(baseline.visit_index, name) for name in baseline.targets}
        return [lesion for point, lesion in self.present_lesions if point.lineage & targets]

    def compute_product_sum_mm2(self, baseline: TumourBurden) -> float | None:
        """Return the targets' summed diameter products; None without lesions or targets."""
        if self.track_points is None or not baseline.targets:
            return None
        return sum(lesion.product_mm2 for lesion in self.find_target_descendants(baseline))
