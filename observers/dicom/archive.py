"""List and open the files of a DICOM directory or zip archive, without extracting them.

No entry is written under its own name, which rules out path traversal. Error messages omit entry
names, because exports often include the patient's name in them.
"""

import itertools
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from twin.core.errors import InputError
from twin.observers.session.directory_listing import (
    VOLUME_SUFFIX_PATTERN,
    is_ignored_name,
    list_directory,
)

MAX_FILE_COUNT = 50_000
MAX_UNPACKED_BYTES = 16 * 2**30

READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)

MAX_DIRECTORY_DEPTH = 10
_SAMPLED_FILE_COUNT = 50
_ZIP_TAIL_BYTES = 2**16 + 100
_SINGLE_VISIT_REMEDY = "Give one visit at a time."


@dataclass(frozen=True)
class ArchiveMember:
    """The file at `path`, or the member named `entry` of the zip archive at `path`."""

    path: Path
    entry: str | None = None


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def contains_dicom(source_path: Path) -> bool:
    """Return whether `find_first_dicom` finds a DICOM file in `source_path`."""
    return find_first_dicom(source_path) is not None


def find_first_dicom(source_path: Path) -> ArchiveMember | None:
    """Return the first DICOM file in an evenly spaced sample of at most 50 files, or None.

    `source_path` is a zip archive or a directory. Subdirectories are not searched.
    """
    if is_zip(source_path):
        candidates = _list_zip_members(source_path)
    else:
        files = (
            path
            for path in list_directory(source_path)
            if not (VOLUME_SUFFIX_PATTERN.search(path.name) or is_zip(path))
        )
        candidates = [
            ArchiveMember(path) for path in files if path.is_file() and os.access(path, os.R_OK)
        ]
    sample = candidates[:: len(candidates) // _SAMPLED_FILE_COUNT + 1]
    return next((member for member, file in open_members(sample) if is_dicom(file)), None)


def list_members(source_path: Path) -> list[ArchiveMember]:
    """Return all files and zip entries under `source_path`, recursively.

    Raises:
        InputError: If an archive is unreadable, or exceeds `MAX_FILE_COUNT` or
            `MAX_UNPACKED_BYTES`.
    """
    members = list(
        itertools.islice(_iterate_members(source_path, MAX_DIRECTORY_DEPTH), MAX_FILE_COUNT + 1)
    )
    _check_file_count(source_path, len(members))
    return [member for member in members if member]


def open_members(members: Iterable[ArchiveMember]) -> Iterator[tuple[ArchiveMember, IO[bytes]]]:
    """Yield each member with a binary stream that stays open until the next iteration."""
    for path, path_members in itertools.groupby(members, key=lambda member: member.path):
        try:
            if is_zip(path):
                with zipfile.ZipFile(path) as archive:
                    for member in (member for member in path_members if member.entry):
                        with archive.open(str(member.entry)) as file:
                            yield member, file
            else:
                with path.open("rb") as file:
                    yield next(path_members), file
        except READ_ERRORS as error:
            raise _make_read_error(path) from error


def is_dicom(file: IO[bytes]) -> bool:
    """Detect DICOM by its magic number, or by a group 0008 tag if the file has no preamble."""
    try:
        prefix = file.read(132)
        file.seek(0)
    except READ_ERRORS:
        return False
    return prefix[128:] == b"DICM" or (prefix[:2] == b"\x08\0" and prefix[3:4] == b"\0")


def _make_read_error(path: Path) -> InputError:
    if is_zip(path):
        return InputError(
            f"{path} is truncated, corrupt or encrypted. Copy it again, or extract it first."
        )
    return InputError(f"A file in {path.parent} cannot be read. Check its permissions.")


def _iterate_members(source_path: Path, depth: int) -> Iterator[ArchiveMember | None]:
    """Yield None for each directory, so that symlink cycles also count towards the file limit."""
    if is_zip(source_path):
        yield from _list_zip_members(source_path)
    elif source_path.is_file():
        yield ArchiveMember(source_path)
    elif depth:
        yield None
        for child in list_directory(source_path):
            yield from _iterate_members(child, depth - 1)


def _list_zip_members(path: Path) -> list[ArchiveMember]:
    try:
        _check_file_count(path, _read_zip_entry_count(path))
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    except READ_ERRORS as error:
        raise _make_read_error(path) from error
    if (unpacked_bytes := sum(entry.file_size for entry in entries)) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {unpacked_bytes / 2**30:,.0f} GiB, and the limit is "
            f"{MAX_UNPACKED_BYTES // 2**30} GiB. {_SINGLE_VISIT_REMEDY}"
        )
    names = (PurePosixPath(entry.filename) for entry in entries)
    return [
        ArchiveMember(path, entry.filename)
        for entry, name in zip(entries, names, strict=True)
        if not (is_ignored_name(name.name) or "__MACOSX" in name.parts)
    ]


def _read_zip_entry_count(path: Path) -> int:
    """Read the count from the end record; `zipfile` would load the whole central directory."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _ZIP_TAIL_BYTES, 0))
        tail = file.read() + bytes(40)
    if (record_offset := tail.rfind(b"PK\5\6")) < 0:
        return 0
    if (zip64_offset := tail.rfind(b"PK\6\6", max(record_offset - 76, 0), record_offset)) >= 0:
        return int(struct.unpack_from("<Q", tail, zip64_offset + 32)[0])
    return int(struct.unpack_from("<H", tail, record_offset + 10)[0])


def _check_file_count(source_path: Path, file_count: int) -> None:
    if file_count > MAX_FILE_COUNT:
        raise InputError(
            f"{source_path} holds at least {file_count:,} files, and the limit is "
            f"{MAX_FILE_COUNT:,}. {_SINGLE_VISIT_REMEDY}"
        )
