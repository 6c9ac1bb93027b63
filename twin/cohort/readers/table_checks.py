"""Checks that apply to a whole table: the parts that were not read, and ambiguous patient IDs."""

from collections.abc import Iterable, Sequence

from twin.cohort.readers.cell_parsers import normalize_identifier
from twin.cohort.types import Problem
from twin.core.errors import InputError
from twin.core.tables import Table, TableRow
from twin.stores.catalog import normalize_for_comparison


def report_unread_input(table: Table) -> list[Problem]:
    """Return one problem that lists the unrecognised columns, and one for each unread sheet."""
    problems = []
    if table.unknown_columns:
        message = (
            f"{table.path}: these columns are not recognised, so they are ignored: "
            f"{', '.join(map(repr, table.unknown_columns))}. If one is needed, rename it as in "
            "docs/cohorts.md."
        )
        problems.append(Problem(None, None, "unknown-column", message))
    for sheet in table.unread_sheets:
        cause, remedy = (
            ("is hidden", "unhide it")
            if sheet.is_hidden
            else ("has other columns than the table that was read", "give it the same header")
        )
        message = (
            f"{table.path}: sheet {sheet.name!r} {cause}, so it is ignored. "
            f"To include it, {remedy}."
        )
        problems.append(Problem(None, None, "unread-sheet", message))
    return problems


def check_identifier_case(identifiers: Iterable[tuple[str, str]]) -> None:
    """Raise `InputError` if two of the (ID, location) pairs have IDs that differ only in case."""
    first_by_key: dict[str, tuple[str, str]] = {}
    for text, location in identifiers:
        identifier = normalize_identifier(text)
        first, first_location = first_by_key.setdefault(
            normalize_for_comparison(identifier), (identifier, location)
        )
        if first != identifier:
            raise InputError(
                f"{first!r} ({first_location}) and {identifier!r} ({location}) differ only in "
                "case. Spell one person's ID one way, and give two people distinct IDs."
            )


def check_patient_sheets(visit_rows: Sequence[TableRow]) -> list[Problem]:
    """Return a problem if one patient's `visit_rows` are on several sheets.

    Raises:
        InputError: If two sheets list the same day or date, as do a copied sheet and two sites
            that number their patients alike.
    """
    first_by_time: dict[tuple[str, str], TableRow] = {}
    for row in visit_rows:
        first = first_by_time.setdefault((row["day"], row["date"]), row)
        if first.sheet != row.sheet and (row["day"] or row["date"]):
            raise InputError(
                f"{first.location} and {row.location} both list {row['patient']} at "
                f"{row['day'] or row['date']}. Delete a sheet that is a copy, or give two people "
                "distinct IDs."
            )
    sheet_names = dict.fromkeys(row.sheet for row in visit_rows)
    if len(sheet_names) <= 1:
        return []
    patient_id = visit_rows[0]["patient"]
    message = (
        f"{patient_id} has visits on sheets {', '.join(map(repr, sheet_names))}, which are read as "
        "one person's. If they are not, use distinct IDs."
    )
    return [Problem(patient_id, None, "patient-on-several-sheets", message)]
