"""Decide which recorded treatments start a new line of therapy."""

import re
from collections.abc import Sequence

from twin.core.treatment import Treatment

POST_TREATMENT_WINDOW_DAYS = 84
# 60 Gy in 30 fractions, for radiotherapy with no end day.
DEFAULT_RADIOTHERAPY_DAYS = 42

_ADJUVANT_KINDS = ("chemotherapy", "ttfields")
_THERAPY_LINE_KINDS = (*_ADJUVANT_KINDS, "immunotherapy", "antiangiogenic", "brachytherapy")
# Words of a note that do not identify the drug.
_SCHEDULE_WORDS = {"cycle", "cycles", "course", "dose", "day", "days", "adjuvant", "concurrent"}
_ALIASES_BY_DRUG = {
    "temozolomide": {"tmz", "temozolomid", "temozolomida", "temodal", "temodar"},
    "lomustine": {"ccnu", "lomustin", "gleostine", "ceenu", "cecenu", "pcv"},
    "carmustine": {"bcnu", "carmustin"},
    "procarbazine": {"procarbazin", "pcv"},
    "vincristine": {"vincristin", "pcv"},
    "bevacizumab": {"bev", "avastin", "mvasi", "zirabev"},
    "irinotecan": {"cpt"},
    "etoposide": {"etoposid"},
}
# Common suffixes of generic names, for the drugs that are not listed above.
_DRUG_SUFFIXES = ("mab", "nib", "parib", "ciclib", "platin", "mustine", "tecan", "taxel", "mide")


def get_radiotherapy_end_day(radiotherapy: Treatment) -> int:
    """Return the recorded end day, or else that of a standard course."""
    if radiotherapy.end_day is None:
        return radiotherapy.day + DEFAULT_RADIOTHERAPY_DAYS
    return radiotherapy.end_day


def find_therapy_lines(treatments: Sequence[Treatment]) -> list[Treatment]:
    """Return the treatments, other than surgery and radiotherapy, that start a line, by day."""
    return sorted(
        (
            treatment
            for treatment in treatments
            if treatment.kind in _THERAPY_LINE_KINDS
            and not any(_is_continuation(treatment, earlier) for earlier in treatments)
        ),
        key=lambda treatment: (treatment.day, treatment.kind),
    )


def _is_continuation(treatment: Treatment, earlier: Treatment) -> bool:
    """Return whether `treatment` is concurrent with, adjuvant to, or a cycle of `earlier`."""
    if earlier.kind == "radiotherapy":
        margin_days = POST_TREATMENT_WINDOW_DAYS if treatment.kind in _ADJUVANT_KINDS else 0
        return earlier.day <= treatment.day <= get_radiotherapy_end_day(earlier) + margin_days
    last_day = earlier.day if earlier.end_day is None else earlier.end_day
    return (
        earlier.kind == treatment.kind
        and earlier.day < treatment.day <= last_day + POST_TREATMENT_WINDOW_DAYS
        and _parse_drug_words(treatment.note) <= _parse_drug_words(earlier.note)
    )


def _parse_drug_words(note: str) -> set[str]:
    """Return the generic names of the drugs in `note` or, if none is recognised, its words."""
    words = set(re.findall(r"[^\W\d_]{3,}", note.casefold())) - _SCHEDULE_WORDS
    drugs = {drug for drug, aliases in _ALIASES_BY_DRUG.items() if words & {drug, *aliases}}
    return drugs | {word for word in words if word.endswith(_DRUG_SUFFIXES)} or words
