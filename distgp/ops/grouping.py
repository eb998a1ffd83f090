"""Work on the elements of a list in groups, and keep their order."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_groups(elements: Sequence[T], key: Callable[[T], Hashable], work: Callable[[list[T]], Sequence[R]]) -> list[R]:
    """Call `work` once for all elements with the same key, and return its result for each element."""
    groups: dict[Hashable, list[int]] = {}
    for index, element in enumerate(elements):
        groups.setdefault(key(element), []).append(index)
    results: dict[int, R] = {}
    for indices in groups.values():
        results |= zip(indices, work([elements[index] for index in indices]), strict=True)
    return [results[index] for index in range(len(elements))]


def slices_of(elements: list[T], size: int) -> Iterator[list[T]]:
    """Yield the elements in order, `size` at a time, and at least one."""
    size = max(size, 1)
    return (elements[first : first + size] for first in range(0, len(elements), size))
