"""User-facing exceptions. Each message states the cause, then the remedy."""


class TwinError(Exception):
    """The base class of errors that the CLI reports as a message, without a traceback."""


class InputError(TwinError):
    """An input file or an option is invalid. The store is unchanged."""


class RepeatedScanError(InputError):
    """A new visit contains an image that duplicates one of another visit."""


class StoreError(TwinError):
    """The store cannot be read or written. Acknowledged commits are preserved."""


class DamageError(StoreError):
    """Stored data is missing or corrupt."""
