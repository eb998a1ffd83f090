"""The interface that gives one vector per node, such as features or embeddings, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.formats.manifest import Manifest, NodeTable
from distgp.store.reader import NodeTypeIndex


class FeatureStore(ABC):
    """A [nodes, width] table of vectors, from which rows can be read."""

    #: The whole [nodes, width] array if this process can address it, in float32 or float16. Never write to it.
    table: Tensor | None = None

    def __init__(self, fingerprint: str, width: int) -> None:
        #: A hash of the content. The cache keys of derived arrays build on it.
        self.fingerprint = fingerprint
        self.width = width

    @abstractmethod
    def take(self, ids: Tensor) -> Tensor:
        """Return the rows of the nodes `ids` as a new float32 [len(ids), width] tensor, on the device of `ids`."""

    def span(self, start: int, stop: int) -> Tensor:
        """Return the float32 [stop - start, width] rows of a range of nodes. Never write to them."""
        return self.take(torch.arange(start, stop))

    def source(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return a table and an index such that `table[index]` are the rows of `ids`, copying as little as possible."""
        distinct, index = ids.unique(return_inverse=True)
        return self.take(distinct), index


class TensorFeatureStore(FeatureStore):
    """Dense vectors in the host cache or on a GPU."""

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
    """Sparse vectors in the host cache. Only the rows that are asked for are made dense."""

    def __init__(self, fingerprint: str, rows: csr_array, device: torch.device) -> None:
        """Wrap a sparse [nodes, width] matrix. `span` returns its rows on `device`."""
        super().__init__(fingerprint, rows.shape[1])
        self._rows = rows
        self._device = device

    def take(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._rows[ids.cpu().numpy()].toarray()).to(ids.device)

    def span(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self._rows[start:stop].toarray()).to(self._device)


def flat_columns(table: NodeTable, stored: np.ndarray) -> np.ndarray:
    """Return a table's [rows, width] stored values with categories one-hot encoded, and with zero for blanks."""
    blocks = [stored[:, :0]]
    start = 0
    for column in table.columns:
        block = stored[:, start : start + column.width]
        blocks.append(block == np.array(list(column.categories)) if column.type == "category" else block)
        start += column.width
    return np.nan_to_num(np.concatenate(blocks, axis=1, dtype=np.float32))


class FlatFeatures(FeatureStore):
    """A typed graph's columns as one plain feature vector, for the methods that know no node types.

    A vector has the node's type one-hot, and then the `flat_columns` of every type, which are zero except for its own.
    """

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
