"""The list of quality checks, and the function that runs them."""

from collections.abc import Callable, Collection, Iterable, Sequence

from twin.core.errors import InputError
from twin.core.quality import QualityFinding
from twin.observers.quality.content.checks import check_content
from twin.observers.quality.coverage import check_coverage
from twin.observers.quality.label_geometry import check_label_geometry
from twin.observers.quality.mask import check_mask_alignment, check_mask_grid
from twin.observers.session.enhancement import check_label_scheme
from twin.observers.session.types import Session

type QualityCheck = Callable[[Session], Iterable[QualityFinding]]

# These also run on a corrected mask, against the visit's stored images.
MASK_CHECKS: tuple[QualityCheck, ...] = (
    check_mask_grid,
    check_mask_alignment,
    check_label_scheme,
    check_label_geometry,
)
# Each receives the preprocessed session, before it is registered to the twin. The checks of the
# images come first, because a wrong image also contradicts a correct mask.
SESSION_CHECKS: tuple[QualityCheck, ...] = (check_content, check_coverage, *MASK_CHECKS)


def check_session(
    session: Session, checks: Sequence[QualityCheck] = SESSION_CHECKS
) -> tuple[QualityFinding, ...]:
    """Run `checks` on a preprocessed session, in order, and return their findings.

    Raises:
        InputError: At the first refusal that the session does not override.
    """
    return resolve_findings(session, (finding for check in checks for finding in check(session)))


def resolve_findings(
    session: Session, findings: Iterable[QualityFinding]
) -> tuple[QualityFinding, ...]:
    """Return `findings` after the overrides of `session`, ready to be stored.

    Raises:
        InputError: At the first refusal that the session does not override.
    """
    resolved = []
    for finding in findings:
        finding = apply_override(finding, session.overridden_checks)
        if finding.outcome == "refused":
            path = session.paths.get(finding.sequence or "", session.directory)
            raise InputError(
                f"{path}: {finding.message} If the input is correct, add --override-check "
                f"{finding.check}."
            )
        resolved.append(finding)
    return tuple(resolved)


def apply_override(finding: QualityFinding, overridden_checks: Collection[str]) -> QualityFinding:
    """Return `finding`, as a warning if it is a failure or a refusal that the user overrode."""
    if finding.check not in overridden_checks or finding.outcome not in ("failed", "refused"):
        return finding
    message = f"The check {finding.check} was overridden. {finding.message}"
    return finding.model_copy(update={"outcome": "warning", "message": message})
