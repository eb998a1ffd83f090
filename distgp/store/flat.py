"""A typed graph's columns as one plain feature vector, for PyG and for the methods that know no kinds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distgp.formats.manifest import Manifest
from distgp.formats.schema import NodeTable
from distgp.store.feature_store import FeatureStore
from distgp.store.kinds import NodeTypeIndex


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
        self._kinds = NodeTypeIndex(manifest)
        self._columns = columns

    def take(self, ids: Tensor) -> Tensor:
        nodes = ids.cpu().numpy()
        kinds = self._kinds.type_of(nodes)
        rows = np.zeros((len(nodes), self.width), np.float32)
        rows[np.arange(len(nodes)), kinds] = 1
        start = len(self._tables)
        for kind, table in enumerate(self._tables):
            block = flat_columns(table, self._columns(kind, nodes[kinds == kind]))
            rows[kinds == kind, start : start + block.shape[1]] = block
            start += block.shape[1]
        return torch.from_numpy(rows).to(ids.device)
