"""List the volume files and subdirectories of a session directory."""

import re
from collections.abc import Iterator
from pathlib import Path

from twin.core.errors import InputError

NIFTI_SUFFIX_PATTERN = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
VOLUME_SUFFIX_PATTERN = re.compile(
    rf"{NIFTI_SUFFIX_PATTERN.pattern}|\.(nrrd|nhdr|mha|mhd|mgz|mgh|hdr|mnc)$", re.IGNORECASE
)

_LUMIERE_ATLAS_PATH = "DeepBraTumIA-segmentation/atlas"
_MAX_SEARCH_DEPTH = 4


def list_volume_files(directory: Path) -> list[Path]:
    """Return the volume files in `directory` and its BIDS `anat`, or in LUMIERE's atlas space."""
    # LUMIERE's mask is in atlas space, so it is not aligned with the raw scans.
    atlas_directory = directory / _LUMIERE_ATLAS_PATH
    return _list_volumes_in(
        atlas_directory / "skull_strip", atlas_directory / "segmentation"
    ) or _list_volumes_in(directory, directory / "anat")


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory) if path.is_dir()]


def iterate_subdirectories(directory: Path, depth: int = _MAX_SEARCH_DEPTH) -> Iterator[Path]:
    for child in list_subdirectories(directory) if depth else ():
        yield child
        yield from iterate_subdirectories(child, depth - 1)


def _list_volumes_in(*directories: Path) -> list[Path]:
    # A broken symlink is kept, so that the loader reports it instead of a missing sequence.
    paths = (path for directory in directories for path in list_directory(directory))
    return [path for path in paths if VOLUME_SUFFIX_PATTERN.search(path.name) and not path.is_dir()]


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries, except hidden files. Empty if `directory` is not a directory.

    Raises:
        InputError: If `directory` cannot be listed.
    """
    try:
        paths = sorted(directory.iterdir()) if directory.is_dir() else []
    except OSError as error:
        raise InputError(
            f"{directory} cannot be listed: {error.strerror}. Check its permissions."
        ) from error
    return [path for path in paths if not is_ignored_name(path.name)]


def is_ignored_name(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))
