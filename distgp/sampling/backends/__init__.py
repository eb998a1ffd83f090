"""The ways to sample from a CSR, and which of the native libraries behind them are installed."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor


@cache
def optional_import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):  # OSError: a native library built for another torch
        return None


def kernels(tensor: Tensor) -> ModuleType | None:
    """The Numba kernels, if they can work on `tensor`."""
    return optional_import(f"{__name__}.numba_kernels") if tensor.is_cpu else None


def has_pyg_lib() -> bool:
    return optional_import("pyg_lib") is not None and hasattr(torch.ops.pyg, "dist_neighbor_sample")
