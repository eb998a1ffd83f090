"""The things that a task labels or answers for: nodes, pairs of nodes or graphs, with or without times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distgp.formats.manifest import Level


@dataclass(frozen=True, eq=False)
class Items:
    """A list of items of one level, under the store's internal ids. It is indexed like an array.

    Attributes:
        level: Whether the items are nodes, pairs of nodes ("edge") or graphs.
        ids: The [n] nodes or graphs, or the [n, 2] ends of the pairs.
        time: The [n] times at which the items are labelled or asked about, in microseconds, if they have any.
    """

    level: Level
    ids: np.ndarray
    time: np.ndarray | None = None

    @staticmethod
    def none(level: Level) -> "Items":
        """Return an empty list of items without times."""
        return Items(level, np.zeros((0, 2) if level == "edge" else 0, np.int64))

    @staticmethod
    def concat(parts: Sequence["Items"]) -> "Items":
        """Return the items of at least one list, one after another. Either all of the lists have times, or none."""
        times = [part.time for part in parts if part.time is not None]
        ids = np.concatenate([part.ids for part in parts])
        return Items(parts[0].level, ids, np.concatenate(times) if times else None)

    @staticmethod
    def unpack(level: Level, array: np.ndarray) -> "Items":
        """Return the items that `packed` has turned into this array."""
        array = array.astype(np.int64, copy=False)
        ends = 2 if level == "edge" else 1
        if array.shape[1:] != (ends + 1,):
            return Items(level, array)
        return Items(level, array[:, :2] if level == "edge" else array[:, 0], array[:, -1])

    def packed(self) -> np.ndarray:
        """Return the one array in which items are saved: their ids, followed by a column of times if they have any."""
        return self.ids if self.time is None else np.column_stack([self.ids, self.time])

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | np.ndarray | Tensor | list[int]) -> Self:
        rows = rows.numpy() if isinstance(rows, Tensor) else rows
        return replace(self, ids=self.ids[rows], time=None if self.time is None else self.time[rows])

    @property
    def is_timed(self) -> bool:
        return self.time is not None

    @property
    def times(self) -> np.ndarray:
        """The [n] times. Use this only on items that are known to have them."""
        assert self.time is not None
        return self.time

    @property
    def tensor(self) -> Tensor:
        """The ids as a tensor on the CPU."""
        return torch.from_numpy(np.ascontiguousarray(self.ids))

    @property
    def ends(self) -> np.ndarray:
        """The ids as a [2, n] array for pairs, and as a [1, n] array otherwise."""
        return self.ids.T if self.level == "edge" else self.ids[None]

    def at(self, time: np.ndarray | int) -> "Items":
        """Return the same items at these times, or all at one time."""
        return Items(self.level, self.ids, np.full(len(self), time, np.int64))

    def without_time(self) -> "Items":
        return Items(self.level, self.ids)

    def flipped(self) -> "Items":
        """Return pairs with their ends swapped."""
        return Items(self.level, self.ids[:, ::-1], self.time)

    def blocks(self, size: int) -> Iterator[Self]:
        """Yield the items in order, at most `size` at a time."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def codes(self) -> np.ndarray:
        """Return one int64 for each item. Within this list, the codes compare as the items do."""
        codes, *others = self.ends if self.time is None else [*self.ends, self.time]
        for column in others:
            codes = _below_31_bits(codes) << 31 | _below_31_bits(column)
        return codes

    def same_as(self, other: "Items") -> bool:
        return self is other or np.array_equal(self.packed(), other.packed())

    def sorted_distinct(self) -> tuple["Items", np.ndarray]:
        """Return the distinct items in ascending order, and the position of each item among them."""
        _, first, positions = np.unique(self.codes(), return_index=True, return_inverse=True)
        return self[first], positions

    def distinct(self) -> "Items":
        """Return each item once, in the order of first occurrence."""
        return self[np.sort(np.unique(self.codes(), return_index=True)[1])]

    def positions_in(self, others: "Items") -> np.ndarray:
        """Return the position of each item's first occurrence in `others`, or -1.

        If the others have no times, they stand for their items at all times.
        """
        own = self if others.is_timed else self.without_time()
        return positions_in(*np.split(Items.concat([own, others]).codes(), [len(self)]))

    def isin(self, others: "Items") -> np.ndarray:
        """Return a mask of the items that are among the others."""
        return self.positions_in(others) >= 0

    def involve(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the items that are among these node or graph `ids`, or that have an end among them."""
        return np.asarray(np.isin(self.ends, ids).any(0))


def positions_in(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the position of each of the [n] integers' first occurrence in `others`, or -1."""
    return pc.index_in(pa.array(values), value_set=pa.array(others)).fill_null(-1).to_numpy()


def _below_31_bits(values: np.ndarray) -> np.ndarray:
    fits = values.min(initial=0) >= 0 and values.max(initial=0) < 1 << 31
    return (values if fits else np.unique(values, return_inverse=True)[1]).astype(np.int64)


def positions_by_code(codes: np.ndarray) -> list[np.ndarray]:
    """Return the positions at which each code occurs, for the codes 0, 1, 2 and so on."""
    return np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
