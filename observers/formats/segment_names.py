"""Assign tissue classes by 3D Slicer's segment names. A redrawn segment takes any free value."""

import re
from dataclasses import replace

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.labels import UNDIVIDED_CORE, Tissue
from twin.observers.formats.label_map import LabelMap
from twin.observers.formats.label_schemes import LabelScheme, get_tissue_by_name
from twin.observers.session.vocabulary import compile_word_pattern, split_words

# The patterns are applied in order, and each removes its words from the name.
_PATTERN_BY_CLASS = {
    class_name: compile_word_pattern(pattern)
    for class_name, pattern in {
        UNDIVIDED_CORE: r"undivided",
        "flair": r"(?:non ?enhancing )?(?:t2 )?flair|o?edema|o?edeme|oe?dem|ed|snfh",
        "non-enhancing": r"(?:non|not|un) ?(?:contrast )?enhanc\w+|ne[ck]ro\w+|ncr|netc?|ncet",
        "enhancing": r"enhanc\w+|c?et",
        "cavity": r"cavity|cavite|cavita|cavidad|resektionsho?e?hle|rc",
    }.items()
}
_QUALIFIER_PATTERN = compile_word_pattern(
    r"tumou?r|core|lesion|region|tissue|abnormality|hyperintens\w+|signal|contrast|gd|and|or"
    r"|peritumou?ral|surrounding|resection|surgical|segment|label|mask|new|copy|corrected|\d+"
)
# Slicer names an imported label after its value, or after an entry of its default colour tables.
_DEFAULT_NAME_PATTERN = re.compile(r"(?:(?:segment|label) ?)?(\d+)")
_COLOUR_TABLE_NAMES = {
    1: ("tissue", "jake"),
    2: ("bone", "elwood"),
    3: ("skin", "gato"),
    4: ("connective tissue", "avery"),
}


def parse_segment_name(name: str) -> str | None:
    """Return the label-scheme class that `name` denotes. None if any other word qualifies it."""
    remainder, class_names = split_words(name), []
    for class_name, pattern in _PATTERN_BY_CLASS.items():
        remainder, match_count = pattern.subn("", remainder)
        if match_count:
            class_names.append(class_name)
    is_unambiguous = len(class_names) == 1 and not _QUALIFIER_PATTERN.sub("", remainder).strip()
    return class_names[0] if is_unambiguous else None


def infer_scheme_from_segments(label_map: LabelMap) -> str | None:
    """Return a scheme with only the named classes. None unless every label value names one."""
    class_names = _parse_segment_names(label_map)
    if not class_names or not class_names.keys() >= set(label_map.values):
        return None
    names_by_tissue = {get_tissue_by_name(name): name for name in sorted(class_names.values())}
    pairs = (f"{tissue.value}={name}" for tissue, name in names_by_tissue.items() if tissue)
    return LabelScheme.from_string(",".join(pairs)).name


def renumber_segments(
    label_map: LabelMap, scheme: LabelScheme, *, allow_unknown_names: bool
) -> LabelMap:
    """Return `label_map` with each segment that names a class set to its value in `scheme`.

    Args:
        label_map: A mask, with or without segment names.
        scheme: The scheme that will be applied to the result.
        allow_unknown_names: Whether a segment with an unrecognised name keeps its value. One with
            the default name of its value does so anyway if the export had that value. Otherwise
            it is a new segment, to which Slicer gave the next free value.

    Raises:
        InputError: If a name is unrecognised, or `scheme` lacks a named class.
    """
    if label_map.cropped is None or not label_map.segment_names:
        return label_map
    class_names, new_values = _parse_segment_names(label_map), {}
    for value in label_map.values:
        name = label_map.segment_names.get(value, str(value))
        subject = f"{label_map.path}: the segment {name!r}, with label value {value},"
        if value in class_names:
            new_value = _find_scheme_value(class_names[value], scheme, {*class_names.values()})
            if new_value is None:
                raise InputError(
                    f"{subject} is {class_names[value]}, but the scheme {scheme.name} has no such "
                    "class. Pass --labels with a scheme that has it, such as brats2024."
                )
        elif allow_unknown_names or (
            value in label_map.exported_values and _is_default_name(name, value)
        ):
            new_value = value
        else:
            raise InputError(
                f"{subject} names no tissue class. Rename it to one of "
                f"{', '.join(tissue.scheme_name for tissue in Tissue)}, delete it, or pass "
                "--labels to assign it by its value."
            )
        new_values[value] = new_value
    data = label_map.cropped.data
    labels = np.select([data == value for value in new_values], list(new_values.values()))
    return replace(
        label_map,
        cropped=Volume(labels.astype(np.int32), label_map.cropped.grid),
        values=tuple(sorted(set(new_values.values()))),
        segment_names={},
    )


def _parse_segment_names(label_map: LabelMap) -> dict[int, str]:
    return {
        value: class_name
        for value, name in label_map.segment_names.items()
        if (class_name := parse_segment_name(name))
    }


def _find_scheme_value(class_name: str, scheme: LabelScheme, class_names: set[str]) -> int | None:
    # An undivided core is non-enhancing only once its enhancing part has been drawn.
    if class_name == UNDIVIDED_CORE and not (scheme.undivided_core or "enhancing" in class_names):
        return None
    tissue = get_tissue_by_name(class_name)
    return next((value for value in scheme.tissues if scheme.tissues[value] is tissue), None)


def _is_default_name(name: str, value: int) -> bool:
    words = split_words(name)
    if match := _DEFAULT_NAME_PATTERN.fullmatch(words):
        return int(match[1]) == value
    return words in _COLOUR_TABLE_NAMES.get(value, ())
