"""A store as PyG's `Data` or `HeteroData`, and behind PyG's `FeatureStore` and `GraphStore` interfaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.data import Data, EdgeAttr, EdgeLayout, FeatureStore, GraphStore, HeteroData, TensorAttr

from distgp.errors import InputError
from distgp.formats.manifest import LAST_SECOND, NO_TIME, SECOND, Level, TableName
from distgp.store.cache import cached_array
from distgp.store.decode import cached_features, decode_csr, decode_features
from distgp.store.feature_store import flat_columns
from distgp.store.graph_store import to_ptr, to_rows
from distgp.store.history import CachedColumns, decode_node_column
from distgp.store.reader import NodeTypeIndex, Store, matrix

#: The number of edges that are converted to int64 at once.
BLOCK_EDGES = 1 << 24


def _column(store: Store, table: TableName, name: str) -> Any:
    """Return a whole column, as a tensor if it holds numbers and as a NumPy array if it holds text."""
    column = store.table(table, [name])[name]
    return column.to_numpy() if pa.types.is_string(column.type) else torch.tensor(column.to_numpy())


def _labels(store: Store, level: Level, table: TableName, indices: Sequence[int] | None = None) -> Any:
    """Return labels as [items], or as [items, columns] if there are several columns.

    Classes are indices, with -1 for no label. If any column holds values, all are floats, with NaN for no label.
    """
    label_columns = store.manifest.labels.get(level, [])
    indices = range(len(label_columns)) if indices is None else indices
    if not indices:
        return None
    columns = [_column(store, table, f"label_{index}").double() for index in indices]
    labels = torch.stack(columns, 1).squeeze(1)
    if all(label_columns[index].classes is not None for index in indices):
        return labels.nan_to_num(-1).long()
    return labels.float()


def _shown_times(store: Store, times: np.ndarray) -> Tensor:
    """Return times in seconds, as integers if all are whole.

    `NO_TIME` becomes the store's first time, and `UNKNOWN_TIME` the end of the year 9999.
    """
    assert store.manifest.time
    times = np.where(times == NO_TIME, store.manifest.time.first, times.clip(max=LAST_SECOND * SECOND))
    return torch.from_numpy(times / SECOND if (times % SECOND).any() else times // SECOND)


def _links(store: Store, relation: int) -> dict[str, np.ndarray]:
    """Return the history's columns for one relation. The links of a symmetric relation appear in both directions."""
    names = ["src", "dst", "edge_type", "time", *["x"] * bool(store.manifest.link_width)]
    links = store.table("history", names)
    links = links.filter(links["edge_type"].to_numpy() == 2 * relation)
    columns = {name: links[name].to_numpy() for name in ("src", "dst", "time")}
    if width := store.manifest.relations[relation].width:
        columns["x"] = matrix(links["x"].combine_chunks())[:, :width]
    return columns


def to_hetero_data(store: Store) -> HeteroData:
    """Return a typed store as PyG's `HeteroData`."""
    manifest = store.manifest
    index = NodeTypeIndex(manifest)
    data = HeteroData()
    for node_type, table in enumerate(manifest.tables):
        nodes = index.nodes_of(node_type)
        own = data[table.name]
        own.num_nodes = len(nodes)
        ids = store.table("nodes", ["id"])["id"].take(nodes)
        own.id = torch.tensor(ids.cast(pa.int64()).to_numpy()) if table.integer_ids else ids.to_numpy()
        if table.width:
            own.x = torch.from_numpy(flat_columns(table, CachedColumns(store, node_type).take(nodes)))
        if table.labels:
            own.y = _labels(store, "node", "nodes", table.labels)[torch.from_numpy(nodes)]
        if ((times := decode_node_column(store, "time")[nodes]) != NO_TIME).any():
            own.time = _shown_times(store, times)
    for number, relation in enumerate(manifest.relations):
        links = _links(store, number)
        source = manifest.tables[relation.source].name
        target = manifest.tables[relation.target].name
        ends = np.stack([index.rows_of(relation.source, links["src"]), index.rows_of(relation.target, links["dst"])])
        directions = {(source, relation.name, target): ends}
        if relation.reverse:
            directions[target, relation.reverse, source] = ends[::-1].copy()
        for name, edge_index in directions.items():
            data[name].edge_index = torch.from_numpy(edge_index)
            if relation.weighted:
                data[name].edge_weight = torch.tensor(links["x"][:, 0])
            if relation.width > relation.weighted:
                data[name].edge_attr = torch.tensor(links["x"][:, int(relation.weighted) :])
            if (links["time"] != NO_TIME).any():
                data[name].time = _shown_times(store, links["time"])
    return data


def _timed_edges(store: Store, data: Data) -> None:
    """Replace the edges of `data`, which list each linked pair once, by every link. It gets its pair's label."""
    links = _links(store, 0)
    if "edge_y" in data:
        src, dst = data.edge_index.numpy()
        data.edge_y = data.edge_y[np.searchsorted(dst << 32 | src, links["dst"] << 32 | links["src"])]
    weighted = int(store.manifest.weighted)
    data.edge_index = torch.from_numpy(np.stack([links["src"], links["dst"]]))
    data.time = _shown_times(store, links["time"])
    data.edge_weight = torch.tensor(links["x"][:, 0]) if weighted else None
    data.edge_attr = torch.tensor(links["x"][:, weighted:]) if store.manifest.edge_features else None


def to_data(store: Store) -> Data:
    """Return a store without node types as PyG's `Data`."""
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
    if store.manifest.time:
        _timed_edges(store, data)
    if store.manifest.kinds:
        data.kind = _column(store, "nodes", "kind")
    if store.manifest.graphs:
        data.batch = to_rows(to_ptr(_column(store, "graphs", "size")))
        data.graph_id = _column(store, "graphs", "graph")
        data.graph_y = _labels(store, "graph", "graphs")
    return data


class PygFeatureStore(FeatureStore):
    """A read-only PyG `FeatureStore`, with `x` from the host cache and the node labels as `y`."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        if store.manifest.tables:
            raise InputError(f"{store.location}: is a typed graph, which pyg_stores does not serve. Use to_pyg.")
        features = cached_features(store)
        self._tensors: dict[str, Any] = {
            "x": torch.from_numpy(features) if isinstance(features, np.ndarray) else features
        }
        if (labels := _labels(store, "node", "nodes")) is not None:
            self._tensors["y"] = labels

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        return [TensorAttr(group_name=None, attr_name=name) for name in self._tensors]

    def _get_tensor(self, attr: TensorAttr) -> Tensor | None:
        if attr.attr_name not in self._tensors:
            return None
        values = self._tensors[attr.attr_name]
        index = slice(None) if attr.index is None else attr.index
        if isinstance(values, csr_array):
            return torch.from_numpy(values[index.numpy() if isinstance(index, Tensor) else index].toarray())
        rows = values[index]
        return rows.float() if rows.is_floating_point() else rows

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...]:
        return tuple(self._tensors[attr.attr_name].shape)

    def _put_tensor(self, *_: Any) -> bool:
        return False

    _remove_tensor = _put_tensor


class PygGraphStore(GraphStore):
    """A read-only PyG `GraphStore`, with the edges from the host cache in CSC layout."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        csr = decode_csr(store)
        blocks = np.array_split(csr.col, len(csr.col) // BLOCK_EDGES + 1)
        # PyG's layers take only int64 indices, and its sampler returns the type that it is given.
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
