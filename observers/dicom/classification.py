"""Classify an acquisition by its parameters, or else by its description. It needs no pydicom."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from twin.observers.session.vocabulary import (
    PROTON_DENSITY_PATTERN,
    T1_WEIGHTING,
    UNUSABLE_COMPONENTS,
    find_exclusion_reason,
    normalize_name,
    parse_contrast_status,
    parse_weighting,
    split_component,
)

UNKNOWN_WEIGHTING_REASON = "not T1, T2 or FLAIR"

# The ImageType values of Siemens, GE and Philips, and those of ComplexImageComponent.
_IMAGE_TYPES_BY_COMPONENT = {
    "fat": {"F", "FAT", "FAT_FRACTION", "FF"},
    "opposed-phase": {"OP", "OPP_PHASE", "OUT_PHASE", "OUT_OF_PHASE"},
    "phase": {"P", "PHASE", "PHASE MAP"},
    "imaginary": {"I", "IMAGINARY"},
    "water": {"W", "WATER"},
    "in-phase": {"IP", "IN_PHASE"},
    "real": {"R", "REAL"},
}
_MIN_T2_ECHO_MS = 50
_REFORMAT_IMAGE_TYPES = {"SECONDARY", "MPR", "REFORMATTED", "RESAMPLED"}
_NO_AGENT_PATTERN = re.compile(
    r"\W*((no(ne|n)?|n|off|false|nein|keine?|ohne|sans|sin|senza|without|0(?![.,]0*[1-9]))(\W.*)?"
    r"|saline|nacl|na|nil|null|aucun|geen|nessuno|ninguno|nenhum"
    r"|unknown|anonym\w*|removed|redacted)?",  # Placeholders are no evidence of an agent.
    re.IGNORECASE,
)
_HYPHENATED_C_PATTERN = re.compile(r"(?<=[^\W_])-c(?![^\W_]|\+)", re.IGNORECASE)


@dataclass(frozen=True)
class AcquisitionParameters:
    """The header values that determine a weighting. Times are in ms, and 0 if absent."""

    description: str
    image_type: Collection[str]
    techniques: Collection[str]
    repetition_ms: float
    echo_ms: float
    inversion_ms: float

    @property
    def tagged_component(self) -> str:
        """The component that `image_type` states, such as "water" or "phase", or ""."""
        matches = (
            component
            for component, values in _IMAGE_TYPES_BY_COMPONENT.items()
            if values.intersection(self.image_type)
        )
        return next(matches, "")

    @property
    def component(self) -> str:
        """`tagged_component`, or else the component in the description."""
        return self.tagged_component or split_component(normalize_name(self.description))[1]

    @property
    def is_derived(self) -> bool:
        """Whether the image is post-processed. Dixon and MP2RAGE reconstructions are not."""
        is_reconstruction = (
            self.component in ("water", "in-phase", "combined") or "UNI" in self.image_type
        ) and _REFORMAT_IMAGE_TYPES.isdisjoint(self.image_type)
        return "DERIVED" in self.image_type and not is_reconstruction

    @property
    def contrast_in_description(self) -> bool | None:
        """True after contrast, False before it, and None if unstated. "T1-C" can mean either."""
        return parse_contrast_status(
            normalize_name(_HYPHENATED_C_PATTERN.sub("", self.description))
        )


def is_contrast_agent(tag_value: str) -> bool:
    """Return whether a ContrastBolusAgent value names an agent, unlike "", "none" or "0 ml"."""
    return (
        not _NO_AGENT_PATTERN.fullmatch(tag_value)
        and parse_contrast_status(normalize_name(tag_value)) is not False
    )


def classify_weighting(acquisition: AcquisitionParameters) -> tuple[str | None, str]:
    """Return (weighting, "") for a T1, T2 or FLAIR series, else (None, exclusion reason)."""
    name = normalize_name(acquisition.description)
    for text in (name, *map(normalize_name, acquisition.image_type)):
        if exclusion_reason := find_exclusion_reason(text):
            return None, exclusion_reason
    if acquisition.component in UNUSABLE_COMPONENTS:
        return None, f"{acquisition.component} image"
    if "EP" in acquisition.techniques:
        return None, "echo-planar"
    weighting, may_be_proton_density = parse_weighting(name), PROTON_DENSITY_PATTERN.search(name)
    if acquisition.echo_ms and acquisition.repetition_ms:
        weighting = _classify_by_timing(acquisition, weighting)
    elif may_be_proton_density and acquisition.echo_ms < _MIN_T2_ECHO_MS:
        weighting = None
    if weighting is None or (may_be_proton_density and weighting == T1_WEIGHTING):
        return None, UNKNOWN_WEIGHTING_REASON
    return weighting, ""


def _classify_by_timing(
    acquisition: AcquisitionParameters, described_weighting: str | None
) -> str | None:
    if acquisition.echo_ms >= _MIN_T2_ECHO_MS and acquisition.repetition_ms >= 1000:
        if acquisition.inversion_ms:
            # A shorter inversion time nulls fat (STIR).
            return "flair" if acquisition.inversion_ms >= 1400 else None
        # Some scanners omit the inversion time.
        return (
            "flair" if described_weighting == "flair" or "IR" in acquisition.techniques else "t2w"
        )
    # A gradient echo is T2* if its echo time is long, and steady-state if described as T2.
    if "GR" in acquisition.techniques:
        return T1_WEIGHTING if acquisition.echo_ms < 12 and described_weighting != "t2w" else None
    has_inversion = acquisition.inversion_ms or "IR" in acquisition.techniques
    has_t1_repetition = (
        acquisition.repetition_ms <= 1000 or has_inversion or described_weighting == T1_WEIGHTING
    )
    return T1_WEIGHTING if acquisition.echo_ms <= 35 and has_t1_repetition else None
