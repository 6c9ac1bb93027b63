"""Terminal output for a change of a twin's models."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import twin
from twin.cli.console import UNKNOWN_CELL_TEXT, print_line, print_table
from twin.cli.formatters.patient import VOLUME_HEADERS, format_volume_cells
from twin.core.errors import TwinError

if TYPE_CHECKING:
    from twin.engine.upgrade import Upgrade
    from twin.review.summary import TwinSummary


@contextmanager
def report_upgrades(patients: Iterable[str], store: Path | None, *, json: bool) -> Iterator[None]:
    """Print each upgrade that the block commits to `patients`. With `json`, print it on stderr."""
    from twin.engine.upgrade import describe_upgrade

    summaries_before = _read_summaries(patients, store)
    try:
        yield
    finally:  # The block may fail after a commit.
        with redirect_stdout(sys.stderr if json else sys.stdout):
            for patient, after in _read_summaries(summaries_before, store).items():
                if upgrade := describe_upgrade(summaries_before[patient], after):
                    print_upgrade(upgrade)


def print_upgrade(upgrade: Upgrade) -> None:
    """Print the models that changed, and each visit's volumes before and after."""
    for (_, old), (_, new) in zip(upgrade.before, upgrade.after, strict=True):
        if old.identity != new.identity:
            change = (
                f"a new version of {new.label}"
                if str(old) == str(new)
                else f"{new.label} instead of {old.label}"
            )
            print_line(f"Recomputed {upgrade.patient} with {change}.")
    print_table(
        f"{upgrade.patient}: volumes in mL, before -> after",
        ("Visit", "Day", "Observer", *VOLUME_HEADERS),
        (
            (
                visit.visit,
                "undated" if visit.day is None else visit.day,
                visit.observer,
                *(
                    f"{before or UNKNOWN_CELL_TEXT} -> {after or UNKNOWN_CELL_TEXT}"
                    for before, after in zip(
                        format_volume_cells(visit.before_ml),
                        format_volume_cells(visit.after_ml),
                        strict=True,
                    )
                ),
            )
            for visit in upgrade.visits
        ),
    )
    if any(visit.before_ml != visit.after_ml for visit in upgrade.visits):
        print_line("`twin export --superseded` writes the superseded labels.")


def _read_summaries(patients: Iterable[str], store: Path | None) -> dict[str, TwinSummary]:
    summaries = {}
    for patient in patients:
        with suppress(TwinError):  # The twin is new, or the command itself reports the error.
            summaries[patient] = twin.Twin.open(patient, store).summary()
    return summaries
