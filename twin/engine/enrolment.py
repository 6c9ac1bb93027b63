"""Three-way merge of a cohort's treatments with the changes that `Twin.treat` made since."""

from collections.abc import Iterable
from dataclasses import replace

from twin.core.treatment import Treatment
from twin.stores.schema.records import TwinIndex


def merge_treatments(index: TwinIndex, listed: Iterable[Treatment]) -> set[Treatment]:
    """Return the twin's treatments after importing `listed`.

    A record that the user added, amended or removed stays so until the cohort's record changes.
    The cohort's record then replaces it, and inherits a stated `same_day_scan`.
    """
    current, previous, listed = set(index.treatments), set(index.enrolment.treatments), set(listed)
    added, withdrawn = listed - previous, previous - listed
    manual = current - previous

    def is_same_record(own: Treatment, other: Treatment) -> bool:
        return (own.kind, own.day) == (other.kind, other.day) and own.note in ("", other.note)

    superseded = {own for own in manual if any(is_same_record(own, t) for t in added | withdrawn)}
    stated_orders = {(own.kind, own.day): own.same_day_scan for own in superseded}
    added = {
        replace(t, same_day_scan=t.same_day_scan or stated_orders.get((t.kind, t.day)))
        for t in added
    }
    return (current - superseded - withdrawn) | added
