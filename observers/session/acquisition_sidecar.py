"""Refine the roles of NIfTI files with the JSON sidecars that dcm2niix and BIDS put beside them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_pascal

from twin.core.scan import SEQUENCES
from twin.observers.dicom.classification import (
    UNKNOWN_WEIGHTING_REASON,
    AcquisitionParameters,
    classify_weighting,
    is_contrast_agent,
)
from twin.observers.session.directory_listing import VOLUME_SUFFIX_PATTERN
from twin.observers.session.filenames import UNUSED_ROLE
from twin.observers.session.vocabulary import (
    PROTON_DENSITY_PATTERN,
    T1_WEIGHTING,
    normalize_name,
    parse_contrast_status,
)

_MAX_ECHO_SECONDS = 1  # A larger EchoTime is not in seconds, so the timing is ignored.


class _AcquisitionSidecar(BaseModel):
    """The BIDS keys that identify a sequence. Times are in seconds."""

    model_config = ConfigDict(frozen=True, alias_generator=to_pascal, coerce_numbers_to_str=True)

    series_description: str = ""
    protocol_name: str = ""
    image_type: tuple[str, ...] = ()
    scanning_sequence: str | tuple[str, ...] = ""
    repetition_time: float = 0
    echo_time: float = 0
    inversion_time: float = 0
    contrast_bolus_agent: str = ""
    contrast_bolus_ingredient: str = ""

    @property
    def has_contrast_agent(self) -> bool:
        return is_contrast_agent(self.contrast_bolus_agent or self.contrast_bolus_ingredient)

    @property
    def acquisition(self) -> AcquisitionParameters:
        ms_per_unit = 1000 if self.echo_time < _MAX_ECHO_SECONDS else 0
        return AcquisitionParameters(
            description=self.series_description or self.protocol_name,
            image_type=self.image_type,
            techniques=re.findall(r"[A-Z]+", str(self.scanning_sequence)),
            repetition_ms=self.repetition_time * ms_per_unit,
            echo_ms=self.echo_time * ms_per_unit,
            inversion_ms=self.inversion_time * ms_per_unit,
        )


def refine_roles(roles: Mapping[Path, str | None]) -> dict[Path, str | None]:
    """Return `roles`, which come from the file names of one session, corrected by the sidecars.

    The timing and the image type take precedence over a name. A name that states the contrast
    status takes precedence over the description, and both over the contrast agent.
    """
    refined, paths_with_agent = dict(roles), []
    for path, role in roles.items():
        stem = VOLUME_SUFFIX_PATTERN.sub("", path.name)
        name = normalize_name(stem)
        is_dual_echo = role == UNUSED_ROLE and PROTON_DENSITY_PATTERN.search(name)
        if not (role is None or role in SEQUENCES or is_dual_echo):
            continue
        if not (sidecar := _read_acquisition_sidecar(path.with_name(f"{stem}.json"))):
            continue
        refined[path] = _classify_weighting(sidecar.acquisition, role)
        if refined[path] != T1_WEIGHTING:
            continue
        named_status = parse_contrast_status(name)
        status = sidecar.acquisition.contrast_in_description
        if role == "t1c" or (role == "t1n" and named_status is False):
            status = role == "t1c"
        # The "post" in "post_t1" may name the visit, so it neither confirms nor excludes contrast.
        refined[path] = "t1c" if status else None if status is None and named_status else "t1n"
        if status is None and sidecar.has_contrast_agent:
            paths_with_agent.append(path)
    # Some scanners record the agent on every series of the study.
    if "t1c" not in refined.values():
        refined |= dict.fromkeys(paths_with_agent, "t1c")
    return refined


def _classify_weighting(acquisition: AcquisitionParameters, role: str | None) -> str | None:
    """Return a weighting or `UNUSED_ROLE`. Return `role` if `acquisition` is uninformative."""
    if role in SEQUENCES:  # A user may have chosen the series despite its description.
        acquisition = replace(acquisition, description=role)
    weighting, exclusion_reason = classify_weighting(acquisition)
    has_timing = acquisition.echo_ms and acquisition.repetition_ms
    if exclusion_reason == UNKNOWN_WEIGHTING_REASON and not has_timing:
        return role
    return weighting or UNUSED_ROLE


def _read_acquisition_sidecar(path: Path) -> _AcquisitionSidecar | None:
    """Return None if `path` is absent or not a BIDS sidecar; other tools write JSON there too."""
    try:
        return _AcquisitionSidecar.model_validate_json(path.read_bytes())
    except OSError, ValidationError:
        return None
