"""The data types of the assimilation cycle: state, proposal, prior and forecast."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from twin.core.grid import Grid
from twin.core.labels import TUMOUR_TISSUES, Tissue
from twin.core.proxy import integrate_proxy_ml
from twin.core.scan import Observation
from twin.core.surgery import flag_postoperative_visits, has_cavity
from twin.core.treatment import Treatment
from twin.core.volume_series import Measurement

if TYPE_CHECKING:
    from twin.core.protocols import ProcessModel

# An ensemble: each parameter name maps to an array of shape (member_count,).
EnsembleParameters = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class State:
    """The twin's estimate immediately after a visit.

    Attributes:
        anchor: The observation whose MRI and cavity the process model receives. It is the latest
            one, unless the assimilator ignores observations.
        proxy: The estimated tumour proxy, in [0, 1] with shape `grid.shape`.
        day: The day of the visit; None if it is undated.
        interval_days: The time since the previous visit, over which `innovation` accumulated. None
            at the first visit, or if either visit is undated.
        innovation: The mean absolute difference between the observed and the proposed proxy,
            normalized to 128^3 voxels of 1 mm. None without a comparable proposal.
        after_surgery: Whether `twin.core.surgery` finds an operation since the previous visit.
        focus_mm: The centre of the most recently observed tumour, in RAS mm.
        treatments: The treatments that started on or before `day`.
        planned: The treatments that start after `day`. They are not stored with the state, and a
            process model receives only those within its horizon.
        parameters: The fitted ensemble, as one (member_count,) array per parameter name. Empty if
            the assimilator fits none.
        cavity_of_unknown_age: Whether a cavity appears after a visit whose labels have no cavity
            class, so that it may predate that visit.
        measurements: The day and volumes of each visit up to this one, for the surgery rule.
    """

    anchor: Observation
    proxy: np.ndarray
    day: int | None = None
    interval_days: int | None = None
    innovation: float | None = None
    after_surgery: bool = False
    focus_mm: tuple[float, ...] | None = None
    treatments: tuple[Treatment, ...] = ()
    planned: tuple[Treatment, ...] = ()
    parameters: EnsembleParameters = field(default_factory=dict)
    cavity_of_unknown_age: bool = False
    measurements: tuple[Measurement, ...] = ()

    @property
    def grid(self) -> Grid:
        """The twin's 1 mm RAS grid."""
        return self.anchor.scan.grid

    @property
    def maybe_after_surgery(self) -> bool:
        """Whether surgery may explain the change since the previous visit, confounding growth."""
        return self.after_surgery or self.cavity_of_unknown_age

    @property
    def estimates(self) -> dict[str, dict[str, float]]:
        """The ensemble "mean" and "sd" (standard deviation) of each parameter, by name."""
        return {
            name: {"mean": float(values.mean()), "sd": float(values.std())}
            for name, values in sorted(self.parameters.items())
        }

    def apply_surgery_rule(
        self, earlier_visits: Sequence[Measurement], volumes_ml: Mapping[str, float | None]
    ) -> State:
        """Return the state with `measurements` and both surgery flags decided.

        The flags that it has on entry count as evidence; `day` and `treatments` must be set.

        Args:
            earlier_visits: The visits before this one, in time order.
            volumes_ml: This visit's observed volumes, which `anchor` may not hold.
        """
        visit = Measurement(self.day, volumes_ml, self.after_surgery)
        after_surgery = flag_postoperative_visits((*earlier_visits, visit), self.treatments)[-1]
        was_cavity_unknown = (
            bool(earlier_visits) and earlier_visits[-1].volumes_ml.get("cavity") is None
        )
        unknown_age = self.cavity_of_unknown_age or (was_cavity_unknown and has_cavity(visit))
        return replace(
            self,
            after_surgery=after_surgery,
            cavity_of_unknown_age=unknown_age and not after_surgery,
            measurements=(*earlier_visits, replace(visit, after_surgery=after_surgery)),
        )

    def with_planned_treatments(
        self, treatments: Iterable[Treatment], days: float = np.inf
    ) -> State:
        """Return the state with `planned` set to the `treatments` that start in the next `days`."""
        day = np.inf if self.day is None else self.day  # an undated state has no planned treatments
        planned = tuple(t for t in treatments if day < t.day <= day + days)
        return self if planned == self.planned else replace(self, planned=planned)

    def restrict_to_tissues(self, tissues: frozenset[Tissue]) -> State:
        """Return the state as if its anchor distinguished only the tumour classes in `tissues`.

        If that removes a class, the proxy is recomputed from the anchor's labels.
        """
        segmentation = self.anchor.segmentation
        if not (excluded_tissues := (segmentation.known & TUMOUR_TISSUES) - tissues):
            return self
        restricted = replace(segmentation, known=segmentation.known - excluded_tissues)
        anchor = replace(self.anchor, segmentation=restricted)
        return replace(self, anchor=anchor, proxy=anchor.proxy)


@dataclass(frozen=True, eq=False)
class Proposal:
    """A process model's ungated prediction.

    Attributes:
        grid: The twin's grid.
        days: The forecast horizon.
        proxy: The predicted tumour proxy, in [0, 1] with shape `grid.shape`.
        change_probability: The probability that each voxel changes, in [0, 1] with shape
            `grid.shape`. Gates treat None as 1 everywhere.
    """

    grid: Grid
    days: int
    proxy: np.ndarray
    change_probability: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Prior:
    """The information available about a visit before it is observed.

    Attributes:
        day: The day of the new visit; None if it is undated.
        treatments: The treatments that started on or before `day`. Those that started after the
            previous visit are also in `previous.planned`.
        previous: The state after the previous visit; None at the first visit.
        proposal: The prediction for this visit; None at the first visit or if the interval is
            unknown.
        comparable: The prediction restricted to `shared`. It is `proposal` itself unless the new
            visit distinguishes fewer classes, and None without a proposal or a shared class.
        shared: The tumour classes that are known at both visits.
        model: The process model that computed the proposals.
    """

    day: int | None
    treatments: tuple[Treatment, ...] = ()
    previous: State | None = None
    proposal: Proposal | None = None
    comparable: Proposal | None = None
    shared: frozenset[Tissue] = frozenset()
    model: "ProcessModel | None" = None

    @property
    def earlier_visits(self) -> tuple[Measurement, ...]:
        """The preceding visits; only the latest one if `previous.measurements` is empty."""
        if (previous := self.previous) is None:
            return ()
        volumes_ml = previous.anchor.segmentation.volumes_ml
        return previous.measurements or (Measurement(previous.day, volumes_ml),)


@dataclass(frozen=True, eq=False)
class Forecast:
    """A proposal after gating by an assimilator.

    Attributes:
        grid: The twin's grid.
        days: The forecast horizon.
        proxy: The forecast tumour proxy, in [0, 1] with shape `grid.shape`.
        tier: The name of the gate's branch that applied, such as "persistence".
        reason: A user-facing explanation of why that tier applied.
        change_burden: The volume that the proposal changes, as a fraction of 128^3 mm^3. None if
            the gate does not compute it.
    """

    grid: Grid
    days: int
    proxy: np.ndarray
    tier: str
    reason: str
    change_burden: float | None = None

    @property
    def proxy_ml(self) -> float:
        """The integral of `proxy` in mL."""
        return integrate_proxy_ml(self.proxy, self.grid)
