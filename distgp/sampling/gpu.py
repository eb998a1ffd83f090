"""Feature rows on a GPU, and the thread that makes batches ahead of the steps that use them."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

from distgp.sampling.batches import to_device
from distgp.store.feature_store import FeatureStore, TensorFeatureStore

#: The number of a graph's arrays that a GPU holds at once. Each pass over the edges reads one, and two may take turns.
RESIDENT_ARRAYS = 2
#: The number of values in which hot rows are copied to the GPU at a time.
BLOCK_VALUES = 1 << 22

T = TypeVar("T")

#: A batch is kept alive for this many further batches, because a step may ask for the next before it has finished.
HELD_BATCHES = 2


class GpuFeatureStore(FeatureStore):
    """An array of a graph whose edges are on the GPU. It stays in the host cache until edges read it."""

    def __init__(self, host: TensorFeatureStore, device: torch.device, resident: LRUCache[str, Tensor]) -> None:
        """Wrap a host array. `resident` holds the graph's arrays that are now on the GPU, by their fingerprints."""
        super().__init__(host.fingerprint, host.width)
        self._host = host
        self._device = device
        self._resident = resident

    def load(self) -> Tensor:
        """Return the whole array on the GPU, where it may take the place of the least recently used one."""
        if self.fingerprint not in self._resident:
            if len(self._resident) == RESIDENT_ARRAYS:
                self._resident.popitem()  # before the copy, so that the GPU never holds one array more
            self._resident[self.fingerprint] = self._host.table.to(self._device)
        return self._resident[self.fingerprint]

    @property
    def table(self) -> Tensor:  # type: ignore[override]
        return self.load()

    def _nearest(self) -> TensorFeatureStore:
        table = self._resident.get(self.fingerprint)
        return self._host if table is None else TensorFeatureStore(self.fingerprint, table)

    def take(self, ids: Tensor) -> Tensor:
        return self._nearest().take(ids)

    def span(self, start: int, stop: int) -> Tensor:
        return self._nearest().span(start, stop).to(self._device)

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.table, ids


class HotRows(FeatureStore):
    """An array too large for the GPU, of which the `count` rows of highest degree are kept there.

    It takes ids on the host, and returns rows on the GPU.

    Sampling meets a node in proportion to its degree, so a few rows serve many of the reads.
    """

    def __init__(self, rows: FeatureStore, degree: Tensor, count: int, device: torch.device) -> None:
        super().__init__(rows.fingerprint, rows.width)
        self._rows = rows
        self._device = device
        hot = degree.topk(max(1, min(len(degree), count)), sorted=False).indices
        #: Each node's row on the GPU, or -1.
        self._slot = torch.full((len(degree),), -1, dtype=torch.int32)
        self._slot[hot] = torch.arange(len(hot), dtype=torch.int32)
        self._hot = torch.empty(len(hot), rows.width, device=device)
        size = max(1, BLOCK_VALUES // rows.width)
        for nodes, block in zip(hot.split(size), self._hot.split(size), strict=True):
            block.copy_(rows.take(nodes))

    def take(self, ids: Tensor) -> Tensor:
        slots = self._slot[ids]
        cold = (slots < 0).nonzero().flatten()
        slots, places, cold_rows = to_device((slots.clamp(min=0), cold, self._rows.take(ids[cold])), self._device)
        return self._hot.index_select(0, slots).index_copy_(0, places, cold_rows)


def prefetch(groups: Iterator[list[T]], ahead: int, device: torch.device) -> Generator[T, None, None]:
    """Yield the items of the groups in order, while a thread makes up to `ahead` further groups.

    On a GPU that thread has a stream of its own, so its copies overlap the steps.
    """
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
    gpu = torch.cuda.current_device()
    main = torch.cuda.current_stream()
    side = torch.cuda.Stream()
    side.wait_stream(main)

    def with_events() -> Iterator[tuple[list[T], torch.cuda.Event]]:
        torch.cuda.set_device(gpu)  # a new thread starts out on the first gpu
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
