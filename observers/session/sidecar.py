"""session.json: explicit settings of a session, which override those inferred from file names."""

import datetime
import difflib
import json
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from twin.core.errors import InputError
from twin.core.schema import Record
from twin.observers.dicom.series import SeriesOverrides, parse_series_overrides
from twin.observers.formats.label_schemes import LabelScheme
from twin.observers.session.filenames import FILE_ROLES

SIDECAR_FILENAME = "session.json"
_DOCUMENTED_KEYS = ("day", "date", "labels", "files", "series", "same_patient", "override_checks")
_SIDECAR_EXAMPLE = '{"day": 90, "labels": "brats2024"}'
_REMEDY_BY_KEY = {
    "day": "Write a whole number, without quotes.",
    "date": 'Write it as "YYYY-MM-DD".',
    "override_checks": 'Write a list of check names, as in ["label-scheme"].',
    "files": f"It must map some of {', '.join(FILE_ROLES)} to file names or null.",
}


class ExportMetadata(Record):
    """The provenance that `twin export` records: visit ID, space and digest of the label file.

    `timeline` holds the IDs of all visits of the exporting twin, which identify it anonymously.
    """

    visit: str
    space: str
    sha256: str
    timeline: tuple[str, ...] = ()

    @property
    def visit_ids(self) -> tuple[str, ...]:
        """`timeline`, or only `visit` for an export that does not record it."""
        return self.timeline or (self.visit,)


class Sidecar(BaseModel):
    """The content of session.json. The validation context is the session's directory.

    Attributes:
        day: Days since the patient's day zero; may be negative.
        date: The date of the visit.
        scheme: The canonical name of the mask's label scheme, from the key `labels`.
        files: An existing path for each role. None means that the session has no such file,
            whatever the directory contains.
        series: The DICOM series number of each sequence, or None for no series.
        same_patient: Whether the user confirms the patient's identity.
        override_checks: The quality checks whose failure the user accepts.
        export: Set if `twin export` wrote the directory.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")

    day: StrictInt | None = None
    date: datetime.date | None = None
    scheme: str | None = Field(default=None, validation_alias="labels")
    files: dict[str, Path | None] = {}
    series: SeriesOverrides = {}
    same_patient: bool = False
    override_checks: tuple[str, ...] = ()
    export: ExportMetadata | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, document: Any) -> dict[str, Any]:
        """Drop null values, and reject a misspelt key, which would otherwise be ignored."""
        if not isinstance(document, dict):
            raise InputError(f"it must hold one object. Write it as in {_SIDECAR_EXAMPLE}.")
        for key in document:
            for match in difflib.get_close_matches(key.lower(), _DOCUMENTED_KEYS, n=1, cutoff=0.8):
                if match not in document:
                    raise InputError(f'"{key}" is not a key. Write "{match}".')
        return {key: value for key, value in document.items() if value is not None}

    @field_validator("day", mode="before")
    @classmethod
    def _convert_integral_float(cls, day: object) -> object:
        return int(day) if isinstance(day, float) and day.is_integer() else day

    @field_validator("date", mode="before")
    @classmethod
    def _parse_date(cls, date: object) -> datetime.date:
        # pydantic would read the number 20240301 as a Unix timestamp.
        if not isinstance(date, str):
            raise ValueError("expected an ISO 8601 string")
        return datetime.datetime.fromisoformat(date).date()

    @field_validator("scheme", mode="before")
    @classmethod
    def _parse_scheme(cls, labels: object) -> str:
        if isinstance(labels, dict):
            labels = ",".join(f"{value}={tissue}" for value, tissue in labels.items())
        return LabelScheme.from_string(str(labels)).name

    @field_validator("files")
    @classmethod
    def _resolve_files(
        cls, files: dict[str, Path | None], info: ValidationInfo[Path]
    ) -> dict[str, Path | None]:
        if not files.keys() <= set(FILE_ROLES):
            raise ValueError("unknown role")
        paths = {role: name and info.context / name for role, name in files.items()}
        for role, path in paths.items():
            if path is not None and not path.is_file():
                raise InputError(f"its {role} file, {path}, does not exist. Correct the name.")
        return paths

    @field_validator("series", mode="before")
    @classmethod
    def _parse_series(cls, series: object) -> SeriesOverrides:
        return parse_series_overrides(series)

    @field_validator("same_patient", mode="before")
    @classmethod
    def _require_literal_true(cls, same_patient: object) -> bool:
        """Only JSON `true` overrides the identity check; pydantic would also accept "yes" or 1."""
        return same_patient is True

    @field_validator("export", mode="wrap")
    @classmethod
    def _ignore_foreign_export(cls, export: object, validate: ValidatorFunctionWrapHandler) -> Any:
        """An `export` key of another structure belongs to the user, like any other extra key."""
        try:
            return validate(export)
        except ValidationError:
            return None


def read_sidecar(session_directory: Path) -> Sidecar:
    """Read session.json in `session_directory`. Return the defaults if there is no such file.

    Raises:
        InputError: If the file is not UTF-8 JSON, a key is misspelt, a value is invalid, or a
            file that it names does not exist.
    """
    path = session_directory / SIDECAR_FILENAME
    if not path.is_file():
        return Sidecar()
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read as JSON ({error}). Write it in UTF-8, as in {_SIDECAR_EXAMPLE}."
        ) from error
    try:
        return Sidecar.model_validate(document, context=session_directory)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        value = json.dumps(document[key], ensure_ascii=False)
        raise InputError(f'{path}: "{key}" is {value}. {_REMEDY_BY_KEY[key]}') from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
