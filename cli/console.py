"""Terminal output. Markup in user text is not interpreted, and control characters are replaced."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from twin.core.progress import ProgressCallback

UNKNOWN_CELL_TEXT = "-"
LOG_INTERVAL_SECONDS = 30


def sanitize_text(text: str) -> str:
    """Replace each non-printable character with a space if it is whitespace, otherwise with ?."""
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "?"
        for character in text
    )


def print_line(text: str) -> None:
    Console(soft_wrap=True).print(Text(sanitize_text(text)))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. None is shown as `UNKNOWN_CELL_TEXT`; numeric columns are right-aligned."""
    cells = [
        [UNKNOWN_CELL_TEXT if cell is None else sanitize_text(str(cell)) for cell in row]
        for row in rows
    ]
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for column_index, name in enumerate(header):
        is_numeric = all(row[column_index][:1] in "+-0123456789" for row in cells)
        table.add_column(name, justify="right" if is_numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:  # Files and pipes should not be wrapped at 80 columns.
        console.width = 400
    print_line(title)
    console.print(table)


def format_number(value: float | None, decimals: int) -> str | None:
    return None if value is None else f"{value:.{decimals}f}"


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that reports progress on stderr.

    A terminal shows a spinner. A file or pipe receives at most one line every
    `LOG_INTERVAL_SECONDS`.
    """
    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal:
        with console.status("Starting") as status:
            yield lambda step: status.update(Text(sanitize_text(step)))
        return
    last_log_time = monotonic()

    def log_step(step: str) -> None:
        nonlocal last_log_time
        if monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            console.print(Text(sanitize_text(step)))
            last_log_time = monotonic()

    yield log_step
