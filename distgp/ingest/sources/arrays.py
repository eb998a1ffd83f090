"""Graphs that are arrays in this process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.ingest.build.builder import begin, build_store, check_size
from distgp.ingest.columns.labels import LabelType, describe_labels, encode_labels, label_column, label_values
from distgp.ingest.columns.vectors import FeatureMatrix, Missing, spans, weight_column
from distgp.ingest.outline import GRAPHS, MEMBERSHIP, Dtype, Outline, Shape
from distgp.ingest.steps import Steps, Worker
from distgp.io.location import Location
from distgp.io.output import open_output
from distgp.store.manifest import FeatureSpace, LabelColumn, Level, Manifest
from distgp.store.reader import Store
from distgp.tables.table import Table

DEFAULT_MEMORY = 2 * 10**9


@dataclass
class Arrays:
    """One graph, or a collection. Arrays may be mapped from disk: they are read a slice at a time.

    Labels are one array, a matrix with a column per task, or a mapping from names to arrays. None, NaN, a masked
    entry, and -1 among classes that count from 0, mean unlabelled.
    """

    #: Two rows of node numbers: sources and targets.
    edge_index: Any
    x: Any = None
    y: Any = None
    #: What users call the nodes; their numbers by default.
    ids: Any = None
    #: Each node's graph. `graph_y` and `group` have one entry per distinct graph, in sorted order.
    graph: Any = None
    graph_y: Any = None
    group: Any = None
    edge_weight: Any = None
    edge_x: Any = None
    edge_y: Any = None
    directed: bool = False
    #: The number of nodes, where nothing else gives it.
    nodes: int | None = None
    source: str = "arrays"
    notes: list[str] = field(default_factory=list)


def _check_length(source: str, name: str, values: Any, count: int, items: str) -> None:
    if values is not None and len(values) != count:
        raise InputError(f"{source}: {name} has {len(values):,} rows, but there are {count:,} {items}.")


def _labels(
    source: str, name: str, given: Any, count: int, label_type: LabelType
) -> tuple[list[LabelColumn], dict[str, pa.Array]]:
    if given is None:
        return [], {}
    if not isinstance(given, Mapping):
        several = np.ndim(given) == 2 and np.shape(given)[1] > 1
        columns = np.asanyarray(given).T if np.ndim(given) == 2 else [given]
        given = {f"label_{index}" if several else "label": values for index, values in enumerate(columns)}
    described, encoded = [], {}
    for index, (key, values) in enumerate(given.items()):
        _check_length(source, name, values, count, "items to label")
        column = pa.array(values, from_pandas=True)
        if (
            pa.types.is_signed_integer(column.type)
            and pc.min(column).as_py() == -1
            and pc.index(column, 0).as_py() >= 0
        ):
            column = pc.if_else(pc.equal(column, -1), None, column)
        table = Table.of(f"{source}: {name}", pa.table({key: column}), first_row=0)
        described.append(label_column(source, key, [label_values(table, key)], label_type))
        encoded[f"label_{index}"] = encode_labels(table, key, described[-1])
    return described, encoded


def _stage_graphs(worker: Worker, arrays: Arrays, label_type: LabelType) -> tuple[np.ndarray, list[LabelColumn]]:
    names, membership = np.unique(np.asarray(arrays.graph), return_inverse=True)
    labels, columns = _labels(arrays.source, "graph_y", arrays.graph_y, len(names), label_type)
    _check_length(arrays.source, "group", arrays.group, len(names), "graphs")
    group = {} if arrays.group is None else {"group": np.asarray(arrays.group, np.int32)}
    ids = Table.of(arrays.source, pa.table({"graph": names})).written("graph")
    worker.put(GRAPHS, pa.table({"graph": ids, **group, **columns}))
    worker.put_array(MEMBERSHIP, membership.astype(np.int32))
    return membership, labels


def _ends(arrays: Arrays, rows: slice, nodes: int, membership: np.ndarray | None) -> dict[str, np.ndarray]:
    src, dst = (np.asarray(ends[rows]) for ends in arrays.edge_index)
    wrong, problem = (np.minimum(src, dst) < 0) | (np.maximum(src, dst) >= nodes), f"there are only {nodes:,} nodes"
    if len(src) and src.dtype.kind not in "iu":
        raise InputError(f"{arrays.source}: edge_index must hold integers, not {src.dtype}.")
    if membership is not None and len(src) and not wrong.any():
        wrong, problem = membership[src] != membership[dst], "these lie in different graphs"
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"{arrays.source}: edge {rows.start + row} joins nodes {src[row]} and {dst[row]}, but {problem}."
        )
    return {"src": src.astype(np.int32), "dst": dst.astype(np.int32)}


def _node_count(arrays: Arrays) -> int:
    y = next(iter(arrays.y.values()), None) if isinstance(arrays.y, Mapping) else arrays.y
    sizes = [len(values) for values in (arrays.x, arrays.ids, arrays.graph, y) if values is not None]
    if arrays.nodes is not None or sizes:
        return sizes[0] if arrays.nodes is None else arrays.nodes
    return 1 + max(int(np.max(ends, initial=-1)) for ends in arrays.edge_index)


def stage_arrays(
    worker: Worker, arrays: Arrays, dtype: Dtype, missing: Missing = "error", label_type: LabelType = "auto"
) -> Outline:
    source = arrays.source
    if len(arrays.edge_index) != 2 or len(arrays.edge_index[0]) != len(arrays.edge_index[1]):
        raise InputError(f"{source}: edge_index must have two rows of equal length, sources and targets.")
    nodes, edges = _node_count(arrays), len(arrays.edge_index[0])
    for name in ("x", "ids", "graph"):
        _check_length(source, name, getattr(arrays, name), nodes, "nodes")
    for name in ("edge_x", "edge_weight"):
        _check_length(source, name, getattr(arrays, name), edges, "edges")
    x, edge_x = (
        None
        if values is None or 0 in np.shape(values)[1:]
        else FeatureMatrix(f"{source}: {name}", values, dtype, missing)
        for name, values in (("x", arrays.x), ("edge_x", arrays.edge_x))
    )
    check_size(source, nodes, max(matrix.shape[1] if matrix else 0 for matrix in (x, edge_x)))
    ids = Table.of(source, pa.table({"id": np.arange(nodes) if arrays.ids is None else arrays.ids})).written("id")
    if arrays.ids is not None and len(pc.unique(ids).drop_null()) < nodes:
        raise InputError(f"{source}: the nodes' ids must all be given, and all differ.")

    labels: dict[Level, list[LabelColumn]] = {}
    labels["node"], node_labels = _labels(source, "y", arrays.y, nodes, label_type)
    labels["edge"], edge_labels = _labels(source, "edge_y", arrays.edge_y, edges, label_type)
    membership = None
    if arrays.graph is not None:
        membership, labels["graph"] = _stage_graphs(worker, arrays, label_type)

    node_slices, edge_slices = [], []
    for rows in spans(nodes, x.shape[1] if x else 0):
        columns = {"node": np.arange(rows.start, rows.stop), "id": ids[rows], **({"x_0": x.column(rows)} if x else {})}
        columns |= {name: values[rows] for name, values in node_labels.items()}
        node_slices.append(worker.put(f"staged/nodes-{rows.start}", pa.table(columns)))
    for rows in spans(edges, edge_x.shape[1] if edge_x else 0):
        columns = {**_ends(arrays, rows, nodes, membership), **({"x": edge_x.column(rows)} if edge_x else {})}
        if arrays.edge_weight is not None:
            weights = np.asarray(arrays.edge_weight[rows], np.float64).reshape(-1)
            columns["weight"] = weight_column(weights, lambda row, at=rows.start: f"{source}: edge {at + row}")  # type: ignore[misc]
        columns |= {name: values[rows] for name, values in edge_labels.items()}
        edge_slices.append(worker.put(f"staged/edges-{rows.start}", pa.table(columns)))
    return Outline(
        source=source,
        nodes=nodes,
        edges=edges,
        graphs=0 if membership is None else int(membership.max()) + 1,
        node_slices=node_slices,
        edge_slices=edge_slices,
        node_features=FeatureSpace(width=x.shape[1]) if x else None,
        edge_features=FeatureSpace(width=edge_x.shape[1]) if edge_x else None,
        labels=labels,
        directed=arrays.directed,
        weighted=arrays.edge_weight is not None,
        grouped=arrays.group is not None,
        notes=[*arrays.notes, *(note for level in labels for note in describe_labels(level, labels[level]))],
    )


def write_store(out: str | os.PathLike[str] | Location, *, parts: int = 1, **given: Any) -> Store:
    """Write a store in this process. `given` holds fields of `Arrays`, and of `Shape` such as `hold_out`.

    With one part, nodes keep their order; in a collection, they keep it within each graph.
    """
    shape = Shape(parts=parts, **{key: given.pop(key) for key in list(given) if key in Shape.model_fields})
    with open_output(Location.of(out), Manifest, {}, overwrite=False) as output:
        output.scratch.delete()
        begin(output)
        steps = Steps(Worker(output.scratch, DEFAULT_MEMORY))
        build_store(steps, output, stage_arrays(steps.local, Arrays(**given), shape.dtype), shape)
    return Store.open(out)
