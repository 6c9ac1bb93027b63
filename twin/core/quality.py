"""The stored outcome of a visit's quality checks."""

from collections.abc import Iterable
from typing import Literal, SupportsFloat

from twin.core.schema import Record

# Part of the key of every cache of checked visits. Increment it when a check changes.
QUALITY_CHECKS_VERSION = 3

QualityOutcome = Literal["passed", "warning", "failed", "refused"]


class QualityFinding(Record):
    """The result of one quality check.

    Attributes:
        check: The check's name, such as "coverage".
        outcome: "warning" asks for review and changes no result. "failed" makes the visit not
            evaluable. "refused" raises an `InputError`, so it is never stored.
        value: The measured value, in the check's own unit. None if it could not be measured.
        message: Full sentences that give the cause and the remedy; empty if the check passed. It
            names sequences and no paths, which may identify a person.
        sequence: The sequence, or "mask", that was checked. None for the whole visit.
    """

    check: str
    outcome: QualityOutcome
    value: float | None = None
    message: str = ""
    sequence: str | None = None

    @classmethod
    def from_measurement(
        cls,
        check: str,
        value: SupportsFloat | None,
        outcome: QualityOutcome,
        message: str,
        sequence: str | None = None,
    ) -> QualityFinding:
        """Return a finding with `value` rounded, and without `message` if the check passed."""
        return cls(
            check=check,
            outcome=outcome,
            value=None if value is None else round(float(value), 3),
            message="" if outcome == "passed" else message,
            sequence=sequence,
        )


def is_evaluable(findings: Iterable[QualityFinding]) -> bool:
    """Return whether no check among `findings` failed."""
    return all(finding.outcome != "failed" for finding in findings)


def list_checks(findings: Iterable[QualityFinding], outcome: QualityOutcome) -> list[str]:
    """Return the distinct names of the checks with `outcome`, in order."""
    return list(dict.fromkeys(f.check for f in findings if f.outcome == outcome))


def list_messages(findings: Iterable[QualityFinding]) -> list[str]:
    """Return the distinct messages of the checks that did not pass, in order."""
    return list(dict.fromkeys(f.message for f in findings if f.outcome != "passed"))
