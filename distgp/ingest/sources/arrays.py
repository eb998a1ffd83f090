"""Check arrays, and cut them into slices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, LabelColumn
from distgp.ingest.arrays import Arrays
from distgp.ingest.columns.labels import describe_labels, encode_labels, infer_label, label_values
from distgp.ingest.columns.vectors import FeatureMatrix, weight_column
from distgp.ingest.staged import GRAPHS, MEMBERSHIP, Dtype, Labels, StagedGraph, check_size
from distgp.ingest.steps import StepWorker
from distgp.settings import LabelType, Missing
from distgp.tables.limits import row_slices, rows_per_slice
from distgp.tables.table import Table


def _check_length(source: str, name: str, values: Any, count: int, items: str) -> None:
    if values is not None and len(values) != count:
        raise InputError(f"{source}: {name} has {len(values):,} rows, but there are {count:,} {items}.")


def array_labels(
    source: str, name: str, given: Any, count: int, label_type: LabelType
) -> tuple[list[LabelColumn], dict[str, pa.Array]]:
    if given is None:
        return [], {}
    if not isinstance(given, Mapping):
        several = np.ndim(given) == 2 and np.shape(given)[1] > 1
        columns = np.asanyarray(given).T if np.ndim(given) == 2 else [given]
        given = {f"label_{index}" if several else "label": values for index, values in enumerate(columns)}
    described, encoded = [], {}
    for index, (title, values) in enumerate(given.items()):
        _check_length(source, name, values, count, "items to label")
        column = pa.array(values, from_pandas=True)
        signed = pa.types.is_signed_integer(column.type)
        if signed and pc.min(column).as_py() == -1 and pc.index(column, 0).as_py() >= 0:
            column = pc.if_else(pc.equal(column, -1), None, column)
        table = Table.of(f"{source}: {name}", pa.table({title: column}), first_row=0)
        may_be_amounts = not pa.types.is_integer(column.type)  # In PyG, integers are the indices of classes.
        described.append(infer_label(source, title, [label_values(table, title)], label_type, may_be_amounts))
        encoded[f"label_{index}"] = encode_labels(table, title, described[-1])
    return described, encoded


def _stage_graphs(worker: StepWorker, arrays: Arrays, label_type: LabelType) -> tuple[np.ndarray, list[LabelColumn]]:
    names, membership = np.unique(np.asarray(arrays.graph), return_inverse=True)
    labels, columns = array_labels(arrays.source, "graph_y", arrays.graph_y, len(names), label_type)
    _check_length(arrays.source, "group", arrays.group, len(names), "graphs")
    group = {} if arrays.group is None else {"group": np.asarray(arrays.group, np.int32)}
    ids = Table.of(arrays.source, pa.table({"graph": names})).written("graph")
    worker.put(GRAPHS, pa.table({"graph": ids, **group, **columns}))
    worker.put_array(MEMBERSHIP, membership.astype(np.int32))
    return membership, labels


def _features(name: str, values: Any, dtype: Dtype, missing: Missing) -> FeatureMatrix:
    """Of width 0 if there are none."""
    absent = values is None or 0 in np.shape(values)[1:]
    return FeatureMatrix(name, np.empty((0, 0)) if absent else values, dtype, missing)


def _edge_columns(arrays: Arrays, rows: slice, x: FeatureMatrix, membership: np.ndarray | None) -> dict[str, Any]:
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
    worker: StepWorker, arrays: Arrays, dtype: Dtype, missing: Missing = "error", label_type: LabelType = "auto"
) -> StagedGraph:
    source = arrays.source
    if len(arrays.edge_index) != 2 or len(arrays.edge_index[0]) != len(arrays.edge_index[1]):
        raise InputError(f"{source}: edge_index must have two rows of equal length, sources and targets.")
    nodes = arrays.nodes
    edges = len(arrays.edge_index[0])
    for name in ("x", "ids", "graph"):
        _check_length(source, name, getattr(arrays, name), nodes, "nodes")
    for name in ("edge_x", "edge_weight"):
        _check_length(source, name, getattr(arrays, name), edges, "edges")
    x = _features(f"{source}: x", arrays.x, dtype, missing)
    edge_x = _features(f"{source}: edge_x", arrays.edge_x, dtype, missing)
    check_size(source, nodes, max(x.width, edge_x.width))
    ids = Table.of(source, pa.table({"id": np.arange(nodes) if arrays.ids is None else arrays.ids})).written("id")
    if arrays.ids is not None and len(pc.unique(ids).drop_null()) < nodes:
        raise InputError(f"{source}: the nodes' ids must all be given, and all differ.")

    labels: Labels = {}
    labels["node"], node_labels = array_labels(source, "y", arrays.y, nodes, label_type)
    labels["edge"], edge_labels = array_labels(source, "edge_y", arrays.edge_y, edges, label_type)
    membership = None
    if arrays.graph is not None:
        membership, labels["graph"] = _stage_graphs(worker, arrays, label_type)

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
