"""Numba compilation that also works in a read-only installation."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return an `njit(**options)` decorator that releases the GIL and caches if possible."""

    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return njit(function, nogil=True, cache=True, **options)
        except RuntimeError:
            # No cache directory is writable, so each process compiles the kernel.
            return njit(function, nogil=True, **options)

    return compile_function
