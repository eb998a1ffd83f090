"""Stage graphs that are arrays in this process, and convert PyG and NetworkX objects without importing either."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import Dtype, FeatureSpace, LabelColumn, Labels, Level
from distgp.ingest.labels import LabelTyping, describe_labels, encode_labels, label_values
from distgp.ingest.matrices import FeatureMatrix, weight_column
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StagedGraph, StepWorker, check_size
from distgp.settings import Missing
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.table import Table

#: The column of a timed edge list for each attribute of PyG's.
_TIMED_NAMES = {"t": "time", "time": "time", "edge_time": "time", "edge_weight": "weight", "msg": "x", "edge_attr": "x"}
_TIMES_LEFT_OUT = (
    "Warning: the times are left out. A collection cannot have them, nor can a store that began without, nor the nodes "
    "of a graph with `edge_label`."
)


# Its module, name and fields are hashed into a store's `inputs` and into a job's identity, so they must not change.
@dataclass
class Arrays:
    """One graph or a collection as arrays. They are read a slice at a time, so they may be mapped from disk.

    Labels are one array, a matrix with a column per task, or a mapping from names to arrays. An item is unlabelled if
    it has None, NaN, a masked entry, or -1 among classes that count from 0.
    """

    #: Two rows of node numbers: sources and targets.
    edge_index: Any
    x: Any = None
    y: Any = None
    #: The user's ids of the nodes. By default these are their numbers.
    ids: Any = None
    #: Each node's graph. `graph_y` and `group` have one entry per distinct graph, in sorted order.
    graph: Any = None
    graph_y: Any = None
    group: Any = None
    edge_weight: Any = None
    edge_x: Any = None
    edge_y: Any = None
    directed: bool = False
    nodes: int = 0
    source: str = "arrays"
    notes: list[str] = field(default_factory=list)


def _check_length(source: str, name: str, values: Any, count: int, items: str) -> None:
    if values is not None and len(values) != count:
        raise InputError(f"{source}: {name} has {len(values):,} rows, but there are {count:,} {items}.")


def _named_columns(labels: Any) -> dict[str, Any]:
    """Return the columns of [n] or [n, tasks] labels by name."""
    columns = np.asanyarray(labels).T if np.ndim(labels) == 2 else [labels]
    return {f"label_{index}" if len(columns) > 1 else "label": values for index, values in enumerate(columns)}


def _labels_array(values: Any) -> pa.Array:
    """Return labels with null for a missing one, which PyG writes as -1 among classes that count from 0."""
    column = pa.array(values, from_pandas=True)
    if pa.types.is_signed_integer(column.type) and pc.min(column).as_py() == -1 and pc.index(column, 0).as_py() >= 0:
        return pc.if_else(pc.equal(column, -1), None, column)
    return column


def array_labels(
    source: str, level: Level, given: Any, count: int, typing: LabelTyping, owner: str = ""
) -> tuple[list[LabelColumn], dict[str, pa.Array]]:
    """Return the label columns in `given`, which has `count` rows, and their encoded values as `label_J`."""
    if given is None:
        return [], {}
    name = "y" if level == "node" else f"{level}_y"
    labels, encoded = [], {}
    for index, (title, values) in enumerate((given if isinstance(given, Mapping) else _named_columns(given)).items()):
        _check_length(source, name, values, count, "items to label")
        column = _labels_array(values)
        table = Table.of(f"{source}: {name}", pa.table({title: column}), first_row=0)
        seen = [label_values(table, title)]
        labels.append(typing.column(source, level, title, seen, owner, pa.types.is_integer(column.type)))
        encoded[f"label_{index}"] = encode_labels(table, title, labels[-1])
    return labels, encoded


def _stage_graphs(worker: StepWorker, arrays: Arrays, typing: LabelTyping) -> tuple[np.ndarray, list[LabelColumn]]:
    names, membership = np.unique(np.asarray(arrays.graph), return_inverse=True)
    labels, columns = array_labels(arrays.source, "graph", arrays.graph_y, len(names), typing)
    _check_length(arrays.source, "group", arrays.group, len(names), "graphs")
    group = {} if arrays.group is None else {"group": np.asarray(arrays.group, np.int32)}
    ids = Table.of(arrays.source, pa.table({"graph": names})).written("graph")
    worker.put(GRAPHS, pa.table({"graph": ids, **group, **columns}))
    worker.put_array(MEMBERSHIP, membership.astype(np.int32))
    return membership, labels


def _edge_columns(arrays: Arrays, rows: slice, x: FeatureMatrix, membership: np.ndarray | None) -> dict[str, Any]:
    """Check a run of edges, and return the columns of its slice, except for labels."""
    src, dst = (np.asarray(ends[rows]) for ends in arrays.edge_index)

    def place(row: int) -> str:
        return f"{arrays.source}: edge {rows.start + row}"

    wrong = (np.minimum(src, dst) < 0) | (np.maximum(src, dst) >= arrays.nodes)
    problem = f"there are only {arrays.nodes:,} nodes"
    if len(src) and src.dtype.kind not in "iu":
        raise InputError(f"{arrays.source}: edge_index must hold integers, not {src.dtype}.")
    if membership is not None and len(src) and not wrong.any():
        wrong = membership[src] != membership[dst]
        problem = "these lie in different graphs"
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(f"{place(row)} joins nodes {src[row]} and {dst[row]}, but {problem}.")
    columns = {"src": src.astype(np.int32), "dst": dst.astype(np.int32)}
    if x.width:
        columns["x"] = x.column(rows)
    if arrays.edge_weight is not None:
        columns["weight"] = weight_column(np.asarray(arrays.edge_weight[rows], np.float64).reshape(-1), place)
    return columns


def stage_arrays(
    worker: StepWorker, arrays: Arrays, dtype: Dtype, missing: Missing, typing: LabelTyping
) -> StagedGraph:
    """Check arrays, and write them to the scratch space as slices."""
    source = arrays.source
    if len(arrays.edge_index) != 2 or len(arrays.edge_index[0]) != len(arrays.edge_index[1]):
        raise InputError(f"{source}: edge_index must have two rows of equal length, sources and targets.")
    nodes = arrays.nodes
    edges = len(arrays.edge_index[0])
    for name in ("x", "ids", "graph"):
        _check_length(source, name, getattr(arrays, name), nodes, "nodes")
    for name in ("edge_x", "edge_weight"):
        _check_length(source, name, getattr(arrays, name), edges, "edges")
    x = FeatureMatrix(f"{source}: x", arrays.x, dtype, missing)
    edge_x = FeatureMatrix(f"{source}: edge_x", arrays.edge_x, dtype, missing)
    check_size(source, nodes, max(x.width, edge_x.width))
    ids = Table.of(source, pa.table({"id": np.arange(nodes) if arrays.ids is None else arrays.ids})).written("id")
    if arrays.ids is not None and len(pc.unique(ids).drop_null()) < nodes:
        raise InputError(f"{source}: the nodes' ids must all be given, and all differ.")

    labels: Labels = {}
    labels["node"], node_labels = array_labels(source, "node", arrays.y, nodes, typing)
    labels["edge"], edge_labels = array_labels(source, "edge", arrays.edge_y, edges, typing)
    membership = None
    if arrays.graph is not None:
        membership, labels["graph"] = _stage_graphs(worker, arrays, typing)

    node_slices, edge_slices = [], []
    for rows in row_slices(nodes, rows_per_slice(x.width)):
        columns = {"node": np.arange(rows.start, rows.stop), "id": ids[rows]}
        if x.width:
            columns["x_0"] = x.column(rows)
        columns |= {name: values[rows] for name, values in node_labels.items()}
        node_slices.append(worker.put(f"staged/nodes-{rows.start}", pa.table(columns)))
    for rows in row_slices(edges, rows_per_slice(edge_x.width)):
        columns = _edge_columns(arrays, rows, edge_x, membership)
        columns |= {name: values[rows] for name, values in edge_labels.items()}
        edge_slices.append(worker.put(f"staged/edges-{rows.start}", pa.table(columns)))
    return StagedGraph(
        source=source,
        nodes=nodes,
        edges=edges,
        graphs=0 if membership is None else int(membership.max()) + 1,
        node_slices=node_slices,
        edge_slices=edge_slices,
        node_features=FeatureSpace(width=x.width) if x.width else None,
        edge_features=FeatureSpace(width=edge_x.width) if edge_x.width else None,
        labels=labels,
        directed=arrays.directed,
        weighted=arrays.edge_weight is not None,
        grouped=arrays.group is not None,
        numbered_nodes=membership is not None and arrays.ids is None,
        numbered_graphs=membership is not None,
        notes=arrays.notes + describe_labels(labels),
    )


def _made_by(value: Any, package: str) -> bool:
    """Return whether a value, or the first item of a list, is of a class from `package`."""
    sample = value[0] if isinstance(value, list | tuple) and value else value
    return any(base.__module__.startswith(package) for base in type(sample).__mro__)


def is_pyg(value: Any) -> bool:
    return _made_by(value, "torch_geometric.")


def is_networkx(value: Any) -> bool:
    return _made_by(value, "networkx.")


def as_numpy(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()


def _concatenate(graphs: Sequence[Any], attribute: str, source: str) -> np.ndarray | None:
    values = [getattr(graph, attribute, None) for graph in graphs]
    if all(value is None for value in values):
        return None
    try:
        arrays = [np.atleast_1d(as_numpy(value)) for value in values if value is not None]
        if len(arrays) == len(graphs):
            return arrays[0] if len(arrays) == 1 else np.concatenate([a for a in arrays if len(a)] or arrays[:1])
    except ValueError:
        pass
    raise InputError(f"{source}: not all graphs have `{attribute}`, or not in the same shape. Make them agree.")


def _is_symmetric(edge_index: np.ndarray, nodes: int) -> bool:
    src, dst = edge_index.astype(np.int64)
    return np.array_equal(np.unique(src * nodes + dst), np.unique(dst * nodes + src))


def _edge_labels(graphs: Sequence[Any], source: str) -> np.ndarray | None:
    """Return `edge_label`, or else `edge_type`. A link split's labels belong to `edge_label_index` instead."""
    labels = None if "edge_label_index" in graphs[0] else _concatenate(graphs, "edge_label", source)
    return _concatenate(graphs, "edge_type", source) if labels is None else labels


def pyg_arrays(value: Any, source: str, directed: bool | None) -> Arrays:
    """Convert a PyG `Data`, `Batch`, dataset or list. By default it is directed if some edge lacks its reverse."""
    if hasattr(value, "to_data_list"):
        graphs = value.to_data_list()
    elif hasattr(value, "stores"):
        graphs = [value]
    else:
        graphs = [value[index] for index in range(len(value))]
    if not graphs or any(hasattr(graph, "node_types") or graph.edge_index is None for graph in graphs):
        raise InputError(f"{source}: needs one `HeteroData`, or `Data` objects with an edge_index.")
    if shape := next((list(g.edge_index.shape) for g in graphs if list(g.edge_index.shape[:-1]) != [2]), None):
        raise InputError(f"{source}: edge_index must have the shape [2, edges], but has {shape}. Transpose it.")
    sizes = np.array([graph.num_nodes or 0 for graph in graphs])
    if not sizes.all():
        raise InputError(f"{source}: graph {sizes.argmin()} has no nodes. Leave it out.")
    starts = np.cumsum(sizes) - sizes
    edge_index = np.concatenate(
        [as_numpy(g.edge_index) + start for g, start in zip(graphs, starts, strict=True)], axis=1
    )
    nodes = int(sizes.sum())
    y = _concatenate(graphs, "y", source)
    of_graphs = y is not None and len(y) == len(graphs) and (len(graphs) > 1 or nodes > 1)
    if directed is None:
        directed = not _is_symmetric(edge_index, nodes)
    return Arrays(
        edge_index=edge_index,
        nodes=nodes,
        x=_concatenate(graphs, "x", source),
        y=None if of_graphs else y,
        graph=np.repeat(np.arange(len(graphs)), sizes) if len(graphs) > 1 or of_graphs else None,
        graph_y=y if of_graphs else None,
        edge_weight=_concatenate(graphs, "edge_weight", source),
        edge_x=_concatenate(graphs, "edge_attr", source),
        edge_y=_edge_labels(graphs, source),
        directed=directed,
        source=source,
        notes=["The graph is directed."] * directed
        + [_TIMES_LEFT_OUT] * ("time" in graphs[0] or "edge_time" in graphs[0]),
    )


def _is_one_graph(data: Any) -> bool:
    return hasattr(data, "stores") and not hasattr(data, "node_types") and not hasattr(data, "to_data_list")


def has_node_times(data: Any) -> bool:
    """Return whether this is a `Data` whose nodes have times, and whose labels a typed graph could keep.

    A `time` that could also be the edges' is taken for theirs.
    """
    if not (_is_one_graph(data) and {"time", "edge_index"} <= set(data.keys())):
        return False
    has_edge_labels = "edge_label" in data and "edge_label_index" not in data
    are_per_node = all(np.shape(data[name])[:1] == (data.num_nodes,) for name in {"time", "y"} & set(data.keys()))
    return are_per_node and not has_edge_labels and (data.num_edges != data.num_nodes or "edge_time" in data)


def timed_tables(data: Any, directed: bool | None) -> dict[str, Any] | None:
    """Return the settings that read a `TemporalData`, or a `Data` whose edges have times, as a timed edge list.

    Return None for any other PyG object. By default it is directed if some edge lacks its reverse at the same time.
    """
    if not _is_one_graph(data):
        return None
    given = {name: as_numpy(data[name]) for name in _TIMED_NAMES.keys() & set(data.keys())}
    columns = {_TIMED_NAMES[name]: values for name, values in given.items()}
    src, dst = ends = as_numpy(data.edge_index) if "time" in columns else np.zeros((2, 0))
    if "time" not in columns or len(columns["time"]) != len(src):
        return None
    edges = {"src": src, "dst": dst} | {name: list(one) if one.ndim > 1 else one for name, one in columns.items()}
    if directed is None:
        forth, back = (np.unique([*pair, columns["time"]], axis=1) for pair in (ends, ends[::-1]))
        directed = not np.array_equal(forth, back)
    is_mirrored = not directed and _is_symmetric(ends, data.num_nodes)
    nodes = {"id": np.arange(data.num_nodes)}
    y, edge_y = _concatenate([data], "y", ""), _edge_labels([data], "")
    if "t" in given:  # The labels of a `TemporalData` are those of its events.
        y, edge_y = None, y
    for table, labels, count in ((nodes, y, data.num_nodes), (edges, edge_y, len(src))):
        if labels is not None and len(labels) == count:
            table.update((name, _labels_array(values)) for name, values in _named_columns(labels).items())
    rows = pa.table(edges).filter((src <= dst) | (not is_mirrored))
    x = as_numpy(data.x) if getattr(data, "x", None) is not None else None
    return {"edges": rows, "nodes": pa.table(nodes), "features": x, "time": "time", "directed": directed}


def _table(own: dict[str, list], attributes: Sequence[dict], what: str) -> pa.Table:
    """Return a table with the columns `own`, and then one column for each NetworkX attribute."""
    columns = dict(own)
    for attribute in dict.fromkeys(attribute for row in attributes for attribute in row):
        values: list[Any] = [row.get(attribute) for row in attributes]
        name = f"{attribute} (attribute)" if attribute in own else str(attribute)
        columns[name] = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    arrays = {}
    for name, column in columns.items():
        try:
            arrays[name] = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            problem = f'The NetworkX {what} attribute "{name}" mixes types ({error})'
            raise InputError(f"{problem}. Make them agree.") from None
    return pa.table(arrays)


def networkx_tables(value: Any) -> tuple[dict[str, pa.Table], bool]:
    """Return the edge, node and graph tables of one or several NetworkX graphs, and whether any is directed."""
    is_collection = isinstance(value, list | tuple)
    graphs = value if is_collection else [value]
    integers = all(isinstance(node, int | np.integer) and abs(int(node)) < 2**63 for graph in graphs for node in graph)
    spell = int if integers else str
    nodes = [(index, *row) for index, graph in enumerate(graphs) for row in graph.nodes(data=True)]
    edges = [(index, *row) for index, graph in enumerate(graphs) for row in graph.edges(data=True)]

    def table(rows: list[tuple], id_names: list[str], what: str) -> pa.Table:
        own: dict[str, list] = {name: [spell(row[at]) for row in rows] for at, name in enumerate(id_names, 1)}
        if is_collection:
            own["graph"] = [row[0] for row in rows]
        return _table(own, [row[-1] for row in rows], what)

    tables = {"nodes": table(nodes, ["id"], "node"), "edges": table(edges, ["src", "dst"], "edge")}
    if is_collection:
        tables["graphs"] = _table({"graph": list(range(len(graphs)))}, [graph.graph for graph in graphs], "graph")
    return tables, any(graph.is_directed() for graph in graphs)
