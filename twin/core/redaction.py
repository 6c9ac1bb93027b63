"""Removal of local directories, whose names may identify a person, from exported text."""

import os
import re

_PATH_START_PATTERN = re.compile(r"""(?<![^\s'"(\[=,])(?:/|[A-Za-z]:[\\/])(?=[^\s/])""")
_SEPARATOR_PATTERN = re.compile(r"[\\/]")


def redact_directories(text: str) -> str:
    """Return `text` without the existing parent directories of each absolute path in it.

    The file system delimits each path, because a directory name may contain spaces.
    """
    parts, position = [], 0
    while match := _PATH_START_PATTERN.search(text, position):
        parts.append(text[position : match.start()])
        position = match.end()
        for separator in _SEPARATOR_PATTERN.finditer(text, position):
            if not os.path.isdir(text[match.start() : separator.end()]):  # noqa: PTH112 (no OSError)
                break
            position = separator.end()
    return "".join((*parts, text[position:]))
