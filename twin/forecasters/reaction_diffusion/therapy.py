"""Conversion of recorded treatments to periods of constant kill rate."""

from dataclasses import dataclass
from itertools import groupby

from twin.core.parametric import Parameter
from twin.core.state import State
from twin.core.treatment import Treatment


@dataclass(frozen=True)
class Therapy:
    """A group of treatment kinds that have a common kill rate.

    A treatment with no recorded end day lasts `default_duration_days`.
    """

    kinds: tuple[str, ...]
    kill_rate: Parameter
    default_duration_days: int

    def is_active(self, treatment: Treatment, day: int) -> bool:
        default_end_day = treatment.day + self.default_duration_days - 1
        end_day = default_end_day if treatment.end_day is None else treatment.end_day
        return treatment.kind in self.kinds and treatment.day <= day <= end_day


THERAPIES = (
    Therapy(
        ("radiotherapy", "brachytherapy"),
        Parameter("radiation_kill_per_day", 0.015, 0.8, positive=True),
        default_duration_days=42,
    ),
    Therapy(
        ("chemotherapy", "immunotherapy", "antiangiogenic", "ttfields"),
        Parameter("drug_kill_per_day", 0.002, 0.8, positive=True),
        default_duration_days=168,
    ),
)


def split_into_treatment_periods(state: State, days: int) -> list[tuple[int, tuple[str, ...]]]:
    """Split the next `days` into (duration in days, names of the active kill rates) periods.

    Overlapping records of the same therapy count as one course, so its kill rate applies once.
    """
    if state.day is None:
        return [(days, ())]
    treatments = state.treatments + state.planned
    daily_rate_names = (
        tuple(
            therapy.kill_rate.name
            for therapy in THERAPIES
            if any(therapy.is_active(treatment, day) for treatment in treatments)
        )
        for day in range(state.day, state.day + days)
    )
    return [(len(list(period)), rate_names) for rate_names, period in groupby(daily_rate_names)]
