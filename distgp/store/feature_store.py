"""The second seam: one vector per node, be it features or embeddings, wherever the vectors are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.formats.manifest import Manifest, NodeTable
from distgp.store.reader import NodeTypeIndex


class FeatureStore(ABC):
    #: The whole [nodes, width] array if this process can address it, in float32 or float16. Never write to it.
    table: Tensor | None = None

    def __init__(self, fingerprint: str, width: int) -> None:
        #: Of the content. Those of the arrays that are derived from this one build on it.
        self.fingerprint = fingerprint
        self.width = width

    @abstractmethod
    def take(self, ids: Tensor) -> Tensor:
        """A new float32 [len(ids), width] tensor, on the device of `ids`."""

    def span(self, start: int, stop: int) -> Tensor:
        """The rows of a range of nodes, in float32. Never write to them."""
        return self.take(torch.arange(start, stop))

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A table and an index into it, such that `table[index]` are the rows of `ids`, with the least copying."""
        distinct, index = ids.unique(return_inverse=True)
        return self.take(distinct), index


class TensorFeatureStore(FeatureStore):
    """Rows in the host cache or on a GPU."""

    table: Tensor

    def __init__(self, fingerprint: str, table: Tensor) -> None:
        super().__init__(fingerprint, table.shape[1])
        self.table = table

    def take(self, ids: Tensor) -> Tensor:
        return self.table.index_select(0, ids.to(self.table.device)).float().to(ids.device)

    def span(self, start: int, stop: int) -> Tensor:
        return self.table[start:stop].float()

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.table, ids


class SparseFeatureStore(FeatureStore):
    """Sparse rows in the host cache. Only the rows that are asked for are made dense."""

    def __init__(self, fingerprint: str, rows: csr_array, device: torch.device) -> None:
        """`device` is the graph's, where spans come back."""
        super().__init__(fingerprint, rows.shape[1])
        self._rows = rows
        self._device = device

    def take(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._rows[ids.cpu().numpy()].toarray()).to(ids.device)

    def span(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self._rows[start:stop].toarray()).to(self._device)


def flat_columns(table: NodeTable, stored: np.ndarray) -> np.ndarray:
    """The stored columns with each category's commonest words one-hot, and zero for a blank."""
    blocks = [stored[:, :0]]
    start = 0
    for column in table.columns:
        block = stored[:, start : start + column.width]
        blocks.append(block == np.array(list(column.categories)) if column.type == "category" else block)
        start += column.width
    return np.nan_to_num(np.concatenate(blocks, axis=1, dtype=np.float32))


class FlatFeatures(FeatureStore):
    """The node's kind one-hot, and then every kind's `flat_columns`, which are zero but for its own."""

    def __init__(self, manifest: Manifest, columns: Callable[[int, np.ndarray], np.ndarray]) -> None:
        super().__init__(manifest.fingerprint, manifest.node_features.width)
        self._tables = manifest.tables
        self._index = NodeTypeIndex(manifest)
        self._columns = columns

    def take(self, ids: Tensor) -> Tensor:
        nodes = ids.cpu().numpy()
        node_types = self._index.type_of(nodes)
        rows = np.zeros((len(nodes), self.width), np.float32)
        rows[np.arange(len(nodes)), node_types] = 1
        start = len(self._tables)
        for node_type, table in enumerate(self._tables):
            block = flat_columns(table, self._columns(node_type, nodes[node_types == node_type]))
            rows[node_types == node_type, start : start + block.shape[1]] = block
            start += block.shape[1]
        return torch.from_numpy(rows).to(ids.device)
