"""A store as PyG's own types: as `Data`, and behind PyG's `FeatureStore` and `GraphStore` interfaces."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data, EdgeAttr, EdgeLayout, FeatureStore, GraphStore, TensorAttr

from distgp.store.cache import cached_array
from distgp.store.decode import decode_csr, decode_features
from distgp.store.manifest import Level, TableName
from distgp.store.reader import Store
from distgp.store.segments import to_ptr, to_rows

#: Edges that are converted to int64 at once.
BLOCK_EDGES = 1 << 24


def _column(store: Store, table: TableName, name: str) -> Any:
    """Numbers as a tensor, and text as a NumPy array."""
    column = store.table(table, [name])[name]
    return column.to_numpy() if pa.types.is_string(column.type) else torch.tensor(column.to_numpy())


def _labels(store: Store, level: Level, table: TableName) -> Tensor | None:
    """[items], or [items, columns]. Classes are indices with -1 for none; beside a number, all are floats with NaN."""
    described = store.manifest.labels.get(level)
    if not described:
        return None
    columns = [_column(store, table, f"label_{index}").double() for index in range(len(described))]
    labels = torch.stack(columns, 1).squeeze(1)
    if all(column.classes is not None for column in described):
        return labels.nan_to_num(-1).long()
    return labels.float()


def to_data(store: Store) -> Data:
    csr = decode_csr(store)
    data = Data(
        x=torch.tensor(decode_features(store), dtype=torch.float32),
        edge_index=torch.stack([torch.from_numpy(csr.col).long(), to_rows(torch.from_numpy(csr.ptr).long())]),
        id=_column(store, "nodes", "id"),
    )
    data.edge_weight = None if csr.weight is None else torch.tensor(csr.weight)
    data.edge_attr = None if csr.attr is None else torch.tensor(csr.attr, dtype=torch.float32)
    data.edge_y = _labels(store, "edge", "edges")
    data.y = _labels(store, "node", "nodes")
    if store.manifest.kinds:
        data.kind = _column(store, "nodes", "kind")
    if store.manifest.graphs:
        data.batch = to_rows(to_ptr(_column(store, "graphs", "size")))
        data.graph_id = _column(store, "graphs", "graph")
        data.graph_y = _labels(store, "graph", "graphs")
    return data


class PygFeatureStore(FeatureStore):
    """Gives `x` from the host cache, and the nodes' labels as `y`. It only reads."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._tensors = {"x": torch.from_numpy(decode_features(store))}
        if (labels := _labels(store, "node", "nodes")) is not None:
            self._tensors["y"] = labels

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        return [TensorAttr(group_name=None, attr_name=name) for name in self._tensors]

    def _get_tensor(self, attr: TensorAttr) -> Tensor | None:
        if attr.attr_name not in self._tensors:
            return None
        rows = self._tensors[attr.attr_name][slice(None) if attr.index is None else attr.index]
        return rows.float() if rows.is_floating_point() else rows

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...]:
        return tuple(self._tensors[attr.attr_name].shape)

    def _put_tensor(self, *_: Any) -> bool:
        return False

    _remove_tensor = _put_tensor


class PygGraphStore(GraphStore):
    """Gives the edges from the host cache, by target: what PyG calls CSC. It only reads."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        csr = decode_csr(store)
        blocks = np.array_split(csr.col, len(csr.col) // BLOCK_EDGES + 1)
        # PyG's layers take no other index type, and its sampler gives the type that it gets.
        sources = cached_array(store.manifest.fingerprint, "col-int64", csr.col.shape, np.int64, lambda: blocks)
        self._csc = (torch.from_numpy(sources), torch.from_numpy(csr.ptr).long())
        self._size = (store.manifest.nodes, store.manifest.nodes)

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        return [EdgeAttr(edge_type=None, layout=EdgeLayout.CSC, size=self._size)]

    def _get_edge_index(self, edge_attr: EdgeAttr) -> tuple[Tensor, Tensor] | None:
        return self._csc if edge_attr.layout == EdgeLayout.CSC else None

    def _put_edge_index(self, *_: Any) -> bool:
        return False

    _remove_edge_index = _put_edge_index
