"""The interface between parametric process models and assimilators that estimate parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from twin.core.errors import TwinError
from twin.core.grid import Box, Grid, Volume
from twin.core.state import EnsembleParameters, Proposal, State

# One ensemble member: a value for each `Parameter.name` of a model.
Member = Mapping[str, float]


@dataclass(frozen=True)
class Parameter:
    """A patient-specific model parameter with a normal or log-normal prior.

    Attributes:
        name: The key in a `Member`. Include the unit, as in "front_speed_mm_per_day".
        median: The median of the prior, in that unit.
        spread: The standard deviation of the prior; if `positive`, that of its logarithm, so that
            0.7 is about a factor of two in either direction.
        positive: Whether the parameter is strictly positive, with a log-normal prior.

    Raises:
        TwinError: If `median` or `spread` is not finite, `spread` <= 0, or `positive` is set and
            `median` <= 0.
    """

    name: str
    median: float
    spread: float
    positive: bool = False

    def __post_init__(self) -> None:
        lower_bound = 0 if self.positive else -np.inf
        if not (lower_bound < self.median < np.inf and 0 < self.spread < np.inf):
            raise TwinError(
                f"Parameter {self.name!r} has an invalid prior (median={self.median}, "
                f"spread={self.spread}). Use a finite median > {lower_bound} and a finite spread > "
                "0."
            )

    def from_z_score(self, z_score: np.ndarray) -> np.ndarray:
        """Return the values that lie `z_score` prior standard deviations from `median`."""
        offset = self.spread * z_score
        return self.median * np.exp(offset) if self.positive else self.median + offset

    def to_z_score(self, value: np.ndarray) -> np.ndarray:
        """Return the z-scores of `value` under the prior; the inverse of `from_z_score`."""
        return (np.log(value / self.median) if self.positive else value - self.median) / self.spread


@runtime_checkable
class Parametric(Protocol):
    """An optional protocol for a process model whose parameters can be fitted to a patient.

    The ensemble assimilator requires it. Such a model can implement `propose` with `mean_proposal`.
    """

    @property
    def parameters(self) -> Sequence[Parameter]:
        """The parameters to estimate, with their priors."""
        ...

    def simulate(self, state: State, days: int, members: Sequence[Member]) -> Iterable[Volume]:
        """Simulate the tumour proxy for each ensemble member.

        Args:
            state: The initial state.
            days: The forecast horizon, counted from `state.day`.
            members: The parameter values of each simulation.

        Returns:
            One proxy in [0, 1] per member, in order. Each lies on `state.grid` or on a crop of it
            (`Grid.crop`), outside which the proxy is zero.
        """
        ...


def get_fitted_members(model: Parametric, state: State) -> EnsembleParameters:
    """Return the `state.parameters` that `model` declares; an assimilator may store others."""
    names = {parameter.name for parameter in model.parameters}
    return {name: values for name, values in state.parameters.items() if name in names}


def mean_proposal(model: Parametric, state: State, days: int) -> Proposal:
    """Return the mean of `model.simulate` over the ensemble members of `state`.

    Args:
        model: The model to simulate.
        state: The initial state. A parameter absent from `state.parameters` takes its prior median;
            if all are absent, one member is simulated.
        days: The forecast horizon.

    Returns:
        A proposal with a float32 proxy on `state.grid`, and no change probability.

    Raises:
        TwinError: If `model.simulate` returns an invalid grid, value range or number of proxies.
    """
    fitted_members = get_fitted_members(model, state)
    ensemble_size = max(map(len, fitted_members.values()), default=1)
    members = {
        p.name: fitted_members.get(p.name, np.full(ensemble_size, p.median))
        for p in model.parameters
    }
    # Accumulate in float64, so that the mean of identical float32 maps is exact.
    proxy_sum, proxy_count = np.zeros(state.grid.shape), 0
    for box, proxy in simulate_member_proxies(model, state, days, members):
        proxy_sum[box] += proxy
        proxy_count += 1
    proxy_sum /= proxy_count
    return Proposal(state.grid, days, proxy_sum.astype(np.float32))


def simulate_member_proxies(
    model: Parametric, state: State, days: int, members: EnsembleParameters
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each member's box on `state.grid` and its proxy, validating `model.simulate`.

    Raises:
        TwinError: If a proxy is not on a crop of `state.grid` or not in [0, 1], or if the number of
            proxies differs from the number of members.
    """
    rows = np.column_stack(list(members.values())).tolist()
    model_name, proxy_count = type(model).__name__, 0
    for volume in model.simulate(
        state, days, [dict(zip(members, row, strict=True)) for row in rows]
    ):
        box = _locate_crop(volume, state.grid)
        if box is None:
            raise TwinError(
                f"{model_name} simulated a proxy with shape {volume.data.shape} that is not on "
                f"the twin's grid of shape {state.grid.shape}. Use state.grid or a crop of it."
            )
        minimum, maximum = volume.data.min(), volume.data.max()
        if not 0 <= minimum <= maximum <= 1:
            raise TwinError(
                f"{model_name} simulated a proxy with min={minimum}, max={maximum}; expected "
                "values in [0, 1]."
            )
        proxy_count += 1
        yield box, volume.data
    if proxy_count != len(rows):
        raise TwinError(
            f"{model_name} simulated {proxy_count} proxies for {len(rows)} members. Return one "
            "proxy per member."
        )


def _locate_crop(volume: Volume, grid: Grid) -> Box | None:
    """Return the box of `grid` that `volume` occupies, or None if it is not a crop of `grid`."""
    if volume.data.shape != tuple(volume.grid.shape):
        return None
    starts = np.rint(grid.to_index(volume.grid.affine[:3, 3])).astype(int)
    stops = starts + volume.grid.shape
    box = tuple(map(slice, starts.tolist(), stops.tolist(), strict=True))
    is_in_bounds = (starts >= 0).all() and (stops <= grid.shape).all()
    return box if is_in_bounds and grid.crop(box).is_close_to(volume.grid) else None
