"""A digital-twin engine for post-treatment glioma. Research software, not a medical device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twin.engine.twin import Twin

__all__ = ["Twin"]


def __getattr__(name: str) -> Any:
    # The import is lazy, so that `twin --help` and `import twin.core` do not load the engine.
    if name == "Twin":
        return import_module("twin.engine.twin").Twin
    raise AttributeError(f"module 'twin' has no attribute {name!r}")
