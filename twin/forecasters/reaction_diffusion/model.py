"""The reaction-diffusion process model."""

import math
from collections.abc import Iterator, Sequence

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.parametric import Member, Parameter, mean_proposal
from twin.core.protocols import ModelInfo
from twin.core.state import Proposal, State
from twin.forecasters.reaction_diffusion.therapy import THERAPIES, split_into_treatment_periods

SPEED_PARAMETER, INFILTRATION_PARAMETER = "front_speed_mm_per_day", "infiltration_mm"
MAX_SPEED_MM_PER_DAY = 0.5
MAX_SIMULATION_DAYS = 3650


class ReactionDiffusionModel:
    """Models tumour cell density u with diffusion, proliferation and treatment-induced death.

        du/dt = div(D grad u) + (rho - kill(t)) u (1 - u)

    The parameters are the front speed, 2 sqrt(D rho), and the front length, sqrt(D / rho), because
    scans constrain the speed far better than D or rho. A negative speed means a negative rho: a
    shrinking tumour.
    """

    def __init__(self, speed_mm_per_day: float | str = 0.01) -> None:
        """Set the median of the speed prior, which is used unless an assimilator fits the speed.

        Raises:
            InputError: `speed_mm_per_day` is not a number from -0.5 to 0.5.
        """
        self.parameters = (
            Parameter(SPEED_PARAMETER, _parse_speed(speed_mm_per_day), 0.05),
            Parameter(INFILTRATION_PARAMETER, 2.0, 0.3, positive=True),
            *(therapy.kill_rate for therapy in THERAPIES),
        )
        self.info = ModelInfo(
            fingerprint=repr([(p.median, p.spread) for p in self.parameters]),
            treatments=frozenset(kind for therapy in THERAPIES for kind in therapy.kinds),
        )

    def propose(self, state: State, days: int) -> Proposal:
        return mean_proposal(self, state, days)

    def simulate(self, state: State, days: int, members: Sequence[Member]) -> Iterator[Volume]:
        """Yield each member's cropped proxy after `days`.

        Raises:
            InputError: `days` exceeds `MAX_SIMULATION_DAYS`.
        """
        from twin.forecasters.reaction_diffusion.growth import (  # Numba is slow to import.
            TravellingWave,
            simulate_growth,
        )

        if days > MAX_SIMULATION_DAYS:
            raise InputError(
                f"The reaction-diffusion model runs for at most {MAX_SIMULATION_DAYS} days; "
                f"got days={days}. "
                "Check --days and the visits' days, or use another model."
            )
        periods = split_into_treatment_periods(state, days)
        waves = [
            TravellingWave(
                member[SPEED_PARAMETER],
                member[INFILTRATION_PARAMETER],
                tuple(
                    (duration_days, sum(member[name] for name in rate_names))
                    for duration_days, rate_names in periods
                ),
            )
            for member in members
        ]
        return simulate_growth(state, waves)


def _parse_speed(text: float | str) -> float:
    try:
        speed = float(text)
    except ValueError:
        speed = math.nan
    if not abs(speed) <= MAX_SPEED_MM_PER_DAY:
        raise InputError(
            f"speed_mm_per_day must be a number from -{MAX_SPEED_MM_PER_DAY} to "
            f"{MAX_SPEED_MM_PER_DAY}; got {text!r}. Pass it as in reaction-diffusion:0.05."
        )
    return speed
