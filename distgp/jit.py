"""Numba's compiler, with its cache where a folder can be written."""

from collections.abc import Callable
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable], Any]:
    def compiled(function: Callable) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Neither the package's folder nor HOME can be written, so each process compiles.
            return numba.njit(**options)(function)

    return compiled
