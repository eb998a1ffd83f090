"""Stage PyG's `HeteroData` as the slices of a typed graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.formats.manifest import NO_TIME, UNKNOWN_TIME, Column, LabelColumn, NodeTable, Relation
from distgp.ingest.arrays import array_labels, as_numpy
from distgp.ingest.labels import describe_labels
from distgp.ingest.like import ShardJob
from distgp.ingest.matrices import FeatureMatrix
from distgp.ingest.schema.links import flat_space, link_columns, node_hashes, ragged
from distgp.ingest.steps import StagedGraph, StepWorker, check_size
from distgp.store.reader import list_column
from distgp.tables.hashing import hash_keys
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.table import Table
from distgp.tables.times import find_window, read_times, sample_times, time_clues, time_format

SOURCE = "PyG HeteroData"
EdgeName = tuple[str, str, str]


@dataclass
class HeteroArrays:
    """The arrays of a `HeteroData`. Its module, name and fields are hashed into a store's `inputs`."""

    #: For each node type: its size, and any of x, y, time and id.
    nodes: dict[str, dict[str, Any]]
    #: For each edge type: `index`, and any of `attr`, `weight` and `time`. With a weight, `attr` begins with that.
    edges: dict[EdgeName, dict[str, Any]]


def as_hetero(data: Any, known: Sequence[Relation]) -> Any:
    """Return a `Data` as `HeteroData`, with a relation for each of the `known` ones and each further `edge_type`."""
    from torch_geometric.data import HeteroData  # The import is slow, but whoever has a `Data` has paid for it.

    typed = HeteroData()
    typed["nodes"].update({name: data[name] for name in ("x", "y", "time") if name in data})
    typed["nodes"].num_nodes = data.num_nodes
    index = as_numpy(data.edge_index)
    names = ("edge_type", "edge_attr", "edge_weight", "edge_time")
    columns = {name: as_numpy(data[name]) for name in names if name in data}
    _check_lengths("the edges", columns, index.shape[-1], names)
    types, type_of_edge = np.unique(columns.pop("edge_type", np.full(index.shape[-1], "to")), return_inverse=True)
    for name in dict.fromkeys([*(relation.name for relation in known), *map(str, types)]):
        rows = (types.astype(str) == name)[type_of_edge]
        own = {attribute: values[rows] for attribute, values in columns.items()}
        typed["nodes", name, "nodes"].update(own | {"edge_index": index[..., rows]})
    return typed


def hetero_arrays(data: Any) -> HeteroArrays:
    """Return the arrays of a `HeteroData`, after checking their shapes and ranges."""

    def arrays(store: Any, names: tuple[str, ...]) -> dict[str, Any]:
        return {name.removeprefix("edge_"): as_numpy(store[name]) for name in names if name in store}

    nodes = {}
    for node_type in data.node_types:
        if (size := data[node_type].num_nodes) is None:
            raise InputError(f'{SOURCE}: the node type "{node_type}" has no size. Give it x, or set its num_nodes.')
        nodes[node_type] = {"size": size} | arrays(data[node_type], ("x", "y", "time", "id"))
    edges = {
        name: arrays(data[name], ("edge_index", "edge_attr", "edge_weight", "edge_time", "time"))
        for name in data.edge_types
    }
    for name, values in edges.items():
        index = values.get("index", np.zeros(0))
        if index.shape[:-1] != (2,) or (index.size and index.dtype.kind not in "iu"):
            raise InputError(f"{SOURCE}: the edge type {name} needs an edge_index of integers, of shape [2, edges].")
        for ends, node_type in zip(index, (name[0], name[2]), strict=True):
            size = nodes[node_type]["size"] if node_type in nodes else 0
            if len(wrong := np.flatnonzero((ends < 0) | (ends >= size))):
                place = f"{SOURCE}: edge {wrong[0]} of {name}"
                raise InputError(f'{place} ends at {ends[wrong[0]]}, but "{node_type}" has only {size:,} nodes.')
        _check_lengths(name, values, index.shape[1], ("attr", "weight", "time"))
        if "weight" in values:
            values["attr"] = np.column_stack([values[one] for one in ("weight", "attr") if one in values])
    for node_type, values in nodes.items():
        _check_lengths(node_type, values, values["size"], ("x", "y", "time", "id"))
    return HeteroArrays(nodes, edges)


def _check_lengths(owner: object, values: dict[str, Any], size: int, names: tuple[str, ...]) -> None:
    for name in values.keys() & names:
        if len(values[name]) != size:
            raise InputError(f"{SOURCE}: {name} of {owner} has {len(values[name]):,} rows, but needs {size:,}.")


def _reverses(edges: dict[EdgeName, dict[str, Any]]) -> dict[EdgeName, EdgeName]:
    """Return the reverse of each edge type that `ToUndirected` has mirrored. A store need not keep those."""
    found = {}
    for (source, name, target), values in edges.items():
        mirror = (target, f"rev_{name}", source)
        if mirror in edges and np.array_equal(edges[mirror]["index"], values["index"][::-1]):
            found[source, name, target] = mirror
    return found


def _time_table(owner: object, times: np.ndarray) -> Table:
    cells = pa.array(times.reshape(-1), from_pandas=True)
    return Table.of(f"{SOURCE}: {owner}", pa.table({"time": cells}), first_row=0)


class _HeteroConverter:
    def __init__(self, worker: StepWorker, arrays: HeteroArrays, job: ShardJob) -> None:
        self.worker = worker
        self.arrays = arrays
        self.settings = job.settings
        self.typing = job.label_typing
        sizes = [values["size"] for values in arrays.nodes.values()]
        self.first = dict(zip(arrays.nodes, np.cumsum([0, *sizes]).tolist(), strict=False))
        check_size(SOURCE, sum(sizes), 0)
        self.times = np.full(sum(sizes), NO_TIME)
        self.labels: list[LabelColumn] = []
        self.node_slices: list[str] = []
        self.edge_slices: list[str] = []
        self.ids = {node_type: self._ids(node_type, values) for node_type, values in arrays.nodes.items()}
        timed = {owner: values for owner, values in (arrays.nodes | arrays.edges).items() if "time" in values}
        tables = {owner: _time_table(owner, values["time"]) for owner, values in timed.items()}
        written = time_format([time_clues(table, "time") for table in tables.values()])
        self.dated = written.style != "numbers" if timed else None
        read = {owner: read_times(table, "time", written) for owner, table in tables.items()}
        samples = list(map(sample_times, read.values()))
        self.window = find_window(SOURCE, samples, bool(self.dated), job.settings.time_range, job.stored_times)
        #: The times of each node type and edge type that has any.
        self.stated = {owner: self.window.apply(times) for owner, times in read.items()}

    def _ids(self, node_type: str, values: dict[str, Any]) -> pa.Array:
        ids = Table.of(SOURCE, pa.table({"id": values.get("id", np.arange(values["size"]))})).written("id")
        if len(ids.drop_null().unique()) < len(ids):
            raise InputError(f'{SOURCE}: the ids of "{node_type}" must all be given, and all differ.')
        return ids

    def _nodes(self, node_type: str, values: dict[str, Any]) -> NodeTable:
        size = values["size"]
        nodes = np.arange(size) + self.first[node_type]
        self.times[nodes] = self.stated.get(node_type, NO_TIME)
        labels, encoded = array_labels(SOURCE, "node", values.get("y"), size, self.typing, node_type)
        indices = list(range(len(self.labels), len(self.labels) + len(labels)))
        self.labels += [label.model_copy(update={"name": f"{node_type}.{label.name}"}) for label in labels]
        is_integer = all(ids.type == pa.int64() for ids in self.ids.values())
        columns = {
            "node": nodes,
            "id": self.ids[node_type] if is_integer else self.ids[node_type].cast(pa.string()),
            "time": self.times[nodes],
            "hash": node_hashes(node_type, hash_keys(self.ids[node_type])),
            "row": np.zeros(size, np.int64),
            "seen": np.zeros(size, bool),
            **{f"label_{index}": column for index, column in zip(indices, encoded.values(), strict=True)},
        }
        x = FeatureMatrix(f"{SOURCE}: {node_type}.x", values.get("x"), "float32", self.settings.missing)
        check_size(SOURCE, 1, x.width)
        for rows in row_slices(size, rows_per_slice(x.width)):
            own = {name: column[rows] for name, column in columns.items()}
            own["x"] = ragged(x.array(rows))
            self.node_slices.append(self.worker.put(f"staged/nodes-{len(self.node_slices)}", pa.table(own)))
        return NodeTable(
            name=node_type,
            key="id",
            time="time" if "time" in values else None,
            columns=[Column(name="x", type="vector", width=x.width)] if x.width else [],
            labels=indices,
            integer_ids=self.ids[node_type].type == pa.int64(),
            rows=[size],
        )

    def _ends(self, name: EdgeName) -> tuple[np.ndarray, np.ndarray]:
        index = self.arrays.edges[name]["index"].astype(np.int64)
        return index[0] + self.first[name[0]], index[1] + self.first[name[2]]

    def _fill_blank_times(self, names: Iterable[EdgeName]) -> None:
        """Let a node with a blank time exist from the first edge that shows it to.

        An edge shows that if it has a time of its own. So does one from a timed node, if it is that node's only edge of
        its type, as from an order to its customer.
        """
        first = np.full(len(self.times), UNKNOWN_TIME)
        for name in names:
            ends = self._ends(name)
            for own, other in (ends, ends[::-1]):
                if name in self.stated:
                    np.minimum.at(first, own, self.stated[name])
                elif np.bincount(other).max(initial=0) == 1 < np.bincount(own).max(initial=0):
                    np.minimum.at(first, own, np.where(self.times[other] == NO_TIME, UNKNOWN_TIME, self.times[other]))
        self.times = np.where(self.times == UNKNOWN_TIME, first, self.times)

    def _edges(self, relation: int, name: EdgeName, x: FeatureMatrix, width: int) -> None:
        src, dst = self._ends(name)
        columns: dict[str, Any] = link_columns(src, dst, relation, self.times)
        columns["time"] = np.maximum(columns["time"], self.stated.get(name, NO_TIME))
        for rows in row_slices(len(src), rows_per_slice(width)):
            own = {column: cells[rows] for column, cells in columns.items()}
            if width:
                own["x"] = list_column(np.pad(x.array(rows), ((0, 0), (0, width - x.width))))
            self.edge_slices.append(self.worker.put(f"staged/edges-{len(self.edge_slices)}", pa.table(own)))

    def run(self) -> StagedGraph:
        tables = [self._nodes(node_type, values) for node_type, values in self.arrays.nodes.items()]
        reverses = _reverses(self.arrays.edges)
        edges = {name: values for name, values in self.arrays.edges.items() if name not in reverses.values()}
        if not edges:
            raise InputError(f"{SOURCE}: has no edge type. Give it an edge_index.")
        attrs = [
            FeatureMatrix(f"{SOURCE}: {name}.edge_attr", values.get("attr"), "float32", self.settings.missing)
            for name, values in edges.items()
        ]
        if (self.times == UNKNOWN_TIME).any():
            self._fill_blank_times(edges)
        node_types = list(self.arrays.nodes)
        relations = []
        for number, (name, x) in enumerate(zip(edges, attrs, strict=True)):
            self._edges(number, name, x, max(other.width for other in attrs))
            ends = {"source": node_types.index(name[0]), "target": node_types.index(name[2])}
            reverse = reverses[name][1] if name in reverses else None
            relations.append(
                Relation(name=name[1], width=x.width, reverse=reverse, weighted="weight" in edges[name], **ends)
            )
        return StagedGraph(
            source=SOURCE,
            nodes=len(self.times),
            edges=sum(values["index"].shape[1] for values in edges.values()),
            node_slices=self.node_slices,
            edge_slices=self.edge_slices,
            node_features=flat_space(tables),
            labels={"node": self.labels},
            tables=tables,
            relations=relations,
            dated=self.dated,
            notes=[*self.window.notes, *describe_labels({"node": self.labels})],
        )


def stage_hetero(worker: StepWorker, arrays: HeteroArrays, job: ShardJob) -> StagedGraph:
    """Write the slices of a typed graph."""
    return _HeteroConverter(worker, arrays, job).run()
