"""File digests, and the content keys that identify computed results."""

import hashlib
import json
from pathlib import Path

import xxhash


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of `path`, or "" if it does not exist. The file is streamed."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_content_key(*parts: object) -> str:
    """Return a 20-digit hex hash of the JSON-serializable `parts`. Keys are persisted in stores."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:20]
