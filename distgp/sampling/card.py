"""Feature rows on a GPU: whole arrays while edges read them, or the hot rows of one that does not fit."""

from collections import OrderedDict

import torch
from torch import Tensor

from distgp.sampling.batches import to_device
from distgp.store.feature_store import FeatureStore, TensorFeatureStore

#: A card holds the arrays of one graph that edges have read last. Each pass reads one, and two may take turns.
RESIDENT_ARRAYS = 2
#: Hot rows travel to the card in blocks of so many values.
BLOCK_VALUES = 1 << 22


class ResidentArrays:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tables: OrderedDict[str, Tensor] = OrderedDict()

    def load(self, rows: TensorFeatureStore) -> Tensor:
        if rows.fingerprint not in self.tables:
            if len(self.tables) == RESIDENT_ARRAYS:
                self.tables.popitem(last=False)
            self.tables[rows.fingerprint] = rows.table.to(self.device)
        self.tables.move_to_end(rows.fingerprint)
        return self.tables[rows.fingerprint]


class CardFeatureStore(FeatureStore):
    """An array of a graph whose edges are on the card. It stays in the host cache until edges read it."""

    def __init__(self, host: TensorFeatureStore, resident: ResidentArrays) -> None:
        super().__init__(host.fingerprint, host.width)
        self._host = host
        self._resident = resident

    @property
    def table(self) -> Tensor:  # type: ignore[override]
        return self._resident.load(self._host)

    def _nearest(self) -> TensorFeatureStore:
        table = self._resident.tables.get(self.fingerprint)
        return self._host if table is None else TensorFeatureStore(self.fingerprint, table)

    def take(self, ids: Tensor) -> Tensor:
        return self._nearest().take(ids)

    def span(self, start: int, stop: int) -> Tensor:
        return self._nearest().span(start, stop).to(self._resident.device)

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.table, ids


class HotRows(FeatureStore):
    """Takes ids on the host and gives rows on the card, where those of highest degree already are.

    Sampling meets a node in proportion to its degree, so a few rows serve many of the reads.
    """

    def __init__(self, rows: FeatureStore, degree: Tensor, count: int, device: torch.device) -> None:
        super().__init__(rows.fingerprint, rows.width)
        self._rows = rows
        self._device = device
        hot = degree.topk(max(1, min(len(degree), count)), sorted=False).indices
        #: Each node's row on the card, or -1.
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
