"""Make batches ahead in a thread. On a GPU that thread has a stream of its own, so its copies overlap the steps."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

#: A batch is held for so many more hand-overs: a step may ask for the next one before it has finished with its own.
HELD_BATCHES = 2


def prefetch(groups: Iterator[list[T]], ahead: int, device: torch.device) -> Generator[T, None, None]:
    """The items of the groups, in order. Up to `ahead` groups are made while an earlier one is in use."""
    if device.type == "cuda":
        return _on_side_stream(groups, ahead)
    return (item for group in _in_thread(groups, ahead) for item in group)


def _in_thread(items: Iterator[T], ahead: int) -> Generator[T, None, None]:
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = deque(thread.submit(next, items, None) for _ in range(ahead))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item


def _on_side_stream(groups: Iterator[list[T]], ahead: int) -> Generator[T, None, None]:
    card = torch.cuda.current_device()
    main = torch.cuda.current_stream()
    side = torch.cuda.Stream()
    side.wait_stream(main)

    def with_events() -> Iterator[tuple[list[T], torch.cuda.Event]]:
        torch.cuda.set_device(card)  # a new thread starts out on the first card
        torch.cuda.set_stream(side)
        for group in groups:
            yield group, side.record_event()

    # The side stream reuses a batch's memory as soon as it is freed. So it is freed only once that stream has been told
    # to wait for the step that read it.
    held: deque[T] = deque(maxlen=HELD_BATCHES)
    for group, copied in _in_thread(with_events(), ahead):
        main.wait_event(copied)
        for item in group:
            side.wait_stream(main)
            held.append(item)
            yield item
