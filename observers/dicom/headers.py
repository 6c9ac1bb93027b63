"""Group DICOM headers into series. No pixel data is read, and no header text is returned."""

import datetime
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue

from twin.core.errors import InputError
from twin.observers.dicom.archive import ArchiveMember, is_dicom, list_members, open_members
from twin.observers.dicom.classification import AcquisitionParameters, is_contrast_agent
from twin.observers.dicom.series import DicomSeries, compute_uid_digest
from twin.observers.dicom.stacks import Frame, build_stacks
from twin.observers.session.vocabulary import split_words

_HEADER_KEYWORDS = (
    *("PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"),
    *("StudyDate", "SeriesDate", "SeriesTime", "AcquisitionTime", "SeriesNumber", "Modality"),
    *("SeriesDescription", "ProtocolName", "ImageType", "ScanningSequence", "ContrastBolusAgent"),
    *("RepetitionTime", "EchoTime", "InversionTime", "Rows", "Columns", "PixelSpacing"),
    *("ImageOrientationPatient", "ImagePositionPatient", "ContrastBolusAgentSequence"),
    *("EchoPulseSequence", "EchoPlanarPulseSequence", "ComplexImageComponent"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)
# These attributes are equal in duplicate copies of a file.
_INSTANCE_KEYWORDS = ("SeriesInstanceUID", "SOPInstanceUID", "ImagePositionPatient")
_GEOMETRY_KEYWORDS = ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing")
# Reading the header of a deflated file would decompress all of it, with no size limit.
_DEFLATED_SYNTAX_UID = pydicom.uid.DeflatedExplicitVRLittleEndian.encode()
# GE marks phase, real and imaginary images only in a private element.
_GE_CREATOR_TAG, _GE_COMPONENT_TAG = 0x00430010, 0x0043102F
_GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_LAST_PLACEHOLDER_YEAR = 1901  # Anonymisers write dates up to this year.

# pydicom logs and warns of each non-conformant value, which may identify the patient.
logging.getLogger("pydicom").propagate = False


def read_series(source_path: Path) -> tuple[list[DicomSeries], int]:
    """Return the MR series in a directory or zip archive, and the count of unreadable files.

    Raises:
        InputError: If the files belong to more than one patient.
    """
    frames_by_series: dict[object, list[Frame]] = {}
    patient_keys, instance_keys, unreadable_count = set(), set(), 0
    with warnings.catch_warnings(action="ignore"):
        for member, file in open_members(list_members(source_path)):
            if not is_dicom(file):
                continue
            try:
                header = _read_header(file)
                instance_key = tuple(_get_text(header, keyword) for keyword in _INSTANCE_KEYWORDS)
                if header.get("Modality") == "MR" and instance_key not in instance_keys:
                    series_key = header.SeriesInstanceUID, int(header.Rows), int(header.Columns)
                    frames = _parse_frames(member, header)
                    frames_by_series.setdefault(series_key, []).extend(frames)
                    instance_keys.add(instance_key)
                    patient_keys.add(_get_patient_key(header))
            except Exception:  # A corrupt header can raise any exception in pydicom.
                unreadable_count += 1
        series = [stack for frames in frames_by_series.values() for stack in build_stacks(frames)]
    if len(patient_keys) > 1:
        raise InputError(
            f"{source_path} holds the scans of {len(patient_keys)} patients, according to "
            "PatientName and PatientID. Put each patient's visit in its own directory."
        )
    return sorted(
        series, key=lambda series_stack: (series_stack.number or 0, series_stack.digest)
    ), unreadable_count


def read_study_digest(member: ArchiveMember) -> str | None:
    """Return the digest of the StudyInstanceUID of `member`. None if its header is unreadable."""
    for _, file in open_members([member]):
        try:
            with warnings.catch_warnings(action="ignore"):
                return compute_uid_digest(_get_text(_read_header(file), "StudyInstanceUID"))
        except Exception:
            break
    return None


def _read_header(file: IO[bytes]) -> pydicom.Dataset:
    if _DEFLATED_SYNTAX_UID in file.read(1024):
        raise ValueError("the deflated transfer syntax is not supported")
    file.seek(0)
    tags: list[Any] = [*_HEADER_KEYWORDS, _GE_CREATOR_TAG, _GE_COMPONENT_TAG]
    return pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=tags)


def _get_patient_key(header: pydicom.Dataset) -> tuple[str, str]:
    """Return the ID and normalized name; workstations vary a name's padding and separators."""
    return _get_text(header, "PatientID"), split_words(_get_text(header, "PatientName").lower())


def _parse_frames(member: ArchiveMember, header: pydicom.Dataset) -> list[Frame]:
    is_multi_frame = bool(header.get("PerFrameFunctionalGroupsSequence"))
    frames = []
    for index, attributes in enumerate(_iterate_frames(header)):
        cosines = np.array(attributes.get("ImageOrientationPatient") or np.zeros(6), float)
        position = attributes.get("ImagePositionPatient") or (0, 0, 0)
        frames.append(
            Frame(
                series=_parse_series(attributes),
                acquisition=_parse_acquisition(attributes),
                normal=np.cross(cosines[:3], cosines[3:]),
                corner_mm=np.array(position, float).reshape(3),
                member=member,
                index=index if is_multi_frame else None,
            )
        )
    return frames


def _iterate_frames(header: pydicom.Dataset) -> Iterator[dict[str, Any]]:
    """Yield each slice's attributes by keyword, flattening enhanced multi-frame groups."""

    def flatten_groups(groups: pydicom.Dataset) -> dict[str, Any]:
        macros = (
            group.value[0] for group in groups if group.VR == "SQ" and group.keyword and group.value
        )
        return {element.keyword: element.value for macro in macros for element in macro}

    shared = {element.keyword: element.value for element in header}
    if _GE_COMPONENT_TAG in header and header[_GE_COMPONENT_TAG].private_creator == "GEMS_PARM_01":
        code = next(iter(_to_sequence(header[_GE_COMPONENT_TAG].value)), 0)
        shared["ComplexImageComponent"] = _GE_COMPONENTS.get(code)
    for groups in header.get("SharedFunctionalGroupsSequence", ()):
        shared |= flatten_groups(groups)
    for groups in header.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]:
        yield shared | flatten_groups(groups)


def _parse_acquisition(frame: dict[str, Any]) -> AcquisitionParameters:
    def get_milliseconds(*keywords: str) -> float:
        values = [value for keyword in keywords for value in _to_sequence(frame.get(keyword))]
        return round(float(values[0]), 1) if values else 0

    techniques = {*_to_sequence(frame.get("ScanningSequence"))}
    if frame.get("EchoPlanarPulseSequence") == "YES":
        techniques.add("EP")
    if frame.get("EchoPulseSequence") == "GRADIENT":
        techniques.add("GR")
    return AcquisitionParameters(
        description=_get_text(frame, "SeriesDescription") or _get_text(frame, "ProtocolName"),
        image_type=(
            *map(str, _to_sequence(frame.get("FrameType") or frame.get("ImageType"))),
            _get_text(frame, "ComplexImageComponent"),
        ),
        techniques=frozenset(techniques),
        repetition_ms=get_milliseconds("RepetitionTime"),
        echo_ms=get_milliseconds("EchoTime", "EffectiveEchoTime"),
        inversion_ms=get_milliseconds("InversionTime", "InversionTimes"),
    )


def _parse_series(frame: dict[str, Any]) -> DicomSeries:
    number = _get_text(frame, "SeriesNumber")
    agent_listed = bool(frame.get("ContrastBolusAgentSequence")) and (
        frame.get("ContrastBolusAgentAdministered") != "NO"
    )
    return DicomSeries(
        number=int(number) if re.fullmatch(r"-?\d+", number) else None,
        digest=compute_uid_digest(frame["SeriesInstanceUID"]),
        study=compute_uid_digest(_get_text(frame, "StudyInstanceUID")),
        date=_parse_date(_get_text(frame, "StudyDate") or _get_text(frame, "SeriesDate")),
        time=_get_text(frame, "SeriesTime") or _get_text(frame, "AcquisitionTime"),
        has_contrast_agent=agent_listed
        or is_contrast_agent(_get_text(frame, "ContrastBolusAgent")),
        pixel_count=int(frame["Rows"]) * int(frame["Columns"]),
        pixel_mm2=float(np.prod(_to_sequence(frame.get("PixelSpacing")))),
        has_geometry=all(_to_sequence(frame.get(keyword)) for keyword in _GEOMETRY_KEYWORDS),
    )


def _to_sequence(value: Any) -> Sequence[Any]:
    if isinstance(value, MultiValue | list):
        return value
    return [] if value in (None, "") else [value]


def _get_text(header: pydicom.Dataset | dict[str, Any], keyword: str) -> str:
    return " ".join(map(str, _to_sequence(header.get(keyword)))).strip()


def _parse_date(text: str) -> datetime.date | None:
    try:
        date = datetime.date.fromisoformat(text.replace(".", ""))
    except ValueError:
        return None
    return date if date.year > _LAST_PLACEHOLDER_YEAR else None
