"""Infer a file's sequence, and a session's day or date, from names and BIDS tables."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.core.tables import read_table
from twin.observers.session import vocabulary
from twin.observers.session.vocabulary import T1_WEIGHTING, compile_word_pattern, normalize_name

MASK_ROLE = "mask"
FILE_ROLES = (*SEQUENCES, MASK_ROLE)
UNUSED_ROLE = "unused"  # A recognised but unused volume, such as a diffusion map or a template.
BRAIN_MASK_ROLE = "brain mask"

_DAYS_PER_UNIT = {"day": 1, "week": 7}
_DAY_COUNT_PATTERN = re.compile(r"(?<![a-z])(day|week)[-_ ]?(-?\d{1,5})(?![.,]?\d)", re.IGNORECASE)
_BRATS_REG_PATTERN = re.compile(r"BraTSReg_\d+_\d\d_(\d{4})")
# Only year-first dates are unambiguous. Eight digits inside a longer name may be an ID.
_DATE_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.](\d\d)[-_.](\d\d)(?!\d)")
_COMPACT_DATE_PATTERN = re.compile(
    r"(?:^|^ses-|(?<![a-z])(?:day|date)[-_ ]?)((?:19|20)\d\d)(\d\d)(\d\d)$", re.IGNORECASE
)
# The number after "day" or "week" may be part of a date, or a week of the calendar.
_CALENDAR_PATTERN = re.compile(
    r"(?<!\d)\d\d?([-_. ])\d\d?\1(?:19|20)?\d\d(?!\d)"  # 01-03-2024, 01.03.24
    r"|(?<!\d)\d{1,4}(?:st|nd|rd|th)?[-_. ]?"
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)(?![a-z])"  # 01Mar2024, 2024-Mar-01
    r"|(?<!\d)(?:19|20)\d\d[-_. ]w?\d\d(?!\d)"  # 2024-03, 2024-W09
    r"|(?<!\d)(?:19|20)\d\d(?:年|[-_. ]\d[-_. ]\d\d?(?!\d))"  # 2024-3-1
    r"|(?<!\d)(?:0[1-9]|1[0-2])[-_.](?:19|20)\d\d(?!\d)"  # 03-2024
    r"|week[-_ ]?(?:\d\d?[-_. ])?(?:19|20)\d\d(?!\d)",  # week_09_2024
    re.IGNORECASE,
)
_BIDS_SESSIONS_COLUMNS = {"session_id": (), "acq_time": ()}
_BIDS_SCANS_COLUMNS = {"filename": (), "acq_time": ()}

_TARGET_SPACE_PATTERN = compile_word_pattern(
    r"(?:to|in|on|space|reg|coreg) (?:t1\w*|ct1|t2\w*|flair|atlas|template)"
)

_SEGMENTATION_PATTERN = compile_word_pattern(
    r"(?:tumou?r|lesion|seg)?(?:mask|seg|segm|segmentation|label|labelmap)s?\d*"
    r"|dseg|roi|gt|truth|annotations?|contours?"
)
_TUMOUR_PATTERN = compile_word_pattern(r"(?:tumou?r|lesion)s?(?:mask|seg)?|gtv")
_BRAIN_MASK_PATTERN = compile_word_pattern(r"(?:brain|bet|hdbet|strip|synthstrip) ?mask|mask brain")
_ANATOMY_PATTERN = compile_word_pattern(
    r"brain|bet|hdbet|head|skull|strip|synthstrip|foreground|deface|wm|gm|csf|tissue"
)
# Analysis tools write these; `vocabulary` has the acquisitions that are not used.
_DERIVED_FILE_PATTERN = compile_word_pattern(
    r"minus|difference|delta|fa(?! \d\d?\b)|b0|pet|aseg|aparc|synthseg"
    r"|proxy|probability|probseg|uncertainty|warp"
)
_ECHO_PATTERN = compile_word_pattern(r"(?:e|echo ?)(\d)")
# These mark an unused volume only if no sequence is named, unlike in "t1c_atlas".
_TEMPLATE_PATTERN = compile_word_pattern(r"template|atlas")


def classify_filename(stem: str, directory_names: Sequence[str] = ()) -> str | None:
    """Return one of `FILE_ROLES`, `BRAIN_MASK_ROLE` or `UNUSED_ROLE`. None if it is ambiguous.

    Args:
        stem: The file name without its extension.
        directory_names: The parent directories, outermost first. They are stripped from the start
            of `stem`, where they do not describe the content.
    """
    name = full_name = normalize_name(stem)
    for directory_name in directory_names:
        name = name.removeprefix(normalize_name(directory_name) + " ")
    return _classify_normalized_name(name) or _classify_normalized_name(full_name)


def resolve_t1_flair(roles: Mapping[Path, str | None]) -> dict[Path, str | None]:
    """Return `roles` with an ambiguous "t1_flair" as T1n, if they have a FLAIR and no T1n."""
    if "flair" not in roles.values() or "t1n" in roles.values():
        return dict(roles)
    return {
        path: "t1n"
        if role is None and vocabulary.T1_FLAIR_PATTERN.search(normalize_name(path.name))
        else role
        for path, role in roles.items()
    }


def choose_preferred_image(stems: Sequence[str], role: str) -> int | None:
    """Return the index of the best of `stems` for `role`, if all are images of one acquisition.

    They may differ only in their echo and component, such as Dixon water and in-phase.
    Otherwise, or if the best is not unique, return None.
    """
    shared_names, ranks = set(), []
    for stem in stems:
        name = normalize_name(stem)
        shared_name, component = vocabulary.split_component(_ECHO_PATTERN.sub("", name).strip())
        # dcm2niix appends the series number, which differs between components.
        shared_names.add(re.sub(r"^\d+ | \d+$", "", shared_name))
        echo_rank = _parse_echo_number(name) * (-1 if role in ("t1c", "t1n") else 1)
        ranks.append((vocabulary.RANK_BY_COMPONENT.get(component, 0), echo_rank))
    is_decided = role in SEQUENCES and len(shared_names) == 1 and ranks.count(max(ranks)) == 1
    return ranks.index(max(ranks)) if is_decided else None


def _parse_echo_number(name: str) -> int:
    return int(match[1]) if (match := _ECHO_PATTERN.search(name)) else 1


def _classify_normalized_name(name: str) -> str | None:
    name = _TARGET_SPACE_PATTERN.sub("", name).strip()
    if _BRAIN_MASK_PATTERN.search(name) and not _TUMOUR_PATTERN.search(name):
        return BRAIN_MASK_ROLE
    weightings = vocabulary.find_weightings(name)
    is_long_echo = weightings == {"t2w"} and _parse_echo_number(name) > 1
    is_unused = (
        vocabulary.find_exclusion_reason(name)
        or _DERIVED_FILE_PATTERN.search(name)
        or (vocabulary.PROTON_DENSITY_PATTERN.search(name) and not is_long_echo)
    )
    if _SEGMENTATION_PATTERN.search(name):
        is_other_structure = _ANATOMY_PATTERN.search(name) or is_unused
        return UNUSED_ROLE if is_other_structure and not _TUMOUR_PATTERN.search(name) else MASK_ROLE
    if is_unused or vocabulary.split_component(name)[1] in vocabulary.UNUSABLE_COMPONENTS:
        return UNUSED_ROLE
    if not weightings:
        if _TUMOUR_PATTERN.search(name):
            return MASK_ROLE
        return UNUSED_ROLE if _TEMPLATE_PATTERN.search(name) else None
    # "Ax T1 FLAIR" and "T1 FLAIR +C" are series descriptions; "t1_flair" may name a time point.
    is_description = vocabulary.PLANE_PATTERN.search(name) or (
        vocabulary.T1_FLAIR_PATTERN.search(name)
        and vocabulary.parse_contrast_status(name) is not None
    )
    if len(weightings) > 1 and not is_description:
        return None
    weighting = vocabulary.parse_weighting(name)
    return _classify_t1(name) if weighting == T1_WEIGHTING else weighting


def _classify_t1(name: str) -> str | None:
    if vocabulary.T1C_PATTERN.search(name):
        return None if vocabulary.T1N_PATTERN.search(name) else "t1c"
    if (has_contrast := vocabulary.parse_stated_contrast(name)) is not None:
        return "t1c" if has_contrast else "t1n"
    name, protocol_count = vocabulary.BOTH_STATUSES_PATTERN.subn("", name)
    # Before the T1 keyword, "post" may name the visit.
    t1_offset = match.start() if (match := vocabulary.T1_PATTERN.search(name)) else 0
    if vocabulary.POST_CONTRAST_HINT_PATTERN.search(name, t1_offset):
        return "t1c"
    if protocol_count and vocabulary.parse_contrast_status(name) is None:
        return None
    return None if vocabulary.POST_CONTRAST_HINT_PATTERN.search(name) else "t1n"


def parse_day_from_name(name: str) -> int | None:
    """Return the day in a name such as "day-90" or "week-012". None if absent or ambiguous."""
    if match := _BRATS_REG_PATTERN.fullmatch(name):
        return int(match[1])
    name = _CALENDAR_PATTERN.sub("/", _DATE_PATTERN.sub("/", name))
    days = {
        int(count) * _DAYS_PER_UNIT[unit.lower()]
        for unit, count in _DAY_COUNT_PATTERN.findall(name)
    }
    return days.pop() if len(days) == 1 else None


def parse_date_from_name(name: str) -> datetime.date | None:
    """Return the year-first date in `name`. None if it is absent, invalid or ambiguous."""
    dates = _DATE_PATTERN.findall(name) + _COMPACT_DATE_PATTERN.findall(name)
    try:
        return datetime.date(*map(int, dates[0])) if len(dates) == 1 else None
    except ValueError:  # The digits are not a valid date.
        return None


def parse_rank_from_name(name: str) -> int:
    """Return the last number of at most three digits in `name`, or 0."""
    numbers = re.findall(r"(?<!\d)\d{1,3}(?!\d)", name)
    return int(numbers[-1]) if numbers else 0


def read_bids_date(visit_directory: Path) -> datetime.date | None:
    """Return the `acq_time` date from the sessions table, else the scans table's earliest.

    Raises:
        InputError: If a table is malformed, or an `acq_time` is not in ISO 8601 format.
    """
    for table_path in visit_directory.parent.glob("sub-*_sessions.tsv"):
        rows = [
            row
            for row in read_table(table_path, _BIDS_SESSIONS_COLUMNS)
            if row["session_id"] == visit_directory.name
        ]
        if date := _find_earliest_date(rows, table_path):
            return date
    for table_path in visit_directory.glob("sub-*_scans.tsv"):
        rows = [
            row
            for row in read_table(table_path, _BIDS_SCANS_COLUMNS)
            if row["filename"].startswith("anat")
        ]
        if date := _find_earliest_date(rows, table_path):
            return date
    return None


def _find_earliest_date(
    rows: Iterable[Mapping[str, str]], table_path: Path
) -> datetime.date | None:
    times = {row.get("acq_time", "") for row in rows} - {"", "n/a"}
    try:
        return min((datetime.datetime.fromisoformat(time).date() for time in times), default=None)
    except ValueError as error:
        raise InputError(
            f"{table_path} has an acq_time that is not a date ({error}). "
            "Write it as 2024-03-01T09:30:00, or as n/a."
        ) from error
