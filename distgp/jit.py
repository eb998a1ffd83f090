"""Just-in-time compilation with Numba."""

from collections.abc import Callable
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable], Any]:
    """Return a decorator like `numba.njit(**options)`, which caches the compiled code if a folder can be written."""

    def compiled(function: Callable) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Neither the package's folder nor HOME can be written, so each process compiles.
            return numba.njit(**options)(function)

    return compiled
