"""Progress reporting for long-running operations."""

from collections.abc import Callable

# The callback receives a short description at the start of each step.
ProgressCallback = Callable[[str], None]


def ignore_progress(_step: str) -> None:
    """Discard a progress message. This is the default `ProgressCallback`."""
