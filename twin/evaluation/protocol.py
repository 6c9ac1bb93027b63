"""Evaluation protocols: the split, the scored region and the bootstrap unit."""

from dataclasses import dataclass
from typing import Literal

from twin.evaluation.jobs.selection import Split


@dataclass(frozen=True)
class EvaluationProtocol:
    """The settings of a replay.

    Attributes:
        whole_brain: Score the whole grid, instead of the OASA paper's window.
        resample: The unit that the bootstrap resamples.
        keep_treated: Also score triplets in which a treatment starts.
    """

    name: str
    split: Split
    whole_brain: bool
    resample: Literal["patient", "triplet"]
    keep_treated: bool = False


DEFAULT_PROTOCOL = EvaluationProtocol("default", split="all", whole_brain=True, resample="patient")
PAPER_PROTOCOL = EvaluationProtocol("paper", split="test", whole_brain=False, resample="triplet")
PROTOCOLS = {protocol.name: protocol for protocol in (DEFAULT_PROTOCOL, PAPER_PROTOCOL)}
