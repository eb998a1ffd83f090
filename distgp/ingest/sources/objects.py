"""PyG and NetworkX objects as arrays and tables. Neither library is imported here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.errors import InputError
from distgp.ingest.arrays import Arrays


def _made_by(value: Any, package: str) -> bool:
    sample = value[0] if isinstance(value, list | tuple) and value else value
    return any(kind.__module__.startswith(package) for kind in type(sample).__mro__)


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


def pyg_arrays(value: Any, source: str, directed: bool | None) -> Arrays:
    """A `Data`, `Batch`, dataset or list. Unless told, it is directed if some edge lacks its reverse."""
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
    # A link split's edge_label belongs to its edge_label_index, not to the edges.
    edge_y = None if "edge_label_index" in graphs[0] else _concatenate(graphs, "edge_label", source)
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
        edge_y=_concatenate(graphs, "edge_type", source) if edge_y is None else edge_y,
        directed=directed,
        source=source,
        notes=["The graph is directed."] if directed else [],
    )


def _table(own: dict[str, list], attributes: Sequence[dict], what: str) -> pa.Table:
    """Columns of the graph's own, then one per attribute."""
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
    """The edges, nodes and graphs tables of a graph or a list of graphs, and whether they are directed."""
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
