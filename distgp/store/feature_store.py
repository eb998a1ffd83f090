"""The second seam: one vector per node, be it features or embeddings, wherever the vectors are kept."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class FeatureStore(ABC):
    #: A fingerprint of the content. Arrays derived from this one build their keys on it.
    key: str
    width: int
    #: The whole [nodes, width] array if this process can address it, in float32 or float16. Never write to it.
    table: Tensor | None = None

    @abstractmethod
    def take(self, ids: Tensor) -> Tensor:
        """A new float32 [len(ids), width] tensor, on the device of `ids`."""

    def span(self, start: int, stop: int) -> Tensor:
        """The rows of a range of nodes, in float32. Never write to them."""
        return self.take(torch.arange(start, stop)) if self.table is None else self.table[start:stop].float()

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A table and an index into it, such that `table[index]` are the rows of `ids`, with the least copying."""
        if self.table is not None:
            return self.table, ids
        distinct, index = ids.unique(return_inverse=True)
        return self.take(distinct), index


class TensorFeatureStore(FeatureStore):
    """Rows in the host cache or on a GPU."""

    table: Tensor

    def __init__(self, key: str, table: Tensor) -> None:
        self.key, self.table, self.width = key, table, table.shape[1]

    def take(self, ids: Tensor) -> Tensor:
        return self.table.index_select(0, ids.to(self.table.device)).float().to(ids.device)
