"""Writers of an evaluation's CSV and JSON files."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from twin.core.redaction import redact_directories
from twin.core.tables import write_table

# The subdirectory of the output directory with the per-patient results from which a rerun resumes.
CACHE_DIRECTORY_NAME = "cache"


def write_rows(path: Path, rows: pd.DataFrame, columns: tuple[str, ...]) -> None:
    """Write the `columns` of `rows` as a table. A missing value is written as an empty cell."""
    table = rows.reindex(columns=list(columns)).convert_dtypes().astype(object)
    write_table(path, columns, table.where(table.notna(), None).itertuples(index=False))


def write_json(path: Path, document: dict[str, Any]) -> None:
    """Write `document`, indented, without the local directories in any `message`.

    Raises:
        ValueError: If `document` contains NaN or infinity.
    """
    redacted = json.loads(json.dumps(document), object_hook=_redact_message)
    path.write_text(json.dumps(redacted, indent=2, allow_nan=False) + "\n")


def _redact_message(entry: dict[str, Any]) -> dict[str, Any]:
    if isinstance(message := entry.get("message"), str):
        return entry | {"message": redact_directories(message)}
    return entry
