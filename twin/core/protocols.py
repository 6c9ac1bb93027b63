"""The three plug-in protocols and their optional extensions.

Every method must be pure: its result depends only on its arguments and the plug-in's configuration,
and it modifies no argument. It has no access to the store or to later visits.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from twin.core.labels import Segmentation
from twin.core.scan import Memory, Observation, Scan
from twin.core.state import Forecast, Prior, Proposal, State


@runtime_checkable
class Observer(Protocol):
    """A plug-in that segments scans. Its entry-point group is `twin.observers`."""

    def observe(self, scan: Scan, memory: Memory) -> Observation:
        """Segment one visit's scan.

        Args:
            scan: The visit's images on the twin's grid.
            memory: This observer's memory after the previous visit with images; empty at the first.

        Returns:
            An observation with uint8 labels on `scan.grid`, and the memory for the next visit.
        """
        ...


@runtime_checkable
class ProcessModel(Protocol):
    """A plug-in that predicts tumour evolution. Its entry-point group is `twin.process_models`."""

    def propose(self, state: State, days: int) -> Proposal:
        """Predict the tumour proxy at a later time.

        Args:
            state: The state after the latest visit. `state.planned` holds the treatments that start
                within the horizon.
            days: The forecast horizon, counted from that visit.

        Returns:
            A proposal for `days`, with a proxy in [0, 1] on `state.grid`.
        """
        ...


@runtime_checkable
class Assimilator(Protocol):
    """A plug-in that updates the state and gates proposals.

    Its entry-point group is `twin.assimilators`.
    """

    def assimilate(self, prior: Prior, observation: Observation) -> State:
        """Combine a visit's observation with the prediction for that visit.

        Args:
            prior: The previous state and the process model's proposal, where they exist.
            observation: The new visit's scan and segmentation.

        Returns:
            The state after the visit, with a proxy in [0, 1] on the twin's grid, anchored on
            `observation` or on `prior.previous.anchor`. The engine sets its `day`, `interval_days`,
            `treatments`, `focus_mm` and `measurements`.
            `twin.assimilation.innovation.observed_state` builds one from the observation.
        """
        ...

    def gate(self, state: State, proposal: Proposal) -> Forecast:
        """Decide how much of a proposed change the forecast applies.

        Args:
            state: The state from which `proposal` was computed.
            proposal: The process model's ungated prediction.

        Returns:
            A forecast for `proposal.days`, with a proxy in [0, 1] on `state.grid`.
        """
        ...


@runtime_checkable
class Remembering(Protocol):
    """An optional protocol for an observer whose memory includes visits that it did not segment."""

    def remember(self, scan: Scan, segmentation: Segmentation, memory: Memory) -> Memory:
        """Update the memory with a visit that another source segmented.

        Args:
            scan: The visit's images on the twin's grid.
            segmentation: The visit's labels on the same grid, such as a user's mask.
            memory: The memory from earlier visits; empty at the first.

        Returns:
            The memory for the next visit.
        """
        ...


@runtime_checkable
class Selective(Protocol):
    """An optional protocol for an assimilator that supports only some process models."""

    def objection(self, model: ProcessModel) -> str | None:
        """Return None if `model` is supported, or else a user-facing reason with its remedy."""
        ...


@dataclass(frozen=True)
class ModelInfo:
    """A plug-in's identity and provenance, exposed as its optional `info` attribute.

    Attributes:
        fingerprint: An input to cache keys. It must change whenever the weights or settings do.
        preset: The name of the network configuration, if any.
        trained_on: A description of the training data, if any.
        horizon_days: The minimum and maximum visit interval in the training data.
        training_scans: The digests of the training scans, used to detect evaluation on them.
        treatments: The treatment kinds whose effect a process model includes in its proposals.
    """

    fingerprint: str = ""
    preset: str | None = None
    trained_on: str | None = None
    horizon_days: tuple[int, int] | None = None
    training_scans: frozenset[str] = frozenset()
    treatments: frozenset[str] = frozenset()
