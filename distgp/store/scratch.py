"""Temporary arrays, which last only as long as something refers to them."""

import uuid
from collections.abc import Iterable
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from distgp.allocator import large_buffer
from distgp.store.cache import cached_array, existing_entry, remove


def empty_table(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised table that may be large."""
    if device.type != "cpu" or not rows * width:
        return torch.empty(rows, width, dtype=dtype, device=device)
    return torch.frombuffer(large_buffer(rows * width * dtype.itemsize), dtype=dtype).view(rows, width)


class Scratch:
    """Makes the temporary arrays of one store.

    Args:
        store: The store's fingerprint.
        device: Where arrays are kept while there is room.
        budget: The most bytes that the arrays there may take together. Further ones are mapped from files.
    """

    def __init__(self, store: str, device: torch.device, budget: float) -> None:
        self._store = store
        self._device = device
        self._budget = budget
        self._held: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def table(self, rows: int, width: int, dtype: torch.dtype, blocks: Iterable[Tensor]) -> Tensor:
        """Return the [rows, width] array of these blocks of rows."""
        if sum(table.nbytes for table in self._held.values()) + rows * width * dtype.itemsize > self._budget:
            return self.mapped_table(rows, width, dtype, blocks)
        table = empty_table(rows, width, dtype, self._device)
        self._held[id(table)] = table
        start = 0
        for block in blocks:
            table[start : start + len(block)] = block
            start += len(block)
        return table

    def mapped_table(
        self, rows: int, width: int, dtype: torch.dtype, blocks: Iterable[Tensor], name: str = ""
    ) -> Tensor:
        """Return such an array on the host, mapped from a file in the host cache.

        With a `name`, the file replaces any of that name, and stays until the caller removes it. Otherwise it is
        removed at once, so that nothing is left of it however the process ends.
        """
        key = name or uuid.uuid4().hex
        remove(self._store, key)
        in_file = torch.int16 if dtype == torch.bfloat16 else dtype  # NumPy has no bfloat16.
        arrays = (block.to(dtype).cpu().view(in_file).numpy() for block in blocks)
        array = cached_array(self._store, key, (rows, width), str(in_file).removeprefix("torch."), lambda: arrays)
        if not name:
            remove(self._store, key)
        return _as_table(array)

    def found(self, name: str) -> Tensor | None:
        """Return the `mapped_table` of this name, if the host cache still has it."""
        arrays = existing_entry(self._store, name)
        return None if arrays is None else _as_table(arrays["array"])


def _as_table(array: np.ndarray) -> Tensor:
    table = torch.from_numpy(array)
    return table.view(torch.bfloat16) if table.dtype == torch.int16 else table
