"""The base class of records that are stored as JSON and validated on load."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """An immutable model that rejects unknown fields. Field names are part of the file format."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def format_validation_error(error: ValidationError) -> str:
    """Return the first failure in `error` as "field.path: message", or only its message."""
    first_error = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, first_error["loc"])), first_error["msg"])))
