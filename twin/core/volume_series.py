"""A patient's volumes and treatments over time: the only input of a volume forecast."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from twin.core.surgery import Surgery, locate_surgeries
from twin.core.treatment import Treatment


@dataclass(frozen=True)
class Measurement:
    """One visit's day and volumes. `after_surgery` is as in `surgery.VisitEvidence`."""

    day: int | None
    volumes_ml: Mapping[str, float | None]
    after_surgery: bool = False


@dataclass(frozen=True)
class VolumeSeries:
    """Visits in time order, and treatments past and planned."""

    visits: tuple[Measurement, ...]
    treatments: tuple[Treatment, ...] = ()

    @property
    def surgeries(self) -> tuple[Surgery, ...]:
        """The recorded and the cavity-detected operations, in time order."""
        return locate_surgeries(self.visits, self.treatments)

    def keep_last_visit_per_day(self) -> VolumeSeries:
        """Return the series with each day's last visit, flagged if any visit of that day was."""
        visits: list[Measurement] = []
        for visit in self.visits:
            if visits and visit.day is not None and visits[-1].day == visit.day:
                after_surgery = visits.pop().after_surgery or visit.after_surgery
                visit = replace(visit, after_surgery=after_surgery)
            visits.append(visit)
        return replace(self, visits=tuple(visits))

    def iterate_visit_pairs(self) -> Iterator[tuple[VolumeSeries, int, Measurement]]:
        """Yield (history, interval in days, target) for consecutive dated visits.

        Of visits that share a day, the last counts. `target.after_surgery` says whether an
        operation lies between the two.
        """
        days = [visit.day for visit in self.visits]
        last_indices = [i for i, day in enumerate(days) if day is None or day not in days[i + 1 :]]
        for source_index, target_index in pairwise(last_indices):
            source, target = self.visits[source_index], self.visits[target_index]
            if source.day is not None and target.day is not None:
                after_surgery = self.has_surgery_between(source_index, target_index)
                history = self.get_history(source_index, target_index)
                yield history, target.day - source.day, replace(target, after_surgery=after_surgery)

    def get_history(self, source_index: int, target_index: int) -> VolumeSeries:
        """Return the series up to `source_index`, without the operations after `target_index`.

        A forecast for a pre-operative scan on the day of surgery must not assume the resection.
        """
        later_days = {
            operation.day
            for operation in self.surgeries
            if operation.recorded and operation.next_visit_index > target_index
        }
        treatments = (t for t in self.treatments if t.kind != "surgery" or t.day not in later_days)
        return VolumeSeries(self.visits[: source_index + 1], tuple(treatments))

    def has_surgery_between(self, source_index: int, target_index: int) -> bool:
        """Return whether an operation lies between the visits at these indices."""
        return any(source_index < o.next_visit_index <= target_index for o in self.surgeries)

    def get_volumes_since_surgery(self, region: str) -> list[tuple[int | None, float]]:
        """Return (day, volume in mL) for each known volume of `region` since the last operation."""
        visits = (
            VolumeSeries(self.visits[self.find_last_surgery_index() :])
            .keep_last_visit_per_day()
            .visits
        )
        return [
            (v.day, volume_ml)
            for v in visits
            if (volume_ml := v.volumes_ml.get(region)) is not None
        ]

    def find_last_surgery_index(self) -> int:
        """Return the index of the first visit after the last past operation; 0 without one."""
        indices = (operation.next_visit_index for operation in self.surgeries)
        return max((index for index in indices if index < len(self.visits)), default=0)

    def get_days_until_surgeries(self) -> list[int]:
        """Return the days from the latest visit to each later operation, each at least 1.

        The list is empty if the latest visit is undated.
        """
        if (latest_day := self.visits[-1].day) is None:
            return []
        pending = (o for o in self.surgeries if o.next_visit_index == len(self.visits))
        return sorted({max(o.day - latest_day, 1) for o in pending if o.day is not None})
